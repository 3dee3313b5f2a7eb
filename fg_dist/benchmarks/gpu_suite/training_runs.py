"""The sections whose results are scores. Each consists of sweeps, which run concurrently on the GPU."""

from pathlib import Path
from typing import Any

import yaml

from fg_dist.benchmarks.gpu_suite.context import SuiteContext
from fg_dist.engine.metric_logger import read_metrics
from fg_dist.evaluation.summary import COLUMNS, format_score
from fg_dist.experiments.sweep.grid import expand_grid
from fg_dist.experiments.sweep.spec import read_sweep
from fg_dist.run_directory.metadata import read_results
from fg_dist.utils.formatting import format_text_table
from fg_dist.utils.storage import write_text

_PAPER = {"preset": "voc", "indicator.steps": 2066, "fusion.steps": 12_000}
"""The indicator's steps are the paper's 100 epochs of VOC 2012's 10,582 images, for any data."""

SWEEPS: dict[str, dict[str, dict[str, Any]]] = {
    "fast": {"fast": {"settings": {"preset": "fast"}}},
    "paper": {
        "paper": {"settings": _PAPER},
        "paper-no-warm-start": {"settings": _PAPER | {"loss.warm_start": 0}, "stages": ["indicator"]},
        "paper-no-indicator": {"settings": _PAPER | {"mode": "none"}},
    },
}
"""The sweeps of each section, by name."""


def run_training(context: SuiteContext, name: str, sweep: dict[str, Any], train: Path, val: Path) -> None:
    """Run or resume one sweep, and record the scores of its runs."""
    values = sweep["settings"] | context.overrides | {"data.train": str(train), "data.val": str(val)}
    values |= {"indicator.steps": 2, "fusion.steps": 2} if context.overrides else {}
    values["allow_collapsed_indicator"] = True  # A collapse is one of the results.
    content = sweep | {"out": str(context.output_directory / name), "settings": values, "processes": 1}
    write_text(path := context.output_directory / f"{name}.yaml", yaml.safe_dump(content, sort_keys=False))
    has_passed = context.run_python(name, ["-m", "fg_dist", "sweep", path])
    runs = {run.stage: _summarize_run(run.directory) for run in expand_grid(read_sweep(path))}
    context.record_result(name, has_passed=has_passed, runs=runs)


def format_scores(results: dict[str, dict[str, Any]]) -> str:
    rows = []
    for name, result in results.items():
        for stage, run in result.get("runs", {}).items():
            scores = (format_score(run["val"].get(key)) for key in COLUMNS)
            note = "collapsed" if run["collapsed"] else ""
            rows.append([f"{name}, {stage}", str(run["steps"]), *scores, note])
    return format_text_table([["", "steps", *COLUMNS.values(), ""], *rows]) if rows else ""


def _summarize_run(directory: Path) -> dict[str, Any]:
    """Return a run's final scores, if it has finished, and those of its validations."""
    results, metrics = read_results(directory) or {}, read_metrics(directory)
    val = results.get("val", {})
    return {
        "steps": metrics[-1]["step"] if metrics else 0,
        "collapsed": results.get("collapsed"),
        "val": {key: val[key] for key in (*COLUMNS, "images", "sources", "baselines") if key in val},
        "validations": [line for line in metrics if "val/mbo_i" in line],
    }
