"""A task's device and precision, and its use of torch.compile and CUDA graphs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from fg_dist.engine.cuda_graphs import CudaGraphRunner
from fg_dist.engine.hardware import get_cores_per_rank
from fg_dist.transforms.decoding import Decoder
from fg_dist.utils.compat import patch_autograd_config, patch_inductor_config, tree_map_only
from fg_dist.utils.errors import format_one_line

Graphs = Literal["none", "parts", "step"]
"""Under `parts`, each frozen network has a CUDA graph, and so have the compiled forward and backward passes.
Under `step`, one graph holds those passes for all micro-batches, the clipping and the update."""

MIN_SAMPLES_TO_COMPILE = 30_000
"""The number of training samples from which compiling saves time on a GPU."""
MAX_COMPILE_WORKERS = 8
"""Each compile worker imports torch, and by default Inductor would start up to 32 for every rank."""


@dataclass
class Runtime:
    device: torch.device
    dtype: torch.dtype
    """The dtype of matrix products."""
    compiles: bool = False
    graphs: Graphs = "none"
    decoder: Decoder = "cpu"
    compile_failure: str | None = None
    """The reason why compiling failed, if it did. From then on, every function runs eagerly."""
    _compiled: dict[Callable[..., Any], Callable[..., Any]] = field(default_factory=dict)
    _runners: dict[Callable[..., Any], CudaGraphRunner[Any]] = field(default_factory=dict)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)

    def run[**P, Result](self, function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs) -> Result:
        """Call `function`, compiled if this run compiles.

        It must trace as one graph. Under CUDA graphs, its results are valid until the next `begin_step`.
        """
        if not self.compiles or self.compile_failure:
            return function(*args, **kwargs)
        try:
            with configure_compiler():
                if function not in self._compiled:
                    mode = "reduce-overhead" if self.graphs == "parts" and torch.is_grad_enabled() else None
                    compiled = torch.compile(function, fullgraph=True, dynamic=False, mode=mode)
                    self._compiled[function] = compiled
                return self._compiled[function](*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Dynamo, Inductor, Triton and the C compiler raise different types.
            failure = f"{type(error).__name__}: {format_one_line(error)}"
        result = function(*args, **kwargs)  # If this also raises, the error is not a compilation failure.
        self.compile_failure = failure
        return result

    def replay_frozen[Result](self, function: Callable[..., Result], /, *arguments: Any) -> Result:
        """Call a `function` that needs no gradients, as one CUDA graph if this run uses any."""
        if self.graphs == "none":
            return function(*arguments)
        if function not in self._runners:
            # Micro-batches have up to two sizes.
            self._runners[function] = CudaGraphRunner(function, function.__qualname__, max_graphs=2)
        # The next micro-batch overwrites the graph's outputs.
        return tree_map_only(Tensor, torch.clone, self._runners[function](*arguments))

    def begin_step(self) -> None:
        if self.compiles and self.graphs == "parts":
            torch.compiler.cudagraph_mark_step_begin()

    @contextmanager
    def override(self, **fields: Any) -> Iterator[None]:
        """Override `fields`, such as `compiles=False`, within the block."""
        previous = {name: getattr(self, name) for name in fields}
        vars(self).update(fields)
        try:
            yield
        finally:
            vars(self).update(previous)


@contextmanager
def configure_compiler() -> Iterator[None]:
    """Set the autograd and Inductor options of torch.compile within the block."""
    has_thread_count = "TORCHINDUCTOR_COMPILE_THREADS" in os.environ
    workers = {} if has_thread_count else {"compile_threads": min(_count_cores(), MAX_COMPILE_WORKERS)}
    # Without autocast, as in eager mode, the backward pass of an fp32 loss is not computed in bf16.
    # Lazy lowering would compile within the backward pass, where no eager fallback is possible.
    autograd_options = {"backward_pass_autocast": "off", "force_non_lazy_backward_lowering": True}
    with patch_autograd_config(**autograd_options), patch_inductor_config(**workers):
        yield


_count_cores = cache(get_cores_per_rank)
"""Counting reads the cgroup's files, which is too slow for every step."""
