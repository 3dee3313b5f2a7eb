"""Photometric augmentation of a whole batch on its device, with per-image parameters.

Images are float (B, 3, H, W) in [0, 1]. No shape or branch depends on the parameters, so nothing
synchronizes with the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fg_dist.transforms.config import BLUR_RADIUS

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


def flip_horizontally(images: Tensor, is_selected: Tensor) -> Tensor:
    return torch.where(_broadcast_per_image(is_selected), images.flip(-1), images)


def apply_colour_jitter(images: Tensor, factors: Tensor, order: Tensor) -> Tensor:
    """Apply the equivalent of torchvision's `ColorJitter`.

    Args:
        factors: (B, 4): brightness, contrast, saturation and hue; (1, 1, 1, 0) changes nothing.
        order: (B, 4): each image's permutation of those four operations.
    """
    # The hue shift is expensive, so it runs once for all images. The three blends run both before and
    # after it, with strength 1 (the identity) wherever an image's order omits them.
    hue_index = (order == HUE).int().argmax(dim=1, keepdim=True)
    indices = torch.arange(3, device=order.device)
    is_before_hue = indices < hue_index
    operations = order.gather(1, indices + ~is_before_hue)
    strengths = factors.gather(1, operations)
    images = _apply_blends(images, operations, strengths.where(is_before_hue, 1.0))
    images = shift_hue(images, factors[:, HUE])
    return _apply_blends(images, operations, strengths.where(~is_before_hue, 1.0))


def _apply_blends(images: Tensor, operations: Tensor, strengths: Tensor) -> Tensor:
    """Change brightness, contrast or saturation by blending with black, the mean grey or the pixel's grey."""
    for operation, strength in zip(operations.T, strengths.T, strict=True):
        grey, operation = compute_luma(images), _broadcast_per_image(operation)
        black_or_mean = grey.mean((2, 3), keepdim=True) * (operation == CONTRAST)
        target = torch.where(operation == SATURATION, grey, black_or_mean)
        images = torch.lerp(target, images, _broadcast_per_image(strength)).clamp_(0, 1)
    return images


def shift_hue(images: Tensor, shifts: Tensor) -> Tensor:
    """Rotate each image's hue by `shifts` (B,), in fractions of the colour circle."""
    red, green, blue = images.split(1, dim=1)
    value = images.amax(dim=1, keepdim=True)
    chroma = value - images.amin(dim=1, keepdim=True)
    # The hue is in sixths of the colour circle.
    hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(value == red, green - blue, hue) / chroma.clamp_min(1e-12)
    # Each channel is lowest opposite its hue, at 3, 5 and 1 sixths, and falls off linearly from there.
    phase = torch.arange(5, 0, -2, device=images.device).view(3, 1, 1)
    distance = (hue + 6 * _broadcast_per_image(shifts) + phase).remainder_(6)
    return value - chroma * (2 - (distance - 2).abs_()).clamp_(0, 1)


def compute_luma(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def to_grayscale(images: Tensor, is_selected: Tensor) -> Tensor:
    return torch.where(_broadcast_per_image(is_selected), compute_luma(images), images)


def apply_gaussian_blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Blur with σ (B,) in pixels, reflecting at the edges. σ = 0 changes nothing."""
    offsets = torch.arange(-BLUR_RADIUS, BLUR_RADIUS + 1, device=images.device)
    weights = (-0.5 * (offsets / sigma.clamp_min(1e-3)[:, None]) ** 2).softmax(dim=1)
    weights = weights[:, None, None, None].expand(-1, 3, 1, 1, -1).flatten(0, 1)
    planes = F.pad(images, [BLUR_RADIUS] * 4, mode="reflect").flatten(0, 1)[None]
    for kernel in (weights, weights.mT):
        planes = F.conv2d(planes, kernel, groups=len(kernel))
    return planes.reshape(images.shape)


def invert_colours(images: Tensor, threshold: Tensor) -> Tensor:
    """Map x ≥ `threshold` (B,) to 1 − x. −∞ inverts, 0.5 solarises, and ∞ is the identity."""
    return torch.where(images >= _broadcast_per_image(threshold), 1 - images, images)


def _broadcast_per_image(values: Tensor) -> Tensor:
    return values[:, None, None, None]
