"""Validating, visualizing, exporting and scoring a stage's model, during and after training."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_shards.reader import Split
from fg_dist.engine.trainer import Trainer
from fg_dist.transforms.geometry import crop_square_image

if TYPE_CHECKING:
    from fg_dist.training.config import StageConfig

log = logging.getLogger(__name__)

FINAL_PROBE_COUNT, VALIDATION_PROBE_COUNT, VISUALIZED_COUNT = 96, 16, 6
"""Training image counts for the final collapse check, a periodic check, and a visualization."""
VALIDATIONS_PER_RUN, MIN_VALIDATION_INTERVAL = 10, 25
MIN_SCORED_COUNT, MAX_SCORED_COUNT, TRAINED_PER_SCORED = 12, 1000, 200
"""By default, the number of scored images grows with the run, so validation takes little of its time."""


@dataclass(frozen=True)
class ValidationSchedule:
    steps: range
    """The steps after which the model is validated. Unless this is empty, the last step is validated too."""
    indices: list[int]
    """The indices of the `data.val` images that each validation scores."""

    @classmethod
    def from_config(cls, config: "StageConfig", total_steps: int, val: Split | None) -> "ValidationSchedule":
        default_interval = max(MIN_VALIDATION_INTERVAL, -(-total_steps // VALIDATIONS_PER_RUN))
        interval = default_interval if config.eval_every is None else config.eval_every
        default_count = default_interval * config.batch_size // TRAINED_PER_SCORED
        count = config.eval_images or min(max(default_count, MIN_SCORED_COUNT), MAX_SCORED_COUNT)
        steps = range(interval, total_steps + 1, interval) if interval else range(0)
        return cls(steps, val.get_spaced_indices(count) if val else [])

    def is_due(self, step: int) -> bool:
        return bool(self.steps) and (step in self.steps or step == self.steps.stop - 1)


def load_probe_images(split: Split, size: int, count: int = FINAL_PROBE_COUNT) -> Tensor:
    """Return the first `count` images of a fixed sample of `split`, as uint8 (B, 3, size, size)."""
    indices = np.random.default_rng(0).choice(len(split), min(FINAL_PROBE_COUNT, len(split)), replace=False)
    return torch.stack([crop_square_image(x.photo(), size) for x in split.read(indices[:count])])


class Evaluator(ABC):
    """Evaluates without affecting training. `images` are uint8 training images (B, 3, S, S)."""

    def __init__(self, image_size: int) -> None:
        self.image_size = image_size
        self._was_collapsed = False

    @abstractmethod
    def visualize_outputs(self, images: Tensor) -> Image.Image:
        """Return a visualization of the model's outputs."""

    @abstractmethod
    def export_model(self, directory: Path, images: Tensor) -> dict[str, Any]:
        """Write the trained model, and return its entries for results.json. All ranks must call this."""

    @abstractmethod
    def restore_model(self, directory: Path) -> None:
        """Load the weights that `export` wrote. All ranks must call this."""

    @abstractmethod
    def score_split(self, split: Split, trainer: Trainer) -> dict[str, Any]:
        """Return the scores of the whole split. All ranks must call this."""

    @abstractmethod
    def score_sample(self, split: Split, indices: list[int], trainer: Trainer) -> dict[str, float]:
        """Return the main scores of the images at `indices`. All ranks must call this."""

    @abstractmethod
    def check_validation_data(self, split: Split) -> None:
        """Raise `InputError` if `score` would fail on `split`."""

    def check_collapse(self, images: Tensor) -> dict[str, Any]:
        """Return the result of the check for collapse, which is empty if the model has none."""
        return {}

    def get_checkpoint_metadata(self, images: Tensor) -> dict[str, Any]:
        """Calibrate the model on `images`, and return the metadata needed to load a checkpoint as a model."""
        return {}

    def validate(
        self, step: int, images: Tensor, val: Split | None, indices: list[int], trainer: Trainer
    ) -> dict[str, float]:
        """Check for collapse, score `indices` of `val`, and return the values to log. All ranks must call."""
        values: dict[str, float] = {}
        if check := self.check_collapse(images):
            measures = {"collapsed": float(check["collapsed"]), **check["collapse_measures"]}
            values |= {f"collapse/{name}": x for name, x in measures.items()}
            if check["collapsed"] and not self._was_collapsed:
                reasons = "; ".join(check["collapse_reasons"])
                log.warning("At step %d, the run has COLLAPSED: %s", step, reasons)
            elif self._was_collapsed and not check["collapsed"]:
                log.info("At step %d, the run is no longer collapsed", step)
            self._was_collapsed = check["collapsed"]
        if val:
            scores = self.score_sample(val, indices, trainer)
            values |= {f"val/{name}": x for name, x in scores.items()}
            summary = ", ".join(f"{name} {x:.1f}" for name, x in scores.items())
            log.info("Step %d, on %d images: %s", step, len(indices), summary)
        return values
