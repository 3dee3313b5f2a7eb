"""The attention step's kernels as the differentiable torch op `fg_dist::attend`."""

from typing import Any

import torch
from torch import Tensor

from fg_dist.kernels import triton_attend
from fg_dist.kernels.launch_config import LaunchConfig, count_parts


def attend(queries: Tensor, keys: Tensor, values: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """See `reference.attend`."""
    queries, (batch, num_tokens, _) = queries.to(keys.dtype), keys.shape
    if (part_count := count_parts(int(batch), int(num_tokens))) == 1:
        updates, attention, _ = attend_op(queries, keys, values, eps)
        return updates, attention
    # The softmax runs over slots, so each part of an image's tokens is processed as a separate image.
    keys, values = (x.reshape(batch * part_count, num_tokens // part_count, -1) for x in (keys, values))
    updates, attention, _ = attend_op(queries.repeat_interleave(part_count, dim=0), keys, values, eps)
    masses = (attention + eps).sum(dim=1).unflatten(0, (batch, part_count))[..., None]
    merged = (masses / masses.sum(dim=1, keepdim=True) * updates.unflatten(0, (batch, part_count))).sum(dim=1)
    return merged.to(updates.dtype), attention.view(batch, num_tokens, -1)


def _launch_kernel(kernel: Any, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...], eps: float) -> None:
    queries, keys = inputs[:2]
    config = LaunchConfig.create(queries.shape[1], keys)
    config.launch_kernel(kernel, keys, *(x.contiguous() for x in inputs), *outputs, eps, stages=2)


def _allocate_outputs(queries: Tensor, keys: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, num_slots, _width = queries.shape
    return (
        queries.new_empty(queries.shape),
        queries.new_empty((batch, keys.shape[1], num_slots), dtype=torch.float32),
        queries.new_empty((batch, num_slots), dtype=torch.float32),
    )


def _allocate_gradients(saved: list[Tensor], *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, values = saved[:3]
    return queries.new_empty(queries.shape), keys.new_empty(keys.shape), values.new_empty(values.shape)


@torch.library.custom_op("fg_dist::attend", mutates_args=())
def attend_op(queries: Tensor, keys: Tensor, values: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return updates (B, K, D), attention (B, N, K) and, for the backward pass, each slot's mass (B, K)."""
    outputs = _allocate_outputs(queries, keys)
    _launch_kernel(triton_attend.forward, (queries, keys, values), outputs, eps)
    return outputs


@torch.library.custom_op("fg_dist::attend_backward", mutates_args=())
def _backward_op(
    saved: list[Tensor], d_updates: Tensor, d_attention: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = _allocate_gradients(saved)
    _launch_kernel(triton_attend.backward, (*saved, d_updates, d_attention), gradients, eps)
    return gradients


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[2])


def _backward(ctx: Any, d_updates: Tensor, d_attention: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward_op(list(ctx.saved_tensors), d_updates, d_attention, ctx.eps), None


attend_op.register_fake(_allocate_outputs)
_backward_op.register_fake(_allocate_gradients)
attend_op.register_autograd(_backward, setup_context=_save_for_backward)
