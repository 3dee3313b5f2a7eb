"""Validating a sweep before any job is queued."""

from dataclasses import astuple
from functools import cache
from pathlib import Path

from data_shards.reader import Split
from fg_dist.config.schema import to_values
from fg_dist.evaluation.protocols import require_scorable
from fg_dist.experiments.sweep.grid import PlannedRun
from fg_dist.layers.backbone import Backbone
from fg_dist.layers.pretrained import ComponentLoader
from fg_dist.models.serialization import require_model
from fg_dist.run_directory.metadata import CONFIG, read_results
from fg_dist.run_directory.resume_checks import require_same_run
from fg_dist.training.fusion.config import FusionConfig
from fg_dist.utils.errors import InputError


def check_directories(runs: list[PlannedRun]) -> None:
    """Raise `InputError` if a run's directory has another config, or its parent run is missing."""
    for run in filter(_has_started, runs):
        require_same_run(run.directory, to_values(run.config), {"stage": run.stage})
        if missing := [parent.directory for parent in run.parents.values() if not _has_started(parent)]:
            raise InputError(f"{run.directory} was trained on {missing[0]}, which is missing; remove it too")


def check_data(runs: list[PlannedRun]) -> None:
    open_split, check_scorable = cache(Split), cache(require_scorable)
    for run in runs:
        data = run.config.data
        if data.train is not None:
            inputs = {"stage": run.stage, "data.train": open_split(data.train).manifest.fingerprint}
            if _has_started(run):
                require_same_run(run.directory, {}, inputs)
        if data.val is not None:
            check_scorable(open_split(data.val))
            scores = (read_results(run.directory) or {}).get("val")
            if scores and scores["data"] != open_split(data.val).manifest.fingerprint:
                hint = f"use `fg-dist eval` for {data.val}"
                raise InputError(f"{run.directory} was scored on another data.val; {hint}")


def fetch_weights(runs: list[PlannedRun]) -> None:
    """Load each backbone and pretrained component, which also downloads it for offline nodes."""
    backbones, components = {}, set[tuple[str, str | None]]()
    for run in runs:
        config, parent_runs = run.config, run.config.parent_runs
        for name in parent_runs.keys() - run.parents.keys():
            require_model(Path(parent_runs[name]))
        if isinstance(config, FusionConfig) and not config.init_from:
            components |= config.model.host_config.sources.items()
        if isinstance(config, FusionConfig) and not config.model.needs_backbone:
            continue
        if not parent_runs:  # Otherwise the backbone comes from a parent run.
            backbones[astuple(config.model.backbone)] = config.model.backbone
    for backbone in backbones.values():
        Backbone(backbone, pretrained=True)
    for kind, source in components:
        ComponentLoader().load(kind, source)


def _has_started(run: PlannedRun) -> bool:
    return (run.directory / CONFIG).exists()
