"""Random access to the samples of a split."""

__lazy_modules__ = ["webdataset.tariterators"]

import io
import json
import logging
import os
import tarfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from webdataset.tariterators import base_plus_ext

from data_shards.frames import read_frame
from data_shards.images import is_image_member
from data_shards.labels import INSTANCES, Labels, decode_labels
from data_shards.manifest import EXTERNAL_SOURCE, MANIFEST, Manifest, compute_digest, find_splits
from data_shards.stores import LocalStore, Store
from data_shards.urls import is_url
from fg_dist.utils.errors import InputError

log = logging.getLogger(__name__)


class Sample:
    """The tar members with the same key, read and decoded on demand."""

    def __init__(self, split: "Split", index: int) -> None:
        self.split, self.index = split, index
        self._members: dict[str, Any] = {}

    def load(self) -> Self:
        self._members = self._members or self.split.read_members(self.index)
        return self

    @property
    def members(self) -> dict[str, Any]:
        return self.load()._members

    @property
    def meta(self) -> dict[str, Any]:
        with suppress(KeyError, ValueError, TypeError, RecursionError):  # The shard is untrusted input.
            meta = {"void": None, "orientation": 1, "boxes": 0} | json.loads(self.members["json"])
            integers = (meta["void"] or 0, meta["orientation"], meta["boxes"])
            has_valid_types = isinstance(meta["name"], str) and set(map(type, integers)) == {int}
            if has_valid_types and meta["photo"] in self.members:
                return meta
        raise self.split.create_malformed_error(self.index)

    @property
    def name(self) -> str:
        return self.meta["name"]

    @property
    def digest(self) -> str:
        """The digest of the image as it was before packing."""
        return str(self.meta.get("digest") or compute_digest(self.members[self.meta["photo"]]))

    @property
    def has_labels(self) -> bool:
        return INSTANCES in self.members

    def photo(self, *, min_size: int | None = None) -> Image.Image:
        meta = self.meta
        # Previous releases packed a multi-frame file as one sample, of which the first frame is used.
        return read_frame(self.members[meta["photo"]], meta["name"], 0, min_size=min_size)

    def labels(self) -> Labels:
        meta = self.meta
        return decode_labels(self.members, name=self.name, void=meta["void"], orientation=meta["orientation"])


class Split:
    """A directory of shards, opened by its path or URL."""

    def __init__(self, location: str | Path) -> None:
        self.location, self.store = location, _open_store(location)
        self.manifest = self.store.read_manifest()
        self.store.validate_sizes(self.manifest)
        self.starts = np.cumsum([0, *(shard.samples for shard in self.manifest.shards)])
        """Shard i holds the samples from `starts[i]` to `starts[i + 1]`."""

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: int) -> Sample:
        return Sample(self, range(len(self))[index])

    def read_members(self, index: int) -> dict[str, Any]:
        shard_index = int(np.searchsorted(self.starts, index, side="right")) - 1
        shard = self.manifest.shards[shard_index]
        content = self.store.read_sample(shard, index - int(self.starts[shard_index]))
        # WebDataset's reader cannot seek, and so copies each member several times.
        try:
            with tarfile.TarFile(fileobj=io.BytesIO(content)) as tar:
                if self.manifest.source == EXTERNAL_SOURCE:
                    member = next(filter(is_image_member, tar))  # The index starts a sample at its image.
                    meta = {"name": f"{shard.file}/{member.name}", "path": member.name, "photo": "photo"}
                    return {"json": json.dumps(meta), "photo": content[member.offset_data :][: member.size]}
                return {
                    base_plus_ext(x.name)[1]: content[x.offset_data : x.offset_data + x.size] for x in tar
                }
        except (tarfile.TarError, StopIteration) as error:
            raise self.create_malformed_error(index) from error

    def create_malformed_error(self, index: int) -> InputError:
        sample = f"sample {index} of {self.location}"
        return InputError(f"{sample} does not match its manifest; pack the split again")

    def get_digests(self) -> list[str]:
        """Return the digest of each sample's image, from the manifest or else by reading the shards."""
        return self.manifest.photos or self.map(lambda index: self[index].digest, range(len(self)))

    def map[Key, Value](
        self, function: Callable[[Key], Value], keys: Iterable[Key], *, threads: int = 1
    ) -> list[Value]:
        """Map a `function` that reads this split over `keys`, with at least the store's `thread_count`."""
        if (threads := max(threads, self.store.thread_count)) == 1:
            return list(map(function, keys))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(function, keys))

    def read(self, indices: Iterable[int]) -> list[Sample]:
        return self.map(lambda index: self[index].load(), indices)

    def read_spaced(self, count: int) -> list[Sample]:
        """Read up to `count` samples, evenly spaced from the first to the last."""
        return self.read(self.get_spaced_indices(count))

    def get_spaced_indices(self, count: int) -> list[int]:
        return np.unique(np.linspace(0, len(self) - 1, min(count, len(self))).astype(int)).tolist()

    def require_labels(self) -> None:
        """Raise `InputError` unless every image has masks and its original size, which scores depend on."""
        prefix = f"{self.location} cannot be scored"
        if unlabelled_count := len(self) - self.manifest.labelled:
            raise InputError(f"{prefix}: {unlabelled_count} of {len(self)} images have no masks")
        if downscaled_count := self.manifest.downscaled_count:
            raise InputError(
                f"{prefix}: --max_side downscaled {downscaled_count} of its "
                f"{len(self)} images, which changes the scores; pack it without --max_side"
            )
        # A previous release's manifest has no count. Its runs must resume, so this is only a warning.
        if any("digest" in sample.meta for sample in self.read(range(min(len(self), 8)))):
            log.warning("%s was packed with --max_side, which changes its scores; repack it", self.location)


def verify_splits(location: str | Path) -> dict[str, Manifest]:
    """Verify the checksums of a split, or of each split in a local directory. Report all corrupt shards."""
    directory = Path(os.path.expanduser(location))
    is_split = is_url(location) or (directory / MANIFEST).exists()
    nested_splits = [] if is_split else list(map(str, find_splits(directory)))
    stores = {split.rstrip("/"): _open_store(split) for split in nested_splits or [str(location)]}
    manifests = {split: store.read_manifest() for split, store in stores.items()}
    corrupt_shards = [
        f"{split}/{shard.file}"
        for split, manifest in manifests.items()
        for shard in manifest.shards
        if not stores[split].is_intact(shard)
    ]
    if corrupt_shards:
        raise InputError(f"missing, corrupt or truncated: {', '.join(corrupt_shards)}")
    return manifests


def _open_store(location: str | Path) -> Store:
    if not is_url(location):
        return LocalStore(Path(os.path.expanduser(location)))
    from data_shards.remote import RemoteStore  # Local runs skip the slow network imports.

    return RemoteStore(str(location))
