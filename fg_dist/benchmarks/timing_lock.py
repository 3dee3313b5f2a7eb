"""A lock that lets benchmark processes compile concurrently, but times each exclusively."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO

import torch


def hold_shared_lock(directory: Path) -> None:
    """Block other processes' timings until this one takes the exclusive lock, releases the lock or exits."""
    fcntl.flock(_open_lock_file(directory), fcntl.LOCK_SH)


def release_lock(directory: Path) -> None:
    fcntl.flock(_open_lock_file(directory), fcntl.LOCK_UN)


@contextmanager
def hold_exclusive_lock(directory: Path) -> Iterator[None]:
    """Wait until no other process is compiling or being timed."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    # Linux drops the shared lock before it waits, so two processes cannot deadlock here.
    fcntl.flock(_open_lock_file(directory), fcntl.LOCK_EX)
    try:
        yield
    finally:
        release_lock(directory)


@cache
def _open_lock_file(directory: Path) -> IO[str]:
    return (directory / "timing.lock").open("a+")
