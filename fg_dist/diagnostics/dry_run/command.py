"""Dry runs of a trainer, of `fit` and of a sweep. They write only to a temporary directory."""

import json
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from data_shards.manifest import Manifest, find_splits
from data_shards.sources import directory_source
from data_shards.writer import pack
from fg_dist.config.schema import to_values
from fg_dist.diagnostics.dry_run.costs import Costs, measure_costs
from fg_dist.diagnostics.dry_run.estimate import Estimate, RunEstimate
from fg_dist.engine.checkpoints import list_checkpoints, parse_step
from fg_dist.engine.distributed import open_process_group
from fg_dist.models.base import Model
from fg_dist.models.serialization import MODEL_FILE_NAME, save_model
from fg_dist.run_directory.locking import require_usable_run_directory
from fg_dist.run_directory.metadata import read_results
from fg_dist.run_directory.resume_checks import select_result_values
from fg_dist.training import fit
from fg_dist.training.api import resolve_keyword_config
from fg_dist.training.run import open_stage
from fg_dist.training.stages import STAGES
from fg_dist.utils.distributed import run_on_main_rank

log = logging.getLogger(__name__)

SAMPLE_SIZE = 64
"""The number of images that a dry run of `fit` packs."""
_COST_NEUTRAL_PREFIXES = ("seed", "optimizer.", "loss.")


def estimate(stage: str, **overrides: Any) -> Estimate:
    """Validate the config that `train` would use, and estimate the run's `seconds` and `disk_bytes`."""
    return estimate_stages([(stage, resolve_keyword_config(stage, overrides))])


def estimate_fit(source: Path, out: Path, flags: Sequence[str], *, from_scratch: bool) -> Estimate:
    runs = list(fit.plan_fit(source, out, flags, from_scratch=from_scratch).items())
    if find_splits(out / "shards"):
        return estimate_stages(runs)
    records = directory_source.list_splits(source)["train"]
    with tempfile.TemporaryDirectory() as scratch_directory:
        indices = np.random.default_rng(0).permutation(len(records))[:SAMPLE_SIZE]
        sample = [records[index] for index in indices]
        (manifest,) = pack({"train": sample}, Path(scratch_directory), source="folder").values()
        # The sample's shard is repeated to represent all images of the directory.
        (shard,) = manifest.shards
        copies = [shard] * round(len(records) / len(indices))
        Manifest(manifest.source, copies).write(Path(scratch_directory, "train"))
        for _, config in runs:
            config.data.train = str(Path(scratch_directory, "train"))
        return replace(estimate_stages(runs), shard_bytes=shard.size * len(copies))


def estimate_stages(runs: Sequence[tuple[str, Any]]) -> Estimate:
    """Estimate runs, each a pair of stage and config. A run's parent must precede it."""
    if not runs:
        return Estimate([])
    parent_runs = {run for _, config in runs for run in config.parent_runs.values()}
    with tempfile.TemporaryDirectory() as scratch_directory, open_process_group():
        estimator = _RunEstimator(Path(scratch_directory))
        return Estimate([estimator.estimate_run(*run, is_parent=run[1].out in parent_runs) for run in runs])


class _RunEstimator:
    """Estimates runs. Those that differ only in cost-neutral fields, such as `seed`, are timed once."""

    def __init__(self, scratch_directory: Path) -> None:
        self.scratch_directory = scratch_directory
        self.measurements: dict[str, tuple[Costs, int, str, Path]] = {}
        self.placeholders: dict[str, str] = {}
        """An untrained model for each planned run that is the parent of a later one."""

    def estimate_run(self, stage: str, config: Any, *, is_parent: bool) -> RunEstimate:
        values, out = to_values(config), Path(config.out)
        result_values = select_result_values(values).items()
        cost_values = {name: x for name, x in result_values if not name.startswith(_COST_NEUTRAL_PREFIXES)}
        parents = {name: self.placeholders.get(run, run) for name, run in config.parent_runs.items()}
        completed_steps = max(map(parse_step, list_checkpoints(out)), default=0)
        key = json.dumps([stage, cost_values, values["data"], parents, is_parent, completed_steps])
        if key not in self.measurements:
            log.info("Timing a few steps of %s", out)
            self.measurements[key] = self._measure_run(stage, config, parents, is_parent=is_parent)
        costs, image_count, trainer, placeholder = self.measurements[key]
        if is_parent and not (out / MODEL_FILE_NAME).exists():
            self.placeholders[config.out] = str(placeholder)
        total_steps = config.compute_total_steps(image_count)
        remaining_fraction = 0 if read_results(out) else 1 - completed_steps / total_steps
        schedule = f"{config.format_schedule(image_count)}, learning rate {config.optimizer.lr:g}: {trainer}"
        return RunEstimate(out, schedule, remaining_fraction, costs)

    def _measure_run(
        self, name: str, planned: Any, parents: dict[str, str], *, is_parent: bool
    ) -> tuple[Costs, int, str, Path]:
        config = replace(planned, compile="never", **parents)  # Compiling would take minutes.
        placeholder = self.scratch_directory / str(len(self.measurements))
        with open_stage(STAGES[name].build, config) as run:
            run.preemption.release()
            stage, train = run.stage, run.train_split
            has_planned_parents = parents == planned.parent_runs
            inputs = stage.get_input_fingerprints(train) if has_planned_parents else {"stage": name}
            values = to_values(planned)
            run_on_main_rank(lambda: require_usable_run_directory(Path(config.out), values, inputs))
            if is_parent:
                placeholder.mkdir()
                save_model(cast(Model, stage.task.model), placeholder)
            return measure_costs(run), len(train), str(run.trainer), placeholder
