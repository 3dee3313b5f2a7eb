"""The checks that need no model: the device, the compilers, the network, memory and disk."""

import os
import re
import shutil
import sysconfig
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

from data_shards.workers import SHARED_MEMORY_HINT
from fg_dist.autotune.cache import DRIVER_FILE
from fg_dist.diagnostics.doctor.check_results import CheckResult
from fg_dist.engine import hardware
from fg_dist.engine.distributed import DistributedContext
from fg_dist.engine.runtime import Runtime
from fg_dist.engine.trainer import Trainer
from fg_dist.kernels import HAS_TRITON
from fg_dist.layers.backbone import BackboneConfig, find_cached_weights
from fg_dist.training.indicator.config import IndicatorConfig
from fg_dist.utils.distributed import get_rank, get_world_size
from fg_dist.utils.errors import InputError, format_one_line
from fg_dist.utils.formatting import format_size
from fg_dist.utils.locks import acquire_lock
from fg_dist.utils.timing import measure_seconds

NETWORK_HINT = (
    "check that every node starts and can reach the first one's --main_process_port. Name the network to use "
    "in NCCL_SOCKET_IFNAME (on CPUs, GLOO_SOCKET_IFNAME). NCCL_DEBUG=INFO shows what NCCL tried, and "
    "NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 avoids a faulty link"
)
GRADIENT_BYTES = 50_000_000
"""The approximate size of the indicator's gradients, which the ranks exchange in each step."""


def check_device() -> CheckResult:
    """Check that the device works. This runs before the ranks join, since joining needs their devices."""
    try:
        on_cpu = hardware.is_cpu_only()
    except InputError as error:
        return CheckResult("FAILED", str(error))
    text = f"{hardware.get_cores_per_rank()} core(s) for each process; PyTorch {torch.__version__}"
    precision = hardware.get_fastest_precision(on_cpu)
    if on_cpu:
        return CheckResult("ok", f"No GPU, so training is on the CPU, in {precision}; {text}")
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    try:
        torch.cuda.set_device(index)
        matrix = torch.ones(64, 64, device="cuda")
        (matrix @ matrix).sum().item()
    except RuntimeError as error:
        hint = (
            "check in `nvidia-smi` that no other job holds the GPU. If the error mentions a kernel image, "
            "install a build of PyTorch that supports this GPU"
        )
        return CheckResult("FAILED", f"The GPU cannot multiply two matrices: {format_one_line(error)}", hint)
    free, total = map(format_size, torch.cuda.mem_get_info())
    driver = re.findall(r" (\d+\.[\d.]+) ", DRIVER_FILE.read_text()) if DRIVER_FILE.exists() else []
    text += f", CUDA {torch.version.cuda}, driver {driver[0] if driver else 'unknown'}"
    gpu = f"{torch.cuda.get_device_name()}, with {free} of {total} free"
    return CheckResult("ok", f"{gpu}, in {precision}; {text}")


def check_ranks(context: DistributedContext) -> CheckResult:
    if get_world_size() == 1:
        return CheckResult("skipped", "One process. To check the network, use the job's launcher")
    values = torch.full((GRADIENT_BYTES // 4,), float(get_rank() + 1), device=context.device)
    dist.all_reduce(values)
    name = f"{get_world_size()} processes, under {context.engine_name} and {dist.get_backend().upper()}"
    if not (values == get_world_size() * (get_world_size() + 1) / 2).all():
        return CheckResult("FAILED", f"{name}, return an incorrect all-reduce sum", NETWORK_HINT)
    seconds = min(measure_seconds(partial(dist.all_reduce, values), context.device) for _ in range(3))
    return CheckResult("ok", f"{name}, all-reduce {GRADIENT_BYTES / 1e6:.0f} MB in {1000 * seconds:.1f} ms")


def check_c_compiler(device: torch.device) -> CheckResult:
    """Check for a C compiler and Python's headers. Triton builds a small C extension at first use."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not HAS_TRITON:
        text, hint = "Triton is not installed", "reinstall PyTorch's CUDA build, which includes it"
    elif not compiler:
        text = f"Triton needs a C compiler, and there is no {' or '.join(names)}"
        hint = "install gcc or load its module in the job script, or name a compiler in CC"
    elif not header.exists():
        text = f"Triton needs {header}, which is missing"
        hint = "install Python's headers (python3-dev or python3-devel), or use a Python from conda or uv"
    else:
        return CheckResult("ok", f"Triton has {compiler} and Python.h")
    if device.type == "cpu":
        return CheckResult("warning", f"{text}. Only a GPU would need it", hint)
    return CheckResult("FAILED", f"{text}. Training would run without the kernels and torch.compile", hint)


def check_torch_compile(device: torch.device) -> CheckResult:
    if device.type == "cpu":
        return CheckResult("skipped", "It is only used by default on a GPU")
    runtime = Runtime(device, torch.float32, compiles=True)
    runtime.run(lambda x: x.sin() + 1, torch.zeros(8, device=device))
    if not runtime.compile_failure:
        return CheckResult("ok", "It compiled and ran a small function")
    hint = "fix the C compiler if it failed above, and point TORCHINDUCTOR_CACHE_DIR to a local disk"
    return CheckResult("warning", f"Long runs would train without it: {runtime.compile_failure}", hint)


def check_weights(backbone: BackboneConfig) -> CheckResult:
    path = backbone.weights or find_cached_weights(backbone.name)
    if path and Path(path).exists():
        return CheckResult("ok", f"{backbone.name} is on disk")
    if backbone.weights:
        return CheckResult("FAILED", f"{path} does not exist", "set backbone.weights to a path on every node")
    hint = f"if the nodes have no internet, run `fg-dist weights {backbone.name}` on a connected machine"
    return CheckResult("warning", f"{backbone.name} has not been downloaded yet", hint)


def check_shared_memory(config: IndicatorConfig, trainer: Trainer) -> CheckResult:
    if not trainer.workers:
        return CheckResult("skipped", "There are no loader workers")
    # Each worker is two micro-batches ahead, and builds a third. An image has two RGB views.
    micro_batch_count = 3 * trainer.workers * hardware.get_ranks_per_node()
    required_bytes = micro_batch_count * trainer.partition.max_micro_batch_size * 2 * 3 * config.views.size**2
    free = shutil.disk_usage("/dev/shm").free
    text = f"{format_size(free)} free, and this node's loaders need {format_size(required_bytes)}"
    if free < required_bytes:
        return CheckResult("FAILED", text, SHARED_MEMORY_HINT)
    return CheckResult("ok", text)


def check_disk(out: Path, required_bytes: int) -> CheckResult:
    """Check that `out` is writable, supports locks and has `required_bytes` free."""
    directory = next(x for x in (out, *out.absolute().parents) if x.exists())
    hint = "choose an --out with more space, on a file system that is writable"
    try:
        with TemporaryDirectory(dir=directory) as probe, acquire_lock(Path(probe, "lock"), timeout=5):
            free = shutil.disk_usage(directory).free
    except (OSError, NotImplementedError) as error:
        text = f"Cannot write and lock a file in {directory}: {format_one_line(error)}"
        return CheckResult("FAILED", text, hint)
    free_size, required_size = map(format_size, (free, required_bytes))
    text = f"{free_size} free in {directory}, and the runs' checkpoints need {required_size}"
    return CheckResult("ok", text) if free >= required_bytes else CheckResult("FAILED", text, hint)
