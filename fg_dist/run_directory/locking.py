"""Locking a run directory. One job holds the lock at a time, to start a run or resume the same one."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import Timeout

from fg_dist.run_directory.metadata import CONFIG, INPUTS, read_inputs
from fg_dist.run_directory.resume_checks import require_same_run
from fg_dist.utils.distributed import run_on_main_rank
from fg_dist.utils.errors import InputError
from fg_dist.utils.locks import acquire_lock
from fg_dist.utils.storage import find_existing_ancestor, write_text

_LOCK_FILE = ".lock"


@contextmanager
def lock_run_directory(
    directory: Path, config_values: dict[str, Any], inputs: dict[str, Any]
) -> Iterator[None]:
    """Lock `directory` for the run with `config_values` and the fingerprints `inputs`."""

    def acquire_run_lock() -> None:
        _require_run_or_empty(directory)
        directory.mkdir(parents=True, exist_ok=True)
        try:
            # A status query may hold the lock briefly.
            stack.enter_context(acquire_lock(directory / _LOCK_FILE, timeout=1))
        except Timeout as error:
            raise InputError(f"another job is writing to {directory}, and holds {error.lock_file}") from None
        if (directory / CONFIG).exists():
            require_same_run(directory, config_values, inputs)
        else:
            write_text(directory / INPUTS, json.dumps(inputs, indent=2))
            write_text(directory / CONFIG, yaml.safe_dump(config_values, sort_keys=False))

    with ExitStack() as stack:
        run_on_main_rank(acquire_run_lock)
        yield


def require_usable_run_directory(
    directory: Path, config_values: dict[str, Any], inputs: dict[str, Any]
) -> None:
    """Raise `InputError` if locking `directory` would fail, unless the cause is a job that holds the lock."""
    _require_run_or_empty(directory)
    if (directory / CONFIG).exists():
        require_same_run(directory, config_values, inputs)
    if not os.access(existing := find_existing_ancestor(directory), os.W_OK) or not existing.is_dir():
        raise InputError(f"cannot write to {existing}; choose another --out")


def _require_run_or_empty(directory: Path) -> None:
    has_started = (directory / CONFIG).exists() and (directory / INPUTS).exists()
    if not has_started and directory.exists() and (directory.is_file() or _has_other_files(directory)):
        raise InputError(f"{directory} exists and is not an fg-dist run; choose another --out")


def is_locked(directory: Path) -> bool:
    """Return whether a job is writing to `directory` now."""
    if not any(directory.glob(f"{_LOCK_FILE}*")):
        return False
    try:
        with acquire_lock(directory / _LOCK_FILE, timeout=0):
            return False
    except Timeout:
        return True


def _has_other_files(directory: Path) -> bool:
    """Return whether `directory` has files besides scheduler logs and those of an interrupted start."""
    visible_paths = [x for x in directory.iterdir() if not x.name.startswith(".")]
    names = {x.name for x in visible_paths if x.suffix not in (".log", ".out", ".err")}
    with suppress(InputError, OSError):
        read_inputs(directory)
        names.discard(INPUTS)
    return bool(names)
