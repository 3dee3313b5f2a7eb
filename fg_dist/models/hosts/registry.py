"""The hosts by name. A name is the value of `--host`, and the name of that host's config section."""

from fg_dist.config.registry import BuiltIn, Registry
from fg_dist.models.hosts import config

DEFAULT_HOST = "dinosaur"
_BUILT_IN_HOSTS = {
    name: BuiltIn(f"fg_dist.models.hosts.{name}:{class_name}", config_class)
    for name, class_name, config_class in [
        ("dinosaur", "Dinosaur", config.DinosaurConfig),
        ("clusters", "Clusters", config.ClustersConfig),
        ("instances", "Instances", config.InstancesConfig),
        ("lsd", "Lsd", config.LsdConfig),
        ("slash", "Slash", config.SlashConfig),
        ("slate", "Slate", config.SlateConfig),
        ("slot_attention", "SlotAttentionHost", config.SlotAttentionConfig),
        ("slot_diffusion", "SlotDiffusion", config.SlotDiffusionConfig),
        ("spot", "Spot", config.SpotConfig),
    ]
}
HOSTS = Registry("fg_dist.models.hosts.base:Host", "fg_dist.hosts", _BUILT_IN_HOSTS)
