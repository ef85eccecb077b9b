#!/usr/bin/env bash
# Trains on a SLURM cluster, and resumes after preemption and after the time limit.
# Submit it from the repository root. The script's arguments go to tools/train_net.py, and sbatch's
# own options override the defaults below:
#   sbatch --nodes 2 --gpus-per-node 4 tools/train.sbatch --config eovsam_1152.yaml
#
#SBATCH --job-name=eovsam
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=12
#SBATCH --mem-per-gpu=32G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${hosts%%$'\n'*}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# SLURM requeues a preempted job, but not one that reaches its time limit. Requeueing sends
# SIGTERM to every process, including scontrol, and the trainer then saves a checkpoint.
trap 'scontrol requeue "$SLURM_JOB_ID" || true' USR1
trap : TERM

# One task on each node starts a process for each of the node's GPUs.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    ./run python tools/train_net.py --resume --num-gpus "$SLURM_GPUS_ON_NODE" "$@" &
srun_pid=$!

# A trapped signal interrupts `wait`, and the job must not end before the checkpoint is saved.
while kill -0 "$srun_pid" 2>/dev/null; do
    wait "$srun_pid" || true
done
wait "$srun_pid"
