"""Reading a sweep file. Its values stay text until their config fields validate them."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fg_dist.config.schema import Values, flatten_values, format_unknown_name
from fg_dist.config.yaml_files import read_yaml
from fg_dist.training.stages import SEGMENTING_STAGES
from fg_dist.utils.command import parse_user_path
from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import OutputDirectory

LAUNCH_DIRECTORY = (Path(__file__).parents[2] / "launch").resolve()

_KEYS = ("out", "stages", "settings", "grid", "engine", "processes", "slurm")


@dataclass(frozen=True)
class Sweep:
    file: Path
    out: Path
    stages: list[str]
    shared_values: Values
    """The config values for all runs. A name that is prefixed with a stage applies only to that stage."""
    grid: dict[str, dict[str, Values]]
    """For each axis, the config values of each label."""
    engine: str
    processes: int | None
    """The number of ranks per node. None means one for each GPU."""
    slurm: Values

    @cached_property
    def jobs_directory(self) -> OutputDirectory:
        # The path is absolute, so that no command mistakes a file in it for an option.
        return OutputDirectory(self.out.absolute() / "jobs", "sweep")


def read_sweep(path: Path) -> Sweep:
    content = read_yaml(path)
    try:
        if unknown := content.keys() - _KEYS:
            raise InputError(format_unknown_name("key", min(unknown), _KEYS, hint=f"use {', '.join(_KEYS)}"))
        if not content.get("out") or not isinstance(content["out"], str):
            raise InputError("set `out` to the directory for the sweep's runs")
        stages = content.get("stages", list(SEGMENTING_STAGES))
        if stages not in (list(SEGMENTING_STAGES), ["indicator"]):
            raise InputError(f"stages must be [indicator, fusion] or [indicator]; got {stages}")
        if stages == ["indicator"] and "init_from" in _parse_values(content.get("settings"), "settings"):
            raise InputError("init_from is for fusion here; write indicator.init_from")
        engines = sorted(file.stem for file in (LAUNCH_DIRECTORY / "engines").iterdir())
        if (engine := content.get("engine", "ddp")) not in engines:
            raise InputError(f"engine must be one of {', '.join(engines)}; got {engine!r}")
        processes = content.get("processes")
        if processes is not None and not (str(processes).isdecimal() and int(processes)):
            raise InputError(f"processes must be a positive integer; got {processes!r}")
        grid = _require_mapping(content.get("grid"), "grid")
        return Sweep(
            file=path,
            out=parse_user_path(content["out"]),
            stages=stages,
            shared_values=_parse_values(content.get("settings"), "settings"),
            grid={axis: _parse_axis(axis, choices) for axis, choices in grid.items()},
            engine=engine,
            processes=processes and int(processes),
            slurm=_parse_values(content.get("slurm"), "slurm"),
        )
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def select_for_stage(values: Values, stage: str) -> Values:
    """Return the values for all stages, overridden by those for `stage`."""
    stage_prefixes = tuple(f"{name}." for name in SEGMENTING_STAGES)
    shared_values = {name: x for name, x in values.items() if not name.startswith(stage_prefixes)}
    stage_values = {name.partition(".")[2]: x for name, x in values.items() if name.startswith(f"{stage}.")}
    # Order matters: of `steps` and `epochs`, the last one takes precedence.
    return {name: x for name, x in shared_values.items() if name not in stage_values} | stage_values


def _parse_axis(axis: str, choices: Any) -> dict[str, Values]:
    """Parse one axis of the grid into the config values for each of its labels.

    A list holds values of the field that names the axis. A mapping holds any config values under each label.
    """
    if not choices:
        raise InputError(f"grid.{axis} is empty")
    if isinstance(choices, dict):
        return {label: _parse_values(values, f"grid.{axis}.{label}") for label, values in choices.items()}
    choices = choices if isinstance(choices, list) else [choices]
    if any(isinstance(choice, dict) for choice in choices):
        raise InputError(f"grid.{axis} lists groups of config fields; label each, as in `name: {{...}}`")
    return {_format_label(choice): {axis: choice} for choice in choices}


def _format_label(choice: Any) -> str:
    if isinstance(choice, list):
        return "-".join(map(str, choice))
    return "null" if choice is None else str(choice)


def _parse_values(content: Any, key: str) -> Values:
    pairs = list(flatten_values(_require_mapping(content, key)))
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise InputError(f"{key} sets {repeated[0]} twice")
    return dict(pairs)


def _require_mapping(content: Any, key: str) -> dict[str, Any]:
    if content and not isinstance(content, dict):
        raise InputError(f"{key} must contain `name: value` pairs; got {content!r}")
    return content or {}
