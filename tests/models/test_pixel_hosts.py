"""Slot Attention, SLASH and SLATE, against their papers' definitions."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import build_config, build_fusion_task, create_noise_image, train
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

import fg_dist
from data_shards.reader import Split
from data_shards.sources import directory_source
from data_shards.writer import pack
from fg_dist.layers import seeded
from fg_dist.layers.grid import resample_tokens, to_maps, to_tokens
from fg_dist.models.hosts.base import HostContext, HostInputs
from fg_dist.models.hosts.slash import NO_POINT, Slash, SlashConfig
from fg_dist.training.fusion.stage import build_fusion_stage
from fg_dist.transforms.one_view import ViewConfig, draw_view
from fg_dist.utils.errors import InputError


def build_slash(**overrides):
    torch.manual_seed(0)
    return Slash(SlashConfig(size=16, width=8, slot_width=8, **overrides), HostContext(6, 16, None))


@pytest.mark.parametrize(("host", "size"), [("slot_attention", 128), ("slash", 128), ("slate", 32)])
def test_published_config_infers_without_backbone(host, size):
    config = build_config("fusion", "--preset=voc", f"--host={host}", "--mode=none", "--num_slots=2")
    model, image = build_fusion_stage(config).task.model, torch.zeros(1, 3, 224, 224, dtype=torch.uint8)
    assert model.backbone is None
    assert all(x.shape == (1, 2, size, size) for x in model.infer(image).masks.values())
    assert {x.shape for x in model.reconstruct(image).values()} == {(1, 3, 128, 128)}


def test_key_smoothing_equals_logit_smoothing():
    host, keys, queries = build_slash(), torch.randn(2, 256, 8), torch.randn(2, 8, 3)
    kernel = (host.ark / host.ark.norm()).flatten().softmax(0).view(1, 1, 5, 5)
    expected = F.conv2d(to_maps(keys @ queries).reshape(6, 1, 16, 16), kernel, padding=2).view(2, 3, 16, 16)
    torch.testing.assert_close(host.smooth_keys(keys) @ queries, to_tokens(expected))


def test_point_loss_ignores_padding_and_order():
    host, tokens, noise = build_slash(), torch.randn(1, 256, 8), torch.randn(1, 6, 8)
    no_points = torch.full((1, 6, 2), NO_POINT)
    two_points = torch.cat([torch.tensor([[[0.3, -0.2], [-0.4, 0.1]]]), no_points[:, 2:]], dim=1)
    unannotated, empty, annotated, reordered = (
        host.group(tokens, None, HostInputs(noise, torch.zeros(1), annotation=points))
        for points in (None, no_points, two_points, two_points.flip(1))
    )
    assert not unannotated.losses
    assert empty.losses["points"] == 0 < annotated.losses["points"] == reordered.losses["points"]
    assert torch.equal(empty.slots, unannotated.slots) and not torch.equal(annotated.slots, unannotated.slots)


def test_points_follow_crop_and_flip():
    instances = np.zeros((32, 64), np.int32)
    instances[4:10, 26:32] = 7
    sample = SimpleNamespace(
        name="a",
        members={"instances.png"},
        labels=lambda: SimpleNamespace(instances=instances),
        photo=lambda **_: Image.fromarray(instances.astype(np.uint8)).convert("RGB"),
    )
    for seed in range(12):
        view = draw_view(ViewConfig("bilinear", "random"), 32, np.random.default_rng(seed))
        pixels, points = view.pixels(sample), build_slash(labelled_photos=1).annotate(sample, view)
        y, x = pixels[0].nonzero().double().mean(dim=0).tolist()
        expected = [(x + 0.5) / 32 - 0.5, (y + 0.5) / 32 - 0.5] if pixels.any() else [NO_POINT] * 2
        assert points.tolist() == [pytest.approx(expected), *[[NO_POINT] * 2] * 5]


def test_labelled_fractions_are_respected(shards):
    def count_points(**fractions):
        annotate = build_slash(**fractions).annotate
        points = [
            annotate(x, SimpleNamespace(labels=np.asarray)) for x in Split(shards / "train").read(range(20))
        ]
        return (np.stack(points)[..., 0] != NO_POINT).sum(axis=1)

    object_counts = count_points(labelled_photos=1, labelled_objects=1)
    assert object_counts.all()
    assert count_points(labelled_photos=1).tolist() == (0.75 * object_counts).round().tolist()
    assert 2 <= count_points(labelled_photos=0.3).astype(bool).sum() <= 10


def test_slash_requires_masks_unless_unlabelled(tiny_flags, tmp_path):
    create_noise_image(40, 30).save(tmp_path / "image.jpg")
    pack(directory_source.list_splits(tmp_path), tmp_path, source="folder")
    flags = [*tiny_flags["fusion"], "--host=slash", "--mode=none", f"--data.train={tmp_path / 'train'}"]
    with pytest.raises(InputError, match=r"--slash.labelled_photos 0"):
        train("fusion", tmp_path / "run", *flags)
    run = train("fusion", tmp_path / "run", *flags, "--slash.labelled_photos=0")
    assert fg_dist.load(run).segment(tmp_path / "image.jpg")[0].labels.shape == (30, 40)


def test_dvae_receives_no_gradient_from_embeddings():
    host = build_fusion_task("--preset=small", "--host=slate", "--mode=none").model.host
    encoding = host.encode(HostInputs(None, torch.arange(2), image=torch.rand(2, 3, host.size, host.size)))
    assert encoding.logits.requires_grad
    encoding.embeddings.sum().backward()
    assert all(x.grad is None for x in host.dvae_encoder.parameters())


@given(st.integers(0, seeded.NUM_SEEDS - 2), st.integers(0, 99))
def test_seeded_uniform_is_independent_across_seeds_and_streams(seed, stream):
    x = seeded.uniform(torch.tensor([seed, seed + 1]), (64, 128), stream=stream)
    assert torch.equal(x[1:], seeded.uniform(torch.tensor([seed + 1]), (64, 128), stream=stream))
    assert 0 < x.min() < x.max() < 1
    assert stats.kstest(x.flatten(), "uniform").pvalue > 1e-5
    other_stream = seeded.uniform(torch.tensor([seed]), (64, 128), stream=stream + 1)[0]
    correlations = (
        torch.stack([x[0], x[1], other_stream, x[0].roll(1, 0), x[0].roll(1, 1)]).flatten(1).corrcoef()
    )
    assert correlations.triu(1).abs().max() < 0.06


def test_seeded_dropout_preserves_mean():
    layers, ones = (
        torch.nn.Sequential(torch.nn.Dropout(0.25), torch.nn.Dropout(0.25)),
        torch.ones(2, 100, 100),
    )
    seeded.seed_dropouts(seeded.replace_dropouts(layers), torch.arange(2))
    assert layers(ones).mean() == pytest.approx(1, abs=0.03)
    assert layers(ones).bool().float().mean() == pytest.approx(0.75**2, abs=0.02)
    assert torch.equal(layers.eval()(ones), ones)


@given(st.integers(1, 9), st.integers(1, 20))
def test_resample_is_bilinear(input_size, output_size):
    tokens = torch.randn(2, input_size**2, 3, generator=torch.Generator().manual_seed(0))
    expected = to_tokens(F.interpolate(to_maps(tokens), output_size, mode="bilinear"))
    torch.testing.assert_close(resample_tokens(tokens, output_size), expected)
