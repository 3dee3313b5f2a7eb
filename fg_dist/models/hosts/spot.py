"""SPOT (Kakogeorgiou et al., 2024): slots that reconstruct a ViT's features in nine patch orders.

Its second stage tunes a copy of the ViT's last blocks, under the loss in `training/fusion/losses.py`.
"""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fg_dist.layers import slate
from fg_dist.layers.decoders import create_projection
from fg_dist.layers.mlp import mlp
from fg_dist.layers.slot_attention import LearnedStart, create_slot_attention, create_slot_initialiser
from fg_dist.models.hosts.base import Encoding, Host, HostContext, HostInputs, HostOutput, require_tensor
from fg_dist.models.hosts.config import SpotConfig
from fg_dist.utils.errors import InputError


class Spot(Host[Encoding]):
    Config = SpotConfig
    has_ensemble = True
    orders: Tensor
    restore: Tensor

    def __init__(self, config: SpotConfig, context: HostContext) -> None:
        backbone, grid, slot_width = context.vit, context.grid, config.slot_width
        width, depth = backbone.width, backbone.depth
        super().__init__(context, grid=grid, token_width=width, slot_width=slot_width)
        if width % (num_heads := config.num_heads):
            raise InputError(f"spot.num_heads must divide the backbone's width, {width}; got {num_heads}")
        if (count := config.tuned_blocks) > depth:
            raise InputError(f"spot.tuned_blocks must be at most the backbone's depth, {depth}; got {count}")
        self.random_range = config.num_orders  # The random integer selects an image's patch order.
        self.normalise_target = config.normalise_target
        self.norm = nn.LayerNorm(width)
        self.encoder = mlp(width, width, width)
        self.slot_attention = create_slot_attention(config, width, slot_width, config.slot_hidden_width)
        self.project_inputs = create_projection(width, width)
        self.project_slots = create_projection(slot_width, width)
        slate.initialise_weights(self)
        self.start = create_slot_initialiser(config.start, context.num_slots, slot_width)
        if isinstance(self.start, LearnedStart):
            nn.init.xavier_uniform_(self.start.slots)
        self.bos = nn.Parameter(0.02 * torch.randn(config.num_orders, 1, width))
        self.decoder = slate.SlateDecoder(width, depth=config.depth, num_heads=config.num_heads)

        self.num_tuned_blocks, self.num_tokens = config.tuned_blocks, grid**2
        tuned = backbone.vit.blocks[depth - config.tuned_blocks :]
        self.blocks = nn.Sequential(*copy.deepcopy(tuned)).requires_grad_(True)
        self.final_norm = copy.deepcopy(backbone.vit.norm) if config.final_norm else nn.Identity()
        orders = torch.from_numpy(create_patch_orders(grid)[: config.num_orders])
        self.register_buffer("orders", orders, persistent=False)
        self.register_buffer("restore", orders.argsort(), persistent=False)

    def encode(self, inputs: HostInputs) -> Encoding:
        features = inputs.features
        if self.num_tuned_blocks:
            features = self.blocks(inputs.trunk_tokens)[:, -self.num_tokens :]
        return Encoding(self.norm(self.final_norm(features)))

    def decode(self, slots: Tensor, encoding: Encoding, inputs: HostInputs) -> HostOutput:
        order = require_tensor(inputs.random_integer)
        target = self.final_norm(inputs.features).take_along_dim(self.orders[order, :, None], dim=1)
        target = F.layer_norm(target, target.shape[-1:]) if self.normalise_target else target
        # Select by multiplication, since the gradient of indexing is not deterministic on CUDA.
        is_selected = order[:, None] == torch.arange(len(self.bos), device=order.device)
        bos = (is_selected[..., None, None] * self.bos).sum(dim=1)
        tokens = self.project_inputs(torch.cat([bos, target[:, :-1]], dim=1))
        prediction, masks = self.decoder(tokens, self.project_slots(slots))
        loss = F.mse_loss(prediction.float(), target.float())
        return HostOutput({"reconstruction": loss}, masks.take_along_dim(self.restore[order, None], dim=2))

    def masks(
        self, slots: Tensor, encoding: Encoding, inputs: HostInputs, *, ensemble: bool
    ) -> dict[str, Tensor]:
        masks_by_order = []
        for order in range(len(self.orders) if ensemble else 1):
            orders = torch.full_like(require_tensor(inputs.random_integer), order)
            masks = self.decode(slots, encoding, inputs._replace(random_integer=orders)).masks
            masks_by_order.append(require_tensor(masks))
        averaged = {"ensemble": torch.stack(masks_by_order).mean(dim=0)} if ensemble else {}
        return averaged | {"decoder": masks_by_order[0]}


def create_patch_orders(grid: int) -> np.ndarray:
    """Return (9, N): four row-major scans, four column-major scans and an outward spiral."""
    rows = np.arange(grid**2).reshape(grid, grid)
    columns = rows.T
    scans = [rows, columns, columns[::-1], rows[:, ::-1], columns[::-1, ::-1], rows[::-1, ::-1]]
    scans += [columns[:, ::-1], rows[::-1]]
    inward, remaining = [], np.rot90(rows)
    while remaining.size:  # Remove the outer edge, and rotate the remainder.
        inward.append(remaining[0])
        remaining = np.rot90(remaining[1:])
    return np.stack([*(scan.ravel() for scan in scans), np.concatenate(inward)[::-1]])
