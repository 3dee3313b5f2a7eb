"""Two plug-ins for fg-dist: a host whose decoder is one linear layer, and a loss for smooth masks."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from fg_dist.config.field_types import Width
from fg_dist.layers.mlp import mlp
from fg_dist.layers.slot_attention import GaussianStart, SlotAttention
from fg_dist.models.extra_loss import ExtraLoss, LossInputs
from fg_dist.models.hosts.base import Encoding, Host, HostConfig, HostContext, HostInputs, HostOutput


@dataclass
class MeansConfig(HostConfig):
    """The means host."""

    slot_width: Width = 128
    """The width of each slot."""


class Means(Host[Encoding]):
    Config = MeansConfig

    def __init__(self, config: MeansConfig, context: HostContext) -> None:
        width, slot_width = context.vit.width, config.slot_width
        super().__init__(context, grid=context.grid, token_width=width, slot_width=slot_width)
        self.norm = nn.LayerNorm(width)
        self.to_means = nn.Linear(slot_width, width)
        # `Host.group` runs these three.
        self.encoder = mlp(width, width, width)
        self.start = GaussianStart(slot_width)
        self.slot_attention = SlotAttention(width, slot_width, 2 * slot_width)

    def encode(self, inputs: HostInputs) -> Encoding:
        return Encoding(self.norm(inputs.features))

    def decode(self, slots: Tensor, encoding: Encoding, inputs: HostInputs) -> HostOutput:
        features, means = inputs.features, self.to_means(slots)
        masks = (means @ features.mT / features.shape[-1] ** 0.5).float().softmax(dim=1)
        error = F.mse_loss((masks.mT @ means).float(), features.float())
        return HostOutput({"reconstruction": error}, masks)


class Smoothness(ExtraLoss):
    """Neighbouring patches should attend to the same slots."""

    def forward(self, inputs: LossInputs) -> Tensor:
        down, across = inputs.attention.diff(dim=2), inputs.attention.diff(dim=3)
        return down.abs().mean() + across.abs().mean()
