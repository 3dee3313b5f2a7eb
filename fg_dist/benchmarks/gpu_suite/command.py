"""Running the sections in order of importance, until the deadline."""

import math
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from accelerate.utils import patch_environment

from data_shards.manifest import find_splits
from data_shards.sources import directory_source, voc
from data_shards.writer import pack
from fg_dist.autotune.cache import DIRECTORY_VARIABLE
from fg_dist.benchmarks import measure
from fg_dist.benchmarks.command import format_table
from fg_dist.benchmarks.gpu_suite import checks, training_runs
from fg_dist.benchmarks.gpu_suite.context import RESULTS, SuiteContext
from fg_dist.benchmarks.timing_lock import hold_shared_lock, release_lock
from fg_dist.config.schema import format_unknown_name
from fg_dist.profiling import synthetic_inputs
from fg_dist.utils.errors import InputError
from fg_dist.utils.locks import acquire_lock_or_raise

SECTIONS = ("tests", "doctor", "throughput", *training_runs.SWEEPS)
MAX_TIMED_IMAGES = 1024

_MARKER = ".bench-gpu"
_TINY_OVERRIDES = {"backbone.name": "test_vit", "image_size": 64, "views.size": 48, "batch_size": 4}
_TINY_OVERRIDES |= {"clusters.test_size": 64, "head.projector_width": 32, "head.width": 32}


def run_gpu_suite(
    sections: Sequence[str], output_directory: Path, data: Path | None, *, minutes: float, is_tiny: bool
) -> None:
    for name in sections:
        if name not in SECTIONS:
            hint = f"use {', '.join(SECTIONS)}"
            raise InputError(format_unknown_name("section", name, SECTIONS, hint=hint))
    if not 0 < minutes < math.inf:
        raise InputError(f"--minutes must be above 0; got {minutes}")
    if not (machine := measure.describe_machine())["gpu"] and not is_tiny:
        raise InputError("this machine has no GPU; pass --tiny to test the suite on a CPU")
    if data and not (data / "VOCdevkit").is_dir():
        raise InputError(f"--data {data} must contain the directory VOCdevkit")
    if not (output_directory / _MARKER).exists() and any(output_directory.glob("*")):
        raise InputError(f"--out {output_directory} holds files that bench-gpu did not write; choose another")
    (output_directory := output_directory.absolute()).mkdir(parents=True, exist_ok=True)
    (output_directory / _MARKER).touch()

    with (
        acquire_lock_or_raise(output_directory / ".lock", f"another bench-gpu is using {output_directory}"),
        tempfile.TemporaryDirectory() as scratch,
        # Many processes compile at once. Their checks are timed under that load, so they are not kept.
        patch_environment(torchinductor_compile_threads=1, **{DIRECTORY_VARIABLE: Path(scratch, "autotune")}),
    ):
        overrides: dict[str, Any] = {}
        if is_tiny:
            weights = synthetic_inputs.save_random_weights(output_directory, "test_vit")
            overrides = _TINY_OVERRIDES | {"backbone.weights": str(weights)}
        context = SuiteContext(output_directory, Path(scratch), machine, overrides)
        has_ended = threading.Event()
        threading.Thread(target=_enforce_deadline, args=(context, has_ended, 60 * minutes)).start()
        try:
            _run_sections(context, sections or SECTIONS, data)
        finally:
            has_ended.set()
    _print_summary(context)
    if failed := [name for name, x in context.results.items() if x["outcome"] not in ("passed", "skipped")]:
        raise InputError(f"sections did not pass: {', '.join(failed)}; see {output_directory / RESULTS}")


def _run_sections(context: SuiteContext, sections: Sequence[str], data_directory: Path | None) -> None:
    splits = _pack_data(data_directory, context.output_directory / "shards") if data_directory else {}
    untimed: list[Callable[[], None]] = [partial(checks.run_tests, context)] if "tests" in sections else []
    if "doctor" in sections:
        untimed += [partial(checks.run_doctor, context, engine) for engine in ("ddp", "zero2")]

    def run_untimed() -> None:
        try:
            _run_in_parallel(untimed)
        finally:
            release_lock(context.scratch_directory)

    hold_shared_lock(context.scratch_directory)  # The benchmarks compile meanwhile, but are timed afterwards.
    timed = [partial(checks.run_throughput, context, splits.get("timed"))] if "throughput" in sections else []
    _run_in_parallel([run_untimed, *timed])

    sweeps = {name: x for section in sections for name, x in training_runs.SWEEPS.get(section, {}).items()}
    if not splits:
        for name in sweeps:
            context.record_result(name, has_passed=None, reason="it needs --data")
        return
    run_sweep = partial(training_runs.run_training, context, train=splits["train"], val=splits["val"])
    _run_in_parallel([partial(run_sweep, name, sweep) for name, sweep in sweeps.items()])


def _pack_data(data_directory: Path, shards: Path) -> dict[str, Path]:
    """Return the splits to train on, to score and to time the loader on."""
    voc_shards, coco_shards, coco_images = shards / "voc", shards / "coco", data_directory / "coco/train2017"
    if not find_splits(voc_shards):
        pack(voc.list_splits(data_directory / "VOCdevkit"), voc_shards, source="voc")
    if coco_images.is_dir() and not find_splits(coco_shards):
        records = directory_source.list_splits(coco_images)["train"][:MAX_TIMED_IMAGES]
        pack({"train": records}, coco_shards, source="folder")
    return {
        "train": voc_shards / ("trainaug" if (voc_shards / "trainaug").exists() else "train"),
        "val": voc_shards / "val",
        "timed": coco_shards / "train" if coco_images.is_dir() else voc_shards / "val",
    }


def _run_in_parallel(calls: Sequence[Callable[[], None]]) -> None:
    with ThreadPoolExecutor(max(1, len(calls))) as pool:
        for future in [pool.submit(call) for call in calls]:
            future.result()


def _enforce_deadline(context: SuiteContext, has_ended: threading.Event, timeout: float) -> None:
    """Kill every subprocess after `timeout` seconds. A repeated command resumes the training runs."""
    while not has_ended.wait(0.2 if context.is_expired else timeout):
        context.is_expired = True
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _print_summary(context: SuiteContext) -> None:
    results = context.results
    for test, traceback in results.get("tests", {}).get("failures", {}).items():
        print(f"FAILED {test}\n{traceback}\n")
    if rows := [result["row"] for result in results.values() if "row" in result]:
        print(format_table(rows, context.machine))
    print(training_runs.format_scores(results))
    for name, result in results.items():
        counts = (f"{count} {outcome}" for outcome, count in result.get("counts", {}).items())
        print(f"{name}: {result['outcome']}", *counts, sep=", ")
