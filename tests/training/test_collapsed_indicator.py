"""Fusion on a collapsed indicator needs `allow_collapsed_indicator`."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, build_config, create_noise_image, load_results, truncate_run

import fg_dist
from fg_dist.experiments.sweep.grid import expand_grid
from fg_dist.experiments.sweep.spec import read_sweep
from fg_dist.models.serialization import save_model

FLAG = "--allow_collapsed_indicator"


def copy_with_collapse_record(run, directory, reasons):
    shutil.copytree(run, directory, ignore=shutil.ignore_patterns("checkpoints"))
    record = load_results(run) | {"collapsed": bool(reasons), "collapse_reasons": reasons}
    (directory / "results.json").write_text(json.dumps(record))
    return directory


@pytest.fixture
def collapsed_run(indicator_run, tmp_path):
    return copy_with_collapse_record(indicator_run, tmp_path / "collapsed", ["all masks are alike"])


@pytest.fixture
def train_arguments(tiny_flags, tmp_path):
    """The command `train fusion`, with the default value of the flag."""
    flags = [flag for flag in tiny_flags["fusion"] if not flag.startswith(FLAG)]
    return ["train", "fusion", *flags, "--steps=1", "--eval_every=0", f"--out={tmp_path / 'run'}"]


def test_collapsed_indicator_is_rejected_before_any_write(
    collapsed_run, train_arguments, run_cli, run_failing_cli, tmp_path
):
    run_cli("export", collapsed_run, "--out", export := tmp_path / "export")
    for flags in (
        [f"--indicator={collapsed_run}"],
        [f"--indicator={collapsed_run}", "--dry_run"],
        [f"--init_from={collapsed_run}"],
        [f"--indicator={export}"],
    ):
        message = run_failing_cli(*train_arguments, *flags)
        assert "has collapsed (all masks are alike)" in message
        assert f"{FLAG} true" in message
        assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flag", [f"{FLAG}=true", "--mode=none", "--vit_indicator=true"])
def test_collapsed_indicator_trains_if_allowed_or_unused(
    flag, collapsed_run, train_arguments, run_cli, tmp_path
):
    run_cli(*train_arguments, f"--indicator={collapsed_run}", flag)
    assert load_results(tmp_path / "run")["steps"] == 1


def test_run_started_without_flag_resumes(indicator_run, train_arguments, run_cli, tmp_path):
    indicator = copy_with_collapse_record(indicator_run, tmp_path / "indicator", [])
    run_cli(*train_arguments, f"--indicator={indicator}")
    truncate_run(tmp_path / "run", 1)
    collapsed = copy_with_collapse_record(indicator_run, tmp_path / "collapsed", ["all masks are alike"])
    run_cli(*train_arguments, f"--indicator={collapsed}")
    assert load_results(tmp_path / "run")["steps"] == 1


def test_run_started_with_flag_resumes_without_it(collapsed_run, train_arguments, run_cli, tmp_path):
    run_cli(*train_arguments, f"--indicator={collapsed_run}", f"{FLAG}=true")
    truncate_run(tmp_path / "run", 1)
    run_cli(*train_arguments, f"--indicator={collapsed_run}")
    assert load_results(tmp_path / "run")["steps"] == 1


def test_embedded_indicator_is_checked_for_collapse(
    fusion_run, train_arguments, run_cli, run_failing_cli, tmp_path
):
    model = fg_dist.load(fusion_run, device="cpu", precision="fp32").model
    (healthy := tmp_path / "healthy").mkdir()
    save_model(model, healthy, collapse_reasons=["the host has collapsed"])
    with torch.no_grad():
        model.indicator.projector[-1].weight.zero_()
    save_model(model, tmp_path)
    for name in ("indicator", "init_from"):
        assert "one mask covers almost every image" in run_failing_cli(
            *train_arguments, f"--{name}={tmp_path}"
        )
    run_cli(*train_arguments, f"--indicator={healthy}")
    assert load_results(tmp_path / "run")["steps"] == 1


def test_child_inherits_flag_only_with_indicator(fusion_run, collapsed_run):
    assert build_config("fusion", f"--init_from={fusion_run}").allow_collapsed_indicator
    flags = [f"--init_from={fusion_run}", f"--indicator={collapsed_run}"]
    assert not build_config("fusion", *flags).allow_collapsed_indicator


def test_fit_requires_flag_after_indicator_collapse(tiny_vit, run_cli, capsys, tmp_path):
    (images := tmp_path / "images").mkdir()
    for index in range(8):  # Identical images get identical masks, which counts as a collapse.
        create_noise_image(32, 32).save(images / f"{index}.png")
    values = ["backbone.name=test_vit", f"backbone.weights={tiny_vit}", "image_size=64", "views.size=48"]
    values += ["clusters.test_size=64", "steps=1", "eval_every=0", "precision=fp32"]
    argv = [
        "fit",
        images,
        "--out",
        output_directory := tmp_path / "out",
        *(f"--set={value}" for value in values),
    ]
    with pytest.raises(SystemExit, match="2"):
        run_cli(*argv)
    assert "--set allow_collapsed_indicator=true" in capsys.readouterr().err.splitlines()[-1]
    assert load_results(output_directory / "indicator")["collapsed"]
    assert not (output_directory / "fusion").exists()
    run_cli(*argv, "--set=allow_collapsed_indicator=true")
    assert load_results(output_directory / "fusion")["steps"] == 1


@pytest.mark.parametrize("name", ["losses", "paper-tables", "scenes", "small-clusters", "small-tables"])
def test_ablation_sweep_sets_flag(name):
    runs = expand_grid(read_sweep(ROOT / f"launch/sweeps/{name}.yaml"))
    assert {run.config.allow_collapsed_indicator for run in runs if run.stage == "fusion"} == {True}
