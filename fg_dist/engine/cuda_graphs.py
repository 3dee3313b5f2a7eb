"""Recording a function's kernels as one CUDA graph, so that Python need not launch them one by one."""

import logging
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fg_dist.utils.compat import clear_cublas_workspaces, tree_flatten, tree_leaves, tree_map_only
from fg_dist.utils.garbage_collection import pause_garbage_collection

log = logging.getLogger(__name__)

CAPTURE_LOCK = threading.RLock()
"""Other threads hold this during their CUDA calls, since a synchronising one would invalidate a capture."""
WARM_UP_CALLS = 2
"""The number of eager calls before a capture. The first compiles, and the second detects synchronisation."""


def get_signature(arguments: Any) -> tuple[Any, ...]:
    """Return the structure of `arguments`, with the shapes of their tensors and their other values."""
    leaves, structure = tree_flatten(arguments)
    return structure, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)


@contextmanager
def list_synchronizations() -> Iterator[list[str]]:
    """Yield a list that, after the block, holds the source location of each GPU synchronisation."""
    locations: list[str] = []
    with CAPTURE_LOCK, warnings.catch_warnings(record=True, action="always") as caught:
        previous_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield locations
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    sync_warnings = [x for x in caught if "called a synchronizing CUDA" in str(x.message)]
    locations += [f"{x.filename}:{x.lineno}" for x in sync_warnings]


@dataclass
class _Recording:
    signature: tuple[Any, ...]
    arguments: tuple[Any, ...]
    """A graph reads the addresses that it was recorded with."""
    call_count: int = 0
    graph: torch.cuda.CUDAGraph | None = None
    result: Any = None


class CudaGraphRunner[Result]:
    """A function that is recorded once for each signature of its arguments, and replayed from then on.

    Values that change between calls must be tensors. Results are valid until the next call. Each graph
    has a private memory pool, so only the newest `max_graphs` are kept.
    """

    replay_count: ClassVar[int] = 0
    """The number of replays in this process."""

    def __init__(self, function: Callable[..., Result], name: str, *, max_graphs: int) -> None:
        self.function, self.name = function, name
        self.synchronizes = False
        self._stream = torch.cuda.Stream()
        self._recordings = deque[_Recording](maxlen=max_graphs)

    @property
    def is_recorded(self) -> bool:
        return any(recording.graph is not None for recording in self._recordings)

    def __call__(self, *arguments: Any) -> Result:
        signature = get_signature(arguments)
        recording = next((x for x in self._recordings if x.signature == signature), None)
        if recording is None:
            recording = _Recording(signature, tree_map_only(Tensor, torch.empty_like, arguments))
            self._recordings.append(recording)
        for static, value in zip(tree_leaves(recording.arguments), tree_leaves(arguments), strict=True):
            if isinstance(value, Tensor):
                static.copy_(value)

        recording.call_count += 1
        if recording.call_count == WARM_UP_CALLS + 1 and not self.synchronizes:
            self._record_graph(recording)
        if recording.graph is not None:
            recording.graph.replay()
            CudaGraphRunner.replay_count += 1
        elif recording.call_count == WARM_UP_CALLS and not self.synchronizes:
            self._detect_synchronization(recording)
        else:
            self._run_function(recording)
        return recording.result

    def _run_function(self, recording: _Recording) -> None:
        # Libraries keep some state for each stream, which has to exist before the recording.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            recording.result = self.function(*recording.arguments)
        torch.cuda.current_stream().wait_stream(self._stream)

    def _detect_synchronization(self, recording: _Recording) -> None:
        """Run eagerly and check for synchronisation, since CUDA does not recover from a failed capture."""
        with list_synchronizations() as locations:
            self._run_function(recording)
        if locations:
            self.synchronizes = True
            log.info("%s is not recorded as a CUDA graph: it synchronises at %s", self.name, locations[0])

    def _record_graph(self, recording: _Recording) -> None:
        """Capture the graph. This runs no kernel, so the caller must then replay it."""
        recording.graph = torch.cuda.CUDAGraph()
        with CAPTURE_LOCK, pause_garbage_collection():
            # The graph must own its workspace for cuBLAS, since other recordings free the shared ones.
            clear_cublas_workspaces()
            # The loader's thread keeps pinning memory during the capture, which the default mode forbids.
            with torch.cuda.graph(recording.graph, stream=self._stream, capture_error_mode="thread_local"):
                recording.result = self.function(*recording.arguments)
            clear_cublas_workspaces()
