"""Indexing existing WebDataset tars in place, so that they can be used as a split."""

import logging
import os
import re
import tarfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath

from joblib import Parallel, delayed

from data_shards.images import is_image_member, open_single_frame, require_decodable
from data_shards.manifest import EXTERNAL_SOURCE, MANIFEST, Manifest, compute_digest
from data_shards.stores import read_byte_range
from data_shards.writer import ShardResult, create_shard_entry
from fg_dist.utils.errors import InputError
from fg_dist.utils.progress import create_progress_bar

log = logging.getLogger(__name__)

_ANNOTATION_PATTERN = re.compile(
    r"(depth|disp(arity)?|mask|seg(m|mentation)?|semseg|semantic|panoptic|label|class(es)?|instance|flag|"
    r"normal|flow|gt|ann(otation)?|alpha|matte|trimap|edge)s?"
)
_IMAGE_PATTERN = re.compile(r"rgba?|photo|image|img|colou?r")


def index_tars(directory: Path, *, photo: str | None = None) -> Manifest:
    """Write a manifest next to the tars, which are not modified. `photo` selects a sample's image member."""
    _require_no_manifest(directory)
    tar_paths = sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() == ".tar")
    if not tar_paths:
        raise InputError(f"{directory} contains no .tar files; compressed archives cannot be read in place")
    (record_directory := directory / ".indexing").mkdir(exist_ok=True)
    record_paths = {path: record_directory / f"{path.name}.json" for path in tar_paths}
    tasks = (delayed(_index_or_resume)(path, photo, record_paths[path]) for path in tar_paths)
    results, incomplete_names = [], []
    with create_progress_bar("indexing", len(tar_paths), unit="tars") as bar:
        outcomes = Parallel(-1, prefer="threads", return_as="generator")(tasks)
        for result, path in zip(outcomes, tar_paths, strict=True):
            if result:
                result.log_skipped_samples()
                results.append(result)
            else:
                incomplete_names.append(path.name)
            bar.update()
    if incomplete_names:
        raise InputError(
            f"{len(incomplete_names)} of the {len(tar_paths)} tars in {directory} are truncated, corrupt or "
            f"compressed: {', '.join(incomplete_names)}. Download them again (rerunning a stopped "
            "img2dataset command redoes its unfinished tars), or move them out of the directory to index "
            "the others; then repeat this command"
        )
    if not (manifest := ShardResult.merge(EXTERNAL_SOURCE, results)).shards:
        raise InputError(f"the tars in {directory} contain no images" + (f" named {photo}" if photo else ""))
    _require_no_manifest(directory)  # Indexing can take hours.
    manifest.write(directory)
    for record_path in record_paths.values():
        record_path.unlink(missing_ok=True)
    with suppress(OSError):  # It contains other files.
        record_directory.rmdir()
    return manifest


def _require_no_manifest(directory: Path) -> None:
    if os.path.lexists(directory / MANIFEST):
        raise InputError(f"{directory / MANIFEST} already exists; move or remove it to index the tars again")


def _index_or_resume(path: Path, member_name: str | None, record_path: Path) -> ShardResult | None:
    """Index a tar or load its saved result. Return None unless it is a complete, uncompressed tar."""
    fingerprint = f"{path.stat().st_size} {path.stat().st_mtime_ns} {member_name}"
    try:
        saved = ShardResult.load(record_path, fingerprint)
        return saved or _index_tar(path, member_name).save(record_path, fingerprint)
    except tarfile.TarError:
        return None


def _index_tar(path: Path, member_name: str | None) -> ShardResult:
    """Index one tar. A sample spans the bytes from its image to the next image; other members are ignored."""
    image_members, end_offset = _list_image_members(path)
    samples = defaultdict(list)
    for member in image_members:
        name = PurePosixPath(member.name)
        samples[f"{name.parent}/{name.name.partition('.')[0]}".removeprefix("./")].append(member)
    selected, errors = [], []
    for key, members in samples.items():
        extensions = list(dict.fromkeys(map(_get_extension, members)))
        sample = f"the sample {key} of {path}"
        if not (extension := _select_image_extension(extensions, member_name, sample)):
            errors.append(f"{sample} has only {', '.join(extensions)}; see --photo")
        selected += [member for member in members if _get_extension(member) == extension]

    offsets, digests = [], []
    for member in sorted(selected, key=lambda x: x.offset):
        content = read_byte_range(path, slice(member.offset_data, member.offset_data + member.size))
        try:
            with open_single_frame(content, f"{member.name} in {path}") as image:
                require_decodable(image)
        except InputError as error:
            errors.append(str(error))
        else:
            offsets.append(member.offset)
            digests.append(compute_digest(content))
    errors += [] if image_members else [f"{path} contains no images"]
    return ShardResult(create_shard_entry(path, [*offsets, end_offset], labelled=0), digests, errors)


def _list_image_members(path: Path) -> tuple[list[tarfile.TarInfo], int]:
    """Return the tar's image members, and the byte offset at which its content ends."""
    with tarfile.TarFile(path) as tar:
        image_members = [member for member in tar if is_image_member(member)]
        end_offset = tar.offset
    if read_byte_range(path, slice(end_offset, end_offset + tarfile.BLOCKSIZE)) != bytes(tarfile.BLOCKSIZE):
        # `tarfile` treats a corrupt header as the end of the archive.
        raise tarfile.ReadError(f"no end-of-archive marker at byte {end_offset}")
    return image_members, end_offset


def _get_extension(member: tarfile.TarInfo) -> str:
    """Return the part of a member's name after the sample's key, such as `depth.png`."""
    return PurePosixPath(member.name).name.partition(".")[2]


def _select_image_extension(extensions: list[str], requested: str | None, sample: str) -> str | None:
    def has_matching_word(pattern: re.Pattern[str], extension: str) -> bool:
        return any(map(pattern.fullmatch, re.split(r"[^a-z]+", extension.lower())))

    if requested:
        requested = requested.lower().lstrip(".")
        candidates = [x for x in extensions if requested in (x.lower(), x.lower().rpartition(".")[0])]
    else:
        candidates = [x for x in extensions if not has_matching_word(_ANNOTATION_PATTERN, x)]
        candidates = [x for x in candidates if has_matching_word(_IMAGE_PATTERN, x)] or candidates
    if len(candidates) > 1:
        hint = f"select one, as in --photo {candidates[0]}"
        raise InputError(f"{sample} has the image members {', '.join(extensions[:8])}; {hint}")
    return next(iter(candidates), None)
