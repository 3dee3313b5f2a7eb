"""Measuring peak memory."""

import re
from pathlib import Path

import torch


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")


def get_peak_gib(device: torch.device) -> float:
    """Return the peak memory of tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return int(read_proc_field("/proc/self/status", "VmHWM").split()[0]) / 2**20


def read_proc_field(path: str, name: str) -> str:
    return next(iter(re.findall(rf"{name}\s*:\s*(.*)", Path(path).read_text())), "")
