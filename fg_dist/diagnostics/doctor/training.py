"""The checks that train: a few steps of each stage through the real loop, on random weights."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from data_shards.order import BatchPartition
from data_shards.reader import Split
from data_shards.stream import Batch, Stream
from fg_dist.autotune.selection import KERNEL_SELECTOR, format_times
from fg_dist.diagnostics.doctor.check_results import CheckResult
from fg_dist.engine.checkpoints import CHECKPOINTS, FROZEN
from fg_dist.engine.throughput import MAX_WAIT_FRACTION, format_loader_hint
from fg_dist.engine.trainer import Trainer
from fg_dist.models.serialization import MODEL_FILE_NAME
from fg_dist.profiling.memory import get_peak_gib, reset_peak_memory
from fg_dist.profiling.steps import profile_steps
from fg_dist.training.run import open_stage
from fg_dist.training.stage import Stage
from fg_dist.utils.compat import tree_map_only

TIMED_STEPS = 3
LOADER_ROUNDS = 3
"""The loader is timed over this many micro-batches from each worker."""


@dataclass
class StageReport:
    stage: CheckResult
    loader: CheckResult
    disk_bytes: int
    """The maximum disk space that such a run needs in its directory. It is known only on rank 0."""


def check_training(build: Callable[[Any], Stage], config: Any, split: Split) -> StageReport:
    """Train, save, export and score with `config`. Then time the device and the loader on `split`."""
    with open_stage(build, config) as run:
        trainer, partition = run.trainer, run.trainer.partition
        reset_peak_memory(trainer.device)
        run.complete()
        create_stream = partial(run.stage.task.create_stream, split, seed=partition.rank)
        (micro_batches,) = create_stream(partition).load_steps(range(1), workers=trainer.workers)
        device_throughput = _measure_device_throughput(trainer, micro_batches)
        size = partition.max_micro_batch_size
        loader_throughput = _measure_loader_throughput(create_stream(BatchPartition(size, size)), trainer)
    text = (
        f"Trained {config.steps} steps at batch {partition.batch_size}, saved and exported, in "
        f"{get_peak_gib(trainer.device):.1f} GiB; {device_throughput * partition.world_size:.0f} images/s"
    )
    if not trainer.runtime.compiles:
        text += " without torch.compile"
    loader_result = _check_loader(loader_throughput, device_throughput, trainer.workers)
    return StageReport(CheckResult("ok", text), loader_result, _estimate_disk_bytes(config))


def report_kernel_checks(device: torch.device) -> CheckResult:
    """Report on the checks that the stages ran before their first steps."""
    if not KERNEL_SELECTOR.history:
        reason = "They need a GPU" if device.type == "cpu" else "This config does not use them"
        return CheckResult("skipped", reason)
    for check, outcomes in KERNEL_SELECTOR.history:
        for candidate, outcome in outcomes.items():
            if outcome.fault:
                hint = (
                    "fix the C compiler if it failed above, or reinstall PyTorch with its bundled Triton. "
                    "Until then, training falls back to another kernel, and its results are correct"
                )
                return CheckResult("FAILED", f"{check.label}: '{candidate}' {outcome.fault}", hint)
    timings = [f"{check.label}: {format_times(outcomes)}" for check, outcomes in KERNEL_SELECTOR.history]
    return CheckResult("ok", ". ".join(["They agree with the reference", *timings]))


def _measure_device_throughput(trainer: Trainer, micro_batches: list[Batch]) -> float:
    """Return this rank's images per second, when it never waits for data."""
    if trainer.device.type == "cuda":
        micro_batches = tree_map_only(torch.Tensor, lambda x: x.pin_memory(), micro_batches)
    seconds = profile_steps(trainer, [micro_batches] * (1 + TIMED_STEPS), progress=1)
    return trainer.partition.batch_size / trainer.partition.world_size / seconds


def _measure_loader_throughput(stream: Stream, trainer: Trainer) -> float:
    """Return this rank's images per second, once every worker has delivered a micro-batch."""
    round_size = max(1, trainer.workers)
    steps, pin_memory = range((1 + LOADER_ROUNDS) * round_size), trainer.device.type == "cuda"
    times = [
        time.perf_counter() for _ in stream.load_steps(steps, workers=trainer.workers, pin_memory=pin_memory)
    ]
    return LOADER_ROUNDS * round_size * stream.partition.batch_size / (times[-1] - times[round_size - 1])


def _check_loader(loader_rate: float, device_rate: float, workers: int) -> CheckResult:
    # Workers load while the device computes. Without any, loading and computing alternate.
    wait_fraction = 1 - loader_rate / device_rate if workers else device_rate / (device_rate + loader_rate)
    text = f"Each process loads {loader_rate:.0f} images/s, and its device consumes {device_rate:.0f}"
    if wait_fraction <= MAX_WAIT_FRACTION:
        return CheckResult("ok", text)
    text += f", so it would wait {wait_fraction:.0%} of the time"
    return CheckResult("warning", text, format_loader_hint(workers))


def _estimate_disk_bytes(config: Any) -> int:
    """Return the size of the kept checkpoints, one being written, the frozen networks and the model."""
    checkpoint_sizes = [path.stat().st_size for path in Path(config.out).glob("checkpoints/step-*")]
    if not checkpoint_sizes:
        return 0
    shared_files = (Path(config.out, MODEL_FILE_NAME), Path(config.out, CHECKPOINTS, FROZEN))
    shared_bytes = sum(path.stat().st_size for path in shared_files)
    return (config.keep_checkpoints + 1) * max(checkpoint_sizes) + shared_bytes
