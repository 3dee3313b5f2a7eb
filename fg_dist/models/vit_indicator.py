"""The supplement's "ViT" indicator, which needs no training."""

import torch
from torch import Tensor, nn

from fg_dist.layers.backbone import Backbone
from fg_dist.models.indicator import HeadConfig, IndicatorOutput, compute_slot_prototypes


class SalientHead(nn.Module):
    """Thresholds the CLS attention. The tokens are the ViT's features, and the slots their masked means."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.config = HeadConfig(width=backbone.width, slot_width=backbone.width)
        self._compute_features, self._compute_mask = backbone.compute_features, backbone.compute_salient_mask

    def forward(self, trunk_tokens: Tensor) -> IndicatorOutput:
        tokens, is_salient = self._compute_features(trunk_tokens), self._compute_mask(trunk_tokens)
        regions = torch.stack([is_salient, ~is_salient], dim=-1).float()
        return IndicatorOutput(tokens, compute_slot_prototypes(tokens, regions), regions, regions)

    def compute_foreground(self, output: IndicatorOutput) -> Tensor:
        return output.scores[..., 0]
