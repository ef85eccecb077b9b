"""Tests that interrupted and distributed runs reach the weights of an uninterrupted run."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from eovsam.checkpoint.safetensors_format import read_checkpoint
from tests.engine.forked_scripts import ForkedScript
from tests.engine.helpers import (
    MEAN_COLOR_OVERRIDES,
    TRAIN_NET_SCRIPT,
    assert_final_checkpoints_equal,
    build_arguments,
    find_free_port,
    read_results,
    run_train_net,
    start_train_net,
    wait_for_all,
    wait_for_exit,
)
from tests.engine.mock_slurm import submit_job

MAX_ITER = 24  # detectron2 logs every 20 steps, and one test sends SIGTERM after that line
STOCHASTIC_OVERRIDES = (
    # Dropout, point sampling and augmentation all consume random numbers.
    *("MODEL.DROPOUT", 0.1, "LOSS.POINTS", 64, "INPUT.VIEWS_PER_IMAGE", 0),
    *MEAN_COLOR_OVERRIDES,
    *("SOLVER.MAX_ITER", MAX_ITER),
)


def start_two_process_run(shapes, output_directory, *extra_arguments, **options):
    arguments = build_arguments(shapes, output_directory, *STOCHASTIC_OVERRIDES, *extra_arguments)
    return start_train_net("--num-gpus", 2, *arguments, **options)


@pytest.fixture(scope="module")
def uninterrupted_run(shapes, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    wait_for_exit(start_two_process_run(shapes, output_directory))
    return output_directory


def test_resume_after_sigkill_and_sigterm_matches_uninterrupted_run(
    uninterrupted_run, shapes, tmp_path
):
    process = start_two_process_run(shapes, tmp_path, pause_text="Saved")
    process.wait_for_pause()
    process.send_signal(signal.SIGKILL)
    wait_for_exit(process, -signal.SIGKILL)
    # Simulate SIGKILL during the first save: a partial file, and no last_checkpoint yet.
    (tmp_path / ".half.partial").write_bytes(b"half")
    (tmp_path / "last_checkpoint").unlink()

    overrides = "SOLVER.CHECKPOINT_PERIOD", 0, "DATALOADER.NUM_WORKERS", 1
    process = start_two_process_run(shapes, tmp_path, "--resume", *overrides, pause_text="iter: 19")
    process.wait_for_pause()
    process.send_signal(signal.SIGTERM)  # includes the loader workers, as job schedulers do
    process.resume()
    log = wait_for_exit(process, 1)
    checkpoint_path = tmp_path / (tmp_path / "last_checkpoint").read_text()
    step_count = read_checkpoint(checkpoint_path).trainer["steps"]
    assert 20 <= step_count < MAX_ITER
    assert f"SIGTERM was received. Stopped after {step_count} steps" in log

    wait_for_exit(start_two_process_run(shapes, tmp_path, "--resume"))
    assert_final_checkpoints_equal(tmp_path, uninterrupted_run)
    assert not list(tmp_path.glob(".*"))


def test_failed_save_keeps_last_checkpoint_valid(uninterrupted_run, shapes, tmp_path):
    checkpoint_path = tmp_path / "model_0000001.safetensors"
    shutil.copy(uninterrupted_run / checkpoint_path.name, checkpoint_path)
    (tmp_path / "last_checkpoint").write_text(checkpoint_path.name)

    arguments = build_arguments(shapes, tmp_path, "--resume", *STOCHASTIC_OVERRIDES)
    log = wait_for_exit(start_train_net(*arguments, max_file_bytes=200_000), 1)
    assert "Error: Cannot write" in log
    assert (tmp_path / "last_checkpoint").read_text() == checkpoint_path.name
    assert read_checkpoint(checkpoint_path).trainer["steps"] == 2
    assert len([*tmp_path.glob("*.safetensors"), *tmp_path.glob(".*")]) == 1


def test_optimizer_state_is_independent_of_process_count(shapes, tmp_path):
    overrides = "SOLVER.IMS_PER_BATCH", 3, "SOLVER.MAX_ITER", 2
    distributed_arguments = build_arguments(shapes, tmp_path / "distributed", *overrides)
    # Unlike the other tests, this one starts new interpreters, as a user's command does.
    command = [sys.executable, "-m", "eovsam", "train", "--num-gpus", "2", *distributed_arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert (process.returncode, "nanobind" in process.stderr) == (0, False), process.stderr
    run_train_net(*build_arguments(shapes, tmp_path / "single", *overrides))
    expected, actual = (
        read_checkpoint(tmp_path / name / "model_final.safetensors").optimizer
        for name in ("single", "distributed")
    )
    for key, moment in expected.items():
        if key.endswith(("exp_avg", "momentum_buffer")):
            assert (moment - actual[key]).norm() <= 1e-2 * moment.norm() + 1e-8, key


def run_ip_command(command):
    """Run `ip`, and return whether it succeeded."""
    process = subprocess.run(["ip", *command.split()], capture_output=True, check=False)
    return process.returncode == 0


@pytest.fixture
def hosts():
    """The master address, and the network namespace of each of two hosts.

    The hosts are network namespaces joined by a veth pair, or loopback where those are unavailable.
    """
    namespaces = [f"eovsam{os.getpid()}{suffix}" for suffix in "ab"]
    if not (shutil.which("ip") and all(run_ip_command(f"netns add {name}") for name in namespaces)):
        yield "127.0.0.1", [None, None]
        return
    try:
        assert run_ip_command(
            f"link add veth0 netns {namespaces[0]} type veth peer name veth0 netns {namespaces[1]}"
        )
        for index, name in enumerate(namespaces):
            for command in (
                f"addr add 10.77.0.{index + 1}/24 dev veth0",
                "link set veth0 up",
                "link set lo up",
            ):
                assert run_ip_command(f"-n {name} {command}")
        yield "10.77.0.1", namespaces
    finally:
        for name in namespaces:
            run_ip_command(f"netns delete {name}")


@pytest.mark.parametrize("launcher", ["torchrun", "flags", "container"])
def test_two_host_run_matches_single_host_run(uninterrupted_run, shapes, tmp_path, hosts, launcher):
    address, namespaces = hosts
    arguments = build_arguments(shapes, tmp_path, *STOCHASTIC_OVERRIDES)
    processes, port = [], find_free_port()
    for rank, namespace in enumerate(namespaces):
        command = [TRAIN_NET_SCRIPT, *arguments]
        environment = {"GLOO_SOCKET_IFNAME": "veth0"} if namespace else {}
        if launcher == "torchrun":
            flags = "--nnodes", 2, "--node-rank", rank, "--master-addr", address
            command = ["-m", "torch.distributed.run", *flags, "--master-port", port, *command]
        elif launcher == "flags":
            command += ["--num-machines", 2, "--machine-rank", rank]
            command += ["--dist-url", f"tcp://{address}:{port}"]
        else:  # SLURM's container hooks set torchrun's variables, except for LOCAL_WORLD_SIZE
            environment |= {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "2"}
            environment |= {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
        processes.append(ForkedScript(command, environment, namespace))
    wait_for_all(processes)
    assert_final_checkpoints_equal(tmp_path, uninterrupted_run)
    assert read_results(tmp_path) == read_results(uninterrupted_run)


def test_preempted_slurm_job_resumes_with_its_scaled_schedule(uninterrupted_run, shapes, tmp_path):
    """On two processes, the reference config scales to that of `uninterrupted_run`."""
    reference_overrides = (
        *("SOLVER.REFERENCE_WORLD_SIZE", 1, "SOLVER.IMS_PER_BATCH", 1, "SOLVER.BASE_LR", 0.0005),
        *("SOLVER.MAX_ITER", 2 * MAX_ITER, "SOLVER.WARMUP_ITERS", 4, "SOLVER.CHECKPOINT_PERIOD", 4),
    )
    arguments = build_arguments(shapes, tmp_path, *STOCHASTIC_OVERRIDES, *reference_overrides)
    options = "--nodes", 2, "--gpus-per-node", 1
    tasks = submit_job(tmp_path / "bin", options, arguments, pause_text="Saved")
    tasks[0].wait_for_pause()
    for task in tasks:
        task.send_signal(signal.SIGTERM)
    tasks[0].resume()
    for log in wait_for_all(tasks, 1):
        assert "SIGTERM was received" in log

    wait_for_all(submit_job(tmp_path / "bin", ["--nodes", 1, "--gpus-per-node", 2], arguments))
    assert_final_checkpoints_equal(tmp_path, uninterrupted_run)

    # The run keeps its batch size and schedule, although one process would not scale them.
    run_train_net("--resume", *arguments)
    assert f"All {MAX_ITER} steps are done" in (tmp_path / "log.txt").read_text()
    with pytest.raises(SystemExit, match="started with scaling"):
        run_train_net("--resume", *arguments, "SOLVER.REFERENCE_WORLD_SIZE", 0)
