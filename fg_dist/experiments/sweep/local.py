"""A sweep on this machine: one run after another, each on all of its GPUs."""

import logging
import os
import signal
import subprocess
import sys

import torch

from fg_dist.engine.hardware import is_cpu_only
from fg_dist.experiments.sweep.grid import PlannedRun
from fg_dist.experiments.sweep.spec import LAUNCH_DIRECTORY, Sweep
from fg_dist.experiments.sweep.status import LOCAL, SweepStatus
from fg_dist.utils.signals import STOP_SIGNALS

log = logging.getLogger(__name__)


def run_locally(sweep: Sweep, runs: list[PlannedRun], status: SweepStatus) -> None:
    """Train the remaining runs in order. A failed run blocks only those that depend on it."""
    for index, run in enumerate(runs):
        has_unfinished_parent = any(status.get_state(x) != "finished" for x in run.parents.values())
        if not status.needs_training(run) or has_unfinished_parent:
            continue
        log.info("%d/%d %s", index + 1, len(runs), run.name)
        run.write_config(sweep)
        status.record_jobs({run: None})
        script = [str(run.script_path), f"--config={run.get_config_path(sweep)}"]
        if not _run_trainer([sys.executable, *_get_launcher_arguments(sweep), *script]):
            status.record_jobs({run: LOCAL})


def _get_launcher_arguments(sweep: Sweep) -> list[str]:
    process_count = sweep.processes or (1 if is_cpu_only() else torch.cuda.device_count())
    if process_count == 1 and sweep.engine == "ddp":
        return []  # A launcher would only add seconds.
    return [*get_accelerate_arguments(sweep.engine, process_count), "--quiet"]


def get_accelerate_arguments(engine: str, process_count: int) -> list[str]:
    """Return Python's arguments for launching `process_count` local ranks under `engine`."""
    launcher = ["-m", "accelerate.commands.launch", f"--config_file={LAUNCH_DIRECTORY}/engines/{engine}.yaml"]
    return [*launcher, f"--num_processes={process_count}", "--main_process_port=0"]


def _run_trainer(command: list[str]) -> bool:
    """Run a trainer, and return whether it succeeded.

    A stop signal is forwarded to the trainer, and ends the sweep once the run has saved.
    """
    received_signals = []

    def forward_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        process.terminate()

    with subprocess.Popen(command, stdout=2) as process:  # Standard output is kept for the status table.
        handlers = {number: signal.signal(number, forward_signal) for number in STOP_SIGNALS}
        try:
            process.wait()
        finally:
            for signal_number, handler in handlers.items():
                signal.signal(signal_number, handler)
    if received_signals or process.returncode == os.EX_TEMPFAIL:
        raise SystemExit(os.EX_TEMPFAIL)
    return process.returncode == 0
