"""The components of a training stage."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_shards.reader import Split
from fg_dist.engine.preemption import Preemption
from fg_dist.engine.task import Task
from fg_dist.engine.trainer import Trainer
from fg_dist.training.evaluator import Evaluator


@dataclass
class Stage:
    name: str
    task: Task[Any]
    evaluator: Evaluator
    fingerprints: dict[str, str | None] = field(default_factory=dict)
    """Checksums of the loaded weights, which must match when the run resumes."""
    parent_runs: list[Path] = field(default_factory=list)
    """The parent runs, whose training images count as this run's too."""
    fill_cache: Callable[[Split, Trainer, Preemption], AbstractContextManager[None]] | None = None
    """Precomputes the outputs that are the same in every epoch, and caches them until the context exits."""

    def get_input_fingerprints(self, train: Split) -> dict[str, str | None]:
        """Return the content of inputs.json."""
        return {"stage": self.name, "data.train": train.manifest.fingerprint, **self.fingerprints}
