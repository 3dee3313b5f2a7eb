"""Choosing the steps of refinement by name, and running them."""

from dataclasses import replace

import torch

from fg_dist.models.base import CLUSTERS, INSTANCES, Prediction, RegionsConfig
from fg_dist.refinement.edges import CLUSTER_CONFIG, INSTANCE_CONFIG, SOFT_MASK_CONFIG, refine_edges
from fg_dist.refinement.foreground import gate_masks, merge_masks
from fg_dist.refinement.regions import combine_regions
from fg_dist.utils.errors import InputError

STEPS = ("regions", "gate", "merge", "edges")
"""The refinement steps, in the order in which they run. `regions` is the paper's."""


def parse_steps(method: str) -> list[str]:
    """Parse `none`, or step names joined by `+`, into the steps to run, in order."""
    requested = set() if method == "none" else set(method.split("+"))
    if unknown := requested - set(STEPS):
        expected = f"none, or any of {', '.join(STEPS)} joined by +"
        raise InputError(f"unknown refinement '{min(unknown)}'; expected {expected}")
    return [step for step in STEPS if step in requested]


def refine_masks(prediction: Prediction, method: str, regions: RegionsConfig | None) -> Prediction:
    """Apply the steps that `method` names, skipping any whose inputs are missing.

    Each step's masks are added at the front of the result's `masks`. The last step's masks are reported.
    """
    source, masks = prediction.reported_source, prediction.reported_masks
    num_slots, foreground, slots = masks.shape[1], prediction.foreground, prediction.slots
    all_masks = prediction.masks
    steps, edge_config = parse_steps(method), SOFT_MASK_CONFIG
    if CLUSTERS in all_masks or INSTANCES in all_masks:  # These have one background, and no duplicates.
        steps = [step for step in steps if step == "edges"]
        edge_config = CLUSTER_CONFIG if CLUSTERS in all_masks else INSTANCE_CONFIG
    for step in steps:
        if step == "regions" and regions:
            masks = combine_regions(masks, slots, regions)
        elif step == "gate" and foreground is not None and source != "indicator":
            masks, slots = gate_masks(masks, slots, foreground)
        elif step == "merge" and prediction.features is not None:
            merged = merge_masks(masks[:, :num_slots], prediction.features)
            masks = torch.cat([merged, masks[:, num_slots:]], dim=1)
        elif step == "edges" and foreground is None:
            (masks,) = refine_edges(prediction.images, masks, config=edge_config)
        elif step == "edges" and foreground is not None:
            masks, plane = refine_edges(prediction.images, masks, foreground[:, None], config=edge_config)
            foreground = plane[:, 0]
        else:
            continue
        source = f"{source}+{step}"
        all_masks = {source: masks, **all_masks}
    return replace(prediction, reported_source=source, masks=all_masks, slots=slots, foreground=foreground)
