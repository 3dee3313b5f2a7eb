"""Two overlapping views of an image. Workers crop and draw the parameters; the device applies them."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_shards.reader import Sample
from data_shards.stream import Batch
from fg_dist.kernels.crop import Crop
from fg_dist.transforms import augment
from fg_dist.transforms.config import ViewsConfig
from fg_dist.transforms.decoding import Decoder, Jpeg, ViewFormat, crop_views, load_image

Box = tuple[int, int, int, int]
"""The corners (x0, y0, x1, y1), in pixels."""

MIN_OVERLAP = 0.05
"""The minimum fraction of the smaller crop that the other crop must cover."""


def load_views(
    config: ViewsConfig, sample: Sample, rng: np.random.Generator, decode: Decoder = "cpu"
) -> dict[str, Any]:
    """Load a sample's two views. A large image is decoded at a reduced size if no crop needs upscaling."""
    min_crop_fraction = math.sqrt(config.area[0] * min(config.aspect[0], 1 / config.aspect[1]))
    image = load_image(sample, decode, min_size=math.ceil(config.size / min_crop_fraction))
    return draw_views(config, image, rng, decode)


def draw_views(
    config: ViewsConfig, image: Image.Image | Jpeg, rng: np.random.Generator, decode: Decoder = "cpu"
) -> dict[str, Any]:
    """Crop two views and draw their augmentation parameters.

    The first axis of every entry is the view axis. `pixels` is uint8 (2, S, S, 3).
    """
    boxes, parameters = draw_parameters(config, image.size, rng)
    crops = [Crop(x0, y0, x1 - x0, y1 - y0, config.size, config.size) for x0, y0, x1, y1 in boxes]
    view_format = ViewFormat(config.size, "bilinear", is_stacked=True)
    return {"pixels": crop_views(image, crops, view_format, decode), **parameters}


def draw_parameters(
    config: ViewsConfig, size: tuple[int, int], rng: np.random.Generator
) -> tuple[tuple[Box, Box], dict[str, np.ndarray]]:
    """Draw two crops of an image of `size`, and the augmentation parameters of each.

    `overlap` is the box that both views show, in fractions of the view's size. In a flipped view
    x0 > x1, so that interpolating from x0 to x1 gives the same points in both views.
    """
    crops, intersection = _draw_overlapping_crops(config, size, rng)
    common = [config.flip, config.jitter, config.grayscale, config.invert]
    probabilities = [[*common, config.blur_first], [*common, config.blur_second]]
    flip, jitter, grayscale, invert, blur = (rng.random((2, 5)) < probabilities).T

    corners = np.reshape(crops, (2, 2, 2))
    overlap = (np.reshape(intersection, (2, 2)) - corners[:, :1]) / (corners[:, 1:] - corners[:, :1])
    overlap[flip, :, 0] = 1 - overlap[flip, :, 0]
    jitter_delta = rng.uniform(-1, 1, (2, 4)) * config.jitter_strength * jitter[:, None]
    return crops, {
        "overlap": overlap.reshape(2, 4).astype(np.float32),
        "flip": flip,
        "jitter": (jitter_delta + np.array([1, 1, 1, 0])).astype(np.float32),
        "jitter_order": rng.random((2, 4)).argsort(),
        "grayscale": grayscale,
        "blur_sigma": (rng.uniform(*config.blur_sigma, 2) * blur).astype(np.float32),
        "invert_from": np.where(invert, 0.5 if config.solarise else -np.inf, np.inf).astype(np.float32),
    }


def augment_views(batch: Batch) -> Tensor:
    """Return the augmented views (2B, 3, S, S) in [0, 1], with the two views of each image adjacent."""

    def flatten_views(name: str) -> Tensor:
        return batch[name].flatten(0, 1)

    with torch.autocast(batch["pixels"].device.type, enabled=False):
        pixels = flatten_views("pixels").permute(0, 3, 1, 2).contiguous()
        views = augment.flip_horizontally(pixels, flatten_views("flip")) / 255
        views = augment.apply_colour_jitter(views, flatten_views("jitter"), flatten_views("jitter_order"))
        views = augment.to_grayscale(views, flatten_views("grayscale"))
        views = augment.apply_gaussian_blur(views, flatten_views("blur_sigma"))
        return augment.invert_colours(views, flatten_views("invert_from"))


def sample_overlap(maps: Tensor, boxes: Tensor) -> Tensor:
    """Resample maps (..., K, g, g) bilinearly on a g × g grid over their boxes (..., 4).

    This uses two matrix products, since the backward pass of `grid_sample` is nondeterministic on CUDA.
    """
    grid_size = maps.shape[-1]
    cells = torch.arange(grid_size, device=maps.device)
    points = torch.lerp(boxes[..., :2, None], boxes[..., 2:, None], (cells + 0.5) / grid_size)
    points = (points * grid_size - 0.5).clamp(0, grid_size - 1)
    weights_x, weights_y = (1 - (points[..., None] - cells).abs()).clamp_min(0).split(1, dim=-3)
    return weights_y @ maps @ weights_x.mT


def _draw_overlapping_crops(
    config: ViewsConfig, size: tuple[int, int], rng: np.random.Generator
) -> tuple[tuple[Box, Box], Box]:
    """Draw two random resized crops, and return them with their intersection."""
    while True:
        first, second = _draw_crop(config, size, rng), _draw_crop(config, size, rng)
        x0s, y0s, x1s, y1s = zip(first, second, strict=True)
        intersection = max(x0s), max(y0s), min(x1s), min(y1s)
        if _compute_area(intersection) >= MIN_OVERLAP * min(_compute_area(first), _compute_area(second)):
            return (first, second), intersection


def _draw_crop(config: ViewsConfig, size: tuple[int, int], rng: np.random.Generator) -> Box:
    for _ in range(10):
        area = size[0] * size[1] * rng.uniform(*config.area)
        aspect = math.exp(rng.uniform(math.log(config.aspect[0]), math.log(config.aspect[1])))
        extent = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if (max_scale := min(size[0] / extent[0], size[1] / extent[1])) >= 1:
            break
    # If none fits, as in a panorama, take the largest crop with the last aspect ratio.
    width, height = (max(1, round(length * min(max_scale, 1))) for length in extent)
    left, top = int(rng.random() * (size[0] - width + 1)), int(rng.random() * (size[1] - height + 1))
    return left, top, left + width, top + height


def _compute_area(box: Box) -> int:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])
