"""Submitting a sweep as SLURM job arrays. Runs of a stage that wait for the same jobs form one array."""

import logging
import os
import shlex
import sys
from collections import defaultdict
from itertools import groupby
from pathlib import Path

from fg_dist.config.registry import PLUGINS_VARIABLE
from fg_dist.experiments.sweep.grid import PlannedRun
from fg_dist.experiments.sweep.queue import is_reachable, run_slurm_command
from fg_dist.experiments.sweep.spec import LAUNCH_DIRECTORY, Sweep, select_for_stage
from fg_dist.experiments.sweep.status import SweepStatus
from fg_dist.utils.command import parse_user_path
from fg_dist.utils.errors import InputError

log = logging.getLogger(__name__)

_RESERVED_OPTIONS = {"array", "dependency", "output", "chdir", "wrap", "kill-on-invalid-dep", "clusters"}


def submit_jobs(sweep: Sweep, runs: list[PlannedRun], status: SweepStatus, *, dry_run: bool) -> list[str]:
    """Submit the runs that are neither finished nor in progress. Return the commands, even in a dry run."""
    jobs = {run: job for run in runs if status.get_state(run) != "finished" and (job := status.get_job(run))}
    environment = _build_environment(sweep)
    options = {stage: _build_options(sweep, stage, list(environment)) for stage in sweep.stages}
    if dry_run and not is_reachable():
        log.warning("SLURM is unreachable, so the options under `slurm` are not checked")
    else:
        # Only SLURM can validate its options and partitions. Test every stage before submitting any.
        for stage in dict.fromkeys(run.stage for run in runs if status.needs_training(run)):
            run_slurm_command(["sbatch", "--test-only", *options[stage]], environment)
    commands = []
    for (stage, _), level in groupby(runs, key=lambda run: (run.stage, run.depth)):
        arrays: dict[str, list[PlannedRun]] = defaultdict(list)
        for run in level:
            unfinished = [other for other in run.parents.values() if status.get_state(other) != "finished"]
            # A parent that is training outside SLURM has no job to depend on.
            if status.needs_training(run) and all(other in jobs for other in unfinished):
                arrays[":".join(jobs[other] for other in unfinished)].append(run)
        for dependencies, array in arrays.items():
            command = ["sbatch", "--parsable", f"--array=0-{len(array) - 1}"]
            if dependencies:  # Without the second option, the dependants of a failed job would wait for ever.
                command += [f"--dependency=afterok:{dependencies}", "--kill-on-invalid-dep=yes"]
            command += [*options[stage], str(array[0].script_path)]
            command += [str(run.get_config_path(sweep)) for run in array]
            commands.append(shlex.join(command))
            if dry_run:
                job_id = f"JOB{len(jobs)}"
            else:
                for run in array:
                    run.write_config(sweep)
                job_id = run_slurm_command(command, environment).split()[-1].partition(";")[0]
            jobs |= {run: f"{job_id}_{task_index}" for task_index, run in enumerate(array)}
            if not dry_run:
                status.record_jobs({run: jobs[run] for run in array})
    return commands


def _build_options(sweep: Sweep, stage: str, variables: list[str]) -> list[str]:
    """Return sbatch's options and then the script. `variables` are exported even if no others are."""
    overrides = {name.replace("_", "-"): x for name, x in select_for_stage(sweep.slurm, stage).items()}
    script = parse_user_path(str(overrides.pop("script", None) or _find_script(sweep))).absolute()
    exported = str(overrides.get("export") or os.environ.get("SBATCH_EXPORT") or "ALL").split(",")
    overrides["export"] = ",".join([*(x for x in exported if x.upper() not in ("NONE", "NIL")), *variables])
    if "\\" in (log_directory := str(sweep.out.absolute() / "jobs")):
        raise InputError(f"SLURM cannot name logs in a path with a backslash: {log_directory}")
    log_pattern = f"{log_directory.replace('%', '%%')}/%A_%a.log"
    options = [f"--job-name={sweep.out.name}-{stage}", f"--output={log_pattern}"]
    for name, value in overrides.items():
        if name in _RESERVED_OPTIONS:
            raise InputError(f"slurm.{name} cannot be set: the sweep depends on it")
        if not value or not isinstance(value, str):
            raise InputError(f"slurm.{name} needs one value or `true`; got {value!r}")
        if value.lower() != "false":
            options.append(f"--{name}" if value.lower() == "true" else f"--{name}={value}")
    return [*options, str(script)]


def _find_script(sweep: Sweep) -> Path:
    """Find the batch script. A user's copy, which may be edited, precedes the package's."""
    user_directories = [os.environ.get("FG_DIST_LAUNCH"), sweep.file.absolute().parent.parent, "launch"]
    search_directories = [*user_directories, LAUNCH_DIRECTORY]
    return next(path for x in search_directories if x and (path := Path(x, "slurm/array.sbatch")).is_file())


def _build_environment(sweep: Sweep) -> dict[str, str]:
    """Return the variables that a job reads. Jobs use this Python, even if it is not activated."""
    return {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "FG_DIST_LAUNCH": str(LAUNCH_DIRECTORY),
        PLUGINS_VARIABLE: os.environ.get(PLUGINS_VARIABLE, ""),
        "FG_DIST_ENGINE": sweep.engine,
        "FG_DIST_PROCESSES": str(sweep.processes or ""),
    }
