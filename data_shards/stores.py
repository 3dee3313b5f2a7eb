"""Storage for a split's files. A store checks everything that it reads against the manifest."""

import hashlib
from pathlib import Path
from typing import Protocol

from data_shards.manifest import Manifest, ShardEntry
from fg_dist.utils.errors import InputError


class Store(Protocol):
    thread_count: int
    """The number of concurrent reads to use with this store."""

    def read_manifest(self) -> Manifest: ...

    def validate_sizes(self, manifest: Manifest) -> None:
        """Raise for a missing or truncated shard, if that is cheap. Otherwise `read_sample` raises."""

    def read_sample(self, shard: ShardEntry, index: int) -> bytes:
        """Return the tar members of the sample at `index` in `shard`."""

    def is_intact(self, shard: ShardEntry) -> bool:
        """Return whether the shard exists and matches its SHA-256."""


class LocalStore:
    """A split in a local directory. No file stays open between reads."""

    thread_count = 1

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def read_manifest(self) -> Manifest:
        return Manifest.read(self.directory)

    def validate_sizes(self, manifest: Manifest) -> None:
        for shard in manifest.shards:
            path = self.directory / shard.file
            if not path.is_file():
                raise InputError(f"{path} is missing; pack the split again")
            if (size := path.stat().st_size) != shard.size:
                raise InputError(f"{path} has {size} bytes; expected {shard.size}. Pack the split again")

    def read_sample(self, shard: ShardEntry, index: int) -> bytes:
        path = self.directory / shard.file
        content = read_byte_range(path, shard.get_byte_range(index))
        if not shard.matches_checksum(index, content):
            raise InputError(f"{path} is corrupt or truncated; pack the split again")
        return content

    def is_intact(self, shard: ShardEntry) -> bool:
        path = self.directory / shard.file
        return path.is_file() and compute_sha256(path) == shard.sha256


def read_byte_range(path: Path, byte_range: slice) -> bytes:
    with path.open("rb") as file:
        file.seek(byte_range.start)
        return file.read(byte_range.stop - byte_range.start)


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
