"""Measuring a run's throughput, and warning when its data loader is the bottleneck."""

import logging
import time
from collections.abc import Iterator

import torch

from data_shards.stream import Batch
from fg_dist.utils.distributed import gather_from_ranks

log = logging.getLogger(__name__)

MAX_WAIT_FRACTION = 0.2
"""The fraction of the time spent waiting for data above which a warning is logged."""
MIN_WINDOW_SECONDS = 5
"""The minimum window over which that fraction is checked, so that one slow read cannot dominate."""


class ThroughputMonitor:
    def __init__(self, batch_size: int, workers: int) -> None:
        self.batch_size, self.workers = batch_size, workers
        self._is_first_interval, self._has_warned = True, False
        self._window_seconds = self._window_wait_seconds = 0.0
        self.reset_interval()

    def time_batches(self, batches: Iterator[list[Batch]], device: torch.device) -> Iterator[list[Batch]]:
        # Python runs ahead of a GPU, so a wait costs nothing while the previous step is still running.
        previous_step_end = torch.cuda.Event() if device.type == "cuda" else None
        request_time = time.perf_counter()
        for micro_batches in batches:
            self._step_count += 1
            if previous_step_end is None or previous_step_end.query():
                self._wait_seconds += time.perf_counter() - request_time
            yield micro_batches
            if previous_step_end is not None:
                previous_step_end.record()
            request_time = time.perf_counter()

    def read_metrics(self) -> dict[str, float]:
        """Return the throughput and the wait fraction since the last call. All ranks must call this."""
        ranks = gather_from_ranks(lambda: (time.perf_counter() - self._start_time, self._wait_seconds))
        seconds, wait_seconds = max(ranks, key=lambda times: times[1])  # The slowest rank blocks all others.
        throughput = self._step_count * self.batch_size / seconds
        # The first batch waits for the workers to start.
        if not self._is_first_interval and not self._has_warned:
            self._check_wait_fraction(seconds, wait_seconds)
        self._is_first_interval = False
        self.reset_interval()
        return {"images_per_second": throughput, "data_wait": wait_seconds / seconds}

    def reset_interval(self) -> None:
        self._start_time, self._step_count, self._wait_seconds = time.perf_counter(), 0, 0.0

    def _check_wait_fraction(self, seconds: float, wait_seconds: float) -> None:
        self._window_seconds += seconds
        self._window_wait_seconds += wait_seconds
        if self._window_seconds < MIN_WINDOW_SECONDS:
            return
        if (fraction := self._window_wait_seconds / self._window_seconds) > MAX_WAIT_FRACTION:
            hint = format_loader_hint(self.workers)
            log.warning("The run waits for data %.0f%% of the time. %s", 100 * fraction, hint)
            self._has_warned = True
        self._window_seconds = self._window_wait_seconds = 0.0


def format_loader_hint(workers: int) -> str:
    return (
        f"Each process has {workers} loader worker(s). Allocate more cores (--cpus-per-task, 16 for each "
        "GPU), raise --workers, or install torchcodec so that the GPU can decode. If cores are idle, copy "
        "the shards and the token cache to a local disk"
    )
