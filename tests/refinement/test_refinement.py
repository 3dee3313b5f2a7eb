"""Inference-time mask refinement."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import create_noise_image, load_results, train
from hypothesis import given
from hypothesis import strategies as st

import fg_dist
from data_shards.sources.scenes import draw_scene
from fg_dist.evaluation.upsample import to_foreground_map
from fg_dist.models.base import Prediction, RegionsConfig
from fg_dist.refinement.edges import CLUSTER_CONFIG, SOFT_MASK_CONFIG, refine_edges
from fg_dist.refinement.foreground import gate_masks, merge_masks
from fg_dist.refinement.steps import STEPS, refine_masks
from fg_dist.utils.errors import InputError


@given(st.integers(0, 999), st.integers(1, 5), st.sets(st.sampled_from(STEPS), min_size=1))
def test_refinement_preserves_partition_and_batch_independence(seed, num_slots, steps):
    torch.manual_seed(seed)
    images, masks = (
        torch.randint(256, (2, 3, 32, 32)).byte(),
        (3 * torch.randn(2, num_slots, 4, 4)).softmax(1),
    )
    slots, foreground, features = torch.randn(2, num_slots, 3), torch.rand(2, 4, 4), torch.randn(2, 16, 3)
    batched, single = (
        refine_masks(
            Prediction(
                images[:batch_size],
                slots[:batch_size],
                {"raw": masks[:batch_size]},
                foreground[:batch_size],
                features[:batch_size],
            ),
            "+".join(steps),
            RegionsConfig(min_regions=1),
        )
        for batch_size in (2, 1)
    )
    assert len(batched.masks) == 1 + len(steps) and torch.equal(batched.masks["raw"], masks)
    assert batched.reported_masks.shape[1] == batched.slots.shape[1] == num_slots + ("gate" in steps)
    torch.testing.assert_close(
        batched.reported_masks.sum(dim=1), torch.ones_like(batched.reported_masks[:, 0])
    )
    torch.testing.assert_close(batched.reported_masks[:1], single.reported_masks)


def test_gate_claims_only_confident_background():
    masks = torch.tensor([[0.9, 0.1, 0.9, 0.1], [0.1, 0.9, 0.1, 0.9]]).view(1, 2, 2, 2)
    gated, _ = gate_masks(masks, torch.zeros(1, 2, 1), torch.tensor([[[0.9, 0.4], [0.1, 0.0]]]))
    assert gated.argmax(dim=1).flatten().tolist() == [0, 1, 2, 2]


def test_merge_joins_only_similar_masks():
    masks = torch.eye(4).view(1, 4, 2, 2)
    features = torch.eye(8)[[0, 1, 0, 2]][None]
    assert merge_masks(masks, features).argmax(dim=1).flatten().tolist() == [0, 1, 0, 3]


def test_edge_refinement_beats_bilinear_upsampling():
    error_ratios = []
    for seed in range(4):
        image, instances, _ = draw_scene(np.random.default_rng(seed))
        ground_truth = instances > 0
        coarse = F.avg_pool2d(torch.from_numpy(ground_truth).float()[None, None], 16)
        (fine,) = refine_edges(torch.from_numpy(image).permute(2, 0, 1)[None], coarse)
        before, after = (
            (to_foreground_map(x[0, 0], ground_truth.shape) != ground_truth).sum() for x in (coarse, fine)
        )
        error_ratios.append(after / before)
    assert np.mean(error_ratios) < 0.8


def test_slot_count_matches_refined_masks(fusion_run):
    segmenter, image = fg_dist.load(fusion_run), create_noise_image(50, 40)
    assert [len(segmenter.segment(image, refine=x)[0].slots) for x in ("none", "regions", "edges+gate")] == [
        6,
        6,
        7,
    ]


def test_unknown_refinement_is_rejected(fusion_run):
    with pytest.raises(InputError, match="unknown refinement 'edge'"):
        fg_dist.load(fusion_run).segment(create_noise_image(50, 40), refine="gate+edge")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["features", "slots"])
def test_vit_indicator_finds_foreground(mode, dino_flags, shards, tmp_path):
    flags = [*dino_flags["fusion"], "--vit_indicator=true", f"--mode={mode}", f"--data.val={shards / 'val'}"]
    scores = load_results(train("fusion", tmp_path, *flags, "--steps=2"))["val"]
    assert scores["sources"]["indicator"]["fg_iou"] > scores["baselines"]["all foreground"]["fg_iou"] + 10
    model = fg_dist.load(tmp_path, device="cpu", precision="fp32").model
    images = torch.randint(256, (2, 3, 64, 64)).byte()
    assert torch.equal(
        model.infer(images).foreground.flatten(1),
        model.backbone.compute_salient_mask(model.run_trunk(images)),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("edge_config", [CLUSTER_CONFIG, SOFT_MASK_CONFIG])
def test_gpu_edge_refinement_matches_cpu(edge_config, gpu):
    torch.manual_seed(0)
    images, masks = torch.randint(256, (2, 3, 20, 36)).byte(), torch.rand(2, 3, 4, 6)
    (actual,) = refine_edges(images.to("cuda"), masks.to("cuda"), config=edge_config)
    (expected,) = refine_edges(images, masks, config=edge_config)
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-4)
