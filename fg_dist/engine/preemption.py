"""Stopping on request: any rank may receive the request, and all of them save the same step."""

import logging
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any, Self

from fg_dist.utils.distributed import gather_from_ranks, run_on_main_rank
from fg_dist.utils.launcher import has_launcher
from fg_dist.utils.signals import STOP_SIGNALS
from fg_dist.utils.write_errors import attach_path

log = logging.getLogger(__name__)

VOTE_SECONDS, VOTE_STEPS = 1.0, 32
"""The target interval and the maximum step count between stop votes, which synchronise with the device."""


class Stopped(SystemExit):
    """The run is saved but unfinished."""


class Preemption:
    """Defers stop signals from entry until `release`, so that the loop can act on them between two steps.

    A batch script cannot signal the ranks through their launcher, so it creates FG_DIST_STOP_FILE.
    Writing a description of the saved state to that file tells the script to requeue the job.
    """

    def __init__(self) -> None:
        name = os.environ.get("FG_DIST_STOP_FILE")
        self._stop_file = Path(name) if name else None
        self._launcher_pid = os.getppid() if has_launcher() else None
        self._is_signalled = False
        self._steps_to_vote = self._steps_between_votes = 1
        self._vote_time = time.monotonic()

    def __enter__(self) -> Self:
        # Python delivers signals only to the main thread, and a notebook may train on another.
        signals = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self._handlers = {number: signal.signal(number, self._handle_signal) for number in signals}
        return self

    def __exit__(self, *_: Any) -> None:
        self.release()

    def release(self) -> None:
        """Restore the previous signal handlers. Call this after the last save."""
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def should_stop(self, *, vote_now: bool) -> bool:
        """Return whether to stop now. All ranks must call this after every step, and get the same result."""
        self._steps_to_vote -= 1
        if self._steps_to_vote and not vote_now:
            return False
        previous_vote_time, self._vote_time = self._vote_time, time.monotonic()
        votes = gather_from_ranks(lambda: (self._is_stop_requested(), self._vote_time - previous_vote_time))
        requests, seconds = zip(*votes, strict=True)
        steps = int(self._steps_between_votes * VOTE_SECONDS / max(seconds))
        self._steps_to_vote = self._steps_between_votes = max(1, min(steps, VOTE_STEPS))
        return any(requests)

    def report_stop(self, saved: str) -> Stopped:
        """Report a completed save, which `saved` describes, and return the exception to raise."""
        log.info("Stopped on request, with %s saved. The same command resumes the run", saved)
        if not (stop_file := self._stop_file):
            return Stopped(os.EX_TEMPFAIL)
        with attach_path(stop_file):
            run_on_main_rank(lambda: stop_file.write_text(f"{saved}\n"))
        return Stopped(0)  # The launcher would report any other status as a crash.

    def _handle_signal(self, signal_number: int, _: Any) -> None:
        if not self._is_signalled:  # Logging could re-enter a write that this signal interrupted.
            os.write(2, f"\n{signal.Signals(signal_number).name}: saving after the current step\n".encode())
        self._is_signalled = True

    def _is_stop_requested(self) -> bool:
        # A signal to the launcher alone terminates it, and its orphaned ranks would keep training.
        is_orphaned = self._launcher_pid not in (None, os.getppid())
        return self._is_signalled or is_orphaned or (self._stop_file is not None and self._stop_file.exists())
