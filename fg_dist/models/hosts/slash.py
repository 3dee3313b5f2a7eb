"""SLASH (Kim et al., 2023): Slot Attention, with smoothed logits and slots that predict object centres."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data_shards.labels import INSTANCES
from data_shards.reader import Sample, Split
from fg_dist.layers.grid import to_maps, to_tokens
from fg_dist.layers.matching import solve_assignment
from fg_dist.layers.mlp import mlp, reset_linear_layers
from fg_dist.layers.slot_attention import GaussianStart
from fg_dist.models.hosts.base import Encoding, HostContext, HostInputs, HostSlots
from fg_dist.models.hosts.config import SlashConfig
from fg_dist.models.hosts.slot_attention import SlotAttentionConfig, SlotAttentionHost
from fg_dist.transforms.one_view import View
from fg_dist.utils.errors import InputError

NO_POINT = -1.5


class Slash(SlotAttentionHost):
    Config = SlashConfig
    min_pixel_value = 0

    def __init__(self, config: SlashConfig, context: HostContext) -> None:
        super().__init__(config, context)
        self.config, width = config, config.slot_width
        self.ark = nn.Parameter(torch.randn(5, 5))
        self.predict_point = nn.Sequential(nn.LayerNorm(width), mlp(width, 32, 16, 2), nn.Sigmoid())
        self.encode_point = mlp(2, 16, 32, width)
        reset_linear_layers(self)

    def annotate(self, sample: Sample, view: View) -> np.ndarray | None:
        if not self.config.labelled_photos:
            return None
        return sample_points(self.config, self.num_slots, sample, view.labels)

    def check_training_data(self, split: Split) -> None:
        if self.config.labelled_photos and not split.manifest.labelled:
            raise InputError(f"{split.location} has no masks to supply points; set --slash.labelled_photos 0")

    def initialise_layers(self, config: SlotAttentionConfig) -> None:
        del self.cnn[-1]
        self.norm = nn.LayerNorm([config.size**2, config.width])
        for name in ("to_queries", "to_keys", "to_values"):
            setattr(self.slot_attention, name, nn.Linear(*getattr(self.slot_attention, name).weight.T.shape))
        # The original's last layer is transposed, and PyTorch takes the fan-in of those from their outputs.
        head: Any = self.decoder.layers[-1]
        for parameter in head.parameters():
            nn.init.uniform_(parameter, -(bound := head.weight[:, 0].numel() ** -0.5), bound)
        if isinstance(self.start, GaussianStart):
            nn.init.normal_(self.start.mean)
            nn.init.uniform_(self.start.log_std, 1e-3, 1).detach().log_()

    def smooth_keys(self, keys: Tensor) -> Tensor:
        """Apply ARK to the keys once. The logits are linear in them, so this smooths every iteration."""
        kernel, width = F.normalize(self.ark.flatten(), dim=0).softmax(dim=0), keys.shape[-1]
        kernels = kernel.view(1, 1, 5, 5).expand(width, -1, -1, -1)
        return to_tokens(F.conv2d(to_maps(keys), kernels, padding=2, groups=width))

    def group(self, tokens: Tensor, encoding: Encoding, inputs: HostInputs) -> HostSlots:
        errors: list[Tensor] = []
        matched: Tensor | None = None

        def inject_points(slots: Tensor) -> Tensor:
            """Apply IPPE: add each slot's matched point, or its predicted point if it has no match."""
            nonlocal matched
            predicted = target = self.predict_point(slots).float() - 0.5
            if inputs.annotation is not None:
                if matched is None:
                    distances = (predicted.detach()[:, :, None] - inputs.annotation[:, None]).norm(dim=-1)
                    matched = inputs.annotation.take_along_dim(solve_assignment(-distances)[..., None], dim=1)
                target = torch.where(matched == NO_POINT, predicted, matched)
                errors.append(F.mse_loss(predicted, target))
            return slots + self.encode_point(target)

        start, encoded = self.start(inputs.noise), self.encoder(tokens)
        grouping = self.slot_attention(encoded, start, smooth=self.smooth_keys, guide=inject_points)
        losses = {"points": self.config.point_weight * torch.stack(errors).sum()} if errors else {}
        return HostSlots(grouping.slots, grouping.attention, losses)


def sample_points(
    config: SlashConfig, num_slots: int, sample: Sample, align_labels: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return box centres (K, 2) as (x, y) in [−0.5, 0.5]. The labelled objects depend only on the name."""
    centres = np.full((num_slots, 2), NO_POINT, dtype=np.float32)
    rng = np.random.default_rng(zlib.crc32(sample.name.encode(errors="replace")))
    if rng.random() < config.labelled_photos and INSTANCES in sample.members:
        instances = sample.labels().instances
        ids = rng.permutation(np.unique(instances[instances > 0]))
        aligned = align_labels(instances)
        boxes = scipy.ndimage.find_objects(aligned, instances.max())
        labelled_ids = ids[: round(config.labelled_objects * len(ids))]
        labelled_boxes = [box for instance_id in labelled_ids if (box := boxes[instance_id - 1])]
        for row, box in enumerate(labelled_boxes[:num_slots]):
            centres[row] = [(x.start + x.stop) / (2 * len(aligned)) - 0.5 for x in reversed(box)]
    return centres
