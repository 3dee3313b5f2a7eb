"""Average linkage by SciPy and greedy merging in torch: the CPU's path, and the fallback on a GPU."""

import math

import numpy as np
import scipy
import torch
from torch import Tensor

NON_ADJACENT_COST = 0.5
"""The added cost of merging two non-adjacent clusters, in units of the mean distance."""


def link_by_scipy(distances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `parent` and `height` (B, N) of a `Tree` for `distances` (B, N, N), on their device."""
    matrices = distances.nan_to_num(0, 0, 0).cpu().numpy()  # A NaN has no nearest neighbour.
    parents, heights = np.zeros(distances.shape[:2], dtype=np.int64), np.full(distances.shape[:2], math.inf)
    for matrix, parent, height in zip(matrices, parents, heights, strict=True):
        pairs = scipy.spatial.distance.squareform(matrix, checks=False)
        merges = scipy.cluster.hierarchy.average(pairs).tolist() if pairs.size else []
        # SciPy numbers each new cluster after the tokens and the clusters before it.
        ids = list(range(len(matrix)))
        for first, second, distance, _ in merges:
            kept, absorbed = sorted((ids[int(first)], ids[int(second)]))
            parent[absorbed], height[absorbed] = kept, distance
            ids.append(kept)
    return torch.from_numpy(parents).to(distances.device), torch.from_numpy(heights).to(distances.device)


# This is a custom operator, since torch.compile would otherwise unroll its loop into one long graph.
@torch.library.custom_op("fg_dist::merge_greedily", mutates_args=())
def merge_greedily(pair_stats: Tensor, cluster_stats: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `clusters` (B, M, M) and `costs` (B, M − 1) of a `Hierarchy`, without synchronising.

    Args:
        pair_stats: (B, M, M, 2): the summed cosines of two clusters, and their common border's length.
        cluster_stats: (B, M, 2): a cluster's size, and its summed probability of foreground.
    """
    batch_size, cluster_count, _ = cluster_stats.shape
    ids = torch.arange(cluster_count, device=cluster_stats.device)
    mean_cosine = pair_stats[..., 0].sum(dim=(1, 2)) / cluster_stats[..., 0].sum(dim=1).square()
    mean_distance = (1 - mean_cosine).clamp_min(1e-6)[:, None, None]
    # A cluster's id is that of its lowest initial cluster.
    owners, costs = [ids.expand(batch_size, -1)], []
    for _ in range(cluster_count - 1):
        is_active = owners[-1] == ids
        can_merge = is_active[:, :, None] & is_active[:, None] & (ids[:, None] < ids)
        pair_costs = _compute_costs(pair_stats, cluster_stats, mean_distance)
        cost, best_pair = pair_costs.masked_fill(~can_merge, torch.inf).flatten(1).min(dim=1, keepdim=True)
        kept, absorbed = best_pair // cluster_count, best_pair % cluster_count
        cluster_stats = _add_row(cluster_stats, absorbed, kept)
        pair_stats = _add_row(_add_row(pair_stats, absorbed, kept).transpose(1, 2), absorbed, kept)
        owners.append(torch.where(owners[-1] == absorbed, kept, owners[-1]))
        costs.append(cost)
    owner_ids = torch.stack(owners[::-1], dim=1)
    return ((owner_ids == ids).cumsum(dim=2) - 1).gather(2, owner_ids), torch.cat(costs[::-1], dim=1)


@merge_greedily.register_fake
def allocate_merges(pair_stats: Tensor, cluster_stats: Tensor) -> tuple[Tensor, Tensor]:
    batch_size, cluster_count, _ = cluster_stats.shape
    clusters = cluster_stats.new_empty(batch_size, cluster_count, cluster_count, dtype=torch.long)
    return clusters, cluster_stats.new_empty(batch_size, cluster_count - 1)


def _compute_costs(pair_stats: Tensor, cluster_stats: Tensor, mean_distance: Tensor) -> Tensor:
    """Return costs (B, M, M), which are low between background clusters, and high without contact."""
    (cosines, contacts), (sizes, foreground) = pair_stats.unbind(dim=-1), cluster_stats.unbind(dim=-1)
    distances = (1 - cosines / (sizes[:, :, None] * sizes[:, None])) / mean_distance
    background = 1 - foreground / sizes
    either_is_foreground = (1 - background[:, :, None] * background[:, None]).clamp_min(0)
    costs = either_is_foreground.sqrt() * (distances + NON_ADJACENT_COST * (contacts == 0))
    # An empty cluster has no mean. It merges first, so that it takes no cluster from the others.
    return costs.nan_to_num(-1, -1, -1)


def _add_row(rows: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """In each image's `rows` (B, M, ...), add the row `source` (B, 1) to the row `target` (B, 1)."""
    flat = rows.flatten(2)
    is_target = torch.arange(flat.shape[1], device=rows.device)[:, None] == target[..., None]
    added = is_target * flat.take_along_dim(source[..., None], dim=1)
    return (flat + added).view(rows.shape)
