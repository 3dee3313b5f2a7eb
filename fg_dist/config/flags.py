"""A trainer's command line: one flag per config field, and `--help`."""

import inspect
from argparse import SUPPRESS, HelpFormatter, Namespace
from collections.abc import Sequence
from dataclasses import is_dataclass
from functools import cache, partial
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import docstring_parser
import yaml

from fg_dist.config import schema
from fg_dist.config.schema import ConfigField, Values, get_config_fields
from fg_dist.utils.command import Parser
from fg_dist.utils.errors import InputError

ADVANCED_SECTIONS = ("optimizer", "head", "views", "loss", "regions", "view")
ADVANCED_FIELDS = (
    "least_steps", "threads", "log_every", "keep_checkpoints", "vit_indicator", "masks", "warm_start",
    "eval_images", "kernel", "compile", "decode", "token_cache", "token_folder", "cache_gib",
    "allow_collapsed_indicator", "teacher_size", "teacher_margin", "paste", "scenes_per_image",
)  # fmt: skip
"""Only `--help_all` lists the advanced sections and fields, except for `optimizer.lr`."""


def parse_flags(config_class: Any, arguments: Sequence[str] | None) -> Namespace:
    """Parse a command line. The result's `sources` holds the config paths and the overrides, in order."""
    import_named_plugins(config_class, arguments)
    parser, config_fields = _build_parser(), get_config_fields(config_class)
    for name, config_field in config_fields.items():
        parse_value = partial(parse_override, name, config_field)
        parser.add_argument(f"--{name}", dest="sources", action="append", type=parse_value, help=SUPPRESS)
    flags, unknown = parser.parse_known_args(arguments)
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0]
        raise InputError(schema.format_unknown_name("config field", name, config_fields))
    return flags


def parse_override(name: str, config_field: ConfigField, text: str) -> Values:
    """Return `{name: text}`, with `null` as None if the field is optional."""
    return {name: None if text == "null" and NoneType in get_args(config_field.type) else text}


def import_named_plugins(config_class: Any, arguments: Sequence[str] | None) -> None:
    """Register each `module:Class` that `arguments` selects, since it adds config fields."""
    parser, registries = Parser(allow_abbrev=False, add_help=False), schema.get_registries(config_class)
    for name in registries:
        parser.add_argument(f"--{name}", action="append", default=[])
    for name, choices in vars(parser.parse_known_args(arguments)[0]).items():
        for path in (choice for choice in choices if ":" in choice):
            registries[name].add_by_path(path)


def format_help(config: Any, *, show_all: bool) -> str:
    """Describe the fields of `config` with their resolved values, omitting unselected hosts."""
    parser = _build_parser(
        usage="%(prog)s [--preset NAME] [--config FILE] [--FIELD VALUE ...]",
        description=f"{type(config).__doc__} Brackets show the resolved values for this command, "
        f"with the preset '{config.preset}'.",
        formatter_class=partial(HelpFormatter, max_help_position=34),
    )
    values = dict(schema.flatten_values(schema.to_values(config)))
    groups = {"": parser.add_argument_group("config fields")}
    for name, config_field in get_config_fields(type(config)).items():
        section, _, field_name = name.rpartition(".")
        is_advanced = (name in ADVANCED_FIELDS or section in ADVANCED_SECTIONS) and name != "optimizer.lr"
        if name not in values or (is_advanced and not show_all):
            continue
        if section not in groups:
            groups[section] = parser.add_argument_group(section, _get_class_docstring(config_field.owner))
        value = yaml.safe_dump([values[name]], default_flow_style=True).strip()
        text = f"{get_field_docstrings(config_field.owner).get(field_name, '')} {value}".replace("%", "%%")
        groups[section].add_argument(f"--{name}", metavar=_format_metavar(config_field), help=text)
    return parser.format_help()


@cache
def get_field_docstrings(config_class: type) -> dict[str, str]:
    """Return the docstring of each field, from `config_class` or else its nearest base that has one."""
    bases = [base for base in reversed(config_class.__mro__) if is_dataclass(base)]
    fields = (field for base in bases for field in docstring_parser.parse_from_object(base).params)
    return {field.arg_name: field.description or "" for field in fields}


def _build_parser(**options: Any) -> Parser:
    parser = Parser(allow_abbrev=False, add_help=False, **options)
    parser.add_argument("-h", "--help", action="store_true", help="List the common config fields.")
    parser.add_switch("--help_all", "List all config fields.")
    summary = "YAML config file. Later arguments override it."
    parser.add_path("--config", "FILE", summary, dest="sources", action="append", default=[])
    parser.add_switch("--print_config", "Print the resolved config.")
    parser.add_switch("--dry_run", "Validate the run, and estimate its time and disk usage.")
    return parser


def _format_metavar(config_field: ConfigField) -> str:
    if config_field.registry:
        return "|".join([*config_field.registry, "module:Class"])
    arguments = get_args(config_field.type)
    types = (config_field.type, *arguments)
    literals = [x for x in types if get_origin(x) is Literal and float not in arguments]
    choices = ["true", "false"] if bool in types else []
    choices += [x for literal in literals for x in get_args(literal)]
    return "|".join(map(str, choices)) or "VALUE"


def _get_class_docstring(config_class: type) -> str | None:
    """Return None instead of the signature that `dataclass` generates for an undocumented class."""
    text = inspect.getdoc(config_class) or ""
    return None if text.startswith(f"{config_class.__name__}(") else text
