"""Timing and counting a trainer's steps without its loader. The learning rate is 0. All ranks must call."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

from data_shards.stream import Batch
from fg_dist.engine.trainer import Trainer
from fg_dist.utils.timing import measure_seconds


def run_steps(trainer: Trainer, steps: Sequence[list[Batch]], *, progress: float) -> None:
    """Run `steps` at `progress`, the completed fraction of the run, which controls the warm start."""
    for micro_batches in steps:
        trainer.step(micro_batches, lr=0, progress=progress)


def profile_steps(trainer: Trainer, steps: Sequence[list[Batch]], *, progress: float) -> float:
    """Return the mean seconds of all `steps` but the first, which is a warm-up."""
    run = partial(run_steps, trainer, progress=progress)
    run(steps[:1])
    return measure_seconds(partial(run, steps[1:]), trainer.device) / len(steps[1:])


def run_eagerly(trainer: Trainer) -> AbstractContextManager[None]:
    """Disable compilation and CUDA graphs, which hide a step's operations from a dispatch mode."""
    return trainer.runtime.override(compiles=False, graphs="none")
