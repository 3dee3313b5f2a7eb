"""Terminating every rank when one of them fails.

NCCL does not detect a peer's exception, so the other ranks would hold their GPUs until their next collective
timed out. Failures are therefore also reported through the rendezvous store.
"""

import itertools
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

import torch.distributed as dist

from fg_dist.utils.distributed import get_rank, get_world_size
from fg_dist.utils.errors import format_one_line

POLL_SECONDS = 0.25
GRACE_SECONDS = 5
"""The delay before exiting, which lets each rank report an error that occurs on all ranks at once."""
ORPHAN_SECONDS = 300
"""The delay after losing the store, which ends with the first node's launcher. It allows a final save."""

_block_indices = itertools.count()
"""Each outermost block has a unique key, since a program may catch an error and train again."""
_outermost_block = threading.Lock()


@contextmanager
def abort_on_peer_failure() -> Iterator[None]:
    """If the block raises on any rank, every other rank that is still within it exits with status 1."""
    if get_world_size() == 1 or not _outermost_block.acquire(blocking=False):
        yield
        return
    key, has_exited = f"fg_dist/failure/{next(_block_indices)}", threading.Event()
    store = cast(dist.ProcessGroup, dist.group.WORLD).get_group_store()
    try:
        # The thread uses a separate connection, since a blocking call blocks all others on its connection.
        threading.Thread(target=_poll_for_failure, args=(store.clone(), key, has_exited), daemon=True).start()
        yield
    except Exception as error:
        has_exited.set()
        cause = f"{type(error).__name__}: {format_one_line(error)}"
        with suppress(dist.DistError):
            store.compare_set(key, "", f"rank {get_rank()}, on {socket.gethostname()}, failed with {cause}")
            time.sleep(4 * POLL_SECONDS)  # The store may end with this process.
        raise
    finally:
        has_exited.set()
        _outermost_block.release()


def _poll_for_failure(store: dist.Store, key: str, has_exited: threading.Event) -> None:
    try:
        while not store.check([key]):
            if has_exited.wait(POLL_SECONDS):
                return
        failure, seconds = store.get(key).decode(), GRACE_SECONDS
    except dist.DistError:
        failure, seconds = "the first node is unreachable", ORPHAN_SECONDS
    if not has_exited.wait(seconds):
        os.write(2, f"\nerror: {failure}\n".encode())
        os._exit(1)  # The main thread may be within a collective, where no exception can reach it.
