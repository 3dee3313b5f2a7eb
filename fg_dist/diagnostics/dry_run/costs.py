"""Estimating one run's time, disk and memory from a few of its steps."""

import statistics
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from data_shards.stream import Batch
from fg_dist.engine.trainer import Trainer
from fg_dist.profiling.steps import profile_steps
from fg_dist.training.cache.disk import DiskTier
from fg_dist.training.cache.frozen_cache import CachePlan
from fg_dist.training.cache.memory import MemoryTier
from fg_dist.training.evaluator import (
    FINAL_PROBE_COUNT,
    VALIDATION_PROBE_COUNT,
    VISUALIZED_COUNT,
    ValidationSchedule,
    load_probe_images,
)
from fg_dist.training.fusion.task import FusionTask
from fg_dist.training.instances.mask_cache import PseudoMaskCache
from fg_dist.training.instances.task import InstancesTask
from fg_dist.training.run import StageRun
from fg_dist.utils.distributed import gather_from_ranks
from fg_dist.utils.timing import measure_seconds

TIMED_STEPS = 3


@dataclass(frozen=True)
class TokenCost:
    directory: Path
    size_bytes: int
    seconds: float


@dataclass(frozen=True)
class Costs:
    training_seconds: float
    validation_seconds: float
    """The time for scores, visualizations and checks for collapse."""
    run_bytes: int
    """The maximum size of the checkpoints and the model."""
    tokens: TokenCost | None
    memory_bytes: int
    """The size of each rank's cache in the memory of its CPU or GPU."""


def measure_costs(run: StageRun) -> Costs:
    """Time single micro-batches, since a whole step at the paper's size takes a CPU minutes."""
    run.attach_task()
    config, trainer, task, train = run.config, run.trainer, run.stage.task, run.train_split
    partition, total_steps = trainer.partition, run.total_steps

    start_time, stream = time.perf_counter(), task.create_stream(train, partition, seed=config.seed)
    batches = [stream.load_micro_batch(index) for index in range(1 + TIMED_STEPS)]
    load_seconds = (time.perf_counter() - start_time) / len(batches)
    steps, tokens, plan = [[batch] for batch in batches], None, CachePlan()
    view_count = 0
    if isinstance(task, InstancesTask):
        tokens = _measure_labelling(task.create_mask_cache(train, trainer), trainer)
        plan = CachePlan(memory=task.plan_memory_tier(train, trainer))
        view_count = len(train) * (task.config.self_training.scenes_per_image or 0)
        task.memory = plan.memory and MemoryTier(range(view_count), 0)  # It stores every scene.
    elif isinstance(task, FusionTask):
        view_count = len(train) * task.cache.flip_count
        plan = task.cache.plan_tiers(train, task.frozen, trainer)
        if plan.disk:
            tokens = _measure_token_cache(task, plan.disk, trainer, batches, load_seconds)
        load_seconds = 0 if tokens and not task.model.host.size else load_seconds
        task.cache.memory = plan.memory and MemoryTier(range(2 * len(train)), 0)  # It stores every view.

    compute_seconds = profile_steps(trainer, steps, progress=0.5)
    if plan.memory and plan.memory.keys:
        read_count = total_steps * config.batch_size / partition.world_size
        hits_per_view = max(1, read_count / view_count - 1)
        hit_fraction = len(plan.memory.keys) * hits_per_view / read_count
        compute_seconds += hit_fraction * (profile_steps(trainer, steps, progress=0.5) - compute_seconds)
    seconds = compute_seconds + load_seconds
    if trainer.workers:  # Workers load while the device computes.
        seconds = max(compute_seconds, load_seconds / trainer.workers)

    saved_states = (
        trainer.get_state(),
        trainer.frozen.get_values(),
        task.get_submodule("model").state_dict(),
    )
    checkpoint_bytes, *other_bytes = (sum(x.nbytes for x in state.values()) for state in saved_states)
    micro_batch_count = partition.num_micro_batches
    return Costs(
        training_seconds=max(gather_from_ranks(lambda: seconds)) * micro_batch_count * total_steps,
        validation_seconds=_estimate_validation_seconds(run),
        # One more checkpoint exists while it is written, and the model's file repeats the frozen networks.
        run_bytes=(config.keep_checkpoints + 1) * checkpoint_bytes + sum(other_bytes),
        tokens=tokens,
        memory_bytes=plan.memory_bytes,
    )


def _measure_token_cache(
    task: FusionTask, disk: DiskTier, trainer: Trainer, batches: list[Batch], load_seconds: float
) -> TokenCost:
    """Time the caching of the trunk's tokens, and add their tokens to `batches`."""

    def add_tokens(batch: Batch) -> None:
        with torch.no_grad(), trainer.runtime.autocast():
            entries = task.frozen.compute_disk_entries(batch["pixels"].to(trainer.device))
            batch |= {name: x.cpu() for name, x in entries.items()}

    _warm_up, *timings = [measure_seconds(partial(add_tokens, x), trainer.device) for x in batches]
    seconds = disk.samples_per_image * statistics.median(timings) + load_seconds / (trainer.workers or 1)
    size_bytes = disk.missing_bytes
    batch_count = size_bytes / disk.bytes_per_image / len(batches[0]["index"]) / trainer.partition.world_size
    return TokenCost(disk.directory, size_bytes, seconds * batch_count)


def _measure_labelling(cache: PseudoMaskCache, trainer: Trainer) -> TokenCost:
    indices = range(min(len(cache.split), cache.teacher.inference_batch_size))

    def label_images() -> None:
        list(cache.compute_samples(indices, trainer.workers))

    _warm_up, seconds = (measure_seconds(label_images, trainer.device) for _ in range(2))
    batch_count = cache.missing_bytes / cache.bytes_per_image / len(indices) / trainer.partition.world_size
    return TokenCost(cache.directory, cache.missing_bytes, seconds * batch_count)


def _estimate_validation_seconds(run: StageRun) -> float:
    evaluator, trainer, val = run.stage.evaluator, run.trainer, run.val_split
    schedule = ValidationSchedule.from_config(run.config, run.total_steps, val)
    images = load_probe_images(run.train_split, evaluator.image_size, VISUALIZED_COUNT)
    evaluator.visualize_outputs(images[:1])  # The first call selects kernels.
    seconds_per_image = measure_seconds(lambda: evaluator.visualize_outputs(images), trainer.device) / len(
        images
    )
    checkpoint_count = -(-run.total_steps // run.config.checkpoint_every)
    # Only the indicator is calibrated for a checkpoint.
    per_checkpoint = VISUALIZED_COUNT + (VALIDATION_PROBE_COUNT if run.stage.name == "indicator" else 0)
    periodic_count = checkpoint_count * per_checkpoint + len(schedule.steps) * VALIDATION_PROBE_COUNT
    seconds = seconds_per_image * (FINAL_PROBE_COUNT + periodic_count)
    if val:
        image_count = (64 if trainer.device.type == "cuda" else 4) * trainer.partition.world_size
        indices = val.get_spaced_indices(image_count)
        duration = measure_seconds(lambda: evaluator.score_sample(val, indices, trainer), trainer.device)
        seconds += duration / len(indices) * (len(val) + len(schedule.steps) * len(schedule.indices))
    return seconds
