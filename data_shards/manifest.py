"""`manifest.json`: the shards of a split, and the byte range of each sample."""

import hashlib
import json
import re
import uuid
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fg_dist.utils.errors import InputError, format_one_line

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SHARD_SIZE = 256
EXTERNAL_SOURCE = "webdataset"
"""The `source` of third-party tars that were indexed in place. Their samples have no `json` member."""


def compute_digest(content: bytes) -> str:
    """Hash an image file's bytes, to identify the image across splits regardless of its name."""
    return hashlib.sha256(content).hexdigest()[:16]


@dataclass(frozen=True)
class ShardEntry:
    file: str
    samples: int
    labelled: int
    size: int
    sha256: str
    offsets: list[int]
    """Sample i is the bytes from `offsets[i]` to `offsets[i + 1]`."""
    crc32: list[int]
    """The checksum of each sample's bytes, so that every read is checked without hashing the whole shard."""

    def __post_init__(self) -> None:
        if not isinstance(self.file, str) or not re.fullmatch(r"(?!\.\.?$)[^/\0]{1,255}", self.file):
            raise ValueError(f"{self.file!r} is not a plain file name")
        integers = (self.samples, self.labelled, self.size, *self.offsets, *self.crc32)
        if any(type(x) is not int or not 0 <= x < 2**62 for x in integers):
            raise ValueError(f"the counts, offsets or checksums of {self.file} are malformed")
        if not len(self.offsets) - 1 == len(self.crc32) == self.samples >= self.labelled:
            raise ValueError(f"the samples, labelled, offsets and crc32 of {self.file} are inconsistent")
        if self.offsets != sorted(set(self.offsets)) or self.offsets[-1] > self.size:
            raise ValueError(f"the offsets of {self.file} must increase and not exceed its size {self.size}")
        if not re.fullmatch("[0-9a-f]{64}", self.sha256):  # The hash becomes a file name in the cache.
            raise ValueError(f"the sha256 of {self.file} is malformed; expected 64 hexadecimal digits")

    def get_byte_range(self, index: int) -> slice:
        return slice(self.offsets[index], self.offsets[index + 1])

    def matches_checksum(self, index: int, content: bytes) -> bool:
        """Return whether `content` matches the checksum of the sample at `index`."""
        return zlib.crc32(content) == self.crc32[index]


@dataclass(frozen=True)
class Manifest:
    source: str
    shards: list[ShardEntry]
    photos: list[str] = field(default_factory=list)
    """The digest of each sample's image, if recorded."""
    downscaled_count: int = 0
    """The number of images that `--max_side` has downscaled. Previous releases did not record it."""

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def labelled(self) -> int:
        return sum(shard.labelled for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        """A hash of the split's content, which does not depend on where the split is stored."""
        # The same third-party tars form a different split if another member is chosen as the image.
        image_digests = self.photos if self.source == EXTERNAL_SOURCE else []
        return compute_digest("".join([shard.sha256 for shard in self.shards] + image_digests).encode())

    def __str__(self) -> str:
        return f"{self.samples} images ({self.labelled} with masks) in {len(self.shards)} shard(s)"

    def write(self, directory: Path) -> None:
        content = {"format_version": FORMAT_VERSION, "samples": self.samples, **asdict(self)}
        (temporary_path := directory / f".{MANIFEST}.{uuid.uuid4().hex}").write_text(json.dumps(content))
        temporary_path.replace(directory / MANIFEST)

    @classmethod
    def read(cls, directory: Path) -> "Manifest":
        path = directory / MANIFEST
        if not directory.exists():
            raise InputError(f"{directory} does not exist")
        if not path.is_file():
            splits = " or ".join(str(split) for split in find_splits(directory))
            hint = f"specify one split: {splits}" if splits else "pack the images with `fg-dist shards` first"
            raise InputError(f"{directory} has no {MANIFEST}; {hint}")
        return cls.parse(path.read_bytes(), str(directory))

    @classmethod
    def parse(cls, text: bytes, location: str) -> "Manifest":
        path = f"{location}/{MANIFEST}"
        try:
            content = json.loads(text)
            if (version := content["format_version"]) != FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {format_one_line(version)}, "
                    f"and this fg-dist reads version {FORMAT_VERSION}; upgrade fg-dist"
                )
            shards = [ShardEntry(**shard) for shard in content["shards"]]
            digests, downscaled_count = list(content.get("photos", [])), content.get("downscaled_count", 0)
            manifest = cls(content["source"], shards, digests, downscaled_count)
            if manifest.samples != content["samples"] or len(manifest.photos) not in (0, manifest.samples):
                raise ValueError("'samples' does not match the counts in 'shards' or 'photos'")
            if not all(isinstance(x, str) and x.isascii() for x in (manifest.source, *manifest.photos)):
                raise ValueError("'source' and the items of 'photos' must be ASCII strings")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is corrupt: {format_one_line(error)}") from error
        if not manifest.samples:
            raise InputError(f"{location} is an empty split")
        return manifest


def find_splits(directory: Path) -> list[Path]:
    """Return the complete splits directly inside `directory`."""
    return sorted(path.parent for path in directory.glob(f"[!.]*/{MANIFEST}"))
