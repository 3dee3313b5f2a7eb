"""The indicator: a trained copy of the ViT's last block, a projector, and slot attention with two slots."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fg_dist.config.schema import from_values, to_values
from fg_dist.layers.backbone import Backbone
from fg_dist.layers.batch_norm import GlobalBatchNorm
from fg_dist.layers.mlp import mlp
from fg_dist.layers.slot_attention import LearnedStart, SlotAttention
from fg_dist.models.base import Model, Prediction, SizeOverrides
from fg_dist.models.config import HeadConfig, IndicatorModelConfig
from fg_dist.utils.errors import InputError

TEMPERATURE = 0.1
"""The student's scores are divided by this before their softmax."""


class IndicatorOutput(NamedTuple):
    tokens: Tensor
    """z (B, N, C)"""
    slots: Tensor
    """(B, 2, D)"""
    attention: Tensor
    """A (B, N, 2), a softmax over the slots."""
    scores: Tensor
    """P (B, N, 2): the cosine similarity between each patch's key and each slot."""


def compute_slot_prototypes(tokens: Tensor, attention: Tensor) -> Tensor:
    """Return the mean (..., K, C) of the `tokens` (..., N, C) assigned to each slot by argmax, or zero."""
    slots = torch.arange(attention.shape[-1], device=attention.device)
    assignment = attention.argmax(dim=-1, keepdim=True) == slots
    return (assignment / assignment.sum(dim=-2, keepdim=True).clamp_min(1)).to(tokens.dtype).mT @ tokens


class IndicatorHead(nn.Module):
    """The trainable network on top of the trunk. The student and the teacher each have one."""

    foreground_slot: Tensor

    def __init__(self, config: HeadConfig, backbone: Backbone) -> None:
        super().__init__()
        self.config = config
        self.num_prefix_tokens = backbone.vit.num_prefix_tokens
        self.block = copy.deepcopy(backbone.last_block).requires_grad_(True)
        hidden, width = config.projector_width, config.width
        norm_class = {"layer": nn.LayerNorm, "batch": GlobalBatchNorm}[config.norm]
        layers: list[nn.Module] = []
        for width_in in (backbone.width, hidden):
            layers += [nn.Linear(width_in, hidden), norm_class(hidden), nn.GELU()]
        self.projector = nn.Sequential(*layers, nn.Linear(hidden, width))
        self.encoder = nn.Sequential(nn.LayerNorm(width), mlp(width, width, width))
        self.start = LearnedStart(2, config.slot_width)
        widths = (width, config.slot_width, config.slot_hidden_width)
        self.slot_attention = SlotAttention(
            *widths, num_iterations=config.num_iterations, update="add", shortcut=True
        )
        self.register_buffer("foreground_slot", torch.tensor(0))

    def forward(self, trunk_tokens: Tensor) -> IndicatorOutput:
        tokens = self.projector(self.block(trunk_tokens)[:, self.num_prefix_tokens :])
        slots, attention, keys = self.slot_attention(self.encoder(tokens), initial := self.start(tokens))
        scored_slots = slots if self.config.scored_slots == "final" else initial
        with torch.autocast(trunk_tokens.device.type, enabled=False):
            scores = F.normalize(keys.float(), dim=-1) @ F.normalize(scored_slots.float(), dim=-1).mT
        return IndicatorOutput(tokens, slots, attention, scores)

    def move_foreground_to_slot_zero(self) -> None:
        """Swap the initial slots if needed. Slot attention is permutation-equivariant."""
        if self.foreground_slot == 1:
            self.start.slots.data = self.start.slots.data.flip(0)
            self.foreground_slot.zero_()

    def compute_foreground(self, output: IndicatorOutput) -> Tensor:
        """Return the foreground probability (B, N)."""
        reads_scores = self.config.foreground_source == "scores"
        probabilities = (output.scores / TEMPERATURE).softmax(dim=-1) if reads_scores else output.attention
        first, second = probabilities.unbind(dim=-1)
        return torch.where(self.foreground_slot == 0, first, second)


class Indicator(Model):
    stage = "indicator"

    def __init__(self, config: IndicatorModelConfig, backbone: Backbone) -> None:
        super().__init__()
        self.config, self.image_size = config, config.image_size
        self.backbone = backbone
        self.head = IndicatorHead(config.head, backbone)

    @property
    def indicator(self) -> IndicatorHead:
        """The head, under the name that it has in a fused model."""
        return self.head

    def predict(self, images: Tensor, seeds: Sequence[int] | None = None) -> Prediction:
        """Return the masks and the slots in the order background, foreground."""
        trunk_tokens, grid = self.run_trunk(images), self.backbone.get_grid_shape(images)
        output, keys = self.head(trunk_tokens), self.backbone.compute_keys(trunk_tokens).unflatten(1, grid)
        foreground = self.head.compute_foreground(output).unflatten(1, grid)
        slots = torch.where(self.head.foreground_slot == 1, output.slots, output.slots.flip(1))
        masks = torch.stack([1 - foreground, foreground], dim=1)
        return Prediction(images, slots, {"indicator": masks}, foreground, keys=keys)

    def apply_size_overrides(self, sizes: SizeOverrides) -> Self:
        if sizes.num_slots not in (None, 2):
            raise InputError(f"num_slots must be 2 for an indicator; got {sizes.num_slots}")
        self.image_size = sizes.image_size or self.image_size
        return self

    def calibrate_foreground(self, images: Tensor) -> Prediction:
        """Select the foreground slot, ignoring any previous selection. Training does not read it."""
        self.head.foreground_slot.zero_()
        self.select_foreground_slot(prediction := self.infer(images))
        return prediction

    def select_foreground_slot(self, prediction: Prediction) -> None:
        """Swap the slots if the predicted foreground is denser on the image border than in the interior."""
        assert prediction.foreground is not None
        is_foreground = (prediction.foreground > 0.5).float()
        # The border's mean exceeds the interior's if and only if the whole image's does.
        if is_foreground.mean() > is_foreground[:, 1:-1, 1:-1].mean():
            self.head.foreground_slot.copy_(1 - self.head.foreground_slot)

    def get_description(self) -> dict[str, Any]:
        return to_values(self.config, with_input_paths=False)

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        config = from_values(IndicatorModelConfig, description)
        return cls(config, Backbone(config.backbone, pretrained=False))
