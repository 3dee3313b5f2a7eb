"""The private APIs of torch, timm and Accelerate that fg-dist uses. DeepSpeed's are in `engine/zero.py`.

These libraries have no upper bound, so a release that changes one of them should need a fix only here.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors as flatten_tensors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only
from torch.utils.data._utils.collate import collate, default_collate_fn_map

__all__ = ["TorchDispatchMode", "flatten_tensors", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only"]


def collate_with(samples: list[Any], functions: dict[Any, Callable[..., Any]]) -> Any:
    """Collate like `default_collate`, with further `functions` by type."""
    return collate(samples, collate_fn_map=default_collate_fn_map | functions)


def count_writes(tensors: Iterable[Tensor]) -> int:
    """Return the total number of in-place modifications of `tensors`."""
    return sum(x._version for x in tensors if not x.is_inference())


def count_nvml_devices() -> int:
    """Return the number of visible GPUs under any driver, or -1 without NVML."""
    return torch.cuda._device_count_nvml()


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def apply_linear_gelu(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return GELU(`rows` (N, C) · `weight`ᵀ + `bias`), which a GPU computes in one kernel."""
    return torch._addmm_activation(bias, rows, weight.T, use_gelu=True)


def add_position_embedding(vit: Any, patches: Tensor) -> Any:
    """Add a timm ViT's prefix tokens and position embedding to its embedded `patches`."""
    return vit._pos_embed(patches)


def get_operator_arguments(overload: Any) -> list[Any]:
    """Return an ATen overload's arguments, each with `name`, `type` and `kwarg_only`."""
    return overload._schema.arguments


def patch_autograd_config(**values: Any) -> AbstractContextManager[object]:
    from torch._functorch import config  # Importing the compiler takes a second.

    return config.patch(**values)


def patch_inductor_config(**values: Any) -> AbstractContextManager[object]:
    from torch._inductor import config

    return config.patch(values)


def patch_singleton_state(singleton: type, state: dict[str, Any]) -> AbstractContextManager[object]:
    """Within the block, make new instances of Accelerate's state class `singleton` use `state`."""
    return patch.object(singleton, "_shared_state", state)
