"""A loaded model is a module on tensors."""

import numpy as np
import pytest
import torch
from helpers import build_fusion_task, create_noise_image

import fg_dist
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.refinement.objectness import compute_boxes
from fg_dist.transforms.geometry import to_tensor


@pytest.fixture
def segmenter(request, stage_flags, host_flags, indicator_run):
    host = getattr(request, "param", "instances")
    if host == "indicator":
        return fg_dist.load(indicator_run, device="cpu", precision="fp32")
    model = build_fusion_task(*stage_flags["fusion"], *host_flags[host]).model
    return fg_dist.Segmenter(model.requires_grad_(False).cpu(), precision="fp32")


def create_batch(width=64, height=64):
    return torch.stack([to_tensor(create_noise_image(width, height, seed)) for seed in range(2)])


@pytest.mark.parametrize("segmenter", ["indicator", *HOSTS.built_in], indirect=True)
def test_call_matches_segment_and_is_differentiable(segmenter):
    images = create_batch()
    images[:, :, :32] = 0  # A flat region has no colour gradient.
    expected = segmenter.segment(images)
    output = segmenter.train()(floats := (images / 255).requires_grad_())
    for name, field in {"slots": "slots", "masks": "coarse_masks", "scores": "scores"}.items():
        stacked = np.stack([getattr(x, field) for x in expected])
        np.testing.assert_allclose(getattr(output, name).detach(), stacked, atol=2e-3)
    assert output.boxes.shape == (*output.scores.shape, 4)

    (output.slots.sin().sum() + output.masks.square().sum()).backward()
    assert floats.grad.isfinite().all() and floats.grad.any()
    assert all(x.grad is None for x in segmenter.parameters())
    segmenter.requires_grad_()(images).slots.sin().sum().backward()
    gradients = [x.grad for x in segmenter.parameters() if x.grad is not None]
    assert all(x.isfinite().all() for x in gradients) and any(x.any() for x in gradients)


@pytest.mark.parametrize("segmenter", ["instances", "clusters", "spot"], indirect=True)
def test_casts_and_autocast_change_precision(segmenter):
    images = create_batch(90, 50) / 255
    expected = segmenter(images)
    with torch.autocast("cpu", torch.bfloat16):
        assert not torch.equal(segmenter(images).slots, expected.slots)
    output = torch.nn.Sequential(segmenter).bfloat16()(images.bfloat16())
    assert (segmenter.precision, output.slots.dtype, output.boxes.dtype) == (
        "bf16",
        torch.bfloat16,
        torch.float32,
    )
    torch.testing.assert_close(segmenter.float()(images), expected, atol=0, rtol=0)


def test_half_precision_follows_weight_updates(segmenter):
    images = create_batch()
    before = segmenter.bfloat16().segment(images)[0].slots
    optimizer = torch.optim.SGD(segmenter.model.backbone.vit.blocks[0].requires_grad_().parameters(), lr=1)
    segmenter(images).slots.sin().sum().backward()
    optimizer.step()
    segmenter.requires_grad_(False)
    assert not np.array_equal(segmenter.segment(images)[0].slots, before)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((1, 3, 8, 8)), "must be a tensor"),
        (torch.zeros(1, 8, 8, 3), r"shape \(B, 3, H, W\)"),
        (torch.zeros(0, 3, 8, 8), "not be empty"),
        (torch.zeros(1, 3, 8, 8, device="meta"), "model's device"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.long), "must be uint8"),
        (torch.full((1, 3, 8, 8), -2.0), "undo any normalisation"),
    ],
)
def test_invalid_batch_is_rejected(images, message, fusion_run):
    with pytest.raises(fg_dist.InputError, match=message):
        fg_dist.load(fusion_run, device="cpu")(images)


def test_boxes_are_in_input_pixels():
    labels = torch.tensor([[[0, 0, 0, 0], [0, 2, 2, 0]]])
    masks = torch.nn.functional.one_hot(labels).movedim(-1, 1).float()
    assert compute_boxes(masks, 10, 40).tolist() == [[[0, 0, 40, 10], [0, 0, 0, 0], [10, 5, 30, 10]]]


@pytest.mark.slow
def test_torch_export_has_dynamic_batch(segmenter):
    images = create_batch(90, 50) / 255
    program = torch.export.export(segmenter, (images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    images = images[[1, 0, 1]]
    torch.testing.assert_close(program.module()(images), segmenter(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("segmenter", ["clusters"], indirect=True)
def test_torch_export_rejects_other_hosts_by_name(segmenter):
    with pytest.raises(fg_dist.InputError, match="got clusters"):
        torch.export.export(segmenter, (create_batch(),))
