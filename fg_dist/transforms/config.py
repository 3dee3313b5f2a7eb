"""The config of the training views."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from fg_dist.config.field_types import ASCENDING, Fraction, ImageSize

Decode = Literal["auto", "cpu", "gpu"]


Resize = Literal["bilinear", "bicubic", "pillow_bicubic"]
"""`bicubic` is torch's, without antialiasing, as in DINOSAUR. The others are Pillow's, as in SPOT."""


BLUR_RADIUS = 6
"""Three times the largest default σ."""


_Area = Annotated[float, Field(ge=0.001, le=1)]

_Aspect = Annotated[float, Field(ge=0.1, le=10)]

_Sigma = Annotated[float, Field(ge=0, le=BLUR_RADIUS / 3)]


@dataclass
class ViewsConfig:
    """The two augmented views."""

    size: ImageSize = 224
    """Size of each square view, in pixels."""
    area: Annotated[tuple[_Area, _Area], ASCENDING] = (0.08, 1.0)
    """Minimum and maximum fraction of the image that a crop covers."""
    aspect: Annotated[tuple[_Aspect, _Aspect], ASCENDING] = (3 / 4, 4 / 3)
    """Minimum and maximum ratio of a crop's width to its height."""
    flip: Fraction = 0.5
    """Probability of a horizontal flip."""
    jitter: Fraction = 0.8
    """Probability of colour jitter."""
    jitter_strength: tuple[float, float, float, float] = (0.4, 0.4, 0.2, 0.1)
    """Maximum change in brightness, contrast, saturation and hue under colour jitter."""
    grayscale: Fraction = 0.2
    """Probability of conversion to grayscale."""
    blur_first: Fraction = 1.0
    """Probability of Gaussian blur in the first view."""
    blur_second: Fraction = 0.1
    """Probability of Gaussian blur in the second view."""
    blur_sigma: Annotated[tuple[_Sigma, _Sigma], ASCENDING] = (0.1, 2.0)
    """Minimum and maximum σ of the blur, in pixels."""
    invert: Fraction = 0.2
    """Probability of inverting the colours, x → 1 − x."""
    solarise: bool = False
    """Whether inversion applies only to values of at least 0.5."""


@dataclass
class ViewConfig:
    """The transform from an image to a square training view."""

    resize: Resize = "bicubic"
    """Resampling filter: torch's bicubic as in DINOSAUR, or Pillow's as in SPOT."""
    crop: Literal["centre", "random"] = "centre"
    """Position of the square crop in the resized image."""
    flip: bool = True
    """Whether to flip images horizontally, with probability 0.5."""
