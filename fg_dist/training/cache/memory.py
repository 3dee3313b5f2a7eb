"""The cache's CPU memory tier: the frozen networks' outputs for the views that a rank reads again."""

from collections.abc import Callable, Collection, Iterator
from operator import itemgetter

import torch
from torch import Tensor

from data_shards.order import BatchPartition, SampleOrder
from data_shards.reader import Split
from data_shards.stream import Batch
from fg_dist.engine.hardware import get_ranks_per_node
from fg_dist.transforms.one_view import ViewConfig, draw_view
from fg_dist.utils.compat import tree_leaves, tree_map, tree_map_only
from fg_dist.utils.memory import get_available_memory


class MemoryTier[Outputs]:
    """Stores the outputs of the views in `keys` on first use. Other views are recomputed each time.

    The size of a batch changes its rounding. So each miss is computed alone, even if `keys` is empty, or a
    resumed run, which stores other views, would diverge from an uninterrupted one.
    """

    def __init__(self, keys: Collection[int], bytes_per_view: int) -> None:
        self.keys, self.size_bytes = keys, len(keys) * bytes_per_view
        self.entries: dict[int, Outputs] = {}

    def get_outputs(self, keys: Tensor, batch: Batch, compute: Callable[[Batch], Outputs]) -> Outputs:
        """Return `compute(batch)`, reusing the stored outputs. `keys` (B,) identifies each row's view."""
        rows = []
        for row, key in enumerate(keys.tolist()):
            if (outputs := self.entries.get(key)) is None:
                outputs = compute(tree_map_only(Tensor, itemgetter(slice(row, row + 1)), batch))
                if key in self.keys:  # A tensor view would keep its larger base tensor alive.
                    self.entries[key] = tree_map_only(Tensor, torch.clone, outputs)
            rows.append(outputs)
        return tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts), *rows)


def get_memory_limit(cache_gib: float) -> float:
    """Return the bytes that a rank may cache. Half of its memory is left for training and validation."""
    return min(cache_gib * 2**30, get_available_memory(get_ranks_per_node()) / 2)


def get_view_key[Index: (int, Tensor)](sample_index: Index, flipped: Index) -> Index:
    return 2 * sample_index + flipped


def find_repeated_views(
    split: Split, view: ViewConfig, image_size: int, partition: BatchPartition, steps: range, *, seed: int
) -> Iterator[int]:
    """Yield the key of each view that this rank reads more than once in `steps`, at its second read."""
    order, seen, repeated = SampleOrder(split.starts, seed), set[int](), set[int]()
    for position in (x for step in steps for positions in partition.get_positions(step) for x in positions):
        epoch, index = order[position]
        # As in `FusionTask.load_sample`, the view is the first draw from the sample's generator.
        flipped = view.flip and draw_view(view, image_size, order.create_sample_rng(epoch, index)).flipped
        if (key := get_view_key(index, int(flipped))) in seen and key not in repeated:
            repeated.add(key)
            yield key
            if len(repeated) == len(split) * (2 if view.flip else 1):
                return
        seen.add(key)


def count_bytes(outputs: object) -> int:
    return sum(x.nbytes for x in tree_leaves(outputs) if x is not None)
