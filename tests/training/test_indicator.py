from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import build_config
from PIL import Image
from torch.utils.data import default_collate

from data_shards.reader import Split
from fg_dist.models.indicator import compute_slot_prototypes
from fg_dist.training.indicator import losses
from fg_dist.training.indicator.task import IndicatorTask
from fg_dist.transforms.geometry import crop_square_image
from fg_dist.transforms.two_views import draw_views


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def task(tiny_flags):
    return IndicatorTask(build_config("indicator", *tiny_flags["indicator"], "--loss.teacher_momentum=0.999"))


def create_batch(task, images):
    return default_collate(
        [draw_views(task.config.views, image, np.random.default_rng(i)) for i, image in enumerate(images)]
    )


def test_stuff_loss_equals_pairwise_mean():
    student, teacher = torch.randn(2, 6, 2, 2, 5, dtype=torch.float64)
    student.requires_grad_()
    expected = 0
    for view in (0, 1):
        background = student[:, None, view, 1]
        expected += (
            (F.cosine_similarity(background, teacher[None, :, 1 - view, 1], dim=-1) - 1).square().mean()
        )
        expected += F.cosine_similarity(background, teacher[None, :, 1 - view, 0], dim=-1).square().mean()
    moments = (
        losses.compute_prototype_moments(teacher[:2]) + losses.compute_prototype_moments(teacher[2:])
    ) / 6
    actual = losses.compute_stuff_loss(student, moments)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, student), torch.autograd.grad(expected, student))


def test_pixel_loss_crosses_views_with_centered_teacher():
    student, teacher = torch.randn(2, 3, 2, 2, 4, 4)
    center, expected = torch.tensor([0.3, -0.1]), 0
    for view in (0, 1):
        target = ((teacher[:, 1 - view].movedim(1, -1) - center) / 0.07).softmax(-1)
        expected -= (target * (student[:, view].movedim(1, -1) / 0.1).log_softmax(-1)).sum(-1).mean()
    torch.testing.assert_close(losses.compute_pixel_loss(student, teacher, center, 0.07), expected)


def test_separation_loss_on_disjoint_and_equal_slots():
    assert losses.compute_separation_loss(torch.eye(2).expand(3, 2, 2, 2)) == 0
    assert losses.compute_separation_loss(torch.ones(3, 2, 2, 5)) == pytest.approx(2)


def test_prototypes_average_assigned_patches():
    tokens = torch.tensor([[1.0], [3.0], [8.0]]).expand(2, 3, 1)
    first_slot = torch.tensor([[0.6, 0.9, 0.2], [0.6, 0.9, 0.7]])
    assert compute_slot_prototypes(tokens, torch.stack([first_slot, 1 - first_slot], -1)).tolist() == [
        [[2], [8]],
        [[4], [0]],
    ]


def test_warm_start_loss_favors_salient_foreground():
    salient = torch.rand(2, 2, 9) > 0.5
    aligned = torch.stack([salient, ~salient], dim=-1).float()
    assert losses.compute_warm_start_loss(aligned, aligned, salient) < 0.01
    assert losses.compute_warm_start_loss(aligned.flip(-1), aligned.flip(-1), salient) > 10


def test_one_trunk_pass_trains_only_student(task, shards):
    view_counts = []
    task.model.backbone.vit.blocks[0].register_forward_hook(
        lambda _m, _i, output: view_counts.append(len(output))
    )
    with torch.no_grad():
        (prepared,) = task.prepare(
            [create_batch(task, [Split(shards / "train")[i].photo() for i in range(16)])], 0.0
        )
    task(prepared)["loss"].backward()
    assert view_counts == [32]
    trained = {name for name, p in task.named_parameters() if p.grad is not None and p.grad.any()}
    assert trained == {f"student.{name}" for name, _ in task.student.named_parameters()}


def test_warm_start_weight_decays_to_zero(task):
    batch, end = create_batch(task, [Image.new("RGB", (50, 50))]), task.config.loss.warm_start
    weights = [task.prepare([batch], fraction * end)[0].warm_start_weight.item() for fraction in (0, 0.5, 1)]
    assert weights == pytest.approx([1, 0.5, 0])


@torch.no_grad()
def test_teacher_and_center_update_under_bf16(task):
    for branch, value in ((task.teacher, 1.0), (task.student, 1.1)):
        branch.head.start.slots.fill_(value)
    with torch.autocast("cpu", torch.bfloat16):
        task.prepare([create_batch(task, [Image.new("RGB", (50, 50))])], 0.0)
        for _ in range(100):
            task.after_step(0.0)
        task.after_step(1.0)  # The momentum has reached one.
    assert task.model.head.start.slots.mean() == pytest.approx(1.0095, abs=1e-4)
    torch.testing.assert_close(task.centre, task._mean_score, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_empty_slot_stays_finite_in_half_precision(task, dtype):
    with torch.no_grad():
        task.student.head.slot_attention.to_queries.weight.mul_(300)
    with torch.autocast("cpu", dtype):
        with torch.no_grad():
            (prepared,) = task.prepare([create_batch(task, [Image.new("RGB", (50, 50))])], 0.0)
        loss = task(prepared)["loss"]
        assert task.student(prepared.targets.trunk_tokens)[1].sum(dim=2).min() < 1e-3
    loss.backward()
    assert loss.isfinite()
    assert all(p.grad.isfinite().all() for p in task.student.parameters())


def test_orient_assigns_border_to_background(task, shards):
    images = torch.stack([crop_square_image(Split(shards / "train")[i].photo(), 64) for i in range(4)])
    model, center_mask = task.model, F.pad(torch.ones(1, 2, 2), [1] * 4)
    prediction = model.infer(images)
    before = prediction.foreground
    model.select_foreground_slot(replace(prediction, foreground=center_mask))
    torch.testing.assert_close(model.infer(images).foreground, before)
    model.select_foreground_slot(replace(prediction, foreground=1 - center_mask))
    torch.testing.assert_close(model.infer(images).foreground, 1 - before)
