"""The order of training samples, and its partition into ranks and micro-batches."""

import math
from dataclasses import dataclass

import numpy as np

from fg_dist.utils.errors import InputError

SHUFFLE_WINDOW = 64
"""Shards are shuffled, then samples within this many shards, so that few files are read at a time."""

_SHARD_ORDER, _SAMPLE_ORDER, _AUGMENTATION = range(3)


class SampleOrder:
    """Maps each position of the training sequence to a sample. It stores one window of indices at a time."""

    def __init__(self, starts: np.ndarray, seed: int, *, window: int = SHUFFLE_WINDOW) -> None:
        self.starts, self.seed, self.window = starts, seed, window
        self._window_start, self._indices = 0, np.empty(0, dtype=np.int64)

    def __getitem__(self, position: int) -> tuple[int, int]:
        """Return the epoch, and the sample's index in its split."""
        epoch, offset = divmod(position, int(self.starts[-1]))
        if not 0 <= position - self._window_start < len(self._indices):
            shards = self._create_rng(_SHARD_ORDER, epoch, 0).permutation(len(self.starts) - 1)
            window_offsets = np.cumsum([0, *np.diff(self.starts)[shards]])[: -1 : self.window]
            window_index = int(np.searchsorted(window_offsets, offset, side="right")) - 1
            window_shards = shards[window_index * self.window : (window_index + 1) * self.window]
            indices = np.concatenate([np.arange(self.starts[i], self.starts[i + 1]) for i in window_shards])
            self._indices = self._create_rng(_SAMPLE_ORDER, epoch, window_index).permutation(indices)
            self._window_start = position - offset + int(window_offsets[window_index])
        return epoch, int(self._indices[position - self._window_start])

    def create_sample_rng(self, epoch: int, index: int) -> np.random.Generator:
        return self._create_rng(_AUGMENTATION, epoch, index)

    def _create_rng(self, stream_id: int, epoch: int, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream_id, epoch, index])


@dataclass(frozen=True)
class BatchPartition:
    """One rank's part of every global batch."""

    batch_size: int
    micro_batch_size: int
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        if self.batch_size < self.world_size * self.num_micro_batches:
            raise InputError(
                f"batch_size {self.batch_size} is too small for {self.world_size} processes with "
                f"{self.num_micro_batches} micro-batch(es) each; make it a multiple of {self.world_size}"
            )

    @property
    def num_micro_batches(self) -> int:
        """The micro-batch count of a step. It is equal on all ranks, as a backward pass may communicate."""
        return math.ceil(self.batch_size / (self.world_size * self.micro_batch_size))

    @property
    def max_micro_batch_size(self) -> int:
        return math.ceil(self.batch_size / (self.world_size * self.num_micro_batches))

    def get_positions(self, step: int) -> list[range]:
        """Return the sequence positions of each of this rank's micro-batches."""
        count, start = self.num_micro_batches, step * self.batch_size
        total = self.world_size * count
        return [
            range(start + index * self.batch_size // total, start + (index + 1) * self.batch_size // total)
            for index in range(self.rank * count, (self.rank + 1) * count)
        ]
