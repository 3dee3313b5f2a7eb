"""Validating and converting the images that a caller passes to a `Segmenter`."""

import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from data_shards.images import read_rgb_image, to_upright_rgb
from fg_dist.utils.errors import InputError

ImageInput = str | Path | Image.Image | np.ndarray | Tensor
ImageSource = Path | Image.Image | np.ndarray

MAX_OVERSHOOT = 0.5
"""The maximum distance of a float from [0, 1]. Bicubic resizing overshoots by up to 0.45."""
MAX_MEAN_OVERSHOOT = 0.05
"""The same limit for the mean over an image. Resizing overshoots only at edges, unlike normalisation."""


def validate_image(image: ImageInput) -> ImageSource:
    """Validate an image, and leave files and arrays for the threads to convert.

    Pillow cannot decode the same image on two threads at once.
    """
    if isinstance(image, str | Path):
        return Path(os.path.expanduser(image))
    if isinstance(image, Image.Image):
        return to_upright_rgb(image)
    if not isinstance(image, np.ndarray | Tensor):
        raise InputError(f"an image must be a path, PIL image, array or tensor; got {type(image).__name__}")
    shape = tuple(image.shape)
    if isinstance(image, Tensor):
        image = image.movedim(0, -1) if image.ndim == 3 else image
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if image.ndim not in (2, 3) or image.shape[2:] not in ((), (1,), (3,), (4,)) or not image.size:
        raise InputError(
            f"expected an array (H, W, C) or a tensor (C, H, W), with 1, 3 or 4 channels; got {shape}"
        )
    if image.dtype.kind == "f":
        _require_unit_range(image)
        image = (255 * image.clip(0, 1)).round().astype(np.uint8)
    if image.dtype != np.uint8:
        raise InputError(f"an image's dtype must be uint8, or a float from 0 to 1; got {image.dtype}")
    # The caller may reuse the array for its next image.
    return np.array(image[..., 0] if image.shape[2:] == (1,) else image)


def read_image(source: ImageSource) -> Image.Image:
    """Convert the result of `validate_image` to upright RGB. A file of several frames is rejected."""
    if isinstance(source, np.ndarray):
        return to_upright_rgb(Image.fromarray(source))
    return read_rgb_image(source, source) if isinstance(source, Path) else source


def validate_batch(images: Tensor, device: torch.device) -> None:
    """Raise `InputError` unless `images` is an RGB batch (B, 3, H, W) on `device`."""
    if not isinstance(images, Tensor):
        raise InputError(f"images must be a tensor; got {type(images).__name__}, which `segment` may take")
    if images.ndim != 4 or images.shape[1] != 3 or 0 in images.shape:
        raise InputError(
            f"images must have the shape (B, 3, H, W), and not be empty; got {tuple(images.shape)}"
        )
    if images.device != device:
        raise InputError(f"images must be on the model's device, {device}; got {images.device}")
    if not images.is_floating_point() and images.dtype != torch.uint8:
        raise InputError(f"an image's dtype must be uint8, or a float from 0 to 1; got {images.dtype}")
    # A graph cannot branch on its input's values.
    is_traced = torch.compiler.is_compiling() or (images.is_cuda and torch.cuda.is_current_stream_capturing())
    if images.is_floating_point() and not is_traced:
        _require_unit_range(images.detach())


def resize_batch(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize a valid batch to `size` (width, height) as Pillow does, with values from 0 to 255."""
    scale = 255 if images.is_floating_point() else 1
    has_uint8_kernel = images.dtype == torch.uint8 and not images.is_cuda
    return scale * F.interpolate(
        images if has_uint8_kernel else images.float(), size[::-1], mode="bilinear", antialias=True
    )


def _require_unit_range(image: np.ndarray | Tensor) -> None:
    """Raise `InputError` unless the floats are from 0 to 1, apart from a filter's overshoot."""
    minimum, maximum = float(image.min()), float(image.max())
    if not np.isfinite([minimum, maximum]).all():
        raise InputError("a float image must have values from 0 to 1; got NaN or infinity")
    overshoot = max(-minimum, maximum - 1)
    if overshoot > MAX_OVERSHOOT or (
        overshoot > 0 and abs(image - image.clip(0, 1)).mean() > MAX_MEAN_OVERSHOOT
    ):
        raise InputError(
            f"a float image must have values from 0 to 1, not from {minimum:.4g} to {maximum:.4g}; "
            "undo any normalisation, and divide values up to 255 by 255"
        )
