"""The state that all sections share: the inputs, the deadline and the results file."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fg_dist.utils.storage import read_json, write_text

log = logging.getLogger(__name__)

RESULTS = "results.json"


@dataclass
class SuiteContext:
    output_directory: Path
    scratch_directory: Path
    machine: dict[str, Any]
    overrides: dict[str, Any]
    """The trainers' config values under `--tiny`, or else empty."""
    results: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each has an `outcome`: `passed`, `failed`, `skipped` or `timed out`."""
    is_expired: bool = False
    start_time: float = field(default_factory=time.monotonic)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def record_result(self, name: str, *, has_passed: bool | None, **values: Any) -> None:
        """Rewrite the results file. `has_passed` is None for a section that was skipped."""
        failure = "timed out" if self.is_expired else "failed"
        outcome = {True: "passed", False: failure, None: "skipped"}[has_passed]
        seconds = round(time.monotonic() - self.start_time)
        with self._lock:
            self.results[name] = {"outcome": outcome, "finished_after_seconds": seconds, **values}
            # A previous command may have run other sections.
            path = self.output_directory / RESULTS
            previous = read_json(path, dict[str, dict[str, Any]])["results"] if path.exists() else {}
            content = {"machine": self.machine, "results": previous | self.results}
            write_text(path, json.dumps(content, indent=2))
        log.info("%s: %s, after %d s", name, outcome, seconds)

    def run_python(self, name: str, arguments: Sequence[object], **environment: str) -> bool:
        """Run Python with its output in `name`.log, and return whether it succeeded."""
        if self.is_expired:
            return False
        with self.get_log_path(name).open("wb") as file:
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.run(command, env=os.environ | environment, stdout=file, stderr=file)
        return process.returncode == 0

    def get_log_path(self, name: str) -> Path:
        return self.output_directory / f"{name}.log"
