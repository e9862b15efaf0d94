#!/usr/bin/env bash
# One sweep as a Slurm job array, and a job that merges its shards once all have succeeded:
#
#     scripts/slurm_array.sh EXPERIMENT.toml FOLDER SHARDS [options for sbatch, such as --gpus=1]
#
# `dualtd` must be on PATH, and FOLDER on a file system that the nodes share. After a failure or a
# time limit, run the same command again.
set -euo pipefail

case ${1-} in # the two jobs are this script again
  shard) exec dualtd sweep "$2" --out "$3" --shard "$SLURM_ARRAY_TASK_ID/$4" ;;
  merge) exec dualtd merge "$2" ;;
esac

experiment=${1:?pass an experiment, a folder and a number of shards}
folder=${2:?pass a folder and a number of shards}
shards=${3:?pass a number of shards}
shift 3
dualtd sweep "$experiment" --out "$folder" --dry-run
array=$(sbatch --parsable --array="0-$((shards - 1))" "$@" "$0" shard "$experiment" "$folder" "$shards")
sbatch --dependency="afterok:${array%%;*}" --kill-on-invalid-dep=yes "$@" "$0" merge "$folder"
