"""The private library APIs behave as `compat` assumes."""

import re

import timm
import torch
import torch.nn.functional as F
from accelerate.state import GradientState
from helpers import ROOT

from fg_dist.utils import compat


def test_private_torch_apis_are_used_only_in_compat():
    paths = [path for package in ("fg_dist", "data_shards") for path in (ROOT / package).rglob("*.py")]
    assert [x.name for x in paths if re.search(r"\btorch[\w.]*\._[a-zA-Z]", x.read_text())] == ["compat.py"]


def test_linear_gelu_matches_separate_operations():
    rows, weight, bias = torch.linspace(-2, 2, 12).view(3, 4), torch.eye(4).roll(1, 0), torch.ones(4)
    torch.testing.assert_close(
        compat.apply_linear_gelu(rows, weight, bias), F.gelu(F.linear(rows, weight, bias))
    )


def test_position_embedding_adds_prefix_token():
    vit = timm.create_model("test_vit")
    tokens = compat.add_position_embedding(vit, torch.zeros(1, *vit.patch_embed.grid_size, vit.embed_dim))
    torch.testing.assert_close(tokens[:, 1:], vit.pos_embed[:, 1:])


def test_collate_uses_additional_functions():
    batch = compat.collate_with([{"a": 1, "b": 2j}, {"a": 3, "b": 4j}], {complex: lambda x, **_: sum(x)})
    assert (batch["a"].tolist(), batch["b"]) == ([1, 3], 6j)


def test_singleton_state_is_private():
    with compat.patch_singleton_state(GradientState, state := {}):
        GradientState().sync_gradients = False
    assert state["sync_gradients"] is False and GradientState._shared_state is not state


def test_nvml_count_agrees_with_cuda():
    assert max(compat.count_nvml_devices(), 0) == torch.cuda.device_count()
