"""The signals by which a scheduler asks a job to stop."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
"""Schedulers send these to every process of a job. Loader workers ignore them, so that the job can save."""
