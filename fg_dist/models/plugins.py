"""Registration of a user's host or loss."""

from fg_dist.config.registry import import_class
from fg_dist.models.config import EXTRA_LOSSES
from fg_dist.models.hosts.registry import HOSTS


def register(plugin: type | str) -> str:
    """Register a `Host` or an `ExtraLoss`, as a class or as `module:Class`, and return its name."""
    plugin_class = import_class(plugin) if isinstance(plugin, str) else plugin
    registry = EXTRA_LOSSES if issubclass(plugin_class, EXTRA_LOSSES.base) else HOSTS
    return registry.add_by_path(plugin) if isinstance(plugin, str) else registry.add(plugin)
