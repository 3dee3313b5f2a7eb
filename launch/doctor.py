"""Check that a job started like this one could train. The arguments are `fg-dist doctor`'s.

accelerate launch --config_file launch/engines/ddp.yaml --num_processes 4 launch/doctor.py
sbatch launch/slurm/train.sbatch launch/doctor.py
"""

import sys

from fg_dist.cli import main

if __name__ == "__main__":
    main(["doctor", *sys.argv[1:]])
