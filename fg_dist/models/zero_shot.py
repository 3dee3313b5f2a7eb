"""Masks without training: clusters of a pretrained ViT's attention keys."""

from collections.abc import Sequence
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor

from fg_dist.config.schema import from_values, to_values
from fg_dist.layers.backbone import Backbone, BackboneConfig
from fg_dist.layers.merging import find_clusters
from fg_dist.models.base import CLUSTERS, Model, Prediction, SizeOverrides
from fg_dist.models.config import ZeroShotConfig

NAME = "zero-shot"
BACKBONE = "vit_small_patch14_reg4_dinov2.lvd142m"


class ZeroShot(Model):
    stage = NAME
    has_foreground = False
    has_free_sizes = True

    def __init__(self, config: ZeroShotConfig) -> None:
        super().__init__()
        self.config, self.image_size = config, config.image_size
        self.backbone = Backbone(BackboneConfig(BACKBONE), pretrained=True)

    def predict(self, images: Tensor, seeds: Sequence[int] | None = None) -> Prediction:
        """Cluster the keys. Each slot is the normalised mean key of one cluster."""
        grid = self.backbone.get_grid_shape(images)
        keys = self.backbone.compute_keys(self.run_trunk(images)).unflatten(1, grid)
        clusters = find_clusters(keys, None, self.config.num_slots).mT
        slots = F.normalize(clusters @ F.normalize(keys.float(), dim=-1).flatten(1, 2), dim=-1)
        return Prediction(images, slots, {CLUSTERS: clusters.unflatten(2, grid)}, keys=keys)

    def apply_size_overrides(self, sizes: SizeOverrides) -> Self:
        self.config = from_values(ZeroShotConfig, self.get_description() | sizes.overrides)
        self.image_size = self.config.image_size
        return self

    def get_description(self) -> dict[str, Any]:
        return to_values(self.config)

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        return cls(from_values(ZeroShotConfig, description))
