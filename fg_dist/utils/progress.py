"""The progress bar of every command."""

import logging
import sys
import threading

from tqdm import tqdm


class ProgressBar(tqdm):
    """A `tqdm` without a monitor thread. The calling program's bars are unaffected."""

    monitor_interval = 0


# tqdm's default lock is a named semaphore, which Python reports as leaked whenever a job is killed.
ProgressBar.set_lock(threading.RLock())


def create_progress_bar(
    description: str, total: int, *, initial: int = 0, unit: str = "images", enabled: bool = True
) -> tqdm:
    """Create a bar on standard error. It redraws rarely in a log file, and respects `logging.disable`."""
    return ProgressBar(
        desc=description,
        total=total,
        initial=initial,
        unit=f" {unit}",
        disable=not enabled or logging.root.manager.disable >= logging.INFO,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        miniters=1,
        bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{rate_noinv_fmt}, {remaining} left{postfix}]",
    )
