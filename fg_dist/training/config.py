"""The config fields that all stages share, and the VQ-VAE's config."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field

from data_shards.urls import require_no_credentials
from fg_dist.config.field_types import (
    PARENT_RUN_FIELDS,
    Count,
    Depth,
    InputPath,
    NonNegative,
    OptionalPath,
    VocabularySize,
    Widths,
    require_multiples,
)
from fg_dist.config.resolution import CONFIG, Preset
from fg_dist.config.schema import Values
from fg_dist.engine.config import LoopConfig
from fg_dist.transforms.config import ViewConfig
from fg_dist.utils.errors import InputError


@dataclass
class DataConfig:
    """Splits written by `fg-dist shards`, each as a directory or a URL."""

    train: InputPath = None
    """Training split. Its labels are never read. Defaults to the built-in generated scenes."""
    val: OptionalPath = None
    """Labelled split that is scored during and after training. The scores do not affect training."""

    def __post_init__(self) -> None:
        for location in filter(None, (self.train, self.val)):
            require_no_credentials(location)


@dataclass
class StageConfig(LoopConfig):
    preset: Preset | None = None
    """Base config that all other fields override. Defaults to `coco` with data.train, and else `demo`."""
    data: DataConfig = field(default_factory=DataConfig)
    eval_every: Annotated[int, Field(ge=0)] | None = None
    """Number of steps between validations on data.val, each with a collapse check. Defaults to a tenth of
    the run; 0 disables them."""
    eval_images: Count | None = None
    """Number of images per periodic validation. The default grows with the run, from 12 to 1,000."""

    @property
    def parent_runs(self) -> dict[str, str]:
        """The parent runs that this run reads, by field name."""
        return {name: run for name in PARENT_RUN_FIELDS if (run := getattr(self, name, None))}

    @property
    def has_started(self) -> bool:
        """Whether `out` already contains a run."""
        return Path(self.out, CONFIG).exists()

    @classmethod
    def read_parent_values(cls, overrides: Values) -> Values:
        return {}

    def validate_new_run(self) -> None:
        """Raise `InputError` for values that only a resumed run may have."""


@dataclass
class VqvaeConfig(StageConfig):
    """Train SlotDiffusion's VQ-VAE."""

    image_size: Annotated[int, Field(ge=32, le=4096)] = 224
    """Size of the square training images, in pixels."""
    view: ViewConfig = field(default_factory=ViewConfig)
    widths: Widths = field(default_factory=lambda: [64, 128, 256])
    """Number of channels at each level. Each level after the first halves the resolution."""
    depth: Depth = 2
    """Number of residual blocks at each level of the encoder."""
    num_groups: Count = 32
    """Number of groups in the group norms."""
    num_codes: VocabularySize = 4096
    """Number of vectors in the codebook."""
    perceptual: NonNegative = 1.0
    """Weight of the LPIPS loss. Unless it is 0, torchvision downloads the weights of VGG-16."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_multiples(self, "widths", of=("num_groups",))
        if self.image_size % (stride := 2 ** (len(self.widths) - 1)):
            raise InputError(f"image_size must be a multiple of {stride}; got {self.image_size}")

    @classmethod
    def select_preset_values(cls, preset: dict[str, Values], overrides: Values) -> Values:
        return preset["vqvae"]
