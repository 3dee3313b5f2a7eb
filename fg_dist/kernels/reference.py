"""The attention step in plain PyTorch: the definition that the fused kernel is tested against."""

import torch
from torch import Tensor


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, eps: float, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Normalize attention over K slots, and return each slot's weighted mean of the N `values`.

    Args:
        queries: (B, K, D)
        keys: (B, N, D)
        values: (B, N, D)
        eps: added to the attention, so that a slot with zero attention gets the unweighted mean.
        mask: bool (B, N). No slot attends to a token where this is false.

    Returns:
        The updates (B, K, D), and the attention (B, N, K), a softmax over K, in at least fp32.
    """
    logits = keys @ (queries * queries.shape[-1] ** -0.5).mT
    attention = logits.softmax(dim=-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    weights = attention + eps
    if mask is not None:
        attention, weights = attention * mask[..., None], weights * mask[..., None]
        # An image without any token gets updates of zero.
        weights = weights / weights.sum(dim=1, keepdim=True).masked_fill(~mask.any(dim=1)[:, None, None], 1)
    else:
        weights = weights / weights.sum(dim=1, keepdim=True)
    return weights.mT.to(values.dtype) @ values, attention
