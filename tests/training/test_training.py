import json
import shutil

import pytest
import torch
from filelock import FileLock
from helpers import (
    assert_same_state,
    build_launch_command,
    list_saved_steps,
    load_last_state,
    load_metrics,
    load_results,
    run_process,
    snapshot_files,
    train,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from data_shards.sources import Record, scenes
from data_shards.writer import pack
from fg_dist.engine.trainer import Trainer
from fg_dist.utils.errors import InputError

parametrize_stages = pytest.mark.parametrize("stage", ["indicator", "fusion"])


def train_until(step_count, monkeypatch, *arguments):
    """Call `train(*arguments)`, and raise KeyboardInterrupt after `step_count` steps."""
    original_step, remaining = Trainer.step, iter(range(step_count))

    def step_or_interrupt(*args, **kwargs):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return original_step(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", step_or_interrupt)
        train(*arguments)


@parametrize_stages
def test_run_directory_has_documented_files(stage, request):
    directory = request.getfixturevalue(f"{stage}_run")
    assert {path.name for path in directory.glob("[!.]*")} == {
        *("config.yaml", "inputs.json", "trained_on.json", "metrics.jsonl", "results.json"),
        *("model.safetensors", "masks.png", "checkpoints", "tensorboard"),
    }
    assert [line["step"] for line in load_metrics(directory)] == [1, 2, 3, 4, 5]
    events = EventAccumulator(str(directory / "tensorboard")).Reload()
    logged = [event.value for event in events.Scalars("train/loss")]
    assert logged == pytest.approx([line["loss"] for line in load_metrics(directory)])
    assert events.Images("masks")[-1].step == 5
    assert load_results(directory)["val"]["images"] == 11


@parametrize_stages
def test_resume_is_bit_exact(stage, stage_flags, request, tmp_path, monkeypatch):
    train_arguments = (stage, tmp_path, *stage_flags[stage], "--checkpoint_every=2")
    train_until(3, monkeypatch, *train_arguments)
    train_until(2, monkeypatch, *train_arguments)
    train(*train_arguments, "--workers=1")
    (tmp_path / "results.json").unlink()  # Simulate a kill during scoring.
    train(*train_arguments)
    uninterrupted = request.getfixturevalue(f"{stage}_run")
    assert_same_state(tmp_path, uninterrupted)
    assert [line["loss"] for line in load_metrics(tmp_path)] == [
        line["loss"] for line in load_metrics(uninterrupted)
    ]
    assert list_saved_steps(tmp_path) == [4, 5]


def test_corrupt_checkpoint_falls_back_to_previous(tiny_flags, indicator_run, tmp_path, monkeypatch, caplog):
    train_arguments = ("indicator", tmp_path, *tiny_flags["indicator"], "--checkpoint_every=2")
    train_until(4, monkeypatch, *train_arguments)
    with max((tmp_path / "checkpoints").iterdir()).open("r+b") as file:
        file.seek(-1000, 2)
        file.write(b"bad")
    train(*train_arguments)
    assert "step-000000004.safetensors is corrupt" in caplog.text
    assert_same_state(tmp_path, indicator_run)


def test_labels_do_not_affect_training(tiny_flags, indicator_run, tmp_path):
    unlabelled_records = [
        Record(r.name, r.path, lambda r=r: (r.read()[0], {})) for r in scenes.splits(train=20)["train"]
    ]
    pack({"train": unlabelled_records}, tmp_path, source="folder", shard_size=8, workers=1)
    train("indicator", tmp_path / "run", *tiny_flags["indicator"], f"--data.train={tmp_path / 'train'}")
    assert_same_state(tmp_path / "run", indicator_run)


@pytest.mark.slow
def test_indicator_learns_scene_foreground(shards, tmp_path):
    data_flags = [f"--data.{name}={shards / name}" for name in ("train", "val")]
    run_results = load_results(
        train("indicator", tmp_path, "--preset=demo", "--steps=60", "--image_size=128", *data_flags)
    )
    fg_iou = run_results["val"]["sources"]["indicator"]["fg_iou"]
    assert not run_results["collapsed"]
    assert fg_iou > run_results["val"]["baselines"]["all foreground"]["fg_iou"] + 30


def test_seed_changes_loss(tiny_flags, indicator_run, tmp_path):
    train("indicator", tmp_path, *tiny_flags["indicator"], "--seed=1", "--steps=1")
    assert load_metrics(tmp_path)[0]["loss"] != load_metrics(indicator_run)[0]["loss"]


@parametrize_stages
def test_bf16_approximates_loss_with_fp32_weights(stage, stage_flags, request, tmp_path):
    train(stage, tmp_path, *stage_flags[stage], "--precision=bf16", "--steps=1", "--image_size=64")
    loss, fp32_loss = (
        load_metrics(tmp_path)[0]["loss"],
        load_metrics(request.getfixturevalue(f"{stage}_run"))[0]["loss"],
    )
    assert loss != fp32_loss
    assert loss == pytest.approx(fp32_loss, rel=0.03)
    assert {x.dtype for x in load_last_state(tmp_path).values() if x.is_floating_point()} == {torch.float32}


def test_collapsed_run_is_marked(stage_flags, tmp_path, caplog):
    train("fusion", tmp_path, *stage_flags["fusion"], "--num_slots=1", "--steps=1")
    assert load_results(tmp_path)["collapsed"] is True
    assert "COLLAPSED" in caplog.text


def test_divergence_stops_before_saving(stage_flags, tmp_path):
    divergent_flags = [
        "--optimizer.name=sgd",
        "--optimizer.lr=1e30",
        "--checkpoint_every=1",
        "--log_every=99",
    ]
    with pytest.raises(InputError, match="not finite"):
        train("fusion", tmp_path, *stage_flags["fusion"], *divergent_flags)
    assert all(x.isfinite().all() for x in load_last_state(tmp_path).values())
    assert not (tmp_path / "model.safetensors").exists()


def test_existing_run_is_not_overwritten(stage_flags, indicator_run, shards):
    before = snapshot_files(indicator_run)
    train("indicator", indicator_run, *stage_flags["indicator"])
    for stage, change, message in [
        ("indicator", "--optimizer.lr=0.5", r"optimizer\.lr was \S+, now 0\.5"),
        ("indicator", f"--data.train={shards / 'val'}", r"content of data\.train differs"),
        ("fusion", "--seed=0", "run of the indicator stage"),
    ]:
        with pytest.raises(InputError, match=message):
            train(stage, indicator_run, *stage_flags[stage], change)
    assert snapshot_files(indicator_run) == before


def test_finished_run_gains_only_scores(stage_flags, fusion_run, shards, tmp_path):
    train("fusion", tmp_path, *stage_flags["fusion"])
    shutil.rmtree(tmp_path / "checkpoints")
    before = snapshot_files(tmp_path)
    train("fusion", tmp_path, *stage_flags["fusion"], f"--data.val={shards / 'val'}")
    assert load_results(tmp_path)["val"] == load_results(fusion_run)["val"]
    assert {path.name for path, _ in snapshot_files(tmp_path).items() - before.items()} == {"results.json"}


def test_checkpoint_permissions_match_other_outputs(indicator_run):
    files = [indicator_run / "model.safetensors", *(indicator_run / "checkpoints").iterdir()]
    assert {path.stat().st_mode for path in files} == {(indicator_run / "masks.png").stat().st_mode}


def test_locked_run_directory_is_rejected(tiny_flags, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another job"):
        train("indicator", tmp_path, *tiny_flags["indicator"])


def test_foreign_config_file_is_not_overwritten(tiny_flags, tmp_path):
    (tmp_path / "config.yaml").write_text("user: 1")
    with pytest.raises(InputError, match="not an fg-dist run"):
        train("indicator", tmp_path, *tiny_flags["indicator"])
    assert (tmp_path / "config.yaml").read_text() == "user: 1"


@pytest.mark.parametrize(
    ("stage", "invalid_flag", "message"),
    [
        ("indicator", "--data.train={tmp}/absent", "absent does not exist"),
        ("indicator", "--data.train={shards}", "specify one split"),
        ("indicator", "--data.train={tmp}/empty", "empty split"),
        ("indicator", "--data.val={tmp}", "has no manifest"),
        ("indicator", "--backbone.weights={tmp}/absent", "absent is not a file"),
        ("indicator", "--backbone.name=vit_nonesuch", "no model 'vit_nonesuch'"),
        ("indicator", "--backbone.name=vit_tiny_patch16_224", "is incompatible with vit_tiny_patch16_224"),
        ("indicator", "--backbone.name=resnet18", "not a plain ViT"),
        ("indicator", "--kernel=triton", "TRITON_INTERPRET"),
        ("fusion", "--indicator=null", "needs --indicator"),
        ("fusion", "--indicator={tmp}", "finished run"),
        ("fusion", "--backbone.name=test_vit2", "has backbone.name test_vit, but"),
    ],
)
def test_invalid_flag_is_rejected_before_any_write(
    stage, invalid_flag, message, stage_flags, shards, tmp_path
):
    (tmp_path / "empty").mkdir()
    manifest = {"format_version": 1, "samples": 0, "source": "folder", "shards": []}
    (tmp_path / "empty/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message) as error:
        train(stage, tmp_path / "run", *stage_flags[stage], invalid_flag.format(tmp=tmp_path, shards=shards))
    assert "\n" not in str(error.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_unavailable_weights_exit_with_one_line(shards, tmp_path):
    command = build_launch_command("indicator", "--preset=small", f"--data.train={shards / 'train'}")
    result = run_process(
        command, cwd=tmp_path, check=False, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "hub")
    )
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: cannot load the weights")
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_launcher_defaults_to_generated_scenes(tiny_vit, tmp_path):
    flags = ["--steps=2", "--image_size=64", "--backbone.name=test_vit", f"--backbone.weights={tiny_vit}"]
    result = run_process(build_launch_command("indicator", *flags, program="accelerate launch"), cwd=tmp_path)
    assert "built-in generated scenes" in result.stderr
    assert "images/s" in result.stderr
    assert load_results(tmp_path / "runs/indicator")["val"]["images"] == 64
