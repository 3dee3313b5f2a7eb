"""Checkpoints: one safetensors file each, identical for any number of processes.

The frozen networks are the same in every checkpoint, so they are stored once, in the same directory.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor

from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import (
    CorruptFileError,
    compute_checksum,
    load_tensors,
    read_info,
    remove_staging_directories,
    save_tensors,
)

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
CHECKPOINTS, FROZEN = "checkpoints", "frozen.safetensors"
Tensors = dict[str, Tensor]


class Checkpoint(NamedTuple):
    step: int
    state: Tensors
    info: dict[str, Any]
    path: Path

    def read_full_state(self) -> Tensors:
        path = self.path.with_name(FROZEN)
        if not path.is_file():
            raise InputError(f"{self.path} requires its run's {path}; `fg-dist export` writes a single file")
        tensors, info = load_tensors(path, version=FORMAT_VERSION)
        if info.get("checksum") != self.info.get("frozen"):
            raise InputError(f"{path} is from another run than {self.path.name}")
        return tensors | self.state


def list_checkpoints(run_directory: Path) -> list[Path]:
    paths = (run_directory / CHECKPOINTS).glob("step-*.safetensors")
    return sorted(path for path in paths if path.stem.removeprefix("step-").isdecimal())


def parse_step(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def read_checkpoint(path: Path) -> Checkpoint:
    state, info = load_tensors(path, version=FORMAT_VERSION)
    if type(step := info.get("step")) is not int:
        raise CorruptFileError(f"{path} is corrupt or is not a checkpoint: its metadata has no step")
    return Checkpoint(step, state, info, path)


def read_newest_checkpoint(run_directory: Path) -> Checkpoint | None:
    """Return the newest intact checkpoint, or None if there is none. The run may still be training."""
    paths = list_checkpoints(run_directory)
    for path in reversed(paths):
        try:
            checkpoint = read_checkpoint(path)
            if path != _get_checkpoint_path(run_directory, checkpoint.step):
                raise CorruptFileError(f"{path} is corrupt: its name does not match step {checkpoint.step}")
            return checkpoint
        except CorruptFileError as error:
            log.warning("Skipping a checkpoint: %s", error)
        except (OSError, RuntimeError):
            if list_checkpoints(run_directory) == paths:
                raise
            return read_newest_checkpoint(run_directory)  # The running job has just replaced this checkpoint.
    if paths:
        raise InputError(f"every checkpoint in {paths[0].parent} is corrupt; remove them to start again")
    return None


class CheckpointWriter:
    """Writes one checkpoint at a time on a background thread. Exiting its context waits for the write."""

    def __init__(self, run_directory: Path, get_frozen: Callable[[], Tensors], *, keep_count: int) -> None:
        self.run_directory, self.get_frozen, self.keep_count = run_directory, get_frozen, keep_count
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        self._frozen_checksum: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._executor.shutdown()

    def discard_unfinished(self) -> None:
        for path in remove_staging_directories(self.run_directory / CHECKPOINTS):
            log.warning("Skipping a checkpoint: the job ended while it was writing %s", path)

    def save_checkpoint(self, step: int, state: Tensors, info: dict[str, Any]) -> None:
        """Start saving the state after `step` steps. Training may change `state` once this returns."""
        self.raise_errors(wait=True)
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
        frozen = None if self._frozen_checksum else {name: x.cpu() for name, x in self.get_frozen().items()}
        self._pending_write = self._executor.submit(self._write_checkpoint, step, copies, frozen, info)

    def raise_errors(self, *, wait: bool = False) -> None:
        """Raise the error of the last save, if it failed."""
        if self._pending_write and (wait or self._pending_write.done()):
            self._pending_write.result()

    def _write_checkpoint(
        self, step: int, state: Tensors, frozen: Tensors | None, info: dict[str, Any]
    ) -> None:
        (path := _get_checkpoint_path(self.run_directory, step)).parent.mkdir(exist_ok=True)
        if frozen is not None:
            self._write_frozen(path.with_name(FROZEN), frozen)
        info = {"step": step, "frozen": self._frozen_checksum, **info}
        save_tensors(path, state, info, version=FORMAT_VERSION)
        # Any later file is a corrupt checkpoint that was skipped on resume.
        for old_path in [x for x in list_checkpoints(self.run_directory) if x <= path][: -self.keep_count]:
            old_path.unlink()

    def _write_frozen(self, path: Path, tensors: Tensors) -> None:
        self._frozen_checksum = compute_checksum(tensors)
        info = {"checksum": self._frozen_checksum}
        with suppress(OSError, CorruptFileError):
            if read_info(path, version=FORMAT_VERSION) == info:  # A previous job of this run wrote it.
                return
        save_tensors(path, tensors, info, version=FORMAT_VERSION)


def _get_checkpoint_path(run_directory: Path, step: int) -> Path:
    return run_directory / CHECKPOINTS / f"step-{step:09}.safetensors"
