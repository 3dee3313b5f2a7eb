"""A cache of remote shards on a local disk, with one size limit shared by all processes."""

import logging
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from data_shards.manifest import ShardEntry
from fg_dist.utils.errors import InputError
from fg_dist.utils.locks import acquire_lock

log = logging.getLogger(__name__)

DEFAULT_GIB = 32
IN_USE_SECONDS = 60
"""A shard read this recently is not evicted. Samples are shuffled over many shards, so a cache too small
for those would otherwise fetch a whole shard for each sample."""

_CACHED_FILE = re.compile(r"[0-9a-f]{64}-\d+\.(tar|partial)")
"""Matches a cached shard, which is named by its sha256 and size. No other file is ever removed."""


class ShardCache:
    """A least-recently-used cache of shards. Files are named by their checksum, so none is ever stale."""

    def __init__(self, directory: Path, max_bytes: float) -> None:
        self.directory, self.max_bytes = directory, max_bytes
        self._has_warned = False

    @classmethod
    def from_environment(cls) -> Self:
        size = os.environ.get("FG_DIST_SHARD_CACHE_GIB") or DEFAULT_GIB
        try:
            max_bytes = float(size) * 2**30
        except ValueError:
            max_bytes = math.nan
        if not max_bytes >= 0:
            raise InputError(f"FG_DIST_SHARD_CACHE_GIB must be a non-negative number; got '{size}'")
        if override := os.environ.get("FG_DIST_SHARD_CACHE"):
            (directory := Path(override).expanduser()).mkdir(parents=True, exist_ok=True)
            return cls(directory, max_bytes)
        # On a cluster, the temporary directory is node-local. Home directories have small quotas.
        directory = Path(tempfile.gettempdir(), f"fg-dist-shards-{os.getuid()}")
        directory.mkdir(0o700, exist_ok=True)
        if directory.lstat().st_uid != os.getuid():
            raise InputError(f"{directory} belongs to another user; set FG_DIST_SHARD_CACHE")
        return cls(directory, max_bytes)

    def get(self, shard: ShardEntry, download: Callable[[Path], None]) -> Path | None:
        """Return the shard's path, or None if the cache is full. `download` fetches a missing shard."""
        path = self.directory / f"{shard.sha256}-{shard.size}.tar"
        if _mark_used(path):
            return path
        # One process downloads a shard and the others wait. Shards share 256 locks, which are never removed.
        with acquire_lock(self.directory / f".{shard.sha256[:2]}.lock"):
            if _mark_used(path):
                return path
            partial_path = path.with_suffix(".partial")
            if not self._reserve_space(partial_path):
                return None
            try:
                download(partial_path)
                # Without the lock, a concurrent listing could miss the file under both of its names.
                with acquire_lock(self.directory / ".lock"):
                    return partial_path.replace(path)
            finally:
                partial_path.unlink(missing_ok=True)

    def _reserve_space(self, partial_path: Path) -> bool:
        with acquire_lock(self.directory / ".lock"):
            partial_path.unlink(missing_ok=True)  # Left by a job that was killed.
            files = self._list_by_last_use()
            cached_bytes = sum(_parse_size(path) for _, path in files if path.suffix == ".tar")
            limit = min(self.max_bytes, (cached_bytes + shutil.disk_usage(self.directory).free) / 2)
            excess = sum(_parse_size(path) for _, path in files) + _parse_size(partial_path) - limit
            for last_used, path in files:
                if excess > 0 and last_used < time.time() - IN_USE_SECONDS:
                    path.unlink(missing_ok=True)
                    excess -= _parse_size(path)
            if excess <= 0:
                partial_path.touch()
            elif self.max_bytes and not self._has_warned:
                log.warning(
                    "%s is full of shards in use, so other shards are read sample by sample", self.directory
                )
                self._has_warned = True
            return excess <= 0

    def _list_by_last_use(self) -> list[tuple[float, Path]]:
        files = []
        for path in self.directory.iterdir():
            with suppress(FileNotFoundError):  # A download has just failed.
                if _CACHED_FILE.fullmatch(path.name):
                    files.append((path.stat().st_mtime, path))
        return sorted(files)


def _parse_size(path: Path) -> int:
    """Parse a shard's size from its file name, so that a download counts in full from its start."""
    return int(path.stem.rpartition("-")[2])


def _mark_used(path: Path) -> bool:
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    return True
