"""The steps of `fg-dist sweep`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fg_dist.diagnostics.dry_run.command import estimate_stages
from fg_dist.experiments.sweep import checks
from fg_dist.experiments.sweep.grid import expand_grid
from fg_dist.experiments.sweep.local import run_locally
from fg_dist.experiments.sweep.slurm import submit_jobs
from fg_dist.experiments.sweep.spec import read_sweep
from fg_dist.experiments.sweep.status import SweepStatus
from fg_dist.training.stages import parse_overrides
from fg_dist.utils.errors import InputError
from fg_dist.utils.locks import acquire_lock_or_raise


def run_sweep(
    path: Path,
    flags: Sequence[str] = (),
    output_directory: Path | None = None,
    *,
    slurm: bool,
    dry_run: bool,
    status_only: bool,
) -> None:
    """Train or submit the sweep's remaining runs, and print the state of each.

    `flags` override the file's `settings`.
    """
    sweep, overrides = read_sweep(path), parse_overrides(flags)
    # Of `steps` and `epochs`, the last one takes precedence.
    values = {name: x for name, x in sweep.shared_values.items() if name not in overrides} | overrides
    sweep = replace(sweep, out=output_directory or sweep.out, shared_values=values)
    runs = expand_grid(sweep)
    checks.check_directories(runs)
    if not status_only:
        checks.check_data(runs)
    if status_only or dry_run:
        status = SweepStatus(sweep.out)
        commands = submit_jobs(sweep, runs, status, dry_run=True) if dry_run and slurm else []
        remaining = [(run.stage, run.config) for run in runs if status.get_state(run) != "finished"]
        table = status.format_table(runs)
        print(table, *([estimate_stages(remaining)] if dry_run else []), *commands, sep="\n")
        return

    checks.fetch_weights(list(filter(SweepStatus(sweep.out).needs_training, runs)))
    (sweep.out / "jobs").mkdir(parents=True, exist_ok=True)
    with acquire_lock_or_raise(sweep.out / "jobs/.lock", f"another `fg-dist sweep` is using {sweep.out}"):
        status = SweepStatus(sweep.out)
        if slurm:
            submit_jobs(sweep, runs, status, dry_run=False)
        else:
            run_locally(sweep, runs, status)
    print(status.format_table(runs))
    if failed_count := sum(status.get_state(run) == "failed" for run in runs):
        raise InputError(f"{failed_count} of {len(runs)} runs failed; the same command retries them")
