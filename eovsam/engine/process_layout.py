"""Which processes a command starts, from its flags and the variables of torchrun or SLURM."""

import os
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

from eovsam.errors import InputError

AUTO_URL, ENVIRONMENT_URL = "auto", "env://"


class _LauncherTask(NamedTuple):
    """One of the processes that torchrun or srun has started. None means unknown."""

    rank: int
    local_rank: int
    task_count: int
    machine_id: int
    machine_count: int | None


@dataclass(frozen=True)
class ProcessLayout:
    """The ranks that this process runs, itself or in child processes.

    Attributes:
        world_size: The number of ranks on all machines.
        process_count: The number of ranks that this process runs.
        first_rank: The first of those ranks. The others follow consecutively.
        first_local_rank: The index of that rank on its machine, which selects its GPU.
        machine_id: A number that only the ranks of this machine share.
        dist_url: The rendezvous address, or "auto" if this process runs every rank.
    """

    world_size: int
    process_count: int
    first_rank: int
    first_local_rank: int
    machine_id: int
    dist_url: str


def _read_integer(*names: str) -> int | None:
    """Return the value of the first environment variable in `names` that is set."""
    for name in names:
        if value := os.environ.get(name):
            if not value.isdecimal():
                raise InputError(f"Environment variable {name} must be an integer, got {value!r}.")
            return int(value)
    return None


def _read_launcher_task() -> _LauncherTask | None:
    """Read the variables of torchrun, which SLURM's container hooks partly set, or else of srun."""
    # SLURM_NTASKS is also set in a batch script that runs no srun, so the step's count is used.
    for names in (
        ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
    ):
        rank, local_rank, task_count = map(_read_integer, names)
        if rank is None or local_rank is None or task_count is None:
            continue
        machine_id = _read_integer("GROUP_RANK", "SLURM_NODEID")
        return _LauncherTask(
            rank,
            local_rank,
            task_count,
            machine_id=rank - local_rank if machine_id is None else machine_id,
            machine_count=_read_integer("GROUP_WORLD_SIZE", "SLURM_STEP_NUM_NODES"),
        )
    return None


def _check_dist_url(dist_url: str) -> None:
    if dist_url == ENVIRONMENT_URL:
        if not (os.environ.get("MASTER_ADDR") and _read_integer("MASTER_PORT")):
            raise InputError(
                "The processes have no rendezvous address. Set MASTER_ADDR and MASTER_PORT, as "
                "tools/train.sbatch does, or pass --dist-url tcp://FIRST_MACHINE:PORT."
            )
        return
    try:
        url = urlsplit(dist_url)
        is_valid = url.scheme == "file" or (url.scheme == "tcp" and url.hostname and url.port)
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"--dist-url must be tcp://HOST:PORT or file://PATH, got {dist_url!r}.")


def _plan_under_launcher(
    task: _LauncherTask, gpu_count: int, machine_count: int, machine_rank: int, dist_url: str
) -> ProcessLayout:
    dist_url = ENVIRONMENT_URL if dist_url == AUTO_URL else dist_url
    actual_machine_count = task.machine_count or machine_count
    flags_match_machines = machine_count in (1, actual_machine_count) and (
        machine_rank in (0, task.machine_id) or task.machine_count is None
    )
    if flags_match_machines and (
        gpu_count == 1 or gpu_count * actual_machine_count == task.task_count
    ):
        return ProcessLayout(
            task.task_count, 1, task.rank, task.local_rank, task.machine_id, dist_url
        )
    if flags_match_machines and actual_machine_count == task.task_count:
        world_size, first_rank = task.task_count * gpu_count, task.rank * gpu_count
        return ProcessLayout(world_size, gpu_count, first_rank, 0, task.machine_id, dist_url)
    raise InputError(
        f"--num-gpus {gpu_count} --num-machines {machine_count} --machine-rank {machine_rank} "
        f"conflicts with the {task.task_count} processes that torchrun or srun has started. Remove "
        "those flags, or start one process on each machine."
    )


def plan_processes(
    gpu_count: int, machine_count: int = 1, machine_rank: int = 0, dist_url: str = AUTO_URL
) -> ProcessLayout:
    """Combine the launch flags with the environment of torchrun or srun.

    If a launcher has started one task for each GPU, this process is one rank. If it has started
    one task on each machine, this process runs `gpu_count` ranks, as it does without a launcher.

    Args:
        gpu_count: The value of --num-gpus.
        machine_count: The value of --num-machines.
        machine_rank: The value of --machine-rank.
        dist_url: The value of --dist-url.

    Returns:
        The ranks that this process runs.

    Raises:
        InputError: If the flags are invalid, or conflict with each other or with the launcher.
    """
    if gpu_count < 0 or machine_count < 1:
        raise InputError(
            "--num-gpus must be at least 0 and --num-machines at least 1, "
            f"got {gpu_count} and {machine_count}."
        )
    gpu_count, task = max(gpu_count, 1), _read_launcher_task()
    if task and task.task_count > 1:
        layout = _plan_under_launcher(task, gpu_count, machine_count, machine_rank, dist_url)
    elif not 0 <= machine_rank < machine_count:
        raise InputError(
            f"--machine-rank must be in [0, {machine_count - 1}] (--num-machines {machine_count}), "
            f"got {machine_rank}."
        )
    elif machine_count > 1 and dist_url == AUTO_URL:
        raise InputError(
            f"--num-machines {machine_count} requires --dist-url tcp://FIRST_MACHINE:PORT."
        )
    else:
        world_size, first_rank = gpu_count * machine_count, gpu_count * machine_rank
        layout = ProcessLayout(world_size, gpu_count, first_rank, 0, machine_rank, dist_url)
    if layout.dist_url != AUTO_URL:
        _check_dist_url(layout.dist_url)
    return layout
