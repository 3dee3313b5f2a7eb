"""Experiment trackers. Each logs all jobs of a run to one dedicated tracker run, never to the caller's."""

__lazy_modules__ = [
    "tensorboard.compat.proto.event_pb2",
    "tensorboard.summary.writer.record_writer",
    "torch.utils.tensorboard",
]

import os
import re
import secrets
import sys
import time
from abc import ABC, abstractmethod
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from fg_dist.engine.config import TrackerName
from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import write_text
from fg_dist.utils.write_errors import attach_path

RunStatus = Literal["finished", "failed", "stopped"]
PROJECT = "fg-dist"


def require_installed(names: list[TrackerName]) -> None:
    for name in names:
        if not find_spec(name):
            raise InputError(f"log_with {name} needs its package: pip install {name}")


class Tracker(ABC):
    @abstractmethod
    def __init__(self, run_directory: Path, config_values: dict[str, Any], start_step: int) -> None:
        """Create or resume the tracker's run, for a job that continues after `start_step`."""

    @abstractmethod
    def log_scalars(self, step: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def log_image(self, step: int, image: Image.Image) -> None: ...

    @abstractmethod
    def finish(self, status: RunStatus) -> None: ...


class TensorBoardTracker(Tracker):
    """Writes synchronously, since the thread of `SummaryWriter` prints a traceback if a write fails."""

    def __init__(self, run_directory: Path, config_values: dict[str, Any], start_step: int) -> None:
        self._path = run_directory / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        self._path.parent.mkdir(exist_ok=True)
        config_text = "\n".join(f"    {name}: {value}" for name, value in config_values.items())
        self._append_events(
            start_step + 1,
            {"file_version": "brain.Event:2"},
            # TensorBoard discards the events that previous jobs logged from this step on.
            {"session_log": SessionLog(status=SessionLog.START)},
            {"summary": summary.text("settings", config_text)},
        )

    def log_scalars(self, step: int, values: dict[str, float]) -> None:
        self._append_events(step, *({"summary": summary.scalar(name, x)} for name, x in values.items()))

    def log_image(self, step: int, image: Image.Image) -> None:
        self._append_events(step, {"summary": summary.image("masks", np.asarray(image), dataformats="HWC")})

    def finish(self, status: RunStatus) -> None:
        """Do nothing, since event files record no status."""

    def _append_events(self, step: int, *event_fields: dict[str, Any]) -> None:
        with attach_path(self._path), self._path.open("ab") as file:
            for fields in event_fields:
                event = Event(wall_time=time.time(), step=step, **fields)
                RecordWriter(file).write(event.SerializeToString())


class WandbTracker(Tracker):
    def __init__(self, run_directory: Path, config_values: dict[str, Any], start_step: int) -> None:
        import wandb

        self._owns_service = "WANDB_SERVICE" not in os.environ
        exit_hooks = sys.exit, sys.excepthook
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", PROJECT),
                name=os.environ.get("WANDB_NAME", _get_run_name(run_directory)),
                dir=run_directory,
                id=_read_or_create_id(run_directory / "wandb"),
                config=config_values,
                allow_val_change=True,
                resume="allow",
                reinit="create_new",  # Otherwise it returns or finishes the caller's `wandb.run`.
            )
        except Exception:
            self._stop_service()
            raise
        finally:
            sys.exit, sys.excepthook = exit_hooks  # `init` replaces both, and `finish` restores neither.

    def log_scalars(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)

    def log_image(self, step: int, image: Image.Image) -> None:
        import wandb

        self._run.log({"masks": [wandb.Image(image)]}, step=step)

    def finish(self, status: RunStatus) -> None:
        try:
            if status == "stopped":
                self._run.mark_preempting()
            # With exit code 0, W&B would show a preempting run as finished.
            self._run.finish(exit_code={"finished": 0, "failed": 1, "stopped": os.EX_TEMPFAIL}[status])
        finally:
            self._stop_service()

    def _stop_service(self) -> None:
        """Stop W&B's subprocess and threads, and reset its cached config, unless the caller uses them."""
        import wandb

        is_running = "WANDB_SERVICE" in os.environ
        if self._owns_service and not (is_running and wandb.setup().most_recent_active_run):
            wandb.teardown()


class MlflowTracker(Tracker):
    """Uses `MlflowClient`, since the fluent API, such as `mlflow.start_run`, uses the caller's active run."""

    _ID_TAG = "fg_dist.run_id"

    def __init__(self, run_directory: Path, config_values: dict[str, Any], start_step: int) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        experiment_id = self._find_or_create_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT))
        # MLflow assigns run IDs itself. A lookup by tag finds no match for a deleted run or another store.
        tag, name = _read_or_create_id(run_directory / "mlflow"), _get_run_name(run_directory)
        runs = client.search_runs([experiment_id], f"tags.`{self._ID_TAG}` = '{tag}'")
        run = runs[0] if runs else client.create_run(experiment_id, tags={self._ID_TAG: tag}, run_name=name)
        self._run_id = run.info.run_id
        client.update_run(self._run_id, status="RUNNING")
        # Parameters are immutable, so they keep the first job's values, as config.yaml does.
        params = [Param(key, str(x)) for key, x in config_values.items() if key not in run.data.params]
        client.log_batch(self._run_id, params=params, synchronous=True)
        # Metrics cannot be deleted, so steps that are repeated after a crash would appear twice.
        self._logged_steps = {x.step for x in client.get_metric_history(self._run_id, "train/lr")}

    def log_scalars(self, step: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        if step not in self._logged_steps:
            timestamp_ms = int(time.time() * 1000)
            # A plug-in's loss term may have a name with characters that MLflow rejects.
            metrics = [Metric(re.sub(r"[^\w./-]", "_", x), values[x], timestamp_ms, step) for x in values]
            self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)

    def log_image(self, step: int, image: Image.Image) -> None:
        """Do nothing, since an artifact store needs separate configuration and credentials."""

    def finish(self, status: RunStatus) -> None:
        statuses = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
        self._client.set_terminated(self._run_id, statuses[status])

    def _find_or_create_experiment(self, name: str) -> str:
        from mlflow import MlflowException

        if experiment := self._client.get_experiment_by_name(name):
            return experiment.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException:  # Another job of a sweep may have just created it.
            if experiment := self._client.get_experiment_by_name(name):
                return experiment.experiment_id
            raise


TRACKERS: dict[str, type[Tracker]]
TRACKERS = {"tensorboard": TensorBoardTracker, "wandb": WandbTracker, "mlflow": MlflowTracker}


def _get_run_name(run_directory: Path) -> str:
    return "/".join(run_directory.absolute().parts[-2:])


def _read_or_create_id(directory: Path) -> str:
    """Return the random id that all jobs of a run share."""
    if not (path := directory / "id.txt").exists():
        directory.mkdir(exist_ok=True)
        write_text(path, secrets.token_hex(8))
    return path.read_text()
