"""The config of the shared layers."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from fg_dist.config.field_types import InputPath, NumSlots
from fg_dist.utils.errors import InputError

Start = Literal["gaussian", "learned"]

NumMasks = NumSlots | Literal["auto"]
"""The number of masks per image, including the background. `auto` selects it for each image."""

MIN_INITIAL_CLUSTERS = 24
MAX_CLUSTERED_SIZE = 1120

ClusteredSize = Annotated[int, Field(ge=56, le=MAX_CLUSTERED_SIZE)]
"""The size of an image whose patches are clustered. Memory usage grows with its fourth power."""


@dataclass
class BackboneConfig:
    """The pretrained ViT."""

    name: str = "vit_base_patch16_224.dino"
    """Name of a ViT in timm."""
    weights: InputPath = None
    """File or transformers directory with the ViT's weights, instead of the Hugging Face hub."""

    def __post_init__(self) -> None:
        self.name = self.name.removeprefix("timm/")
        # timm reads the architecture from a directory or a repository if the name has a colon or a slash.
        if not re.fullmatch(r"[\w.-]{1,100}", self.name):
            raise InputError(f"name must be in timm, such as {BackboneConfig.name}; got {self.name[:100]!r}")
