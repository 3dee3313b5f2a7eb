"""Packing sources into standard WebDataset tars, one shard per worker task."""

import json
import logging
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import webdataset as wds
from joblib import Parallel, delayed

from data_shards.downscaling import MIN_SIZE, downscale_sample
from data_shards.images import get_orientation, get_stored_size, open_single_frame, require_decodable
from data_shards.labels import INSTANCES
from data_shards.manifest import MANIFEST, SHARD_SIZE, Manifest, ShardEntry, compute_digest
from data_shards.sources import Record, fingerprint_records
from data_shards.stores import compute_sha256
from fg_dist.utils.errors import InputError
from fg_dist.utils.locks import acquire_lock_or_raise
from fg_dist.utils.progress import create_progress_bar

log = logging.getLogger(__name__)

_STAGED_FILE = re.compile(r"\d{6,}\.(tar|json)|manifest\.json|\.manifest\.json\.[0-9a-f]{32}")
"""Matches the files that packing writes in a split's staging directory. No other file is ever removed."""


@dataclass(frozen=True)
class ShardResult:
    """The result of writing or indexing a shard. It is saved, so that an interrupted command can resume."""

    shard: ShardEntry
    photos: list[str]
    """The digest of each sample's image."""
    problems: list[str]
    """The error message of each skipped sample."""
    downscaled_count: int = 0

    @classmethod
    def load(cls, record_path: Path, fingerprint: str) -> Self | None:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            if (saved := json.loads(record_path.read_bytes()))["stamp"] == fingerprint:
                shard = ShardEntry(**saved["shard"])
                return cls(shard, saved["photos"], saved["problems"], saved["downscaled_count"])
        return None

    def save(self, record_path: Path, fingerprint: str) -> Self:
        record_path.write_text(json.dumps({"stamp": fingerprint, **asdict(self)}))
        return self

    def log_skipped_samples(self) -> None:
        for problem in self.problems:
            log.warning("Skipped: %s", problem)

    @staticmethod
    def merge(source: str, results: "list[ShardResult]") -> Manifest:
        shards = [x.shard for x in results if x.shard.samples]
        digests = [digest for x in results for digest in x.photos]
        return Manifest(source, shards, digests, sum(x.downscaled_count for x in results))


@dataclass(frozen=True)
class _Downscaling:
    """Which images of a split are downscaled, and to what size."""

    max_side: int | None
    keeps_labelled: bool

    def downscale(self, members: dict[str, bytes]) -> dict[str, bytes]:
        if not self.max_side or (self.keeps_labelled and INSTANCES in members):
            return members
        return downscale_sample(members, self.max_side)


def pack(
    splits: Mapping[str, Sequence[Record]],
    out: Path,
    *,
    source: str,
    shard_size: int = SHARD_SIZE,
    workers: int | None = None,
    max_side: int | None = None,
    evaluation_splits: Collection[str] = (),
) -> dict[str, Manifest]:
    """Write `out/<split>/` for each split. The splits appear together, once all are complete.

    After an interruption or an invalid file, the shards whose sources have not changed are kept.
    `max_side` does not apply to the labelled images of `evaluation_splits`, whose scores it would change.
    """
    if shard_size < 1:
        raise InputError(f"--shard_size must be at least 1; got {shard_size}")
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1; got {workers}")
    if max_side is not None and max_side < MIN_SIZE:
        raise InputError(f"--max_side must be at least {MIN_SIZE} pixels; got {max_side}")
    for split, records in splits.items():
        if not records:
            raise InputError(f"the split '{split}' is empty")
        if os.path.lexists(out / split):
            raise InputError(f"{out / split} already exists; remove it or choose another output directory")
    # Jobs that pack different splits may share `out`.
    (staging := out / f".packing-{min(splits)}").mkdir(parents=True, exist_ok=True)
    with acquire_lock_or_raise(staging / "lock", f"another job is packing into {out}"):
        manifests = {}
        for split, records in splits.items():
            downscaling = _Downscaling(max_side, keeps_labelled=split in evaluation_splits)
            directory = staging / "splits" / split
            manifests[split] = _pack_split(records, directory, source, shard_size, workers, downscaling)
        for split, manifest in manifests.items():
            directory = staging / "splits" / split
            _remove_staged_files(directory, keep={MANIFEST, *(shard.file for shard in manifest.shards)})
            directory.rename(out / split)
    _remove_staging(staging)
    return manifests


def _remove_staged_files(directory: Path, *, keep: Collection[str] = ()) -> None:
    for path in list(directory.iterdir()):
        if _STAGED_FILE.fullmatch(path.name) and path.name not in keep:
            path.unlink()


def _remove_staging(staging: Path) -> None:
    """Remove what this command and interrupted ones wrote. A directory that contains other files remains."""
    (staging / "lock").unlink(missing_ok=True)
    split_directories = list(staging.glob("splits/*/"))
    for directory in split_directories:
        _remove_staged_files(directory)
    for directory in (*split_directories, staging / "splits", staging):
        with suppress(OSError):
            directory.rmdir()


def _pack_split(
    records: Sequence[Record],
    directory: Path,
    source: str,
    shard_size: int,
    workers: int | None,
    downscaling: _Downscaling,
) -> Manifest:
    directory.mkdir(parents=True, exist_ok=True)
    pack_shard = delayed(_pack_shard)
    tasks = (
        pack_shard(records[start : start + shard_size], start, directory / f"{i:06}.tar", downscaling)
        for i, start in enumerate(range(0, len(records), shard_size))
    )
    results = []
    # Starting a worker takes longer than writing one shard.
    job_count = 1 if len(records) <= shard_size else workers or -1
    with create_progress_bar(directory.name, len(records)) as bar:
        for result in Parallel(job_count, return_as="generator")(tasks):
            result.log_skipped_samples()
            results.append(result)
            bar.update(result.shard.samples + len(result.problems))
    if not (manifest := ShardResult.merge(source, results)).shards:
        raise InputError(f"the split '{directory.name}' has no readable image")
    manifest.write(directory)
    return manifest


def write_shard(samples: Iterable[tuple[int, dict[str, bytes]]], path: Path) -> ShardEntry:
    """Write a tar of the samples' members, keyed by each sample's index."""
    offsets, labelled_count = [0], 0
    # A fixed mtime makes the bytes, and with them the fingerprint, depend on the content alone.
    with path.open("wb") as sink, wds.TarWriter(sink, encoder=False, mtime=0) as tar:
        for index, members in samples:
            # The keys are indices, because WebDataset merges names that differ only after a dot.
            tar.write({"__key__": f"{index:09}", **members})
            offsets.append(tar.tarstream.offset)
            labelled_count += INSTANCES in members
    return create_shard_entry(path, offsets, labelled=labelled_count)


def create_shard_entry(path: Path, offsets: list[int], *, labelled: int) -> ShardEntry:
    with path.open("rb") as file:
        file.seek(offsets[0])
        crc32 = [zlib.crc32(file.read(end - file.tell())) for end in offsets[1:]]
    size = path.stat().st_size
    return ShardEntry(path.name, len(crc32), labelled, size, compute_sha256(path), offsets, crc32)


def _pack_shard(records: Sequence[Record], start: int, path: Path, downscaling: _Downscaling) -> ShardResult:
    mask_options = sorted({record.mask_options for record in records})
    fingerprint = f"{start} {fingerprint_records(records)} {mask_options} {downscaling}"
    saved = ShardResult.load(record_path := path.with_suffix(".json"), fingerprint)
    if saved and path.exists() and saved.shard.sha256 == compute_sha256(path):
        return saved
    digests, errors, downscaled_count = [], [], 0

    def read_valid_samples() -> Iterator[tuple[int, dict[str, bytes]]]:
        nonlocal downscaled_count
        for index, record in enumerate(records, start):
            try:
                content, original_members = read_validated_members(record)
                members = downscaling.downscale(original_members)
            except InputError as error:
                if record.required:
                    raise
                errors.append(str(error))
            else:
                digests.append(compute_digest(content))
                downscaled_count += members is not original_members
                yield index, members

    shard = write_shard(read_valid_samples(), path)
    return ShardResult(shard, digests, errors, downscaled_count).save(record_path, fingerprint)


def read_validated_members(record: Record) -> tuple[bytes, dict[str, bytes]]:
    """Read and validate a record. Return its image, and the tar members for the image and its labels."""
    try:
        content, labels = record.read()
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from error
    with open_single_frame(content, record.path) as image:
        size, exif_orientation = get_stored_size(image), get_orientation(image)
        suffix = "jpg" if image.format in ("JPEG", "MPO") else str(image.format).lower()
        require_decodable(image)
    for member, mask_content in labels.items():
        with open_single_frame(mask_content, f"the mask of {record.path}") as mask:
            if mask.size != size:
                raise InputError(f"{record.path} has size {size}, but its {member} has size {mask.size}")
            if len(mask.getbands()) != 1:
                raise InputError(f"the mask of {record.path} has mode {mask.mode}; expected one channel")
    meta: dict[str, object] = {"name": record.name, "path": record.path, "photo": suffix}
    meta |= {"orientation": exif_orientation, "void": record.void}
    meta |= {"boxes": record.num_boxes} if record.num_boxes else {}
    return content, {suffix: content, "json": json.dumps(meta).encode(), **labels}
