"""Pseudo-masks, and the scenes that are composed from them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from fg_dist.models.base import CLUSTERS, INSTANCES, Prediction
from fg_dist.training.instances import labelling
from fg_dist.training.instances.labelling import (
    MAX_MASKS,
    LabelledImage,
    build_pseudo_masks,
    extract_pseudo_masks,
)
from fg_dist.training.instances.layout import draw_scene
from fg_dist.training.instances.object_pool import ObjectPool
from fg_dist.training.instances.scenes import OBJECT_SEED_COUNT, SOURCE_COUNT, render_scenes, select_seeds

SIZE, FIRST_PASTED_ID = 96, SOURCE_COUNT * MAX_MASKS


def create_image(index):
    """Return a red rectangle, which is the only object, on blue."""
    labels = np.zeros((SIZE, SIZE), np.uint8)
    labels[20 + 4 * index : 70, 10 : 50 + 8 * index] = 1
    pixels = np.stack([200 * labels, 0 * labels, 200 * (1 - labels)])
    masks = build_pseudo_masks(labels, np.array([0.0, 1]), np.array([False, True]), torch.ones(8, 8, 2))
    return LabelledImage(pixels, masks)


def draw_batch(seed, *, pastes=True):
    pool, rng = ObjectPool(create_image, range(3)), np.random.default_rng(seed)
    return default_collate([draw_scene(create_image(0), pool, rng, pastes=pastes) for _ in range(2)])


@given(st.integers(0, 10**6))
def test_rendered_labels_match_rendered_pixels(seed):
    scenes = draw_batch(seed)
    pixels, ids = render_scenes(scenes._replace(fills=(scenes.fills > 0) * torch.tensor([200.0, 0, 0])))
    is_object = scenes.objectness.gather(1, ids.flatten(1).long()).view_as(ids) == 1
    is_blank = scenes.weights[:, 1] == 0
    mismatches = is_object != (pixels[:, 0] > pixels[:, 2])
    assert mismatches[~is_blank].float().mean(dim=(1, 2)).le(0.03).all()  # Only boundaries may differ.


@given(st.integers(0, 10**6))
def test_each_seed_lies_in_its_mask(seed):
    _, ids = render_scenes(scenes := draw_batch(seed))
    # With as many fine cells as pixels, a token's centre is the third cell of its four.
    targets = select_seeds(ids, scenes.weights, scenes.objectness, torch.tensor([0.0, 0.999]), SIZE // 4)
    assert targets.masks[..., 2::4, 2::4].flatten(2).gather(2, targets.seeds[..., None]).all()
    has_objects = targets.objectness.any(dim=1)
    assert targets.weights[has_objects, 1 : OBJECT_SEED_COUNT - 1].eq(1).all()
    assert not targets.weights[:, OBJECT_SEED_COUNT + 1 : -1].any()


def test_pasted_objects_touch_their_neighbours():
    def count_scenes_with_contact(pastes):
        ids = torch.cat([render_scenes(draw_batch(seed, pastes=pastes))[1] for seed in range(10)])
        left, right = ids[..., :-1], ids[..., 1:]
        return int(((left == 1) & (right >= FIRST_PASTED_ID)).any(dim=(1, 2)).sum())

    assert count_scenes_with_contact(True) >= 5
    assert count_scenes_with_contact(False) == 0


def create_prediction(labels, source, **fields):
    masks = torch.nn.functional.one_hot(labels).permute(2, 0, 1)[None].float()
    tokens = torch.arange(128.0).view(1, 8, 8, 2)
    return Prediction(None, None, {source: masks}, features=tokens.flatten(1, 2), keys=tokens, **fields)


def test_clusters_are_split_and_rated_by_foreground():
    labels, foreground = torch.zeros(32, 32, dtype=torch.long), torch.zeros(1, 32, 32)
    for left, cluster, probability in [(2, 1, 0.9), (12, 1, 0.9), (22, 2, 0.45)]:
        labels[4:14, left : left + 8], foreground[0, 4:14, left : left + 8] = cluster, probability
    labels[20:28, 4:12] = 2  # This component is not in the foreground.
    (masks,) = extract_pseudo_masks(create_prediction(labels, CLUSTERS, foreground=foreground), 32)
    assert masks.labels[[8, 8, 8, 24], [5, 15, 25, 8]].tolist() == [1, 2, 3, 0]
    assert masks.objectness[:5].tolist() == pytest.approx([0, 1, 1, labelling.UNCERTAIN_OBJECTNESS, 0])
    assert masks.is_pastable[:4].tolist() == [False, True, True, False]
    assert (32 * masks.boxes[2]).tolist() == [[4, 12], [14, 20]]


def test_scored_masks_are_rated_by_score():
    labels = torch.arange(4).repeat_interleave(8).expand(32, -1)
    prediction = create_prediction(labels, INSTANCES, scores=torch.tensor([[0, 0.003, 0.04, 0.8]]))
    (masks,) = extract_pseudo_masks(prediction, 32)
    assert masks.labels[0, 4::8].tolist() == [0, 0, 2, 1]
    assert not masks.is_pastable.any()  # The object is cut off by the border.


def test_mask_count_is_limited():
    labels, weights = np.arange(64).reshape(8, 8), np.linspace(0, 1, 64)
    masks = build_pseudo_masks(labels, weights, weights > 0, torch.ones(2, 2, 1))
    assert np.flatnonzero(masks.labels).tolist() == list(range(65 - MAX_MASKS, 64))


def test_margin_grows_scored_masks():
    probabilities = torch.linspace(0.05, 0.95, 10).expand(10, 10)
    masks = {INSTANCES: torch.stack([1 - probabilities, probabilities])[None]}
    keys, scores = torch.ones(1, 2, 2, 3), torch.tensor([[0.0, 1]])
    prediction = Prediction(None, None, masks, None, keys.flatten(1, 2), keys, scores=scores)
    assert [next(extract_pseudo_masks(prediction, 10, margin=x)).labels.mean() for x in (0.7, 0)] == [
        0.7,
        0.5,
    ]
