"""Resizing the short side and cropping a square, as the papers do for images and for labels."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fg_dist.kernels.crop import Crop
from fg_dist.transforms.config import Resize

LARGE_IMAGE_SIZE = 1024
"""Images whose short side is at least this may be downscaled early, for speed.

No image in the papers' data sets is this large, so their preprocessing is reproduced exactly.
"""
_MAX_ASPECT_RATIO = 16


def resize_image(image: Image.Image, size: tuple[int, int], resize: Resize = "bilinear") -> Tensor:
    """Resize `image` to `size` (width, height), as uint8 (3, H, W)."""
    if resize != "bicubic":
        return to_tensor(image.resize(size, Image.Resampling[resize.removeprefix("pillow_").upper()]))
    pixels = F.interpolate(to_tensor(image)[None].float(), size[::-1], mode="bicubic")
    return pixels[0].clamp(0, 255).round().byte()


def crop_square_image(
    image: Image.Image, size: int, resize: Resize = "bilinear", position: float = 0.5
) -> Tensor:
    """Resize the image's short side to `size` and crop a square, as uint8 (3, size, size).

    `position` is the crop's offset along the long side, from 0 to 1.
    """
    image = limit_image_size(image, size, resize, position)
    resized_shape, (rows, columns) = _get_square_geometry(image.size, size, position)
    return resize_image(image, resized_shape, resize)[:, rows, columns]


def get_square_crop(shape: tuple[int, int], size: int, position: float, *, is_flipped: bool = False) -> Crop:
    """Return the geometry of `crop_square_image` for a `shape` (width, height) within the size limits."""
    resized_shape, (rows, columns) = _get_square_geometry(shape, size, position)
    return Crop(0, 0, *shape, *resized_shape, columns.start, rows.start, is_flipped)


def is_within_size_limits(shape: tuple[int, int]) -> bool:
    """Return whether `shape` has a size and an aspect ratio that can be resized directly."""
    return min(shape) < LARGE_IMAGE_SIZE and not _exceeds_max_aspect_ratio(shape)


def limit_image_size(image: Image.Image, size: int, resize: Resize, position: float) -> Image.Image:
    """Crop or reduce an image that exceeds the size limits, before it is resized to a square of `size`."""
    if _exceeds_max_aspect_ratio(image.size):  # Resizing all of it would take gigabytes.
        image = image.crop(_get_crop_box(image.size, position))
    if resize == "bicubic" and min(image.size) >= LARGE_IMAGE_SIZE:  # It would alias, and need gigabytes.
        image = image.reduce(max(1, min(image.size) // (2 * size)))
    return image


def crop_square_labels(plane: np.ndarray, size: int, position: float = 0.5) -> np.ndarray:
    """Crop an int32 label plane as `crop_square_image` crops its image, resizing by nearest pixel centre."""
    image = Image.fromarray(plane)
    if _exceeds_max_aspect_ratio(image.size):
        image = image.crop(_get_crop_box(image.size, position))
    resized_shape, window = _get_square_geometry(image.size, size, position)
    return np.array(image.resize(resized_shape, Image.Resampling.NEAREST))[window]


def to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _exceeds_max_aspect_ratio(shape: tuple[int, int]) -> bool:
    return max(shape) > _MAX_ASPECT_RATIO * min(shape)


def _get_crop_box(shape: tuple[int, int], position: float) -> tuple[int, int, int, int]:
    _, (rows, columns) = _get_square_geometry(shape, min(shape), position)
    return columns.start, rows.start, columns.stop, rows.stop


def _get_square_geometry(
    shape: tuple[int, int], size: int, position: float
) -> tuple[tuple[int, int], tuple[slice, slice]]:
    """Return the resized (width, height), and the crop's rows and columns, rounded as in torchvision."""
    width, height = (size * length // min(shape) for length in shape)
    top, left = round((height - size) * position), round((width - size) * position)
    return (width, height), (slice(top, top + size), slice(left, left + size))
