"""Converting a ViT's weights to a layout that timm's checkpoint filters accept.

Those filters support the released weights of DINO, DINOv2 and DINOv3, but neither the training checkpoints of
DINOv2 nor the layouts of transformers.
"""

import re
from pathlib import Path
from typing import Annotated, Any, TypedDict

import torch
from pydantic import Field
from torch import Tensor

from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import read_json

Tensors = dict[str, Tensor]

_CLS_TOKEN = "embeddings.cls_token"

# Applied in order. They cover both the names in files and the names in the modules of transformers 5.
_TRANSFORMERS_RENAMES = {
    r"^embeddings\.position_embeddings$": "pos_embed",
    r"^embeddings\.patch_embeddings\.(projection\.)?": "patch_embed.proj.",
    r"^embeddings\.": "",
    r"^layernorm\.": "norm.",
    r"^(encoder\.|model\.)?layers?\.": "blocks.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.layer_scale(\d)\.lambda1$": r".ls\1.gamma",
    r"\.attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)\.": r".attn.\1.",
    r"\.attention\.(output\.dense|o_proj)\.": ".attn.proj.",
    r"\.(intermediate\.dense|mlp\.up_proj|mlp\.weights_in)\.": ".mlp.fc1.",
    r"\.(output\.dense|mlp\.down_proj|mlp\.weights_out)\.": ".mlp.fc2.",
}


class _TransformersConfig(TypedDict, total=False):
    num_attention_heads: int
    hidden_act: str
    rope_theta: float


class _PreprocessorConfig(TypedDict, total=False):
    image_mean: Annotated[list[float], Field(min_length=3, max_length=3)]
    image_std: Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=3, max_length=3)]


def is_transformers_layout(tensors: Tensors) -> bool:
    return any(name.endswith(_CLS_TOKEN) for name in tensors)


def convert_layout(tensors: Tensors, vit: Any) -> Tensors:
    """Convert `tensors` for the timm model `vit`, which may be on the meta device."""
    if is_transformers_layout(tensors):
        tensors = _convert_transformers(tensors)
    # DINOv2's trainer nests its blocks in chunks for FSDP. The second index is the global block index.
    tensors = {re.sub(r"^blocks\.\d+\.(?=\d+\.)", "blocks.", name): x for name, x in tensors.items()}
    if "storage_tokens" in tensors:
        return _drop_zero_biases(tensors, vit)
    return tensors if any(hasattr(x, "gamma") for x in vit.modules()) else _fold_layer_scale(tensors)


def require_matching_config(directory: Path, vit: Any) -> None:
    """Compare `vit` with the fields of transformers' config.json that tensor shapes do not determine."""
    if not (path := directory / "config.json").is_file():
        return
    config, block = read_json(path, _TransformersConfig), vit.blocks[0]
    expected = {
        "num_attention_heads": block.attn.num_heads,
        "hidden_act": "silu" if hasattr(block.mlp, "fc1_g") else "gelu",
        "rope_theta": getattr(getattr(vit, "rope", None), "temperature", None),
    }
    for name, value in expected.items():
        if config.get(name, value) != value:
            raise InputError(f"{path} has {name}={config[name]}; expected {value}")


def read_normalization(directory: Path) -> dict[str, list[float]]:
    """Return the pixel `mean` and `std` from transformers' preprocessor_config.json, where present."""
    path = directory / "preprocessor_config.json"
    config = read_json(path, _PreprocessorConfig) if path.is_file() else {}
    return {name: config[f"image_{name}"] for name in ("mean", "std") if f"image_{name}" in config}


def _convert_transformers(tensors: Tensors) -> Tensors:
    """Restore the layout of the released DINOv2 or DINOv3 weights, and drop any pooler or task head."""
    prefix = next(name.removesuffix(_CLS_TOKEN) for name in tensors if name.endswith(_CLS_TOKEN))
    converted = {}
    for name, tensor in tensors.items():
        if name.startswith(prefix) and not name.startswith(f"{prefix}pooler."):
            new_name = name.removeprefix(prefix)
            for pattern, replacement in _TRANSFORMERS_RENAMES.items():
                new_name = re.sub(pattern, replacement, new_name)
            converted[new_name] = tensor
    is_dinov3 = "pos_embed" not in converted
    for name in list(converted):
        if ".attn.q." in name:  # DINOv3 has no key bias.
            zeros = torch.zeros_like(converted[name])
            parts = [converted.pop(name.replace(".q.", f".{x}."), zeros) for x in "qkv"]
            converted[name.replace(".q.", ".qkv.")] = torch.cat(parts)
        elif ".gate_proj." in name:
            up_name = name.replace("gate_proj", "fc1")
            gate, up = converted.pop(name), converted.pop(up_name)
            if is_dinov3:
                converted |= {up_name.replace("fc1", "w1"): gate, up_name.replace("fc1", "w2"): up}
            else:
                converted[up_name] = torch.cat([gate, up])
    # Timm recognises DINOv2 by `mask_token`, which it discards, and DINOv3 by `storage_tokens`.
    converted.setdefault("mask_token", converted["cls_token"])
    if is_dinov3:
        converted["storage_tokens"] = converted.pop("register_tokens")
    return converted


def _drop_zero_biases(tensors: Tensors, vit: Any) -> Tensors:
    """Check the attention biases that timm's DINOv3 lacks, since its filter drops them unconditionally."""
    has_bias, tensors = vit.blocks[0].attn.q_bias is not None, dict(tensors)
    for name in [name for name in tensors if name.endswith(".qkv.bias")]:
        bias = tensors[name] if has_bias else tensors.pop(name)
        query, key, value = (bias * tensors.get(f"{name}_mask", 1)).nan_to_num().chunk(3)
        if key.any():
            raise InputError(f"{name} has a nonzero key bias, which timm's DINOv3 does not support")
        if not has_bias and (query.any() or value.any()):
            raise InputError(f"{name} is nonzero, which requires a backbone.name with dinov3_qkvb")
    return tensors


def _fold_layer_scale(tensors: Tensors) -> Tensors:
    """Multiply each LayerScale into the preceding linear layer.

    DINOv2's trainer defaults to patches of 16 px, for which timm's matching ViTs have no LayerScale.
    """
    tensors = dict(tensors)
    for name in list(tensors):
        if match := re.fullmatch(r"(blocks\.\d+)\.ls([12])\.gamma", name):
            scale = tensors.pop(name).float()
            layer = f"{match[1]}.{'attn.proj' if match[2] == '1' else 'mlp.fc2'}"
            tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"] * scale[:, None]
            tensors[f"{layer}.bias"] = tensors[f"{layer}.bias"] * scale
    return tensors
