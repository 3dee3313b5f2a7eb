"""The modules that add the indicator's outputs to a host."""

import torch.nn.functional as F
from torch import Tensor, nn

from fg_dist.layers.grid import infer_grid_size, resample_tokens


class FeatureFusion(nn.Module):
    """x + W·LN(z), for the host's normalised tokens x and the indicator's tokens z, on the grid of x."""

    def __init__(self, token_width: int, indicator_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(indicator_width)
        self.project = nn.Linear(indicator_width, token_width, bias=False)

    def forward(self, tokens: Tensor, indicator_tokens: Tensor) -> Tensor:
        return tokens + resample_tokens(self.project(self.norm(indicator_tokens)), infer_grid_size(tokens))


class SlotFusion(nn.Module):
    """s + softmax(Q(s)·K(p)ᵀ/√D)·V(p): each host slot s attends to the indicator's two slots p."""

    def __init__(self, slot_width: int, indicator_width: int) -> None:
        super().__init__()
        self.to_queries = nn.Linear(slot_width, slot_width, bias=False)
        self.to_keys = nn.Linear(indicator_width, slot_width, bias=False)
        self.to_values = nn.Linear(indicator_width, slot_width, bias=False)

    def forward(self, slots: Tensor, indicator_slots: Tensor) -> Tensor:
        keys, values = self.to_keys(indicator_slots), self.to_values(indicator_slots)
        return slots + F.scaled_dot_product_attention(self.to_queries(slots), keys, values)
