"""Estimating the objectness of masks without labels, and their boxes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fg_dist.layers.merging import one_hot
from fg_dist.models.base import Prediction


def compute_objectness(prediction: Prediction) -> Tensor:
    """Return a score (B, K) from 0 to 1 for each reported mask. An empty mask has 0.

    A model without scores of its own gets a heuristic: an object seldom covers the image's border, is seldom
    tiny, and lies in the indicator's foreground.
    """
    masks = prediction.reported_masks
    hard_masks = _harden_masks(masks)
    area = hard_masks.mean(dim=(2, 3))
    if prediction.scores is not None:
        return prediction.scores * (area > 0)
    edges = [hard_masks[:, :, 0], hard_masks[:, :, -1], hard_masks[..., 0], hard_masks[..., -1]]
    border = torch.cat(edges, dim=2).mean(dim=2)
    scores = (1 - border) ** 2 * area.sqrt()
    if prediction.foreground is None:
        return scores
    foreground = F.interpolate(prediction.foreground[:, None], hard_masks.shape[-2:], mode="bilinear")
    return scores * ((hard_masks * foreground).mean(dim=(2, 3)) / area.clamp_min(1e-9)) ** 2


def compute_boxes(masks: Tensor, height: int, width: int) -> Tensor:
    """Return the left, top, right and bottom (B, K, 4) of soft `masks` (B, K, h, w), scaled to an image.

    An empty mask has zeros.
    """
    hard_masks, starts, stops = _harden_masks(masks), [], []
    for axis, size in ((2, width), (3, height)):
        is_covered = hard_masks.amax(dim=axis)
        count = is_covered.shape[-1]
        ends = torch.arange(1, count + 1, device=masks.device)
        starts.append((count - (is_covered * ends.flip(0)).amax(dim=-1)) % count * size / count)
        stops.append((is_covered * ends).amax(dim=-1) * size / count)
    return torch.stack([*starts, *stops], dim=-1)


def _harden_masks(masks: Tensor) -> Tensor:
    return one_hot(masks.argmax(dim=1), masks.shape[1]).permute(0, 3, 1, 2)
