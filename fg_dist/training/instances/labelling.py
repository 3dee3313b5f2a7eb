"""Turning a teacher's prediction into pseudo-masks, each an object or an uncertain region."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from fg_dist.evaluation.upsample import to_label_maps
from fg_dist.models.base import Prediction
from fg_dist.models.hosts.instances import SCORE_EXPONENT

MAX_MASKS = 24
"""The number of ids in an image's label map, including 0 for the background."""
MIN_AREA = 0.003
UNCERTAIN_WEIGHT, UNCERTAIN_OBJECTNESS = 0.6, 0.3
MAX_OBJECT_BORDER = 0.35
"""The fraction of the image's border from which a cluster is no object."""
FOREGROUND_THRESHOLDS = {0.06: 0.5, 0.015: 0.58, 0: 0.66}
"""The mean foreground probability that a cluster needs to be an object, by its minimum area."""
MIN_UNCERTAIN_FOREGROUND = 0.37
MIN_OBJECT_CONFIDENCE, MIN_UNCERTAIN_CONFIDENCE = 0.3, 0.08
MIN_PASTED_WEIGHT, MIN_PASTED_AREA, MAX_PASTED_BORDER = 0.6, 0.015, 0.08


class PseudoMasks(NamedTuple):
    """One image's pseudo-masks. Each table has a row for each id, and zeros in unused rows."""

    labels: np.ndarray
    """uint8 (S, S)"""
    weights: np.ndarray
    """(MAX_MASKS,): the weight of the mask's loss."""
    objectness: np.ndarray
    """(MAX_MASKS,): 1 for an object, and `UNCERTAIN_OBJECTNESS` for an uncertain region."""
    is_pastable: np.ndarray
    """(MAX_MASKS,): whether the mask is a confident object that is large enough, and not cut off."""
    boxes: np.ndarray
    """(MAX_MASKS, 2, 2): the top left and bottom right corners as (y, x), from 0 to 1."""
    features: np.ndarray
    """(MAX_MASKS, C): the direction of the mask's mean ViT feature."""


class LabelledImage(NamedTuple):
    pixels: np.ndarray
    """uint8 (3, S, S)"""
    masks: PseudoMasks


def extract_pseudo_masks(prediction: Prediction, size: int, *, margin: float = 0) -> Iterator[PseudoMasks]:
    """Yield the pseudo-masks of each square image in `prediction`, at `size` pixels across.

    If the prediction has a background, its logit is lowered by `margin`.
    """
    assert prediction.features is not None and prediction.keys is not None
    features = F.layer_norm(prediction.features, prediction.features.shape[-1:])
    features = features.unflatten(1, prediction.keys.shape[1:3]).cpu()
    masks = prediction.reported_masks.clone()
    if prediction.background_label is not None:
        masks[:, prediction.background_label] *= math.exp(-margin)
    label_maps = to_label_maps(masks, (size, size))
    if prediction.scores is not None:
        for labels, scores, tokens in zip(label_maps, prediction.scores.cpu().numpy(), features, strict=True):
            yield _rate_scored_masks(labels, scores, tokens)
        return
    # As in clustering, every pixel counts as foreground without an indicator.
    foreground = torch.ones(len(features), 1, 1) if prediction.foreground is None else prediction.foreground
    planes = F.interpolate(foreground[:, None], size, mode="bilinear")[:, 0].cpu().numpy()
    for labels, plane, tokens in zip(label_maps, planes, features, strict=True):
        yield _rate_components(labels, plane, tokens)


def _rate_scored_masks(labels: np.ndarray, scores: np.ndarray, features: Tensor) -> PseudoMasks:
    confidences = scores ** (1 / SCORE_EXPONENT)
    weights = ((confidences - 0.1) / 0.5).clip(0, 1) * (confidences > MIN_OBJECT_CONFIDENCE)
    return build_pseudo_masks(labels, weights, confidences > MIN_UNCERTAIN_CONFIDENCE, features)


def _rate_components(clusters: np.ndarray, foreground: np.ndarray, features: Tensor) -> PseudoMasks:
    """Split `clusters` (S, S) into connected components, and rate each by its `foreground` and its border."""
    labels, count = np.zeros(clusters.shape, np.int32), 1
    for cluster in np.unique(clusters):
        components, component_count = scipy.ndimage.label(clusters == cluster)
        labels += (components + count - 1) * (components > 0)
        count += component_count
    areas, borders = _measure_masks(labels, count)
    means = np.bincount(labels.ravel(), foreground.ravel(), count) / (areas * labels.size).clip(1)
    thresholds = np.select([areas >= x for x in FOREGROUND_THRESHOLDS], list(FOREGROUND_THRESHOLDS.values()))
    is_object = (means > thresholds) & (borders < MAX_OBJECT_BORDER)
    weights = ((means - 0.4) / 0.3).clip(0, 1) * (1 - borders) ** 2
    is_kept = (means > MIN_UNCERTAIN_FOREGROUND) & (areas >= MIN_AREA)
    return build_pseudo_masks(labels, weights * is_object, is_kept, features)


def build_pseudo_masks(
    labels: np.ndarray, weights: np.ndarray, is_kept: np.ndarray, features: Tensor
) -> PseudoMasks:
    """Renumber the kept masks of `labels` (S, S), objects first. One whose weight is 0 is uncertain.

    `features` is (h, w, C).
    """
    areas, borders = _measure_masks(labels, len(weights))
    kept = np.flatnonzero(is_kept & (areas > 0))
    kept = kept[np.lexsort((-areas[kept], -weights[kept]))][: MAX_MASKS - 1]
    new_ids = np.zeros(len(weights), np.uint8)
    new_ids[kept] = np.arange(1, len(kept) + 1)
    labels, is_object = new_ids[labels], weights > 0

    spans = scipy.ndimage.find_objects(labels)
    boxes = np.reshape([[y.start, x.start, y.stop, x.stop] for y, x in spans], (-1, 2, 2)) / len(labels)
    token_labels = F.interpolate(
        torch.from_numpy(labels)[None, None], features.shape[:2], mode="nearest-exact"
    )
    sums = F.one_hot(token_labels.flatten().long(), MAX_MASKS).T.float() @ features.flatten(0, 1)
    is_pastable = (weights > MIN_PASTED_WEIGHT) & (areas > MIN_PASTED_AREA) & (borders < MAX_PASTED_BORDER)

    def pad_rows(table: np.ndarray) -> np.ndarray:
        return np.pad(table, [(1, MAX_MASKS - 1 - len(kept))] + [(0, 0)] * (table.ndim - 1))

    return PseudoMasks(
        labels,
        weights=pad_rows(np.where(is_object, weights, UNCERTAIN_WEIGHT)[kept].astype(np.float32)),
        objectness=pad_rows(np.where(is_object, 1, UNCERTAIN_OBJECTNESS)[kept].astype(np.float32)),
        is_pastable=pad_rows(is_pastable[kept]),
        boxes=pad_rows(boxes.astype(np.float32)),
        features=F.normalize(sums, dim=-1).half().numpy(),
    )


def _measure_masks(labels: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each mask's fraction of the image's area, and of its border."""
    border = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    areas, borders = (np.bincount(x.ravel(), minlength=count) / x.size for x in (labels, border))
    return areas, borders
