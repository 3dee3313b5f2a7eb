"""Choosing a few distinct objects among many overlapping candidate masks, with fixed shapes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fg_dist.layers.grid import select_rows

MIN_UNCOVERED_FRACTION = 0.25
MIN_DUPLICATE_IOU = 0.6
OVERLAP_SHARPNESS, SCORE_EXPONENT = 4, 0.25


class Selection(NamedTuple):
    weights: Tensor
    """(B, K, Q): the weights that average each object's duplicates among the candidates."""
    scores: Tensor
    """(B, K). The score is 0 if the image has too few objects to fill this row."""


def select_masks(logits: Tensor, scores: Tensor, count: int) -> Selection:
    """Greedily select `count` of the masks `logits` (B, Q, N) with positive `scores` (B, Q)."""
    masks = (logits > 0).float()
    areas = masks.sum(dim=-1)
    uncovered, indices, gains = torch.ones_like(masks[:, :1]), [], []
    for _ in range(count):
        fractions = (uncovered @ masks.mT)[:, 0] / areas.clamp_min(1)
        gain, index = (scores * fractions * (fractions > MIN_UNCOVERED_FRACTION)).max(dim=1, keepdim=True)
        uncovered = uncovered * (1 - select_rows(masks, index))
        indices.append(index)
        gains.append(gain)
    selected, is_valid = torch.cat(indices, dim=1), torch.cat(gains, dim=1) > 0
    overlaps = select_rows(masks, selected) @ masks.mT
    unions = areas.gather(1, selected)[..., None] + areas[:, None] - overlaps
    weights = F.normalize(scores[:, None] * (overlaps > MIN_DUPLICATE_IOU * unions), p=1, dim=-1)
    return Selection(weights, scores.gather(1, selected) * is_valid)


def partition_image(logits: Tensor, scores: Tensor) -> Tensor:
    """Turn independent masks `logits` (B, K, H, W) into soft masks (B, 1 + K, H, W) that sum to one.

    A pixel outside every mask goes to the background, at index 0. Any other goes to the mask with the
    highest probability × score^`SCORE_EXPONENT`. A mask whose score is 0 is empty.
    """
    scores = scores.detach()[..., None, None]  # Their root has no finite gradient at 0.
    probabilities = logits.sigmoid() * (scores > 0)
    foreground, claims = probabilities.amax(dim=1, keepdim=True), probabilities * scores**SCORE_EXPONENT
    shares = (claims / claims.amax(dim=1, keepdim=True).clamp_min(1e-12)) ** OVERLAP_SHARPNESS
    return F.normalize(torch.cat([1 - foreground, foreground * shares], dim=1), p=1)
