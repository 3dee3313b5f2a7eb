"""The frozen ViT, split before its last block so that every branch can share one pass of the trunk."""

__lazy_modules__ = ["huggingface_hub", "timm", "timm.models"]

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import timm
import torch
import torch.nn.functional as F
from huggingface_hub import try_to_load_from_cache
from timm.models import Eva, VisionTransformer
from torch import Tensor, nn

from fg_dist.layers import vit_layouts
from fg_dist.layers.config import BackboneConfig
from fg_dist.layers.low_precision import Bf16Block, cast_frozen_copy
from fg_dist.layers.rotary import RotaryBlock
from fg_dist.layers.weight_files import read_vit_weights
from fg_dist.utils.compat import add_position_embedding, count_writes
from fg_dist.utils.errors import InputError, format_one_line
from fg_dist.utils.seeding import PrivateGenerator

Runner = Callable[..., Tensor]
"""Calls its first argument with the remaining arguments, optionally compiled."""


def call_directly(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return function(*arguments)


class Backbone(nn.Module):
    """A frozen timm ViT. With `pretrained=False`, the caller must load its weights."""

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, config: BackboneConfig, *, pretrained: bool) -> None:
        super().__init__()
        # Leave the caller's RNG state unchanged.
        with PrivateGenerator(0):
            self.vit: Any = _create_vit(config, pretrained)
        self.vit.requires_grad_(False).eval()
        self.name = config.name
        self.width: int = self.vit.embed_dim
        self.patch_size: int = self.vit.patch_embed.feat_ratio()  # This includes a hybrid ViT's stem stride.
        for name in ("mean", "std"):
            self.register_buffer(f"pixel_{name}", torch.tensor(self.vit.pretrained_cfg[name]).view(3, 1, 1))

    def train(self, mode: bool = True) -> "Backbone":
        return super().train(False)

    @property
    def depth(self) -> int:
        return len(self.vit.blocks)

    @property
    def last_block(self) -> nn.Module:
        return self.vit.blocks[-1]

    def match_position_grid(self, positions: Tensor | None) -> None:
        """Resize the position embeddings so that saved `positions` (1, prefix + N, C) can be loaded."""
        pos_embed = self.vit.pos_embed
        if positions is not None and pos_embed is not None and positions.shape != pos_embed.shape:
            self.vit.set_input_size(img_size=_get_native_size(positions, self.vit))
            self.vit.requires_grad_(False)

    def get_grid_size(self, image_size: float) -> int:
        return max(1, round(image_size / self.patch_size))

    def get_grid_shape(self, images: Tensor) -> tuple[int, int]:
        """Return the number of patch rows and columns in images (B, 3, H, W)."""
        # Rounding an exact quotient would make the symbolic sizes of an exported graph hard to simplify.
        patch_size = self.patch_size
        rows, columns = (
            self.get_grid_size(x) if x % patch_size else x // patch_size for x in images.shape[-2:]
        )
        return rows, columns

    @property
    def requires_square_images(self) -> bool:
        return isinstance(self.last_block, RotaryBlock)

    def forward_trunk(
        self,
        images: Tensor,
        depth: int = -1,
        *,
        run: Runner = call_directly,
        blocks: Sequence[nn.Module] = (),
        taps: Sequence[int] = (),
    ) -> Tensor:
        """Map images (B, 3, H, W) in [0, 1] to the tokens (B, prefix + N, C) after `depth` blocks.

        Every block goes through `run` as the same function, so a compiler traces only one of them.
        `blocks`, if not empty, replace the ViT's. The tokens after each smaller depth in `taps` are
        prepended along the channels.
        """
        blocks = blocks or list(self.vit.blocks)
        tokens, tapped = run(self._embed_patches, images, isinstance(blocks[0], Bf16Block)), []
        for index, block in enumerate(blocks[: depth % self.depth]):
            tapped += [tokens] * taps.count(index)
            tokens = run(_apply_block, block, tokens)
        return (torch.cat([*tapped, tokens], dim=-1) if tapped else tokens).float()

    def _embed_patches(self, images: Tensor, to_bf16: bool) -> Tensor:
        # Padding or cropping to whole patches would shift the masks against the image.
        size = [self.patch_size * count for count in self.get_grid_shape(images)]
        if size != list(images.shape[-2:]):
            images = F.interpolate(images, size, mode="bilinear", antialias=True)
        patches = self.vit.patch_embed((images - self.pixel_mean) / self.pixel_std)
        tokens = add_position_embedding(self.vit, patches)
        tokens = self.vit.norm_pre(tokens[0] if isinstance(self.vit, Eva) else tokens)
        return tokens.bfloat16() if to_bf16 else tokens

    def forward_blocks(self, tokens: Tensor, start: int, stop: int = -1) -> Tensor:
        for index in range(self.depth)[start:stop]:
            tokens = self.vit.blocks[index](tokens)
        return tokens

    def compute_features(self, trunk_tokens: Tensor) -> Tensor:
        """Return the last block's patch tokens (B, N, C), without the final norm."""
        return self.last_block(trunk_tokens)[:, self.vit.num_prefix_tokens :]

    def stack_layers(self, tapped: Sequence[Tensor], taps: Sequence[int], *last: Tensor) -> Tensor:
        """Concatenate the patches of the `tapped` tokens, and then `last` (B, N, C), each normalised.

        Tapped tokens first pass through the next block's norm, which scales down their outlier channels.
        """
        norms = [_unwrap_block(self.vit.blocks[depth]).norm1 for depth in taps]
        layers = [norm(x[:, self.vit.num_prefix_tokens :]) for norm, x in zip(norms, tapped, strict=True)]
        return torch.cat([F.layer_norm(x, (self.width,)) for x in (*layers, *last)], dim=-1)

    def compute_keys(self, trunk_tokens: Tensor) -> Tensor:
        """Return the last block's attention keys (B, N, C) for the patches, with the heads concatenated."""
        _, keys = self._compute_queries_and_keys(trunk_tokens)
        return keys[:, self.vit.num_prefix_tokens :].flatten(2)

    def compute_salient_mask(self, trunk_tokens: Tensor) -> Tensor:
        """Return a mask (B, N) of the patches with above-average CLS attention in the last block."""
        queries, keys = self._compute_queries_and_keys(trunk_tokens)
        attn = _unwrap_block(self.last_block).attn
        query = attn.q_norm(queries.mean(dim=1) if self.vit.cls_token is None else queries[:, 0])
        keys = attn.k_norm(keys)
        if isinstance(self.last_block, RotaryBlock):
            query, keys = self.last_block.apply_bias_and_rope(query, keys)
        logits = torch.einsum("bhd,bnhd->bhn", query, keys)
        attention = (logits.float() * attn.scale).softmax(dim=-1).mean(dim=1)[:, self.vit.num_prefix_tokens :]
        return attention > attention.mean(dim=1, keepdim=True)

    def _compute_queries_and_keys(self, trunk_tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last block's queries and keys, each (B, prefix + N, heads, C / heads)."""
        block = _unwrap_block(self.last_block)
        qkv = block.attn.qkv(block.norm1(trunk_tokens)).unflatten(-1, (3, block.attn.num_heads, -1))
        return qkv[:, :, 0], qkv[:, :, 1]


class FrozenBackbone:
    """A `Backbone` with its weights cast once for autocast to `dtype`. For bf16, see `Bf16Block`.

    This is not an `nn.Module`, so its owner's `state_dict` excludes the cast weights.
    """

    def __init__(self, source: Backbone, dtype: torch.dtype = torch.float32) -> None:
        self.source, self.dtype = source, dtype
        self._cast_weights()

    def _cast_weights(self) -> None:
        is_fp32 = self.dtype == torch.float32
        self.module = self.source if is_fp32 else cast_frozen_copy(self.source, self.dtype)
        blocks = self.module.vit.blocks[:-1] if self.dtype == torch.bfloat16 else ()
        self._bf16_blocks = [Bf16Block(block) for block in blocks]
        self._weight_state = self._get_weight_state()

    def recast_if_modified(self) -> Self:
        """Follow any change to the weights of `source`, such as an optimizer's step."""
        if self._weight_state != self._get_weight_state():
            self._cast_weights()
        return self

    def _get_weight_state(self) -> tuple[int, bool]:
        weights = list(self.source.parameters())
        return count_writes(weights), any(x.requires_grad for x in weights)

    def forward_trunk(
        self, images: Tensor, depth: int = -1, *, run: Runner = call_directly, taps: Sequence[int] = ()
    ) -> Tensor:
        """Run `Backbone.forward_trunk` on the cast weights. Recast them if `source` has changed device."""
        if self.module.pixel_mean.device != self.source.pixel_mean.device:
            self._cast_weights()
        return self.module.forward_trunk(images, depth, run=run, blocks=self._bf16_blocks, taps=taps)


def _unwrap_block(block: nn.Module) -> Any:
    return block.block if isinstance(block, RotaryBlock) else block


def _apply_block(block: nn.Module, tokens: Tensor) -> Tensor:
    return block(tokens)


def find_cached_weights(name: str) -> str | None:
    """Return the path of timm model `name` in the hub cache, or None. This makes no network request."""
    config = timm.get_pretrained_cfg(name)
    file = config and config.hf_hub_id and try_to_load_from_cache(config.hf_hub_id, "model.safetensors")
    return file if isinstance(file, str) else None


def _create_vit(config: BackboneConfig, pretrained: bool) -> Any:
    name = config.name
    if not timm.is_model(name):
        raise InputError(f"backbone.name: timm has no model '{name}'")
    if pretrained and config.weights:
        vit = _load_local_vit(name, Path(config.weights))
    else:
        try:
            file = find_cached_weights(name) if pretrained else None
            vit = _build_vit(name, {"file": file} if file else {}, pretrained=pretrained)
        except InputError:
            raise
        except Exception as error:  # The hub, the network, safetensors and torch raise different types.
            reason = format_one_line(error)
            if not pretrained:
                raise InputError(f"backbone.name: timm cannot build {name} ({reason})") from error
            raise InputError(
                f"cannot load the weights of {name} from the Hugging Face hub ({reason}); "
                f"set --backbone.weights to the model.safetensors of huggingface.co/timm/{name}, "
                f"or run `fg-dist weights {name}` on an online machine with the same home directory"
            ) from error
    if isinstance(vit, Eva):
        vit.blocks = nn.ModuleList(RotaryBlock(block, vit.rope) for block in vit.blocks)
    return vit


def _build_vit(name: str, overlay: dict[str, Any], *, pretrained: bool, **options: Any) -> Any:
    """Create the timm model. `overlay` overrides its `pretrained_cfg`; `options` go to its constructor."""
    try:
        vit = timm.create_model(
            name,
            pretrained=pretrained,
            pretrained_cfg_overlay={**overlay, "custom_load": False} if overlay else None,
            num_classes=0,
            dynamic_img_size=True,
            **options if "dinov3" in name else options | {"weight_init": "skip"},
        )
    except TypeError:  # Other model families reject the options above.
        vit = None
    if not isinstance(vit, Eva if "dinov3" in name else VisionTransformer):
        raise InputError(f"backbone.name: {name} is not a plain ViT")
    return vit


def _load_local_vit(name: str, path: Path) -> Any:
    """Build the ViT `name` with the weights in a file, or in a transformers model directory."""
    if not path.exists():
        raise InputError(f"backbone.weights: {path} is not a file or a directory")
    if not (tensors := read_vit_weights(path)):
        raise InputError(f"backbone.weights: {path} contains no model weights")
    try:
        with torch.device("meta"):
            meta_vit = _build_vit(name, {}, pretrained=False)
        overlay: dict[str, Any] = {"state_dict": vit_layouts.convert_layout(tensors, meta_vit)}
        _require_same_patch_size(overlay["state_dict"], meta_vit)
        if vit_layouts.is_transformers_layout(tensors):
            vit_layouts.require_matching_config(directory := path if path.is_dir() else path.parent, meta_vit)
            overlay |= vit_layouts.read_normalization(directory)
        options = {}
        # Resampling the position embeddings twice, to timm's grid and to each image's, would blur them.
        # Layouts that need no conversion are still resampled, since existing runs fingerprint the result.
        if overlay["state_dict"].keys() != tensors.keys() and "pos_embed" in overlay["state_dict"]:
            options["img_size"] = _get_native_size(overlay["state_dict"]["pos_embed"], meta_vit)
        vit = _build_vit(name, overlay, pretrained=True, **options)
    except Exception as error:  # Each kind of mismatch raises a different type.
        prefix = f"{type(error).__name__}: "
        reason = error if isinstance(error, InputError) else prefix + format_one_line(error)
        raise InputError(
            f"backbone.weights: {path} is incompatible with {name} ({reason}); "
            "set --backbone.name to the architecture of these weights"
        ) from error
    vit.pretrained_cfg.pop("state_dict")  # Otherwise timm would keep a second copy of the weights.
    return vit


def _get_native_size(positions: Tensor, vit: Any) -> int:
    """Return the image size whose square grid matches the position embeddings (1, prefix + N, C)."""
    prefix_count = 0 if vit.no_embed_class else vit.num_prefix_tokens
    return math.isqrt(positions.shape[1] - prefix_count) * vit.patch_embed.feat_ratio()


def _require_same_patch_size(tensors: dict[str, Tensor], vit: Any) -> None:
    """Reject weights for another patch size. Timm would silently resample them, degrading the features."""
    expected = vit.patch_embed.proj.weight
    actual = tensors.get("patch_embed.proj.weight", expected)
    if actual.ndim == expected.ndim and actual.shape[-1] != expected.shape[-1]:
        raise InputError(f"the patch size is {actual.shape[-1]} px; expected {expected.shape[-1]} px")
