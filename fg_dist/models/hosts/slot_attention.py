"""Slot Attention (Locatello et al., 2020): a CNN encoder and a spatial broadcast decoder."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fg_dist.layers import winograd
from fg_dist.layers.grid import GridEmbedding, to_maps, to_tokens
from fg_dist.layers.mlp import mlp
from fg_dist.layers.slate import initialise_gru
from fg_dist.layers.slot_attention import GaussianStart, create_slot_attention, create_slot_initialiser
from fg_dist.models.hosts.base import Encoding, Host, HostContext, HostInputs, HostOutput, require_tensor
from fg_dist.models.hosts.config import SlotAttentionConfig

KERAS_NORM_EPS = 1e-3


class SlotAttentionHost(Host[Encoding]):
    Config = SlotAttentionConfig
    min_pixel_value = -1
    """Pixels are scaled to [min_pixel_value, 1]."""

    def __init__(self, config: SlotAttentionConfig, context: HostContext) -> None:
        width, slot_width, kernel_size = config.width, config.slot_width, config.kernel_size
        super().__init__(context, grid=config.size, token_width=width, slot_width=slot_width)
        self.size = config.size
        convolutions = (nn.Conv2d(x, width, kernel_size, padding=kernel_size // 2) for x in (3, *[width] * 3))
        self.cnn = nn.Sequential(*(layer for x in convolutions for layer in (x, nn.ReLU(inplace=True))))
        self.embed, self.norm = GridEmbedding(width), nn.LayerNorm(width, eps=KERAS_NORM_EPS)
        self.encoder = mlp(width, width, width)
        self.start = create_slot_initialiser(config.start, context.num_slots, slot_width)
        self.slot_attention = create_slot_attention(config, width, slot_width, config.slot_hidden_width)
        if config.convention == "keras":
            for layer in self.slot_attention.modules():
                if isinstance(layer, nn.LayerNorm):
                    layer.eps = KERAS_NORM_EPS
        self.decoder = BroadcastDecoder(config)
        self.initialise_layers(config)
        winograd.enable_winograd(self)

    def initialise_layers(self, config: SlotAttentionConfig) -> None:
        """Apply Keras's default initialisation, as the original implementation does."""
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
            elif isinstance(layer, nn.GRUCell):
                initialise_gru(layer)
            elif isinstance(layer, GaussianStart):
                for parameter in layer.parameters():
                    nn.init.xavier_uniform_(parameter.detach()[0])  # Keras takes the last two axes as fans.

    def encode(self, inputs: HostInputs) -> Encoding:
        return Encoding(self.norm(self.embed(to_tokens(self.cnn(self._scale_image(inputs))))))

    def decode(self, slots: Tensor, encoding: Encoding, inputs: HostInputs) -> HostOutput:
        image, masks = self.decoder(slots)
        return HostOutput({"reconstruction": F.mse_loss(image, self._scale_image(inputs))}, masks)

    def reconstruct(self, slots: Tensor, encoding: Encoding, inputs: HostInputs) -> dict[str, Tensor]:
        return {"from slots": (self.decoder(slots)[0] - self.min_pixel_value) / (1 - self.min_pixel_value)}

    def _scale_image(self, inputs: HostInputs) -> Tensor:
        image = require_tensor(inputs.image)
        return _set_memory_format(self.min_pixel_value + (1 - self.min_pixel_value) * image)


class BroadcastDecoder(nn.Module):
    def __init__(self, config: SlotAttentionConfig) -> None:
        super().__init__()
        self.num_cells, self.embed = config.broadcast**2, GridEmbedding(config.slot_width)
        width, kernel_size, layers = config.decoder_width, config.kernel_size, list[nn.Module]()
        *inputs, last = [config.slot_width, *[width] * int(math.log2(config.size // config.broadcast))]
        for channels in inputs:
            layers += [_Upsampler(channels, width, config), nn.ReLU()]
        # At stride 1, a transposed convolution equals a convolution with a flipped kernel.
        layers += [nn.Conv2d(last, width, kernel_size, padding=kernel_size // 2), nn.ReLU(inplace=True)]
        head_size = min(3, kernel_size)
        self.layers = nn.Sequential(*layers, nn.Conv2d(width, 4, head_size, padding=head_size // 2))

    def forward(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Decode (B, K, D) to the image (B, 3, S, S) and the masks (B, K, S²) that mix the slots' colours."""
        tiled = self.embed(slots.flatten(0, 1)[:, None].expand(-1, self.num_cells, -1))
        decoded = self.layers(_set_memory_format(to_maps(tiled))).float().contiguous()
        colours, logits = decoded.unflatten(0, slots.shape[:2]).split([3, 1], dim=2)
        masks = logits.softmax(dim=1)
        return (masks * colours).sum(dim=1), masks.flatten(2)


class _Upsampler(nn.ConvTranspose2d):
    """Doubles the size. Keras's `same` padding crops one pixel less at the start than PyTorch's does."""

    def __init__(self, width_in: int, width_out: int, config: SlotAttentionConfig) -> None:
        padding = config.kernel_size // 2
        shift = int(config.convention == "keras" and padding > 0)
        super().__init__(width_in, width_out, config.kernel_size, 2, padding - shift, 1 - shift)

    def forward(self, maps: Tensor) -> Tensor:  # type: ignore[override]
        if self.kernel_size == (5, 5) and winograd.is_winograd_faster(maps, self.weight):
            return winograd.convolve_maps_transposed(maps, self.weight, self.bias, int(self.padding[0]))
        size = 2 * maps.shape[-1]
        return super().forward(maps)[..., :size, :size]


def _set_memory_format(maps: Tensor) -> Tensor:
    """Use channels-last for CUDA's tensor cores. On a CPU, it would slow the backward pass by a third."""
    return maps.contiguous(memory_format=torch.channels_last if maps.is_cuda else torch.contiguous_format)
