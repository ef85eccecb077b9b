"""Runs tools/train.sbatch with mocks of SLURM's commands, and its tasks as local processes."""

import argparse
import os
import re
import shlex
import subprocess

from tests.engine.forked_scripts import ForkedScript
from tests.engine.helpers import REPOSITORY_ROOT, find_free_port

SBATCH_SCRIPT = REPOSITORY_ROOT / "tools" / "train.sbatch"
MOCK_SCONTROL = """
if [ "$1 $2" = "show hostnames" ]; then printf '127.0.0.1\\nsecond-node\\n'
else echo "scontrol $*"; fi
"""
RECORDING_SRUN = """echo "$MASTER_ADDR" "$MASTER_PORT" "${@@Q}" """


def parse_sbatch_options(options):
    """Parse the script's #SBATCH lines, and then the command-line `options` that override them."""
    parser = argparse.ArgumentParser()
    for name in ("--nodes", "--ntasks-per-node", "--gpus-per-node", "--cpus-per-task"):
        parser.add_argument(name, type=int)
    defaults = re.findall(r"^#SBATCH (\S+)", SBATCH_SCRIPT.read_text(), re.M)
    return parser.parse_args(options, parser.parse_known_args(defaults)[0])


def start_batch_script(directory, srun_source, allocation, arguments):
    """Start the batch script with the variables that SLURM gives it, and `srun_source` as srun."""
    directory.mkdir(exist_ok=True)
    for name, source in (("srun", srun_source), ("scontrol", MOCK_SCONTROL)):
        (directory / name).write_text(f"#!/usr/bin/env bash\n{source}")
        (directory / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{directory}{os.pathsep}{os.environ['PATH']}",
        "MASTER_PORT": str(find_free_port()),
        "SLURM_JOB_ID": "4242",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_CPUS_PER_TASK": str(allocation.cpus_per_task),
        "SLURM_GPUS_ON_NODE": str(allocation.gpus_per_node),
    }
    command = [SBATCH_SCRIPT, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, start_new_session=True
    )


def submit_job(directory, options, arguments, pause_text=None):
    """Run `sbatch *options tools/train.sbatch *arguments`, and return the started srun tasks."""
    allocation = parse_sbatch_options(list(map(str, options)))
    script = start_batch_script(directory, RECORDING_SRUN, allocation, arguments)
    address, port, *srun_arguments = shlex.split(script.communicate(timeout=60)[0])
    run, python, script_name, *task_arguments = srun_arguments[srun_arguments.index("./run") :]
    assert (script.returncode, run, python) == (0, "./run", "python")
    task_count = allocation.nodes * allocation.ntasks_per_node
    return [
        ForkedScript(
            [REPOSITORY_ROOT / script_name, *task_arguments],
            {
                "MASTER_ADDR": address,
                "MASTER_PORT": port,
                "SLURM_PROCID": str(rank),
                "SLURM_NODEID": str(rank // allocation.ntasks_per_node),
                "SLURM_LOCALID": str(rank % allocation.ntasks_per_node),
                "SLURM_STEP_NUM_NODES": str(allocation.nodes),
                "SLURM_STEP_NUM_TASKS": str(task_count),
            },
            pause_text=pause_text,
        )
        for rank in range(task_count)
    ]
