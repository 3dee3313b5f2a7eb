"""Classes that a config field selects by name: the built-in ones, and the user's plug-ins.

A plug-in is imported only if it is installed or the user names it. A file can only select a registered one.
"""

import logging
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

from fg_dist.config.reserved_names import RESERVED_NAMES
from fg_dist.config.schema import Values, from_values, get_config_fields
from fg_dist.utils.errors import InputError, format_one_line

log = logging.getLogger(__name__)

PLUGINS_VARIABLE = "FG_DIST_PLUGINS"
"""The environment variable that lists plug-ins as space-separated `module:Class` paths."""


class UnknownPluginError(InputError):
    """A config field selects a class that is neither built in nor registered."""


class BuiltIn(NamedTuple):
    """A built-in class, which is imported on first use."""

    path: str
    config_class: type


class Registry:
    """The classes that one config field selects from. A class's name is also that of its config section.

    Installed packages register classes through the entry points of `group`. A `sibling` registry has its
    sections in the same config, so no name may be in both.
    """

    def __init__(
        self,
        base_path: str,
        group: str,
        built_in: Mapping[str, BuiltIn],
        *,
        sibling: "Registry | None" = None,
    ) -> None:
        self._base_path, self.group, self.built_in = base_path, group, built_in
        self._namespace: list[Registry] = sibling._namespace if sibling else []
        self._namespace.append(self)
        self.clear_plugins()

    @property
    def base(self) -> type:
        return pkgutil.resolve_name(self._base_path)

    def clear_plugins(self) -> None:
        """Keep only the built-in classes. Installed plug-ins are discovered again on the next access."""
        self._classes: dict[str, type] = {}
        self._is_discovered = False
        self._paths: dict[str, str] = {}

    @property
    def plugins(self) -> Mapping[str, Any]:
        if not self._is_discovered:
            self._is_discovered = True
            self._discover_plugins()
        return self._classes

    @property
    def config_classes(self) -> dict[str, Any]:
        built_in = {name: x.config_class for name, x in self.built_in.items()}
        return built_in | {name: plugin.Config for name, plugin in self.plugins.items()}

    @property
    def _names_by_class_path(self) -> dict[str, str]:
        built_in = {x.path: name for name, x in self.built_in.items()}
        return built_in | {get_class_path(plugin): name for name, plugin in self.plugins.items()}

    def __iter__(self) -> Iterator[str]:
        return iter([*self.built_in, *self.plugins])

    def __getitem__(self, name: str) -> Any:
        return pkgutil.resolve_name(self.built_in[name].path) if name in self.built_in else self.plugins[name]

    def add(self, plugin: type, name: str | None = None) -> str:
        """Register a class, and return its name. A redefined class, as in a notebook, replaces itself."""
        if not issubclass(plugin, self.base) or not hasattr(plugin, "Config"):
            base_path = get_class_path(self.base)
            raise InputError(f"{get_class_path(plugin)} must be a subclass of {base_path}, with a Config")
        if known := [other for other in self if self[other] is plugin]:
            return known[0]
        name = name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", plugin.__name__).lower()
        self._validate_name(plugin, name)
        _validate_config_class(plugin)
        self._classes[name] = plugin
        # The path of a replaced class must not select its replacement.
        self._paths = {path: other for path, other in self._paths.items() if other != name}
        return name

    def add_by_path(self, path: str) -> str:
        """Register a `module:Class` from the user, and return its name. `module` may re-export the class."""
        self._paths[path] = self.add(import_class(path))
        return self._paths[path]

    def find_name(self, field_name: str, choice: Any) -> str:
        """Return the name of the registered class whose name or path is `choice`. This imports nothing."""
        names = {name: name for name in self} | self._names_by_class_path | self._paths
        if isinstance(choice, str) and choice in names:
            return names[choice]
        registered = f"one of {', '.join(self)}, or " if names else ""
        raise UnknownPluginError(
            f"{field_name} must be {registered}a plug-in, not '{format_one_line(choice)[:80]}'. "
            "A file never imports a plug-in: install its package, or name it yourself, with "
            f"`--{field_name} module:Class` for a trainer, `--plugin module:Class` for other commands, "
            "or `fg_dist.register`"
        )

    def get_lineage(self, name: str) -> list[str]:
        """Return `name` and the names of its registered bases, nearest first, up to the first built-in."""
        if name in self.built_in:
            return [name]
        names = {self[other]: other for other in self}
        lineage = []
        for base in filter(names.__contains__, self[name].__mro__):
            lineage.append(names[base])
            if names[base] in self.built_in:
                break
        return lineage

    def inherit_section(self, name: str, values: Values) -> Values:
        """Return the `values` in the sections of `name` and its bases, moved into the section `name`.

        The nearest class has precedence. A field that a subclass's `Config` redeclares inherits nothing.
        """
        plugin_fields, inherited = set(fields(self.config_classes[name])), {}
        for base in reversed(self.get_lineage(name)):
            common = {field.name for field in fields(self.config_classes[base]) if field in plugin_fields}
            for key, value in values.items():
                section, _, field_path = key.partition(".")
                if section == base and field_path.partition(".")[0] in common:
                    inherited[f"{name}.{field_path}"] = value
        return inherited

    def _validate_name(self, plugin: type, name: str) -> None:
        siblings = [x for x in self._namespace if x is not self]
        if name in {*RESERVED_NAMES, *self.built_in}.union(*({*x.built_in, *x._classes} for x in siblings)):
            raise InputError(
                f"{get_class_path(plugin)} would be named {name}, which is taken by a config field, "
                "a host or a loss; rename it"
            )
        if "." in name:
            raise InputError(f"the name of {get_class_path(plugin)} must not contain a dot, but is {name}")

    def _discover_plugins(self) -> None:
        for entry_point in entry_points(group=self.group):
            try:
                self._paths[entry_point.value] = self.add(entry_point.load(), entry_point.name)
            except Exception as error:  # A broken third-party package must not fail every command.
                log.warning("The plug-in %s cannot be used: %s", entry_point.value, format_one_line(error))
        for path in os.environ.get(PLUGINS_VARIABLE, "").split():
            if issubclass(import_class(path), self.base):
                self.add_by_path(path)


def _validate_config_class(plugin: Any) -> None:
    """Raise `InputError` for an invalid `Config`, which would otherwise fail every config resolution."""
    try:
        if required := [name for name, x in get_config_fields(plugin.Config).items() if x.default is MISSING]:
            raise InputError(f"{required[0]} has no default")
        from_values(plugin.Config, {})
    except Exception as error:  # Resolving its annotations and building it run the plug-in's code.
        raise InputError(
            f"{get_class_path(plugin)}.Config must be a dataclass of plain values with valid defaults: "
            f"{format_one_line(error)}"
        ) from error


def get_class_path(plugin: type) -> str:
    return f"{plugin.__module__}:{plugin.__qualname__}"


def import_class(path: str) -> type:
    """Import `module:Class`, also from the working directory. `path` must never come from a file."""
    if (directory := str(Path.cwd())) not in sys.path:
        sys.path.append(directory)  # Appended, so that no local file shadows a library.
    try:
        imported = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import the plug-in {path}: {format_one_line(error)}") from error
    if not isinstance(imported, type):
        raise InputError(f"{path} is not a class; name a plug-in as module:Class")
    return imported
