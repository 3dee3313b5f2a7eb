"""The packaged model, and `fit` from it."""

import numpy as np
import pytest
from helpers import build_config, create_noise_image, load_results
from PIL import Image

import fg_dist
from data_shards.reader import Split
from fg_dist import pretrained
from fg_dist.models.packaging import package_runs
from fg_dist.models.serialization import load_model
from fg_dist.training.fit import plan_fit
from fg_dist.utils.storage import compute_checksum, load_tensors

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def segmenter():
    return fg_dist.load("pretrained", image_size=224, precision="fp32")


def test_package_data_is_small_and_reproducible(segmenter, tmp_path):
    assert sum(x.stat().st_size for x in pretrained.DIRECTORY.iterdir() if x.is_file()) < 8e6
    assert segmenter.model.backbone.name == pretrained.BACKBONE
    package_runs(2 * [pretrained.DIRECTORY], tmp_path)
    actual, expected = (
        load_tensors(x / "model.safetensors", version=1)[0] for x in (tmp_path, pretrained.DIRECTORY)
    )
    assert compute_checksum(actual) == compute_checksum(expected)


def test_blank_images_have_no_objects(segmenter):
    images = [Image.new("RGB", (200, 150), colour) for colour in ("black", "white", "teal")]
    for result in segmenter.segment([*images, create_noise_image(200, 150)]):
        assert not result.labels.any()
        assert not result.scores.any()


def test_generated_objects_are_found_with_high_scores(segmenter, small_val):
    report = fg_dist.evaluate(segmenter, small_val)
    assert report["mbo_i"] > report["baselines"]["untrained clusters"]["mbo_i"]
    (result,) = segmenter.segment(Split(small_val)[0].photo())
    assert result.scores[0] == 0 < 0.5 < result.scores.max()


def test_export_credits_training_data(run_cli, tmp_path):
    run_cli("export", "pretrained", f"--out={tmp_path}")
    assert pretrained.CREDIT in (tmp_path / "README.md").read_text()
    assert load_model(tmp_path).config.host == "instances"


def test_local_run_takes_precedence(fusion_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert build_config("fusion", "--init_from=pretrained").model.host == "instances"
    (tmp_path / "pretrained").symlink_to(fusion_run)
    assert fg_dist.load("pretrained").model.config.host == "dinosaur"


def test_fit_adapts_pretrained(segmenter, small_val, run_cli, tmp_path):
    (images := tmp_path / "images").mkdir()
    (image := Split(small_val)[0].photo()).save(images / "scene.png")
    overrides = ["steps=1", "batch_size=1", "teacher_size=112", "instances.test_size=112"]
    run_cli("fit", images, f"--out={tmp_path / 'out'}", *(f"--set={x}" for x in overrides))
    assert {x.name for x in (tmp_path / "out").glob("[!.]*")} == {"fusion", "masks.png", "shards"}
    assert not load_results(tmp_path / "out/fusion")["collapsed"]
    adapted = fg_dist.load(tmp_path / "out/fusion", image_size=224, precision="fp32")
    (actual,), (expected,) = (x.segment(image) for x in (adapted, segmenter))
    assert not np.array_equal(actual.scores, expected.scores)
    assert ((actual.labels > 0) == (expected.labels > 0)).mean() > 0.9


@pytest.mark.parametrize(
    ("flags", "from_scratch", "stages"),
    [
        (["--num_slots=5", "--seed=1"], False, {"fusion": "instances"}),
        ([], True, {"indicator": None, "fusion": "clusters"}),
        (["--preset=demo"], False, {"indicator": None, "fusion": "clusters"}),
        (["--host=spot"], False, {"indicator": None, "fusion": "spot"}),
        (["--mode=none"], False, {"fusion": "clusters"}),
    ],
)
def test_fit_flags_select_the_start(flags, from_scratch, stages, tmp_path):
    configs = plan_fit(tmp_path / "images", tmp_path / "out", flags, from_scratch=from_scratch)
    assert {stage: getattr(x.model, "host", None) for stage, x in configs.items()} == stages


def test_fit_resumes_a_run_from_scratch(indicator_run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/indicator").symlink_to(indicator_run)
    assert list(plan_fit(tmp_path / "images", tmp_path / "out", [], from_scratch=False)) == [
        "indicator",
        "fusion",
    ]
