import json
import shutil
import sys

import numpy as np
import pytest
from helpers import create_noise_image, create_orientation_exif, load_results, run_process
from PIL import Image

import fg_dist
from data_shards.reader import Split
from fg_dist.transforms.geometry import crop_square_labels


def test_help_does_not_import_torch():
    imports = run_process([sys.executable, "-X", "importtime", "-m", "fg_dist", "--help"])
    assert "segment" in imports.stdout
    assert "torch" not in imports.stderr


def test_eval_reproduces_run_scores_for_every_source(run_cli, fusion_run, shards):
    report = json.loads(run_cli("eval", fusion_run, "--data", shards / "val", "--json"))
    assert report.items() >= {"step": 5, **load_results(fusion_run)["val"]}.items()
    assert list(report["sources"]) == [
        *("slot+gate+merge+edges", "slot+gate+merge", "slot+gate", "slot", "decoder", "slot+regions"),
        *("indicator+edges", "indicator"),
    ]
    assert report["sources"]["decoder"] != report["sources"]["slot"]

    raw = json.loads(run_cli("eval", fusion_run, "--data", shards / "val", "--json", "--refine", "none"))
    assert (raw["masks"], raw["mbo_i"]) == ("slot", report["sources"]["slot"]["mbo_i"])


def test_eval_prints_table_for_protocol(run_cli, fusion_run, small_val):
    table = run_cli("eval", fusion_run, "--data", small_val, "--protocol", "dinosaur")
    assert all(word in table for word in ("dinosaur", "mBO^i", "slot", "grid of 6", "all foreground"))


def test_segment_then_score_equals_eval(run_cli, fusion_run, shards, tmp_path):
    split = Split(shards / "val")
    for index in range(len(split)):
        (tmp_path / f"{split[index].name}.jpg").write_bytes(split[index].members["jpg"])
    run_cli("segment", fusion_run, tmp_path, "--out", tmp_path / "out")
    report = json.loads(run_cli("score", tmp_path / "out/labels", "--data", shards / "val", "--json"))
    assert report["mbo_i"] == pytest.approx(load_results(fusion_run)["val"]["mbo_i"], abs=0.5)


@pytest.mark.parametrize("encoding", ["image size", "protocol size", "color", "16-bit"])
def test_ground_truth_scores_100_in_any_encoding(run_cli, shards, tmp_path, encoding):
    split = Split(shards / "val")
    for index in range(len(split)):
        ids = split[index].labels().instances
        pixels = {
            "image size": ids.astype(np.uint8),
            "protocol size": crop_square_labels(ids, 320).astype(np.uint8),
            "color": np.stack([0 * ids, ids % 2, 40 * (ids // 2)], axis=-1).astype(np.uint8),
            "16-bit": (9000 * ids).astype(np.uint16),
        }
        Image.fromarray(pixels[encoding]).save(tmp_path / f"{split[index].name}.png")
    report = json.loads(run_cli("score", tmp_path, "--data", shards / "val", "--json"))
    assert [report[name] for name in ("images", "mbo_i", "miou", "fg_ari")] == pytest.approx(
        [11, 100, 100, 100]
    )


@pytest.mark.parametrize("stage", ["indicator", "fusion"])
def test_segment_mirrors_input_tree_at_upright_size(run_cli, stage, request, tmp_path, caplog):
    model = request.getfixturevalue(f"{stage}_run")
    (tmp_path / "in/sub").mkdir(parents=True)
    create_noise_image(90, 50).save(tmp_path / "in/sub/rotated.v2.jpg", exif=create_orientation_exif(6))
    create_noise_image(3, 2).save(tmp_path / "in/same_stem.png")
    create_noise_image(70, 40).save(tmp_path / "in/same_stem.jpg")
    (tmp_path / "in/broken.jpg").write_text("not an image")
    run_cli("segment", model, tmp_path / "in", "--out", tmp_path / "out")

    for name, size in {
        "sub/rotated.v2": (50, 90),
        "same_stem.png": (3, 2),
        "same_stem.jpg": (70, 40),
    }.items():
        with Image.open(tmp_path / f"out/labels/{name}.png") as labels:
            assert (labels.size, labels.mode) == (size, "L")
        with Image.open(tmp_path / f"out/overlays/{name}.jpg") as overlay:
            assert overlay.size == size
    assert "broken.jpg" in caplog.text
    with Image.open(tmp_path / "in/sub/rotated.v2.jpg") as image:
        by_path, by_image = fg_dist.load(model).segment([tmp_path / "in/sub/rotated.v2.jpg", image])
    np.testing.assert_array_equal(by_path.labels, Image.open(tmp_path / "out/labels/sub/rotated.v2.png"))
    np.testing.assert_array_equal(by_path.labels, by_image.labels)
    assert by_path.foreground.shape == (90, 50)


@pytest.mark.slow
def test_model_loads_offline_without_cache(fusion_run, tmp_path):
    shutil.copy(fusion_run / "model.safetensors", tmp_path)
    create_noise_image(30, 20).save(tmp_path / "a.png")
    script = "import fg_dist; print(fg_dist.load('.').segment('a.png')[0].labels.shape)"
    result = run_process(
        [sys.executable, "-c", script], cwd=tmp_path, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "hub")
    )
    assert result.stdout == "(20, 30)\n"


def test_invalid_arguments_exit_with_one_line(run_cli, run_failing_cli, fusion_run, shards, tmp_path):
    images, absent, val = tmp_path / "images", tmp_path / "absent", shards / "val"
    images.mkdir()
    for source_format in ("voc", "coco", "folder"):
        assert "absent is not a directory" in run_failing_cli(
            "shards", source_format, absent, tmp_path / "out"
        )
        assert str(images) in run_failing_cli("shards", source_format, images, tmp_path / "out")
    create_noise_image(9, 9).save(images / "val-00000.png")
    assert "1 images" in run_cli("shards", "folder", images, tmp_path / "out")
    assert "intact" in run_cli("shards", "verify", tmp_path / "out")
    run_cli("segment", fusion_run, images, "--out", tmp_path)

    assert "already exists" in run_failing_cli("shards", "folder", images, tmp_path / "out")
    assert "already exists" in run_failing_cli("segment", fusion_run, images, "--out", tmp_path)
    assert "no split 'val'" in run_failing_cli(
        "shards", "folder", images, tmp_path / "other", "--splits", "val"
    )
    assert "absent does not exist" in run_failing_cli("shards", "verify", absent)
    assert "absent does not exist" in run_failing_cli("eval", absent, "--data", val)
    assert "absent does not exist" in run_failing_cli(
        "segment", fusion_run, absent, "--out", tmp_path / "other"
    )
    assert "have no masks" in run_failing_cli("eval", fusion_run, "--data", tmp_path / "out/train")
    assert "val-00000.png is 9×9" in run_failing_cli("score", images, "--data", val)
    assert "val-00000.png cannot be read" in run_failing_cli("score", tmp_path, "--data", val)
    assert "invalid choice" in run_failing_cli("score", images, "--data", val, "--protocol", "unknown")
