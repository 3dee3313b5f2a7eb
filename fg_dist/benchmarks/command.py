"""Selecting benchmarks, running each in a separate process, and printing the results."""

import json
import logging
import math
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from data_shards.reader import Split
from fg_dist.benchmarks import measure, microbenchmarks, quality
from fg_dist.benchmarks.measure import Measurement, Options
from fg_dist.benchmarks.processes import Job, run_in_new_process
from fg_dist.benchmarks.trainers import TrainerBenchmark
from fg_dist.config.schema import Values, format_unknown_name
from fg_dist.engine.hardware import get_cores_per_rank
from fg_dist.evaluation.protocols import require_scorable
from fg_dist.layers.backbone import find_cached_weights
from fg_dist.models import zero_shot
from fg_dist.training.stages import SEGMENTING_STAGES, parse_overrides, resolve_stage
from fg_dist.utils.errors import InputError
from fg_dist.utils.formatting import format_text_table
from fg_dist.utils.launcher import get_launched_world_size, is_main_process
from fg_dist.utils.storage import OutputDirectory

log = logging.getLogger(__name__)

Row = dict[str, Any]

TRAINERS = {
    f"{name}{suffix}": replace(benchmark, precision=precision)
    for suffix, precision in {"": "auto", "-bf16": "bf16"}.items()
    for name, benchmark in {
        "indicator": TrainerBenchmark("indicator"),
        "fusion": TrainerBenchmark("fusion"),
        "fusion-cached": TrainerBenchmark("fusion", cache="disk"),
        "fast-indicator": TrainerBenchmark("indicator", preset="fast"),
        "fast-fusion": TrainerBenchmark("fusion", preset="fast"),
        "fast-cached": TrainerBenchmark("fusion", cache="memory", preset="fast"),
    }.items()
}
_CPU_BATCH_SIZES = {"slot_attention": 4, "slash": 4, "slate": 4, "dinosaur": 8, "spot": 8}
_CPU_BATCH_SIZES |= {"slot_diffusion": 2, "lsd": 2}
HOST_TRAINERS = {
    host: TrainerBenchmark("fusion", cache="disk", host=host, cpu_batch_size=batch_size)
    for host, batch_size in _CPU_BATCH_SIZES.items()
}
"""The paper's hosts, at their published sizes. They are slow, so they run only if named."""
MICROBENCHMARKS = {
    "loader": microbenchmarks.benchmark_loader,
    "eval": microbenchmarks.benchmark_metrics,
    "segment": microbenchmarks.benchmark_segment,
}
KERNEL_SHAPES: list[Any] = [(64, 196, 7, 256, "gru"), (1024, 196, 2, 256, "add"), (64, 784, 11, 128, "gru")]
DEFAULT_NAMES = [*TRAINERS, *MICROBENCHMARKS, "clustering", "kernel"]
NAMES = [*DEFAULT_NAMES, *HOST_TRAINERS]
CLUSTERING_GRID_SIZES = (16, 32)

_COLUMNS = {
    "median": ("images/s", ".2f"),
    "low": ("low", ".2f"),
    "high": ("high", ".2f"),
    "ratio": ("ratio", ".2f"),
    "step_alone": ("step alone", ".2f"),
    "peak_gib": ("peak GiB", ".2f"),
    "gflop_per_image": ("GFLOP/image", ".1f"),
    "matmul_share": ("of matmul", ".0%"),
    "data_wait": ("data wait", ".1%"),
    "operations": ("operations", "d"),
    "launches": ("launches", ".0f"),
    "synchronizations": ("syncs", ".2g"),
}


class _RowPlan(NamedTuple):
    name: str
    jobs: list[Job]
    """Each returns the measurements of some of the row's variants."""
    notes: dict[str, str]


def run_benchmarks(args: Namespace) -> None:
    for name in args.names:
        if name not in NAMES:
            raise InputError(format_unknown_name("benchmark", name, NAMES, hint=f"use {', '.join(NAMES)}"))
    if args.repeats < 1:
        raise InputError(f"--repeats must be at least 1; got {args.repeats}")
    overrides = _parse_valid_overrides(args.set)
    if args.data:
        Split(args.data)
    with tempfile.TemporaryDirectory() as directory:
        options = Options(Path(directory), args.data, args.repeats, overrides, args.profile)
        machine = measure.describe_machine()
        if get_launched_world_size() > 1:
            rows = _measure_scaling(args.names, options)
        else:
            names = args.names or DEFAULT_NAMES
            rows = sorted(measure_rows(names, options, machine), key=lambda row: names.index(row["name"]))
    if rows and args.json:
        print(json.dumps([{**row, "machine": machine} for row in rows], indent=2))
    elif rows:
        print(format_table(rows, machine))
    if failed := [row["name"] for row in rows if "error" in row]:
        raise InputError(f"benchmarks failed: {', '.join(failed)}")


def run_quality(args: Namespace) -> None:
    """Train the default config and then the baseline, each for at most `args.minutes`."""
    if not 0 < args.minutes < math.inf:
        raise InputError(f"--minutes must be above 0; got {args.minutes}")
    if args.plot:
        if args.plot.suffix != ".png" or not args.plot.parent.is_dir():
            raise InputError(f"--plot {args.plot} must be a .png in an existing directory")
        OutputDirectory(args.plot.parent, "bench-quality").require_writable(args.plot.name)
    overrides = _parse_valid_overrides(args.set)
    Split(args.train)
    require_scorable(Split(args.val))
    with tempfile.TemporaryDirectory() as directory:
        options = Options(Path(directory), args.train, 1, overrides)
        jobs = (quality.QualityBenchmark(args.val, 60 * args.minutes, x) for x in (False, True))
        result = quality.compare_curves(*(run_in_new_process(job, options) for job in jobs))
    if args.json:
        print(json.dumps(result | {"machine": measure.describe_machine()}, indent=2))
    else:
        print(quality.format_curves(result))
    if args.plot:
        with OutputDirectory(args.plot.parent, "bench-quality").write_atomically(args.plot.name) as path:
            quality.plot_curves(result["curves"], path)


def _parse_valid_overrides(flags: Sequence[str]) -> Values:
    """Parse `flags`, and raise `InputError` unless both stages accept them."""
    overrides = parse_overrides(flags)
    for stage in SEGMENTING_STAGES:
        resolve_stage(stage, overrides)
    return overrides


def measure_rows(
    names: Sequence[str], options: Options, machine: dict[str, Any], *, process_count: int = 1
) -> Iterator[Row]:
    """Yield each row once it is complete. Up to `process_count` jobs compile at the same time."""
    plans = [plan for name in names for plan in _plan_rows(name, machine)]
    with ThreadPoolExecutor(process_count) as pool:
        # A baseline that is in several rows runs once.
        jobs = dict.fromkeys(job for plan in plans for job in plan.jobs)
        futures = {job: pool.submit(run_in_new_process, job, options) for job in jobs}
        try:
            for _ in chain(as_completed(futures.values()), [None]):
                for plan in [x for x in plans if all(futures[job].done() for job in x.jobs)]:
                    plans.remove(plan)
                    yield _collect_row(plan, [futures[job] for job in plan.jobs])
        finally:
            pool.shutdown(cancel_futures=True)


def _plan_rows(name: str, machine: dict[str, Any]) -> list[_RowPlan]:
    if name == "kernel" and not machine["gpu"]:
        return [_RowPlan(name, [], {"skipped": "it needs a GPU"})]
    if name.endswith("-bf16") and not machine["bf16"]:
        return [_RowPlan(name, [], {"skipped": "this machine has no bf16 instructions"})]
    if name in ("segment", "clustering") and not find_cached_weights(zero_shot.BACKBONE):
        return [_RowPlan(name, [], {"skipped": "it needs real weights; run `fg-dist weights zero-shot`"})]
    if name == "kernel":
        benchmark = microbenchmarks.benchmark_kernel
        jobs = {"×".join(map(str, shape[:3])): partial(benchmark, *shape) for shape in KERNEL_SHAPES}
        return [_RowPlan(name, [job], {"shape": shape}) for shape, job in jobs.items()]
    if name == "clustering":
        jobs = {f"{x}×{x}": partial(microbenchmarks.benchmark_clustering, x) for x in CLUSTERING_GRID_SIZES}
        return [_RowPlan(name, [job], {"shape": shape}) for shape, job in jobs.items()]
    if name in MICROBENCHMARKS:
        return [_RowPlan(name, [MICROBENCHMARKS[name]], {})]
    trainer = (TRAINERS | HOST_TRAINERS)[name]
    precision = trainer.precision.replace("auto", "fp32")
    reference = replace(trainer, precision=precision, cache="none", is_reference=True)
    # A bf16 row runs only where `auto` resolves to bf16.
    return [_RowPlan(name, [replace(trainer, precision="auto"), reference], {})]


def _collect_row(plan: _RowPlan, futures: list[Future[dict[str, Measurement]]]) -> Row:
    variants, notes = dict[str, Measurement](), dict(plan.notes)
    for future in futures:
        try:
            variants |= future.result()
        except Exception as error:  # One failure must not stop the other benchmarks.
            log.error("%s failed", plan.name, exc_info=not isinstance(error, InputError))
            notes["error"] = f"{type(error).__name__}: {error}"
    log.info("Timed %s", plan.name)
    return _build_row(plan.name, variants, **notes)


def _measure_scaling(names: list[str], options: Options) -> list[Row]:
    """Compare all of the launcher's processes with a single one, at the same global batch size.

    Only rank 0 returns a row.
    """
    name, *others = names or ["indicator"]
    if others or name not in TRAINERS:
        raise InputError(f"with several processes, expected one of {', '.join(TRAINERS)}; got {names}")
    trainer, is_main = TRAINERS[name], is_main_process()
    options = replace(options, overrides={"threads": get_cores_per_rank()} | options.overrides)
    # The other ranks wait for rank 0.
    single_process = run_in_new_process(trainer, options)["ours"] if is_main else {}
    variants = {"ours": trainer(options)["ours"], "baseline": single_process}
    return [_build_row(name, variants, against="one process")] if is_main else []


def _build_row(name: str, variants: dict[str, Measurement], **notes: str) -> Row:
    throughput, baseline = (variants.get(variant, {}).get("median") for variant in ("ours", "baseline"))
    ratio = throughput and baseline and throughput / baseline
    values = {"ours": throughput, "baseline": baseline, "ratio": ratio, "unit": "images/s"}
    return {"name": name, **values, **notes, "sides": variants}


def format_table(rows: list[Row], machine: dict[str, Any]) -> str:
    variants = [(row, name, variant) for row in rows for name, variant in row["sides"].items()]
    measured_keys = {"ratio", *(key for *_, variant in variants for key in variant)}
    columns = {key: column for key, column in _COLUMNS.items() if key in measured_keys}
    lines = [["", "", *(title for title, _ in columns.values())]]
    for row, name, variant in variants:
        values = variant | ({"ratio": variant["median"] / row["baseline"]} if row["baseline"] else {})
        label = f"{row.get('against', name) if name == 'baseline' else name} {variant.get('precision', '')}"
        cells = (format(values[key], spec) if key in values else "-" for key, (_, spec) in columns.items())
        lines.append([f"{row['name']} {row.get('shape', '')}", label, *cells])
    notes = [f"{x['name']}, {kind}: {x[kind]}" for x in rows for kind in ("skipped", "error") if kind in x]
    notes += [
        f"{row['name']}, {name}: {kernel['share']:.0%} in {kernel['name'][:70]}"
        for row, name, variant in variants
        for kernel in variant.get("top_kernels", [])[:3]
    ]
    hardware = f"{machine['gpu'] or 'No GPU'}; {machine['cores']} cores of {machine['cpu']}"
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return "\n".join([format_text_table(lines, left_aligned=(0, 1)), *notes, hardware, versions])
