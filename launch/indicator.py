"""Train the foreground indicator.

accelerate launch launch/indicator.py --preset small --data.train SHARDS --data.val SHARDS --out RUN
"""

from fg_dist.cli import train

if __name__ == "__main__":
    train("indicator")
