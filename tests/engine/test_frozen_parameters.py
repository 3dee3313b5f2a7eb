"""A plug-in may keep a moving average in parameters that require no gradient."""

import pytest
import torch
from helpers import assert_same_state, load_last_state, train, truncate_run
from torch import nn

import fg_dist
from fg_dist.models.extra_loss import ExtraLoss
from fg_dist.models.hosts.dinosaur import Dinosaur


class AveragedLoss(ExtraLoss):
    def __init__(self, *args, slot_width, **kwargs):
        super().__init__(*args, slot_width=slot_width, **kwargs)
        self.projection = nn.Linear(slot_width, slot_width).requires_grad_(False)
        self.average = nn.Parameter(torch.zeros(slot_width), requires_grad=False)

    def forward(self, inputs):
        self.average.data.lerp_(inputs.slots.detach().mean((0, 1)), 0.5)
        return (self.projection(inputs.slots) - self.average).square().mean()


class AveragedHost(Dinosaur):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.average = nn.Parameter(torch.zeros(self.slot_width), requires_grad=False)

    def decode(self, slots, encoding, inputs):
        if self.training and torch.is_grad_enabled():
            self.average.data.lerp_(slots.detach().mean((0, 1)), 0.5)
        return super().decode(slots - self.average, encoding, inputs)


@pytest.mark.parametrize(
    ("plugin", "flag", "key"),
    [
        (AveragedLoss, "extra_loss", "task/extra_loss.average"),
        (AveragedHost, "host", "task/model.host.average"),
    ],
)
def test_moving_average_resumes_exactly(plugin, flag, key, tiny_flags, tmp_path):
    flags = [*tiny_flags["fusion"], "--mode=none", f"--{flag}={fg_dist.register(plugin)}", "--steps=3"]
    flags += ["--checkpoint_every=1", "--keep_checkpoints=3", "--eval_every=0"]
    expected, actual = (train("fusion", tmp_path / name, *flags) for name in ("expected", "actual"))
    truncate_run(actual, 1)
    train("fusion", actual, *flags)

    assert_same_state(actual, expected)
    assert load_last_state(actual)[key].abs().sum() > 0
    assert not [name for name in load_last_state(actual) if "projection" in name and "extra_loss" in name]
    # The resumed job must not have replaced the frozen networks that the first checkpoint refers to.
    first, last = (fg_dist.load(actual / f"checkpoints/step-00000000{x}.safetensors") for x in (1, 3))
    assert first.step == 1
    torch.testing.assert_close(
        last.model.state_dict(), fg_dist.load(expected).model.state_dict(), atol=0, rtol=0
    )
