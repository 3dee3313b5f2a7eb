"""The authors' head: BatchNorm, scores against the initial slots, and masks from attention."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_state, build_fusion_task, train, truncate_run
from torch import nn

from fg_dist.layers.batch_norm import GlobalBatchNorm
from fg_dist.models.serialization import load_model

FLAGS = ["--head.norm=batch", "--head.scored_slots=initial", "--head.foreground_source=attention"]
FLAGS += ["--loss.warm_start=0", "--checkpoint_every=2", "--keep_checkpoints=3"]
IMAGES = torch.randint(256, (3, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def batch_norm_run(tiny_flags, tmp_path_factory):
    return train("indicator", tmp_path_factory.mktemp("batch-norm"), *tiny_flags["indicator"], *FLAGS)


def test_batch_norm_equals_pytorch():
    torch.manual_seed(0)
    actual_norm, expected_norm = GlobalBatchNorm(5), nn.BatchNorm1d(5)
    rows, gradient = (3 + 2 * torch.randn(4000, 5)).requires_grad_(), torch.randn(4000, 5)
    for is_training in (True, False):
        outputs = [(x, x.train(is_training)(rows)) for x in (actual_norm, expected_norm)]
        actual, expected = ([y, *torch.autograd.grad(y, [rows, x.weight], gradient)] for x, y in outputs)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_foreground_is_the_attention_and_scores_use_initial_slots(batch_norm_run):
    model = load_model(batch_norm_run)
    output = model.head(model.run_trunk(IMAGES))
    expected = output.attention[..., model.head.foreground_slot]
    torch.testing.assert_close(model.infer(IMAGES).foreground.flatten(1), expected)
    attention = model.head.slot_attention
    keys = attention.to_keys(attention.norm_tokens(model.head.encoder(output.tokens)))
    torch.testing.assert_close(
        output.scores, F.cosine_similarity(keys[:, :, None], model.head.start.slots, -1)
    )


def test_fusion_uses_the_stored_statistics(batch_norm_run, tiny_flags):
    model = build_fusion_task(*tiny_flags["fusion"], f"--indicator={batch_norm_run}").train().model
    assert model.indicator.projector[1].running_mean.any()
    _, foreground = model.run_indicator(model.run_trunk(IMAGES[:1]), (4, 4))
    torch.testing.assert_close(foreground, load_model(batch_norm_run).infer(IMAGES).foreground[:1])


def test_run_resumes_bit_for_bit(batch_norm_run, tiny_flags, tmp_path):
    truncate_run(train("indicator", tmp_path, *tiny_flags["indicator"], *FLAGS), 2)
    assert_same_state(train("indicator", tmp_path, *tiny_flags["indicator"], *FLAGS), batch_norm_run)


@pytest.mark.gpu
def test_gpu_records_the_step(gpu, tiny_flags, tmp_path):
    flags = ["--kernel=reference", "--decode=cpu", "--batch_size=2", "--workers=0"]
    train("indicator", tmp_path, *tiny_flags["indicator"], *FLAGS, *flags)
    assert json.loads((tmp_path / "tuning.json").read_text())["paths"]["graphs"] != "none"
