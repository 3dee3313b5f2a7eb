"""One image's result, as a partition and as a list of objects."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy
import torch
import torch.nn.functional as F

from fg_dist.inference.regions import Region, extract_regions
from fg_dist.utils.errors import InputError

MIN_PREDICTED_SCORE, MIN_HEURISTIC_SCORE = 0.25, 0.02
"""The default `min_score` of a model that predicts its scores, and of any other."""
DEFAULT_MIN_AREA = 0.0005


@dataclass(frozen=True)
class ObjectFilter:
    """The conditions under which a mask counts as an object."""

    min_score: float
    min_area: float
    """The fraction of the image below which a connected component is dropped."""

    def __post_init__(self) -> None:
        if not 0 <= self.min_score <= 1:
            raise InputError(f"min_score must be from 0 to 1; got {self.min_score}")
        if not 0 <= self.min_area < 1:
            raise InputError(
                f"min_area must be a fraction of the image, from 0 to below 1; got {self.min_area}"
            )


@dataclass(frozen=True, eq=False, repr=False)
class Instance(Region):
    """One object, with its `mask`, `box`, `score`, `slot` and `label`."""

    score: float
    slot: np.ndarray

    def __repr__(self) -> str:
        return f"Instance(label={self.label}, box={self.box}, score={self.score:.2f})"


@dataclass(frozen=True)
class Segmentation:
    labels: np.ndarray
    """uint8 (H, W): the mask that each pixel of the upright image belongs to."""
    foreground: np.ndarray | None
    """bool (H, W), unless the model has no indicator."""
    slots: np.ndarray
    """Row k is the slot for label k. Merged slots take their lowest label. `gate` adds a background row."""
    scores: np.ndarray
    """(K,): the objectness of each mask, from 0 to 1."""
    coarse_masks: np.ndarray
    """float32 (K, h, w): the soft masks at the model's output resolution."""
    background_label: int | None
    object_filter: ObjectFilter

    @cached_property
    def masks(self) -> np.ndarray:
        """float32 (K, H, W): soft masks that sum to one over K. Their argmax is `labels`."""
        coarse = torch.from_numpy(self.coarse_masks)[None]
        return F.interpolate(coarse, self.labels.shape, mode="bilinear")[0].numpy()

    @cached_property
    def boxes(self) -> np.ndarray:
        """(K, 4): the left, top, right and bottom of each mask in pixels, or zeros for an empty one."""
        spans = scipy.ndimage.find_objects(self.labels + np.uint16(1), len(self.scores))
        return np.array([[x[1].start, x[0].start, x[1].stop, x[0].stop] if x else [0] * 4 for x in spans])

    @cached_property
    def instances(self) -> list[Instance]:
        """The objects that pass `object_filter`, in order of decreasing score."""
        scores, min_score = self.scores.tolist(), self.object_filter.min_score
        labels = [x for x, score in enumerate(scores) if score >= min_score and x != self.background_label]
        labels.sort(key=scores.__getitem__, reverse=True)
        regions = extract_regions(self.labels, labels, self.object_filter.min_area)
        return [Instance(**vars(x), score=scores[x.label], slot=self.slots[x.label]) for x in regions]
