"""The training loop's config."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fg_dist.config.field_types import BatchSize, Count, PathKind, Steps
from fg_dist.config.migration import REMOVED_TRACKERS
from fg_dist.engine.optimizer import OptimizerConfig
from fg_dist.transforms.config import Decode
from fg_dist.utils.errors import InputError

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Compile = Literal["auto", "never", "always", "parts", "graphs"]
TrackerName = Literal["wandb", "mlflow"]


def _parse_tracker_names(value: Any) -> Any:
    """Split comma-separated names, and drop TensorBoard, which is always enabled."""
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple):
        return names
    if removed := ", ".join(name for name in names if name in REMOVED_TRACKERS):
        raise InputError(f"log_with no longer supports {removed}; expected wandb, mlflow or []")
    return [name for name in names if name != "tensorboard"]


TrackerNames = Annotated[list[TrackerName], BeforeValidator(_parse_tracker_names)]


@dataclass
class LoopConfig:
    out: Annotated[str, PathKind.OTHER] = "runs/run"
    """Run directory. Repeating the command resumes the run."""
    steps: Steps | None = None
    """Number of optimiser steps. Whichever of `steps` and `epochs` is set last applies."""
    epochs: Annotated[float, Field(ge=0.001, le=1e6)] | None = None
    """Number of passes over the training data, instead of `steps`."""
    least_steps: Steps = 1
    """Minimum number of steps that `epochs` resolves to on a small dataset."""
    batch_size: BatchSize = 64
    """Number of images per optimiser step, over all processes."""
    micro_batch_size: BatchSize | None = None
    """Maximum number of images per forward pass. Defaults to 128 on a GPU and 16 on a CPU."""
    seed: Annotated[int, Field(ge=0, le=2**32 - 1)] = 0
    """Seed for weight initialisation, sample order and augmentation."""
    precision: Precision = "auto"
    """Compute precision. `auto` is bf16 where the hardware supports it. Parameters stay fp32."""
    compile: Compile = "auto"
    """Whether to use torch.compile. `parts` adds a CUDA graph for each part of a step, and `graphs` one for
    the whole step. On a GPU, `auto` compiles all but the shortest runs, and uses graphs that pass a check."""
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    workers: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Number of loader processes per rank. Defaults to its core count minus 1 on a GPU, and 0 on a CPU."""
    decode: Decode = "auto"
    """Device that decodes and resizes JPEGs. `auto` selects `gpu` if a check shows it correct and faster."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Number of threads per rank when training on a CPU. Defaults to the number of cores per rank."""
    log_every: Count = 50
    """Number of steps between lines of metrics.jsonl."""
    log_with: TrackerNames = field(default_factory=list)
    """Trackers to log to besides TensorBoard: `wandb`, `mlflow` or `wandb,mlflow`."""
    checkpoint_every: Count = 1000
    """Number of steps between checkpoints. A mask visualization is logged with each."""
    keep_checkpoints: Count = 2
    """Number of recent checkpoints to keep."""

    def __post_init__(self) -> None:
        if self.steps is None and self.epochs is None:
            raise InputError("steps and epochs are both null; set steps or epochs")

    def compute_total_steps(self, num_samples: int) -> int:
        return self.steps or max(self.least_steps, int((self.epochs or 0) * num_samples / self.batch_size))

    def format_schedule(self, num_samples: int) -> str:
        total = self.compute_total_steps(num_samples)
        epochs, warmup = total * self.batch_size / num_samples, self.optimizer.compute_warmup_steps(total)
        return f"{total} steps ({epochs:.1f} epochs, warm-up {warmup}) at batch {self.batch_size}"
