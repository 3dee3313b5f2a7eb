"""A host's loss terms are all trained and logged, whatever their names."""

from dataclasses import replace

import pytest
import torch
from helpers import load_metrics
from hypothesis import given
from hypothesis import strategies as st

import fg_dist
from fg_dist.models.config import EXTRA_LOSSES
from fg_dist.models.extra_loss import ExtraLoss
from fg_dist.models.hosts.clusters import Clusters
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.models.loss_terms import RESERVED_METRIC_PREFIXES, RESERVED_METRICS, merge_loss_terms

COLLIDING_NAMES = [
    *("loss", "step", "lr", "grad_norm", "version", "images_per_second", "data_wait", "extra_loss"),
    *("val/mbo_i", "collapse/collapsed", "train/loss"),
]


class Colliding(Clusters):
    def encode(self, inputs):
        encoding = super().encode(inputs)
        return replace(encoding, losses=encoding.losses | {"attention": torch.tensor(0.25)})

    def decode(self, slots, encoding, inputs):
        output = super().decode(slots, encoding, inputs)
        terms = {name: torch.tensor(0.5) for name in [*COLLIDING_NAMES, "pairs"]}
        return output._replace(losses=output.losses | terms)


class Constant(ExtraLoss):
    def forward(self, inputs):
        return torch.tensor(7.0)


def test_colliding_terms_are_logged_with_prefix(stage_flags, run_cli, tmp_path, request):
    request.addfinalizer(HOSTS.clear_plugins)
    request.addfinalizer(EXTRA_LOSSES.clear_plugins)
    flags = [f"--host={fg_dist.register(Colliding)}", f"--extra_loss={fg_dist.register(Constant)}"]
    flags += ["--colliding.test_size=64", "--steps=1", "--eval_every=1", "--eval_images=1"]
    run_cli("train", "fusion", *stage_flags["fusion"], *flags, f"--out={tmp_path}")

    (line,) = load_metrics(tmp_path)
    assert (line["step"], line["extra_loss"], line["attention"], line["pairs"]) == (1, 7, 0.25, 0.5)
    assert [line[f"host_{name}"] for name in COLLIDING_NAMES] == [0.5] * len(COLLIDING_NAMES)
    # The next assertion also fails if the loop logs a key that is not reserved.
    terms = [x for x in line if x not in RESERVED_METRICS and not x.startswith(RESERVED_METRIC_PREFIXES)]
    expected = {*COLLIDING_NAMES, "attention", "pairs"}
    assert set(terms) == {"reconstruction", "attention", "pairs", *(f"host_{name}" for name in expected)}
    assert line["loss"] == pytest.approx(sum(line[name] for name in terms) + 7)


@given(st.lists(st.sets(st.sampled_from(["a", "host_a", "loss", "host_loss", "val/a"])), max_size=3))
def test_merge_preserves_terms_and_unreserved_names(name_groups):
    groups = [{name: object() for name in sorted(names)} for names in name_groups]
    merged = merge_loss_terms(*groups)
    assert list(merged.values()) == [term for group in groups for term in group.values()]
    assert not merged.keys() & {"loss", "val/a"}
    for name in set().union(*name_groups) - {"loss", "val/a"}:
        assert merged[name] is next(group[name] for group in groups if name in group)
