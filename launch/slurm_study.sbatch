#!/usr/bin/env bash
# A study as a job array, one run on one GPU for each index. The plan lists the indices.
#
#     dre-jax compare --config dre_methods_15 --plan
#     sbatch --array=0-9 launch/slurm_study.sbatch --config dre_methods_15
#     dre-jax compare --config dre_methods_15    # afterwards, for the table
#
#SBATCH --job-name=dre-jax-study
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@180
#SBATCH --open-mode=append
set -uo pipefail

index=${SLURM_ARRAY_TASK_ID:?Submit this with --array}
job=${SLURM_ARRAY_JOB_ID}_$index

# On pre-emption Slurm signals this shell too, which must outlive the saving.
trap : TERM
srun dre-jax compare --index "$index" "$@"
status=$?

# Slurm requeues a pre-empted job itself, but not one that saved before its time limit.
if ((status == 143)) && [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; then
    scontrol requeue "$job"
fi
exit "$status"
