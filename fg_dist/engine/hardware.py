"""The device and the cores available to this process."""

import os

import torch
from joblib import cpu_count

from fg_dist.engine.config import Precision
from fg_dist.utils.compat import count_nvml_devices
from fg_dist.utils.errors import InputError, format_one_line

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

MAX_WORKERS = 24
"""The number of loader workers that saturates an H100. Each holds two micro-batches in shared memory."""


def get_default_device() -> torch.device:
    """Return the GPU if there is one, and else the CPU. Raise `InputError` if PyTorch cannot use the GPU."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1"):
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    # NVML counts GPUs under any driver, and excludes those that CUDA_VISIBLE_DEVICES hides.
    if (count := max(count_nvml_devices(), int(os.environ.get("SLURM_GPUS_ON_NODE") or 0))) > 0:
        raise InputError(
            f"this job has {count} GPU(s), but PyTorch {torch.__version__} cannot use CUDA: "
            f"{_diagnose_missing_cuda()}. Install the build of PyTorch for the CUDA version that "
            "`nvidia-smi` shows, or update the driver. To use the CPU, set ACCELERATE_USE_CPU=true, or pass "
            "--cpu to `accelerate launch`"
        )
    return torch.device("cpu")


def is_cpu_only() -> bool:
    return get_default_device().type == "cpu"


def get_fastest_precision(on_cpu: bool) -> str:
    if on_cpu:  # Emulated bf16 is much slower than fp32.
        return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def resolve_precision(requested: Precision, *, on_cpu: bool) -> str:
    if on_cpu and requested == "fp16":
        raise InputError("precision fp16 needs a GPU; use bf16 or fp32")
    return get_fastest_precision(on_cpu) if requested == "auto" else requested


def get_ranks_per_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_cores_per_rank() -> int:
    return max(1, cpu_count() // get_ranks_per_node())


def get_default_worker_count(device: torch.device) -> int:
    """Return the default number of loader workers. On a GPU, one core is left to launch kernels."""
    return 0 if device.type == "cpu" else max(1, min(get_cores_per_rank() - 1, MAX_WORKERS))


def require_gpu_per_rank() -> None:
    """Raise `InputError` if this node has more ranks than GPUs. NCCL would fail only at a collective."""
    if get_ranks_per_node() > (count := torch.cuda.device_count()):
        raise InputError(
            f"{get_ranks_per_node()} processes were started on a node with {count} GPU(s); "
            "lower --num_processes, or request more GPUs"
        )


def _diagnose_missing_cuda() -> str:
    if not (torch.version.cuda or torch.version.hip):
        return "it was built for CPUs only"
    try:
        torch.cuda.init()
        reason = "it finds no GPU"
    except RuntimeError as error:
        reason = format_one_line(error).partition(". ")[0]
    return f"{reason} (it was built for CUDA {torch.version.cuda}; CUDA 13 needs driver 580 or later)"
