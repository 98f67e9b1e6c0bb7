#!/bin/bash
# Token shards:  sbatch slurm/prepare.sbatch RECIPE [key=value ...]
# Submit with flowlm's environment active, or with FLOWLM_PYTHON set to its python.
# Options before the script's name replace the ones below.
#SBATCH --job-name=flowlm-prepare
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --time=8:00:00
#SBATCH --open-mode=append
#SBATCH --requeue

set -euo pipefail
python=("${FLOWLM_PYTHON:-python3}" -P -m)
exec "${python[@]}" flowlm_launch.cluster.supervisor -- "${python[@]}" flowlm_launch prepare "$@"
