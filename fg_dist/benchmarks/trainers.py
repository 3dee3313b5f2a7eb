"""Timing a stage in the real training loop, reading JPEG shards."""

import math
import statistics
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from data_shards.reader import Split
from data_shards.stream import Batch
from fg_dist.benchmarks import baseline, measure
from fg_dist.benchmarks.measure import Measurement, Options
from fg_dist.benchmarks.timing_lock import hold_exclusive_lock
from fg_dist.config.schema import Values
from fg_dist.engine.cuda_graphs import WARM_UP_CALLS
from fg_dist.engine.hardware import is_cpu_only
from fg_dist.engine.metric_logger import read_metrics
from fg_dist.engine.runtime import Runtime
from fg_dist.engine.task import Task
from fg_dist.engine.trainer import Trainer
from fg_dist.profiling.memory import get_peak_gib, reset_peak_memory
from fg_dist.profiling.operations import OperationRecorder, count_gflop, count_launches, find_top_kernels
from fg_dist.profiling.steps import profile_steps, run_eagerly, run_steps
from fg_dist.profiling.synthetic_inputs import pack_images, resolve_with_random_weights
from fg_dist.training.config import DataConfig
from fg_dist.training.fusion.stage import build_fusion_stage
from fg_dist.training.fusion.task import FusionTask
from fg_dist.training.indicator.stage import build_indicator_stage
from fg_dist.training.run import StageRun, build_stage, open_stage
from fg_dist.training.stage import Stage
from fg_dist.training.stages import STAGES
from fg_dist.utils.allocator import keep_freed_memory
from fg_dist.utils.distributed import run_on_main_rank

REFERENCE_STAGES: dict[str, Callable[[Any], Stage]] = {
    "indicator": partial(build_indicator_stage, task_class=baseline.ReferenceIndicator),
    "fusion": partial(build_fusion_stage, task_class=baseline.ReferenceFusion),
}
NOMINAL_STEPS = 1_000_000
"""A step count at which the `auto` fields resolve as in a long run."""
WINDOW_SECONDS = 0.7
"""The minimum duration of a timing on a GPU."""


@dataclass(frozen=True)
class TrainerBenchmark:
    stage: str
    precision: str = "auto"
    cache: Literal["none", "disk", "memory"] = "none"
    is_reference: bool = False
    preset: str = "coco"
    host: str | None = None
    cpu_batch_size: int = 16

    def __call__(self, options: Options) -> dict[str, Measurement]:
        """Time the stage's variants. Under a launcher, all ranks call this, and rates are their total."""
        schedule = {"steps": NOMINAL_STEPS, "checkpoint_every": NOMINAL_STEPS, "eval_every": 0}
        config = self.resolve_config(options, out=tempfile.mkdtemp(dir=options.directory), **schedule)
        image_count = self.cpu_batch_size if is_cpu_only() else min(16 * config.batch_size, 1024)
        split = pack_images(options.directory, image_count, options.data)
        config.data = DataConfig(str(split.location))  # Its size depends on the resolved batch size.
        build = REFERENCE_STAGES[self.stage] if self.is_reference else STAGES[self.stage].build
        if is_cpu_only() and not self.is_reference:
            keep_freed_memory()
        with open_stage(build, config) as run, run.prepare_training():
            run.preemption.release()
            trainer, task = run.trainer, run.stage.task
            (loaded,) = task.create_stream(split, trainer.partition, seed=0).load_steps(range(1), workers=0)
            batches = [task.to_device(batch, trainer.device) for batch in loaded]
            reset_peak_memory(trainer.device)
            if trainer.device.type == "cuda":
                run_steps(trainer, [batches] * (WARM_UP_CALLS + 2), progress=0)
            with hold_exclusive_lock(options.directory):
                results = {}
                for name, overrides in self._get_variants(trainer.runtime).items():
                    with trainer.runtime.override(**overrides):
                        results[name] = _time_loop(run, batches, options)
                if trainer.runtime.compile_failure:  # That variant has run eagerly.
                    results.pop("baseline, torch.compile", None)
                rate = measure.measure_matmul_gflops(trainer.device, trainer.runtime.dtype)
                # The profiler slows every later launch, so it comes last.
                next(iter(results.values())).update(_inspect_step(trainer, batches, options))
            gflop = _count_gflop(build_stage(build, replace(config, kernel="reference")).task, split, trainer)
        rate *= trainer.partition.world_size
        return {name: measure.add_flop_counts(result, gflop, rate) for name, result in results.items()}

    def resolve_config(self, options: Options, **fixed: Any) -> Any:
        """Return the preset's config, without the warm start, and with a smaller batch on a CPU."""
        defaults: Values = {"preset": self.preset, "loss.warm_start": 0, "warm_start": 0, "cache_gib": 0}
        defaults |= {"batch_size": self.cpu_batch_size} if is_cpu_only() else {}
        defaults |= {"host": self.host} if self.host else {}
        if self.cache == "memory":  # A CPU caches images on first use. Without flips, one step caches all.
            defaults |= {"cache_gib": 8, "view.flip": False}
        fixed |= {"precision": self.precision} if self.precision != "auto" else {}
        fixed["token_cache"] = "always" if self.cache == "disk" else "never"
        fixed["token_folder"] = str(options.directory / "tokens")
        if self.is_reference:
            fixed |= baseline.REFERENCE_OVERRIDES | ({} if is_cpu_only() else {"compile": "always"})
        return resolve_with_random_weights(self.stage, options.directory, defaults, options.overrides, fixed)

    def _get_variants(self, runtime: Runtime) -> dict[str, dict[str, Any]]:
        """Return the runtime's overrides for each variant to time, by its name."""
        if self.is_reference:
            compiled: dict[str, dict[str, Any]] = {"baseline, torch.compile": {}} if runtime.compiles else {}
            return compiled | {"baseline": {"compiles": False}}
        return {"ours": {}} | ({"ours, --decode cpu": {"decoder": "cpu"}} if runtime.decoder == "gpu" else {})


def _time_loop(run: StageRun, batches: list[Batch], options: Options) -> Measurement:
    trainer, config, window = run.trainer, run.config, 1
    runtime = trainer.runtime
    if trainer.device.type == "cuda":
        seconds = profile_steps(trainer, [batches] * 3, progress=0)
        # Workers deliver in rounds, so a shorter window would time the batches that they had prepared.
        min_window = 2 * trainer.workers / trainer.partition.num_micro_batches
        window = run_on_main_rank(lambda: math.ceil(max(WINDOW_SECONDS / seconds, min_window)))
    config.log_every = window
    with closing(run.run_loop()) as steps:
        for step in steps:
            if step == window * (1 + options.repeats):
                break
    lines = run_on_main_rank(lambda: read_metrics(Path(config.out))[-options.repeats :])
    result = measure.summarize_rates([x["images_per_second"] for x in lines], get_peak_gib(trainer.device))
    result |= {"data_wait": statistics.mean(x["data_wait"] for x in lines), "precision": trainer.precision}
    result |= {"batch_size": config.batch_size, "processes": trainer.partition.world_size}
    result |= {"compiled": runtime.compiles, "graphs": runtime.graphs, "decode": runtime.decoder}
    if options.profile:
        step_seconds = profile_steps(trainer, [batches] * (1 + window), progress=0)
        result["step_alone"] = config.batch_size / step_seconds
    return result


def _inspect_step(trainer: Trainer, batches: list[Batch], options: Options) -> Measurement:
    runtime, step = trainer.runtime, partial(run_steps, trainer, [batches], progress=0)
    measurements: Measurement = {}
    # A dispatch mode sees nothing of compiled code that runs outside a recorded step.
    if trainer.device.type == "cuda" and (not runtime.compiles or runtime.graphs == "step"):
        measurements |= count_launches(step)
    if options.profile:
        measurements["top_kernels"] = find_top_kernels(step, trainer.device)
    with run_eagerly(trainer), OperationRecorder() as operations:
        run_steps(trainer, [batches[:1]], progress=0)
    return measurements | {"operations": len(operations.launched)}


def _count_gflop(eager_task: Task[Any], split: Split, trainer: Trainer) -> float:
    """Count the arithmetic for one image, excluding what the run has cached."""
    if isinstance(eager_task, FusionTask) and isinstance(trainer.task, FusionTask):
        eager_task.cache = trainer.task.cache
    batch = eager_task.to(trainer.device).create_example_batch(split[0])
    compute_loss = trainer.runtime.autocast()(eager_task.compute_example_loss)
    return count_gflop(lambda: compute_loss(batch, trainer.device).backward())
