"""The ranks that a command runs, for each combination of flags and launcher."""

import pytest

from eovsam.engine.process_layout import ProcessLayout, plan_processes
from eovsam.errors import InputError

URL = "tcp://first:29500"
MASTER = {"MASTER_ADDR": "first", "MASTER_PORT": 29500}
# Each of these is the second task on the second of two machines with four tasks each.
CONTAINER = MASTER | {"RANK": 5, "LOCAL_RANK": 1, "WORLD_SIZE": 8}
TORCHRUN = CONTAINER | {"LOCAL_WORLD_SIZE": 4, "GROUP_RANK": 1, "GROUP_WORLD_SIZE": 2}
SECOND_NODE = MASTER | {"SLURM_NODEID": 1, "SLURM_STEP_NUM_NODES": 2}
SRUN = SECOND_NODE | {"SLURM_PROCID": 5, "SLURM_LOCALID": 1, "SLURM_STEP_NUM_TASKS": 8}
# Each of these is the only task on the second machine.
NODE_SRUN = SECOND_NODE | {"SLURM_PROCID": 1, "SLURM_LOCALID": 0, "SLURM_STEP_NUM_TASKS": 2}
NODE_CONTAINER = MASTER | {"RANK": 1, "LOCAL_RANK": 0, "WORLD_SIZE": 2}
BATCH_SCRIPT = {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 8}


def set_environment(monkeypatch, environment):
    monkeypatch.setattr("os.environ", {name: str(value) for name, value in environment.items()})


@pytest.mark.parametrize(
    ("environment", "flags", "expected"),
    [
        ({}, (0,), (1, 1, 0, 0, 0, "auto")),
        ({}, (4, 2, 1, URL), (8, 4, 4, 0, 1, URL)),
        ({"LOCAL_RANK": 0}, (4,), (4, 4, 0, 0, 0, "auto")),
        ({"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}, (4,), (4, 4, 0, 0, 0, "auto")),
        (BATCH_SCRIPT, (4,), (4, 4, 0, 0, 0, "auto")),
        (CONTAINER, (1,), (8, 1, 5, 1, 4, "env://")),
        (CONTAINER, (4, 2), (8, 1, 5, 1, 4, "env://")),
        (TORCHRUN, (1,), (8, 1, 5, 1, 1, "env://")),
        (TORCHRUN, (4,), (8, 1, 5, 1, 1, "env://")),
        (NODE_SRUN | TORCHRUN, (1,), (8, 1, 5, 1, 1, "env://")),
        (SRUN, (1,), (8, 1, 5, 1, 1, "env://")),
        (NODE_SRUN, (4,), (8, 4, 4, 0, 1, "env://")),
        (NODE_SRUN, (4, 2, 1, URL), (8, 4, 4, 0, 1, URL)),
        (NODE_SRUN | NODE_CONTAINER, (4,), (8, 4, 4, 0, 1, "env://")),
        (NODE_CONTAINER, (4, 2, 1, URL), (8, 4, 4, 0, 1, URL)),
    ],
)
def test_plan_processes(monkeypatch, environment, flags, expected):
    set_environment(monkeypatch, environment)
    assert plan_processes(*flags) == ProcessLayout(*expected)


@pytest.mark.parametrize(
    ("environment", "flags", "message"),
    [
        (TORCHRUN, (2,), "--num-gpus 2 .* conflicts with the 8 processes"),
        (TORCHRUN, (1, 3), "--num-machines 3 .* conflicts"),
        (SRUN, (8,), "--num-gpus 8 .* conflicts"),
        (NODE_SRUN, (4, 2, 3), "--machine-rank 3 conflicts"),
        (SRUN | {"MASTER_ADDR": ""}, (1,), "Set MASTER_ADDR and MASTER_PORT"),
        (CONTAINER | {"RANK": "x"}, (1,), "RANK must be an integer, got 'x'"),
        ({}, (4, 2, 2, URL), r"--machine-rank must be in \[0, 1\]"),
        ({}, (4, 2, 0, "first:29500"), "--dist-url must be tcp://HOST:PORT"),
        ({}, (4, 2, 0, "tcp://first"), "--dist-url must be tcp://HOST:PORT"),
        ({}, (4, 2, 0, "tcp://first:PORT"), "--dist-url must be tcp://HOST:PORT"),
        ({}, (-1,), "--num-gpus must be at least 0"),
    ],
)
def test_plan_processes_rejects_conflict(monkeypatch, environment, flags, message):
    set_environment(monkeypatch, environment)
    with pytest.raises(InputError, match=message):
        plan_processes(*flags)
