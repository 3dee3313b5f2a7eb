"""Training batches as a function of (seed, step).

A run is an infinite sequence of samples, epoch after epoch, and step t takes the t-th `batch_size` of them.
An epoch's order is seeded by (seed, epoch), and a sample's augmentation by (seed, epoch, sample). Ranks,
workers and micro-batches only partition this sequence, so the step is the only state that resuming needs.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from data_shards.order import BatchPartition, SampleOrder
from data_shards.reader import Sample, Split
from data_shards.workers import prefetch

Batch = dict[str, Any]
"""Tensors, or named tuples of tensors, whose first axis is the sample axis."""
Transform = Callable[[Sample, np.random.Generator], dict[str, Any]]
"""Converts a sample to its arrays. It must draw random numbers only from its generator argument."""


class Stream:
    """The micro-batches of each step. The key `index` holds each sample's index in its split."""

    def __init__(
        self,
        split: Split,
        transform: Transform,
        partition: BatchPartition,
        *,
        seed: int,
        collate: Callable[[list[dict[str, Any]]], Batch] = default_collate,
    ) -> None:
        self.split, self.transform, self.partition, self.collate = split, transform, partition, collate
        self.order = SampleOrder(split.starts, seed)

    def load_steps(self, steps: range, *, workers: int, pin_memory: bool = False) -> Iterator[list[Batch]]:
        count = self.partition.num_micro_batches
        indices = range(steps.start * count, steps.stop * count)
        batches = prefetch(self.load_micro_batch, indices, workers=workers, pin_memory=pin_memory)
        while micro_batches := list(islice(batches, count)):
            yield micro_batches

    def load_micro_batch(self, index: int) -> Batch:
        """Load this rank's micro-batch at `index`, counted over all steps."""
        step, index_in_step = divmod(index, self.partition.num_micro_batches)
        keys = [self.order[position] for position in self.partition.get_positions(step)[index_in_step]]
        return self.collate(self.split.map(self._load_sample, keys))

    def _load_sample(self, key: tuple[int, int]) -> dict[str, Any]:
        epoch, index = key
        rng = self.order.create_sample_rng(epoch, index)
        return {"index": index, **self.transform(self.split[index], rng)}
