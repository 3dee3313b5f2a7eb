"""The training loop of every stage."""

import logging
import math
from collections.abc import Generator
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from data_shards.reader import Split
from data_shards.stream import Batch
from fg_dist.engine.checkpoints import CHECKPOINTS, CheckpointWriter, read_newest_checkpoint
from fg_dist.engine.metric_logger import MetricLogger
from fg_dist.engine.preemption import Preemption
from fg_dist.engine.throughput import ThroughputMonitor
from fg_dist.engine.trainer import Trainer
from fg_dist.engine.upload import upload_ahead
from fg_dist.training.config import StageConfig
from fg_dist.training.evaluator import (
    VALIDATION_PROBE_COUNT,
    VISUALIZED_COUNT,
    Evaluator,
    ValidationSchedule,
    load_probe_images,
)
from fg_dist.utils.distributed import run_on_main_rank, sum_over_ranks
from fg_dist.utils.errors import InputError
from fg_dist.utils.progress import create_progress_bar

log = logging.getLogger(__name__)


def run_loop(
    trainer: Trainer,
    evaluator: Evaluator,
    split: Split,
    val: Split | None,
    preemption: Preemption,
    cleanup: ExitStack,
) -> Generator[int, None, None]:
    """Train the attached task from its newest checkpoint, if any, and yield the step count after each step.

    Raises `Stopped` if a stop is requested. The trackers stay open until `cleanup` exits, so that their
    status covers what follows training.
    """
    config = cast(StageConfig, trainer.config)
    total_steps, batch_size = config.compute_total_steps(len(split)), config.batch_size
    get_frozen = trainer.frozen.get_initial_values
    writer = CheckpointWriter(Path(config.out), get_frozen, keep_count=config.keep_checkpoints)
    schedule = ValidationSchedule.from_config(config, total_steps, val)
    get_probe_images = cache(partial(load_probe_images, split, evaluator.image_size, VALIDATION_PROBE_COUNT))
    start_step = _resume_from_checkpoint(writer, trainer)
    # A handler may keep the record, whose arguments must not hold the trainer's GPU memory.
    log.info("%s: %s", config.format_schedule(len(split)), str(trainer))

    logger = cleanup.enter_context(MetricLogger(config, start=start_step))
    monitor, should_stop = ThroughputMonitor(batch_size, trainer.workers), False
    is_main = trainer.partition.rank == 0
    initial_count, total_count = start_step * batch_size, total_steps * batch_size
    with (
        writer,
        closing(load_steps(split, trainer, range(start_step, total_steps))) as steps,
        create_progress_bar("training", total_count, initial=initial_count, enabled=is_main) as bar,
    ):
        # `step` counts the completed steps, including this one.
        for step, batches in enumerate(monitor.time_batches(steps, trainer.device), start_step + 1):
            lr = config.optimizer.compute_lr(step - 1, total_steps)
            try:
                scalars = trainer.step(batches, lr=lr, progress=(step - 1) / total_steps)
            except FloatingPointError as error:
                raise _create_divergence_error(str(error), step) from None
            bar.update(batch_size)

            # Only the ranks' vote on stopping and the branches below synchronise with the device.
            should_stop = preemption.should_stop(vote_now=step == total_steps)
            is_saving = step % config.checkpoint_every == 0 or step == total_steps or should_stop
            is_validating = schedule.is_due(step) and not should_stop  # A stopping job's grace time is short.
            if is_saving or step == start_step + 1:
                trainer.save_tuning()
            if step % config.log_every == 0 or step in (1, total_steps) or is_validating:
                values = {**_reduce_scalars(scalars, step), "lr": lr, **monitor.read_metrics()}
                bar.set_postfix(step=step, loss=f"{values['loss']:.4f}", refresh=False)
                if is_validating:
                    values |= evaluator.validate(step, get_probe_images(), val, schedule.indices, trainer)
                    monitor.reset_interval()
                logger.log_scalars(step, values)
                run_on_main_rank(writer.raise_errors)
            if is_saving:
                _save_checkpoint(writer, trainer, evaluator.get_checkpoint_metadata(get_probe_images()), step)
                if should_stop:
                    break
                logger.log_image(
                    step, lambda: evaluator.visualize_outputs(get_probe_images()[:VISUALIZED_COUNT])
                )
            yield step
        run_on_main_rank(lambda: writer.raise_errors(wait=True))
    if should_stop:
        raise preemption.report_stop(f"step {step}")
    preemption.release()


def load_steps(split: Split, trainer: Trainer, steps: range) -> Generator[list[Batch], None, None]:
    """Yield this rank's micro-batches for each of `steps`, on the device."""
    stream = trainer.task.create_stream(split, trainer.partition, seed=trainer.config.seed)
    loaded = stream.load_steps(steps, workers=trainer.workers, pin_memory=trainer.device.type == "cuda")
    yield from upload_ahead(loaded, partial(trainer.task.to_device, device=trainer.device), trainer.device)


def _resume_from_checkpoint(writer: CheckpointWriter, trainer: Trainer) -> int:
    run_on_main_rank(writer.discard_unfinished)
    # Only rank 0 reads. That saves I/O, and all ranks get the same checkpoint.
    checkpoint = run_on_main_rank(lambda: read_newest_checkpoint(writer.run_directory))
    if checkpoint is None:
        return 0
    try:
        trainer.load_state(checkpoint.state)
    except InputError as error:
        location = f"step {checkpoint.step} in {writer.run_directory / CHECKPOINTS}"
        raise InputError(f"{location} does not belong to this run: {error}") from error
    log.info("Resuming after step %d", checkpoint.step)
    return checkpoint.step


def _reduce_scalars(scalars: dict[str, Tensor], step: int) -> dict[str, float]:
    values = {name: x.item() for name, x in zip(scalars, sum_over_ranks(list(scalars.values())), strict=True)}
    if not math.isfinite(values["loss"]):
        raise _create_divergence_error("loss", step)
    return values


def _save_checkpoint(writer: CheckpointWriter, trainer: Trainer, metadata: dict[str, Any], step: int) -> None:
    state = trainer.get_state()

    def start_writing() -> None:
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise _create_divergence_error("model", step)
        writer.save_checkpoint(step, state, metadata)

    run_on_main_rank(start_writing)


def _create_divergence_error(subject: str, step: int) -> InputError:
    return InputError(
        f"the {subject} is not finite at step {step}; previous checkpoints are intact. "
        "Start a new run with a lower --optimizer.lr, or with --precision fp32"
    )
