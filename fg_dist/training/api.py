"""The Python API for training."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fg_dist.config.resolution import load_config
from fg_dist.config.schema import flatten_values, get_registries
from fg_dist.engine.metric_logger import read_metrics
from fg_dist.models.plugins import register
from fg_dist.run_directory.metadata import read_results
from fg_dist.training.run import run_stage
from fg_dist.training.stages import STAGES
from fg_dist.utils.errors import InputError
from fg_dist.utils.output import enable_default_logging


@dataclass(frozen=True)
class Run:
    """A run directory, finished or not. It is accepted wherever a path is."""

    folder: Path

    def __fspath__(self) -> str:
        return os.fspath(self.folder)

    @property
    def results(self) -> dict[str, Any] | None:
        """The content of results.json, with the scores under `val`. It is None until the run has finished."""
        return read_results(Path(self))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The values of each step that has been logged so far."""
        return read_metrics(Path(self))


def train(stage: str, **settings: Any) -> Run:
    """Train the stage "indicator" or "fusion" in this process, or resume it, and return the finished run.

    `settings` are the trainer's config fields. A section is a dict, as in `optimizer={"lr": 1e-3}`.
    """
    config = resolve_keyword_config(stage, settings)
    with enable_default_logging():
        run_stage(STAGES[stage].build, config)
    return Run(Path(config.out))


def resolve_keyword_config(stage: str, overrides: Mapping[str, Any]) -> Any:
    """Resolve keyword `overrides`. As on a command line, `config` names a file, and later values apply."""
    if stage not in STAGES:
        raise InputError(f"stage must be one of {', '.join(STAGES)}; got {stage!r}")
    config_class = STAGES[stage].config_class
    sources: list[Path | dict[str, Any]] = []
    for name, value in flatten_values(overrides):
        if name in get_registries(config_class) and (isinstance(value, type) or ":" in str(value)):
            value = register(value)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        sources.append(Path(os.path.expanduser(value)) if name == "config" else {name: value})
    return load_config(config_class, stage, sources)
