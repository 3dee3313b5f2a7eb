"""Rejecting a collapsed indicator before fusion."""

import copy
from pathlib import Path

import torch

from data_shards.reader import Split
from fg_dist.evaluation.collapse import check_collapse
from fg_dist.layers.slot_attention import set_kernel
from fg_dist.models.base import Prediction
from fg_dist.models.fused import FusedModel
from fg_dist.run_directory.collapse import read_collapse_reasons
from fg_dist.training.evaluator import FINAL_PROBE_COUNT, VALIDATION_PROBE_COUNT, load_probe_images
from fg_dist.training.fusion.config import FusionConfig
from fg_dist.training.parent_models import read_parent_meta_model
from fg_dist.utils.errors import InputError


def validate_indicator(config: FusionConfig, model: FusedModel, split: Split) -> None:
    """Raise `InputError` if a new run would fuse a collapsed indicator that is not explicitly allowed."""
    run = config.parent_runs.get("indicator")
    if not run or config.allow_collapsed_indicator or config.has_started:
        return
    # A fused run's stored collapse check describes the host's masks, not the indicator's.
    if isinstance(read_parent_meta_model(run), FusedModel):
        # The small sample is fast, and the full sample rules out a false positive.
        reasons = _measure_collapse(model, split, VALIDATION_PROBE_COUNT)
        reasons = reasons and _measure_collapse(model, split, FINAL_PROBE_COUNT)
    else:
        reasons = read_collapse_reasons(Path(run))
    if reasons:
        raise InputError(
            f"the indicator in {run} has collapsed ({'; '.join(reasons)}). Train it again in a new --out, "
            "with more steps or another seed. To fuse it anyway, pass --allow_collapsed_indicator true "
            "(for fit, --set allow_collapsed_indicator=true)"
        )


@torch.no_grad()
def _measure_collapse(model: FusedModel, split: Split, image_count: int) -> list[str]:
    """Return the indicator's collapse reasons on `image_count` training images, or an empty list."""
    indicator = copy.deepcopy(model.indicator).eval()
    set_kernel(indicator, "reference")  # The task is not yet on its training device.
    images = load_probe_images(split, model.config.image_size, image_count).to(model.device)
    outputs = [indicator(model.backbone.forward_trunk(batch / 255)) for batch in images.split(4)]
    foreground = torch.cat([indicator.compute_foreground(output) for output in outputs])
    grid = model.backbone.get_grid_shape(images)
    masks = torch.stack([1 - foreground, foreground], dim=1).unflatten(2, grid)
    slots = torch.cat([output.slots for output in outputs])
    return check_collapse(Prediction(images, slots, {"indicator": masks}))["collapse_reasons"]
