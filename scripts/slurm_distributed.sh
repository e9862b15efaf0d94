#!/usr/bin/env bash
# One sweep over several nodes through jax.distributed, with a process for each GPU:
#
#     sbatch scripts/slurm_distributed.sh EXPERIMENT.toml FOLDER
#
# `dualtd` must be on PATH, and FOLDER on a file system that the nodes share. After a failure or a
# time limit, submit it again, on any number of nodes.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail
srun dualtd sweep "${1:?pass an experiment and a folder}" --out "${2:?pass a folder}" --distributed
