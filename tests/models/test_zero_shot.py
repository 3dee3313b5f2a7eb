"""The `zero-shot` model, with the pretrained DINOv2 weights."""

import json

import numpy as np
import pytest
from PIL import Image

import fg_dist
from data_shards.reader import Split


@pytest.mark.slow
def test_zero_shot_beats_grid_baseline(run_cli, small_val):
    report = json.loads(run_cli("eval", "zero-shot", f"--data={small_val}", "--image_size=224", "--json"))
    assert report["masks"] == "clusters+edges"
    assert report["mbo_i"] > report["baselines"]["grid of 7"]["mbo_i"] + 30
    assert report["baselines"]["untrained clusters"] == report["sources"]["clusters+edges"]


def test_segment_writes_num_slots_masks(run_cli, shards, tmp_path):
    Split(shards / "val")[0].photo().resize((150, 100)).save(image := tmp_path / "a.png")
    run_cli(
        "segment", "zero-shot", image, f"--out={tmp_path}/out", "--num_slots=3", "--image_size=112", "--slots"
    )
    labels = np.array(Image.open(tmp_path / "out/labels/a.png"))
    assert labels.shape == (100, 150) and np.unique(labels).tolist() == [0, 1, 2]
    assert np.load(tmp_path / "out/slots/a.npy").shape == (3, 384)


def test_invalid_sizes_are_rejected(run_failing_cli, shards):
    data_flag = f"--data={shards / 'val'}"
    assert "num_slots must be at least 1" in run_failing_cli("eval", "zero-shot", data_flag, "--num_slots=0")
    assert "image_size must be at most 1120" in run_failing_cli(
        "eval", "zero-shot", data_flag, "--image_size=2000"
    )


def test_directory_named_zero_shot_takes_precedence(fusion_run, tmp_path, monkeypatch):
    (tmp_path / "zero-shot").symlink_to(fusion_run)
    monkeypatch.chdir(tmp_path)
    assert fg_dist.load("zero-shot").model.stage == "fusion"
