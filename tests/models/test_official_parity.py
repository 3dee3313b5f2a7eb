"""One training step of each host, against the numbers that its authors' code gives.

docs/hosts.md lists that code. It received the weights and inputs of `parity.py`, so if those change, the
expected numbers must come from it again, and never from fg-dist.
"""

import json

import pytest
import torch
from helpers import ROOT, build_config
from parity import CASES, build_host, create_inputs, run_training_step, summarize_step

from fg_dist.config.schema import flatten_values, to_values
from fg_dist.models.fused import FusedModel
from fg_dist.run_directory.metadata import read_config

EXPECTED = json.loads((ROOT / "tests/fixtures/official-steps.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_loss_masks_and_gradients_match_official_code(case):
    host, expected = build_host(case), EXPECTED[case]
    step = run_training_step(host, create_inputs(host))
    actual = summarize_step(*step, expected.keys() - {"loss", "masks"})
    for name, values in expected.items():
        assert actual[name] == pytest.approx(values, abs=2e-4 * values[0]), name


def test_slot_attention_model_without_convention_keeps_pytorch_layers():
    config = build_config("fusion", "--preset=coco", "--host=slot_attention", "--mode=none")
    description = FusedModel(config.model, None, None).get_description()
    assert description["model"]["slot_attention"].pop("convention") == "keras"
    host = FusedModel.from_description(description).host
    assert host.slot_attention.norm_slots.eps == 1e-5
    upsampler, maps = host.decoder.layers[0], torch.randn(1, 64, 8, 8)
    expected = torch.conv_transpose2d(maps, upsampler.weight, upsampler.bias, 2, 2, 1)
    assert torch.equal(upsampler(maps), expected)


def test_stored_config_without_convention_keeps_pytorch_layers(tmp_path):
    values = to_values(build_config("fusion", "--preset=coco", "--host=slot_attention"))
    del values["slot_attention"]["convention"]
    (tmp_path / "config.yaml").write_text(json.dumps(values))
    (tmp_path / "inputs.json").write_text("{}")
    config = build_config("fusion", f"--config={tmp_path / 'config.yaml'}")
    for actual in (read_config(tmp_path), dict(flatten_values(to_values(config)))):
        assert actual["slot_attention.convention"] == "pytorch"
