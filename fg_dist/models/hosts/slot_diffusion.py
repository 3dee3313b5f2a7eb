"""SlotDiffusion (Wu et al., 2023): slots of a frozen ViT's features denoise the latents of a VQ-VAE."""

import copy

from torch import Tensor, nn

from fg_dist.layers.grid import GridEmbedding
from fg_dist.layers.mlp import mlp, reset_linear_layers
from fg_dist.layers.pretrained import import_diffusers
from fg_dist.layers.slot_attention import LearnedStart, SlotAttention
from fg_dist.models.hosts.base import Encoding, HostContext, HostInputs
from fg_dist.models.hosts.config import SlotDiffusionConfig
from fg_dist.models.hosts.diffusion import DiffusionHost, create_conditional_unet


class SlotDiffusion(DiffusionHost):
    Config = SlotDiffusionConfig

    def __init__(self, config: SlotDiffusionConfig, context: HostContext) -> None:
        width, slot_width = context.vit.width, config.slot_width
        super().__init__(context, grid=context.grid, token_width=width, slot_width=slot_width)
        self.final_norm = copy.deepcopy(context.vit.vit.norm)
        self.embed = nn.Sequential(GridEmbedding(width), nn.LayerNorm(width))
        self.encoder = mlp(width, slot_width, slot_width)
        self.start = LearnedStart(context.num_slots, slot_width)
        self.slot_attention = SlotAttention(
            slot_width, slot_width, 2 * slot_width, num_iterations=config.num_iterations, eps=1e-6
        )
        reset_linear_layers(self.encoder, self.slot_attention)
        autoencoder = context.pretrained.load("autoencoder", config.autoencoder)
        unet = create_conditional_unet(
            autoencoder.config.latent_channels,
            config.widths,
            [level > 0 for level in range(len(config.widths))],
            condition_width=slot_width,
            layers_per_block=config.depth,
            attention_head_dim=[x // config.head_width for x in config.widths],  # This is the head count.
            norm_num_groups=config.num_groups,
            dropout=config.dropout,
        )
        for name, parameter in unet.named_parameters():
            if name.split(".")[-2] in ("conv2", "proj_out", "conv_out"):
                nn.init.zeros_(parameter)
        scheduler = import_diffusers().DDPMScheduler(1000, 0.0015, 0.0195, "scaled_linear")
        self.register_components(autoencoder, unet, scheduler, size=config.size)
        self.lr_multipliers = {"unet.": config.unet_rate}

    def encode(self, inputs: HostInputs) -> Encoding:
        return Encoding(self.embed(self.final_norm(inputs.features)))

    def compute_condition(self, slots: Tensor) -> Tensor:
        return slots
