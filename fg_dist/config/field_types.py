"""Types of config fields. Pydantic checks their constraints when a flag or a file is parsed.

The upper bounds on network sizes reject a typo before it exhausts the memory.
"""

from dataclasses import field
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field
from pydantic_core import PydanticCustomError

from fg_dist.utils.errors import InputError

if TYPE_CHECKING:
    from fg_dist.config.registry import Registry

Count = Annotated[int, Field(ge=1)]
Steps = Annotated[int, Field(ge=1, le=10**9)]
BatchSize = Annotated[int, Field(ge=1, le=65_536)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
DropoutRate = Annotated[float, Field(ge=0, le=0.99)]

NumSlots = Annotated[int, Field(ge=1, le=255)]
"""Label maps are uint8."""
Width = Annotated[int, Field(ge=1, le=16_384)]
Widths = Annotated[list[Width], Field(min_length=1, max_length=8)]
Depth = Annotated[int, Field(ge=1, le=256)]
VocabularySize = Annotated[int, Field(ge=1, le=65_536)]
GridSize = Annotated[int, Field(ge=1, le=4096)]
ImageSize = Annotated[int, Field(ge=16, le=4096)]

Kernel = Literal["auto", "triton", "triton_step", "reference"]
"""`triton` fuses all iterations into one launch, and `triton_step` only the attention within each."""


class PathKind(Enum):
    """Marks a field as a path, in which `~` is expanded."""

    INPUT = "input"
    """The run stores a fingerprint of this input, so its path may change. Exports omit the path."""
    OTHER = "other"


InputPath = Annotated[str | None, PathKind.INPUT]
OptionalPath = Annotated[str | None, PathKind.OTHER]

PARENT_RUN_FIELDS = ("indicator", "init_from", "teacher")
"""The config fields that name a parent run."""


def _require_ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise PydanticCustomError("ascending", "Input should be a pair with the smaller first")
    return pair


ASCENDING = AfterValidator(_require_ascending)
"""Validates a pair as (min, max)."""


def declare_inline_section(config_class: type) -> Any:
    """Declare a nested dataclass whose fields have no section prefix."""
    return field(default_factory=config_class, metadata={"inline": True})


def declare_registry_sections(registry: "Registry", *, selector: str) -> Any:
    """Declare a dict with the config of each class in `registry`. The field `selector` selects one."""
    return field(
        default_factory=lambda: {name: section() for name, section in registry.config_classes.items()},
        metadata={"registry": registry, "selector": selector},
    )


def require_multiples(config: object, name: str, *, of: tuple[str, ...]) -> None:
    """Raise `InputError` unless the width or widths in `name` are multiples of each field in `of`."""
    value = getattr(config, name)
    widths = value if isinstance(value, list) else [value]
    for factor_name in of:
        factor = getattr(config, factor_name)
        if any(width % factor for width in widths):
            raise InputError(f"{name}, {value}, must be divisible by {factor_name}, {factor}")
