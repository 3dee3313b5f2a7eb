"""The progress log from which an interrupted `fg-dist segment` resumes."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fg_dist.utils.errors import InputError
from fg_dist.utils.locks import acquire_lock_or_raise
from fg_dist.utils.storage import (
    STAGING_SUFFIX,
    OutputDirectory,
    append_json_line,
    read_json_lines,
    require_absent,
    write_text,
)

COMMAND = "segment"
_PROGRESS_FILE, _LOCK_FILE = ".segmenting", ".segmenting.lock"


class ImageResult(NamedTuple):
    """An image, or one frame of it, whose outputs were written."""

    name: str
    """The relative path of its outputs, without a suffix."""
    file_name: str
    """The input file's path, relative to its source directory."""
    frame_index: int | None
    """None if the file has a single frame."""
    digest: str
    """The digest of the input file."""
    scores: list[float]
    """The objectness of each mask, which its label map does not hold."""
    object_labels: list[int]
    """The labels of its `Segmentation.instances`."""


class ProgressLog:
    """A file whose first line identifies the model and options. Each later line is an `ImageResult`."""

    def __init__(self, out: Path, output_names: Collection[str], options_key: str) -> None:
        """Resume if `out` holds outputs of an interrupted command. Else `output_names` must be unused."""
        self.path, outputs = out / _PROGRESS_FILE, OutputDirectory(out, COMMAND)
        if self.path.exists() and any(os.path.lexists(out / name) for name in outputs.recorded_names):
            outputs.require_writable(*(name for name in output_names if not (out / name).is_dir()))
            if next(read_json_lines(self.path, str), None) != options_key:
                raise InputError(f"{out} was started with another model or options; choose another --out")
        else:
            require_absent(*(out / name for name in output_names if not _is_empty_directory(out / name)))
            outputs.release()
            write_text(self.path, json.dumps(options_key))
        self.results = {entry.name: entry for entry in read_json_lines(self.path, ImageResult)}

    def append_result(self, entry: ImageResult) -> None:
        append_json_line(self.path, entry)


def _is_empty_directory(path: Path) -> bool:
    """Return whether `path` contains only subdirectories and the staged files of an interrupted write."""
    return path.is_dir() and all(x.is_dir() or x.parent.suffix == STAGING_SUFFIX for x in path.rglob("*"))


@contextmanager
def open_progress_log(out: Path, output_names: Collection[str], options_key: str) -> Iterator[ProgressLog]:
    """Lock `out` and yield its progress log. Success deletes it, and ends ownership of the outputs."""
    out.mkdir(parents=True, exist_ok=True)
    with acquire_lock_or_raise(out / _LOCK_FILE, f"another job is segmenting into {out}"):
        try:
            yield ProgressLog(out, output_names, options_key)
            (out / _PROGRESS_FILE).unlink()
            OutputDirectory(out, COMMAND).release()
        finally:
            (out / _LOCK_FILE).unlink(missing_ok=True)
