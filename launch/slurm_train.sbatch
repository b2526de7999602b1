#!/usr/bin/env bash
# One run with a process for each GPU. Three members on three GPUs exchange nothing; other numbers
# of GPUs split each batch, at the cost of an exchange in every BatchNorm layer. On several nodes,
# the run's folder must be on a shared disk.
#
#     sbatch launch/slurm_train.sbatch --config cifar10 --workdir runs/cifar10
#
#SBATCH --job-name=dre-jax
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=3
#SBATCH --gpus-per-node=3
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@180
#SBATCH --open-mode=append
set -uo pipefail

# On pre-emption Slurm signals this shell too, which must outlive the saving.
trap : TERM
srun --kill-on-bad-exit dre-jax train --distributed "$@"
status=$?

# Slurm requeues a pre-empted job itself, but not one that saved before its time limit.
if ((status == 143)) && [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
