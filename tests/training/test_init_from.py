"""`--init_from` with a finished run of either stage."""

from typing import get_args

import pytest
import torch
from helpers import build_config, build_fusion_task, train

import fg_dist
from fg_dist.config.resolution import Preset
from fg_dist.config.schema import to_values
from fg_dist.experiments.sweep.grid import expand_grid
from fg_dist.experiments.sweep.spec import read_sweep
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.models.serialization import save_model
from fg_dist.refinement.steps import refine_masks
from fg_dist.training.pipeline import plan_stages
from fg_dist.training.stages import STAGES
from fg_dist.utils.errors import InputError

IMAGES = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def child_flags(shards):
    """Flags that set no model field, with a preset that differs from the parent run's."""
    return [
        "--preset=fast",
        f"--data.train={shards / 'val'}",
        "--steps=2",
        "--batch_size=4",
        "--precision=fp32",
    ]


def save_parent(directory, *flags):
    """Save an untrained model whose weights are all non-zero, and return it."""
    model = build_fusion_task(*flags).model
    with torch.no_grad():
        for parameter in filter(lambda x: x.requires_grad, model.parameters()):
            parameter.add_(0.01 * torch.randn_like(parameter))
    save_model(model, directory)
    return model


def compute_refined_masks(model):
    """Return (source, masks) pairs, with the reported source first."""
    return list(refine_masks(model.infer(IMAGES), "regions+gate", model.regions).masks.items())


def assert_same_masks(actual, expected):
    assert actual.image_size == expected.image_size
    actual, expected = compute_refined_masks(actual), compute_refined_masks(expected)
    assert [source for source, _ in actual] == [source for source, _ in expected]
    torch.testing.assert_close(dict(actual), dict(expected), atol=0, rtol=0)


@pytest.mark.parametrize("host", [*(x for x in HOSTS.built_in if x != "instances"), "stable_lsd"])
def test_child_inherits_parent_config_and_masks(host, stage_flags, host_flags, tmp_path):
    flags = ["--masks=slot", "--regions.min_regions=2", "--regions.min_similarity=0.1", "--mode=slots"]
    parent = save_parent(tmp_path, *stage_flags["fusion"], *host_flags[host], *flags)
    for preset in get_args(Preset):
        config = build_config("fusion", f"--preset={preset}", f"--init_from={tmp_path}").model
        assert to_values(config, with_input_paths=False) == to_values(parent.config, with_input_paths=False)
    assert_same_masks(build_fusion_task("--preset=voc", f"--init_from={tmp_path}").model, parent)


@pytest.mark.parametrize(
    ("host", "overrides"),
    [
        ("clusters", {"test_size": 96, "colour": 5, "cuts": [4], "own_share": 0.1, "num_iterations": 1}),
        ("slate", {"dropout": 0.2, "cooling": 0.5, "dvae_rate": 2}),
        ("slash", {"labelled_photos": 0, "point_weight": 1}),
    ],
)
def test_child_may_override_weight_independent_fields(host, overrides, stage_flags, host_flags, tmp_path):
    parent = save_parent(tmp_path, *stage_flags["fusion"], *host_flags[host])
    flags = [f"--{host}.{name}={value}" for name, value in overrides.items()]
    child = build_fusion_task(f"--init_from={tmp_path}", "--image_size=96", *flags).model
    expected = to_values(parent.config.host_config) | overrides
    assert (to_values(child.config.host_config), child.config.image_size) == (expected, 96)
    torch.testing.assert_close(child.state_dict(), parent.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "parent_value", "child_value"),
    [
        ("dinosaur.slot_width", 128, 64),
        ("dinosaur.mlp_depth", 2, 3),
        ("dinosaur.start", "gaussian", "learned"),
        ("dinosaur.num_heads", 8, 4),
        ("host", "dinosaur", "spot"),
    ],
)
def test_child_may_not_override_architecture_fields(name, parent_value, child_value, fusion_run):
    with pytest.raises(InputError, match=f"this run has {child_value}; pass --{name} {parent_value}$"):
        build_fusion_task(f"--init_from={fusion_run}", "--num_slots=3", f"--{name}={child_value}")


def test_indicator_flag_replaces_inherited_vit_indicator(stage_flags, indicator_run, tmp_path):
    parent = save_parent(tmp_path, *stage_flags["fusion"], "--vit_indicator=true")
    assert_same_masks(build_fusion_task(f"--init_from={tmp_path}").model, parent)
    assert build_config(
        "fusion", f"--init_from={tmp_path}", f"--indicator={indicator_run}"
    ).model.needs_indicator


def test_unfused_mode_is_inherited_without_indicator(stage_flags, indicator_run, tmp_path):
    parent = save_parent(tmp_path, *stage_flags["fusion"], "--mode=none")
    assert_same_masks(build_fusion_task(flag := f"--init_from={tmp_path}").model, parent)
    assert build_config("fusion", flag, f"--indicator={indicator_run}").model.mode == "features"
    assert plan_stages(tmp_path / "fit", [flag])["fusion"].model.mode == "features"
    (path := tmp_path / "sweep.yaml").write_text(
        f"out: runs\nsettings: {{init_from: {tmp_path}}}\ngrid: {{seed: [0]}}"
    )
    assert expand_grid(read_sweep(path))[-1].config.model.mode == "features"


@pytest.mark.parametrize("stage", ["indicator", "fusion"])
def test_indicator_inherits_image_size(stage, request):
    flag = f"--init_from={request.getfixturevalue(f'{stage}_run')}"
    assert {build_config("indicator", flag, f"--preset={x}").model.image_size for x in get_args(Preset)} == {
        64
    }
    assert build_config("indicator", flag, "--image_size=96").model.image_size == 96


def test_fine_tuning_starts_from_exported_masks(fusion_run, child_flags, run_cli, tmp_path, shards):
    run_cli("export", fusion_run, "--out", export := tmp_path / "export")
    parent = fg_dist.load(export, device="cpu", precision="fp32").model
    child = build_fusion_task(*child_flags, f"--init_from={export}").model
    torch.testing.assert_close(child.infer(IMAGES).masks, parent.infer(IMAGES).masks, atol=0, rtol=0)

    run = train("fusion", tmp_path / "run", *child_flags, f"--init_from={fusion_run}", "--num_slots=3")
    tuned = fg_dist.load(run, device="cpu", precision="fp32").model
    assert tuned.infer(IMAGES).slots.shape[1] == 3
    assert not torch.equal(tuned.fuse_features.project.weight, parent.fuse_features.project.weight)
    assert fg_dist.evaluate(run, shards / "train")["images_trained_on"] == 20


@pytest.mark.parametrize("stage", ["indicator", "fusion"])
@pytest.mark.parametrize("slot", [0, 1])
def test_indicator_inherits_foreground_from_either_stage(stage, slot, child_flags, tmp_path, request):
    parent = fg_dist.load(request.getfixturevalue(f"{stage}_run"), device="cpu", precision="fp32").model
    parent.indicator.foreground_slot.fill_(slot)
    save_model(parent, tmp_path)
    task = STAGES["indicator"].build(build_config("indicator", *child_flags, f"--init_from={tmp_path}")).task
    assert task.model.head.foreground_slot == 0
    torch.testing.assert_close(task.model.infer(IMAGES).foreground, parent.infer(IMAGES).foreground)
    torch.testing.assert_close(task.student.head.state_dict(), task.model.head.state_dict())


def test_replacing_indicator_zeroes_fusion_weights(fusion_run, indicator_run, child_flags, tmp_path):
    tuned = train("indicator", tmp_path, *child_flags, f"--init_from={indicator_run}", "--views.size=48")
    model = build_fusion_task(*child_flags, f"--init_from={fusion_run}", f"--indicator={tuned}").model
    assert not model.fuse_features.project.weight.any()


def test_init_from_indicator_run_sets_indicator(child_flags, indicator_run):
    assert build_fusion_task(*child_flags, f"--init_from={indicator_run}").config.indicator == str(
        indicator_run
    )


def test_indicator_rejects_incompatible_parent(stage_flags, indicator_run, child_flags, tmp_path):
    unfused_run = train("fusion", tmp_path / "unfused", *stage_flags["fusion"], "--mode=none", "--steps=1")
    with pytest.raises(InputError, match="without a trained indicator"):
        build_config("indicator", f"--init_from={unfused_run}")
    with pytest.raises(InputError, match=r"pass --head\.width 128"):
        train("indicator", tmp_path / "run", *child_flags, f"--init_from={indicator_run}", "--head.width=8")
