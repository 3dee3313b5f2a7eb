"""Expanding a sweep's grid into its distinct runs."""

import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import cast

from fg_dist import pretrained
from fg_dist.config.model_names import resolve_model_name
from fg_dist.config.resolution import load_config, to_yaml
from fg_dist.config.schema import (
    Values,
    flatten_values,
    format_unknown_name,
    get_config_fields,
    get_registries,
    to_values,
    validate_overrides,
)
from fg_dist.config.yaml_files import read_yaml
from fg_dist.experiments.sweep.spec import LAUNCH_DIRECTORY, Sweep, select_for_stage
from fg_dist.models.serialization import MODEL_FILE_NAME
from fg_dist.run_directory.resume_checks import get_input_fields, select_result_values
from fg_dist.training.fusion.config import FusionConfig, get_inheritable_values
from fg_dist.training.parent_models import read_parent_meta_model
from fg_dist.training.stages import SEGMENTING_STAGES, STAGES, SegmentingConfig
from fg_dist.utils.errors import InputError

MAX_CELLS = 1000
"""SLURM's default limit on the size of an array."""

Cell = dict[str, Values]
"""One choice from each axis, under `axis=label`."""


@dataclass(eq=False)
class PlannedRun:
    stage: str
    label: str
    config: SegmentingConfig
    parents: "dict[str, PlannedRun]"
    """The runs that must finish first, by the config field that names each."""

    @property
    def depth(self) -> int:
        """The run's depth in the dependency graph, which is greater than that of every parent."""
        return max((run.depth + 1 for run in self.parents.values()), default=0)

    @property
    def name(self) -> str:
        return f"{self.stage}/{self.label}"

    @property
    def directory(self) -> Path:
        return Path(self.config.out)

    @property
    def script_path(self) -> Path:
        return LAUNCH_DIRECTORY / f"{self.stage}.py"

    def get_config_path(self, sweep: Sweep) -> Path:
        return sweep.jobs_directory.path / f"{self.name}.yaml"

    def write_config(self, sweep: Sweep) -> None:
        jobs, name, path = sweep.jobs_directory, f"{self.name}.yaml", self.get_config_path(sweep)
        if name not in jobs.recorded_names and path.is_file():
            with suppress(InputError):
                # Previous releases kept no record. Their file is identified by the run's `out`.
                if read_yaml(path).get("out") == self.config.out:
                    path.unlink()
        jobs.write_files({name: to_yaml(self.config).encode()})


def expand_grid(sweep: Sweep) -> list[PlannedRun]:
    """List the sweep's runs, indicators first. Cells that resolve to the same config values are one run."""
    if (cell_count := math.prod(map(len, sweep.grid.values()))) > MAX_CELLS:
        raise InputError(f"the grid has {cell_count} cells, and the limit is {MAX_CELLS}; split the sweep")
    axes = [[(f"{axis}={label}", x) for label, x in choices.items()] for axis, choices in sweep.grid.items()]
    for values in (sweep.shared_values, *(values for axis in axes for _, values in axis)):
        _validate_field_names(values)

    runs: dict[str, PlannedRun] = {}

    def add_run(stage: str, cell: Cell) -> PlannedRun:
        values, parents = _merge_cell(sweep, stage, cell), {}
        if stage == "fusion":
            parents = {"indicator": add_run("indicator", cell)} if _needs_indicator(values) else {}
            parents |= {name: add_run(stage, other) for name, other in _find_parent_cells(sweep, cell)}
        # The name omits choices that do not affect the run, since it also serves other cells.
        choices = [choice for choice, x in cell.items() if parents or _select_stage_values(x, stage)]
        label = _format_label(choices)
        values |= {"out": str(sweep.out / stage / label)}
        values |= {name: x.config.out for name, x in parents.items()}
        try:
            run = PlannedRun(stage, label, _resolve_config(stage, values, parents.get("init_from")), parents)
        except InputError as error:
            raise InputError(f"{' '.join([stage, *cell])}: {error}") from error
        if isinstance(run.config, FusionConfig):  # One cache serves every run on the same images.
            run.config.cache.token_folder = run.config.cache.token_folder or str(sweep.out / "tokens")
        run = runs.setdefault(_get_identity_key(run), run)
        if any(other is not run and other.name == run.name for other in runs.values()):
            raise InputError(f"two runs would both be named {run.name}; relabel their choices")
        return run

    for cell in map(dict, product(*axes)):
        add_run(sweep.stages[-1], cell)
    return sorted(runs.values(), key=lambda run: (sweep.stages.index(run.stage), run.depth))


def _find_parent_cells(sweep: Sweep, cell: Cell) -> Iterator[tuple[str, Cell]]:
    """Yield the parent cells of `cell`, each with the config field that refers to it.

    A choice refers to another cell when its `teacher` or `init_from` is a preceding label of the same axis.
    """
    for (axis, choices), chosen in zip(sweep.grid.items(), cell, strict=True):
        labels = list(choices)
        for name in ("teacher", "init_from"):
            label = _select_stage_values(cell[chosen], "fusion").get(name)
            if label not in labels or axis.removeprefix("fusion.") == name:
                continue
            if labels.index(label) >= labels.index(chosen.removeprefix(f"{axis}=")):
                raise InputError(f"{chosen} has {name} {label}, so {label} must come before it")
            other = (f"{axis}={label}", choices[label])
            yield name, dict(other if item[0] == chosen else item for item in cell.items())


def _needs_indicator(values: Values) -> bool:
    """Return whether the sweep must train an indicator. A finished `init_from` run may have one."""
    relevant_fields = ["preset", "host", "mode", "indicator", "vit_indicator"]
    parent = resolve_model_name(str(values.get("init_from")))
    is_saved = Path(parent, MODEL_FILE_NAME).exists()
    if parent == str(pretrained.DIRECTORY) or (is_saved and read_parent_meta_model(parent).indicator):
        relevant_fields.append("init_from")
    config = _resolve_config("fusion", {name: x for name, x in values.items() if name in relevant_fields})
    return isinstance(config, FusionConfig) and config.model.needs_indicator and not config.indicator


def _resolve_config(stage: str, values: Values, parent: PlannedRun | None = None) -> SegmentingConfig:
    if parent is None or not isinstance(parent.config, FusionConfig):
        return load_config(STAGES[stage].config_class, stage, [{name: x} for name, x in values.items()])
    # The `parent` run has no saved model yet, so take the host's config values from its config.
    inherited = get_inheritable_values(parent.config.model)
    config = _resolve_config(stage, inherited | values | {"init_from": None})
    return replace(cast(FusionConfig, config), init_from=parent.config.out)


def _merge_cell(sweep: Sweep, stage: str, cell: Cell) -> Values:
    values, choice_by_field = _select_stage_values(sweep.shared_values, stage), dict[str, str]()
    for choice, overrides in cell.items():
        for name, value in _select_stage_values(overrides, stage).items():
            subject = "the length" if name in ("steps", "epochs") else name
            if (other := choice_by_field.setdefault(subject, choice)) != choice:
                raise InputError(f"{other} and {choice} both set {subject}; set it in only one axis")
            values.pop(name, None)  # The order decides between `steps` and `epochs`.
            values[name] = value
    return values


def _select_stage_values(values: Values, stage: str) -> Values:
    if stage == "indicator":  # Without a stage prefix, `init_from` applies only to fusion.
        values = {name: x for name, x in values.items() if name != "init_from"}
    config_fields = get_config_fields(STAGES[stage].config_class)
    return {name: x for name, x in select_for_stage(values, stage).items() if name in config_fields}


def _validate_field_names(values: Values) -> None:
    known_names = {
        f"{prefix}{name}"
        for stage in SEGMENTING_STAGES
        for name in get_config_fields(STAGES[stage].config_class)
        for prefix in ("", f"{stage}.")
    }
    for name, value in values.items():
        is_empty_section = value is None and any(other.startswith(f"{name}.") for other in known_names)
        if (field_name := name.rpartition(".")[2]) in get_registries(FusionConfig):
            # Report an unknown plug-in first, since it is the cause of its unknown config fields.
            validate_overrides(FusionConfig, {field_name: value})
        if name not in known_names and not is_empty_section:
            hint = "see the trainers' --help"
            raise InputError(format_unknown_name("config field", name, known_names, hint=hint))
        if field_name == "out":
            raise InputError(f"{name} cannot be set: the sweep names its runs' directories")


def _get_identity_key(run: PlannedRun) -> str:
    values = to_values(run.config)
    paths = {*get_input_fields(), "data.val"}
    inputs = [(name, value) for name, value in flatten_values(values) if name in paths]
    return repr((run.stage, select_result_values(values), inputs))


def _format_label(choices: list[str]) -> str:
    label = re.sub(r"[/\x00-\x1f]", "_", ",".join(choices)) or "run"
    if len(encoded := label.encode()) <= 200:  # A file name is limited to 255 bytes.
        return label
    return f"{encoded[:191].decode(errors='ignore')}-{zlib.crc32(encoded):08x}"
