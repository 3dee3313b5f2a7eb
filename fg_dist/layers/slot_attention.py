"""Slot attention (Locatello et al., 2020), and its slot initialisers."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fg_dist import kernels
from fg_dist.autotune.selection import KERNEL_SELECTOR
from fg_dist.kernels import Kernel, reference
from fg_dist.kernels.attention_check import AttentionCheck
from fg_dist.layers.config import Start
from fg_dist.layers.mlp import mlp

Hook = Callable[[Tensor], Tensor] | None


class Grouping(NamedTuple):
    slots: Tensor
    """(B, K, D)"""
    attention: Tensor
    """(B, N, K): the last iteration's softmax over slots."""
    keys: Tensor
    """(B, N, D)"""


class SlotAttention(nn.Module):
    """Iteratively binds K slots to N tokens. On CUDA all iterations can run in one fused kernel.

    Args:
        token_width: C.
        slot_width: D.
        hidden_width: the width of the residual MLP that follows each update.
        update: `gru`, or `add` for s ← s + u.
        shortcut: backpropagate through the last iteration only, and from there directly to the
            initial slots, as in SPOT's second stage.
        kernel: on CUDA, `auto` verifies and times the kernels on the first call with each shape, and selects
            the fastest correct one. Make that call before compiling the module or capturing a graph.
    """

    def __init__(
        self,
        token_width: int,
        slot_width: int,
        hidden_width: int,
        *,
        num_iterations: int = 3,
        update: Literal["gru", "add"] = "gru",
        shortcut: bool = False,
        eps: float = 1e-8,
        kernel: Kernel = "auto",
    ) -> None:
        super().__init__()
        if num_iterations < 1:
            raise ValueError(f"num_iterations must be at least 1; got {num_iterations}")
        self.num_iterations, self.shortcut, self.eps = num_iterations, shortcut, eps
        self.hidden_width = hidden_width
        self.kernel: Kernel = kernel
        self.norm_tokens = nn.LayerNorm(token_width)
        self.norm_slots = nn.LayerNorm(slot_width)
        self.to_keys = nn.Linear(token_width, slot_width, bias=False)
        self.to_values = nn.Linear(token_width, slot_width, bias=False)
        self.to_queries = nn.Linear(slot_width, slot_width, bias=False)
        self.gru = nn.GRUCell(slot_width, slot_width) if update == "gru" else None
        self.norm_mlp = nn.LayerNorm(slot_width)
        self.mlp = mlp(slot_width, hidden_width, slot_width)

    def forward(
        self,
        tokens: Tensor,
        start: Tensor,
        *,
        mask: Tensor | None = None,
        smooth: Hook = None,
        guide: Hook = None,
    ) -> Grouping:
        """Group `tokens` (B, N, C), from the initial slots `start` (B, K, D).

        `mask` (B, N) is false for padding, which gets no attention. A mask disables the fused kernels.
        `smooth` maps the keys. `guide` maps the slots after each update, so only the attention is fused.
        """
        if mask is not None:
            if mask.shape != (shape := tuple(tokens.shape[:2])) or mask.dtype != torch.bool:
                raise ValueError(f"mask must be bool {shape}; got {mask.dtype} {tuple(mask.shape)}")
            tokens = tokens.masked_fill(~mask[..., None], 0)  # Padding may contain NaNs.
        tokens = self.norm_tokens(tokens)
        keys, values = self.to_keys(tokens), self.to_values(tokens)
        keys = keys if smooth is None else smooth(keys)
        slots = start = start.to(self.norm_slots.weight.dtype)
        if start.shape[::2] != keys.shape[::2]:
            raise ValueError(
                f"start {tuple(start.shape)} must match keys {tuple(keys.shape)} in batch size and width"
            )
        is_guided = guide is not None
        kernel = self._select_kernel(start.shape[1], keys, is_guided) if mask is None else "reference"
        if kernel == "triton" and not is_guided:
            return Grouping(*kernels.fused_iterate.iterate(start, keys, values, self), keys)
        is_fused = kernel != "reference"
        attend = kernels.fused_attend.attend if is_fused else partial(reference.attend, mask=mask)
        for remaining in reversed(range(self.num_iterations)):
            if self.shortcut and not remaining:
                slots = slots.detach() + (start - start.detach())
            queries = self.to_queries(self.norm_slots(slots))
            updates, attention = attend(queries, keys, values, self.eps)
            slots = self._update(slots, updates)
            slots = slots if guide is None else guide(slots)
            slots = slots + self.mlp(self.norm_mlp(slots))
        return Grouping(slots, attention, keys)

    def _select_kernel(self, num_slots: int, keys: Tensor, is_guided: bool) -> str:
        """Return the kernel's name. Shapes that Triton does not support use the PyTorch reference."""
        may_fuse = self.kernel != "reference" and kernels.HAS_TRITON
        if not may_fuse or not kernels.launch_config.is_supported(num_slots, keys):
            return "reference"
        if self.kernel != "auto":
            return self.kernel
        if not keys.is_cuda:
            return "reference"
        check = self.create_check(num_slots, keys, is_guided=is_guided)
        return KERNEL_SELECTOR.select_candidate(check, keys.device, len(keys))

    def create_check(self, num_slots: int, keys: Tensor, *, is_guided: bool) -> AttentionCheck:
        """Describe the computation that a kernel must perform for `keys` (B, N, D)."""
        return AttentionCheck(
            SlotAttention,
            # Under torch.compile a size may be symbolic, and `int` specialises it.
            num_tokens=int(keys.shape[1]),
            num_slots=int(num_slots),
            slot_width=self.to_queries.in_features,
            hidden_width=self.hidden_width,
            num_iterations=self.num_iterations,
            update="add" if self.gru is None else "gru",
            shortcut=self.shortcut,
            is_guided=is_guided,
            dtype=keys.dtype,
            has_backward=keys.requires_grad,
        )

    def _update(self, slots: Tensor, updates: Tensor) -> Tensor:
        """Update the slots. The GRU is inlined, since torch.compile cannot trace its CUDA operator."""
        if self.gru is None:
            return slots + updates
        # Autocast would round the slots, which persist across iterations, to half precision.
        with torch.autocast(slots.device.type, enabled=False):
            from_update = F.linear(updates.to(slots.dtype), self.gru.weight_ih, self.gru.bias_ih).chunk(3, -1)
            from_state = F.linear(slots, self.gru.weight_hh, self.gru.bias_hh).chunk(3, -1)
            reset_gate = (from_update[0] + from_state[0]).sigmoid()
            update_gate = (from_update[1] + from_state[1]).sigmoid()
            candidate = (from_update[2] + reset_gate * from_state[2]).tanh()
            return candidate + update_gate * (slots - candidate)


class _IterationConfig(Protocol):
    num_iterations: int
    start: Start


def create_slot_attention(config: _IterationConfig, *widths: int, eps: float = 1e-8) -> SlotAttention:
    """Create the module from its token, slot and hidden `widths`. A learned `start` enables `shortcut`."""
    shortcut = config.start == "learned"
    return SlotAttention(*widths, num_iterations=config.num_iterations, shortcut=shortcut, eps=eps)


def find_slot_attention_modules(model: nn.Module) -> list[SlotAttention]:
    return [module for module in model.modules() if isinstance(module, SlotAttention)]


def set_kernel(model: nn.Module, kernel: Kernel) -> None:
    for module in find_slot_attention_modules(model):
        module.kernel = kernel


class GaussianStart(nn.Module):
    """Initial slots μ + σ·noise, with μ and σ shared by all slots."""

    def __init__(self, slot_width: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, 1, slot_width)))
        self.log_std = nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, 1, slot_width)))

    def forward(self, noise: Tensor) -> Tensor:
        """Map `noise` (B, K, D) to slots. The loader samples it, so it is independent of batching."""
        return self.mean + self.log_std.exp() * noise


class LearnedStart(nn.Module):
    """One learned initial vector per slot, initialised from N(0, 1)."""

    def __init__(self, num_slots: int, slot_width: int) -> None:
        super().__init__()
        self.slots = nn.Parameter(torch.randn(num_slots, slot_width))

    def forward(self, batch: Tensor) -> Tensor:
        """Return the slots (B, K, D), where B is the length of `batch`."""
        return self.slots.expand(batch.shape[0], -1, -1)


def create_slot_initialiser(start: Start, num_slots: int, slot_width: int) -> nn.Module:
    return LearnedStart(num_slots, slot_width) if start == "learned" else GaussianStart(slot_width)
