"""Checks with injected faults. A check's subprocess must be able to import its class."""

import os
import signal
import time
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from fg_dist.autotune.checks import MismatchError
from fg_dist.engine.cuda_graphs import CudaGraphRunner
from fg_dist.training.step_check import StepGraphCheck


class ScriptedCheck(NamedTuple):
    """Each candidate is named after its behaviour, or after its time in milliseconds."""

    candidates: tuple
    call_log: str
    label: str = "Scripted check"

    def get_cache_key(self):
        return repr(self.candidates)

    def create_benchmark(self, batch_size, device):
        def run_candidate(name):
            with Path(self.call_log).open("a") as file:
                print(name, file=file)
            if name == "crash":
                os.abort()
            if name == "hang":
                signal.alarm(min(signal.alarm(0), 1))  # Shorten the timeout, if there is one.
                time.sleep(1000)
            if name == "wrong":
                raise MismatchError("is wrong")
            return float(name)

        return run_candidate


class CrashingStepGraphCheck(StepGraphCheck):
    """Aborts its process after capturing the whole step."""

    def create_benchmark(self, batch_size, device):
        patch_step_capture(lambda _: os.abort()).start()
        return super().create_benchmark(batch_size, device)


def patch_step_capture(inject_fault):
    """Return a patcher that calls `inject_fault` on each graph of a whole step, after its capture."""

    def record_graph(runner, recording, record=CudaGraphRunner._record_graph):
        record(runner, recording)
        if runner.name == "The step":
            inject_fault(recording.graph)

    return patch.object(CudaGraphRunner, "_record_graph", record_graph)
