"""Merging initial clusters into objects."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fg_dist.kernels.clustering_reference import NON_ADJACENT_COST
from fg_dist.layers.merging import find_clusters, merge_initial_clusters


def create_embedding(layout, seed=0):
    """Return a noisy embedding (1, h, w, 16) with one direction per digit of `layout`, and the digits."""
    region_ids = torch.tensor([[int(x) for x in row] for row in layout.split()]).repeat_interleave(3, 0)
    region_ids = region_ids.repeat_interleave(3, 1)[None]
    noise = torch.randn(*region_ids.shape, 16, generator=torch.Generator().manual_seed(seed))
    return F.one_hot(region_ids, 16) + 0.02 * noise, region_ids


def merge_reference(embedding, foreground, initial_labels, count):
    """Return one image's labels, recomputing every merge cost from the tokens."""
    unit = F.normalize(embedding, dim=-1).flatten(0, 1).double().numpy()
    distances, labels, probabilities = (
        1 - unit @ unit.T,
        initial_labels.numpy().copy(),
        foreground.flatten().double().numpy(),
    )
    cells = np.indices(foreground.shape).reshape(2, -1)
    is_adjacent = np.abs(cells[:, :, None] - cells[:, None]).sum(axis=0) == 1

    def compute_cost(pair):
        a, b = (labels == x for x in pair)
        is_apart = not is_adjacent[a][:, b].any()
        weight = np.sqrt(1 - (1 - probabilities[a].mean()) * (1 - probabilities[b].mean()))
        return weight * (distances[a][:, b].mean() / distances.mean() + NON_ADJACENT_COST * is_apart)

    while len(cluster_ids := np.unique(labels)) > count:
        kept, absorbed = min(((a, b) for a in cluster_ids for b in cluster_ids if a < b), key=compute_cost)
        labels[labels == absorbed] = kept
    return torch.from_numpy(labels)


@given(st.integers(0, 999), st.integers(3, 6), st.integers(3, 6), st.integers(1, 5))
def test_merges_match_reference(seed, height, width, count):
    generator = torch.Generator().manual_seed(seed)
    embedding = torch.randn(2, height, width, 4, generator=generator)
    foreground = torch.rand(2, height, width, generator=generator)
    initial_labels = torch.randint(10, (2, height * width), generator=generator)  # Some clusters are empty.
    actual = merge_initial_clusters(embedding, foreground, initial_labels, 10).cut(count)
    for labels, *image in zip(actual, embedding, foreground, initial_labels, strict=True):
        expected = merge_reference(*image, count)
        assert torch.equal(labels[:, None] == labels, expected[:, None] == expected)


def test_disconnected_similar_objects_merge_last():
    embedding, region_ids = create_embedding("0102 0102")
    # The two objects are the most similar pair.
    embedding[region_ids == 2] += 0.2 * embedding[region_ids == 1]
    labels = merge_initial_clusters(embedding, None, region_ids.flatten(1), 3).cut(2).view_as(region_ids)
    assert labels[region_ids == 1].unique() != labels[region_ids == 2].unique()


def test_background_clusters_merge_first():
    embedding, region_ids = create_embedding("0123 0123")
    for objects in ([0, 1], [2, 3]):
        foreground = torch.isin(region_ids, torch.tensor(objects)).float()
        labels = find_clusters(embedding, foreground, 3).argmax(dim=-1).view_as(region_ids)
        assert [len(labels[foreground == x].unique()) for x in (0, 1)] == [1, 2]


@pytest.mark.parametrize(("layout", "count"), [("0011 0011", 2), ("0112 0332", 4), ("01234 55555", 6)])
def test_auto_count_equals_region_count(layout, count):
    clusters = find_clusters(create_embedding(layout)[0], None, "auto")
    assert clusters[0].any(dim=0).tolist() == [True] * count + [False] * (16 - count)


@pytest.mark.parametrize("value", [0.0, 1.0, torch.nan])
def test_degenerate_embedding_assigns_every_token(value):
    embedding = torch.full((1, 3, 5, 4), value)
    assert find_clusters(embedding, None, 40).sum(dim=-1).eq(1).all()
