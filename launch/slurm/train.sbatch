#!/bin/bash
# One run on any number of nodes. From the repository's root, with the environment activated:
#
#   sbatch launch/slurm/train.sbatch launch/indicator.py --preset voc --data.train SHARDS --out RUN
#
# Edit the resources below, or override them, as in `sbatch --nodes=4 --partition=gpu ...`.
#SBATCH --job-name=fg-dist
# An H100 needs about 16 cores to load its images. More nodes speed up the indicator, but slow fusion down.
#SBATCH --nodes=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=64
#SBATCH --mem=128G
#SBATCH --time=4:00:00
#
# Preemption needs these. The two minutes are for one step and one checkpoint.
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Load your cluster's modules here.

exec bash "${FG_DIST_LAUNCH:-launch}/slurm/run.sh" "$@"
