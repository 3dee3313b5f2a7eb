"""Train a slot model with a trained indicator fused in.

accelerate launch launch/fusion.py --preset small --data.train SHARDS --indicator RUN --out RUN
"""

from fg_dist.cli import train

if __name__ == "__main__":
    train("fusion")
