"""Config resolution. Each layer overrides the previous: defaults, preset, parent runs, files and flags."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import yaml

from fg_dist.config import schema
from fg_dist.config.field_types import PARENT_RUN_FIELDS
from fg_dist.config.flags import format_help, parse_flags
from fg_dist.config.migration import migrate_config
from fg_dist.config.model_names import resolve_model_name
from fg_dist.config.schema import Values, flatten_values, get_config_fields, validate_overrides
from fg_dist.config.yaml_files import read_yaml
from fg_dist.utils.errors import InputError

Preset = Literal["coco", "voc", "movi_c", "movi_e", "fast", "small", "demo"]

CONFIG, INPUTS = "config.yaml", "inputs.json"

_EXCLUSIVE_FIELDS = {"steps": "epochs", "epochs": "steps", "optimizer.half_life": "optimizer.half_life_share"}
"""Setting a key clears the value that lower layers have for the field that it maps to."""


class TrainerConfig(Protocol):
    """The config dataclass of a trainer."""

    @classmethod
    def select_preset_values(cls, preset: dict[str, Values], overrides: Values) -> Values:
        """Return the values of those sections of `preset` that apply under `overrides`."""

    @classmethod
    def read_parent_values(cls, overrides: Values) -> Values:
        """Read the values to inherit from the parent runs that `overrides` names."""

    def validate_new_run(self) -> None:
        """Raise `InputError` for values with which a run may resume, but not start."""


class Layer(NamedTuple):
    """The validated overrides from one file, flag or dictionary."""

    values: Values
    source: str = "an override"


def parse_config[Config: TrainerConfig](
    config_class: type[Config], stage: str, arguments: Sequence[str] | None = None
) -> Config:
    return parse_command(config_class, stage, arguments)[0]


def parse_command[Config: TrainerConfig](
    config_class: type[Config], stage: str, arguments: Sequence[str] | None
) -> tuple[Config, bool]:
    """Return the config of a trainer's command line, and the value of `--dry_run`.

    `--help` and `--print_config` print the resolved config, and exit.
    """
    flags = parse_flags(config_class, arguments)
    config = load_config(config_class, stage, flags.sources)
    if (needs_help := flags.help or flags.help_all) or flags.print_config:
        print(format_help(config, show_all=flags.help_all) if needs_help else to_yaml(config), end="")
        raise SystemExit(0)
    return config, flags.dry_run


def load_config[Config: TrainerConfig](
    config_class: type[Config], stage: str, sources: Sequence[Path | Mapping[str, Any]]
) -> Config:
    """Resolve the config from its parent runs and `sources`, each of which overrides the previous."""
    contents = [read_yaml(source) if isinstance(source, Path) else source for source in sources]
    default_directory = f"runs/{stage}"
    output_directory = next((x["out"] for x in reversed(contents) if "out" in x), default_directory)
    is_resuming = False
    with suppress(ValueError):  # An invalid `out` is rejected below.
        is_resuming = Path(os.path.expanduser(str(output_directory)), CONFIG).exists()
    layers = [
        _build_layer(config_class, source, content, is_resuming=is_resuming)
        for source, content in zip(sources, contents, strict=True)
    ]
    overrides = _combine_overrides(layers)
    has_parent_run = any(map(overrides.get, PARENT_RUN_FIELDS))
    inherited = config_class.read_parent_values(overrides) if has_parent_run else {}
    config = resolve_layers(config_class, [Layer({"out": default_directory}), *layers], inherited)
    if not is_resuming:
        config.validate_new_run()
    return config


def resolve_layers[Config: TrainerConfig](
    config_class: type[Config], layers: Sequence[Layer], inherited: Values
) -> Config:
    """Resolve `layers` over the values `inherited` from parent runs. Only the packaged presets are read."""
    overrides = _combine_overrides(layers)
    preset = overrides.get("preset") or ("coco" if overrides.get("data.train") is not None else "demo")
    preset_values = config_class.select_preset_values(read_preset(preset), inherited | overrides)
    preset_values = validate_overrides(config_class, preset_values)
    for values, source in layers:
        # Repeating the preset's `epochs` is not an override.
        if values.get("steps") and values.get("epochs") not in (None, preset_values.get("epochs")):
            raise InputError(f"{source} sets both steps and epochs; remove one of them")
    values = _merge_layers([preset_values, inherited, *(layer.values for layer in layers)])
    for field_name, registry in schema.get_registries(config_class).items():
        if selected := values.get(field_name):
            for layer_values in (preset_values, inherited, overrides):
                values |= registry.inherit_section(selected, layer_values)
    return schema.from_values(config_class, values | {"preset": preset})


def to_yaml(config: Any) -> str:
    return yaml.safe_dump(schema.to_values(config), sort_keys=False)


@cache
def read_preset(name: str) -> dict[str, Values]:
    """Read a preset's sections, merged over those of its `base` preset."""
    content = read_yaml(Path(__file__).parents[1] / "presets" / f"{name}.yaml")
    base = read_preset(content.pop("base")) if "base" in content else {}
    return base | {name: base.get(name, {}) | dict(flatten_values(x)) for name, x in content.items()}


def _build_layer(
    config_class: type, source: Path | Mapping[str, Any], content: Mapping[str, Any], *, is_resuming: bool
) -> Layer:
    # A run's config.yaml, and the command that resumes a run, may date from a previous release.
    is_stored = isinstance(source, Path) and source.with_name(INPUTS).exists()
    fields = get_config_fields(config_class)
    if is_resuming or is_stored:
        content = dict(flatten_values(content))
        names = {*content, *(fields if is_stored else ())}
        content = {name: value for name, value in migrate_config(content).items() if name in names}
    try:
        values = validate_overrides(config_class, content)
    except InputError as error:
        if isinstance(source, Path):
            raise InputError(f"{source}: {error}") from error
        raise
    values |= {name: os.path.expanduser(x) for name, x in values.items() if x and fields[name].path_kind}
    if not is_stored:  # A run may be someone else's, so its files must not trigger a download.
        values |= {
            name: resolve_model_name(values[name]) for name in ("init_from", "teacher") if values.get(name)
        }
    return Layer(values, str(source))


def _combine_overrides(layers: Sequence[Layer]) -> Values:
    return {name: value for layer in layers for name, value in layer.values.items()}


def _merge_layers(layers: list[Values]) -> Values:
    values: Values = {}
    is_minimum_tied_to_epochs = False
    for layer in layers:
        values |= {other: None for name, other in _EXCLUSIVE_FIELDS.items() if layer.get(name) is not None}
        # A `least_steps` that was set together with `epochs` would override the new length.
        if is_minimum_tied_to_epochs and (layer.get("steps") or layer.get("epochs")):
            values.pop("least_steps", None)
        if "least_steps" in layer:
            is_minimum_tied_to_epochs = "epochs" in layer
        values |= layer
    return values | ({"epochs": None} if values.get("steps") else {})
