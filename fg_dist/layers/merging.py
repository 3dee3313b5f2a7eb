"""Merging an image's initial clusters into objects, guided by the foreground and by spatial adjacency.

Average linkage alone over-segments the background and merges distinct objects of similar appearance. It
therefore produces only the initial clusters, and this module performs the remaining merges.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fg_dist.kernels import HAS_TRITON
from fg_dist.kernels.clustering_check import MAX_INITIAL_CLUSTERS, should_use_triton
from fg_dist.kernels.clustering_reference import merge_greedily
from fg_dist.layers.clustering import compute_average_linkage
from fg_dist.layers.config import MIN_INITIAL_CLUSTERS, NumMasks

if HAS_TRITON:
    from fg_dist.kernels.triton_clustering import merge_in_registers

AUTO_COST_LIMIT, AUTO_MAX_MASKS = 0.7, 16
"""Under `auto`, merging stops when the cost reaches the limit and at most `AUTO_MAX_MASKS` masks remain."""


class Hierarchy(NamedTuple):
    """The M − 1 merges of M initial clusters. Index k − 1 on axis 1 describes the level with k clusters."""

    initial_labels: Tensor
    """(B, N): each token's initial cluster."""
    clusters: Tensor
    """(B, M, M): each initial cluster's zero-based label at each level."""
    costs: Tensor
    """(B, M − 1): the cost of the merge that produced each level."""

    def cut(self, num_clusters: int | Tensor) -> Tensor:
        """Return each token's label (B, N) for `num_clusters`, a scalar or a count (B,) per image."""
        if isinstance(num_clusters, int):
            return self.clusters[:, num_clusters - 1].gather(1, self.initial_labels)
        level = self.clusters.take_along_dim(num_clusters[:, None, None] - 1, dim=1)[:, 0]
        return level.gather(1, self.initial_labels)

    def select_cluster_counts(self) -> Tensor:
        """Return the number of clusters (B,) before the first merge that reaches `AUTO_COST_LIMIT`."""
        counts_before = torch.arange(2, self.costs.shape[1] + 2, device=self.costs.device)
        return (counts_before * (self.costs >= AUTO_COST_LIMIT)).amax(dim=1).clamp(2, AUTO_MAX_MASKS)


def get_max_masks(num_masks: NumMasks) -> int:
    return AUTO_MAX_MASKS if num_masks == "auto" else num_masks


def one_hot(labels: Tensor, count: int) -> Tensor:
    """Return fp32 (..., count). Unlike `F.one_hot`, this does not synchronise to validate `labels`."""
    return (labels[..., None] == torch.arange(count, device=labels.device)).float()


def find_clusters(embedding: Tensor, foreground: Tensor | None, num_masks: NumMasks) -> Tensor:
    """Cluster an `embedding` (B, h, w, C) into hard masks (B, N, K). Under `auto`, some may be empty."""
    hierarchy = find_hierarchy(embedding, foreground, get_max_masks(num_masks))
    labels = hierarchy.cut(hierarchy.select_cluster_counts() if num_masks == "auto" else num_masks)
    return one_hot(labels, get_max_masks(num_masks))


def find_hierarchy(embedding: Tensor, foreground: Tensor | None, max_clusters: int) -> Hierarchy:
    """Build the hierarchy of an `embedding` (B, h, w, C), for cuts of up to `max_clusters`."""
    initial_count = count_initial_clusters(max_clusters)
    initial_labels = find_initial_clusters(embedding, initial_count)
    return merge_initial_clusters(embedding, foreground, initial_labels, initial_count)


def count_initial_clusters(max_clusters: int) -> int:
    return max(MIN_INITIAL_CLUSTERS, max_clusters + 8)


@torch.no_grad()
def find_initial_clusters(embedding: Tensor, initial_count: int) -> Tensor:
    """Return each token's initial cluster (B, N), by average linkage on an `embedding` (B, h, w, C)."""
    with torch.autocast(embedding.device.type, enabled=False):
        unit = F.normalize(embedding.float(), dim=-1).flatten(1, 2)
        return compute_average_linkage(1 - unit @ unit.mT).cut(initial_count)


@torch.no_grad()
def merge_initial_clusters(
    embedding: Tensor, foreground: Tensor | None, initial_labels: Tensor, initial_count: int
) -> Hierarchy:
    """Greedily merge the clusters `initial_labels` (B, N) of an `embedding` (B, h, w, C) by lowest cost.

    `foreground` (B, h, w) is the indicator's probability. Without it, every token counts as foreground.
    """
    with torch.autocast(embedding.device.type, enabled=False):
        membership = one_hot(initial_labels, initial_count)
        # The mean cosine between two clusters follows from the sums of their unit vectors.
        sums = membership.mT @ F.normalize(embedding.float(), dim=-1).flatten(1, 2)
        grid = membership.unflatten(1, embedding.shape[1:3])
        contacts = grid[:, 1:].flatten(1, 2).mT @ grid[:, :-1].flatten(1, 2)
        contacts = contacts + grid[:, :, 1:].flatten(1, 2).mT @ grid[:, :, :-1].flatten(1, 2)
        sizes = foreground_sums = membership.sum(dim=1)
        if foreground is not None:
            foreground_sums = (membership * foreground.flatten(1)[..., None]).sum(1)
        pair_stats = torch.stack([sums @ sums.mT, contacts + contacts.mT], dim=-1)
        cluster_stats = torch.stack([sizes, foreground_sums], dim=-1)
        use_triton = initial_count <= MAX_INITIAL_CLUSTERS and should_use_triton(embedding.device)
        merge = merge_in_registers if use_triton else merge_greedily
        return Hierarchy(initial_labels, *merge(pair_stats, cluster_stats))
