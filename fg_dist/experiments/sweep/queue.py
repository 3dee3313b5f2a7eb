"""Running SLURM's commands. Every value is a separate argument, so no shell interprets it."""

import os
import shutil
import subprocess
from collections.abc import Mapping

from fg_dist.utils.errors import InputError

_EXCLUDED_PREFIXES = (
    "SQUEUE_",
    "SBATCH_WAIT",
    "SBATCH_NO_REQUEUE",
    "SBATCH_SIGNAL",
    "SBATCH_OPEN_MODE",
    "SBATCH_IGNORE_PBS",
    "SBATCH_CLUSTERS",
    "SLURM_CLUSTERS",
    "SLURM_ARRAY_",
    "SLURM_GPUS_ON_NODE",
)
"""Prefixes of the environment variables that are withheld from SLURM's commands.

They would hide jobs, override options that preemption needs, or pass the current job's details on to the
next. A site's defaults, such as SBATCH_ACCOUNT and SBATCH_PARTITION, still apply.
"""


def get_queued_jobs() -> dict[str, str]:
    """Return the state of each unfinished job of this user, by its id, such as `12_3`."""
    output = run_slurm_command(["squeue", "--me", "--all", "--array", "--noheader", "--format=%i %T"])
    return dict(line.split() for line in output.splitlines())


def is_reachable() -> bool:
    try:
        run_slurm_command(["scontrol", "ping"])
    except InputError:
        return False
    return True


def run_slurm_command(command: list[str], environment: Mapping[str, str] | None = None) -> str:
    if not shutil.which(command[0]):
        raise InputError(f"{command[0]} was not found; run this command on a machine that has SLURM")
    inherited = {name: x for name, x in os.environ.items() if not name.startswith(_EXCLUDED_PREFIXES)}
    result = subprocess.run(command, env={**inherited, **(environment or {})}, capture_output=True, text=True)
    if result.returncode:
        raise InputError(" ".join(result.stderr.split()) or f"{command[0]} failed")
    return result.stdout
