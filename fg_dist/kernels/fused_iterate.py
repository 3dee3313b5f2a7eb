"""The kernels for all iterations as the differentiable torch op `fg_dist::iterate`."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor, nn

from fg_dist.kernels import triton_iterate
from fg_dist.kernels.launch_config import LaunchConfig


@dataclass(frozen=True)
class Layout:
    """The offset of each part. The GRU's parts come last, and are empty if there is none."""

    H: int
    has_gru: bool
    norm_eps: float
    """The epsilon of both LayerNorms. Only the forward pass reads it."""
    # Rows of `matrices`, after the query's. The MLP's second matrix is transposed.
    to_hidden: int
    from_hidden: int
    to_gates: int
    # Entries of `vectors`, and the columns of the gradients' tape that add up to their gradients.
    first_norm: int
    second_norm: int
    output_bias: int
    hidden_bias: int
    gate_biases: int
    # The further columns of that tape.
    d_query: int
    d_update: int
    d_width: int
    # The columns of the forward pass's tape, after those of the two norms.
    query: int
    update: int
    hidden: int
    state: int
    reset: int
    keep: int
    new: int
    from_state: int
    width: int

    @classmethod
    def compute_offsets(cls, width: int, hidden: int, has_gru: bool, norm_eps: float = 0) -> Self:
        gate = width * has_gru
        matrices = accumulate([width, hidden, hidden])
        d_tape = accumulate([0, 2 * width, 2 * width, width, hidden, 6 * gate, width, width])
        tape = accumulate([4 * width, width, width, hidden, *[gate] * 5])
        return cls(hidden, has_gru, norm_eps, *matrices, *d_tape, *tape)


def iterate(start: Tensor, keys: Tensor, values: Tensor, module: Any) -> tuple[Tensor, Tensor]:
    """Return the slots (B, K, D) and the last attention (B, N, K), with the weights of a `SlotAttention`."""
    gru: nn.GRUCell | None = module.gru
    up, _, down = module.mlp
    matrices = [module.to_queries.weight, up.weight, down.weight.T]
    matrices += [gru.weight_ih, gru.weight_hh] if gru else []
    vectors = [*module.norm_slots.parameters(), *module.norm_mlp.parameters(), down.bias, up.bias]
    vectors += [gru.bias_ih, gru.bias_hh] if gru else []
    inputs = (start.float(), keys, values, torch.cat(matrices).to(keys.dtype), torch.cat(vectors).float())
    options = (module.num_iterations, module.shortcut, module.eps, module.norm_slots.eps)
    slots, attention, _, _ = iterate_op(*inputs, up.out_features, gru is not None, *options)
    return slots.to(start.dtype), attention[-1]


def _allocate_outputs(start: Tensor, keys: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Allocate the outputs of `iterate_op`, from its arguments."""
    _values, _matrices, _vectors, hidden, has_gru, count, *_ = arguments
    batch, num_slots, width = start.shape
    return (
        start.new_empty(start.shape),
        start.new_empty((count, batch, keys.shape[1], num_slots)),
        keys.new_empty((count, batch, num_slots, Layout.compute_offsets(int(width), hidden, has_gru).width)),
        start.new_empty((count, batch, num_slots, 3)),
    )


def _allocate_gradients(
    saved: list[Tensor], d_slots: Tensor, d_attention: Tensor, hidden: int, has_gru: bool, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    keys, tapes = saved[0], saved[5]
    layout = Layout.compute_offsets(int(keys.shape[-1]), hidden, has_gru)
    d_tapes = tapes.new_empty((*tapes.shape[:-1], layout.d_width))
    return d_slots.new_empty(d_slots.shape), keys.new_empty(keys.shape), keys.new_empty(keys.shape), d_tapes


@torch.library.custom_op("fg_dist::iterate", mutates_args=())
def iterate_op(
    start: Tensor,
    keys: Tensor,
    values: Tensor,
    matrices: Tensor,
    vectors: Tensor,
    hidden: int,
    has_gru: bool,
    num_iterations: int,
    shortcut: bool,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the slots, and per iteration the attention, the tape, and each slot's two scales and mass."""
    inputs = (start, keys, values, matrices, vectors)
    outputs = _allocate_outputs(*inputs, hidden, has_gru, num_iterations)
    config = LaunchConfig.create(start.shape[1], keys, group=True)
    constants = {"T": num_iterations, "L": Layout.compute_offsets(config.D, hidden, has_gru, norm_eps)}
    contiguous = (x.contiguous() for x in inputs)
    config.launch_kernel(triton_iterate.forward, keys, *contiguous, *outputs, eps, stages=3, **constants)
    return outputs


@torch.library.custom_op("fg_dist::iterate_backward", mutates_args=())
def _backward_op(
    saved: list[Tensor], d_slots: Tensor, d_attention: Tensor, hidden: int, has_gru: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    keys, inputs = saved[0], [x.contiguous() for x in (*saved, d_slots, d_attention)]
    gradients = _allocate_gradients(saved, d_slots, d_attention, hidden, has_gru)
    scratch = (keys.new_empty(d_attention.shape) for _ in range(2))
    config = LaunchConfig.create(d_slots.shape[1], keys, group=True)
    constants = {"T": len(d_attention), "L": Layout.compute_offsets(config.D, hidden, has_gru)}
    config.launch_kernel(
        triton_iterate.backward, keys, *inputs, *gradients, *scratch, eps, stages=3, **constants
    )
    return gradients


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, *tensors, ctx.hidden, ctx.has_gru, _, ctx.shortcut, ctx.eps, _ = inputs
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.mark_non_differentiable(*output[2:])


def _backward(ctx: Any, d_slots: Tensor, d_attention: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = list(ctx.saved_tensors)
    if ctx.shortcut:  # The last iteration, as if it had started with the starting slots.
        saved[4:], d_attention = [x[-1:] for x in saved[4:]], d_attention[-1:]
    *gradients, d_tapes = _backward_op(saved, d_slots, d_attention, ctx.hidden, ctx.has_gru, ctx.eps)

    width, tape, d_tape = int(d_slots.shape[-1]), saved[5].flatten(0, 2), d_tapes.flatten(0, 2)
    at = Layout.compute_offsets(width, ctx.hidden, ctx.has_gru)

    def slice_columns(rows: Tensor, first: int, count: int = width) -> Tensor:
        return rows.narrow(1, first, count)

    d_matrices = [
        slice_columns(d_tape, at.d_query).T @ slice_columns(tape, at.first_norm + width),
        slice_columns(d_tape, at.hidden_bias, at.H).T @ slice_columns(tape, at.second_norm + width),
        slice_columns(tape, at.hidden, at.H).T @ slice_columns(d_tape, at.output_bias),
    ]
    if at.has_gru:
        d_matrices += [
            slice_columns(d_tape, at.gate_biases, 3 * width).T @ slice_columns(tape, at.update),
            slice_columns(d_tape, at.gate_biases + 3 * width, 3 * width).T @ slice_columns(tape, at.state),
        ]
    d_vectors = slice_columns(d_tape, 0, at.d_query).sum(dim=0, dtype=torch.float32)
    return *gradients, torch.cat(d_matrices), d_vectors, *[None] * 6


iterate_op.register_fake(_allocate_outputs)
_backward_op.register_fake(_allocate_gradients)
iterate_op.register_autograd(_backward, setup_context=_save_for_backward)
