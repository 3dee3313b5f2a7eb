"""Training rejects an `image_size` at which clustering would run out of memory."""

import pytest
from helpers import build_config, create_noise_image


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--image_size=2048"], "image_size must be at most 1120 with the host clusters, not 2048"),
        (["--image_size=1121", "--dry_run"], "at most 1120 with the host clusters, not 1121"),
        (["--image_size=2048", "--host=dinosaur"], "at most 1120 with cluster_teacher, not 2048"),
        (["--clusters.test_size=2048"], "clusters.test_size must be at most 1120"),
    ],
)
def test_train_rejects_size_above_limit(flags, message, run_failing_cli, tmp_path):
    assert message in run_failing_cli(
        "train", "fusion", "--preset=small", *flags, f"--out={tmp_path / 'run'}"
    )
    assert not (tmp_path / "run").exists()


def test_fit_rejects_size_above_limit_before_packing(run_failing_cli, tmp_path):
    (images := tmp_path / "images").mkdir()
    create_noise_image(32, 32).save(images / "0.png")
    assert "at most 1120" in run_failing_cli(
        "fit", images, "--out", tmp_path / "run", "--set", "image_size=2048"
    )
    assert not (tmp_path / "run").exists()


def test_limit_applies_only_to_clustering():
    assert build_config("fusion", "--preset=small", "--image_size=1120").model.image_size == 1120
    assert build_config("fusion", "--preset=voc", "--image_size=2048").model.image_size == 2048
