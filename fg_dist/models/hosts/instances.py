"""A host that is not in the paper: seeded slots, trained on a teacher's pseudo-masks."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fg_dist.layers.mask_selection import partition_image, select_masks
from fg_dist.layers.seeded_slots import (
    UPSAMPLING,
    ContextBlock,
    MaskUpsampler,
    SeededSlots,
    compute_positions,
)
from fg_dist.models.hosts.base import (
    Draws,
    Encoding,
    Host,
    HostContext,
    HostInputs,
    HostOutput,
    HostSlots,
    Objects,
    require_tensor,
)
from fg_dist.models.hosts.config import InstancesConfig

TAP_FRACTIONS = (1 / 3, 7 / 12, 5 / 6)
"""The depths that the host reads besides the last block, relative to the ViT's depth."""
CHANNEL_DROPOUT = 0.1
SEED_STRIDE = 2
"""At test time, each square of this many tokens across has one seed."""
MIN_CONFIDENCE = 0.03
"""The lowest objectness × quality² of an object, unless the number of masks is given."""
SCORE_EXPONENT = 2
"""A score is this power of the confidence, which is too high, since the host predicts its own labels."""


@dataclass(frozen=True)
class GridEncoding(Encoding):
    grid: tuple[int, int]


class Instances(Host[GridEncoding]):
    Config = InstancesConfig
    has_free_sizes = True

    def __init__(self, config: InstancesConfig, context: HostContext) -> None:
        width, depth = config.width, context.vit.depth
        super().__init__(context, grid=context.grid, token_width=width, slot_width=width)
        self.config, self.num_masks = config, "auto"
        self.taps = [min(round(fraction * depth), depth - 2) for fraction in TAP_FRACTIONS]
        self.project = nn.Linear((len(self.taps) + 2) * context.vit.width, width)
        self.blocks = nn.Sequential(*(ContextBlock(width) for _ in range(config.depth)), nn.LayerNorm(width))
        self.to_foreground = nn.Linear(width, 1)
        self.seeded_slots, self.upsampler = SeededSlots(width, config.num_iterations), MaskUpsampler(width)

    @property
    def samples_noise(self) -> bool:
        return False

    def draw(self, rng: np.random.Generator) -> Draws:
        """Return the factor of each input channel under dropout, as the noise."""
        is_kept = rng.random(self.project.in_features) >= CHANNEL_DROPOUT
        return Draws(torch.from_numpy(is_kept) / (1 - CHANNEL_DROPOUT), torch.tensor(0))

    def encode(self, inputs: HostInputs) -> GridEncoding:
        layers = require_tensor(inputs.layers)
        if inputs.noise is not None:
            layers = layers * inputs.noise[:, None, None]
        _, height, width, _ = layers.shape
        return GridEncoding(self.blocks(self.project(layers)).flatten(1, 2), (height, width))

    def group(self, tokens: Tensor, encoding: GridEncoding, inputs: HostInputs) -> HostSlots:
        """Grow a slot from each training seed, and compare it with the pseudo-mask under that seed."""
        targets, positions = inputs.targets, compute_positions(encoding.grid, tokens.device)
        assert targets is not None
        candidates = self.seeded_slots(tokens, positions, targets.seeds)
        slots, logits, kernels, objectness, quality, votes = candidates
        token_grid, pixels = tokens.unflatten(1, encoding.grid), require_tensor(inputs.pixels)
        fine_logits = self.upsampler(logits[-1], kernels, token_grid, pixels).float().flatten(2)
        coarse_masks = F.avg_pool2d(targets.masks.float(), UPSAMPLING).flatten(2)
        fine_masks, predicted = targets.masks.flatten(2), fine_logits > 0
        iou = (predicted & fine_masks).sum(dim=-1) / (predicted | fine_masks).sum(dim=-1).clamp_min(1)
        cross_entropy = F.binary_cross_entropy_with_logits
        losses = {
            "fine_mask": (targets.weights * _compute_mask_loss(fine_logits, fine_masks.float())).mean(),
            "coarse_mask": (targets.weights * _compute_mask_loss(logits, coarse_masks)).mean(),
            "votes": (targets.weights * _compute_vote_loss(votes, positions, coarse_masks)).mean() / 2,
            "quality": cross_entropy(quality, iou, targets.weights),
            "objectness": cross_entropy(objectness, targets.objectness.gather(1, targets.seeds)),
            "foreground": cross_entropy(self.to_foreground(tokens)[..., 0].float(), targets.objectness) / 2,
        }
        return HostSlots(slots, logits[-1].softmax(dim=1).mT, losses)

    def decode(self, slots: Tensor, encoding: GridEncoding, inputs: HostInputs) -> HostOutput:
        return HostOutput({}, None)

    def find_objects(self, tokens: Tensor, encoding: GridEncoding, inputs: HostInputs) -> Objects:
        foreground = self.to_foreground(tokens).float().mT.unflatten(2, encoding.grid)
        _, seeds = F.max_pool2d(foreground, SEED_STRIDE, ceil_mode=True, return_indices=True)
        positions = compute_positions(encoding.grid, tokens.device)
        candidates = self.seeded_slots(tokens, positions, seeds.flatten(1))
        confidences = candidates.objectness.sigmoid() * candidates.quality.sigmoid().square()
        mask_count = self.num_slots if self.num_masks == "auto" else self.num_masks
        # With a single mask, one empty object keeps the shapes valid.
        threshold = 1 if mask_count == 1 else MIN_CONFIDENCE if self.num_masks == "auto" else 0
        with torch.autocast(tokens.device.type, enabled=False):  # Bf16 cannot count tokens exactly.
            confidences = confidences * (confidences > threshold)
            weights, confidences = select_masks(candidates.logits[-1], confidences, max(1, mask_count - 1))
            averaged = (candidates.slots, candidates.logits[-1], candidates.kernels)
            slots, logits, kernels = (weights @ x.float() for x in averaged)
        token_grid, pixels = tokens.unflatten(1, encoding.grid), require_tensor(inputs.pixels)
        masks = partition_image(self.upsampler(logits, kernels, token_grid, pixels).float(), confidences)
        background = F.normalize(F.avg_pool2d(masks[:, :1], UPSAMPLING).flatten(2), p=1, dim=-1) @ tokens
        slots = torch.cat([background.float(), slots * (confidences[..., None] > 0)], dim=1)
        scores = F.pad(confidences**SCORE_EXPONENT, (1, 0))
        slots, masks, scores = (x[:, :mask_count] for x in (slots, masks, scores))
        return Objects(slots, masks, scores, foreground[:, 0].sigmoid())


def _compute_mask_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Return Dice plus cross-entropy over the last axis. Both are relative to the size of the object."""
    probabilities = logits.sigmoid()
    overlap, total = (probabilities * masks).sum(dim=-1), probabilities.sum(dim=-1) + masks.sum(dim=-1)
    cross_entropy = (F.softplus(logits) - logits * masks).sum(dim=-1)
    return 1 - 2 * overlap / (total + 1e-3) + 0.5 * cross_entropy / (total - overlap + 1).detach()


def _compute_vote_loss(votes: Tensor, positions: Tensor, masks: Tensor) -> Tensor:
    """Return the mean distance of the `votes` in `masks` (B, Q, N) from its centre, relative to its size."""
    weights = F.normalize(masks, p=1, dim=-1)[..., None]
    centres = (weights * positions).sum(dim=2, keepdim=True)
    error, size = ((weights * (x - centres).abs()).sum(dim=(2, 3)) for x in (votes[:, None], positions))
    return error / (size + 0.1)
