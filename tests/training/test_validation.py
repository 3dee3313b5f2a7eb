"""Validation during training, and loading the checkpoints of an unfinished run."""

import shutil
import threading

import pytest
import torch
from helpers import assert_same_state, list_saved_steps, load_last_state, load_metrics, load_results, train
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fg_dist
from fg_dist.engine import checkpoints
from fg_dist.engine.checkpoints import CheckpointWriter, read_newest_checkpoint
from fg_dist.utils.errors import InputError

parametrize_stages = pytest.mark.parametrize("stage", ["indicator", "fusion"])


def assert_same_weights(run, expected_run):
    torch.testing.assert_close(
        *(load_file(x / "model.safetensors") for x in (run, expected_run)), atol=0, rtol=0
    )


@parametrize_stages
def test_validation_matches_eval_and_preserves_weights(stage, stage_flags, small_val, tmp_path, request):
    expected_run = request.getfixturevalue(f"{stage}_run")
    validation_flags = [f"--data.val={small_val}", "--eval_every=2", "--log_every=50", "--checkpoint_every=2"]
    run = train(stage, tmp_path, *stage_flags[stage], *validation_flags)
    assert_same_weights(run, expected_run)
    assert_same_state(run, expected_run)

    lines = {line["step"]: line for line in load_metrics(run)}
    assert [step for step, line in lines.items() if "val/mbo_i" in line] == [2, 4, 5]
    assert lines[1]["version"] == load_results(run)["version"]
    assert all(line["grad_norm"] > 0 and "loss" in line for line in lines.values())
    report = fg_dist.evaluate(run / "checkpoints/step-000000004.safetensors", small_val)
    assert report["step"] == 4
    for name in ("mbo_i", "fg_ari", "fg_iou"):
        assert lines[4][f"val/{name}"] == pytest.approx(report[name])
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [x.step for x in events.Scalars("val/mbo_i")] == [2, 4, 5]
    assert b"batch_size: 8" in events.Tensors("settings/text_summary")[0].tensor_proto.string_val[0]


def test_logged_grad_norm_precedes_clipping(tiny_flags, tmp_path):
    def train_one_step(name, *extra_flags):
        return train(
            "indicator",
            tmp_path / name,
            *tiny_flags["indicator"],
            "--steps=1",
            "--optimizer.name=sgd",
            *extra_flags,
        )

    unclipped = train_one_step("unclipped", "--optimizer.clip_norm=0")
    # After one step, SGD's momentum is the gradient.
    gradient = torch.cat(
        [x.flatten() for name, x in load_last_state(unclipped).items() if "momentum_buffer" in name]
    )
    assert load_metrics(unclipped)[0]["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-4)
    assert (
        load_metrics(train_one_step("clipped", "--optimizer.clip_norm=1e-3"))[0]["grad_norm"]
        == load_metrics(unclipped)[0]["grad_norm"]
    )


def test_collapse_is_logged_once_without_labels(stage_flags, tmp_path, caplog):
    run = train("fusion", tmp_path, *stage_flags["fusion"], "--num_slots=1", "--eval_every=2")
    assert caplog.text.count("the run has COLLAPSED") == 1
    assert "At step 2, the run has COLLAPSED" in caplog.text
    assert load_metrics(run)[1]["collapse/collapsed"] == 1


@parametrize_stages
def test_unfinished_run_loads_latest_checkpoint(stage, small_val, tmp_path, request, run_cli, caplog):
    finished = request.getfixturevalue(f"{stage}_run")
    run = shutil.copytree(finished, tmp_path / "run")
    for name in ("results.json", "model.safetensors"):
        (run / name).unlink()
    (run / "checkpoints/.step-000000006.safetensors.unfinished").mkdir()
    assert not [name for name in load_last_state(run) if ".backbone.vit." in name]

    assert run_cli("eval", run, "--data", small_val).startswith("After step 5")
    assert "the checkpoint of step 5" in caplog.text
    run_cli("export", run, "--out", tmp_path / "export")
    exported, final = (load_file(x / "model.safetensors") for x in (tmp_path / "export", finished))
    # With a random ViT, a checkpoint's smaller probe set may select the other foreground slot.
    assert all(torch.equal(x, final[name]) for name, x in exported.items() if name != "head.foreground_slot")
    assert "checkpoint of step 5" in (tmp_path / "export/README.md").read_text()
    assert (run / "checkpoints/.step-000000006.safetensors.unfinished").exists()


def test_checkpoint_requires_matching_frozen_weights(indicator_run, fusion_run, tmp_path):
    checkpoint_path = shutil.copy(fusion_run / "checkpoints/step-000000005.safetensors", tmp_path)
    with pytest.raises(InputError, match="requires its run"):
        fg_dist.load(checkpoint_path)
    shutil.copy(indicator_run / "checkpoints/frozen.safetensors", tmp_path)
    with pytest.raises(InputError, match="from another run"):
        fg_dist.load(checkpoint_path)


def test_async_save_snapshots_state(tmp_path, monkeypatch):
    may_write, write = threading.Event(), checkpoints.save_tensors
    monkeypatch.setattr(checkpoints, "save_tensors", lambda *x, **y: may_write.wait(60) and write(*x, **y))
    weight = torch.zeros(3)
    with CheckpointWriter(tmp_path, dict, keep_count=1) as writer:
        writer.save_checkpoint(1, {"weight": weight}, {})
        assert not list_saved_steps(tmp_path)
        weight += 1
        may_write.set()
    assert not read_newest_checkpoint(tmp_path).state["weight"].any()


def test_reader_retries_after_checkpoint_rotation(tmp_path, monkeypatch):
    read_checkpoint = checkpoints.read_checkpoint
    with CheckpointWriter(tmp_path, dict, keep_count=1) as writer:

        def save_step(step):
            writer.save_checkpoint(step, {"weight": torch.zeros(1)}, {})
            writer.raise_errors(wait=True)

        save_step(1)
        monkeypatch.setattr(
            checkpoints, "read_checkpoint", lambda path: save_step(2) or read_checkpoint(path)
        )
        assert read_newest_checkpoint(tmp_path).step == 2
