"""The launcher's use of NCCL, with mock GPUs, and the signal handling of the sbatch script."""

import os
import signal
import socket
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from detectron2.utils import comm

from eovsam.engine import launch
from eovsam.engine.launch import PROCESS_GROUP_TIMEOUT
from eovsam.errors import EovsamError, InputError
from tests.engine.helpers import build_arguments, start_train_net, wait_for_all
from tests.engine.mock_slurm import parse_sbatch_options, start_batch_script
from tests.runtime.test_gpu_support import mock_gpu

SRUN_TASK = {"SLURM_PROCID": 5, "SLURM_LOCALID": 1, "SLURM_STEP_NUM_TASKS": 8}


@pytest.fixture
def nccl_calls(monkeypatch):
    """Mock a host with 8 GPUs, on which ranks run in turn, each alone in a real gloo group."""
    calls, init_process_group = [], dist.init_process_group

    def record_init_call(backend, url, **options):
        calls.append({"backend": backend, "current_device": selected_devices[-1], **options})
        init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def run_in_turn(function, arguments, process_count, join):
        for index in range(process_count):
            function(index, *arguments)
        return SimpleNamespace(join=lambda grace_period: True)

    selected_devices = []
    mock_gpu(monkeypatch, (9, 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "set_device", selected_devices.append)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(torch.multiprocessing, "spawn", run_in_turn)
    monkeypatch.setattr(dist, "init_process_group", record_init_call)
    monkeypatch.setattr(dist, "get_backend", lambda *_: "nccl")
    monkeypatch.setattr(comm, "_LOCAL_PROCESS_GROUP", None)
    monkeypatch.setattr("sys.excepthook", lambda *_: None)  # `init_process_group` replaces it
    yield calls
    comm._get_global_gloo_group.cache_clear()


def test_second_host_binds_local_gpus_and_every_group_has_timeout(nccl_calls):
    def check_timeouts():
        for group in (comm._get_global_gloo_group(), comm._LOCAL_PROCESS_GROUP):
            assert group is not dist.group.WORLD
            assert group._get_backend(torch.device("cpu")).options._timeout == PROCESS_GROUP_TIMEOUT

    launch(check_timeouts, 4, num_machines=2, machine_rank=1, dist_url="tcp://127.0.0.1:1")
    assert nccl_calls == [
        {
            "backend": "nccl",
            "current_device": torch.device("cuda", index),
            "device_id": torch.device("cuda", index),
            "rank": 4 + index,
            "world_size": 8,
            "timeout": PROCESS_GROUP_TIMEOUT,
        }
        for index in range(4)
    ]


@pytest.mark.parametrize(("visible_gpu_count", "expected_index"), [(4, 1), (1, 0)])
def test_srun_task_selects_its_gpu(nccl_calls, monkeypatch, visible_gpu_count, expected_index):
    for name, value in SRUN_TASK.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible_gpu_count)
    launch(lambda: None, 1, dist_url="tcp://127.0.0.1:1")
    assert [(call["rank"], call["device_id"].index) for call in nccl_calls] == [(5, expected_index)]
    with pytest.raises(InputError, match=r"MODEL\.DEVICE must be auto, cuda or cpu, got cuda:0"):
        launch(lambda: None, 1, dist_url="tcp://127.0.0.1:1", device="cuda:0")


def test_launch_rejects_missing_and_unsupported_gpus(nccl_calls, monkeypatch):
    with pytest.raises(InputError, match="--num-gpus is 9, but PyTorch detects 8"):
        launch(lambda: None, 9)
    mock_gpu(monkeypatch, (7, 0))
    with pytest.raises(InputError, match="no kernels"):
        launch(lambda: None, 1)
    assert nccl_calls == []


def test_occupied_port_raises():
    with socket.create_server(("", 0), family=socket.AF_INET) as server:
        url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(EovsamError, match=f"The rendezvous at {url} failed"):
            launch(lambda: None, 1, num_machines=2, dist_url=url, device="cpu")


def test_every_host_reports_weights_error_of_main_process(shapes, tmp_path):
    arguments = build_arguments(shapes, tmp_path, "MODEL.WEIGHTS", "absent.pth")
    flags = "--num-machines", 2, "--dist-url", f"file://{tmp_path}/group"
    processes = [start_train_net(*flags, "--machine-rank", rank, *arguments) for rank in range(2)]
    for log in wait_for_all(processes, 1):
        assert "Error: No model 'absent.pth'" in log
        assert "Traceback" not in log


def test_sbatch_script_requeues_at_time_limit_and_waits_for_checkpoint(tmp_path):
    srun_source = """
    trap 'sleep 0.2; echo saved; exit 3' TERM
    echo started
    for _ in $(seq 600); do sleep 0.1; done
    """
    script = start_batch_script(tmp_path, srun_source, parse_sbatch_options([]), [])
    assert script.stdout.readline() == "started\n"
    script.send_signal(signal.SIGUSR1)
    assert script.stdout.readline() == "scontrol requeue 4242\n"
    os.killpg(script.pid, signal.SIGTERM)
    assert (script.communicate(timeout=60)[0], script.returncode) == ("saved\n", 3)
