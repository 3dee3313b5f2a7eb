"""Triton kernels for slot attention, clustering and resizing, with their references and their checks."""

import os
from importlib.util import find_spec

import torch

from fg_dist.config.field_types import Kernel
from fg_dist.utils.errors import InputError

if HAS_TRITON := find_spec("triton") is not None:
    from fg_dist.kernels import fused_attend, fused_iterate, launch_config

__all__ = ["HAS_TRITON", "Kernel", "fused_attend", "fused_iterate", "launch_config", "require_available"]


def can_run_triton(device: torch.device) -> bool:
    return HAS_TRITON and (device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1")


def require_available(kernel: Kernel, device: torch.device) -> None:
    if kernel.startswith("triton") and not can_run_triton(device):
        raise InputError(f"kernel '{kernel}' needs Triton and either a CUDA device or TRITON_INTERPRET=1")
