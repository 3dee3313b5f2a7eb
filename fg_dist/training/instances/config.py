"""The config of self-training, which only the `instances` host reads."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fg_dist.config.field_types import Count
from fg_dist.layers.config import ClusteredSize


@dataclass
class SelfTrainingConfig:
    teacher_size: ClusteredSize = 336
    """Image size at which the teacher of `instances` predicts its pseudo-masks, in pixels."""
    teacher_margin: Annotated[float, Field(ge=0, le=10)] = 0.0
    """Logit by which the masks of an `instances` teacher are grown. Each round otherwise shrinks them."""
    paste: bool = True
    """Whether objects are pasted into the scenes that `instances` trains on."""
    scenes_per_image: Count | None = None
    """Number of distinct scenes around each image, whose ViT outputs a CPU keeps within `cache_gib`. By
    default, no scene repeats."""
