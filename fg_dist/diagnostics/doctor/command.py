"""Running the checks in order, on every rank that the launcher started."""

import logging
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate.utils import patch_environment

from data_shards.reader import Split
from fg_dist.autotune.cache import DIRECTORY_VARIABLE
from fg_dist.config.schema import Values
from fg_dist.diagnostics.doctor import system_checks, training
from fg_dist.diagnostics.doctor.check_results import CheckResult, CheckResults, print_check_result
from fg_dist.diagnostics.doctor.training import StageReport
from fg_dist.engine import hardware
from fg_dist.profiling import synthetic_inputs
from fg_dist.training.run import open_trainer
from fg_dist.training.stages import SEGMENTING_STAGES, STAGES, parse_overrides, resolve_stage
from fg_dist.utils.distributed import run_on_main_rank
from fg_dist.utils.errors import InputError, format_one_line

STEP_COUNT, IMAGE_COUNT = 3, 16
NETWORK_TIMEOUT_SECONDS = 120
"""The timeout of the rendezvous and the first all-reduce."""

_DEFAULTS: Values = {"compile": "never", "loss.warm_start": 0, "warm_start": 0, "cache_gib": 0}


def run_doctor(out: Path, data: str | None, flags: Sequence[str]) -> None:
    """Check the job that `flags` describe, with its runs in `out`. Raise `InputError` on a failure."""
    if (device := system_checks.check_device()).status == "FAILED":
        print_check_result("device", device)
        raise InputError("not ready: the device failed its check")
    preset = "small" if hardware.is_cpu_only() else "coco"
    overrides: list[Values] = [_DEFAULTS | {"preset": preset}, parse_overrides(flags)]
    config, fusion_config = (resolve_stage(stage, *overrides) for stage in SEGMENTING_STAGES)
    split = Split(data) if data else None

    results = CheckResults()
    with ExitStack() as stack:
        with _enforce_network_timeout():
            trainer = stack.enter_context(open_trainer(config))
            results.add_result("device", device)
            results.add_result("ranks", system_checks.check_ranks(trainer.context))
        stack.enter_context(_suppress_logs())
        scratch_directory = stack.enter_context(tempfile.TemporaryDirectory())
        # Ignore cached outcomes of kernel checks.
        stack.enter_context(patch_environment(**{DIRECTORY_VARIABLE: Path(scratch_directory, "autotune")}))
        results.add_result("C compiler", system_checks.check_c_compiler(trainer.device))
        results.add_result("torch.compile", system_checks.check_torch_compile(trainer.device))
        results.add_result("weights", system_checks.check_weights(config.model.backbone))
        results.add_result("/dev/shm", system_checks.check_shared_memory(config, trainer))
        if fusion_config.view.crop == "centre":
            # This cache ends with the training, so the step and the loader are timed without it.
            overrides.append({"token_cache": "always", "token_folder": None})
        disk_bytes = 0
        for stage in SEGMENTING_STAGES:
            report = _check_stage(stage, overrides, Path(scratch_directory), split)
            results.add_result(stage, report.stage)
            results.add_result("  its loader", report.loader)
            disk_bytes += report.disk_bytes
        results.add_result("kernels", training.report_kernel_checks(trainer.device))
        results.add_result("disk", run_on_main_rank(lambda: system_checks.check_disk(out, disk_bytes)))

    if failed := results.get_checks("FAILED"):
        raise InputError(f"not ready: {', '.join(failed)} failed")
    if trainer.partition.rank == 0:
        warning_count = len(results.get_checks("warning"))
        print(f"Ready to train, with {warning_count} warning(s)." if warning_count else "Ready to train.")


def _check_stage(stage: str, overrides: list[Values], directory: Path, split: Split | None) -> StageReport:
    """Check one stage. A failure ends all checks, since the other ranks may still be waiting in the stage."""
    try:
        generated = synthetic_inputs.pack_images(directory, IMAGE_COUNT, None)
        data = dict.fromkeys(("train", "val"), str(generated.location))
        fixed = {"out": str(directory / f"{stage}-run"), "steps": STEP_COUNT, "data": data}
        config = synthetic_inputs.resolve_with_random_weights(stage, directory, *overrides, fixed)
        return training.check_training(STAGES[stage].build, config, split or generated)
    except InputError as error:
        print_check_result(stage, CheckResult("FAILED", str(error)))
    except Exception as error:
        hint = "try `--set kernel=reference`, then `--set precision=fp32`, and report the traceback below"
        text = f"{type(error).__name__}: {format_one_line(error)}"
        print_check_result(stage, CheckResult("FAILED", text, hint))
        raise
    raise InputError(f"not ready: {stage} failed")


@contextmanager
def _enforce_network_timeout() -> Iterator[None]:
    """Exit if the block takes too long. A misconfigured network hangs more often than it fails."""

    def exit_on_timeout() -> None:
        text = f"The processes did not connect to each other within {NETWORK_TIMEOUT_SECONDS} s"
        print_check_result("ranks", CheckResult("FAILED", text, system_checks.NETWORK_HINT))
        os._exit(2)

    timer = threading.Timer(NETWORK_TIMEOUT_SECONDS, exit_on_timeout)
    timer.start()
    try:
        yield
    except RuntimeError as error:
        print_check_result("ranks", CheckResult("FAILED", format_one_line(error), system_checks.NETWORK_HINT))
        raise InputError("not ready: the processes cannot reach each other") from error
    finally:
        timer.cancel()


@contextmanager
def _suppress_logs() -> Iterator[None]:
    """Suppress the stages' scores, and their warnings that the random weights have collapsed."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
