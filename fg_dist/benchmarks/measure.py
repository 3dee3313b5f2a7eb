"""Timing benchmarks, and measuring the machine's peak matrix multiplication rate."""

import platform
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
from joblib import cpu_count

from fg_dist.benchmarks.timing_lock import hold_exclusive_lock
from fg_dist.config.schema import Values
from fg_dist.engine.hardware import get_fastest_precision, is_cpu_only
from fg_dist.profiling.memory import get_peak_gib, read_proc_field, reset_peak_memory
from fg_dist.profiling.operations import find_top_kernels
from fg_dist.utils.timing import measure_min_seconds, measure_seconds

Measurement = dict[str, Any]
"""The measurements of one implementation. `median`, `low` and `high` are in images per second."""

MAX_MATMUL_SECONDS = 5

_PACKAGES = ("fg-dist", "torch", "triton", "timm", "accelerate", "pillow", "numpy")


@dataclass(frozen=True)
class Options:
    directory: Path
    """The directory for the benchmarks' shared inputs and for their runs."""
    data: str | None
    repeats: int
    overrides: Values
    """The config values that override the trainers' defaults."""
    profile: bool = False
    """Whether to also time a trainer's step without its loader, and to list its top kernels."""


def summarize_rates(rates: Sequence[float], peak_gib: float) -> Measurement:
    return {"median": statistics.median(rates), "low": min(rates), "high": max(rates), "peak_gib": peak_gib}


def benchmark_interleaved(
    variants: Mapping[str, Callable[[], object]], options: Options, *, image_count: int, device: torch.device
) -> dict[str, Measurement]:
    """Time calls that each process `image_count` images, interleaved so that drift affects all equally."""
    rates: dict[str, list[float]] = {name: [] for name in variants}
    peaks = {}
    for call in variants.values():
        call()
    with hold_exclusive_lock(options.directory):
        for _ in range(options.repeats):
            for name, call in variants.items():
                reset_peak_memory(device)
                rates[name].append(image_count / measure_seconds(call, device))
                peaks[name] = get_peak_gib(device)
        measurements = {name: summarize_rates(rates[name], peaks[name]) for name in variants}
        if options.profile and "ours" in variants:
            measurements["ours"]["top_kernels"] = find_top_kernels(variants["ours"], device)
    return measurements


def add_flop_counts(measurement: Measurement, gflop_per_image: float, matmul_gflops: float) -> Measurement:
    counts = {"gflop_per_image": gflop_per_image, "matmul_gflops": matmul_gflops}
    return measurement | counts | {"matmul_share": measurement["median"] * gflop_per_image / matmul_gflops}


def measure_matmul_gflops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the best rate, in GFLOP/s, at which the device multiplies two large square matrices."""
    size = 8192 if device.type == "cuda" else 1536
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    multiply = partial(torch.mm, a, b, out=out)
    seconds = measure_min_seconds(multiply, device, max_count=8, max_seconds=MAX_MATMUL_SECONDS)
    return 2 * size**3 / 1e9 / seconds


def describe_machine() -> dict[str, Any]:
    installed = {x.name.lower().replace("_", "-"): x.version for x in distributions()}
    return {
        "cpu": read_proc_field("/proc/cpuinfo", "model name") or platform.machine(),
        "cores": cpu_count(),
        "gpu": None if is_cpu_only() else torch.cuda.get_device_name(),
        "bf16": get_fastest_precision(is_cpu_only()) == "bf16",
        "versions": {"python": platform.python_version(), **{x: installed.get(x) for x in _PACKAGES}},
    }
