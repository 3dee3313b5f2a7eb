"""File locks between jobs. A killed job's lock is released, on any file system."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from fg_dist.utils.errors import InputError

LEASE_SECONDS = 30.0
"""Without `flock`, the holder renews a lease. It expires after this long without renewal."""


@contextmanager
def acquire_lock(path: Path, *, timeout: float = -1) -> Iterator[None]:
    """Hold the lock at `path`. Raise filelock's `Timeout` if it is not acquired in `timeout` seconds."""
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        # The file system lacks `flock`, as Lustre may. A dead holder is detected only when its lease expires.
        lock = SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
        lock.acquire(timeout if timeout < 0 else timeout + 1.5 * LEASE_SECONDS)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def acquire_lock_or_raise(path: Path, message: str) -> Iterator[None]:
    """Hold the lock at `path`, or raise `InputError(message)` if another job holds it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(acquire_lock(path, timeout=0))
        except Timeout:
            raise InputError(message) from None
        yield
