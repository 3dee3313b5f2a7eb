"""The configs of the models and of the extra loss."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from fg_dist.config.field_types import (
    Count,
    Depth,
    Fraction,
    ImageSize,
    NonNegative,
    NumSlots,
    Width,
    declare_registry_sections,
)
from fg_dist.config.registry import Registry
from fg_dist.layers.config import BackboneConfig, ClusteredSize, NumMasks
from fg_dist.models.hosts.config import HostConfig
from fg_dist.models.hosts.registry import DEFAULT_HOST, HOSTS

if TYPE_CHECKING:
    from fg_dist.models.extra_loss import ExtraLoss


@dataclass
class ModelConfig:
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    image_size: ImageSize = 224
    """Size of the square input images, in pixels."""


@dataclass
class RegionsConfig:
    """Region combination, the paper's method of merging slots at test time."""

    min_regions: Count = 6
    """Minimum number of regions per image after merging."""
    min_similarity: Fraction = 0.5
    """Cosine similarity that two slots of an image must reach for any of its regions to merge."""


@dataclass
class HeadConfig:
    """The trainable part of the indicator."""

    projector_width: Width = 1024
    """Width of the projector's two hidden layers."""
    width: Width = 768
    """Width of the projected tokens z."""
    slot_width: Width = 256
    """Width of each slot."""
    slot_hidden_width: Width = 1024
    """Hidden width of the MLP in slot attention."""
    num_iterations: Depth = 3
    """Number of iterations of slot attention."""
    norm: Literal["layer", "batch"] = "layer"
    """The projector's normalisation. `batch` takes its statistics over one micro-batch from every process."""
    scored_slots: Literal["final", "initial"] = "final"
    """The slots that the scores P compare each patch with."""
    foreground_source: Literal["scores", "attention"] = "scores"
    """Whether the foreground probability is read from the scores P or from the attention A."""


@dataclass
class IndicatorModelConfig(ModelConfig):
    head: HeadConfig = field(default_factory=HeadConfig)


@dataclass
class FusedModelConfig(ModelConfig):
    host: str = DEFAULT_HOST
    """Slot model that the indicator is fused into. Its config section has the same name."""
    mode: Literal["features", "slots", "none"] = "features"
    """Whether the indicator is added to the host's features or to its slots. `none` trains the host alone."""
    vit_indicator: bool = False
    """Whether to use the ViT's thresholded CLS attention instead of a trained indicator, as in Table 1."""
    num_slots: NumSlots = 7
    """Number of slots, which is the maximum number of masks per image."""
    masks: Literal["decoder", "slot"] = "decoder"
    """Masks to report and refine. A host without decoder masks reports those of slot attention."""
    regions: RegionsConfig = field(default_factory=RegionsConfig)
    hosts: dict[str, HostConfig] = declare_registry_sections(HOSTS, selector="host")

    @property
    def host_config(self) -> HostConfig:
        return self.hosts[self.host]

    @property
    def needs_indicator(self) -> bool:
        """Whether the model needs a trained indicator."""
        return self.mode != "none" and not self.vit_indicator

    @property
    def needs_backbone(self) -> bool:
        return self.mode != "none" or self.host_config.reads_features


@dataclass
class ZeroShotConfig:
    image_size: ClusteredSize = 448
    """Size of the square input images, in pixels."""
    num_slots: NumMasks = 7
    """Number of masks per image, including the background."""


@dataclass
class ExtraLossConfig:
    """The extra loss."""

    weight: NonNegative = 1.0
    """Weight of the extra loss in the total loss."""


EXTRA_LOSSES = Registry("fg_dist.models.extra_loss:ExtraLoss", "fg_dist.losses", {}, sibling=HOSTS)


@dataclass
class ExtraLossChoice:
    extra_loss: str | None = None
    """Plug-in loss to add to the total loss. Its config section has the same name."""
    extra_losses: dict[str, ExtraLossConfig] = declare_registry_sections(EXTRA_LOSSES, selector="extra_loss")

    def build_loss(self, *, slot_width: int, token_width: int) -> "ExtraLoss | None":
        if not (name := self.extra_loss):
            return None
        return EXTRA_LOSSES[name](self.extra_losses[name], slot_width=slot_width, token_width=token_width)
