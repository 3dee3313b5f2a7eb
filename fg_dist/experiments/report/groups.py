"""Finding runs, and grouping those that differ only in their seed."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_shards.urls import strip_credentials
from fg_dist import pretrained
from fg_dist.config.field_types import PARENT_RUN_FIELDS
from fg_dist.config.schema import get_config_fields, get_default_values, get_registries, validate_overrides
from fg_dist.evaluation.summary import Report, list_caveats
from fg_dist.models import zero_shot
from fg_dist.models.serialization import MODEL_FILE_NAME
from fg_dist.run_directory.metadata import CONFIG, INPUTS, read_config, read_inputs, read_results
from fg_dist.run_directory.resume_checks import select_result_values
from fg_dist.training.stages import SEGMENTING_STAGES, STAGES
from fg_dist.utils.errors import InputError

log = logging.getLogger(__name__)


@dataclass(eq=False)
class FoundRun:
    directory: Path
    config_values: dict[str, Any]
    """The run's config values, keyed by their dotted names."""
    inputs: dict[str, Any]
    results: dict[str, Any] | None
    parents: "dict[str, FoundRun]"
    """The parent runs that were found, by the config field that names each."""

    @property
    def scores(self) -> Report:
        return (self.results or {}).get("val", {})

    @property
    def collapsed(self) -> bool:
        return bool(self.results and self.results.get("collapsed"))

    @property
    def group_key(self) -> str:
        """A key that is equal for runs that differ only in their seeds.

        A parent run that cannot be found is identified by the checksum of its weights.
        """
        inputs = {name: x for name, x in self.inputs.items() if x}
        inputs |= {name: run.group_key for name, run in self.parents.items()}
        return json.dumps([select_result_values(self.config_values) | {"seed": None}, inputs], sort_keys=True)


@dataclass
class Group:
    name: str
    runs: list[FoundRun]

    @property
    def scored_runs(self) -> list[FoundRun]:
        return [run for run in self.runs if run.scores]

    @property
    def notes(self) -> str:
        indicators = [run.parents["indicator"] for run in self.runs if "indicator" in run.parents]
        counts = {
            "collapsed": sum(run.collapsed for run in self.runs),
            "on a collapsed indicator": sum(x.collapsed for x in indicators),
            "unfinished": sum(run.results is None for run in self.runs),
            "not scored": sum(bool(run.results and not run.scores) for run in self.runs),
        }
        notes = [f"{count} of {len(self.runs)} {label}" for label, count in counts.items() if count]
        notes += [] if self.runs[0].inputs["stage"] else ["not trained in these runs"]
        notes += dict.fromkeys(x for run in self.scored_runs for x in list_caveats(run.scores))
        return "; ".join(notes)


def is_standalone_model(path: Path) -> bool:
    """Return whether `path` is an export, `pretrained` or `zero-shot`, which has no run directory."""
    directory = Path(pretrained.resolve_run(path))
    is_zero_shot = str(path) == zero_shot.NAME and not path.exists()
    return is_zero_shot or ((directory / MODEL_FILE_NAME).is_file() and not (directory / INPUTS).exists())


def create_model_group(path: Path, data: str, scores: Report) -> Group:
    """Return the row of a standalone model, with its `scores` on the split `data`."""
    run = FoundRun(path, {"data.val": data}, {"stage": None}, {"val": scores}, {})
    return Group(str(path), [run])


def find_runs(roots: Sequence[Path]) -> list[FoundRun]:
    """Return the indicator and fusion runs at any depth of `roots`."""
    runs: dict[Path, FoundRun] = {}
    for root in roots:
        directories = [x.parent.resolve() for x in sorted(root.rglob(INPUTS)) if x.with_name(CONFIG).exists()]
        found = [run for run in map(_read_run, directories) if run.inputs["stage"] in SEGMENTING_STAGES]
        if not found:
            raise InputError(f"{root} holds no run of the indicator or of fusion")
        runs |= {run.directory: run for run in found}
    for run in runs.values():
        _link_parents(run, list(runs.values()))
    return _remove_duplicates(list(runs.values()))


def group_runs(runs: list[FoundRun], models: Sequence[Group] = ()) -> dict[str, list[Group]]:
    """Group the runs, and return the groups by table title. The standalone `models` join each scored table.

    Runs are in one table only if their training data, scored images and protocol are all the same.
    """
    runs_by_key: dict[str, list[FoundRun]] = {}
    for run in runs:
        runs_by_key.setdefault(run.group_key, []).append(run)
    root = Path(os.path.commonpath([run.directory.parent for run in runs] or [Path()]))
    paths = [[x.directory.relative_to(root).as_posix() for x in members] for members in runs_by_key.values()]

    tables: dict[tuple[Any, ...] | None, list[Group]] = {}
    for name, members in zip(_derive_group_names(paths), runs_by_key.values(), strict=True):
        for key in dict.fromkeys(filter(None, map(_get_scoring_key, members))) or [None]:
            group = Group(name, [run for run in members if _get_scoring_key(run) in (key, None)])
            tables.setdefault(key, []).append(group)
    for key in [x for x in tables if x] or [()] * bool(models):
        tables.setdefault(key, []).extend(models)
    return {f"{index}. {_format_title(groups[0])}": groups for index, groups in enumerate(tables.values(), 1)}


def _read_run(directory: Path) -> FoundRun:
    values, inputs = read_config(directory), read_inputs(directory)
    for name in ("data.train", "data.val"):
        values[name] = values.get(name) and strip_credentials(str(values[name]))
    if inputs["stage"] in SEGMENTING_STAGES:
        config_class = STAGES[inputs["stage"]].config_class
        # Fields that name a plug-in are not validated, so that a report needs no plug-in.
        plain_fields = get_config_fields(config_class).keys() - get_registries(config_class)
        validated = {name: x for name, x in values.items() if name in plain_fields}
        try:  # A config field that did not yet exist when the run started takes its default.
            values = get_default_values(config_class) | values | validate_overrides(config_class, validated)
        except InputError as error:
            raise InputError(f"{directory / CONFIG}: {error}") from error
    return FoundRun(directory, values, inputs, read_results(directory), {})


def _remove_duplicates(runs: list[FoundRun]) -> list[FoundRun]:
    """Drop copies and repeats of a run, which are not extra seeds. The most complete one is kept."""
    kept: dict[str, FoundRun] = {}
    for run in sorted(runs, key=lambda run: (not run.scores, not run.results)):
        identity = [select_result_values(run.config_values), run.inputs, _get_scoring_key(run)]
        if (first := kept.setdefault(json.dumps(identity, sort_keys=True), run)) is not run:
            message = "Counted once: %s has the config, inputs and seed of %s"
            log.warning(message, run.directory, first.directory)
    return [run for run in runs if run in kept.values()]


def _link_parents(run: FoundRun, others: list[FoundRun]) -> None:
    """Fill `run.parents`.

    Saved paths are relative to where training started, so first look for the nearest run whose `out` matches.
    """
    for name in PARENT_RUN_FIELDS:
        if run.inputs.get(name) and (path := run.config_values.get(name)):
            candidates = [x for x in others if Path(x.config_values["out"]) == Path(path) and x is not run]
            if candidates:
                run.parents[name] = max(
                    candidates, key=lambda x: len(os.path.commonpath([x.directory, run.directory]))
                )
            elif Path(path, CONFIG).exists() and Path(path).resolve() != run.directory:
                run.parents[name] = _read_run(Path(path))


def _get_scoring_key(run: FoundRun) -> tuple[Any, ...] | None:
    scores = run.scores
    return (run.inputs["data.train"], scores["data"], scores["protocol"]) if scores else None


def _format_title(group: Group) -> str:
    if not group.scored_runs:
        return "Runs without scores"
    run = group.scored_runs[0]
    train, val = (run.config_values.get(name) or "the built-in scenes" for name in ("data.train", "data.val"))
    count, protocol = run.scores["images"], run.scores["protocol"]
    prefix = f"Trained on {train}; scored" if run.inputs["stage"] else "Scored"
    return f"{prefix} on {count} images of {val}, protocol {protocol}"


def _derive_group_names(paths: list[list[str]]) -> list[str]:
    """Name each group after its first directory, without the seed unless names would then collide."""
    seed_pattern = r",seed=\d+|seed=\d+,|[-_/]seed[=_-]?\d+$"
    short_names = [re.sub(seed_pattern + (r"|[-_]\d+$" if len(x) > 1 else ""), "", x[0]) for x in paths]
    counts = Counter(short_names)
    return [name if counts[name] == 1 else x[0] for name, x in zip(short_names, paths, strict=True)]
