"""A check, without labels, for models whose masks are independent of the image."""

import math
from typing import Any

import torch.nn.functional as F

from fg_dist.models.base import Prediction
from fg_dist.run_directory.collapse import list_collapse_reasons


def check_collapse(prediction: Prediction) -> dict[str, Any]:
    """Check the reported masks of a set of images. Each measure nears 1 under its kind of collapse."""
    masks = prediction.reported_masks.flatten(2).float().nan_to_num()
    image_count, mask_count, _ = masks.shape
    assignments = F.one_hot(masks.argmax(dim=1), mask_count).float()
    unit = F.normalize(masks, dim=-1)
    pair_count = max(image_count * math.comb(mask_count, 2), 1)
    measures = {
        "largest_mask_share": assignments.mean(dim=1).amax(dim=-1).mean().item(),
        "mask_similarity": (unit @ unit.mT).triu(1).sum().item() / pair_count,
    }
    if image_count >= 8:  # A few images may have the same layout by chance.
        measures["shared_layout"] = assignments.mean(dim=0).amax(dim=-1).mean().item()
    reasons = list_collapse_reasons(measures)
    return {"collapsed": bool(reasons), "collapse_reasons": reasons, "collapse_measures": measures}
