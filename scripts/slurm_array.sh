#!/usr/bin/env bash
# One sweep as a Slurm job array, and a job that merges its shards once all have succeeded:
#
#     scripts/slurm_array.sh EXPERIMENT.toml FOLDER SHARDS [OPTIONS] [-- MERGE_OPTIONS]
#
# OPTIONS go to sbatch for each shard, such as `--gpus=1 --cpus-per-task=8 --mem=8G --time=60`.
# The merge gets MERGE_OPTIONS, which by default are OPTIONS without those that ask for GPUs.
#
# `dualtd` must be on PATH, and FOLDER on a file system that the nodes share. After a failure or a
# time limit, run the same command again.
#
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

case ${1-} in # the jobs are copies of this script
  shard)
    # Not every cluster confines a job to its cores. joblib, which counts them, obeys this.
    export LOKY_MAX_CPU_COUNT=$SLURM_CPUS_ON_NODE
    exec dualtd sweep "$2" --out "$3" --shard "$(($4 + SLURM_ARRAY_TASK_ID))/$5"
    ;;
  merge) exec dualtd merge "$2" ;;
esac

experiment=${1:?pass an experiment, a folder and a number of shards}
folder=${2:?pass a folder and a number of shards}
shards=${3:?pass a number of shards}
shift 3

# Neither list starts empty, as bash before 4.4 would take that for unset.
options=(--parsable) merge_options=(--kill-on-invalid-dep=yes)
while (($#)) && [[ $1 != -- ]]; do
  options+=("$1")
  case ${1%%=*} in
    -G | --gpu* | --*-per-gpu | --gres* | -a | --array)
      [[ $1 == *=* ]] || { options+=("$2") && shift; }
      ;;
    -G* | -a*) ;;
    *) merge_options+=("$1") ;;
  esac
  shift
done
if (($#)); then merge_options=("${merge_options[0]}" "${@:2}"); fi

dualtd sweep "$experiment" --out "$folder" --shard "0/$shards" --dry-run

# Two settings limit an array's size, so more shards than that go into several arrays.
size=$(scontrol show config | grep -oE '(^MaxArraySize *= *|max_array_tasks=)[0-9]+' |
  grep -oE '[0-9]+' | sort -n | sed -n 1p)
if ((size == 0)); then
  echo "This cluster has no job arrays; use slurm_distributed.sh" >&2
  exit 2
fi
dependency=afterok
for ((first = 0; first < shards; first += size)); do
  count=$((shards - first < size ? shards - first : size))
  job=$(sbatch --array="0-$((count - 1))" "${options[@]}" \
    "$0" shard "$experiment" "$folder" "$first" "$shards")
  job=${job%%;*} # the cluster's name may follow
  echo "Submitted job array $job"
  dependency+=:$job
done
sbatch "${merge_options[@]}" --dependency="$dependency" "$0" merge "$folder"
