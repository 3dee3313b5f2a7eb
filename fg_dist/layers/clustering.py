"""Average-linkage clustering of a batch of images' tokens, on their device."""

from typing import NamedTuple

import torch
from torch import Tensor

from fg_dist.kernels import HAS_TRITON
from fg_dist.kernels.clustering_check import MAX_TOKENS, should_use_triton
from fg_dist.kernels.clustering_reference import link_by_scipy

if HAS_TRITON:
    from fg_dist.kernels.triton_clustering import link_by_chain


class Tree(NamedTuple):
    """The merges of N tokens. A cluster's ID is its lowest token index."""

    parent: Tensor
    """(B, N): the ID of the cluster into which each cluster was merged. Token 0 is its own parent."""
    height: Tensor
    """(B, N): the mean distance between the two clusters at that merge. It is infinite for token 0."""

    def cut(self, num_clusters: int) -> Tensor:
        """Return each token's label (B, N) for `num_clusters` clusters, numbered in order of their IDs."""
        num_tokens = self.parent.shape[1]
        last_merged = self.height.topk(min(num_clusters, num_tokens), dim=1).indices
        root = self.parent.scatter(1, last_merged, last_merged)
        for _ in range(num_tokens.bit_length()):  # Pointer jumping: each pass doubles the path length.
            root = root.gather(1, root)
        is_root = torch.zeros_like(root).scatter(1, last_merged, 1)
        return (is_root.cumsum(dim=1) - 1).gather(1, root)


@torch.no_grad()
def compute_average_linkage(distances: Tensor) -> Tree:
    """Build the tree for `distances` (B, N, N). Non-finite distances count as 0.

    Only the Triton kernel runs without synchronising. Without ties, its tree equals SciPy's.
    """
    if distances.shape[1] <= MAX_TOKENS and should_use_triton(distances.device):
        return Tree(*link_by_chain(distances))
    return Tree(*link_by_scipy(distances))
