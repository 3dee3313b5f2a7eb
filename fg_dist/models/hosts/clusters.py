"""A host that is not in the paper: its slots are initialised from clusters of a learned embedding."""

import copy
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fg_dist.layers import merging
from fg_dist.layers.slot_attention import SlotAttention
from fg_dist.models.base import CLUSTERS
from fg_dist.models.hosts.base import (
    Encoding,
    Host,
    HostContext,
    HostInputs,
    HostOutput,
    HostSlots,
    require_tensor,
)
from fg_dist.models.hosts.config import ClustersConfig
from fg_dist.models.loss_terms import merge_loss_terms

INPUT_SCALE = 8
"""The scale factor of the unit vectors that the head reads."""
PAIR_THRESHOLD, PAIR_SHARPNESS = 0.5, 12
"""The probability that two tokens are in one cluster is σ(sharpness × (cosine − threshold))."""
SHADING_FRACTION = 0.3
"""The fraction of a patch's brightness that is subtracted from its colour, to discount shading."""
POSITION_WEIGHT = 0.6
"""The weight of a patch's position relative to its colour. It separates objects of the same colour."""


@dataclass(frozen=True)
class Clustering(Encoding):
    embedding: Tensor
    """Unit vectors (B, h, w, C)."""
    clusters: Tensor
    """Hard masks (B, N, K)."""
    losses: dict[str, Tensor]


class Clusters(Host[Clustering]):
    Config = ClustersConfig
    has_free_sizes = True

    def __init__(self, config: ClustersConfig, context: HostContext) -> None:
        width, slot_width = context.vit.width, config.slot_width
        super().__init__(context, grid=context.grid, token_width=width, slot_width=slot_width)
        self.config = config
        is_dino_v1 = context.vit.name.endswith(".dino")
        self.centres_keys = is_dino_v1 if config.centre_keys == "auto" else config.centre_keys
        self.norm = copy.deepcopy(context.vit.vit.norm).requires_grad_(True)
        correction = nn.Linear(config.head_width, width)
        self.head = nn.Sequential(nn.Linear(2 * width, config.head_width), nn.GELU(), correction)
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(PAIR_SHARPNESS)))
        self.encoder = nn.Linear(2 * width, slot_width)
        widths = (slot_width, slot_width, config.slot_hidden_width)
        self.slot_attention = SlotAttention(*widths, num_iterations=config.num_iterations, update="add")
        self.to_features = nn.Linear(slot_width, width)
        # Untrained, the embedding is the ViT's keys, attention is uniform, and the masks are the clusters.
        for weight in (correction.weight, correction.bias, self.slot_attention.to_queries.weight):
            nn.init.zeros_(weight)

    @property
    def samples_noise(self) -> bool:
        return type(self) is not Clusters  # A plug-in's subclass may read the noise.

    def keys_to_cluster(self, keys: Tensor) -> Tensor:
        keys = keys.float()
        return keys - keys.mean(dim=(1, 2), keepdim=True) if self.centres_keys else keys

    def encode(self, inputs: HostInputs) -> Clustering:
        """Embed the tokens and cluster them. In training, the clusters also supervise the embedding."""
        keys = F.normalize(self.keys_to_cluster(require_tensor(inputs.keys)), dim=-1)
        tokens = self.norm(inputs.features)
        head_input = torch.cat([keys, F.normalize(tokens.float(), dim=-1).view_as(keys)], dim=-1)
        embedding = F.normalize(keys + self.head(INPUT_SCALE * head_input).float(), dim=-1)
        if not self.training:
            descriptors = embedding
            if self.config.colour:
                descriptors = self._append_colour(embedding, require_tensor(inputs.pixels))
            clusters = merging.find_clusters(descriptors, inputs.foreground, self.num_masks)
            return Clustering(tokens, embedding, clusters, {})

        initial_labels, count = require_tensor(inputs.pieces), merging.count_initial_clusters(self.num_slots)
        key_hierarchy = merging.merge_initial_clusters(keys, inputs.foreground, initial_labels, count)
        hierarchy = merging.merge_initial_clusters(embedding, inputs.foreground, initial_labels, count)
        # Without the key clusters as targets, the embedding would drift to ever smaller object parts.
        key_target, self_target = (self._compute_coassignment(x) for x in (key_hierarchy, hierarchy))
        coassignment = torch.lerp(key_target, self_target, self.config.own_share)
        losses = {"pairs": self._compute_pair_loss(embedding, initial_labels, coassignment)}
        clusters = merging.one_hot(hierarchy.cut(self.num_slots), self.num_slots)
        return Clustering(tokens, embedding, clusters, losses)

    def group(self, tokens: Tensor, encoding: Clustering, inputs: HostInputs) -> HostSlots:
        """Initialise each slot from a cluster's mean, and refine the cluster boundaries by attention."""
        # Only the pair loss trains the embedding. It is scaled to the norm of the normalised tokens.
        embedding = encoding.embedding.detach().flatten(1, 2) * self.token_width**0.5
        encoded, clusters = self.encoder(torch.cat([tokens, embedding], dim=-1)), encoding.clusters
        slots, attention, _ = self.slot_attention(encoded, _compute_cluster_means(encoded, clusters))
        attention = attention + 1e-6
        # Attention cannot separate similar objects, so each slot is restricted to its cluster's neighbours.
        maps = clusters.mT.unflatten(2, encoding.embedding.shape[1:3])
        proximity = (maps + F.avg_pool2d(maps, 3, stride=1, padding=1)).flatten(2).mT
        cross_entropy = -(clusters * attention.log()).sum(dim=-1).mean()
        losses = merge_loss_terms(encoding.losses, {"attention": cross_entropy})
        return HostSlots(slots, F.normalize(proximity * attention, p=1, dim=-1), losses)

    def decode(self, slots: Tensor, encoding: Clustering, inputs: HostInputs) -> HostOutput:
        """Reconstruct each cluster's mean feature from its slot, so that the slot represents the object."""
        features = F.layer_norm(require_tensor(inputs.features).float(), (self.token_width,))
        target = _compute_cluster_means(features, encoding.clusters).float()
        return HostOutput({"reconstruction": F.mse_loss(self.to_features(slots).float(), target)}, None)

    def masks(
        self, slots: Tensor, encoding: Clustering, inputs: HostInputs, *, ensemble: bool
    ) -> dict[str, Tensor]:
        return {CLUSTERS: encoding.clusters.mT}

    def _append_colour(self, embedding: Tensor, pixels: Tensor) -> Tensor:
        """Append each patch's colour and position, scaled by the embedding's standard deviation."""
        _, height, width, _ = embedding.shape
        colours = F.adaptive_avg_pool2d(pixels / 255, (height, width)).permute(0, 2, 3, 1)
        colours = colours - SHADING_FRACTION * colours.mean(dim=-1, keepdim=True)
        axes = [(torch.arange(x, device=pixels.device) - x / 2) / max(height, width) for x in (height, width)]
        positions = torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1).expand(len(pixels), -1, -1, -1)
        std = embedding.var(dim=(1, 2), keepdim=True).sum(dim=-1, keepdim=True).sqrt()
        appended = torch.cat([colours, POSITION_WEIGHT * positions], dim=-1)
        return torch.cat([embedding, self.config.colour * std * appended], dim=-1)

    def _compute_coassignment(self, hierarchy: merging.Hierarchy) -> Tensor:
        """Return the fraction (B, M, M) of the cuts in which two initial clusters have the same label."""
        cuts = torch.stack([hierarchy.clusters[:, count - 1] for count in self.config.cuts])
        return (cuts[..., None] == cuts[..., None, :]).float().mean(dim=0)

    def _compute_pair_loss(self, embedding: Tensor, initial_labels: Tensor, coassignment: Tensor) -> Tensor:
        """Return the cross-entropy over all token pairs, with `coassignment` (B, M, M) as the target."""
        with torch.autocast(embedding.device.type, enabled=False):
            membership, unit = merging.one_hot(initial_labels, coassignment.shape[1]), embedding.flatten(1, 2)
            logits = self.log_sharpness.exp() * (unit @ unit.mT - PAIR_THRESHOLD)
            return F.binary_cross_entropy_with_logits(logits, membership @ coassignment @ membership.mT)


def _compute_cluster_means(tokens: Tensor, clusters: Tensor) -> Tensor:
    """Return the mean (B, K, C) of the `tokens` (B, N, C) in each hard mask (B, N, K), or zero."""
    return (clusters / clusters.sum(dim=1, keepdim=True).clamp_min(1)).mT @ tokens
