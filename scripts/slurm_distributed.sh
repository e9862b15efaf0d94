#!/usr/bin/env bash
# One sweep over several nodes through jax.distributed, with a task for each GPU:
#
#     sbatch scripts/slurm_distributed.sh EXPERIMENT.toml FOLDER
#
# Fit the lines below to your nodes, with as many tasks on each as GPUs. `dualtd` must be on PATH,
# and FOLDER on a file system that the nodes share. After a failure or a time limit, submit it
# again, on any number of nodes.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
cores=${SLURM_CPUS_PER_TASK:-1}

# Not every cluster confines a task to its cores. joblib, which counts them, obeys this.
export LOKY_MAX_CPU_COUNT=$cores
# JAX gives a node's nth task the nth GPU that it sees, so each task must see them all.
# Some versions of srun do not inherit --cpus-per-task.
srun --gpu-bind=none --cpus-per-task="$cores" \
  dualtd sweep "${1:?pass an experiment and a folder}" --out "${2:?pass a folder}" --distributed
