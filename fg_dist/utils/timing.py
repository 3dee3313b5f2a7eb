"""Timing a call by the wall clock, including the work that it queues on a device."""

import time
from collections.abc import Callable

import torch


def measure_seconds(call: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start_time = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start_time


def measure_min_seconds(
    call: Callable[[], object], device: torch.device, *, max_count: int, max_seconds: float
) -> float:
    """Return the shortest of up to `max_count` timings. No timing starts after `max_seconds`."""
    timings: list[float] = []
    while len(timings) < max_count and sum(timings) < max_seconds:
        timings.append(measure_seconds(call, device))
    return min(timings)
