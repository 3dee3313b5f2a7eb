"""Grouping images of equal input shape into batches, with bounded memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from PIL import Image
from torch import Tensor

PIXEL_BUDGET = 40_000_000
"""The limit on the original pixels of all queued images."""


class LoadedImage[Source](NamedTuple):
    source: Source
    original: Image.Image
    pixels: Tensor
    """uint8 (3, H, W) on the CPU, at the model's input size."""
    seed: int
    """The seed of the model's noise, or 0 if it samples none."""

    @property
    def pixel_count(self) -> int:
        return self.original.width * self.original.height


def batch_by_shape[Source](
    images: Iterable[LoadedImage[Source]], batch_size: int
) -> Iterator[list[LoadedImage[Source]]]:
    """Yield each shape's queue when it is full, and the longest while `PIXEL_BUDGET` is exceeded."""
    queues: dict[tuple[int, ...], list[LoadedImage[Source]]] = {}

    def pop_longest_queue() -> list[LoadedImage[Source]]:
        return queues.pop(max(queues, key=lambda shape: len(queues[shape])))

    pixel_count = 0
    for image in images:
        (queue := queues.setdefault(image.pixels.shape, [])).append(image)
        pixel_count += image.pixel_count
        is_full = len(queue) == batch_size
        while is_full or pixel_count > PIXEL_BUDGET:
            batch, is_full = pop_longest_queue(), False
            pixel_count -= sum(x.pixel_count for x in batch)
            yield batch
    while queues:
        yield pop_longest_queue()
