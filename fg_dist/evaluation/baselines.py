"""Baselines that need no training."""

import math
from functools import cache

import numpy as np
from torch import Tensor

from fg_dist.evaluation.metrics import Scores, score_foreground, score_masks
from fg_dist.evaluation.protocols import (
    GroundTruth,
)
from fg_dist.layers.config import MAX_CLUSTERED_SIZE
from fg_dist.layers.merging import find_hierarchy, one_hot
from fg_dist.models.base import CLUSTERS, INSTANCES, Model, Prediction
from fg_dist.refinement import steps

UNTRAINED = "untrained clusters"
MAX_BASELINE_PATCHES = 80**2
"""The patch count of `MAX_CLUSTERED_SIZE` at 14 px. Smaller patches reach it at a smaller image size."""


def can_cluster_keys(model: Model) -> bool:
    """Return whether the model has a ViT whose keys fit in memory as a matrix of all pairs of patches."""
    if not model.backbone or model.image_size > MAX_CLUSTERED_SIZE:
        return False
    return model.backbone.get_grid_size(model.image_size) ** 2 <= MAX_BASELINE_PATCHES


def compute_untrained_clusters(raw: Prediction, refined: Prediction, refine: str) -> dict[str, Tensor]:
    """Return masks (B, K, h, w) from the ViT's keys alone, with the model's count and refinement."""
    if raw.keys is None:
        return {}
    mask_count = refined.reported_masks.shape[1]
    hierarchy = find_hierarchy(raw.keys, None, mask_count)
    # These sources may have a different mask count for each image.
    masks = raw.masks.get(CLUSTERS, raw.masks.get(INSTANCES))
    counts = mask_count if masks is None else masks.any(dim=(2, 3)).sum(dim=1)
    masks = one_hot(hierarchy.cut(counts), mask_count).mT.unflatten(2, raw.keys.shape[1:3])
    untrained = Prediction(raw.images, raw.slots, {CLUSTERS: masks})
    return {UNTRAINED: steps.refine_masks(untrained, refine, None).reported_masks}


def score_constant_baselines(truth: GroundTruth, mask_count: int) -> dict[str, Scores]:
    all_foreground = np.ones(truth.instances.shape, dtype=bool)
    return {
        f"grid of {mask_count}": score_masks(create_fixed_grid(mask_count, len(all_foreground)), truth),
        "all foreground": score_masks(all_foreground, truth) | score_foreground(all_foreground, truth),
    }


@cache
def create_fixed_grid(cell_count: int, size: int) -> np.ndarray:
    """Return a label map (size, size) with rows of near-square cells."""
    rows = np.array_split(np.arange(cell_count), round(math.sqrt(cell_count)))
    pixels = np.arange(size)
    return np.stack([cells[pixels * len(cells) // size] for cells in rows])[pixels * len(rows) // size]
