"""The stages by name. Each has a trainer script in `launch/`. Only building a stage imports torch."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from fg_dist.config.flags import import_named_plugins, parse_override
from fg_dist.config.resolution import load_config
from fg_dist.config.schema import ConfigField, Values, flatten_values, format_unknown_name, get_config_fields
from fg_dist.training.config import VqvaeConfig
from fg_dist.training.fusion.config import FusionConfig
from fg_dist.training.indicator.config import IndicatorConfig
from fg_dist.utils.errors import InputError

if TYPE_CHECKING:
    from fg_dist.training.stage import Stage


class StageSpec(NamedTuple):
    config_class: type[Any]
    build: "Callable[[Any], Stage]"


def _build_stage(builder: str, config: Any) -> "Stage":
    return pkgutil.resolve_name(f"fg_dist.training.{builder}")(config)


STAGES = {
    "indicator": StageSpec(IndicatorConfig, partial(_build_stage, "indicator.stage:build_indicator_stage")),
    "fusion": StageSpec(FusionConfig, partial(_build_stage, "fusion.stage:build_fusion_stage")),
    "vqvae": StageSpec(VqvaeConfig, partial(_build_stage, "vqvae:build_vqvae_stage")),
}
SEGMENTING_STAGES = ("indicator", "fusion")
"""The stages whose models can be scored against masks, in training order."""
SegmentingConfig = IndicatorConfig | FusionConfig


def parse_overrides(flags: Sequence[str]) -> Values:
    """Parse `--name=value` flags for either segmenting stage, and import the plug-ins that they name."""
    import_named_plugins(FusionConfig, flags)
    overrides: Values = {}
    for flag in flags:
        name, separator, text = flag.removeprefix("--").partition("=")
        config_field = _get_config_field(name)
        if not separator:
            raise InputError(f"{name} has no value; expected {name}=VALUE")
        overrides.pop(name, None)  # The order decides between `steps` and `epochs`.
        overrides |= parse_override(name, config_field, text)
    return overrides


def resolve_stage(stage: str, *overrides: Mapping[str, Any]) -> Any:
    """Resolve the config of one segmenting stage from overrides for both. Later values apply.

    The stage takes the fields that it has, but `init_from` applies only to fusion.
    """
    config_class, sources = STAGES[stage].config_class, []
    stage_fields = get_config_fields(config_class).keys() - ({"init_from"} if stage == "indicator" else set())
    for name, value in (item for values in overrides for item in flatten_values(values)):
        _get_config_field(name)
        if name in stage_fields:
            sources.append({name: value})
    return load_config(config_class, stage, sources)


def _get_config_field(name: str) -> ConfigField:
    """Return a field of either segmenting stage, or raise `InputError`."""
    config_fields = get_config_fields(IndicatorConfig) | get_config_fields(FusionConfig)
    if name not in config_fields:
        hint = "see the trainers' --help"
        raise InputError(format_unknown_name("config field", name, config_fields, hint=hint))
    return config_fields[name]
