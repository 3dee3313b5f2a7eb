"""The interface between the training loop and a stage's model and losses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data_shards.order import BatchPartition
from data_shards.reader import Sample, Split
from data_shards.stream import Batch, Stream
from fg_dist.engine.runtime import Runtime
from fg_dist.transforms.decoding import PendingBatch, collate_samples
from fg_dist.utils.compat import tree_map_only


class Task[Inputs](nn.Module, ABC):
    """A batch goes through `load_sample`, `prepare` and `compute_losses`, in that order.

    The parameters that require gradients are trained. They and the buffers are checkpointed.

    A task draws random numbers only in `load_sample`. It keeps no counters either, since `progress`, the
    completed fraction of the run, follows from the step. So a resumed run equals an uninterrupted one.
    """

    lr_multipliers: Mapping[str, float] = {}
    """Learning rate multipliers, by parameter name prefix."""
    cpu_keys: Collection[str] = ()
    """The batch entries that `prepare` reads as Python numbers. Reading them from a GPU would block."""
    communicates_in_layers = False
    """Whether a forward pass calls collectives, which the check of CUDA graphs, on one rank, cannot test."""
    image_loader: Callable[..., dict[str, Any]] | None = None
    """The part of `load_sample` that yields `pixels`, for the check of `--decode auto`. It is picklable."""

    def __init__(self) -> None:
        super().__init__()
        self.runtime = Runtime(torch.device("cpu"), torch.float32)

    @abstractmethod
    def load_sample(self, sample: Sample, rng: np.random.Generator) -> dict[str, Any]:
        """Decode one image and draw all of its random numbers. This runs in a loader process."""

    @abstractmethod
    def prepare(self, micro_batches: list[Batch], progress: float) -> list[Inputs]:
        """Run the computations that need no gradients, on this rank's part of a global batch."""

    @abstractmethod
    def compute_losses(self, inputs: Inputs) -> dict[str, Tensor]:
        """Return `loss` and any other scalars to log, each a mean over the micro-batch's images."""

    @property
    def reads_images(self) -> bool:
        """Whether `load_sample` decodes images, which is unnecessary if all derived outputs are cached."""
        return True

    def check_training_data(self, split: Split) -> None:
        """Raise `InputError` if the task cannot train on this split."""

    def after_step(self, progress: float) -> None:
        """Update any state after each optimiser step. This runs without gradients."""

    def compile_and_cast(self, runtime: Runtime) -> None:
        """Switch to the run's precision and compilation. This runs once, when the task is on its device."""
        self.runtime = runtime

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.runtime.run(self.compute_losses, inputs)

    def get_parameter_groups(self) -> dict[float, dict[str, Tensor]]:
        """Return the trainable parameters, keyed by learning rate multiplier and then by name."""
        groups: dict[float, dict[str, Tensor]] = {}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                multipliers = (x for prefix, x in self.lr_multipliers.items() if name.startswith(prefix))
                groups.setdefault(next(multipliers, 1), {})[name] = parameter
        return groups

    def get_frozen_parameters(self) -> dict[str, Tensor]:
        """Return the parameters that checkpoints omit, unless a plug-in has changed them."""
        return {name: x for name, x in self.named_parameters() if not x.requires_grad}

    def find_plugins(self) -> dict[str, nn.Module]:
        """Return the submodules, by name, whose classes extend one of fg-dist's from outside it."""
        return {name: module for name, module in self.named_modules() if name and _is_plugin(type(module))}

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        moved = {name: x for name, x in batch.items() if name not in self.cpu_keys}
        return batch | tree_map_only((Tensor, PendingBatch), lambda x: x.to(device, non_blocking=True), moved)

    def create_stream(self, split: Split, partition: BatchPartition, *, seed: int) -> Stream:
        return Stream(split, self.load_sample, partition, seed=seed, collate=collate_samples)

    def create_example_batch(self, sample: Sample) -> Batch:
        """Return a batch of one sample, as the loader would deliver it."""
        arrays = self.load_sample(sample, np.random.default_rng(0))
        return collate_samples([{"index": sample.index, **arrays}])

    def compute_example_loss(self, batch: Batch, device: torch.device) -> Tensor:
        """Compute a batch's loss outside the loop, without an update. All ranks must call this."""
        with torch.no_grad():
            (inputs,) = self.prepare([self.to_device(batch, device)], progress=1)
        return self(inputs)["loss"]


def _is_plugin(module_class: type) -> bool:
    is_built_in = [base.__module__.startswith("fg_dist.") for base in module_class.__mro__]
    return any(is_built_in) and not is_built_in[0]


def compute_fade_weight(progress: float, end: float) -> float:
    """Return a weight that falls linearly from 1, and reaches 0 at `progress == end`."""
    return 1 - progress / end if progress < end else 0.0
