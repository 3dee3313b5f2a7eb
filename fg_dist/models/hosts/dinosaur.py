"""DINOSAUR (Seitzer et al., 2023): slots that reconstruct a frozen ViT's features."""

import torch.nn.functional as F
from torch import Tensor, nn

from fg_dist.layers.decoders import MlpDecoder, TransformerDecoder
from fg_dist.layers.mlp import mlp
from fg_dist.layers.slot_attention import create_slot_attention, create_slot_initialiser
from fg_dist.models.hosts.base import Encoding, Host, HostContext, HostInputs, HostOutput, require_tensor
from fg_dist.models.hosts.config import DinosaurConfig
from fg_dist.utils.errors import InputError


class Dinosaur(Host[Encoding]):
    Config = DinosaurConfig

    def __init__(self, config: DinosaurConfig, context: HostContext) -> None:
        width, slot_width = context.vit.width, config.slot_width
        super().__init__(context, grid=context.grid, token_width=width, slot_width=slot_width)
        self.normalise_target = config.normalise_target
        self.norm = nn.LayerNorm(width)
        self.encoder = mlp(width, width, slot_width)
        self.start = create_slot_initialiser(config.start, context.num_slots, slot_width)
        self.slot_attention = create_slot_attention(config, slot_width, slot_width, config.slot_hidden_width)
        self.decoder: nn.Module
        if config.decoder == "mlp":
            hidden_width, depth, kaiming = config.mlp_width, config.mlp_depth, config.mlp_init == "kaiming"
            self.decoder = MlpDecoder(
                slot_width, width, self.grid**2, hidden_width=hidden_width, depth=depth, kaiming=kaiming
            )
        elif width % (num_heads := config.num_heads):
            raise InputError(f"dinosaur.num_heads must divide the backbone's width, {width}; got {num_heads}")
        else:
            self.decoder = TransformerDecoder(
                slot_width, width, hidden_width=4 * width, depth=config.transformer_depth, num_heads=num_heads
            )

    def encode(self, inputs: HostInputs) -> Encoding:
        return Encoding(self.norm(inputs.features))

    def decode(self, slots: Tensor, encoding: Encoding, inputs: HostInputs) -> HostOutput:
        features = require_tensor(inputs.features)
        target = F.layer_norm(features, features.shape[-1:]) if self.normalise_target else features
        reconstruction, masks = self.decoder(slots, target)
        return HostOutput({"reconstruction": F.mse_loss(reconstruction.float(), target.float())}, masks)
