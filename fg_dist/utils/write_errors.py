"""Naming the file in the error of a failed write."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def attach_path(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an `OSError` that has none, as from `write`, `close` or `fsync`."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = os.fspath(path)
        raise
