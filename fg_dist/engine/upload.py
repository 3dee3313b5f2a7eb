"""Moving batches to the GPU, and decoding them there, one step ahead on another thread and stream."""

import threading
from collections.abc import Callable, Generator, Iterator
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from data_shards.stream import Batch
from fg_dist.engine.cuda_graphs import CAPTURE_LOCK
from fg_dist.utils.compat import tree_leaves

JOIN_TIMEOUT_SECONDS = 10
"""A thread that waits for a stalled loader must not block a stopping run. It exits by itself."""


class _Upload(NamedTuple):
    batches: list[Batch]
    event: torch.cuda.Event


def upload_ahead(
    steps: Iterator[list[Batch]], to_device: Callable[[Batch], Batch], device: torch.device
) -> Generator[list[Batch], None, None]:
    """Yield each step's micro-batches on `device`, ready for the current stream. This closes `steps`."""
    if device.type != "cuda":
        yield from steps
        return
    device_index = torch.cuda.current_device() if device.index is None else device.index
    # At the default priority, each of the decoder's synchronisations would queue behind the step's kernels.
    stream = torch.cuda.Stream(device_index, priority=-1)
    close_steps = steps.close if isinstance(steps, Generator) else lambda: None
    requests, results = SimpleQueue[bool](), SimpleQueue[_Upload | BaseException | None]()

    def upload_next_step() -> _Upload | None:
        if (loaded := next(steps, None)) is None:
            return None
        with CAPTURE_LOCK, torch.cuda.stream(stream):
            upload = _Upload([to_device(batch) for batch in loaded], torch.cuda.Event())
            upload.event.record(stream)
        return upload

    def serve_requests() -> None:
        try:
            with CAPTURE_LOCK:
                torch.cuda.set_device(device_index)
            while requests.get():
                results.put(upload_next_step())
        except BaseException as error:
            results.put(error)
        finally:
            close_steps()

    thread = threading.Thread(target=serve_requests, name="upload", daemon=True)
    try:
        # The first step forks the workers and installs signal handlers, which only the main thread can do.
        # It also imports and compiles the decoder, which would otherwise race with torch.compile.
        result: _Upload | BaseException | None = upload_next_step()
        thread.start()
        while isinstance(result, _Upload):
            requests.put(True)
            yield _wait_for_upload(result, device_index)
            result = results.get()
        if result is not None:
            raise result
    finally:
        requests.put(False)
        if thread.ident is None:
            close_steps()
        else:
            thread.join(JOIN_TIMEOUT_SECONDS)


def _wait_for_upload(upload: _Upload, device_index: int) -> list[Batch]:
    """Make the current stream wait for `upload`, without blocking the CPU, and return its batches."""
    stream = torch.cuda.current_stream(device_index)
    stream.wait_event(upload.event)
    for leaf in tree_leaves(upload.batches):
        if isinstance(leaf, Tensor) and leaf.is_cuda:
            leaf.record_stream(stream)  # Otherwise a later upload could reuse memory that a step still reads.
    return upload.batches
