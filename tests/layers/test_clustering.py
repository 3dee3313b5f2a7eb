"""Batched average linkage, against SciPy's."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import squareform

from fg_dist.autotune.selection import KERNEL_SELECTOR
from fg_dist.layers.clustering import compute_average_linkage


def create_distances(seed, batch_size, num_tokens, width):
    points = torch.randn(
        batch_size, num_tokens, width, generator=torch.Generator().manual_seed(seed)
    ).double()
    return (points[:, :, None] - points[:, None]).norm(dim=-1)


@given(st.integers(0, 999), st.integers(1, 4), st.integers(2, 60), st.integers(1, 8))
def test_batched_linkage_matches_scipy(seed, batch_size, num_tokens, width):
    distances = create_distances(seed, batch_size, num_tokens, width)
    tree = compute_average_linkage(distances)
    cuts = torch.stack([tree.cut(count) for count in range(num_tokens, 0, -1)], dim=-1)
    for image_distances, heights, actual in zip(distances, tree.height, cuts, strict=True):
        expected = linkage(squareform(image_distances.numpy(), checks=False), "average")
        np.testing.assert_allclose(heights.sort().values[:-1], expected[:, 2])
        np.testing.assert_array_equal(actual, cut_tree(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("value", [0.0, 1.0, torch.nan, torch.inf])
def test_tied_distances_give_requested_cluster_count(value, device, gpu):
    tree = compute_average_linkage(torch.full((2, 9, 9), value).to(device))
    assert [tree.cut(count)[1].cpu().unique().tolist() for count in (1, 4, 20)] == [
        [0],
        [0, 1, 2, 3],
        [*range(9)],
    ]


@pytest.mark.gpu
def test_gpu_fallback_matches_cpu(gpu):
    distances = create_distances(0, 3, 200, 8)
    with KERNEL_SELECTOR.defer_checks():
        labels = compute_average_linkage(distances.to("cuda")).cut(7)
    assert labels.is_cuda and torch.equal(labels.cpu(), compute_average_linkage(distances).cut(7))
