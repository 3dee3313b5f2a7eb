"""The `gate` and `merge` steps: adding a background mask, and merging similar foreground masks."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

BACKGROUND_ODDS = 3
"""The odds of background to foreground above which the indicator overrides the host."""
MIN_SIMILARITY = 0.7


def gate_masks(masks: Tensor, slots: Tensor, foreground: Tensor) -> tuple[Tensor, Tensor]:
    """Weight the masks by the foreground probability, and append a background mask.

    Return the masks (B, K + 1, h, w) and their slots. The background slot is a weighted mean of `slots`.
    """
    foreground = F.interpolate(foreground[:, None], masks.shape[-2:], mode="bilinear")
    gated = torch.cat([foreground * masks, (1 - foreground) / BACKGROUND_ODDS], dim=1)
    weights = F.normalize((masks * (1 - foreground)).sum(dim=(2, 3)), p=1)
    return F.normalize(gated, p=1), torch.cat([slots, weights[:, None] @ slots], dim=1)


def merge_masks(masks: Tensor, features: Tensor) -> Tensor:
    """Merge masks (B, K, h, w) whose mean `features` (B, N, C) are similar, the most similar pair first.

    A merged mask takes the lowest of its indices, and the others become zero.
    """
    features = F.layer_norm(features, features.shape[-1:])
    # Subtract the image's mean feature, which would otherwise make every pair of masks similar.
    pooled = masks.flatten(2) @ (features - features.mean(dim=1, keepdim=True))
    membership = np.stack(
        [_compute_membership(x) for x in pooled.detach().cpu().double().nan_to_num().numpy()]
    )
    return (torch.from_numpy(membership).to(masks) @ masks.flatten(2)).view_as(masks)


def _compute_membership(pooled: np.ndarray) -> np.ndarray:
    """Return (K, K), in which row i marks the masks that are merged into mask i."""
    membership = np.eye(len(pooled))
    while True:
        sums = membership @ pooled
        unit = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-12)
        similarity = np.triu(unit @ unit.T, 1)
        if similarity.max() < MIN_SIMILARITY:
            return membership
        first, second = np.unravel_index(similarity.argmax(), similarity.shape)
        membership[first] += membership[second]
        membership[second] = 0
