"""DINOSAUR's two decoders. Both reconstruct N features from K slots, and return a mask for each slot."""

import copy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fg_dist.layers.mlp import mlp


class Decoding(NamedTuple):
    features: Tensor
    """(B, N, C)"""
    masks: Tensor
    """(B, K, N), summing to one over K."""


class MlpDecoder(nn.Module):
    """One MLP maps slot + position to features and a mask logit; the masks mix the slots' features."""

    def __init__(
        self,
        slot_width: int,
        width: int,
        num_tokens: int,
        *,
        hidden_width: int,
        depth: int,
        kaiming: bool = False,
    ) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(num_tokens, slot_width))
        self.mlp: Any = mlp(slot_width, *[hidden_width] * depth, width + 1, kaiming=kaiming)

    def forward(self, slots: Tensor, target: Tensor) -> Decoding:
        """Decode the slots. The first and last layers are linear, so neither runs on all K × N pairs."""
        first, *middle, last = self.mlp
        hidden = first(slots)[:, :, None] + F.linear(self.positions, first.weight)
        for layer in middle:
            hidden = layer(hidden)
        masks = F.linear(hidden, last.weight[-1:], last.bias[-1:]).float().softmax(dim=1)
        mixed = (masks.to(hidden.dtype) * hidden).sum(dim=1)
        return Decoding(F.linear(mixed, last.weight[:-1], last.bias[:-1]), masks.squeeze(-1))


class TransformerDecoder(nn.Module):
    """Predicts each feature from the preceding target features, and from the slots by cross-attention."""

    def __init__(self, slot_width: int, width: int, *, hidden_width: int, depth: int, num_heads: int) -> None:
        super().__init__()
        self.bos = nn.Parameter(width**-0.5 * torch.randn(1, 1, width))
        self.project_inputs = create_projection(width, width)
        self.project_slots = create_projection(slot_width, width)
        # As in `nn.TransformerDecoder`, all layers start with the same weights.
        layer = DecoderLayer(width, hidden_width, num_heads)
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(depth))

    def forward(self, slots: Tensor, target: Tensor) -> Decoding:
        """Predict `target`. The masks are the last layer's cross-attention, averaged over heads."""
        tokens = self.project_inputs(torch.cat([self.bos.expand(len(target), -1, -1), target[:, :-1]], dim=1))
        slots = self.project_slots(slots)
        for layer in self.layers:
            tokens, attention = layer(tokens, slots)
        return Decoding(tokens, attention.mean(dim=2).mT)


class DecoderLayer(nn.TransformerDecoderLayer):
    """PyTorch's pre-LN decoder layer, made causal. It also returns its cross-attention (B, N, heads, K)."""

    def __init__(
        self,
        width: int,
        hidden_width: int,
        num_heads: int,
        *,
        attention_bias: bool = True,
        norm_stream: bool = False,
        dropout: float = 0.0,
    ) -> None:
        """With `norm_stream`, the first norm's output replaces the residual stream."""
        super().__init__(width, num_heads, hidden_width, dropout=0.0, batch_first=True, norm_first=True)
        self.norm_stream = norm_stream
        self.dropout1, self.dropout2, self.dropout3 = (nn.Dropout(dropout) for _ in range(3))
        if not attention_bias:
            self.self_attn, self.multihead_attn = (
                nn.MultiheadAttention(width, num_heads, bias=False, batch_first=True) for _ in range(2)
            )

    def forward(self, x: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        normed = self.norm1(x)
        x = (normed if self.norm_stream else x) + self.dropout1(self.attend_causally(normed))
        update, attention = self.attend_to_slots(self.norm2(x), slots)
        x = x + self.dropout2(update)
        return x + self.dropout3(self.linear2(self.activation(self.linear1(self.norm3(x))))), attention

    def attend_causally(self, x: Tensor) -> Tensor:
        """Apply `self_attn` causally, without its copies to a sequence-first layout."""
        attn = self.self_attn
        qkv = F.linear(x, attn.in_proj_weight, attn.in_proj_bias).unflatten(-1, (3, attn.num_heads, -1))
        queries, keys, values = (part.transpose(1, 2) for part in qkv.unbind(dim=2))
        mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        return attn.out_proj(mixed.transpose(1, 2).flatten(2))

    def attend_to_slots(self, x: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Apply `multihead_attn`, running the query and output projections on K slots, not N tokens."""
        attn, width = self.multihead_attn, x.shape[-1]
        heads = (attn.num_heads, attn.head_dim)
        to_queries, to_keys_values = attn.in_proj_weight.split([width, 2 * width])
        biases = to_queries.new_zeros(3 * width) if attn.in_proj_bias is None else attn.in_proj_bias
        query_bias, key_value_bias = biases.split([width, 2 * width])
        keys_values = F.linear(slots, to_keys_values, key_value_bias).unflatten(-1, (2, *heads))
        keys, values = keys_values.unbind(dim=2)
        keys = keys * attn.head_dim**-0.5

        projected_keys = torch.einsum("bkhd,hdc->bhkc", keys, to_queries.unflatten(0, heads)).flatten(1, 2)
        offsets = (keys * query_bias.view(heads)).sum(dim=-1).mT
        logits = (x @ projected_keys.mT).unflatten(-1, offsets.shape[1:]) + offsets[:, None]
        attention = logits.softmax(dim=-1)
        outputs = torch.einsum("bkhd,chd->bhkc", values, attn.out_proj.weight.unflatten(1, heads))
        if attn.out_proj.bias is not None:  # Each head's attention sums to one.
            outputs = outputs + attn.out_proj.bias / attn.num_heads
        return attention.flatten(2) @ outputs.flatten(1, 2), attention


def create_projection(width_in: int, width_out: int) -> nn.Sequential:
    linear = nn.Linear(width_in, width_out, bias=False)
    nn.init.xavier_uniform_(linear.weight)
    return nn.Sequential(linear, nn.LayerNorm(width_out))
