"""Small hosts with weights and inputs that depend only on their names, as given to the official code."""

import zlib

import numpy as np
import torch

from fg_dist.layers.backbone import Backbone, BackboneConfig
from fg_dist.layers.pretrained import ComponentLoader
from fg_dist.models.hosts.base import HostContext, HostInputs
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.models.hosts.slash import NO_POINT

BATCH_SIZE, NUM_SLOTS, IMAGE_SIZE = 2, 3, 64
UNET = {"size": 16, "slot_width": 32, "widths": [32, 64], "depth": 1}
CASES = {
    "slot_attention": {"size": 32, "convention": "keras"},
    "slash": {"size": 32, "point_weight": 0.01},
    "slate": {"size": 16, "vocabulary": 32, "width": 32, "depth": 2, "num_heads": 4, "dropout": 0},
    "dinosaur": {"slot_width": 32, "slot_hidden_width": 128, "transformer_depth": 2},
    "dinosaur-mlp": {"slot_width": 32, "slot_hidden_width": 128, "decoder": "mlp", "mlp_width": 64},
    "spot": {"slot_width": 32, "slot_hidden_width": 64, "depth": 2},
    "slot_diffusion": UNET | {"dropout": 0},
    "lsd": UNET | {"encoder_widths": [16, 32], "num_heads": 4, "num_groups": 8},
}
AUTOENCODERS = {"slot_diffusion": {"_class_name": "VQModel"}, "lsd": {"_class_name": "AutoencoderKL"}}


def draw_normal(name, *shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def get_trained_parameters(host):
    """Return the host's trainable parameters by name."""
    return {name: x for name, x in host.named_parameters() if x.requires_grad}


def build_host(case):
    host_class = HOSTS[name := case.partition("-")[0]]
    config = host_class.Config(**CASES[case])
    backbone = None
    if config.reads_features:
        backbone = Backbone(BackboneConfig("vit_small_patch16_224.dino"), pretrained=False)
    components = ComponentLoader({"autoencoder": AUTOENCODERS.get(name)})
    host = host_class(config, HostContext(NUM_SLOTS, IMAGE_SIZE, backbone, components))
    for name, parameter in get_trained_parameters(host).items():
        values = draw_normal(name, *parameter.shape)
        is_gain = name.endswith("weight") and (parameter.ndim == 1 or name == "norm.weight")
        scale = 0.1 if parameter.ndim == 1 else parameter[0].numel() ** -0.5
        parameter.detach().copy_(is_gain + scale * values)
    return host


def create_inputs(host, feature_width=384, latent_size=8):
    inputs = HostInputs(
        noise=draw_normal("noise", BATCH_SIZE, host.num_slots, host.slot_width),
        random_integer=torch.full((BATCH_SIZE,), 8) + torch.arange(BATCH_SIZE) * (not host.has_ensemble),
        features=draw_normal("features", BATCH_SIZE, host.grid**2, feature_width),
        annotation=0.5 * draw_normal("points", BATCH_SIZE, host.num_slots, 2).tanh(),
        progress=torch.tensor(0.06),
    )
    inputs.annotation[:, -1] = NO_POINT
    if host.size:
        inputs = inputs._replace(image=draw_normal("image", BATCH_SIZE, 3, host.size, host.size).sigmoid())
    if hasattr(host, "unet"):
        shape = (2 - host.is_quantised, host.unet.config.in_channels, latent_size, latent_size)
        inputs = inputs._replace(latents=draw_normal("latents", BATCH_SIZE, *shape))
    return inputs


def run_training_step(host, inputs):
    """Return the loss, the reported masks (B, K, N) and the gradients by name."""
    encoding = host.encode(inputs)
    grouped = host.group(encoding.tokens, encoding, inputs)
    decoded = host.decode(grouped.slots, encoding, inputs)
    loss = sum((grouped.losses | decoded.losses).values())
    loss.backward()
    masks = grouped.attention.mT if decoded.masks is None else decoded.masks
    return loss.detach(), masks.detach(), {name: x.grad for name, x in get_trained_parameters(host).items()}


def summarize_step(loss, masks, gradients, module_names):
    """Reduce a step to a few numbers. A random projection, unlike a norm, changes under a permutation."""

    def compute_projection(tensors):
        values = torch.cat([x.flatten() for _, x in sorted(tensors.items())]).double()
        return [float(values.norm()), float(values @ draw_normal("direction", len(values)).double())]

    summary = {"loss": [float(loss)], "masks": compute_projection({"masks": masks - 1 / masks.shape[1]})}
    for module_name in module_names:
        summary[module_name] = compute_projection(
            {k: x for k, x in gradients.items() if k.split(".")[0] == module_name}
        )
    return summary
