"""The sections that test the GPU path, and the one that times it."""

import json
from collections import Counter
from pathlib import Path

import torch
from joblib import cpu_count

from fg_dist.benchmarks.command import TRAINERS, measure_rows
from fg_dist.benchmarks.gpu_suite import pytest_plugin
from fg_dist.benchmarks.gpu_suite.context import SuiteContext
from fg_dist.benchmarks.measure import Options
from fg_dist.experiments.sweep.local import get_accelerate_arguments
from fg_dist.experiments.sweep.spec import LAUNCH_DIRECTORY

TESTS = LAUNCH_DIRECTORY.parent / "tests"
MAX_TEST_PROCESSES, TEST_TIMEOUT_SECONDS = 8, 400
GIB_PER_BENCHMARK = 4.5
"""The mean GPU memory that a benchmark holds while it waits for its timing."""


def run_tests(context: SuiteContext) -> None:
    if not (TESTS / "conftest.py").exists():
        context.record_result("tests", has_passed=None, reason="the tests are only in a checkout")
        return
    (report := context.output_directory / "tests.jsonl").write_text("")
    process_count = min(MAX_TEST_PROCESSES, cpu_count() // 2)
    # Collecting the other files would import packages that a GPU image lacks.
    files = [str(path) for path in sorted(TESTS.rglob("test_*.py")) if "mark.gpu" in path.read_text()]
    arguments = ["-m", "pytest", *files, "-m", "gpu", "-q", "--tb=short", "-p", pytest_plugin.__name__]
    arguments += [f"--numprocesses={process_count if process_count > 1 else 0}"]
    arguments += [f"--timeout={TEST_TIMEOUT_SECONDS}"]
    environment = {"OMP_NUM_THREADS": "1", "LOKY_MAX_CPU_COUNT": "2"}
    environment[pytest_plugin.REPORT_VARIABLE] = str(report)
    has_passed = context.run_python("tests", arguments, **environment)
    rows = list(map(json.loads, report.read_text().splitlines()))
    failures = {row["test"]: row["traceback"] for row in rows if row["outcome"] == "failed"}
    counts = Counter(row["outcome"] for row in rows)
    context.record_result("tests", has_passed=has_passed, counts=counts, failures=failures)


def run_doctor(context: SuiteContext, engine: str) -> None:
    """Train both stages for a few steps on all GPUs."""
    arguments = get_accelerate_arguments(engine, max(1, torch.cuda.device_count()))
    arguments += [str(LAUNCH_DIRECTORY / "doctor.py"), f"--out={context.scratch_directory}"]
    # The other sections use the cores and the shared memory meanwhile.
    arguments += [f"--set={name}={value}" for name, value in ({"workers": "2"} | context.overrides).items()]
    has_passed = context.run_python(name := f"doctor-{engine}", arguments)
    context.record_result(name, has_passed=has_passed, log=str(context.get_log_path(name)))


def run_throughput(context: SuiteContext, images: Path | None) -> None:
    """Compile the benchmarks in parallel, and then time them one at a time."""
    names = [name for name in TRAINERS if name.endswith("-bf16") == context.machine["bf16"]]
    names = [names[-1], "kernel"] if context.overrides else [*names, "segment", "kernel", "clustering"]
    data = str(images) if images else None
    options = Options(context.scratch_directory, data, 3, context.overrides, profile=True)
    memory_gib = torch.cuda.mem_get_info()[1] / 2**30 if context.machine["gpu"] else 2 * GIB_PER_BENCHMARK
    process_count = max(1, min(int(memory_gib / GIB_PER_BENCHMARK), cpu_count() + 1))
    for row in measure_rows(names, options, context.machine, process_count=process_count):
        name = f"bench {row['name']} {row.get('shape', '')}".strip()
        context.record_result(name, has_passed=None if "skipped" in row else "error" not in row, row=row)
        if context.is_expired:
            break
