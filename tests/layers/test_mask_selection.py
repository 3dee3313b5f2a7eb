"""Selecting objects among overlapping candidates."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from fg_dist.layers.mask_selection import partition_image, select_masks


def create_logits(*spans):
    positions = torch.arange(20)
    return torch.stack([((positions >= start) & (positions < stop)).float() - 0.5 for start, stop in spans])[
        None
    ]


def test_duplicates_are_averaged_and_covered_masks_skipped():
    logits = create_logits((0, 10), (1, 10), (2, 5), (12, 18), (18, 20))
    weights, scores = select_masks(logits, torch.tensor([[0.9, 0.3, 0.8, 0.5, 0]]), 3)
    torch.testing.assert_close(scores, torch.tensor([[0.9, 0.5, 0]]))
    torch.testing.assert_close(weights[0, :2], torch.tensor([[0.75, 0.25, 0, 0, 0], [0, 0, 0, 1, 0]]))


@given(st.integers(0, 10**6))
def test_partition_assigns_pixels_to_a_mask_that_covers_them(seed):
    generator = torch.Generator().manual_seed(seed)
    logits, scores = 3 * torch.randn(1, 4, 6, 6, generator=generator), torch.rand(1, 4, generator=generator)
    scores[:, seed % 4] = 0
    masks = partition_image(logits, scores)
    torch.testing.assert_close(masks.sum(dim=1), torch.ones(1, 6, 6))
    assert torch.equal(masks.argmax(dim=1) > 0, ((logits > 0) & (scores[..., None, None] > 0)).any(dim=1))
    assert not masks[:, 1 + seed % 4].any()
