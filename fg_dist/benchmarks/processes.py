"""Running a benchmark in a new process, which inherits no tuning, precision or broken CUDA context."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from fg_dist.benchmarks.measure import Options
from fg_dist.benchmarks.timing_lock import hold_shared_lock
from fg_dist.config.schema import get_registries
from fg_dist.training.fusion.config import FusionConfig
from fg_dist.utils.launcher import get_environment_without_launcher

Job = Callable[[Options], Any]


def run_in_new_process(job: Job, options: Options) -> Any:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _initialize_process, (options,)) as pool:
        return pool.submit(job, options).result()


def _initialize_process(options: Options) -> None:
    os.dup2(2, 1)  # Standard output is for the results alone.
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they do in training.
    for name in os.environ.keys() - get_environment_without_launcher().keys():
        del os.environ[name]
    for name, registry in get_registries(FusionConfig).items():  # Import the plug-ins that `--set` names.
        if ":" in (class_path := str(options.overrides.get(name))):
            registry.add_by_path(class_path)
    hold_shared_lock(options.directory)
