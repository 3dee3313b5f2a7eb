"""Cutting a label map into its objects' masks, each stored only within its bounding box."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    label: int
    box: tuple[int, int, int, int]
    """The left, top, right and bottom in pixels. The last two are exclusive."""
    cropped_mask: np.ndarray
    image_shape: tuple[int, int]

    @property
    def mask(self) -> np.ndarray:
        """bool (H, W)"""
        (left, top, right, bottom), (height, width) = self.box, self.image_shape
        return np.pad(self.cropped_mask, [(top, height - bottom), (left, width - right)])


def extract_regions(labels: np.ndarray, selected_labels: Sequence[int], min_area: float) -> Iterator[Region]:
    """Yield each of `selected_labels` in `labels` (H, W), unless it is empty.

    Connected components that cover less than the fraction `min_area` of the image are dropped.
    """
    for label in selected_labels:
        mask, left, top = _crop_to_content(labels == label)
        if mask.size and min_area:
            mask, left, top = _crop_to_content(
                _drop_small_components(mask, min_area * labels.size), left, top
            )
        if mask.size:
            box = (left, top, left + mask.shape[1], top + mask.shape[0])
            yield Region(label, box, mask.copy(), (labels.shape[0], labels.shape[1]))


def _drop_small_components(mask: np.ndarray, min_pixels: float) -> np.ndarray:
    """Return `mask` (H, W) without its 8-connected components of fewer than `min_pixels`.

    The graph's nodes are horizontal runs, of which a large mask has a thousand times fewer than pixels.
    """
    padded = np.pad(mask, [(0, 0), (1, 1)])
    pixels, stride = padded.ravel(), padded.shape[1]
    starts, stops = (np.flatnonzero(pixels[1:] != pixels[:-1]) + 1).reshape(-1, 2).T
    # Each run touches a contiguous range of the runs in the next row.
    first, last = stops.searchsorted(starts + stride), starts.searchsorted(stops + stride, "right")
    offsets = np.concatenate([[0], (last - first).cumsum()])
    neighbours = np.arange(offsets[-1]) + (first - offsets[:-1]).repeat(last - first)
    graph = scipy.sparse.csr_array((np.ones(len(neighbours)), neighbours, offsets), (len(starts),) * 2)
    _, components = scipy.sparse.csgraph.connected_components(graph, directed=False)
    is_small = np.bincount(components, stops - starts)[components] < min_pixels
    for start, stop in zip(starts[is_small], stops[is_small], strict=True):
        pixels[start:stop] = False
    return pixels.reshape(padded.shape)[:, 1:-1]


def _crop_to_content(mask: np.ndarray, left: int = 0, top: int = 0) -> tuple[np.ndarray, int, int]:
    """Return the view of `mask` within its bounding box, and that box's corner plus (`left`, `top`)."""
    if not len(rows := np.flatnonzero(mask.any(axis=1))):
        return mask[:0], left, top
    mask = mask[rows[0] : rows[-1] + 1]
    columns = np.flatnonzero(mask.any(axis=0))
    return mask[:, columns[0] : columns[-1] + 1], left + int(columns[0]), top + int(rows[0])
