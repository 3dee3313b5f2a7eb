"""The metrics, for masks and labels passed as tensors or arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fg_dist.evaluation.metrics import average_scores, encode_runs, score_masks
from fg_dist.evaluation.protocols import IGNORED, GroundTruth
from fg_dist.evaluation.upsample import to_label_map
from fg_dist.utils.errors import InputError

MAX_IDS = 1024
"""The maximum number of ids in one map. A map with more is a natural image, or has been interpolated."""


def score(
    masks: Tensor | np.ndarray, instances: Tensor | np.ndarray, classes: Tensor | np.ndarray | None = None
) -> dict[str, Any]:
    """Return `per_image` and the mean `mbo_i`, `miou`, `fg_ari` and, with classes, `mbo_c`, in percent.

    Args:
        masks: ids (B, H, W), or soft masks (B, K, h, w), which are upsampled before their argmax.
        instances: the objects' ids (B, H, W). 0 is the background, and negative pixels are ignored.
        classes: the classes' ids, likewise.
    """
    true_instances = _validate_ids("instances", instances)
    true_classes = true_instances if classes is None else _validate_ids("classes", classes)
    if masks.ndim == 4 and masks.shape[1] > 256:
        raise InputError(f"soft masks must be (B, K, h, w) with K up to 256; got {tuple(masks.shape)}")
    if masks.ndim == 4:
        masks = masks.detach() if isinstance(masks, Tensor) else torch.from_numpy(masks.astype(np.float32))
        masks = np.stack([to_label_map(x, true_instances.shape[1:]) for x in masks])
    predicted = _validate_ids("masks", masks)
    if not predicted.shape == true_instances.shape == true_classes.shape:
        shapes = f"{predicted.shape}, {true_instances.shape} and {true_classes.shape}"
        raise InputError(f"masks, instances and classes must cover the same pixels; got {shapes}")

    per_image = []
    for predicted_ids, instance_ids, class_ids in zip(predicted, true_instances, true_classes, strict=True):
        instance_map, class_map = (_renumber_ids(ids, is_truth=True) for ids in (instance_ids, class_ids))
        truth = GroundTruth(instance_map, class_map, instance_ids > 0)
        scores = score_masks(_renumber_ids(predicted_ids, is_truth=False), truth)
        per_image.append({name: x for name, x in scores.items() if classes is not None or name != "mbo_c"})
    return {**average_scores(per_image), "per_image": per_image}


def _validate_ids(name: str, values: Tensor | np.ndarray) -> np.ndarray:
    ids = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    if ids.ndim != 3 or ids.dtype.kind not in "iub" or not ids.size:
        raise InputError(f"{name} must be integers (B, H, W); got {ids.dtype} {ids.shape}")
    return ids


def _renumber_ids(ids: np.ndarray, *, is_truth: bool) -> np.ndarray:
    """Return the map with small ids. In ground truth, background and ignored pixels keep their meaning."""
    (values,), lengths = encode_runs(ids)
    distinct, new_ids = np.unique(values, return_inverse=True)
    if len(distinct) > MAX_IDS:
        raise InputError(f"an image has {len(distinct):,} ids, and the limit is {MAX_IDS:,}")
    if is_truth:
        new_ids = np.select([values < 0, values == 0], [IGNORED, 0], new_ids + 1)
    return np.repeat(new_ids.astype(np.int16), lengths).reshape(ids.shape)
