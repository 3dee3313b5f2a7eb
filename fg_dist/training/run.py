"""Running a stage: from its config to a finished, exported and scored run."""

import gc
import json
import logging
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from data_shards.reader import Split
from data_shards.sources import scenes
from data_shards.writer import pack
from fg_dist.config.schema import to_values
from fg_dist.engine.distributed import open_process_group
from fg_dist.engine.preemption import Preemption
from fg_dist.engine.trackers import require_installed
from fg_dist.engine.trainer import Trainer
from fg_dist.run_directory.locking import lock_run_directory
from fg_dist.run_directory.metadata import RESULTS, read_results, write_training_digests
from fg_dist.run_directory.resume_checks import require_consistent_ranks
from fg_dist.training.config import DataConfig, StageConfig
from fg_dist.training.evaluator import load_probe_images
from fg_dist.training.loop import run_loop
from fg_dist.training.path_selection import select_decoder, select_graphs, select_kernels, validate_kernels
from fg_dist.training.stage import Stage
from fg_dist.utils.distributed import run_on_main_rank
from fg_dist.utils.errors import InputError, format_one_line
from fg_dist.utils.seeding import PrivateGenerator, seed_global_generators
from fg_dist.utils.storage import write_text
from fg_dist.utils.version import get_code_version

log = logging.getLogger(__name__)


@dataclass
class StageRun:
    """A stage with its trainer and its data. All ranks must call each method."""

    build: Callable[[Any], Stage]
    config: StageConfig
    stage: Stage
    trainer: Trainer
    train_split: Split
    val_split: Split | None
    preemption: Preemption
    cleanup: ExitStack
    """The contexts to exit when the stage is closed."""

    @property
    def total_steps(self) -> int:
        return self.config.compute_total_steps(len(self.train_split))

    def complete(self) -> None:
        """Train, export and score in `config.out`, resuming any previous job."""
        directory, evaluator = Path(self.config.out), self.stage.evaluator
        config_values, inputs = to_values(self.config), self.stage.get_input_fingerprints(self.train_split)
        require_consistent_ranks({**config_values, "precision": self.trainer.precision}, inputs)
        with lock_run_directory(directory, config_values, inputs):
            results = run_on_main_rank(lambda: read_results(directory))
            if results and ("val" in results or not self.val_split):
                log.info("%s is already finished, and is left as it is", directory)
                return
            if results:
                log.info("%s is already finished, and only its scores are added", directory)
                self.preemption.release()
                evaluator.restore_model(directory)
            else:
                digests = self.train_split.manifest.photos
                run_on_main_rank(lambda: write_training_digests(directory, digests, self.stage.parent_runs))
                results = self._train_and_export()
            if self.val_split:
                results["val"] = evaluator.score_split(self.val_split, self.trainer)
            run_on_main_rank(lambda: write_text(directory / RESULTS, json.dumps(results, indent=2)))
            log.info("Finished: %s", directory)

    def attach_task(self) -> None:
        """Select the fastest kernels and graphs, and attach the task to the trainer."""
        select_kernels(self.stage.task, self.train_split, self.trainer)
        select_graphs(self.build, self.stage.task, self.train_split, self.trainer)
        self.trainer.attach(self.stage.task, self.total_steps)

    @contextmanager
    def prepare_training(self) -> Iterator[None]:
        """Attach the task, fill its caches, which last for the block, and select its decoder."""
        self.attach_task()
        with ExitStack() as stack:
            if fill_cache := self.stage.fill_cache:
                stack.enter_context(fill_cache(self.train_split, self.trainer, self.preemption))
            select_decoder(self.stage.task, self.train_split, self.trainer)
            yield

    def run_loop(self) -> Generator[int, None, None]:
        """Within `prepare_training`, train and yield the step count after each step."""
        splits = self.train_split, self.val_split
        return run_loop(self.trainer, self.stage.evaluator, *splits, self.preemption, self.cleanup)

    def export_model(self) -> dict[str, Any]:
        """Write the model, and return its entries for results.json."""
        evaluator = self.stage.evaluator
        images = load_probe_images(self.train_split, evaluator.image_size)
        return evaluator.export_model(Path(self.config.out), images)

    def _train_and_export(self) -> dict[str, Any]:
        start_time = time.perf_counter()
        with self.prepare_training():
            for _ in self.run_loop():
                pass
        return {
            "stage": self.stage.name,
            "steps": self.total_steps,
            **self.export_model(),
            "precision": self.trainer.precision,
            "version": get_code_version(),
            "seconds": round(time.perf_counter() - start_time, 1),
        }


def run_stage[Config: StageConfig](build: Callable[[Config], Stage], config: Config) -> None:
    """Train, export and score a stage in `config.out`, resuming any previous job."""
    with open_stage(build, config) as run:
        run.complete()
    if run.trainer.device.type == "cuda":
        has_compiled = run.trainer.tuning.compiled is not None
        del run
        # Reference cycles and the compiler's caches would keep the stage's CUDA graphs alive.
        if has_compiled:
            torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def open_stage[Config: StageConfig](build: Callable[[Config], Stage], config: Config) -> Iterator[StageRun]:
    """Build a stage, and validate its inputs. This writes nothing to `config.out`.

    Stop signals are deferred until the run's `preemption` is released.
    """
    with ExitStack() as stack:
        preemption = stack.enter_context(Preemption())
        trainer = stack.enter_context(open_trainer(config))
        train_split, val_split = stack.enter_context(_open_splits(config.data))
        stage = build_stage(build, config)
        if stage.task.find_plugins():  # Built-in modules use no global RNG after construction.
            stack.enter_context(seed_global_generators(config.seed, trainer.device))
        run_on_main_rank(lambda: require_installed(config.log_with))
        validate_kernels(stage.task, trainer.device)
        stage.task.check_training_data(train_split)
        if val_split:
            stage.evaluator.check_validation_data(val_split)
        yield StageRun(build, config, stage, trainer, train_split, val_split, preemption, stack)


@contextmanager
def open_trainer(config: StageConfig) -> Iterator[Trainer]:
    """Join the other ranks, and create a trainer on the launcher's engine."""
    with open_process_group(config.threads) as context, torch.inference_mode(False), torch.enable_grad():
        # An outer autocast would keep its cached casts of the weights from step to step.
        if torch.is_autocast_enabled(context.device.type):
            raise InputError("training cannot run within torch.autocast; set `precision` instead")
        trainer_class = Trainer
        if context.zero_stage:  # DeepSpeed takes seconds to import.
            from fg_dist.engine.zero import ZeroTrainer as trainer_class
        trainer = trainer_class(config, context)
        try:
            yield trainer
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{format_one_line(error).partition('. GPU')[0]}. Set --micro_batch_size below "
                f"{trainer.partition.max_micro_batch_size}, which changes the result only by rounding; "
                "the run then resumes from its last checkpoint"
            ) from None


def build_stage[Config: StageConfig](build: Callable[[Config], Stage], config: Config) -> Stage:
    with PrivateGenerator(config.seed):
        return build(config)


@contextmanager
def _open_splits(config: DataConfig) -> Iterator[tuple[Split, Split | None]]:
    val = Split(config.val) if config.val is not None else None
    if config.train is not None:
        yield Split(config.train), val
        return
    log.info("--data.train is not set: training on the built-in generated scenes")
    # Every process generates the same scenes, so no shared file system is needed.
    with tempfile.TemporaryDirectory() as directory:
        pack(scenes.splits(), Path(directory), source="scenes")
        yield Split(Path(directory, "train")), val or Split(Path(directory, "val"))
