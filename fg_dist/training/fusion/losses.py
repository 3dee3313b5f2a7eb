"""The losses that fusion adds to the host's."""

import torch
from torch import Tensor

from fg_dist.layers.grid import resample_tokens
from fg_dist.layers.matching import solve_assignment
from fg_dist.layers.merging import count_initial_clusters, merge_initial_clusters, one_hot
from fg_dist.models.hosts.base import HostInputs, require_tensor

SELF_TRAINING_WEIGHT, WARM_START_WEIGHT = 0.005, 0.2


def compute_warm_start_loss(masks: Tensor, foreground: Tensor) -> Tensor:
    """Return the cross-entropy from `foreground` (B, N) to slot 0 of `masks` (sources, B, K, N).

    Without it, learned initial slots converge to a fixed tiling of the image, and rarely bind to objects.
    """
    first_slot = masks[:, :, 0].clamp(1e-6, 1 - 1e-6)
    return -torch.lerp((1 - first_slot).log(), first_slot.log(), foreground).mean(dim=(1, 2)).sum()


def compute_cluster_teacher_loss(attention: Tensor, inputs: HostInputs, grid: int) -> Tensor:
    """Return `compute_self_training_loss` for `attention` (B, K, grid²), with the key clusters as labels."""
    keys, initial_labels = require_tensor(inputs.keys), require_tensor(inputs.pieces)
    num_slots = attention.shape[1]
    initial_count = count_initial_clusters(num_slots)
    labels = merge_initial_clusters(keys, inputs.foreground, initial_labels, initial_count).cut(num_slots)
    clusters = resample_tokens(one_hot(labels, num_slots), grid).float()
    # Early in training, many slots have no token. The soft overlap breaks those ties alike on every device.
    overlap = (clusters.mT[:, :, None] * attention.detach()[:, None]).mean(dim=-1)
    return compute_self_training_loss(attention, clusters.argmax(dim=-1), iou_bias=0.01 * overlap)


def compute_self_training_loss(attention: Tensor, labels: Tensor, *, iou_bias: Tensor | float = 0) -> Tensor:
    """Return SPOT's second-stage loss, which distils a teacher's decoder masks into slot attention.

    It is the cross-entropy from `labels` (B, N) to `attention` (B, K, N), with their slots matched by IoU.
    `iou_bias` (B, K, K) is added to the IoU of each label and slot.
    """
    slots = torch.arange(attention.shape[1], device=labels.device)[:, None]
    teacher, student = labels[:, None] == slots, attention.argmax(dim=1, keepdim=True) == slots
    teacher, student = teacher[:, :, None], student[:, None]
    iou = (teacher & student).sum(dim=-1) / (teacher | student).sum(dim=-1).clamp_min(1)
    target = solve_assignment(iou + iou_bias).gather(1, labels)[:, None] == slots
    return -(attention * target).sum(dim=1).clamp_min(1e-30).log().mean()
