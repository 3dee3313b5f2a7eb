"""Tuning glibc's allocator. This is irreversible, so only commands may call it, not library code."""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse.

    By default it returns every large tensor to the system, and the next one then faults in each page again.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
