"""`--dry_run`. The accuracy of its time estimate is not tested."""

import pytest
from helpers import create_noise_image, snapshot_files, train, truncate_run

import fg_dist


def convert_to_keywords(flags):
    return dict(flag[2:].split("=") for flag in flags)


@pytest.mark.parametrize("stage", ["indicator", "fusion"])
def test_estimate_predicts_disk_usage_without_writing(stage, stage_flags, tmp_path):
    flags, run_directory = [*stage_flags[stage], "--checkpoint_every=1"], tmp_path / "run"
    flags += ["--token_cache=always", f"--token_folder={tmp_path / 'tokens'}"] * (stage == "fusion")
    estimate = fg_dist.estimate(stage, **convert_to_keywords(flags), out=run_directory)
    assert not list(tmp_path.iterdir())
    assert "5 steps (2.0 epochs, warm-up 2) at batch 8" in str(estimate)

    train(stage, run_directory, *flags)
    files = [
        *tmp_path.rglob("*.safetensors"),
        *tmp_path.rglob("*.tar"),
        max(run_directory.glob("checkpoints/step-*")),
    ]
    assert estimate.disk_bytes == pytest.approx(sum(x.stat().st_size for x in files), rel=0.05)
    assert fg_dist.estimate(stage, **convert_to_keywords(flags), out=run_directory).seconds == 0
    truncate_run(run_directory, 4)
    before = snapshot_files(tmp_path)
    assert "20% of its steps left" in str(
        fg_dist.estimate(stage, **convert_to_keywords(flags), out=run_directory)
    )
    assert snapshot_files(tmp_path) == before


def test_dry_run_rejects_invalid_run(tiny_flags, indicator_run, run_failing_cli, tmp_path):
    (tmp_path / "notes.txt").touch()
    for invalid_flags, message in [
        ([f"--out={indicator_run}", "--seed=1"], "holds another run"),
        ([f"--out={tmp_path}"], "is not an fg-dist run"),
        ([f"--out={tmp_path / 'notes.txt/run'}"], "cannot write"),
        (["--data.val=absent"], "absent does not exist"),
    ]:
        assert message in run_failing_cli(
            "train", "indicator", *tiny_flags["indicator"], *invalid_flags, "--dry_run"
        )


def test_fit_estimate_covers_all_images_and_both_stages(tiny_vit, run_cli, tmp_path):
    (image_directory := tmp_path / "images").mkdir()
    for index in range(128):
        create_noise_image(32, 32, index).save(image_directory / f"{index}.png")
    overrides = ["backbone.name=test_vit", f"backbone.weights={tiny_vit}", "image_size=64", "epochs=2"]
    text = run_cli(
        "fit", image_directory, "--out", tmp_path / "out", "--dry_run", *(f"--set={x}" for x in overrides)
    )
    assert text.count(": 32 steps (2.0 epochs") == 2
    assert not (tmp_path / "out").exists()
