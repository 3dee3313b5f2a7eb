"""The state of each run of a sweep, from its directory and the queue."""

import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fg_dist.engine.metric_logger import read_metrics
from fg_dist.evaluation.summary import format_score, list_caveats
from fg_dist.experiments.sweep.grid import PlannedRun
from fg_dist.experiments.sweep.queue import get_queued_jobs
from fg_dist.run_directory.locking import is_locked
from fg_dist.run_directory.metadata import read_results
from fg_dist.utils.formatting import format_text_table
from fg_dist.utils.storage import read_json, write_text

State = Literal["finished", "running", "queued", "failed", "blocked", "waiting"]

LOCAL = "local"
"""Recorded instead of a job id for a run that failed without SLURM."""

_Attempts = dict[Annotated[str, Field(pattern="^(indicator|fusion)/")], str]
"""The format of attempts.json. Any other file of that name is rejected, and so never replaced."""


class SweepStatus:
    def __init__(self, out: Path) -> None:
        self.jobs_directory = out / "jobs"
        path = self.jobs_directory / "attempts.json"
        self.attempts: dict[str, str] = read_json(path, _Attempts) if path.exists() else {}
        """The last job of each run, by the run's name."""
        self.queue = get_queued_jobs() if set(self.attempts.values()) - {LOCAL} else {}

    def record_jobs(self, jobs: dict[PlannedRun, str | None]) -> None:
        """Save each run's latest job id. None erases the run's last attempt."""
        attempts = self.attempts | {run.name: job for run, job in jobs.items()}
        self.attempts = {name: job for name, job in attempts.items() if job}
        self.queue |= {job: "PENDING" for job in jobs.values() if job and job != LOCAL}
        write_text(self.jobs_directory / "attempts.json", json.dumps(self.attempts, indent=2))

    def get_job(self, run: PlannedRun) -> str | None:
        """Return the run's job id, or None if it is not in the queue."""
        job = self.attempts.get(run.name)
        return job if job in self.queue else None

    def get_state(self, run: PlannedRun) -> State:
        results = read_results(run.directory)
        if results and ("val" in results or run.config.data.val is None):
            return "finished"
        if job := self.get_job(run):
            return "queued" if self.queue[job] == "PENDING" else "running"
        if is_locked(run.directory):
            return "running"
        if any(self.get_state(x) in ("failed", "blocked") for x in run.parents.values()):
            return "blocked"
        return "failed" if run.name in self.attempts else "waiting"

    def needs_training(self, run: PlannedRun) -> bool:
        return self.get_state(run) in ("failed", "blocked", "waiting")

    def format_table(self, runs: list[PlannedRun]) -> str:
        rows = [["run", "state", "step", "mBO^i", "FG IoU", "log"]]
        for run in runs:
            results, job = read_results(run.directory) or {}, self.attempts.get(run.name, LOCAL)
            scores = [results.get("val", {}).get(name) for name in ("mbo_i", "fg_iou")]
            notes = ["collapsed"] * results.get("collapsed", False) + list_caveats(results.get("val", {}))
            log_path = self.jobs_directory / f"{job}.log"
            state, metrics = ", ".join([self.get_state(run), *notes]), read_metrics(run.directory)
            step = str(metrics[-1]["step"]) if metrics else "-"
            log_name = str(log_path) if log_path.exists() else ""
            rows.append([run.name, state, step, *map(format_score, scores), log_name])
        return format_text_table(rows, left_aligned=(0, 1, 5))
