"""A split at a URL, read through fsspec: HTTP, S3, or any other storage that it has a plug-in for."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
import fsspec
import tenacity
import urllib3
from botocore.exceptions import NoCredentialsError

from data_shards.manifest import MANIFEST, Manifest, ShardEntry
from data_shards.shard_cache import ShardCache
from data_shards.stores import compute_sha256, read_byte_range
from data_shards.urls import require_no_credentials
from fg_dist.utils.errors import InputError

log = logging.getLogger(__name__)

MAX_ATTEMPTS, INITIAL_BACKOFF_SECONDS = 7, 0.5
"""The backoff doubles after each attempt, which covers an outage of about 30 seconds."""
RETRY_AFTER_TIMEOUT_SECONDS = 900
"""The maximum total time to wait for a server that responds with Retry-After."""


class _ChecksumError(Exception):
    """A checksum mismatch. It is retried, since it may come from the transfer."""

    def __init__(self) -> None:
        super().__init__("the file is corrupt or truncated")


class RemoteStore:
    """A split at a URL. Whole shards are cached; while the cache is full, single samples are fetched."""

    thread_count = 8

    def __init__(self, url: str) -> None:
        require_no_credentials(url)
        self.url, self.scheme = url.rstrip("/"), urlsplit(url).scheme
        self.is_anonymous = False
        self.is_http = self.scheme in ("http", "https")
        self.cache = ShardCache.from_environment()
        try:
            fsspec.get_filesystem_class(self.scheme)
        except (ValueError, ImportError) as error:
            raise InputError(f"{url} cannot be read: {error}") from error

    def read_manifest(self) -> Manifest:
        request = partial(self._read_with_anonymous_fallback, self._get_url(MANIFEST))
        return Manifest.parse(self._call_with_retries(MANIFEST, request), self.url)

    def validate_sizes(self, manifest: Manifest) -> None:
        """Do nothing, since checking would cost every rank one request for each shard."""

    def read_sample(self, shard: ShardEntry, index: int) -> bytes:
        return self._call_with_retries(shard.file, partial(self._fetch_sample, shard, index))

    def is_intact(self, shard: ShardEntry) -> bool:
        def verify_download(path: Path) -> bool:
            try:
                self._download(shard, path)
            except (FileNotFoundError, _ChecksumError):
                return False
            return True

        with tempfile.TemporaryDirectory() as directory:
            return self._call_with_retries(shard.file, partial(verify_download, Path(directory, shard.file)))

    def _read_with_anonymous_fallback(self, url: str) -> bytes:
        """Read `url`, and fall back to anonymous access. A public S3 bucket requires `anon=True`."""
        try:
            return self._get_filesystem().cat_file(url)
        except (NoCredentialsError, PermissionError):
            if self.scheme in ("s3", "s3a"):
                with suppress(PermissionError):
                    content = fsspec.filesystem(self.scheme, anon=True).cat_file(url)
                    self.is_anonymous = True
                    return content
            raise

    def _fetch_sample(self, shard: ShardEntry, index: int) -> bytes:
        byte_range = shard.get_byte_range(index)
        if path := self.cache.get(shard, partial(self._download, shard)):
            with suppress(FileNotFoundError):  # Another reader has just removed it.
                if shard.matches_checksum(index, content := read_byte_range(path, byte_range)):
                    return content
                path.unlink()  # The cached copy was corrupted after its download was verified.
        # Some servers ignore ranges. With `start` and `end`, fsspec would reject their responses.
        start, end = byte_range.start, byte_range.stop
        headers = {"Range": f"bytes={start}-{end - 1}"}
        options = {"headers": headers} if self.is_http else {"start": start, "end": end}
        content = self._get_filesystem().cat_file(self._get_url(shard.file), **options)
        if len(content) == shard.size:
            content = content[byte_range]
        if not shard.matches_checksum(index, content):
            raise _ChecksumError
        return content

    def _download(self, shard: ShardEntry, path: Path) -> None:
        self._get_filesystem().get_file(self._get_url(shard.file), str(path))
        if compute_sha256(path) != shard.sha256:
            raise _ChecksumError

    def _get_url(self, file: str) -> str:
        return f"{self.url}/{quote(file) if self.is_http else file}"

    def _get_filesystem(self) -> Any:
        """Return the file system. It is not stored, since it is invalid after a fork; fsspec caches it."""
        if not self.is_http:
            return fsspec.filesystem(self.scheme, **({"anon": True} if self.is_anonymous else {}))
        # There is no limit on the total time, since a shard may be large.
        timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
        # Re-quoting a signed redirect URL would break its signature.
        options = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
        return fsspec.filesystem(self.scheme, client_kwargs=options, retries=0)  # The caller retries.

    def _call_with_retries[Value](self, file: str, request: Callable[[], Value]) -> Value:
        url = self._get_url(file)

        def log_retry(state: Any) -> None:
            if state.attempt_number == (2 if _get_retry_after(state) is None else 1):
                log.warning("Retrying %s: %s", url, _format_error(state.outcome.exception()))

        def get_delay(state: Any) -> float:
            backoff = INITIAL_BACKOFF_SECONDS * 2 ** (min(state.attempt_number, MAX_ATTEMPTS) - 1)
            return max(backoff, _get_retry_after(state) or 0)

        def should_stop(state: Any) -> bool:
            if (retry_after := _get_retry_after(state)) is None:
                return state.attempt_number >= MAX_ATTEMPTS
            return state.seconds_since_start + retry_after > RETRY_AFTER_TIMEOUT_SECONDS

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=should_stop,
            wait=get_delay,
            before_sleep=log_retry,
            reraise=True,
        )
        try:
            return retrying(request)
        except Exception as error:  # The exception types depend on the storage backend.
            raise InputError(f"{url} cannot be read: {_format_error(error)}") from error


def _get_retry_after(state: Any) -> float | None:
    """Return the delay in seconds from the Retry-After header of the last response, if it had one."""
    error = state.outcome.exception()
    if isinstance(error, aiohttp.ClientResponseError) and error.headers and "Retry-After" in error.headers:
        with suppress(urllib3.exceptions.InvalidHeader):
            return urllib3.Retry().parse_retry_after(error.headers["Retry-After"])
    return None


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status >= 500 or error.status in (408, 429)
    permanent_errors = FileNotFoundError | PermissionError | NoCredentialsError
    return isinstance(error, Exception) and not isinstance(error, permanent_errors)


def _format_error(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError):
        return "it does not exist"
    if isinstance(error, aiohttp.ClientResponseError):  # The error's full text may contain a signed URL.
        return f"{error.status} {error.message}"
    return " ".join(str(error).split()) or type(error).__name__
