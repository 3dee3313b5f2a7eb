"""Parsing untrusted YAML into plain values, with limits on size, depth and alias expansion."""

from pathlib import Path
from typing import Any

import yaml

from fg_dist.utils.errors import InputError, format_one_line

MAX_KIB, MAX_VALUES, MAX_DEPTH = 256, 50_000, 16

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("null", "bool", "int", "float", "str", "seq", "map", "merge")}


def read_yaml(path: Path, *, infer_types: bool = False) -> dict[str, Any]:
    """Read a file's `name: value` pairs. Scalars are strings or None, unless `infer_types` is set."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_KIB * 1024 + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    if len(content) > MAX_KIB * 1024:
        raise InputError(f"{path} is larger than {MAX_KIB} KiB, the limit for a config file")
    try:
        values = parse_yaml(content, infer_types=infer_types)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must contain `name: value` pairs")
    return values or {}


def parse_yaml(content: bytes | str, *, infer_types: bool = False) -> Any:
    try:
        loader = (yaml.SafeLoader if infer_types else _TextLoader)(content)
        if (root := loader.get_single_node()) is None:
            return None
        _validate_document(root)
        return loader.construct_document(root)
    except yaml.reader.ReaderError as error:
        raise InputError(f"it is not UTF-8 text (at byte {error.position}); save it as UTF-8") from error
    except RecursionError:
        raise InputError(f"it is nested more than {MAX_DEPTH} levels deep") from None
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise InputError(format_one_line(error)) from error


def _validate_document(root: yaml.Node) -> None:
    """Validate the document's depth, size and tags with aliases expanded, before constructing it."""
    pending, value_count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        line = node.start_mark.line + 1
        if depth > MAX_DEPTH:
            raise InputError(f"line {line} refers to itself, or is nested more than {MAX_DEPTH} levels deep")
        if node.tag not in _PLAIN_TAGS:
            raise InputError(f"line {line} is not a plain value")
        children = _get_mapping_values(node) if isinstance(node, yaml.MappingNode) else node.value
        if isinstance(children, list):
            if (value_count := value_count + len(children)) > MAX_VALUES:
                raise InputError(f"with its aliases expanded, it has more than {MAX_VALUES:,} values")
            pending += [(child, depth + 1) for child in children]


def _get_mapping_values(mapping: yaml.MappingNode) -> list[yaml.Node]:
    """Return a mapping's values, and mark its keys as strings.

    Duplicate keys are rejected, since YAML would silently keep only the last.
    """
    keys = set()
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"line {line} has a list or a section instead of a key")
        if key.value in keys:
            raise InputError(f"line {line} repeats the key '{key.value}'")
        keys.add(key.value)
        key.tag = key.tag if key.tag == _TAG + "merge" else _TAG + "str"
    return [value for _, value in mapping.value]


class _TextLoader(yaml.SafeLoader):
    """A loader that keeps scalars as strings.

    YAML's implicit typing would turn a time of 4:00:00 into 14400 minutes, and the label `off` into False.
    """

    def resolve(self, node_type: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(node_type, value, implicit)
        is_text = node_type is yaml.ScalarNode and tag not in (_TAG + "null", _TAG + "merge")
        return self.DEFAULT_SCALAR_TAG if is_text else tag
