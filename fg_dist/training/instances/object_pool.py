"""The objects that are pasted into other images."""

from collections.abc import Callable, Iterable

import numpy as np

from fg_dist.training.instances.labelling import LabelledImage

MAX_POOL_IMAGES = 8192
"""Each rank reads this many images before its first step."""
SIMILARITY_SAMPLE_SIZE, NEIGHBOUR_COUNT = 512, 4
"""A similar object is one of the nearest few in a random sample, so its cost is independent of the pool."""


class ObjectPool:
    def __init__(self, read_image: Callable[[int], LabelledImage], indices: Iterable[int]) -> None:
        """Collect the pastable objects of the images at `indices`."""
        self.read_image, features = read_image, []
        self.objects: list[tuple[int, int]] = []
        """Pairs of an image's index and a mask's id."""
        for index in indices:
            masks = read_image(index).masks
            self.objects += [(index, int(mask_id)) for mask_id in np.flatnonzero(masks.is_pastable)]
            features.append(masks.features[masks.is_pastable])
        self.features = np.concatenate(features, dtype=np.float32)

    def draw_object(
        self, rng: np.random.Generator, similar_to: np.ndarray | None
    ) -> tuple[LabelledImage, int]:
        """Return the image and the id of any object, or of one whose feature is near `similar_to` (C,)."""
        if similar_to is None:
            row = rng.integers(len(self.objects))
        else:
            sample = np.unique(rng.integers(len(self.objects), size=SIMILARITY_SAMPLE_SIZE))
            similarities = np.einsum("nc,c->n", self.features[sample], similar_to.astype(np.float32))
            row = rng.choice(sample[np.argsort(similarities)[-NEIGHBOUR_COUNT:]])
        index, mask_id = self.objects[row]
        return self.read_image(index), mask_id
