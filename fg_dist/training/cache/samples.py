"""Samples that are computed once from the images of a split, and stored as shards."""

import hashlib
import json
import logging
import math
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from filelock import Timeout

from data_shards.manifest import MANIFEST, Manifest, ShardEntry
from data_shards.reader import Split
from data_shards.writer import write_shard
from fg_dist.engine.preemption import Preemption
from fg_dist.engine.runtime import Runtime
from fg_dist.utils.distributed import gather_from_ranks, get_rank, get_world_size
from fg_dist.utils.errors import InputError
from fg_dist.utils.formatting import format_size
from fg_dist.utils.locks import acquire_lock
from fg_dist.utils.progress import create_progress_bar
from fg_dist.utils.storage import write_atomically, write_text
from fg_dist.utils.write_errors import attach_path

log = logging.getLogger(__name__)

_NAME_LENGTH = 16


class SampleCache(ABC):
    """A directory whose name is a hash of all the samples' inputs, so it is never stale.

    All ranks and jobs with access to the directory cooperate in writing it, one shard at a time.
    """

    name: ClassVar[str]
    progress_label: ClassVar[str]
    images_per_shard: ClassVar[int]
    samples_per_image = 1

    def __init__(
        self, root: Path, split: Split, runtime: Runtime, key: tuple[Any, ...], *, bytes_per_image: int
    ) -> None:
        self.split, self.runtime, self.bytes_per_image = split, runtime, bytes_per_image
        key = (*key, str(runtime.dtype), runtime.device.type)
        self.directory = root / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:_NAME_LENGTH]
        self.shards = range(math.ceil(len(split) / self.images_per_shard))

    @abstractmethod
    def compute_samples(self, indices: range, threads: int) -> Iterator[dict[str, bytes]]:
        """Yield the tar members of each sample of the images at `indices`, which are one shard."""

    def fill_shards(self, preemption: Preemption, *, threads: int) -> None:
        """Write the shards that are missing. All ranks must call this."""
        status = f"writing {format_size(size)}" if (size := self.missing_bytes) else "complete"
        log.info("%s: %s in %s", self.name.capitalize(), status, self.directory)
        missing = self._find_missing_shards()
        # Each rank begins with a disjoint subset of the shards, which reduces lock contention.
        missing.sort(key=lambda shard_index: shard_index % get_world_size() != get_rank())

        def write_next_shard() -> bool:
            self.directory.mkdir(parents=True, exist_ok=True)
            if missing and not any(self._try_write_shard(index, threads) for index in missing):
                time.sleep(0.2)
            for shard_index in list(filter(self._read_entry, missing)):
                missing.remove(shard_index)
                bar.update(len(self._get_sample_indices(shard_index)))
            return bool(missing)

        total = self._count_images(missing)
        with create_progress_bar(
            self.progress_label, total, enabled=bool(missing) and get_rank() == 0
        ) as bar:
            # Ranks synchronise after each shard, so that none times out, and all stop together.
            while any(gather_from_ranks(write_next_shard)):
                if preemption.should_stop(vote_now=True):
                    raise preemption.report_stop(f"part of the {self.name}")
        gather_from_ranks(self._open_split)

    def read_members(self, index: int, offset: int = 0) -> dict[str, bytes]:
        """Return the sample at `offset` among those of the image at `index`, once the cache is filled."""
        try:
            return self._samples.read_members(index * self.samples_per_image + offset)
        except (InputError, FileNotFoundError):
            path = self._get_shard_path(index // self.images_per_shard, "tar")
            # Only the shard's entry is removed. Other jobs keep reading until the shard is replaced.
            path.with_suffix(".json").unlink(missing_ok=True)
            raise InputError(f"{path} was altered or removed; the same command writes it again") from None

    @property
    def missing_bytes(self) -> int:
        return self.bytes_per_image * self._count_images(self._find_missing_shards())

    def _find_missing_shards(self) -> list[int]:
        return [shard_index for shard_index in self.shards if not self._read_entry(shard_index)]

    def _count_images(self, shard_indices: list[int]) -> int:
        return sum(len(self._get_sample_indices(shard_index)) for shard_index in shard_indices)

    def _try_write_shard(self, shard_index: int, threads: int) -> bool:
        with suppress(Timeout), acquire_lock(self._get_shard_path(shard_index, "lock"), timeout=0):
            if not self._read_entry(shard_index):
                indices = self._get_sample_indices(shard_index)
                samples = enumerate(
                    self.compute_samples(indices, threads), indices.start * self.samples_per_image
                )
                with attach_path(self._get_shard_path(shard_index, "tar")):
                    with write_atomically(self._get_shard_path(shard_index, "tar")) as path:
                        entry = write_shard(samples, path)
                    write_text(self._get_shard_path(shard_index, "json"), json.dumps(asdict(entry)))
            return True
        return False

    def _open_split(self) -> None:
        entries = [entry for shard_index in self.shards if (entry := self._read_entry(shard_index))]
        if len(entries) < len(self.shards):  # Sample indices would map to the wrong samples.
            raise FileNotFoundError(f"a shard in {self.directory} was removed while the others were written")
        manifest = Manifest("tokens", entries)
        # A complete cache is only read, so that a job over its quota can use it too.
        is_current = False
        with suppress(InputError):
            is_current = Manifest.read(self.directory).fingerprint == manifest.fingerprint
        if not is_current:
            with acquire_lock(self.directory / ".lock"), write_atomically(self.directory / MANIFEST) as path:
                manifest.write(path.parent)
        self._samples = Split(self.directory)

    def _read_entry(self, shard_index: int) -> ShardEntry | None:
        """Return the shard's entry, or None unless the shard is complete."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            entry = ShardEntry(**json.loads(self._get_shard_path(shard_index, "json").read_bytes()))
            if self._get_shard_path(shard_index, "tar").stat().st_size == entry.size:
                return entry
        return None

    def _get_sample_indices(self, shard_index: int) -> range:
        return range(len(self.split))[shard_index * self.images_per_shard :][: self.images_per_shard]

    def _get_shard_path(self, shard_index: int, suffix: str) -> Path:
        return self.directory / f"{shard_index:06}.{suffix}"


def delete_caches(root: Path) -> None:
    """Delete every cache in `root`, and then `root` unless it holds other files."""
    for directory in root.glob("[0-9a-f]" * _NAME_LENGTH):
        shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):
        root.rmdir()
