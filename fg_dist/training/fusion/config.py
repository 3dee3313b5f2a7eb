"""The fusion stage's config."""

from dataclasses import dataclass, field
from typing import Literal

from fg_dist.config.field_types import Fraction, InputPath, Kernel, NonNegative, declare_inline_section
from fg_dist.config.schema import Values, flatten_values, get_default_values, get_input_path_fields, to_values
from fg_dist.layers.config import MAX_CLUSTERED_SIZE
from fg_dist.models.config import ExtraLossChoice, FusedModelConfig
from fg_dist.models.hosts.registry import DEFAULT_HOST, HOSTS
from fg_dist.training.cache.config import CacheConfig
from fg_dist.training.config import StageConfig
from fg_dist.training.instances.config import SelfTrainingConfig
from fg_dist.transforms.config import ViewConfig
from fg_dist.utils.errors import InputError

AUTO_WARM_START_FRACTION, AUTO_CLUSTER_TEACHER_WEIGHT = 0.25, 0.1


@dataclass
class FusionConfig(StageConfig):
    """Train a slot model, the host, with a trained indicator fused in."""

    model: FusedModelConfig = declare_inline_section(FusedModelConfig)
    indicator: InputPath = None
    """Finished indicator run, or a fused run whose indicator is reused. `--mode none` needs none."""
    allow_collapsed_indicator: bool = False
    """Whether to accept a collapsed indicator, for example in an ablation."""
    init_from: InputPath = None
    """Finished run, export or `pretrained` to initialise from. Its model config supplies the defaults."""
    teacher: InputPath = None
    """Run whose masks are distilled: an unfused host, which selects SPOT's second stage, or the `clusters` or
    `instances` run that teaches the host `instances`."""
    cluster_teacher: NonNegative | Literal["auto"] = 0
    """Weight of the loss that distils clusters of the frozen ViT's keys into the host's attention.
    `auto` is 0.1 for a fused host that does not cluster, and else 0."""
    kernel: Kernel = "auto"
    """Implementation of slot attention. On a GPU, `auto` selects the fastest that passes its check."""
    view: ViewConfig = field(default_factory=ViewConfig)
    warm_start: Fraction | Literal["auto"] = 0
    """Fraction of the run during which the indicator's foreground supervises the first slot. This requires
    learned initial slots, so `auto` is 0.25 with those, and 0 with sampled ones."""
    self_training: SelfTrainingConfig = declare_inline_section(SelfTrainingConfig)
    cache: CacheConfig = declare_inline_section(CacheConfig)
    extra: ExtraLossChoice = declare_inline_section(ExtraLossChoice)

    def __post_init__(self) -> None:
        super().__post_init__()
        model, host_config = self.model, self.model.host_config
        if self.warm_start == "auto":
            self.warm_start = AUTO_WARM_START_FRACTION if host_config.learns_start else 0.0
        if self.cluster_teacher == "auto":
            needs_teacher = model.mode != "none" and not (host_config.reads_keys or host_config.finds_objects)
            self.cluster_teacher = AUTO_CLUSTER_TEACHER_WEIGHT if needs_teacher else 0.0
        if self.cluster_teacher and not model.needs_backbone:
            raise InputError(f"cluster_teacher needs the ViT, which {model.host} has only when fused")
        if host_config.finds_objects and (self.cluster_teacher or model.mode == "slots"):
            option = "cluster_teacher" if self.cluster_teacher else "mode slots"
            raise InputError(f"host {model.host} does not support {option}, since its slots do not compete")
        if self.cache.token_cache == "always" and self.view.crop == "random":
            raise InputError("random crops cannot be cached; use --view.crop centre or --token_cache auto")

    def validate_new_run(self) -> None:
        model, host_config = self.model, self.model.host_config
        if model.image_size > MAX_CLUSTERED_SIZE and (host_config.reads_keys or self.cluster_teacher):
            cause = f"the host {model.host}" if host_config.reads_keys else "cluster_teacher"
            raise InputError(
                f"image_size must be at most {MAX_CLUSTERED_SIZE} with {cause}, not {model.image_size}, "
                "since the memory for clustering grows with its fourth power"
            )
        if self.warm_start and model.mode != "none" and not host_config.learns_start:
            raise InputError(
                f"warm_start {self.warm_start} requires learned initial slots, but {model.host} samples its "
                "slots, so its masks would collapse; pass --warm_start 0, or use a host that learns them"
            )

    @property
    def parent_runs(self) -> dict[str, str]:
        runs = super().parent_runs
        return {name: run for name, run in runs.items() if name != "indicator" or self.model.needs_indicator}

    @classmethod
    def select_preset_values(cls, preset: dict[str, Values], overrides: Values) -> Values:
        preset_host = preset["fusion"].get("host", DEFAULT_HOST)
        # Overriding a field of DINOSAUR selects it. Under another host, the override would have no effect.
        overrides_default_host = any(name.startswith(f"{DEFAULT_HOST}.") for name in overrides)
        host: str = overrides.get("host") or (DEFAULT_HOST if overrides_default_host else preset_host)
        config_class = HOSTS.config_classes[host]
        host_section = HOSTS.inherit_section(host, overrides)
        host_values = get_default_values(config_class)
        host_values |= {name.partition(".")[2]: x for name, x in host_section.items()}
        variants = config_class.preset_sections(host_values, has_teacher=bool(overrides.get("teacher")))
        # A plug-in uses the section of the built-in host that it subclasses, if any.
        base = next((name for name in HOSTS.get_lineage(host) if name in HOSTS.built_in), None)
        sections = filter(None, ["fusion", base, *variants, "other_hosts" if base != preset_host else None])
        values = {name: x for section in sections for name, x in preset.get(section, {}).items()}
        if "warm_start" in overrides:  # `warm_start` and `cluster_teacher` are alternatives.
            values.pop("cluster_teacher", None)
        return values | {"host": host}

    @classmethod
    def read_parent_values(cls, overrides: Values) -> Values:
        from fg_dist.training.fusion.parent_runs import read_inherited_values  # This imports torch.

        return read_inherited_values(overrides)


def get_inheritable_values(config: FusedModelConfig) -> Values:
    """Return the values that a child run inherits from a model with `config`."""
    excluded = get_input_path_fields(FusedModelConfig)
    if config.mode == "none":  # The child may fuse an indicator into this host.
        excluded |= {"mode", "vit_indicator"}
    if not config.needs_backbone:
        excluded.add("backbone.name")
    return {name: x for name, x in flatten_values(to_values(config)) if name not in excluded}
