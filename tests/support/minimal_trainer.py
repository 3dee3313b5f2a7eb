"""A trainer without torch that follows run.sh's stop protocol. Its last argument is its output directory.

Attempt N writes `N.started.RANK-of-WORLD_SIZE` on each rank, waits for a stop request, and writes `N.saved`.
"""

import os
import signal
import sys
import time
from pathlib import Path

SAVE_SECONDS = 0.5
"""The duration of the simulated save, within which a premature kill would show."""


def wait_for_any(*paths):
    while not any(path.exists() for path in paths):
        time.sleep(0.05)


def main():
    directory, attempt = Path(sys.argv[-1]), os.environ.get("SLURM_RESTART_COUNT", "0")
    rank, world_size = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")
    signalled_file, saved_file = directory / f"{attempt}.signalled", directory / f"{attempt}.saved"
    directory.mkdir(exist_ok=True)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: signalled_file.touch())
    (directory / f"{attempt}.started.{rank}-of-{world_size}").write_text(str(os.getpid()))

    if rank == "0":
        wait_for_any(signalled_file, stop_file := Path(os.environ["FG_DIST_STOP_FILE"]))
        time.sleep(SAVE_SECONDS)
        # A real save is a collective, which fails if any rank has exited.
        if not all(Path("/proc", x.read_text()).exists() for x in directory.glob(f"{attempt}.started.*")):
            sys.exit("Cannot save, since another rank has exited")
        stop_file.write_text("step 1\n")
        saved_file.touch()
    wait_for_any(saved_file)


if __name__ == "__main__":
    main()
