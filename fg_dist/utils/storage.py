"""Atomic file writes, ownership of output files, and versioned tensor files with a checksum."""

import hashlib
import json
import os
import shutil
import threading
import zlib
from collections import defaultdict
from collections.abc import Container, Iterator, KeysView, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fg_dist.utils.errors import InputError, format_one_line
from fg_dist.utils.write_errors import attach_path

STAGING_SUFFIX = ".unfinished"
_MAX_NAME_BYTES = 255


class CorruptFileError(InputError):
    """The file is malformed or fails its checksum."""


def require_absent(*paths: Path) -> None:
    """Raise `InputError` if any of `paths` exists, even as a dangling symlink."""
    for path in filter(os.path.lexists, paths):
        raise InputError(f"{path} already exists; remove it or choose another --out")


@contextmanager
def write_atomically(path: Path, *, overwrite: bool = True, fsync: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds.

    Without `overwrite`, `path` must be absent both before and after the block.
    """
    if not overwrite:
        require_absent(path)
    # Stage in a directory, since safetensors creates a temporary file next to its output.
    staging = path.with_name(f".{path.name}{STAGING_SUFFIX}")
    if len(encoded_name := os.fsencode(staging.name)) > _MAX_NAME_BYTES:
        staging = path.with_name(f".{hashlib.sha256(encoded_name).hexdigest()}{STAGING_SUFFIX}")
    temporary_path = staging / path.name
    staging.mkdir(exist_ok=True)
    try:
        with attach_path(path):
            yield temporary_path
            temporary_path.chmod(staging.stat().st_mode & 0o666)  # Safetensors ignores the umask.
            if fsync:
                with temporary_path.open("rb") as file:
                    os.fsync(file.fileno())
        if not overwrite:
            require_absent(path)
        temporary_path.replace(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


class OutputDirectory:
    """A directory in which `command` replaces only files that it wrote, and that are unmodified since.

    Each file's digest is appended to a hidden record before the file is renamed, so a killed process leaves
    no output unrecorded. There is one record per `rank`, since appends are not atomic on NFS. Thread-safe.
    """

    def __init__(self, path: Path, command: str, *, rank: int = 0) -> None:
        self.path, self._command, self._lock = path, command, threading.Lock()
        self._record_path = path / f".fg-dist-{command}.{rank}.jsonl"
        self._digests = defaultdict[str, set[str]](set)
        for record_path in self._find_records():
            for name, digest in read_json_lines(record_path, tuple[str, str]):
                self._digests[name].add(digest)

    @property
    def recorded_names(self) -> KeysView[str]:
        """The relative paths that `command` has written, regardless of their current content."""
        return self._digests.keys()

    def is_owned(self, name: str) -> bool:
        """Return whether the relative path `name` is a file whose content `command` wrote."""
        path, digests = self.path / name, self._digests.get(name)
        return digests is not None and _is_regular_file(path) and compute_file_digest(path) in digests

    def require_writable(self, *names: str) -> None:
        """Raise `InputError` for the first of `names` that exists and is not owned."""
        for name in names:
            if os.path.lexists(self.path / name) and not self.is_owned(name):
                raise InputError(
                    f"{self.path / name} already exists, and fg-dist {self._command} did not write its "
                    "content; move it or choose another --out"
                )

    @contextmanager
    def write_atomically(self, name: str, *, fsync: bool = True) -> Iterator[Path]:
        """Write the relative path `name` atomically, and record it. Create its parent directories."""
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path, fsync=fsync) as temporary_path:
            yield temporary_path
            if os.path.lexists(path):
                self._require_replaceable(name, temporary_path.read_bytes())
            digest = compute_file_digest(temporary_path)
            with self._lock:
                append_json_line(self._record_path, [name, digest])
                self._digests[name].add(digest)

    def write_files(self, contents: Mapping[str, bytes], *, fsync: bool = True) -> None:
        """Write `contents` by relative path. Write nothing if any of the paths must not be replaced."""
        for name, content in contents.items():
            self._require_replaceable(name, content)
        for name, content in contents.items():
            with self.write_atomically(name, fsync=fsync) as temporary_path:
                temporary_path.write_bytes(content)

    def remove_all_except(self, names: Container[str]) -> None:
        """Delete the owned files that are not in `names`."""
        root = self.path.resolve()
        for name in self._digests:
            # The record is untrusted input, so its paths must not escape the directory.
            if name not in names and (root / name).resolve().is_relative_to(root) and self.is_owned(name):
                (root / name).unlink()

    def release(self) -> None:
        """Delete the records, after which no file is owned."""
        for record_path in self._find_records():
            record_path.unlink()
        self._digests.clear()

    def _find_records(self) -> list[Path]:
        return list(self.path.glob(f".fg-dist-{self._command}.*.jsonl"))

    def _require_replaceable(self, name: str, content: bytes) -> None:
        """Besides an owned file, accept one equal to `content`, or a recorded output that was truncated."""
        if _is_regular_file(path := self.path / name) and path.stat().st_size <= len(content):
            existing = path.read_bytes()
            if existing == content or (name in self._digests and content.startswith(existing)):
                return
        self.require_writable(name)


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def append_json_line(path: Path, value: object) -> None:
    # The newline comes first, to terminate any incomplete line that a killed process left.
    with attach_path(path), path.open("a") as file:
        file.write(f"\n{json.dumps(value)}")


def read_json_lines(path: Path, schema: Any) -> Iterator[Any]:
    """Yield the lines of `path` as values of the type `schema`. Skip incomplete and invalid lines."""
    adapter = TypeAdapter(schema)
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                yield adapter.validate_python(json.loads(line))


def remove_staging_directories(directory: Path) -> list[Path]:
    """Remove the staging directories of killed writers, and return the files that were never written."""
    paths = []
    for staging in directory.glob(f".*{STAGING_SUFFIX}"):
        shutil.rmtree(staging)
        paths.append(directory / staging.stem[1:])
    return [path for path in paths if not path.exists()]


def find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, or else its nearest existing ancestor."""
    return next(x for x in (path, *path.absolute().parents) if x.exists())


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def read_json(path: Path, schema: Any) -> Any:
    """Read a JSON file, and validate its content against the type `schema`."""
    content = path.read_bytes()
    try:
        TypeAdapter(schema).validate_python(values := json.loads(content), strict=True)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise InputError(f"{path} is corrupt at {location}: {first_error['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is corrupt: {format_one_line(error)}") from error
    return values


def save_tensors(path: Path, tensors: dict[str, Tensor], info: dict[str, Any], *, version: int) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(info)
    metadata = {"format_version": str(version), "info": text, "crc32": compute_checksum(tensors, text)}
    with write_atomically(path) as temporary_path:
        try:
            save_file(tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise InputError(f"cannot write {path}: {error}") from error


def load_tensors(path: Path, *, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the tensors and the info of a file whose format version is at most `version`."""
    with _open_tensor_file(path, version) as (file, metadata):
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    if compute_checksum(tensors, metadata["info"]) != metadata["crc32"]:
        raise CorruptFileError(f"{path} is corrupt: its checksum differs")
    return tensors, _parse_info(path, metadata)


def read_info(path: Path, *, version: int) -> dict[str, Any]:
    """Read only the info, without verifying the checksum."""
    with _open_tensor_file(path, version) as (_, metadata):
        return _parse_info(path, metadata)


@contextmanager
def _open_tensor_file(path: Path, version: int) -> Iterator[tuple[Any, dict[str, str]]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if not {"format_version", "info", "crc32"} <= metadata.keys():
                raise CorruptFileError(f"{path} is corrupt, or was not written by fg-dist")
            if metadata["format_version"] not in map(str, range(1, version + 1)):
                raise InputError(
                    f"{path} has format version {metadata['format_version'][:20]}, "
                    f"and this fg-dist reads version {version}; upgrade fg-dist"
                )
            yield file, metadata
    except SafetensorError as error:
        raise CorruptFileError(f"{path} is corrupt: {error}") from error


def _parse_info(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(info := json.loads(metadata["info"]), dict):
            return info
    raise CorruptFileError(f"{path} is corrupt, or was not written by fg-dist")


def require_shapes(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Raise `InputError` for the first tensor that is missing, unexpected, or of the wrong shape or dtype."""
    for name, tensor in expected.items():
        if name not in actual:
            raise InputError(f"the tensor {name} is missing")
        if actual[name].shape != tensor.shape:
            raise InputError(f"{name} has shape {tuple(actual[name].shape)}; expected {tuple(tensor.shape)}")
        if actual[name].is_floating_point() != tensor.is_floating_point():
            raise InputError(f"{name} has dtype {actual[name].dtype}; expected {tensor.dtype}")
    if unexpected := actual.keys() - expected.keys():
        raise InputError(f"the tensor {min(unexpected)} is unexpected")


def compute_checksum(tensors: dict[str, Tensor], text: str = "") -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(name.encode(), crc)
        crc = zlib.crc32(tensors[name].cpu().flatten().view(torch.uint8).numpy().data, crc)
    return str(crc)
