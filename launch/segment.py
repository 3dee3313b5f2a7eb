"""Segment images on several GPUs. The arguments are `fg-dist segment`'s.

accelerate launch --config_file launch/engines/ddp.yaml --num_processes 4 \\
    launch/segment.py RUN IMAGES --out DIR
"""

import sys

from fg_dist.cli import main

if __name__ == "__main__":
    main(["segment", *sys.argv[1:]])
