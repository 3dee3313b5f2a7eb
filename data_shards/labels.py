"""An image's labels, stored with enough detail that each evaluation protocol can apply its rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_shards.images import apply_orientation, open_image
from fg_dist.utils.errors import InputError

INSTANCES, CLASSES, FLAGS = "instances.png", "classes.png", "flags.png"
"""The label members of a sample. `CLASSES` and `FLAGS` are omitted if they are all zero."""

VOID = 1
"""The pixel is not labelled (255 in VOC)."""
CROWD = 2
"""Only crowd regions cover the pixel."""
OVERLAP = 4
"""Two or more annotations cover the pixel, crowd regions included."""
OBJECT_OVERLAP = 8
"""Two or more annotations cover the pixel, not counting crowd regions."""
BOX = 16
"""No mask covers the pixel, but it lies in the box of an object that has no mask."""


@dataclass(frozen=True)
class Labels:
    """Three integer planes of one shape (H, W). Instance and class 0 are the background."""

    instances: np.ndarray
    classes: np.ndarray
    flags: np.ndarray

    def has_flags(self, bits: int) -> np.ndarray:
        return (self.flags & bits) != 0

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Labels":
        return Labels(function(self.instances), function(self.classes), function(self.flags))


def decode_labels(members: Mapping[str, bytes], *, name: str, void: int | None, orientation: int) -> Labels:
    """Decode a sample's labels. They are aligned with the stored pixels, so `orientation` is applied."""

    def decode_plane(member: str) -> np.ndarray:
        with open_image(members.get(member, b""), f"{member} of {name}") as image:
            # No conversion: a palette mask's indices are the labels.
            return np.array(apply_orientation(image, orientation), dtype=np.int32)

    instances = decode_plane(INSTANCES)
    classes, flags = (decode_plane(x) if x in members else np.zeros_like(instances) for x in (CLASSES, FLAGS))
    if instances.ndim != 2 or not instances.shape == classes.shape == flags.shape:
        raise InputError(f"the masks of {name} must have one channel and equal sizes; pack the split again")
    if void is not None:
        for ids in (instances, classes):
            flags[ids == void] |= VOID
            ids[ids == void] = 0
    return Labels(instances, classes, flags)


def require_mask_size(size: tuple[int, int], expected_size: tuple[int, int], path: Path) -> None:
    if size != expected_size:
        hint = "; if their orientation differs, set --drawn_on" if size == expected_size[::-1] else ""
        raise InputError(f"{path} has size {expected_size}, but its masks have size {size}{hint}")
