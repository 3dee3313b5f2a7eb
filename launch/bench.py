"""Time a trainer on all of the launcher's processes against one. The arguments are `fg-dist bench`'s.

accelerate launch --config_file launch/engines/ddp.yaml --num_processes 4 launch/bench.py indicator
"""

import sys

from fg_dist.cli import main

if __name__ == "__main__":
    main(["bench", *sys.argv[1:]])
