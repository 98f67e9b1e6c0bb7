#!/bin/bash
# The feature cache:  sbatch [--array=0-7] slurm/cache.sbatch RECIPE [key=value ...]
# Submit with flowlm's environment active, or with FLOWLM_PYTHON set to its python.
# Options before the script's name replace the ones below.
#SBATCH --job-name=flowlm-cache
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=12
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --open-mode=append
#SBATCH --requeue

set -euo pipefail
python=("${FLOWLM_PYTHON:-python3}" -P -m)
if [[ -v SLURM_ARRAY_TASK_ID ]]; then
    set -- "$@" --task="$SLURM_ARRAY_TASK_ID" --tasks="$SLURM_ARRAY_TASK_COUNT"
fi
exec "${python[@]}" flowlm_launch.cluster.supervisor -- "${python[@]}" flowlm_launch cache "$@"
