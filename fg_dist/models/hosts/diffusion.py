"""The base of SlotDiffusion and LSD: slots condition a UNet that denoises an autoencoder's latents."""

from abc import abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fg_dist.layers import seeded
from fg_dist.layers.pretrained import import_diffusers
from fg_dist.layers.winograd import enable_winograd
from fg_dist.models.hosts.base import Encoding, Host, HostInputs, HostOutput, Observation, require_tensor
from fg_dist.utils.errors import InputError

SAMPLING_STEPS = 20
"""The number of DDIM steps for the logged reconstructions."""

_LATENT_STREAM, _TIMESTEP_STREAM, _NOISE_STREAM = range(3)


class DiffusionHost(Host[Encoding]):
    encodes_image = _has_decoder_masks = False
    alphas_cumprod: Tensor
    """ᾱ: the signal's fraction of a noisy latent's variance at each timestep."""

    def register_components(self, autoencoder: Any, unet: Any, scheduler: Any, *, size: int) -> None:
        self.autoencoder, self.unet, self.scheduler, self.size = autoencoder, unet, scheduler, size
        self.is_quantised = hasattr(autoencoder, "quantize")
        if size % (stride := 2 ** (len(autoencoder.config.block_out_channels) - 1)):
            raise InputError(f"size must be a multiple of the autoencoder's stride, {stride}; got {size}")
        self.latent_shape = (2 - self.is_quantised, autoencoder.config.latent_channels, *[size // stride] * 2)
        # The scheduler's `add_noise` would move this table within a step, and retain a CUDA graph's output.
        self.register_buffer("alphas_cumprod", scheduler.alphas_cumprod.clone(), persistent=False)
        self.dropouts = seeded.replace_dropouts(unet)
        self.random_range = seeded.NUM_SEEDS
        enable_winograd(self)

    @abstractmethod
    def compute_condition(self, slots: Tensor) -> Tensor:
        """Return the input of the UNet's cross-attention."""

    def observe(self, pixels: Tensor) -> Observation:
        """Encode to latents (B, 1, C, h, w), or (B, 2, C, h, w) for a Gaussian's mean and std."""
        image = self.resize_pixels(pixels)
        encoded = self.autoencoder.encode(2 * image - 1)
        if self.is_quantised:  # These are taken before quantisation, and are not scaled.
            latents = encoded.latents.float()[:, None]
        else:
            posterior = torch.stack([encoded.latent_dist.mean, encoded.latent_dist.std], dim=1)
            latents = self.autoencoder.config.scaling_factor * posterior.float()
        # Omit the image unless the encoder reads it, since it would dominate the cache size.
        return Observation(image if self.encodes_image else None, latents)

    def decode(self, slots: Tensor, encoding: Encoding, inputs: HostInputs) -> HostOutput:
        latents, seeds = require_tensor(inputs.latents), require_tensor(inputs.random_integer)
        latent, scheduler = latents[:, 0], self.scheduler
        if not self.is_quantised:
            latent = latent + latents[:, 1] * seeded.normal(seeds, latent.shape[1:], stream=_LATENT_STREAM)
        quantile = seeded.uniform(seeds, [1], stream=_TIMESTEP_STREAM)[:, 0]
        timestep = (quantile * len(self.alphas_cumprod)).long()
        noise = seeded.normal(seeds, latent.shape[1:], stream=_NOISE_STREAM)
        seeded.seed_dropouts(self.dropouts, seeds)
        alpha_cumprod = self.alphas_cumprod[timestep][:, None, None, None]
        signal_scale, noise_scale = alpha_cumprod.sqrt(), (1 - alpha_cumprod).sqrt()
        noisy_latent = signal_scale * latent + noise_scale * noise
        predicted = self.unet(noisy_latent, timestep, self.compute_condition(slots)).sample
        if scheduler.config.prediction_type == "v_prediction":
            target = signal_scale * noise - noise_scale * latent
        else:
            target = {"epsilon": noise, "sample": latent}[scheduler.config.prediction_type]
        return HostOutput({"denoising": F.mse_loss(predicted.float(), target)}, None)

    def reconstruct(self, slots: Tensor, encoding: Encoding, inputs: HostInputs) -> dict[str, Tensor]:
        sampler = import_diffusers().DDIMScheduler.from_config(self.scheduler.config, clip_sample=False)
        sampler.set_timesteps(SAMPLING_STEPS)
        condition = self.compute_condition(slots)
        shape = require_tensor(inputs.latents).shape[2:]
        latent = seeded.normal(require_tensor(inputs.random_integer), shape, stream=_NOISE_STREAM)
        for timestep in sampler.timesteps:
            latent = sampler.step(self.unet(latent, timestep, condition).sample, timestep, latent).prev_sample
        scale = 1 if self.is_quantised else self.autoencoder.config.scaling_factor
        return {"from slots": (self.autoencoder.decode(latent / scale).sample + 1) / 2}


def create_conditional_unet(
    channels: int, widths: list[int], has_attention: list[bool], *, condition_width: int, **options: Any
) -> Any:
    """Create a UNet with transformers in the middle block and at each level that `has_attention`."""
    kinds = ["CrossAttn" if has_transformer else "" for has_transformer in has_attention]
    return import_diffusers().UNet2DConditionModel(
        in_channels=channels,
        out_channels=channels,
        block_out_channels=widths,
        down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
        up_block_types=[f"{kind}UpBlock2D" for kind in reversed(kinds)],
        cross_attention_dim=condition_width,
        **options,
    )
