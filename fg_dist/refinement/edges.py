"""Upsampling that follows the image's edges, after Araslanov and Roth's pixel-adaptive refinement (2020)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TEMPERATURE = 0.1
_STRIDE = 2
"""The refined masks have the image's size divided by this, unless they are already finer."""


class EdgeConfig(NamedTuple):
    num_iterations: int
    dilation: int
    """The distance of the outer ring of neighbours, in pixels of the refined masks."""
    brightness_weight: float
    """The weight of a difference in brightness, relative to colour. Shadows change only the brightness."""
    max_size: float | None
    """The maximum size of a refined square, for which the dilation was chosen. None does not upsample."""


SOFT_MASK_CONFIG = EdgeConfig(num_iterations=5, dilation=6, brightness_weight=1, max_size=math.inf)
CLUSTER_CONFIG = EdgeConfig(num_iterations=10, dilation=4, brightness_weight=0.3, max_size=112)
INSTANCE_CONFIG = EdgeConfig(num_iterations=5, dilation=3, brightness_weight=0.3, max_size=None)


def refine_edges(images: Tensor, *masks: Tensor, config: EdgeConfig = SOFT_MASK_CONFIG) -> tuple[Tensor, ...]:
    """Refine each of `masks` (B, K, h, w) by repeatedly averaging over nearby pixels of similar colour.

    `images` (B, 3, H, W) is from 0 to 255. It is a constant here, since a flat region has no finite gradient.
    """
    size = list(masks[0].shape[-2:])
    if config.max_size:
        stride = max(_STRIDE, math.sqrt(images.shape[-2:].numel()) / config.max_size)
        size = [max(int(x / stride), y) for x, y in zip(images.shape[-2:], size, strict=True)]
    colours = F.adaptive_avg_pool2d(images.detach() / 255, (size[0], size[1]))
    colours = colours - (1 - config.brightness_weight) * colours.mean(dim=1, keepdim=True)
    neighbours = torch.stack(_shift_to_neighbours(colours, config.dilation))
    deviation = (neighbours - neighbours.mean(dim=0)).square().mean(dim=0).sqrt()
    logits = (neighbours - colours).abs() / -(1e-3 + TEMPERATURE * deviation)
    weights = logits.mean(dim=2, keepdim=True).softmax(dim=0)

    stack = torch.cat([F.interpolate(x, size, mode="bilinear") for x in masks], dim=1).contiguous()
    average = _average_by_rings if stack.is_cuda and not stack.requires_grad else _average_by_neighbours
    return average(stack, weights, config).split([x.shape[1] for x in masks], dim=1)


def _average_by_neighbours(maps: Tensor, weights: Tensor, config: EdgeConfig) -> Tensor:
    """Repeatedly average `maps` (B, K, h, w) over the neighbours, with `weights` (16, B, 1, h, w)."""
    for _ in range(config.num_iterations):
        neighbours, maps = _shift_to_neighbours(maps, config.dilation), torch.zeros_like(maps)
        for weight, neighbour in zip(weights, neighbours, strict=True):
            maps.addcmul_(weight, neighbour)
    return maps


def _average_by_rings(maps: Tensor, weights: Tensor, config: EdgeConfig) -> Tensor:
    """Compute `_average_by_neighbours` in 4 launches per iteration instead of 18, with 9× the memory."""
    (height, width), dilation = maps.shape[-2:], config.dilation
    # Each ring becomes a 3 × 3 window whose centre has weight 0.
    before, after = weights.unflatten(0, (2, 8)).movedim(1, 3).chunk(2, dim=3)
    windows = torch.cat([before, torch.zeros_like(before[:, :, :, :1]), after], dim=3)
    near_weights, far_weights = windows.contiguous().unflatten(3, (3, 3)).unbind()
    products = maps.new_empty(*maps.shape[:2], 3, 3, height, width)
    for _ in range(config.num_iterations):
        padded = F.pad(maps, [dilation] * 4, mode="replicate")
        inner = padded.narrow(2, dilation - 1, height + 2).narrow(3, dilation - 1, width + 2)
        torch.mul(near_weights, inner.unfold(2, height, 1).unfold(3, width, 1), out=products)
        products.addcmul_(far_weights, padded.unfold(2, height, dilation).unfold(3, width, dilation))
        maps = products.sum(dim=(2, 3))
    return maps


def _shift_to_neighbours(maps: Tensor, dilation: int) -> list[Tensor]:
    """Return the maps shifted by one pixel, and by `dilation` pixels, in each of eight directions."""
    padded, (height, width) = F.pad(maps, [dilation] * 4, mode="replicate"), maps.shape[-2:]
    directions = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
    shifts = [(step * y, step * x) for step in (1, dilation) for y, x in directions]
    return [padded.narrow(2, dilation + y, height).narrow(3, dilation + x, width) for y, x in shifts]
