"""Region combination: at test time, spectral clustering merges the similar slots of an image."""

import random
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fg_dist.models.base import RegionsConfig


def combine_regions(masks: Tensor, slots: Tensor, config: RegionsConfig) -> Tensor:
    """Add the masks (B, K, h, w) of each cluster of `slots` (B, K, D) into its first; the rest are zero."""
    unit = F.normalize(slots.cpu().double(), dim=-1).nan_to_num()  # A diverging run is still visualized.
    clusters = np.stack([_cluster_slots(x, config) for x in (unit @ unit.mT).clamp_min(0).numpy()])
    membership = F.one_hot(torch.from_numpy(clusters), masks.shape[1]).to(masks)
    return (membership[..., None, None] * masks[:, :, None]).sum(dim=1)


def _cluster_slots(affinity: np.ndarray, config: RegionsConfig) -> np.ndarray:
    """Return the first slot (K,) of each slot's cluster, from their affinities (K, K)."""
    slot_count = len(affinity)
    if slot_count <= config.min_regions or np.triu(affinity, 1).max() < config.min_similarity:
        return np.arange(slot_count)
    np.fill_diagonal(affinity, 1)
    scale = affinity.sum(axis=1) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(np.eye(slot_count) - scale[:, None] * affinity * scale)
    num_regions = config.min_regions + int(np.diff(eigenvalues)[config.min_regions - 1 :].argmax())
    points = eigenvectors[:, :num_regions]
    points = points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-12)
    # Ward's method lowers the k-means objective without drawing random numbers.
    clusters = _import_clustering()(num_regions).fit_predict(points)
    return (clusters[:, None] == clusters).argmax(axis=1)


@cache
def _import_clustering() -> Any:
    """Import `AgglomerativeClustering` lazily, as it takes a second, and preserve the state of `random`."""
    state = random.getstate()
    from sklearn.cluster import AgglomerativeClustering

    random.setstate(state)
    return AgglomerativeClustering
