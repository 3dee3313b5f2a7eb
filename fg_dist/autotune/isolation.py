"""Running a check in a subprocess, so that a crash, a hang or a CUDA error cannot end the caller."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import torch

from fg_dist.autotune.checks import Check, Outcome, measure_candidate
from fg_dist.utils.errors import format_one_line
from fg_dist.utils.launcher import get_environment_without_launcher
from fg_dist.utils.signals import STOP_SIGNALS

TIMEOUT_SECONDS = 300
"""The timeout for each candidate."""


def run_check(
    check: Check, candidates: Sequence[str], batch_size: int, device: torch.device
) -> dict[str, Outcome]:
    """Return the outcomes of the fallback and of `candidates`."""
    fallback, remaining = check.candidates[-1], list(candidates)
    outcomes: dict[str, Outcome] = {}
    while remaining:
        # A fault ends the subprocess, so the candidates after it need a new one.
        outcomes |= _run_subprocess(check, [fallback, *remaining], batch_size, device)
        if fault := outcomes[fallback].fault:
            unchecked = Outcome(fault=f"was not checked, since the check {fault}")
            outcomes = dict.fromkeys(remaining, unchecked) | outcomes
        remaining = [name for name in remaining if name not in outcomes]
    return outcomes


def measure_candidates(
    check: Check, candidates: Sequence[str], batch_size: int, device: torch.device
) -> Iterator[tuple[str, Outcome]]:
    """Yield outcomes up to the first fault, after which the CUDA context may be unusable."""
    get_benchmark = cache(lambda: check.create_benchmark(batch_size, device))
    for name in candidates:
        yield name, (outcome := measure_candidate(lambda name: get_benchmark()(name), name))
        if outcome.fault:
            return


def _run_subprocess(
    check: Check, candidates: Sequence[str], batch_size: int, device: torch.device
) -> dict[str, Outcome]:
    device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    environment = get_environment_without_launcher() | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as directory:
        request, results, output = (Path(directory, name) for name in ("request", "results", "output"))
        results.touch()
        fault = f"timed out after {TIMEOUT_SECONDS} s"
        try:
            request.write_bytes(pickle.dumps((check, candidates, batch_size, device)))
            # Output goes to a file, since a pipe would stay open in the loader workers of a killed check.
            with output.open("wb") as file:
                status = subprocess.run(
                    [sys.executable, "-P", "-m", __name__, request, results, str(TIMEOUT_SECONDS)],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    # The subprocess sets its alarms only after it has imported torch.
                    timeout=TIMEOUT_SECONDS * (1 + len(candidates)),
                ).returncode
            if status != -signal.SIGALRM:
                last_line = output.read_text(errors="replace").strip().rpartition("\n")[2]
                fault = f"crashed with status {status} ({format_one_line(last_line) or 'no output'})"
        except subprocess.TimeoutExpired:
            pass
        except (OSError, pickle.PicklingError, AttributeError) as error:  # The last is for a local class.
            fault = f"cannot start ({format_one_line(error)})"
        rows = map(json.loads, results.read_text().splitlines())
    outcomes = {name: Outcome(*values) for name, *values in rows}
    if len(outcomes) < len(candidates) and not any(outcome.fault for outcome in outcomes.values()):
        outcomes[candidates[len(outcomes)]] = Outcome(fault=fault)
    return outcomes


def main() -> None:
    request, results, timeout = sys.argv[1:]
    signal.alarm(int(timeout))  # Its default action ends the process, also within a CUDA call.
    for signal_number in STOP_SIGNALS:  # A preemption would otherwise be cached as a crash.
        signal.signal(signal_number, signal.SIG_IGN)
    check, candidates, batch_size, device = pickle.loads(Path(request).read_bytes())
    torch.cuda.set_device(device)
    with Path(results).open("w") as file:
        for name, outcome in measure_candidates(check, candidates, batch_size, device):
            print(json.dumps([name, *outcome]), file=file, flush=True)
            signal.alarm(int(timeout))
    os._exit(0)  # Interpreter shutdown takes seconds.


if __name__ == "__main__":
    main()
