"""Counting the operations that a call launches, and finding the kernels that take its time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import DeviceType, ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from fg_dist.engine.cuda_graphs import CudaGraphRunner, list_synchronizations
from fg_dist.utils.compat import TorchDispatchMode, tree_leaves

TOP_KERNEL_COUNT = 20


class OperationRecorder(TorchDispatchMode):
    """Records the operators that would launch a kernel on a GPU, which excludes views and allocations."""

    def __init__(self) -> None:
        super().__init__()
        self.launched: list[str] = []
        self.cuda_count = 0
        """The number of recorded operators that read or write a CUDA tensor."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = function.name(), function(*args, **(kwargs or {}))
        if not function.is_view and "empty" not in name and name != "aten::_unsafe_view":
            self.launched.append(name)
            self.cuda_count += any(isinstance(x, Tensor) and x.is_cuda for x in tree_leaves((args, result)))
        return result


def count_launches(call: Callable[[], object]) -> dict[str, int]:
    """Count the launches and synchronisations on the GPU. A CUDA graph's replay is one launch."""
    initial_replay_count = CudaGraphRunner.replay_count
    with list_synchronizations() as synchronizations, OperationRecorder() as operations:
        call()
    launches = operations.cuda_count + CudaGraphRunner.replay_count - initial_replay_count
    return {"launches": launches, "synchronizations": len(synchronizations)}


def count_gflop(call: Callable[[], object]) -> float:
    """Count the GFLOPs of the matrix products and convolutions in `call`."""
    # The counter misses the CPU's fused attention kernel, so use the math backend.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops() / 1e9


def find_top_kernels(call: Callable[[], object], device: torch.device) -> list[dict[str, Any]]:
    """Return the GPU kernels, or else the CPU operators, that take the most time in one call."""
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    with profile(activities=activities) as profiler:
        call()
        torch.get_device_module(device).synchronize()
    events = profiler.key_averages()
    kernels = [x for x in events if x.device_type == DeviceType.CUDA and not x.is_user_annotation]
    rows = [
        (x.self_device_time_total if kernels else x.self_cpu_time_total, x.count, x.key)
        for x in kernels or events
    ]
    total = sum(duration for duration, _, _ in rows)  # In microseconds.
    return [
        {"name": name[:160], "calls": count, "milliseconds": duration / 1000, "share": duration / total}
        for duration, count, name in sorted(rows, reverse=True)[:TOP_KERNEL_COUNT]
    ]
