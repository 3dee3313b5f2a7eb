"""Visualizations of masks."""

import numpy as np
from PIL import Image
from torch import Tensor

from fg_dist.evaluation.upsample import to_foreground_map, to_label_map
from fg_dist.models.base import Model
from fg_dist.refinement import DEFAULT_REFINEMENT
from fg_dist.refinement.steps import refine_masks
from fg_dist.utils.visualization import create_image_grid, overlay_masks


def visualize_masks(model: Model, images: Tensor) -> Image.Image:
    """Draw a column for each of the uint8 `images` (B, 3, S, S), and a row for each source of masks."""
    raw = model.infer(images)
    masks = refine_masks(raw, DEFAULT_REFINEMENT, model.regions).masks
    backgrounds = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images]
    size = images.shape[-1]
    maps = {}
    if raw.foreground is not None:
        maps["indicator"] = [to_foreground_map(x, (size, size)).view(np.uint8) for x in raw.foreground]
    for source in reversed(masks):
        maps[source] = [to_label_map(x, (size, size)) for x in masks[source]]
    overlays = {source: list(map(overlay_masks, backgrounds, row)) for source, row in maps.items()}
    reconstructions = {source: to_pil_images(x, size) for source, x in model.reconstruct(images).items()}
    return create_image_grid({"image": backgrounds} | overlays | reconstructions)


def to_pil_images(images: Tensor, size: int) -> list[Image.Image]:
    """Convert images (B, 3, H, W) in [0, 1], and resize them to `size`."""
    pixels = (255 * images.float().nan_to_num().clamp(0, 1)).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    return [Image.fromarray(x).resize((size, size), Image.Resampling.NEAREST) for x in pixels]
