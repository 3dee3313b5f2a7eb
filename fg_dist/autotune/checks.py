"""The interface of a check, which compares and times the implementations of one operation."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from fg_dist.utils.errors import format_one_line

TIMING_COUNT, CALLS_PER_TIMING = 5, 4
MAX_TIMING_SECONDS = 1.0

Benchmark = Callable[[str], float | None]
"""Runs a candidate, and returns its milliseconds per call. Raises `MismatchError` if its values are wrong.

A fallback that returns None is selected only if every other candidate fails.
"""


class MismatchError(Exception):
    """A candidate's values differ from the fallback's. In the log, the message follows its name."""


class Check(Protocol):
    """A comparison of implementations. It must be picklable, since it runs in a subprocess."""

    @property
    def candidates(self) -> tuple[str, ...]:
        """The implementations. The last is the fallback, which is trusted and is measured first."""

    @property
    def label(self) -> str:
        """The subject of the log line."""

    def get_cache_key(self) -> str:
        """Return the inputs that decide the outcome, except the batch size, the GPU and the libraries."""

    def create_benchmark(self, batch_size: int, device: torch.device) -> Benchmark: ...


class Outcome(NamedTuple):
    milliseconds: float | None = None
    """The time per call, if the candidate is correct and was timed."""
    fault: str | None = None


def measure_candidate(benchmark: Benchmark, candidate: str) -> Outcome:
    try:
        return Outcome(benchmark(candidate))
    except MismatchError as error:
        return Outcome(fault=str(error))
    except Exception as error:  # Triton, the C compiler, the assembler and the driver raise different types.
        return Outcome(fault=f"cannot run ({type(error).__name__}: {format_one_line(error)})")


def time_on_device(call: Callable[[], object]) -> float:
    """Return the milliseconds per call by the GPU's clock, which include its waits for the next launch.

    The minimum is taken, since other processes on the node can only add time.
    """
    deadline, timings, call_count = time.monotonic() + MAX_TIMING_SECONDS, list[float](), 1
    while len(timings) < TIMING_COUNT and (not timings or time.monotonic() < deadline):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(call_count):
            call()
        end.record()
        end.synchronize()
        timings.append(start.elapsed_time(end) / call_count)
        call_count = CALLS_PER_TIMING  # The first timing is a single call, in case it is slow.
    return min(timings)
