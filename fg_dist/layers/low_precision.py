"""Half-precision variants of a ViT's layers for frozen weights."""

__lazy_modules__ = ["timm.layers"]

import copy
from collections.abc import Mapping
from typing import Any

import torch
from timm.layers import Mlp
from torch import Tensor, nn

from fg_dist.utils.compat import apply_linear_gelu

_GELU_NAMES = ("GELU", "GELUTanh")  # PyTorch and timm define separate classes.


def cast_frozen_copy[Module: nn.Module](
    module: Module,
    dtype: torch.dtype,
    layer_type: type[nn.Module] = nn.Linear,
    *,
    replacements: Mapping[nn.Module, nn.Module] | None = None,
) -> Module:
    """Copy `module`, casting the frozen weights of each `layer_type`, which autocast would do on every call.

    All other tensors are shared. `replacements` maps submodules to existing cast copies of them.
    """
    replacements = replacements or {}
    replaced_layers = {layer for submodule in replacements for layer in submodule.modules()}
    memo: dict[int, Any] = {id(x): x for x in (*module.parameters(), *module.buffers())}
    memo |= {id(submodule): replacement for submodule, replacement in replacements.items()}
    for layer in module.modules():
        if isinstance(layer, layer_type) and layer not in replaced_layers:
            weights = [x for x in layer.parameters(recurse=False) if not x.requires_grad]
            memo |= {id(x): nn.Parameter(x.to(dtype), requires_grad=False) for x in weights}
    cast_copy = copy.deepcopy(module, memo)
    for layer in list(cast_copy.modules()):
        if dtype == torch.float32 or any(x.requires_grad or not x.is_cuda for x in layer.parameters()):
            continue
        if type(layer) is Mlp and type(layer.act).__name__ in _GELU_NAMES and layer.fc1.bias is not None:
            layer.fc1, layer.act = LinearGelu(layer.fc1), nn.Identity()  # type: ignore[assignment, arg-type]
    return cast_copy


class Bf16Block(nn.Module):
    """A frozen block that also keeps its norms and the residual stream in bf16, where autocast uses fp32.

    This saves a third of the memory traffic between matrix products. Fp16 lacks the range for it.
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = cast_frozen_copy(block, torch.bfloat16, layer_type=nn.Module)
        for layer in self.block.modules():
            # A buffer may act as a weight. RoPE has no parameters, and its frequencies must stay exact.
            if list(layer.parameters()):
                for name, buffer in list(layer.named_buffers(recurse=False)):
                    setattr(layer, name, buffer.bfloat16())

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):
            return self.block(tokens.bfloat16())


class LinearGelu(nn.Module):
    """A linear layer fused with its GELU in cuBLAS, which saves a pass over the ViT's largest tensor.

    The fused GELU is the tanh approximation. It is within 0.0005 of the exact one, and is applied before
    rounding.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens.flatten(0, -2).to(self.weight.dtype)
        return _linear_gelu(rows, self.weight, self.bias).unflatten(0, tokens.shape[:-1])


# This is a custom operator, since torch.compile would decompose PyTorch's fused one.
@torch.library.custom_op("fg_dist::linear_gelu", mutates_args=())
def _linear_gelu(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return apply_linear_gelu(rows, weight, bias)


@_linear_gelu.register_fake
def _allocate_output(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[0])
