import shutil

import pytest
import torch
from helpers import build_fusion_task, load_last_state, load_metrics, train, truncate_run
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import fg_dist
from data_shards.reader import Split
from fg_dist.layers.backbone import Backbone
from fg_dist.models.base import RegionsConfig
from fg_dist.refinement.regions import combine_regions
from fg_dist.training.fusion.losses import compute_warm_start_loss
from fg_dist.transforms.geometry import crop_square_image
from fg_dist.utils.errors import InputError


@pytest.fixture(scope="module")
def images(shards):
    return torch.stack([crop_square_image(Split(shards / "val")[i].photo(), 64) for i in range(3)])


@pytest.mark.slow
@pytest.mark.parametrize("decoder", ["mlp", "transformer"])
@pytest.mark.parametrize("mode", ["none", "features", "slots"])
def test_trained_model_embeds_its_indicator(mode, decoder, tiny_flags, indicator_run, images, tmp_path):
    indicator = shutil.copytree(
        indicator_run, tmp_path / "indicator", ignore=shutil.ignore_patterns("checkpoints")
    )
    flags = [f"--mode={mode}", f"--dinosaur.decoder={decoder}", "--dinosaur.transformer_depth=2"]
    run = train("fusion", tmp_path / "run", *tiny_flags["fusion"], *flags, f"--indicator={indicator}")
    shutil.rmtree(indicator)

    assert load_metrics(run)[-1]["loss"] < load_metrics(run)[0]["loss"]
    moments = {name: x for name, x in load_last_state(run).items() if name.endswith("/exp_avg")}
    assert all(x.any() for x in moments.values())
    trained = {name.split(".")[1] for name in moments}
    assert trained == {"host", f"fuse_{mode}"} - {"fuse_none"}
    prediction = fg_dist.load(run, device="cpu").model.infer(images)
    assert list(prediction.masks) == ["slot", "decoder"]
    for masks in prediction.masks.values():
        torch.testing.assert_close(masks.sum(dim=1), torch.ones(3, 4, 4))
    if mode == "none":
        assert prediction.foreground is None
    else:
        expected = fg_dist.load(indicator_run, device="cpu").model.infer(images).foreground
        torch.testing.assert_close(prediction.foreground, expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["features", "slots"])
def test_indicator_affects_slots_with_one_trunk_pass(mode, stage_flags, images):
    model, calls = build_fusion_task(*stage_flags["fusion"], f"--mode={mode}").model, []
    model.backbone.vit.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    before = model.infer(images).slots
    assert len(calls) == 1
    model.indicator.projector[-1].weight.neg_()
    assert not torch.allclose(model.infer(images).slots, before, atol=1e-3)


def test_warm_start_loss_is_cross_entropy_of_first_slot():
    masks, foreground = torch.rand(2, 3, 4, 9).softmax(dim=2), torch.rand(3, 9)
    expected = sum(torch.nn.functional.binary_cross_entropy(source[:, 0], foreground) for source in masks)
    torch.testing.assert_close(compute_warm_start_loss(masks, foreground), expected)


def test_warm_start_ends_on_schedule(tiny_flags, indicator_run, tmp_path):
    run = train("fusion", tmp_path, *tiny_flags["fusion"], f"--indicator={indicator_run}")
    assert ["warm_start" in line for line in load_metrics(run)] == [True, True, False, False, False]


def test_legacy_run_with_sampled_warm_start_resumes(stage_flags, tmp_path):
    with pytest.raises(InputError, match="--warm_start 0"):
        train("fusion", tmp_path, *stage_flags["fusion"], "--warm_start=0.9")
    train("fusion", tmp_path, *stage_flags["fusion"], "--checkpoint_every=3")
    truncate_run(tmp_path, 3)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("warm_start: 0.0", "warm_start: 0.9"))
    assert "warm_start" in load_metrics(train("fusion", tmp_path, f"--config={config}"))[-1]


@pytest.mark.slow
def test_backbone_weights_stay_frozen(dino_flags, dino_weights, tmp_path):
    exported = load_file(train("fusion", tmp_path, *dino_flags["fusion"], "--steps=2") / "model.safetensors")
    assert all(
        torch.equal(exported[f"backbone.vit.{name}"], x) for name, x in load_file(dino_weights).items()
    )


def test_prediction_is_batch_independent(fusion_run, images):
    model = fg_dist.load(fusion_run).model
    torch.testing.assert_close(
        model.infer(images[2:]).slots, model.infer(images).slots[2:], atol=1e-4, rtol=0
    )


def compute_region_groups(slots, **config):
    num_slots = len(slots)
    merged = combine_regions(
        torch.eye(num_slots).view(1, num_slots, num_slots, 1), slots[None], RegionsConfig(**config)
    )
    return sorted(mask.flatten().nonzero().flatten().tolist() for mask in merged[0] if mask.any())


def test_region_count_follows_eigengap_and_min_regions():
    slots = torch.eye(8)[[0, 1, 0, 2, 1, 0]] + 0.03 * torch.randn(
        6, 8, generator=torch.Generator().manual_seed(0)
    )
    assert compute_region_groups(slots, min_regions=2) == [[0, 2, 5], [1, 4], [3]]
    assert len(compute_region_groups(slots, min_regions=5)) == 5
    assert len(compute_region_groups(slots, min_regions=6)) == 6


def test_dissimilar_slots_are_not_merged():
    assert len(compute_region_groups(torch.eye(6) + 0.05, min_regions=5)) == 6


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 99), st.sampled_from([0.0, 1.0]))
def test_combined_regions_partition_the_slots(num_slots, min_regions, seed, scale):
    slots = scale * torch.randn(num_slots, 4, generator=torch.Generator().manual_seed(seed))
    groups = compute_region_groups(slots, min_regions=min_regions, min_similarity=0.0)
    assert sorted(slot for group in groups for slot in group) == list(range(num_slots))
    assert len(groups) >= min(min_regions, num_slots)


@pytest.mark.slow
def test_memory_cache_skips_trunk_without_changing_loss(stage_flags, tmp_path, monkeypatch):
    batch_sizes, trunk = [], Backbone.forward_trunk
    monkeypatch.setattr(
        Backbone,
        "forward_trunk",
        lambda self, x, *depth, **options: batch_sizes.append(len(x)) or trunk(self, x, *depth, **options),
    )
    losses, trunk_image_counts = {}, {}
    for cache_gib in (0, 0.0002, 1):
        batch_sizes.clear()
        run = train(
            "fusion",
            tmp_path / str(cache_gib),
            *stage_flags["fusion"],
            "--steps=12",
            "--token_cache=never",
            f"--cache_gib={cache_gib}",
        )
        losses[cache_gib], trunk_image_counts[cache_gib] = (
            [line["loss"] for line in load_metrics(run)],
            sum(batch_sizes),
        )
    assert losses[0.0002] == losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert trunk_image_counts[0] > trunk_image_counts[0.0002] > trunk_image_counts[1]
    assert trunk_image_counts[0] - trunk_image_counts[1] >= 12 * 8 - 2 * 20
