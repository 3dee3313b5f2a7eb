"""Logging a run's scalars and images, to `metrics.jsonl` and to the trackers."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from PIL import Image

from fg_dist.config.schema import flatten_values, to_values
from fg_dist.engine.config import LoopConfig
from fg_dist.engine.trackers import TRACKERS, RunStatus, Tracker
from fg_dist.utils.distributed import run_on_main_rank
from fg_dist.utils.errors import InputError, format_one_line
from fg_dist.utils.storage import write_text
from fg_dist.utils.version import get_code_version

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"


def read_metric_lines(run_directory: Path) -> list[str]:
    """Return the complete lines. A killed job may leave a partial one after the last newline."""
    path = run_directory / METRICS
    return path.read_text().split("\n")[:-1] if path.exists() else []


def read_metrics(run_directory: Path) -> list[dict[str, Any]]:
    """Return the values of each step that has been logged so far."""
    try:
        return [{**x, "step": int(x["step"])} for x in map(json.loads, read_metric_lines(run_directory))]
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        path = run_directory / METRICS
        raise InputError(f"{path} is corrupt: each line must be a JSON object with a step") from error


class MetricLogger:
    """Logs a run's metrics. Every rank makes each call; rank 0 writes, and all ranks raise if that fails.

    Scalars are flushed as they are logged, so the logs never lag behind a checkpoint. Exiting the context
    reports the run's status to the trackers. That is not a collective, so it is safe after an error.
    """

    def __init__(self, config: LoopConfig, *, start: int) -> None:
        """`start` is the number of completed steps."""
        self.config, self.start = config, start
        self.path = Path(config.out, METRICS)
        self._trackers: dict[str, Tracker] = {}
        self._first_line_values: dict[str, str] = {}

    def __enter__(self) -> Self:
        try:
            run_on_main_rank(self._start_logs)
        except BaseException:
            self._finish_trackers("failed")
            raise
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        # An exception that is not an `Exception`, such as `KeyboardInterrupt`, is a stop request.
        is_failure = isinstance(error, Exception)
        self._finish_trackers("failed" if is_failure else "stopped" if error else "finished")

    def log_scalars(self, step: int, values: dict[str, float]) -> None:
        """Log `values`. The trackers show a name without a group, such as `val/`, under `train/`."""
        # JSON cannot represent the infinite gradient norm of a step that fp16 skips.
        values = {name: x for name, x in values.items() if math.isfinite(x)}
        grouped = {name if "/" in name else f"train/{name}": x for name, x in values.items()}

        def write_logs() -> None:
            with self._wrap_errors(METRICS), self.path.open("a") as file:
                print(json.dumps({"step": step, **values, **self._first_line_values}), file=file)
            self._first_line_values = {}
            for name, tracker in self._trackers.items():
                with self._wrap_errors(name):
                    tracker.log_scalars(step, grouped)

        run_on_main_rank(write_logs)

    def log_image(self, step: int, draw: Callable[[], Image.Image | None]) -> None:
        def write_logs() -> None:
            if image := draw():
                for name, tracker in self._trackers.items():
                    with self._wrap_errors(name):
                        tracker.log_image(step, image)

        run_on_main_rank(write_logs)

    def _start_logs(self) -> None:
        # The steps after `start` are about to run again.
        kept_lines = [line for line in read_metrics(self.path.parent) if line["step"] <= self.start]
        with self._wrap_errors(METRICS):
            write_text(self.path, "".join(f"{json.dumps(line)}\n" for line in kept_lines))
        self._first_line_values = {"version": get_code_version()}
        config_values = self._first_line_values | dict(flatten_values(to_values(self.config)))
        for name in dict.fromkeys(["tensorboard", *self.config.log_with]):
            with self._wrap_errors(name):
                self._trackers[name] = TRACKERS[name](self.path.parent, config_values, self.start)

    def _finish_trackers(self, status: RunStatus) -> None:
        for name, tracker in self._trackers.items():
            try:
                tracker.finish(status)
            except Exception as error:  # Raising would mask the run's error, or block the other ranks.
                reason = format_one_line(error)
                log.warning("log_with %s could not record the status '%s': %s", name, status, reason)

    @contextmanager
    def _wrap_errors(self, name: str) -> Iterator[None]:
        """Raise any error as an `InputError`. `name` is `METRICS` or a tracker's name."""
        try:
            yield
        except Exception as error:  # Each service raises different types for login and network errors.
            if isinstance(error, OSError) and error.errno:
                path = error.filename or self.path.with_name(name)
                raise InputError(f"cannot write the logs to {path}: {error.strerror}") from error
            if name not in self.config.log_with:
                raise
            raise InputError(f"log_with {name} failed: {format_one_line(error)}") from error
