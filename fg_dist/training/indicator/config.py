"""The indicator stage's config."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from fg_dist.config.field_types import Fraction, InputPath, Kernel, NonNegative, Width, declare_inline_section
from fg_dist.config.schema import Values
from fg_dist.models.config import ExtraLossChoice, IndicatorModelConfig
from fg_dist.training.config import StageConfig
from fg_dist.transforms.config import ViewsConfig


@dataclass
class LossConfig:
    """The indicator's objective."""

    pixel: NonNegative = 0.5
    """Weight of L^pixel, which makes the two views agree at each point of their overlap."""
    stuff: NonNegative = 0.5
    """Weight of L^stuff, which maximises the similarity of the backgrounds across images."""
    sep: NonNegative = 0.5
    """Weight of L^sep, which separates the foreground from the background."""
    sep_between: Literal["attention", "prototypes"] = "attention"
    """Whether L^sep separates the two slots' attention maps or their prototypes."""
    prototype_width: Width = 256
    """Width of the MLP that projects the prototypes."""
    warm_start: Fraction = 0.25
    """Fraction of the run during which CLS attention supervises the slots, with a weight from 1 down to 0."""
    teacher_temperature: Annotated[float, Field(ge=0.001)] = 0.07
    """Temperature of the teacher's softmax in L^pixel."""
    centre_momentum: Fraction = 0.9
    """Momentum of the moving average that centres the teacher's scores."""
    teacher_momentum: Fraction = 0.99
    """Initial momentum of the teacher's moving average. It rises to 1 on a cosine schedule."""


@dataclass
class IndicatorConfig(StageConfig):
    """Train the foreground indicator."""

    model: IndicatorModelConfig = declare_inline_section(IndicatorModelConfig)
    init_from: InputPath = None
    """Finished run or export, of either stage, whose indicator initialises this one."""
    kernel: Kernel = "auto"
    """Implementation of slot attention. On a GPU, `auto` selects the fastest that passes its check."""
    views: ViewsConfig = field(default_factory=ViewsConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    extra: ExtraLossChoice = declare_inline_section(ExtraLossChoice)

    @classmethod
    def select_preset_values(cls, preset: dict[str, Values], overrides: Values) -> Values:
        return preset["indicator"]

    @classmethod
    def read_parent_values(cls, overrides: Values) -> Values:
        from fg_dist.training.indicator.stage import read_inherited_values  # This imports torch.

        return read_inherited_values(overrides["init_from"])
