"""The check of the slot-attention kernels against the reference, on random weights and inputs."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fg_dist.autotune.checks import Benchmark, MismatchError, time_on_device

TOLERANCE, REFERENCE_ERROR_FACTOR = 5e-3, 3
"""The relative tolerance, and the multiple of the reference's error that is added to it."""

_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class AttentionCheck(NamedTuple):
    """The parameters of slot attention that decide the kernel selection, except the batch size."""

    module_class: Callable[..., Any]
    """`SlotAttention`, which this package cannot import."""
    num_tokens: int
    num_slots: int
    slot_width: int
    hidden_width: int
    num_iterations: int
    update: Literal["gru", "add"]
    shortcut: bool
    is_guided: bool
    """Whether a hook changes the slots between iterations, so that only the attention can be fused."""
    dtype: torch.dtype
    has_backward: bool

    @property
    def candidates(self) -> tuple[str, ...]:
        return ("triton_step", "reference") if self.is_guided else ("triton", "triton_step", "reference")

    @property
    def label(self) -> str:
        return f"Slot attention ({self})"

    def __str__(self) -> str:
        sizes = f"{self.num_slots} slots of width {self.slot_width} on {self.num_tokens} tokens"
        return f"{sizes}, {_PRECISIONS[self.dtype]}, {'training' if self.has_backward else 'inference'}"

    def get_cache_key(self) -> str:
        return repr(self)

    def create_benchmark(self, batch_size: int, device: torch.device) -> Benchmark:
        torch.default_generator.manual_seed(0)
        run_kernel = _create_random_case(self, batch_size, device)
        exact = run_kernel("reference", torch.float32)
        reference_errors = _compute_errors(run_kernel("reference", self.dtype), exact)

        def measure_kernel(kernel: str) -> float:
            for name, error in _compute_errors(run_kernel(kernel, self.dtype), exact).items():
                if not error <= TOLERANCE + REFERENCE_ERROR_FACTOR * reference_errors[name]:
                    raise MismatchError(f"differs by {error:.1%} in {name}")
            return time_on_device(lambda: run_kernel(kernel, self.dtype))

        return measure_kernel


def _create_random_case(
    check: AttentionCheck, batch_size: int, device: torch.device
) -> Callable[[str, torch.dtype], dict[str, list[Tensor]]]:
    """Return a function that computes the outputs and gradients of one module on one batch, by any kernel."""
    options = {"num_iterations": check.num_iterations, "update": check.update, "shortcut": check.shortcut}
    module = check.module_class(check.slot_width, check.slot_width, check.hidden_width, **options)
    with torch.no_grad():
        for vector in (x for x in module.parameters() if x.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)  # A zero bias or a unit gain would hide a bug.
        # Keep the ReLUs' inputs far from 0, where rounding would change gradients by several percent.
        module.mlp[0].bias.sign_().mul_(5)
    parameters = list(module.to(device).parameters())
    tokens, slots = (check.num_tokens, check.slot_width), (check.num_slots, check.slot_width)
    inputs = [torch.randn(batch_size, *size).to(device).requires_grad_() for size in (tokens, slots)]
    upstream = [torch.randn(batch_size, *size).to(device) for size in (slots, (tokens[0], slots[0]))]

    @torch.set_grad_enabled(check.has_backward)
    def run_kernel(kernel: str, dtype: torch.dtype) -> dict[str, list[Tensor]]:
        module.kernel = kernel
        with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
            outputs = module(*inputs)[:2]
        results = {"slots": [outputs[0]], "attention": [outputs[1]]}
        if not check.has_backward:
            return results
        with torch.autocast(device.type, enabled=False):
            d_tokens, d_start, *d_weights = torch.autograd.grad(outputs, [*inputs, *parameters], upstream)
        return results | {
            "the tokens' gradient": [d_tokens],
            "the starting slots' gradient": [d_start],
            "the matrices' gradients": [x for x in d_weights if x.ndim == 2],
            "the biases' gradients": [x for x in d_weights if x.ndim == 1],
        }

    return run_kernel


@torch.no_grad()
def _compute_errors(results: dict[str, list[Tensor]], exact: dict[str, list[Tensor]]) -> dict[str, float]:
    """Return the relative error of each result."""
    norm, errors = torch.nn.utils.get_total_norm, {}
    for name, expected in exact.items():
        differences = [x - y for x, y in zip(results[name], expected, strict=True)]
        errors[name] = (norm(differences) / norm(expected).clamp_min(1e-30)).item()
    return errors
