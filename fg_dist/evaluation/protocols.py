"""The papers' evaluation protocols, which turn stored labels into the ground truth for scoring."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from data_shards.labels import BOX, CROWD, OBJECT_OVERLAP, OVERLAP, VOID, Labels
from data_shards.reader import Split
from fg_dist.transforms.geometry import Resize, crop_square_labels
from fg_dist.utils.errors import InputError

LABEL_SIZE, MOVI_LABEL_SIZE = 320, 128
IGNORED = -1


@dataclass(frozen=True)
class GroundTruth:
    """Planes (H, W) in which 0 is the background and `IGNORED` is excluded from every score."""

    instances: np.ndarray
    classes: np.ndarray
    foreground: np.ndarray
    has_box_only_objects: bool = False
    """Whether an object that has only a box was excluded."""


@dataclass(frozen=True)
class ScoringProtocol:
    """How a protocol resizes images and treats flagged pixels. Each rule is a bit mask of `labels` flags."""

    resize: Resize
    as_background: int
    ignored_instances: int
    ignored_classes: int
    label_size: int = LABEL_SIZE

    def create_ground_truth(self, labels: Labels) -> GroundTruth:
        labels = labels.map(lambda plane: crop_square_labels(plane, self.label_size))
        is_kept = ~labels.has_flags(self.as_background)
        instances, classes = labels.instances * is_kept, labels.classes * is_kept
        return GroundTruth(
            np.where(labels.has_flags(self.ignored_instances | BOX), IGNORED, instances),
            np.where(labels.has_flags(self.ignored_classes | BOX), IGNORED, classes),
            np.where(labels.has_flags(VOID | BOX), IGNORED, instances > 0),
            bool(labels.has_flags(BOX).any()),
        )


ProtocolName = Literal["spot", "dinosaur"]
PROTOCOLS: dict[ProtocolName, ScoringProtocol] = {
    # Void pixels are stored as background, so `spot` needs no rule for them.
    "spot": ScoringProtocol("bilinear", as_background=0, ignored_instances=OVERLAP, ignored_classes=OVERLAP),
    "dinosaur": ScoringProtocol(
        "bicubic", as_background=CROWD, ignored_instances=VOID | OBJECT_OVERLAP, ignored_classes=VOID
    ),
}


def get_protocol(split: Split, name: ProtocolName) -> ScoringProtocol:
    if split.manifest.source != "movi":
        return PROTOCOLS[name]
    resize: Resize = "pillow_bicubic" if name == "spot" else "bicubic"
    return replace(PROTOCOLS[name], resize=resize, label_size=MOVI_LABEL_SIZE)


def require_scorable(split: Split, name: ProtocolName = "spot") -> None:
    """Raise `InputError` unless every image has masks and at least one image has an object.

    Without any object, every prediction would have an FG-ARI of 100.
    """
    split.require_labels()
    protocol = get_protocol(split, name)
    truths = (protocol.create_ground_truth(split[index].labels()) for index in range(len(split)))
    if not any((truth.instances > 0).any() for truth in truths):
        raise InputError(
            f"{split.location} cannot be scored: under the protocol '{name}', none of its images has "
            "an object; pack it again, and check its preview.jpg"
        )
