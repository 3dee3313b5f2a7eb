"""Converting soft masks on the patch grid to label maps, by upsampling before the argmax."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def to_label_map(masks: Tensor, size: tuple[int, int]) -> np.ndarray:
    """Return the uint8 argmax of soft `masks` (K, h, w), upsampled bilinearly to `size` (height, width)."""
    (height, width), masks = size, masks.float().cpu()
    positions = ((np.arange(height) + 0.5) * masks.shape[1] / height - 0.5).clip(0).astype(np.float32)
    starts, labels = positions.searchsorted(np.arange(masks.shape[1] + 1)), np.empty(size, np.uint8)
    # Each band lies between two rows of the grid. Most masks are below another throughout it, and cannot win.
    bands = torch.cat([masks, masks[:, -1:]], dim=1)
    is_beaten = _find_beaten_masks(bands.numpy())
    for row in np.flatnonzero(np.diff(starts)).tolist():
        band, ids = slice(starts[row], starts[row + 1]), np.flatnonzero(~is_beaten[:, row])
        if len(ids) == 1:
            labels[band] = ids[0]
            continue
        rows = F.interpolate(bands[ids.tolist(), row : row + 2], width, mode="linear").numpy()
        top_ids, bottom_ids = _compute_argmax(rows)
        labels[band] = ids.astype(np.uint8)[top_ids]
        # A mask that is the argmax on both rows is also the argmax between them.
        differs = np.flatnonzero(top_ids != bottom_ids)
        top, bottom = np.split(rows.take(differs, axis=2), 2, axis=1)
        labels[band, differs] = ids[_compute_argmax(top + (positions[band, None] - row) * (bottom - top))]
    return labels


def _compute_argmax(values: np.ndarray) -> np.ndarray:
    """Return `values.argmax(axis=0)` for (K, h, w). NumPy's own is not vectorised across pixels."""
    ranks = np.arange(len(values) - 1, -1, -1, dtype=np.uint8)[:, None, None]
    return ranks[0] - (ranks * (values == values.max(axis=0))).max(axis=0)


def _find_beaten_masks(masks: np.ndarray) -> np.ndarray:
    """Return (K, h − 1): whether, in every cell between two rows of `masks` (K, h, w), another is higher."""
    rights = np.concatenate([masks[..., 1:], masks[..., -1:]], axis=-1)
    corners = np.stack([masks[:, :-1], masks[:, 1:], rights[:, :-1], rights[:, 1:]])
    return (corners.max(axis=0) < corners.min(axis=0).max(axis=0)).all(axis=-1)


def to_label_maps(masks: Tensor, size: tuple[int, int]) -> np.ndarray:
    """Apply `to_label_map` to a batch (B, K, h, w) at a small `size`. A GPU upsamples it in one call."""
    if masks.is_cuda:
        return F.interpolate(masks.float(), size, mode="bilinear").max(dim=1).indices.byte().cpu().numpy()
    return np.stack([to_label_map(x, size) for x in masks])


def to_foreground_map(foreground: Tensor, size: tuple[int, int]) -> np.ndarray:
    """Upsample probabilities (h, w) to `size` (height, width), and threshold them at 0.5."""
    return to_label_map(to_binary_masks(foreground), size).view(bool)


def to_binary_masks(foreground: Tensor) -> Tensor:
    """Convert probabilities (..., h, w) to the soft masks (..., 2, h, w) of background and foreground."""
    return torch.stack([1 - foreground, foreground], dim=-3)
