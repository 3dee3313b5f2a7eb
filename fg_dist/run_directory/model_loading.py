"""Loading the model of a finished run, an export, a checkpoint, or a run that is still training."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fg_dist.engine.checkpoints import CHECKPOINTS, Checkpoint, read_checkpoint, read_newest_checkpoint
from fg_dist.models.base import Model
from fg_dist.models.serialization import MODEL_FILE_NAME, build_model, load_model
from fg_dist.run_directory.collapse import read_checkpoint_collapse_reasons, read_collapse_reasons
from fg_dist.run_directory.metadata import CONFIG, read_results
from fg_dist.utils.errors import InputError

log = logging.getLogger(__name__)

_MODEL_PREFIX = "task/model."


class LoadedModel(NamedTuple):
    model: Model
    directory: Path
    """The directory with the run's metadata, if any."""
    step: int | None
    """The number of steps that the model has trained for, if that is recorded."""
    is_checkpoint: bool
    collapse_reasons: list[str]
    """Empty unless training found the model collapsed."""


def open_model(path: Path) -> LoadedModel:
    """Load a model, and warn if it is collapsed. For an unfinished run, load the newest checkpoint.

    This only reads, so it is safe during training.
    """
    loaded = _read_model(path)
    if loaded.collapse_reasons:
        reasons = "; ".join(loaded.collapse_reasons)
        log.warning("The model in %s has COLLAPSED, so its masks are meaningless: %s", path, reasons)
    return loaded


def _read_model(path: Path) -> LoadedModel:
    if path.is_file() and path.name != MODEL_FILE_NAME:
        return _load_checkpoint_model(read_checkpoint(path))
    directory = path.parent if path.is_file() else path
    if (directory / CONFIG).exists() and not (directory / MODEL_FILE_NAME).exists():
        if checkpoint := read_newest_checkpoint(directory):
            return _load_checkpoint_model(checkpoint)
        raise InputError(f"{directory} has not saved a checkpoint yet")
    model, step = load_model(directory), None
    with suppress(InputError):  # The model is usable without its run's metadata.
        step = (read_results(directory) or {}).get("steps")
    return LoadedModel(model, directory, step, False, read_collapse_reasons(directory))


def _load_checkpoint_model(checkpoint: Checkpoint) -> LoadedModel:
    path = checkpoint.path
    if "model" not in checkpoint.info:
        raise InputError(
            f"{path} does not describe a model that segments. If a previous release wrote it, "
            "resume its run, and load the next checkpoint"
        )
    state = checkpoint.read_full_state()
    tensors = {key.removeprefix(_MODEL_PREFIX): state[key] for key in state if key.startswith(_MODEL_PREFIX)}
    model = build_model(tensors, checkpoint.info["model"], source=path)
    log.warning("Using the checkpoint of step %d, %s", checkpoint.step, path)
    parent, step = path.absolute().parent, checkpoint.step
    run_directory = parent.parent if parent.name == CHECKPOINTS else parent
    collapse_reasons = read_checkpoint_collapse_reasons(run_directory, step)
    return LoadedModel(model, run_directory, step, True, collapse_reasons)
