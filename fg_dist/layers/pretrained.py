"""Loading a host's diffusers components from the hub or a directory."""

import json
from pathlib import Path
from typing import Any

from fg_dist.utils.errors import InputError, format_one_line

Configs = dict[str, dict[str, Any]]

_MAX_CONFIG_VALUE = 100_000
_CLASS_NAMES = {
    "autoencoder": ("AutoencoderKL", "VQModel"),
    "unet": ("UNet2DConditionModel",),
    "scheduler": ("DDPMScheduler",),
}


def import_diffusers() -> Any:
    try:
        import diffusers
    except ImportError:
        raise InputError("diffusers is not installed; run pip install 'fg-dist[diffusion]'") from None
    return diffusers


class ComponentLoader:
    """Loads a host's diffusers components, and records their configs.

    With previously recorded `configs`, it builds only the architectures, and reads no file or URL.
    """

    def __init__(self, configs: Configs | None = None) -> None:
        self.configs, self.builds_from_configs = dict(configs or {}), configs is not None

    def load(self, kind: str, source: str | None) -> Any:
        """Load the component `kind` from `source`: a directory, `owner/name` or `owner/name/subfolder`."""
        if self.builds_from_configs:
            component = _build_from_config(kind, self.configs.get(kind))
        elif not source:
            raise InputError(f"the host's {kind} is not set; for SlotDiffusion, use a run of launch/vqvae.py")
        else:
            component = _load_component(kind, source)
            values = json.loads(component.to_json_string())
            self.configs[kind] = {k: x for k, x in values.items() if k == "_class_name" or k[0] != "_"}
        return component if kind == "scheduler" else component.requires_grad_(False).eval()


def _build_from_config(kind: str, config: Any) -> Any:
    """Build a component from an untrusted config. Diffusers would treat a string as a path or a hub name."""
    if not isinstance(config, dict) or not all(map(_is_within_limits, config.values())):
        raise InputError(f"the {kind} config must have only strings, and numbers below {_MAX_CONFIG_VALUE:,}")
    public_config = {key: value for key, value in config.items() if key[:1] != "_"}
    return _get_component_class(kind, config, "the saved config").from_config(public_config)


def _is_within_limits(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_within_limits, value))
    if isinstance(value, int | float):
        return not abs(value) >= _MAX_CONFIG_VALUE
    return isinstance(value, str | None)


def _load_component(kind: str, source: str) -> Any:
    parts = [source] if Path(source).is_dir() else source.split("/")
    repository, subfolder = "/".join(parts[:2]), "/".join(parts[2:]) or None
    default_class = getattr(import_diffusers(), _CLASS_NAMES[kind][0])
    try:
        config = default_class.load_config(repository, subfolder=subfolder)
        if kind == "scheduler":  # Training needs only the noise schedule, whatever the sampler class.
            return default_class.from_config(config)
        component_class = _get_component_class(kind, config, source)
        return component_class.from_pretrained(repository, subfolder=subfolder, use_safetensors=True)
    except (OSError, ValueError) as error:
        problem = f"cannot load the {kind} from {source} as a directory or a hub repository"
        raise InputError(f"{problem} ({format_one_line(error)})") from error


def _get_component_class(kind: str, config: dict[str, Any], source: str | None) -> Any:
    if (name := config.get("_class_name")) not in _CLASS_NAMES[kind]:
        raise InputError(f"{source} contains a {name}; expected {' or '.join(_CLASS_NAMES[kind])}")
    return getattr(import_diffusers(), name)
