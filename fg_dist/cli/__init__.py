"""The command line. Each command imports what it needs when it runs, so `--help` imports no torch."""

from fg_dist.cli.entry import main
from fg_dist.cli.training import train

__all__ = ["main", "train"]
