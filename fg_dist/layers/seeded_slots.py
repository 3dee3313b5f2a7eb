"""Slots that each start at one token, the seed, and grow into the object that contains it.

The slots do not compete, so the target of each is the mask under its seed, and training needs no matching.
"""

__lazy_modules__ = ["timm.models.vision_transformer"]

from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from fg_dist.layers.grid import resize_maps, select_rows
from fg_dist.layers.mlp import mlp

KEY_WIDTH, KERNEL_WIDTH, HEAD_WIDTH = 128, 16, 48
UPSAMPLING = 4
"""The resolution of the fine masks, relative to the grid of tokens."""
INITIAL_SPREAD, MIN_SPREAD = 0.3, 0.02
"""A slot's standard deviation along each axis, in the units of `compute_positions`."""
INITIAL_SHARPNESS, COSINE_THRESHOLD = 6.0, 0.6
"""An untrained slot takes the tokens that resemble it, which shortens training severalfold."""
OFFSET_SCALE = 0.1


class Candidates(NamedTuple):
    """The object that each of Q seeds has grown into."""

    slots: Tensor
    """(B, Q, D)"""
    logits: Tensor
    """(iterations, B, Q, N): the coarse mask of each iteration."""
    kernels: Tensor
    """(B, Q, KERNEL_WIDTH), for `MaskUpsampler`."""
    objectness: Tensor
    """(B, Q): the logit that the seed lies on an object."""
    quality: Tensor
    """(B, Q): the logit of the fine mask's expected IoU with that object."""
    votes: Tensor
    """(B, N, 2): each token's estimate of the centre of its object."""


class _Tokens(NamedTuple):
    values: Tensor
    """(B, N, C)"""
    keys: Tensor
    """(B, N, KEY_WIDTH)"""
    unit_keys: Tensor
    positions: Tensor
    """(N, 2)"""
    votes: Tensor
    """(B, N, 2): each token's estimate of the centre of its object."""


class _SlotState(NamedTuple):
    slots: Tensor
    centres: Tensor
    """(B, Q, 2): the mean position of the slot's tokens."""
    spreads: Tensor
    """(B, Q, 2): their standard deviation."""
    votes: Tensor
    """(B, Q, 2): their mean vote."""


def compute_positions(grid: tuple[int, int], device: torch.device) -> Tensor:
    """Return each token's (y, x) as (N, 2). A square spans −1 to 1, and any other grid has the same area."""
    axes = [torch.arange(1 - count, count, 2, device=device).float() for count in grid]
    positions = torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1).flatten(0, 1)
    return positions / (grid[0] * grid[1]) ** 0.5


class ContextBlock(nn.Module):
    """A depthwise convolution, which supplies relative position, and then a transformer block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.block = Block(width, width // HEAD_WIDTH, mlp_ratio=2, qkv_bias=True)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (B, h, w, C) to the same shape."""
        tokens = tokens + self.convolution(tokens.movedim(-1, 1)).movedim(1, -1)
        return self.block(tokens.flatten(1, 2)).view_as(tokens)


class _Iteration(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_query, self.to_geometry = mlp(width, width, KEY_WIDTH), mlp(width, width // 2, 7)
        self.update, self.norm = mlp(2 * width + 5, width, width), nn.LayerNorm(width)

    def compute_logits(self, state: _SlotState, slot_keys: Tensor, tokens: _Tokens) -> Tensor:
        """Return (B, Q, N): each token's similarity to the slot, plus a heavy-tailed spatial prior."""
        geometry = self.to_geometry(state.slots).float().split([2, 2, 1, 1, 1], dim=-1)
        shift, position_precision, vote_precision, sharpness, bias = geometry
        centres = state.centres + shift * state.spreads
        distance = _square_distances(
            tokens.positions[None], centres, position_precision.exp() / (2 * state.spreads)
        )
        distance = distance + _square_distances(
            tokens.votes, state.votes, vote_precision.exp() / state.spreads
        )
        cosine = (F.normalize(slot_keys, dim=-1) @ tokens.unit_keys.mT).float()
        similarity = (self.to_query(state.slots) @ tokens.keys.mT).float() / KEY_WIDTH**0.5
        similarity = similarity + (INITIAL_SHARPNESS + sharpness) * (cosine - COSINE_THRESHOLD)
        return similarity + 2 * bias + 2 - 3 * torch.log1p(distance)

    def update_slots(
        self, slots: Tensor, logits: Tensor, tokens: _Tokens, seed_positions: Tensor
    ) -> _SlotState:
        probabilities = logits.detach().sigmoid()
        weights = F.normalize(probabilities.square() + 1e-9, p=1, dim=-1)
        with torch.autocast(logits.device.type, enabled=False):  # The variance is a small difference.
            moments = (tokens.positions, tokens.positions.square(), tokens.votes)
            centres, squares, votes = (weights @ x for x in moments)
        spreads = ((squares - centres.square()).clamp_min(0) + MIN_SPREAD**2).sqrt()
        log_area = (probabilities.mean(dim=-1, keepdim=True) + 1e-4).log()
        geometry = [spreads.log(), ((centres - seed_positions) / spreads).clamp(-8, 8), log_area / 2]
        update = self.update(torch.cat([slots, weights @ tokens.values, *geometry], dim=-1))
        return _SlotState(self.norm(slots + update), centres, spreads, votes)


def _square_distances(points: Tensor, centres: Tensor, scales: Tensor) -> Tensor:
    """Return (B, Q, N) for `points` (B, N, 2), and for `centres` and their axes' `scales`, both (B, Q, 2)."""
    y, x = ((points[:, None, :, i] - centres[..., i, None]) * scales[..., i, None] for i in (0, 1))
    return y.square() + x.square()


class SeededSlots(nn.Module):
    def __init__(self, width: int, num_iterations: int) -> None:
        super().__init__()
        self.to_keys, self.to_offsets = nn.Linear(width, KEY_WIDTH), nn.Linear(width, 2)
        self.iterations = nn.ModuleList(_Iteration(width) for _ in range(num_iterations))
        self.to_kernel, self.to_scores = mlp(width, width, KERNEL_WIDTH), mlp(width, width, 2)

    def forward(self, values: Tensor, positions: Tensor, seeds: Tensor) -> Candidates:
        """Grow a slot from each index in `seeds` (B, Q), over tokens `values` (B, N, C) at `positions`."""
        keys, votes = self.to_keys(values), positions + OFFSET_SCALE * self.to_offsets(values).float()
        tokens = _Tokens(values, keys, F.normalize(keys, dim=-1), positions, votes)
        slots, seed_votes = select_rows(values, seeds), select_rows(votes, seeds)
        seed_positions, all_logits = positions[seeds], []
        state = _SlotState(slots, seed_positions, torch.full_like(seed_positions, INITIAL_SPREAD), seed_votes)
        for iteration in self.iterations:
            assert isinstance(iteration, _Iteration)
            all_logits.append(logits := iteration.compute_logits(state, self.to_keys(state.slots), tokens))
            state = iteration.update_slots(state.slots, logits, tokens, seed_positions)
        objectness, quality = self.to_scores(state.slots).float().unbind(-1)
        return Candidates(
            state.slots, torch.stack(all_logits), self.to_kernel(state.slots), objectness, quality, votes
        )


class MaskUpsampler(nn.Module):
    """Corrects bilinearly upsampled masks with features of the tokens and of the image's pixels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_tokens = nn.Linear(width, KERNEL_WIDTH * UPSAMPLING**2)
        self.from_pixels = nn.Conv2d(3, KERNEL_WIDTH, 4, stride=2, padding=1)
        first, second = (nn.Conv2d(KERNEL_WIDTH, KERNEL_WIDTH, 3, padding=1) for _ in range(2))
        self.convolutions = nn.Sequential(nn.GELU(), first, nn.GELU(), second)

    def forward(self, logits: Tensor, kernels: Tensor, tokens: Tensor, pixels: Tensor) -> Tensor:
        """Map the `logits` (B, K, N) on `tokens` (B, h, w, C) to (B, K, 4h, 4w). `pixels` is uint8."""
        height, width = tokens.shape[1:3]
        size = (UPSAMPLING * height, UPSAMPLING * width)
        image = F.interpolate(pixels / 64 - 2, (2 * size[0], 2 * size[1]), mode="bilinear")
        features = F.pixel_shuffle(self.from_tokens(tokens).movedim(-1, 1), UPSAMPLING)
        features = features + self.from_pixels(image)
        features = features + self.convolutions(features)
        correction = (kernels @ features.flatten(2)).unflatten(2, size)
        return resize_maps(logits.unflatten(2, (height, width)), size) + correction
