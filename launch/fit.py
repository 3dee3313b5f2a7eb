"""Pack a directory of images and train both stages, on several GPUs. The arguments are `fg-dist fit`'s.

accelerate launch --config_file launch/engines/ddp.yaml --num_processes 4 launch/fit.py IMAGES --out DIR
"""

import sys

from fg_dist.cli import main

if __name__ == "__main__":
    main(["fit", *sys.argv[1:]])
