"""LSD (Jiang et al., 2023): slots denoise the latents of a pretrained autoencoder.

LSD trains an encoder and a denoiser. Stable-LSD reads a frozen ViT, and conditions a frozen Stable Diffusion.
"""

import copy
from typing import Any

from torch import Tensor, nn

from fg_dist.layers.grid import GridEmbedding, to_tokens
from fg_dist.layers.mlp import mlp, reset_linear_layers
from fg_dist.layers.pretrained import import_diffusers
from fg_dist.layers.slot_attention import create_slot_attention, create_slot_initialiser
from fg_dist.models.hosts.base import Encoding, HostContext, HostInputs
from fg_dist.models.hosts.config import LSD_STRIDE, LsdConfig
from fg_dist.models.hosts.diffusion import DiffusionHost, create_conditional_unet
from fg_dist.utils.errors import InputError


class Lsd(DiffusionHost):
    Config = LsdConfig

    def __init__(self, config: LsdConfig, context: HostContext) -> None:
        slot_width, load, self.stable = config.slot_width, context.pretrained.load, config.stable
        grid = context.grid if self.stable else config.size // LSD_STRIDE
        width = context.vit.width if self.stable else slot_width
        super().__init__(context, grid=grid, token_width=width, slot_width=slot_width)
        autoencoder = load("autoencoder", config.autoencoder)
        if self.stable:
            self.features = copy.deepcopy(context.vit.vit.norm)
            unet, scheduler = (load(kind, config.sources[kind]) for kind in ("unet", "scheduler"))
            if unet.config.in_channels != autoencoder.config.latent_channels:
                raise InputError(
                    f"lsd.autoencoder {config.autoencoder} has {autoencoder.config.latent_channels} latent "
                    f"channels; the UNet of {config.pipeline} expects {unet.config.in_channels}"
                )
        else:
            self.features, self.encodes_image = _Encoder(config), True
            unet = _create_denoiser(config, autoencoder.config.latent_channels)
            scheduler = import_diffusers().DDPMScheduler(1000, 0.00085, 0.012, "linear")
        self.register_components(autoencoder, unet, scheduler, size=config.size)
        self.embed = nn.Sequential(GridEmbedding(width, centres=True), nn.LayerNorm(width))
        self.encoder = mlp(width, width, width)
        self.start = create_slot_initialiser(config.start, context.num_slots, slot_width)
        self.slot_attention = create_slot_attention(config, width, slot_width, slot_width, eps=1e-6)
        reset_linear_layers(self.encoder, self.slot_attention)
        condition_width = unet.config.cross_attention_dim
        self.project_slots = nn.Sequential(nn.LayerNorm(slot_width), nn.Linear(slot_width, condition_width))

    def encode(self, inputs: HostInputs) -> Encoding:
        return Encoding(self.embed(self.features(inputs.features if self.stable else inputs.image)))

    def compute_condition(self, slots: Tensor) -> Tensor:
        return self.project_slots(slots)


class _Encoder(nn.Module):
    def __init__(self, config: LsdConfig) -> None:
        super().__init__()
        widths = config.encoder_widths
        self.patches = nn.Conv2d(3, widths[0], LSD_STRIDE, LSD_STRIDE)
        self.unet = import_diffusers().UNet2DModel(
            in_channels=widths[0],
            out_channels=config.slot_width,
            block_out_channels=widths,
            down_block_types=["DownBlock2D"] * len(widths),
            up_block_types=["UpBlock2D"] * len(widths),
            layers_per_block=1,
            norm_num_groups=config.encoder_groups,
        )

    def forward(self, image: Tensor) -> Tensor:
        return to_tokens(self.unet(self.patches(2 * image - 1), image.new_zeros(len(image))).sample)


def _create_denoiser(config: LsdConfig, channels: int) -> Any:
    unet = create_conditional_unet(
        channels,
        config.widths,
        [level < len(config.widths) for level in range(1, len(config.widths) + 1)],
        condition_width=config.slot_width,
        layers_per_block=config.depth,
        attention_head_dim=config.num_heads,  # This is the head count.
        norm_num_groups=config.num_groups,
    )
    for name, norm in list(unet.named_modules()):
        if ".transformer_blocks." in name and name.endswith((".norm1", ".norm2")):
            unet.set_submodule(name, nn.Sequential(norm, GridEmbedding(len(norm.weight), centres=True)))
    return unet
