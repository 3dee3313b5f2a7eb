"""DINOv3's blocks, which use rotary position embeddings (RoPE) instead of additive ones."""

__lazy_modules__ = ["timm.layers"]

import math
from typing import Any

import torch
from timm.layers import apply_rot_embed_cat
from torch import Tensor, nn


class RotaryBlock(nn.Module):
    """A block that computes its RoPE angles, so that it has the signature of a standard ViT block."""

    def __init__(self, block: Any, rope: Any) -> None:
        super().__init__()
        self.block, self.rope = block, rope
        self.num_prefix_tokens: int = block.attn.num_prefix_tokens
        self._cached_angles: dict[tuple[int, torch.device], Tensor] = {}

    def forward(self, tokens: Tensor) -> Tensor:
        return self.block(tokens, rope=self._get_angles(tokens.shape[1]))

    def apply_bias_and_rope(self, query: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the query bias to the CLS query (B, heads, D), and RoPE to the keys (B, N, heads, D).

        Both come from the block's qkv layer. The results are the inputs of its attention logits.
        """
        attn, prefix = self.block.attn, self.num_prefix_tokens
        query = query if attn.q_bias is None else query + attn.q_bias.view(attn.num_heads, -1)
        angles = self._get_angles(keys.shape[1])[:, None]
        patches = apply_rot_embed_cat(keys[:, prefix:], angles, half=attn.rotate_half)
        return query, torch.cat([keys[:, :prefix], patches.type_as(keys)], dim=1)

    def _get_angles(self, num_tokens: int) -> Tensor:
        grid_size, device = round((num_tokens - self.num_prefix_tokens) ** 0.5), self.rope.periods.device
        # A compiled graph that read the cache would be recompiled whenever the cache changed.
        if torch.compiler.is_compiling():
            return _compute_angles(self.rope, grid_size)
        if (grid_size, device) not in self._cached_angles:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return _compute_angles(self.rope, grid_size)  # Uninitialised until the graph is replayed.
            with torch.inference_mode(False):  # A later training step may save it for the backward pass.
                self._cached_angles[grid_size, device] = _compute_angles(self.rope, grid_size)
        return self._cached_angles[grid_size, device]


def _compute_angles(rope: Any, grid_size: int) -> Tensor:
    """Compute the sines and cosines (N, 2 × D) of `rope.get_embed` without its copy from the CPU."""
    centres = torch.arange(0.5, grid_size, dtype=rope.periods.dtype, device=rope.periods.device)
    axis = 2 * ((centres + rope.grid_offset) / grid_size) - 1
    coordinates = torch.stack(torch.meshgrid(axis, axis, indexing=rope.grid_indexing), dim=-1).flatten(0, 1)
    angles = (2 * math.pi * coordinates[:, :, None] / rope.periods).flatten(1)
    angles = torch.stack([angles, angles], dim=1 if rope.rotate_half else 2).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)
