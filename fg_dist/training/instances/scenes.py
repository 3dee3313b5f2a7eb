"""Rendering a batch of scenes on its device, and choosing their seeds. No shape depends on the content."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fg_dist.layers.seeded_slots import UPSAMPLING
from fg_dist.models.hosts.base import SeedTargets
from fg_dist.training.instances.labelling import MAX_MASKS

SOURCE_COUNT, PASTE_COUNT = 4, 6
OBJECT_SEED_COUNT, BACKGROUND_SEED_COUNT = 24, 8
SEED_AREA_EXPONENT = -0.75
"""A token's chance to be a seed is proportional to this power of its mask's area."""


class Scene(NamedTuple):
    """A base layer and `PASTE_COUNT` pasted layers. These are one scene's shapes, as NumPy arrays; a batch
    has tensors with a leading axis.

    Mask m of source s has the id s × `MAX_MASKS` + m, and the pasted layers have the ids after those.
    """

    pixels: Any
    """uint8 (SOURCE_COUNT, 3, S, S)"""
    labels: Any
    """uint8 (SOURCE_COUNT, S, S)"""
    is_mosaic: Any
    """Whether the base is a 2 × 2 mosaic of the sources, instead of the first."""
    transforms: Any
    """(layers, 2, 2): the slopes and the intercepts that map the scene's (y, x) to those of the source."""
    gains: Any
    """(layers, 3): the factor of each colour channel."""
    fills: Any
    """(layers, 3): the colour that is added after the gains."""
    pasted_ids: Any
    """(PASTE_COUNT,): the mask that each layer pastes, or −1."""
    occluder_ids: Any
    """(PASTE_COUNT,): the mask that stays in front of each layer, or −1."""
    weights: Any
    """(ids,)"""
    objectness: Any
    """(ids,)"""


def render_scenes(scene: Scene) -> tuple[Tensor, Tensor]:
    """Return the images, uint8 (B, 3, S, S), and the id (B, S, S) of the mask at each pixel."""
    size, device = scene.labels.shape[-1], scene.labels.device
    rows = torch.arange(len(scene.labels), device=device)
    source_ids = (
        scene.labels + MAX_MASKS * torch.arange(SOURCE_COUNT, device=device, dtype=torch.int16)[:, None, None]
    )
    slopes, intercepts = scene.transforms[..., None].unbind(2)
    # (B, layers, 2, S): the source row or column at the centre of each of the scene's.
    coordinates = slopes * (torch.arange(size, device=device) + 0.5) + size * intercepts

    def resample_layer(planes: Tensor, layer: int) -> Tensor:
        """Resample (B, C, S, S) with a triangle filter, which widens to antialias a reduction."""
        distances = coordinates[:, layer, :, :, None] - (torch.arange(size, device=device) + 0.5)
        filters = (1 - distances.abs() / slopes[:, layer, :, :, None].abs().clamp_min(1)).clamp_min(0)
        vertical, horizontal = F.normalize(filters, p=1, dim=-1).unbind(1)
        columns = (planes.flatten(1, 2) @ horizontal.mT).view_as(planes)
        return vertical[:, None] @ columns

    with torch.autocast(device.type, enabled=False):
        is_mosaic, gains = scene.is_mosaic[:, None, None], scene.gains[..., None, None]
        tiles = F.avg_pool2d(scene.pixels.flatten(1, 2).float(), 2, ceil_mode=True).unflatten(1, (-1, 3))
        base = torch.where(is_mosaic[:, None], _tile_sources(tiles)[..., :size, :size], scene.pixels[:, 0])
        images = gains[:, 0] * resample_layer(base, 0)
        base_ids = _tile_sources(source_ids[..., ::2, ::2])[..., :size, :size].where(
            is_mosaic, source_ids[:, 0]
        )
        y, x = coordinates[:, 0].long().clamp(0, size - 1).unbind(1)
        ids = base_ids.take_along_dim(y[:, :, None], dim=1).take_along_dim(x[:, None], dim=2)
        for index, pasted_id in enumerate(scene.pasted_ids.unbind(1)):
            source = pasted_id.clamp_min(0) // MAX_MASKS
            mask = source_ids[rows, source] == pasted_id[:, None, None]
            planes = torch.cat([mask[:, None].float(), scene.pixels[rows, source].float()], dim=1)
            alpha, colours = resample_layer(planes, 1 + index).split([1, 3], dim=1)
            alpha = alpha * (ids != scene.occluder_ids[:, index, None, None])[:, None]
            colours = gains[:, 1 + index] * colours + scene.fills[:, 1 + index, :, None, None]
            images = torch.lerp(images, colours, alpha)
            ids = ids.masked_fill(alpha[:, 0] > 0.5, SOURCE_COUNT * MAX_MASKS + index)
    return images.round().clamp(0, 255).byte(), ids


def _tile_sources(sources: Tensor) -> Tensor:
    """Arrange (B, 4, ..., H, W) as (B, ..., 2H, 2W)."""
    return torch.cat([torch.cat(pair.unbind(1), dim=-1) for pair in sources.split(2, dim=1)], dim=-2)


def select_seeds(
    ids: Tensor, mask_weights: Tensor, mask_objectness: Tensor, quantiles: Tensor, grid: int
) -> SeedTargets:
    """Choose seeds on a `grid` × `grid` of tokens over `ids` (B, S, S), at the random `quantiles` (B,)."""
    fine_ids, token_ids = (_sample_centres(ids, size).long() for size in (UPSAMPLING * grid, grid))
    token_ids = token_ids.flatten(1)
    objectness, weights = mask_objectness.gather(1, token_ids), mask_weights.gather(1, token_ids)
    areas = torch.zeros_like(mask_weights).scatter_add_(1, token_ids, torch.ones_like(weights))
    rates = {
        OBJECT_SEED_COUNT: objectness * areas.gather(1, token_ids) ** SEED_AREA_EXPONENT,
        BACKGROUND_SEED_COUNT: (objectness == 0).float(),
    }
    seeds = torch.cat([_sample_systematically(x, count, quantiles) for count, x in rates.items()], dim=1)
    masks = fine_ids[:, None] == token_ids.gather(1, seeds)[..., None, None]
    return SeedTargets(seeds, masks, weights.gather(1, seeds), objectness)


def _sample_centres(ids: Tensor, size: int) -> Tensor:
    """Return the values of (B, S, S) at the centres of `size` × `size` cells."""
    centres = (2 * torch.arange(size, device=ids.device) + 1) * ids.shape[-1] // (2 * size)
    return ids[:, centres[:, None], centres]


def _sample_systematically(rates: Tensor, count: int, quantiles: Tensor) -> Tensor:
    """Return `count` indices into `rates` (B, N), at equal intervals of their distribution."""
    cumulative = F.normalize(rates + 1e-9, p=1).cumsum(dim=1)
    points = (torch.arange(count, device=rates.device) + quantiles[:, None]) / count
    return (points[..., None] > cumulative[:, None, :-1]).sum(dim=-1)
