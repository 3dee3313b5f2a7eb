"""A host with the indicator fused in. Both read one pass of the frozen ViT's trunk."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor, nn
from torch.utils.data import default_collate

from fg_dist.config.schema import from_values, to_values, validate_value
from fg_dist.layers.backbone import Backbone
from fg_dist.layers.config import ClusteredSize
from fg_dist.layers.pretrained import ComponentLoader, Configs
from fg_dist.models.base import INSTANCES, Model, Prediction, SizeOverrides, compute_seed
from fg_dist.models.config import FusedModelConfig
from fg_dist.models.fusion_modes import FeatureFusion, SlotFusion
from fg_dist.models.hosts.base import Draws, Encoding, Host, HostContext, HostInputs, HostSlots, Observation
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.models.indicator import HeadConfig, IndicatorHead
from fg_dist.models.vit_indicator import SalientHead
from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import compute_checksum


class IndicatorFeatures(NamedTuple):
    """The indicator's outputs that fusion adds to the host."""

    tokens: Tensor
    """z (B, N, C')"""
    slots: Tensor
    """(B, 2, D')"""


class FrozenOutputs(NamedTuple):
    """The cacheable outputs for a batch, which depend on no trainable weight and no random number."""

    host: HostInputs
    indicator: IndicatorFeatures | None = None

    def add_observation(self, observation: Observation) -> Self:
        return self._replace(host=self.host._replace(image=observation.image, latents=observation.latents))


class FusedModel(Model):
    stage = "fusion"

    def __init__(
        self,
        config: FusedModelConfig,
        backbone: Backbone | None,
        indicator: IndicatorHead | None,
        pretrained: Configs | None = None,
    ) -> None:
        """Build the host's diffusers components from the `pretrained` configs, if any, without weights."""
        super().__init__()
        self.config, self.regions, self.backbone = config, config.regions, backbone
        self.image_size = config.host_config.inference_size or config.image_size
        self.indicator: Any = indicator.requires_grad_(False).eval() if indicator else None
        if config.vit_indicator and config.mode != "none" and backbone:
            self.indicator = SalientHead(backbone)
        context = HostContext(config.num_slots, config.image_size, backbone, ComponentLoader(pretrained))
        self.host: Host[Any] = HOSTS[config.host](config.host_config, context)
        self.pretrained, self.reads_features = context.pretrained.configs, config.host_config.reads_features
        self.trunk_depth = backbone.depth - max(1, self.host.num_tuned_blocks) if backbone else 0
        self.taps, self.ensemble = self.host.taps, False
        self.predicts_scores = config.host_config.finds_objects
        self.has_foreground = self.indicator is not None or self.predicts_scores
        self.has_free_sizes, self.samples_noise = self.host.has_free_sizes, self.host.samples_noise
        self.fuse_features = self.fuse_slots = None
        if self.indicator and config.mode == "features":
            self.fuse_features = FeatureFusion(self.host.token_width, self.indicator.config.width)
        if self.indicator and config.mode == "slots":
            self.fuse_slots = SlotFusion(self.host.slot_width, self.indicator.config.slot_width)

    def train(self, mode: bool = True) -> Self:
        """Keep the frozen indicator in evaluation mode, in which its BatchNorm uses the stored statistics."""
        super().train(mode)
        if self.indicator:
            self.indicator.eval()
        return self

    def load_parent_weights(self, parent: "FusedModel") -> None:
        """Load the weights of `parent`, so that this model initially predicts the same masks.

        The fusion layer is zero-initialised if the indicator or the mode differs from the parent's.
        Weights that a host subclass adds keep their initial values.
        """
        self.host.load_state_dict(self.host.state_dict() | parent.host.state_dict())
        if self.fusion and parent.fusion and self._has_same_fusion(parent):
            self.fusion.load_state_dict(parent.fusion.state_dict())
        elif self.fuse_features:
            nn.init.zeros_(self.fuse_features.project.weight)
        elif self.fuse_slots:
            nn.init.zeros_(self.fuse_slots.to_values.weight)

    @property
    def fusion(self) -> nn.Module | None:
        return self.fuse_features or self.fuse_slots

    def _has_same_fusion(self, other: "FusedModel") -> bool:
        actual, expected = (compute_checksum(x.indicator.state_dict()) for x in (self, other))
        return actual == expected and self.config.mode == other.config.mode

    def run_heads(self, trunk_tokens: Tensor, grid: tuple[int, int], *, with_keys: bool) -> FrozenOutputs:
        """Run the remaining ViT blocks and the indicator on `trunk_tokens`, whose patches form `grid`."""
        *tapped, trunk_tokens = trunk_tokens.float().split(self.backbone.width, dim=-1)
        before_last_block = self.backbone.forward_blocks(trunk_tokens, self.trunk_depth)
        features = self.backbone.compute_features(before_last_block) if self.reads_features else None
        indicator, foreground = self.run_indicator(before_last_block, grid)
        tuned_input = trunk_tokens if self.host.num_tuned_blocks else None
        host = HostInputs(features=features, foreground=foreground, trunk_tokens=tuned_input)
        if with_keys or tapped:
            keys = self.backbone.compute_keys(before_last_block)
            host = host._replace(keys=keys.unflatten(1, grid) if with_keys else None)
        if tapped:
            layers = self.backbone.stack_layers(tapped, self.taps, self.backbone.vit.norm(features), keys)
            host = host._replace(layers=layers.unflatten(1, grid))
        return FrozenOutputs(host, indicator)

    def run_indicator(
        self, before_last_block: Tensor, grid: tuple[int, int]
    ) -> tuple[IndicatorFeatures | None, Tensor | None]:
        """Return the features and the foreground probability (B, h, w), or None without an indicator."""
        if not self.indicator:
            return None, None
        output = self.indicator(before_last_block)
        foreground = self.indicator.compute_foreground(output).unflatten(1, grid)
        return IndicatorFeatures(output.tokens, output.slots), foreground

    def forward(self, inputs: HostInputs, indicator: IndicatorFeatures | None) -> tuple[HostSlots, Encoding]:
        """Run the host's `encode` and `group` with `indicator` fused in. The caller runs `decode`."""
        tokens, encoding = self._encode_and_fuse(inputs, indicator)
        slots, attention, losses = self.host.group(tokens, encoding, inputs)
        if self.fuse_slots and indicator is not None:
            slots = self.fuse_slots(slots, indicator.slots)
        return HostSlots(slots, attention, losses), encoding

    def _encode_and_fuse(
        self, inputs: HostInputs, indicator: IndicatorFeatures | None
    ) -> tuple[Tensor, Encoding]:
        encoding = self.host.encode(inputs)
        if self.fuse_features and indicator is not None:
            return self.fuse_features(encoding.tokens, indicator.tokens), encoding
        return encoding.tokens, encoding

    def prepare_inference_inputs(
        self, images: Tensor, seeds: Sequence[int] | None = None
    ) -> tuple[HostInputs, IndicatorFeatures | None]:
        """Return the arguments of `forward` for uint8 images (B, 3, S, S). `seeds` is as in `predict`."""
        noise, random_integer = self._draw_noise(images, seeds) if self.samples_noise else (None, None)
        frozen = FrozenOutputs(HostInputs())
        if self.backbone:
            grid = self.backbone.get_grid_shape(images)
            frozen = self.run_heads(self.run_trunk(images), grid, with_keys=True)
        if self.host.size:
            frozen = frozen.add_observation(self.host.observe(images))
        inputs = frozen.host._replace(noise=noise, random_integer=random_integer, pixels=images)
        return inputs, frozen.indicator

    def _draw_noise(self, images: Tensor, seeds: Sequence[int] | None) -> Draws:
        seeds = seeds or [compute_seed(image) for image in images.cpu()]
        draws = default_collate([self.host.draw(np.random.default_rng(seed)) for seed in seeds])
        if images.is_cuda:
            return Draws(*(x.pin_memory().to(images.device, non_blocking=True) for x in draws))
        return Draws(*(x.to(images.device) for x in draws))

    def predict(self, images: Tensor, seeds: Sequence[int] | None = None) -> Prediction:
        inputs, indicator = self.prepare_inference_inputs(images, seeds)
        if self.predicts_scores:
            return self._predict_objects(images, inputs, indicator)
        (slots, attention, _), encoding = self(inputs, indicator)
        host_masks = self.host.masks(slots, encoding, inputs, ensemble=self.ensemble)
        prefers_slot_masks = self.config.masks == "slot" and not self.ensemble
        reported = "slot" if prefers_slot_masks else next(iter(host_masks), "slot")
        masks = host_masks | {"slot": attention.mT}
        masks = {reported: masks[reported]} | masks  # Results list the sources in this order.
        num_rows = self.backbone.get_grid_shape(images)[0] if self.has_free_sizes else self.host.grid
        masks = {source: mask.unflatten(-1, (num_rows, -1)) for source, mask in masks.items()}
        return Prediction(images, slots, masks, inputs.foreground, inputs.features, inputs.keys, reported)

    def _predict_objects(
        self, images: Tensor, inputs: HostInputs, indicator: IndicatorFeatures | None
    ) -> Prediction:
        tokens, encoding = self._encode_and_fuse(inputs, indicator)
        slots, masks, scores, foreground = self.host.find_objects(tokens, encoding, inputs)
        sources = {INSTANCES: masks}
        return Prediction(images, slots, sources, foreground, inputs.features, inputs.keys, scores=scores)

    def apply_size_overrides(self, sizes: SizeOverrides) -> Self:
        if self.has_free_sizes:
            self.host.num_masks = sizes.num_slots or self.host.num_masks
            if sizes.image_size:
                self.image_size = validate_value("image_size", ClusteredSize, sizes.image_size)
            return self
        host = self.config.host
        if sizes.num_slots == "auto":
            raise InputError(f"num_slots=auto requires a clustering model; got host={host}")
        if sizes.image_size and not self.reads_features:
            raise InputError(f"image_size cannot be overridden for host={host}, whose input size is fixed")
        model = self
        for name, value in sizes.overrides.items():
            config, weights = replace(model.config, **{name: value}), self.state_dict()
            indicator = self.indicator if config.needs_indicator else None
            model = type(self)(config, self.backbone, indicator, self.pretrained)
            if any(x.shape != weights[key].shape for key, x in model.state_dict().items()):
                trained_value = getattr(self.config, name)
                raise InputError(f"the weights of host={host} require {name}={trained_value}; got {value}")
            model.load_state_dict(weights)
        return model.eval()

    def reconstruct(self, images: Tensor) -> dict[str, Tensor]:
        if not self.host.size:
            return {}
        with self.use_inference_mode() as device:
            inputs, indicator = self.prepare_inference_inputs(images.to(device))
            grouped, encoding = self(inputs, indicator)
            return self.host.reconstruct(grouped.slots, encoding, inputs)

    def use_ensemble(self) -> None:
        if not self.host.has_ensemble:
            super().use_ensemble()
        self.ensemble = True

    def get_inference_config(self) -> dict[str, Any]:
        return super().get_inference_config() | {"num_masks": self.host.num_masks, "ensemble": self.ensemble}

    def get_description(self) -> dict[str, Any]:
        return {
            "model": to_values(self.config, with_input_paths=False),
            "indicator": to_values(self.indicator.config) if self.config.needs_indicator else None,
            "pretrained": self.pretrained,
        }

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        config = from_values(FusedModelConfig, description.get("model"))
        backbone = Backbone(config.backbone, pretrained=False) if config.needs_backbone else None
        indicator = None
        if config.needs_indicator and backbone:
            indicator = IndicatorHead(from_values(HeadConfig, description.get("indicator")), backbone)
        return cls(config, backbone, indicator, description.get("pretrained") or {})
