"""Validation, and conversion between plain values and config dataclasses.

No value triggers an import or any I/O, so the values may come from an untrusted file.
"""

import difflib
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from fg_dist.config.field_types import PathKind
from fg_dist.config.yaml_files import parse_yaml
from fg_dist.utils.errors import InputError

if TYPE_CHECKING:
    from fg_dist.config.registry import Registry

Values = dict[str, Any]
"""Config values by their dotted names, such as `optimizer.lr`."""


class ConfigField(NamedTuple):
    type: Any
    annotation: Any
    """The type with its constraints."""
    default: Any
    owner: Any
    """The dataclass that has this field."""
    registry: "Registry | None" = None
    """The registry from which this field selects a class, if any."""

    @property
    def path_kind(self) -> PathKind | None:
        return next((x for x in get_args(self.annotation) if isinstance(x, PathKind)), None)


def get_config_fields(config_class: Any) -> dict[str, ConfigField]:
    """Return the fields of a dataclass and of its sections, by their dotted names."""
    registered = tuple(tuple(x.config_classes.items()) for x in _find_registries(config_class))
    return _collect_fields(config_class, registered)


def get_registries(config_class: Any) -> "dict[str, Registry]":
    """Return the registry of each field that selects a class."""
    return {name: x.registry for name, x in get_config_fields(config_class).items() if x.registry}


def get_input_path_fields(config_class: Any) -> set[str]:
    return {name for name, x in get_config_fields(config_class).items() if x.path_kind is PathKind.INPUT}


def get_default_values(config_class: Any) -> Values:
    return {name: _convert_value(name, x, x.default) for name, x in get_config_fields(config_class).items()}


def to_values(config: Any, *, with_input_paths: bool = True) -> dict[str, Any]:
    """Return the nested values, as in config.yaml. Unselected sections of a registry are omitted."""
    values: dict[str, Any] = {}
    for field in fields(config):
        name, value = field.name, getattr(config, field.name)
        if "registry" in field.metadata:
            if (name := getattr(config, field.metadata["selector"])) is None:
                continue
            value = value[name]
        if is_dataclass(value):
            section = to_values(value, with_input_paths=with_input_paths)
            values |= section if "inline" in field.metadata else {name: section}
        else:
            is_included = with_input_paths or name not in get_input_path_fields(type(config))
            values[name] = value if is_included else None
    return values


def from_values[Config](config_class: type[Config], values: Any) -> Config:
    """Validate nested or dotted `values`, and build the config. Missing fields get their defaults."""
    if not isinstance(values, Mapping):
        raise InputError(f"a config must be `name: value` pairs, not {reprlib.repr(values)}")
    values = get_default_values(config_class) | validate_overrides(config_class, values)
    return _build_config(config_class, values)


def validate_overrides(config_class: Any, values: Mapping[str, Any]) -> Values:
    """Validate nested or dotted `values`, and convert each to its field's type."""
    config_fields, result = get_config_fields(config_class), {}
    for name, value in flatten_values(values):
        if name in result:
            raise InputError(f"{name} is set twice")
        if name in config_fields:
            result[name] = _convert_value(name, config_fields[name], value)
        elif not (children := [other for other in config_fields if other.startswith(f"{name}.")]):
            raise InputError(format_unknown_name("config field", name, config_fields))
        elif value is not None:  # A section whose lines are all commented out is None.
            raise InputError(f"{name} is a section; expected fields such as {children[0]}")
    return result


def validate_value(name: str, annotation: Any, value: Any) -> Any:
    """Validate one value against `annotation`, and convert it to that type."""
    return _convert_value(name, ConfigField(annotation, annotation, None, None), value)


def flatten_values(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested values with their dotted names."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_values(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def format_unknown_name(kind: str, name: str, known: Iterable[str], *, hint: str = "see --help") -> str:
    """Format an error message that suggests the closest `known` name, or else ends with `hint`."""
    matches = difflib.get_close_matches(name := name[:100], known, n=1)
    return f"unknown {kind} '{name}'; " + (f"did you mean '{matches[0]}'?" if matches else hint)


@cache
def _get_field_types(config_class: Any) -> list[tuple[Field[Any], Any]]:
    types = get_type_hints(config_class)
    return [(field, types[field.name]) for field in fields(config_class)]


@cache
def _find_registries(config_class: Any) -> "list[Registry]":
    """Return the registries whose classes add sections to `config_class`, at any depth."""
    direct = [x.metadata["registry"] for x in fields(config_class) if "registry" in x.metadata]
    sections: list[Any] = [x for _, x in _get_field_types(config_class) if is_dataclass(x)]
    return direct + [registry for section in sections for registry in _find_registries(section)]


@cache
def _collect_fields(config_class: Any, _registered_classes: object) -> dict[str, ConfigField]:
    """Collect the fields. `_registered_classes` is only a cache key, which each registration changes."""
    hints = get_type_hints(config_class, include_extras=True)
    registries = {x.metadata.get("selector"): x.metadata.get("registry") for x in fields(config_class)}
    result: dict[str, ConfigField] = {}
    for field, field_type in _get_field_types(config_class):
        name, registry = field.name, field.metadata.get("registry")
        if "inline" in field.metadata:
            result |= get_config_fields(field_type)
        elif registry or is_dataclass(field_type):
            sections = registry.config_classes if registry else {name: field_type}
            for section, section_class in sections.items():
                result |= {f"{section}.{child}": x for child, x in get_config_fields(section_class).items()}
        else:
            default = field.default if field.default_factory is MISSING else field.default_factory()
            result[name] = ConfigField(field_type, hints[name], default, config_class, registries.get(name))
    return result


def _convert_value(name: str, config_field: ConfigField, value: Any) -> Any:
    types = (config_field.type, *get_args(config_field.type))
    if config_field.registry and (value is not None or NoneType not in types):
        return config_field.registry.find_name(name, value)
    if isinstance(value, str) and str in types:
        if "\0" in value:
            raise InputError(f"{name} must not contain a zero byte")
        return value  # Pydantic would reject a file name that is not UTF-8.
    try:
        is_list_as_text = isinstance(value, str) and any(get_origin(x) in (list, tuple) for x in types)
        parsed = parse_yaml(value) if is_list_as_text else value
    except InputError as error:
        raise InputError(f"{name} must be a list, as in [1, 2], not {reprlib.repr(value)}") from error
    try:
        return _get_adapter(config_field.annotation).validate_python(parsed)
    except ValidationError as error:
        expected = dict.fromkeys(_format_constraint(x["msg"]) for x in error.errors())
        received = "null" if value is None else reprlib.repr(value)
        raise InputError(f"{name} must be {' or '.join(expected)}, not {received}") from None


def _format_constraint(message: str) -> str:
    """Rephrase a Pydantic message to follow "must be"."""
    message = message.replace("greater than or equal to", "at least")
    message = message.replace("less than or equal to", "at most")
    message = message.replace("List should have", "a list of").removeprefix("Input should be ")
    return message.partition(", unable")[0].partition(" after validation")[0]


@cache
def _get_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))


def _build_config(config_class: Any, values: Values, prefix: str = "") -> Any:
    arguments: dict[str, Any] = {}
    for field, field_type in _get_field_types(config_class):
        name = prefix + field.name
        if registry := field.metadata.get("registry"):
            arguments[field.name] = {
                section: _build_config(section_class, values, f"{prefix}{section}.")
                for section, section_class in registry.config_classes.items()
            }
        elif is_dataclass(field_type):
            section_prefix = prefix if "inline" in field.metadata else f"{name}."
            arguments[field.name] = _build_config(field_type, values, section_prefix)
        else:
            arguments[field.name] = values[name]
    try:
        return config_class(**arguments)
    except InputError as error:  # A section's `__post_init__` does not know the section's name.
        if str(error).split()[0].rstrip(",") in arguments:
            raise InputError(f"{prefix}{error}") from error
        raise
