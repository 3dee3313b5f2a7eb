#!/bin/bash
# One run for each config file, which must set a distinct `out`. `fg-dist sweep --slurm` submits this.
#
#   sbatch --array=0-2 launch/slurm/array.sbatch launch/indicator.py a.yaml b.yaml c.yaml
#
# An H100 needs about 16 cores to load its images.
#SBATCH --job-name=fg-dist
#SBATCH --nodes=1 --gres=gpu:1 --cpus-per-task=16 --mem=32G --time=4:00:00
#
# Preemption needs these, as in train.sbatch.
#SBATCH --ntasks-per-node=1 --signal=B:USR2@120 --requeue --open-mode=append

# Load your cluster's modules here.

trainer=$1
files=("${@:2}")
config=${files[${SLURM_ARRAY_TASK_ID:?submit this with --array}]:?more array tasks than config files}
exec bash "${FG_DIST_LAUNCH:-launch}/slurm/run.sh" "$trainer" --config "$config"
