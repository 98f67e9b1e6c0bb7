#!/bin/bash
# Training, one task for each GPU:  sbatch [--nodes=4] slurm/train.sbatch RECIPE [key=value ...]
# Submit with flowlm's environment active, or with FLOWLM_PYTHON set to its python.
# Options before the script's name replace the ones below.
#SBATCH --job-name=flowlm-train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --open-mode=append
#SBATCH --requeue

set -euo pipefail
python=("${FLOWLM_PYTHON:-python3}" -P -m)
exec "${python[@]}" flowlm_launch.cluster.supervisor -- "${python[@]}" flowlm_launch train "$@"
