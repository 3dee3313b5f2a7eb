"""`fg-dist import spot`: converting a checkpoint of SPOT's official code to a run without an indicator."""

import math
import re
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_shards.sources.scenes import draw_scene
from fg_dist.config.schema import from_values
from fg_dist.layers.backbone import Backbone
from fg_dist.layers.weight_files import read_weights
from fg_dist.models.fused import FusedModel, FusedModelConfig
from fg_dist.models.hosts.spot import Spot
from fg_dist.models.serialization import require_empty_directory, save_new_model
from fg_dist.transforms.geometry import crop_square_image
from fg_dist.utils.errors import InputError

Tensors = dict[str, Tensor]

# Applied in order, these map an fg-dist key to the checkpoint's key.
_KEY_RENAMES = {
    r"^backbone\.vit\.": "second_encoder.",
    r"^host\.final_norm\.": "encoder.norm.",
    r"^host\.norm\.": "slot_attn.layer_norm.",
    r"^host\.encoder\.": "slot_attn.mlp.",
    r"^host\.start\.mean": "slot_attn.slot_mu",
    r"^host\.start\.log_std": "slot_attn.slot_log_sigma",
    r"^host\.start\.slots": "slot_attn.slots_init.weight",
    r"^host\.slot_attention\.": "slot_attn.slot_attention.",
    r"\.norm_tokens\.": ".norm_inputs.",
    r"\.to_(q|k|v)(ueries|eys|alues)\.": r".project_\1.",
    r"^host\.project_(input|slot)s\.": r"\1_proj.",
    r"^host\.bos": "bos_tokens",
    r"^host\.decoder\.norm\.": "dec.layer_norm.",
    r"^host\.decoder\.layers\.(\d+)\.norm1\.": r"dec.blocks.\1.self_attn_layer_norm.",
    r"^host\.decoder\.layers\.(\d+)\.norm2\.": r"dec.blocks.\1.encoder_decoder_attn_layer_norm.",
    r"^host\.decoder\.layers\.(\d+)\.norm3\.": r"dec.blocks.\1.ffn_layer_norm.",
    r"^host\.decoder\.layers\.": "dec.blocks.",
    r"\.multihead_attn\.": ".encoder_decoder_attn.",
    r"\.out_proj\.": ".proj_o.",
    r"\.linear1\.": ".ffn.0.",
    r"\.linear2\.": ".ffn.2.",
}


def import_spot(
    path: Path,
    output_directory: Path,
    *,
    num_slots: int | None,
    num_heads: int,
    num_iterations: int,
    backbone: str | None,
    final_norm: bool | None,
) -> FusedModel:
    """Convert and save the checkpoint. Its tensors must correspond one to one to the model's weights."""
    require_empty_directory(output_directory)
    checkpoint = _read_checkpoint(path)

    def build_model(final_norm: bool) -> FusedModel:
        overrides = {"num_heads": num_heads, "num_iterations": num_iterations, "final_norm": final_norm}
        config = _infer_config(checkpoint, num_slots, backbone, **overrides)
        model = FusedModel(config, Backbone(config.backbone, pretrained=False), None)
        model.load_state_dict(_convert_state_dict(checkpoint, model))
        return model

    try:
        model = build_model(bool(final_norm))
        if final_norm is None:
            model = _infer_final_norm(model, build_model(True))
    except KeyError as error:
        problem = f"{path} is not a SPOT checkpoint with a transformer decoder"
        raise InputError(f"{problem}: the key {error} is missing") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    save_new_model(model, output_directory)
    return model


def _infer_final_norm(without_norm: FusedModel, with_norm: FusedModel) -> FusedModel:
    """Return the model with the lower reconstruction error, since the file does not record `final_norm`."""
    scenes = np.stack([draw_scene(np.random.default_rng(seed))[0] for seed in range(4)])
    images = torch.stack([crop_square_image(Image.fromarray(x), without_norm.image_size) for x in scenes])

    def compute_relative_error(model: FusedModel) -> float:
        """Return the MSE, scaled so that a decoder that predicts zeros scores 1."""
        with model.use_inference_mode():
            inputs, indicator = model.prepare_inference_inputs(images)
            grouped, encoding = model(inputs, indicator)
            error = model.host.decode(grouped.slots, encoding, inputs).losses["reconstruction"]
            return float(error / cast(Spot, model.host).final_norm(inputs.features).square().mean())

    is_normalised = compute_relative_error(with_norm) < min(0.9, compute_relative_error(without_norm))
    return with_norm if is_normalised else without_norm


def _read_checkpoint(path: Path) -> Tensors:
    tensors = {re.sub(r"^tf_dec\.", "dec.", name): x for name, x in read_weights(path).items()}
    # In the first stage, the single frozen encoder also produces the targets.
    if not any(name.startswith("second_encoder.") for name in tensors):
        tensors |= {f"second_{name}": x for name, x in tensors.items() if name.startswith("encoder.")}
    return tensors


def _infer_config(
    checkpoint: Tensors, num_slots: int | None, backbone: str | None, **overrides: Any
) -> FusedModelConfig:
    width, _, patch_size, _ = checkpoint["encoder.patch_embed.proj.weight"].shape
    hidden_width, slot_width = checkpoint["slot_attn.slot_attention.mlp.0.weight"].shape
    grid = math.isqrt(len(checkpoint["dec.blocks.0.self_attn_mask"]))
    learned_slots = checkpoint.get("slot_attn.slots_init.weight")
    if learned_slots is not None and num_slots not in (None, len(learned_slots)):
        raise InputError(f"--num_slots must equal the checkpoint's {len(learned_slots)}; got {num_slots}")
    if not (num_slots := num_slots if learned_slots is None else len(learned_slots)):
        raise InputError("a first-stage checkpoint requires --num_slots (COCO 7, VOC 6, MOVi-C 11)")

    def get_block_indices(prefix: str) -> dict[str, int]:
        return {name: int(name.split(".")[2]) for name in checkpoint if name.startswith(f"{prefix}.blocks.")}

    encoder = get_block_indices("encoder")
    depth = len(set(encoder.values()))
    tuned_indices = [encoder[x] for x in encoder if not checkpoint[x].equal(checkpoint[f"second_{x}"])]
    spot = {
        "slot_width": slot_width,
        "slot_hidden_width": hidden_width,
        "start": "gaussian" if learned_slots is None else "learned",
        "tuned_blocks": depth - min(tuned_indices, default=depth),
        "num_orders": len(checkpoint["bos_tokens"]),
        "depth": len(set(get_block_indices("dec").values())),
    }
    values = {
        "backbone.name": backbone or f"vit_{'small' if width == 384 else 'base'}_patch{patch_size}_224.dino",
        "image_size": grid * patch_size,
        "host": "spot",
        "mode": "none",
        "num_slots": num_slots,
        "regions.min_regions": max(1, num_slots - 1),
        "spot": spot | overrides,
    }
    return from_values(FusedModelConfig, values)


def _convert_state_dict(checkpoint: Tensors, model: FusedModel) -> Tensors:
    state_dict, unused = model.state_dict(), dict(checkpoint)
    first_tuned = model.backbone.depth - model.host.num_tuned_blocks
    for name, expected in state_dict.items():
        if name.startswith("backbone.pixel_"):
            continue
        source = re.sub(r"^host\.blocks\.(\d+)", lambda x: f"encoder.blocks.{first_tuned + int(x[1])}", name)
        for pattern, replacement in _KEY_RENAMES.items():
            source = re.sub(pattern, replacement, source)
        sources = [source.replace("in_proj_weight", f"proj_{x}.weight") for x in "qkv"]
        tensor = torch.cat([unused.pop(x) for x in sources]) if "in_proj" in source else unused.pop(source)
        if tensor.squeeze().shape != expected.squeeze().shape:
            raise InputError(f"{source} has shape {tuple(tensor.shape)}; expected {tuple(expected.shape)}")
        state_dict[name] = tensor.view(expected.shape)
    for name, tensor in unused.items():
        is_frozen = f"second_{name}" in checkpoint and tensor.equal(checkpoint[f"second_{name}"])
        if not is_frozen and not name.endswith(".self_attn_mask"):
            raise InputError(f"{name} is an unexpected key for SPOT on {model.backbone.name}")
    return state_dict
