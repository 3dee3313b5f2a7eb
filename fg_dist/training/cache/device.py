"""The cache's GPU memory tier: the frozen networks' outputs for every view of a split."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from data_shards.reader import Split
from data_shards.workers import prefetch
from fg_dist.engine.trainer import Trainer
from fg_dist.training.cache.memory import count_bytes
from fg_dist.transforms.one_view import View
from fg_dist.utils.compat import tree_leaves, tree_map_only
from fg_dist.utils.precision import disable_tf32_convolutions


class DeviceTier[Outputs]:
    """Holds the whole split or nothing, since one miss would cost a GPU as much as a batch of misses.

    It is filled before training and in fixed batches, so a resumed run gets the same rounding.
    """

    def __init__(
        self,
        split: Split,
        view: View,
        flip_count: int,
        compute: Callable[[Tensor], Outputs],
        trainer: Trainer,
    ) -> None:
        """Measure the outputs of `compute`, which takes uint8 images (B, 3, S, S)."""
        self.split, self.view, self.flip_count = split, view, flip_count
        self.compute, self.trainer = compute, trainer
        # Using the training batch size avoids a second compilation.
        self.batch_size = trainer.partition.max_micro_batch_size
        self._example = self._compute_outputs(self._load_images(0))
        self.size_bytes = count_bytes(self._example) // self.batch_size * len(split) * flip_count

    def fill_rows(self) -> None:
        shape, starts = (len(self.split), self.flip_count), range(0, len(self.split), self.batch_size)
        rows = tree_map_only(Tensor, lambda x: x.new_empty(*shape, *x.shape[1:]), self._example)
        batches = prefetch(self._load_images, starts, workers=min(self.trainer.workers, len(starts)))
        for start, images in zip(starts, batches, strict=True):
            for flipped in range(self.flip_count):
                outputs = self._compute_outputs(images, flipped=bool(flipped))
                for stored, values in zip(tree_leaves(rows), tree_leaves(outputs), strict=True):
                    if stored is not None:
                        stored[start : start + len(values), flipped] = values[: len(stored) - start]
        self._rows: Outputs = tree_map_only(Tensor, partial(torch.flatten, end_dim=1), rows)

    def get_row_index(self, sample_index: int, *, flipped: bool) -> int:
        return sample_index * self.flip_count + flipped

    def read_rows(self, row_indices: Tensor) -> Outputs:
        return tree_map_only(Tensor, lambda x: x.index_select(0, row_indices), self._rows)

    def _load_images(self, start: int) -> Tensor:
        """Load the batch from `start`. The last one is padded with the first images."""
        indices = [index % len(self.split) for index in range(start, start + self.batch_size)]
        return torch.stack(self.split.map(lambda index: self.view.pixels(self.split[index]), indices))

    @torch.no_grad()
    @disable_tf32_convolutions()
    def _compute_outputs(self, images: Tensor, *, flipped: bool = False) -> Outputs:
        images = images.to(self.trainer.device)
        with self.trainer.runtime.autocast():
            return self.compute(images.flip(-1) if flipped else images)
