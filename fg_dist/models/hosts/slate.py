"""SLATE (Singh et al., 2022): a slot-conditioned decoder predicts the tokens of a discrete VAE."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fg_dist.layers import seeded, slate
from fg_dist.layers.grid import to_maps, to_tokens
from fg_dist.layers.mlp import mlp
from fg_dist.layers.slot_attention import create_slot_attention, create_slot_initialiser
from fg_dist.models.hosts.base import Encoding, Host, HostContext, HostInputs, HostOutput, require_tensor
from fg_dist.models.hosts.config import SLATE_STRIDE, SlateConfig

_SOFT_STREAM, _HARD_STREAM = range(2)


@dataclass(frozen=True)
class SlateEncoding(Encoding):
    logits: Tensor
    """The dVAE's logits (B, N, V)."""
    codes: Tensor
    """The code (B, N) selected for each patch."""
    embeddings: Tensor
    """The embeddings (B, 1 + N, C) of the start token and of the codes."""


class Slate(Host[SlateEncoding]):
    Config = SlateConfig
    _has_decoder_masks = False

    def __init__(self, config: SlateConfig, context: HostContext) -> None:
        width, grid = config.width, config.size // SLATE_STRIDE
        super().__init__(context, grid=grid, token_width=width, slot_width=width)
        self.size, self.cooling = config.size, config.cooling
        self.lr_multipliers = {"dvae_": config.dvae_rate}
        self.random_range = seeded.NUM_SEEDS
        self.norm, self.encoder = nn.LayerNorm(width), mlp(width, width, width)
        self.slot_attention = create_slot_attention(config, width, width, width)
        self.project_slots = nn.Linear(width, width, bias=False)
        self.head = nn.Linear(width, config.vocabulary, bias=False)
        slate.initialise_weights(self)
        self.start = create_slot_initialiser(config.start, context.num_slots, width)
        self.dvae_encoder, self.dvae_decoder = _create_dvae(config.vocabulary, config.dvae_width)
        self.dictionary = nn.Embedding(1 + config.vocabulary, width)
        self.positions = nn.Parameter(nn.init.trunc_normal_(torch.empty(1 + grid**2, width)))
        self.dropout = nn.Dropout(config.dropout)
        self.decoder = slate.SlateDecoder(
            width, depth=config.depth, num_heads=config.num_heads, dropout=config.dropout
        )
        self.dropouts = seeded.replace_dropouts(self)

    def encode(self, inputs: HostInputs) -> SlateEncoding:
        seeded.seed_dropouts(self.dropouts, require_tensor(inputs.random_integer))
        image = require_tensor(inputs.image).contiguous(memory_format=torch.channels_last)
        logits = to_tokens(self.dvae_encoder(image))
        # A hard Gumbel sample is the argmax of the noisy logits, at any temperature.
        scores = self._add_gumbel_noise(logits.detach(), inputs, _HARD_STREAM) if self.training else logits
        codes = scores.argmax(dim=-1)
        embeddings = self.dropout(self.dictionary(F.pad(1 + codes, (1, 0))) + self.positions)
        return SlateEncoding(self.norm(embeddings[:, 1:]), logits, codes, embeddings)

    def decode(self, slots: Tensor, encoding: SlateEncoding, inputs: HostInputs) -> HostOutput:
        image, progress = require_tensor(inputs.image), require_tensor(inputs.progress)
        temperature = 0.55 + 0.45 * (math.pi * (progress / self.cooling).clamp_max(1)).cos()
        noisy_logits = self._add_gumbel_noise(encoding.logits, inputs, _SOFT_STREAM)
        soft_codes = (noisy_logits / temperature).softmax(dim=-1)
        squared_error = F.mse_loss(self.dvae_decoder(to_maps(soft_codes)).float(), image, reduction="sum")
        predicted = self._predict_logits(slots, encoding).flatten(0, 1)
        cross_entropy = F.cross_entropy(predicted, encoding.codes.flatten(), reduction="sum")
        return HostOutput({"dvae": squared_error / len(slots), "codes": cross_entropy / len(slots)}, None)

    def reconstruct(self, slots: Tensor, encoding: SlateEncoding, inputs: HostInputs) -> dict[str, Tensor]:
        """Decode the true codes, and the codes predicted with teacher forcing."""
        codes = {"dVAE": encoding.codes, "predicted": self._predict_logits(slots, encoding).argmax(dim=-1)}
        maps = {name: to_maps(F.one_hot(x, self.head.out_features).float()) for name, x in codes.items()}
        return {name: self.dvae_decoder(x) for name, x in maps.items()}

    def _predict_logits(self, slots: Tensor, encoding: SlateEncoding) -> Tensor:
        return self.head(self.decoder(encoding.embeddings[:, :-1], self.project_slots(slots)).features)

    def _add_gumbel_noise(self, logits: Tensor, inputs: HostInputs, stream: int) -> Tensor:
        return logits + seeded.gumbel(require_tensor(inputs.random_integer), logits.shape[1:], stream=stream)


def _create_dvae(vocabulary: int, width: int) -> tuple[nn.Module, nn.Module]:
    def create_block(width_in: int, width_out: int, kernel_size: int = 1, stride: int = 1) -> nn.Module:
        padding = (kernel_size - stride) // 2
        convolution = nn.Conv2d(width_in, width_out, kernel_size, stride, padding, bias=False)
        nn.init.kaiming_uniform_(convolution.weight)
        return nn.Sequential(convolution, nn.GroupNorm(1, width_out), nn.ReLU(inplace=True))

    def create_head(width_out: int) -> nn.Module:
        convolution = nn.Conv2d(width, width_out, 1)
        nn.init.xavier_uniform_(convolution.weight)
        nn.init.zeros_(convolution.get_parameter("bias"))
        return convolution

    def create_upsampler() -> nn.Module:
        blocks = [create_block(width, width, kernel_size) for kernel_size in (3, 1, 1)]
        return nn.Sequential(*blocks, create_block(width, 4 * width), nn.PixelShuffle(2))

    stem = create_block(3, width, SLATE_STRIDE, SLATE_STRIDE)
    encoder = [stem, *(create_block(width, width) for _ in range(6)), create_head(vocabulary)]
    decoder = [create_block(vocabulary, width), create_upsampler(), create_upsampler(), create_head(3)]
    return nn.Sequential(*encoder), nn.Sequential(*decoder)
