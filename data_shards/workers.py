"""Loader worker processes: prefetching, error propagation and shutdown."""

import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import Generator
from torch.utils.data import DataLoader, Dataset, get_worker_info

from fg_dist.utils.errors import InputError
from fg_dist.utils.garbage_collection import pause_garbage_collection
from fg_dist.utils.signals import STOP_SIGNALS

SHARED_MEMORY_HINT = (
    "give the job more shared memory (--mem under SLURM, --shm-size in Docker), or lower --workers or "
    "--micro_batch_size"
)

_MAX_SOCKET_DIRECTORY_BYTES = 70
"""A socket's path has at most 107 bytes, of which multiprocessing uses 32."""


def prefetch[Key, Item](
    load: Callable[[Key], Item], keys: Sequence[Key], *, workers: int, pin_memory: bool = False
) -> Iterator[Item]:
    """Yield `map(load, keys)`, computed ahead in `workers` processes."""
    loader = DataLoader(
        _FunctionDataset(load, keys),
        batch_size=None,
        collate_fn=lambda item: item,
        num_workers=workers,
        worker_init_fn=_initialize_worker,
        # Forking gives the worker a single thread, which `_initialize_worker` relies on.
        multiprocessing_context="fork" if workers else None,
        pin_memory=pin_memory,
        generator=Generator(),  # Otherwise each new loader would advance torch's global generator.
    )
    with pause_garbage_collection():  # Workers inherit this, until `_initialize_worker` has run.
        items = iter(loader)
    for item in items:
        if isinstance(item, InputError | OSError):
            raise item
        yield item


@dataclass
class _FunctionDataset[Key, Item](Dataset):
    load: Callable[[Key], Item]
    keys: Sequence[Key]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> "Item | _PickledItem | InputError | OSError":
        try:
            item = self.load(self.keys[index])
            return _PickledItem(item) if get_worker_info() else item
        except (InputError, OSError) as error:
            return error  # If raised in a worker, the error would arrive with a traceback as its message.
        except RuntimeError as error:
            if "No space left on device" not in str(error):
                raise
            return InputError(f"/dev/shm is too small for the loader's batches; {SHARED_MEMORY_HINT}")


class _PickledItem:
    """An item that a worker has pickled in advance. It unpickles as the item itself.

    A queue pickles on a background thread that only prints its errors, so the trainer would hang.
    """

    def __init__(self, item: object) -> None:
        self.content = bytes(ForkingPickler.dumps(item))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.content,)


def _initialize_worker(_worker_id: int) -> None:
    """Make this worker exit only when its parent exits or signals it."""
    gc.freeze()  # Finalising an inherited CUDA object would abort the worker.
    gc.enable()
    parent = multiprocessing.parent_process()
    assert parent

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    def exit_on_parent_signal() -> None:
        # An exiting Python process sends SIGTERM to its workers, and then waits for them.
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Every later thread inherits this.
    for target in (exit_with_parent, exit_on_parent_signal):
        threading.Thread(target=target, daemon=True).start()
    if len(os.fsencode(tempfile.gettempdir())) > _MAX_SOCKET_DIRECTORY_BYTES:
        tempfile.tempdir = "/tmp"  # Tensors are passed through a socket in this directory.
