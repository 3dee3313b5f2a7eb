"""Measuring mBO^i against wall-clock time, for the default config and the published DINOSAUR recipe."""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from data_shards.reader import Split
from fg_dist.benchmarks.baseline import REFERENCE_OVERRIDES
from fg_dist.benchmarks.measure import Options
from fg_dist.benchmarks.trainers import REFERENCE_STAGES
from fg_dist.config.schema import Values, to_values
from fg_dist.engine.hardware import is_cpu_only
from fg_dist.training.evaluator import VALIDATION_PROBE_COUNT, load_probe_images
from fg_dist.training.run import StageRun, open_stage
from fg_dist.training.stage import Stage
from fg_dist.training.stages import STAGES, resolve_stage
from fg_dist.utils.allocator import keep_freed_memory
from fg_dist.utils.formatting import format_text_table

Curve = list[tuple[float, float]]
"""Pairs of seconds and mBO^i."""

SCORED_IMAGE_COUNT = 50
FIRST_TIME_FRACTION = 1 / 160
"""Scores are taken after this fraction of the time, and then whenever the time has doubled."""


@dataclass(frozen=True)
class QualityBenchmark:
    val: str
    seconds: float
    is_reference: bool

    def __call__(self, options: Options) -> Curve:
        if is_cpu_only() and not self.is_reference:
            keep_freed_memory()
        val, curve, next_seconds = Split(self.val), Curve(), FIRST_TIME_FRACTION * self.seconds
        start_time = time.perf_counter()
        for build, config in self._plan_stages(options):
            with open_stage(build, config) as run, run.prepare_training(), closing(run.run_loop()) as steps:
                run.preemption.release()
                for step in steps:
                    seconds = time.perf_counter() - start_time
                    if seconds < next_seconds and step < run.total_steps:
                        continue
                    curve.append((seconds, _score_model(run, val)))
                    if seconds >= self.seconds:
                        return curve
                    while next_seconds <= seconds:
                        next_seconds = min(2 * next_seconds, self.seconds)
                    start_time = time.perf_counter() - seconds  # Scoring is not counted.
                run.export_model()
        return curve

    def _plan_stages(self, options: Options) -> list[tuple[Callable[[Any], Stage], Any]]:
        defaults = {"preset": "small" if is_cpu_only() else "fast", "data.train": options.data}

        def resolve_config(stage: str, *overrides: Values) -> Any:
            fixed = {"out": tempfile.mkdtemp(dir=options.directory), "eval_every": 0}
            return resolve_stage(stage, defaults, *overrides, fixed)

        indicator = resolve_config("indicator", options.overrides)
        fusion = resolve_config("fusion", options.overrides, {"allow_collapsed_indicator": True})
        if self.is_reference:
            published = {"preset": "voc", "mode": "none", "token_cache": "never", **REFERENCE_OVERRIDES}
            model = {"num_slots": fusion.model.num_slots, "backbone": to_values(fusion.model.backbone)}
            config = resolve_config("fusion", published, model, {"threads": fusion.threads})
            return [(REFERENCE_STAGES["fusion"], config)]
        fusion.indicator = indicator.out  # It has no model yet from which to inherit values.
        return [(STAGES["indicator"].build, indicator), (STAGES["fusion"].build, fusion)]


def _score_model(run: StageRun, val: Split) -> float:
    evaluator = run.stage.evaluator
    images = load_probe_images(run.train_split, evaluator.image_size, VALIDATION_PROBE_COUNT)
    evaluator.get_checkpoint_metadata(images)
    return evaluator.score_sample(val, val.get_spaced_indices(SCORED_IMAGE_COUNT), run.trainer)["mbo_i"]


def compare_curves(curve: Curve, baseline_curve: Curve) -> dict[str, Any]:
    """Return the time at which `curve` reaches the best score of `baseline_curve`."""
    target = max(score for _, score in baseline_curve)
    seconds = next((seconds for seconds, score in curve if score >= target), None)
    return {
        "target_mbo_i": target,
        "ours": seconds,
        "baseline": baseline_curve[-1][0],
        "ratio": seconds and baseline_curve[-1][0] / seconds,
        "unit": "s",
        "curves": {"ours": curve, "baseline": baseline_curve},
    }


def format_curves(result: dict[str, Any]) -> str:
    curves = result["curves"].items()
    rows = [[name, f"{seconds:.0f}", f"{score:.1f}"] for name, curve in curves for seconds, score in curve]
    summary = f"The baseline's best in {result['baseline']:.0f} s is {result['target_mbo_i']:.1f}. "
    summary += f"Ours has that after {result['ours']:.0f} s." if result["ours"] else "Ours stays below that."
    return f"{format_text_table([['', 'seconds', 'mBO^i'], *rows])}\n{summary}"


def plot_curves(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure((6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, label in {"ours": "fg-dist: the indicator, then the host", "baseline": "DINOSAUR"}.items():
        seconds, scores = zip(*curves[name], strict=True)
        axes.semilogx([x / 60 for x in seconds], scores, "o-", label=label)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Minutes of training", ylabel="mBO^i", ylim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=110)
