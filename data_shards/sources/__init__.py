"""Data set readers. Each source has `splits(...)`, which lists its records by split."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

Contents = tuple[bytes, dict[str, bytes]]
"""The bytes of an image's file, and its label members (see `data_shards.labels`), if any."""


@dataclass(frozen=True)
class Record:
    """One image, not yet read."""

    name: str
    """The image's name, which is unique in its split. `fg-dist score` looks for `<name>.png`."""
    path: str
    """The image's path within the source."""
    read: Callable[[], Contents]
    """Reads the image and its labels. It is called in a packing worker."""
    void: int | None = None
    """The mask value that means "not labelled"."""
    required: bool = True
    """Whether an unreadable file is an error. Skipping one would make scores incomparable."""
    files: tuple[Path, ...] = ()
    """The files from which the image and its labels are read."""
    mask_options: str = ""
    """The options used to read the masks. A shard that was packed with other options is rebuilt."""
    num_boxes: int = 0
    """The number of objects in the image that have a box but no mask."""


def fingerprint_records(records: Sequence[Record]) -> str:
    """Hash the records' names, and the size and modification time of their files."""
    digest = hashlib.sha256()
    for record in records:
        stats = [path.stat() for path in record.files if path.exists()]
        digest.update(ascii((record.name, record.path, [(x.st_size, x.st_mtime_ns) for x in stats])).encode())
    return digest.hexdigest()
