"""A launcher that starts one process per device. Unlike detectron2's, it does not need CUDA."""

import os
import signal
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.utils import comm

from eovsam.engine.process_layout import AUTO_URL, ProcessLayout, plan_processes
from eovsam.errors import EovsamError, InputError
from eovsam.inference.predictors.base import resolve_device

# Long, because the other ranks wait while the main process downloads weights or encodes names.
PROCESS_GROUP_TIMEOUT = timedelta(hours=1)


def resolve_training_device(name: str) -> torch.device:
    """Resolve MODEL.DEVICE.

    Args:
        name: A device name, or "auto" for CUDA if available and otherwise the CPU. "auto" never
            selects MPS, which is supported only for inference.

    Returns:
        The device.

    Raises:
        InputError: If the device is unknown or unavailable.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    return resolve_device(name)


@contextmanager
def run_main_process_first() -> Generator[None]:
    """Run a block on the main process first, so that the other ranks reuse what it caches.

    Yields:
        None, at once on the main process, and elsewhere after the main process has left the block.

    Raises:
        EovsamError: On the other ranks, if the block raised one on the main process.
    """
    # The ranks wait in a gloo collective, which fails at once if the main process dies. An NCCL
    # barrier may wait until its timeout, and occupies the GPU meanwhile.
    if not comm.is_main_process():
        if message := comm.all_gather(None)[0]:
            raise EovsamError(message)
        yield
        return
    try:
        yield
    except EovsamError as error:
        comm.all_gather(str(error))
        raise
    comm.all_gather(None)


def _select_gpu(local_rank: int) -> torch.device:
    # With --gpus-per-task or --gpu-bind, SLURM shows each task only its own GPU.
    is_bound_by_slurm = "SLURM_LOCALID" in os.environ and torch.cuda.device_count() == 1
    return resolve_device(f"cuda:{0 if is_bound_by_slurm else local_rank}")


def _create_detectron2_groups(machine_id: int) -> None:
    """Create the groups of `comm.all_gather` and `comm.get_local_rank`, with eovsam's timeout."""
    # detectron2's collectives use a deprecated storage class, which every rank would warn about.
    warnings.filterwarnings("ignore", "TypedStorage is deprecated", module=comm.__name__)
    comm._get_global_gloo_group.cache_clear()
    dist.set_timeout(PROCESS_GROUP_TIMEOUT, comm._get_global_gloo_group())
    ranks_by_machine = defaultdict(list)
    for rank, rank_machine_id in enumerate(comm.all_gather(machine_id)):
        ranks_by_machine[rank_machine_id].append(rank)
    comm._LOCAL_PROCESS_GROUP = dist.new_subgroups_by_enumeration(
        list(ranks_by_machine.values()), timeout=PROCESS_GROUP_TIMEOUT, backend="gloo"
    )[0]


def _run_rank(
    index: int, main: Callable[[], object], device_type: str, layout: ProcessLayout
) -> None:
    """Join the process group as the rank `layout.first_rank + index`, and call `main`."""
    gpu = _select_gpu(layout.first_local_rank + index) if device_type == "cuda" else None
    if gpu:
        torch.cuda.set_device(gpu)
    try:
        dist.init_process_group(
            "nccl" if gpu else "gloo",
            layout.dist_url,
            timeout=PROCESS_GROUP_TIMEOUT,
            world_size=layout.world_size,
            rank=layout.first_rank + index,
            device_id=gpu,  # otherwise NCCL binds the GPU `rank % device_count`
        )
    except (dist.DistNetworkError, dist.DistStoreError) as error:
        raise EovsamError(
            f"The rendezvous at {layout.dist_url} failed: {str(error).splitlines()[0]}"
        ) from error
    _create_detectron2_groups(layout.machine_id)
    main()
    comm.all_gather(None)  # rank 0 hosts the store, so it must not exit before the others finish
    dist.destroy_process_group()


def _run_spawned_rank(
    index: int, main: Callable[[], object], device_type: str, layout: ProcessLayout
) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // layout.process_count, 1))
    try:
        _run_rank(index, main, device_type, layout)
    except (EovsamError, OSError) as error:
        sys.exit(f"Error: {error}")


def _join_processes(context: mp.ProcessContext) -> None:
    """Wait for the spawned processes to exit, and forward SIGTERM to them meanwhile."""

    def forward_sigterm(*_: object) -> None:
        for process in context.processes:
            process.terminate()

    previous_handler = signal.signal(signal.SIGTERM, forward_sigterm)
    try:
        while not context.join(grace_period=5):
            pass
    except mp.ProcessExitedException as error:
        raise EovsamError(f"Stopped, because {error}.") from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def launch(
    main_func: Callable[..., object],
    num_gpus_per_machine: int,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str = "auto",
    args: tuple = (),
    device: str = "auto",
) -> None:
    """Run a function in one process per device, like detectron2's `launch`.

    It also works on the CPU, and under torchrun or srun; see `plan_processes`.

    Args:
        main_func: The function that each process calls with `*args`.
        num_gpus_per_machine: The number of processes on each machine.
        num_machines: The total number of machines.
        machine_rank: The rank of this machine, from 0.
        dist_url: The rendezvous address, such as tcp://HOST:PORT. "auto" works on one machine.
        args: The arguments of `main_func`.
        device: The value of MODEL.DEVICE.

    Raises:
        InputError: If the arguments conflict with each other, the launcher or the available GPUs.
        EovsamError: If the rendezvous fails, or a spawned process exits with a non-zero status.
    """
    main = partial(main_func, *args)
    layout = plan_processes(num_gpus_per_machine, num_machines, machine_rank, dist_url)
    resolved_device = resolve_training_device(device)
    device_type = resolved_device.type
    if layout.world_size == 1:
        if device_type == "cuda" and resolved_device.index is not None:
            torch.cuda.set_device(resolved_device)  # detectron2 reports the current GPU's memory
        main()
        return
    if device_type == "mps" or device.startswith("cuda:"):
        raise InputError(
            f"With {layout.world_size} processes, MODEL.DEVICE must be auto, cuda or cpu, got "
            f"{device}. Select GPUs with CUDA_VISIBLE_DEVICES."
        )
    if device_type == "cuda" and layout.process_count > torch.cuda.device_count():
        raise InputError(
            f"--num-gpus is {layout.process_count}, but PyTorch detects "
            f"{torch.cuda.device_count()} GPU(s)."
        )
    if layout.world_size > layout.process_count and layout.first_local_rank == 0:
        print(f"Waiting for {layout.world_size} processes at {layout.dist_url}", flush=True)
    if layout.process_count == 1:
        _run_rank(0, main, device_type, layout)
        return
    with tempfile.TemporaryDirectory() as directory:
        if layout.dist_url == AUTO_URL:
            layout = replace(layout, dist_url=f"file://{directory}/group")
        spawn_args = main, device_type, layout
        _join_processes(mp.spawn(_run_spawned_rank, spawn_args, layout.process_count, join=False))
