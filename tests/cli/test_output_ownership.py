"""`report`, `sweep`, `fit`, `demo` and the trainers never replace a file that they did not write."""

import json
import shutil

import pillow_heif
import pytest
import yaml
from helpers import create_noise_image, truncate_run

from data_shards.decoders.pillow import PillowDecoder
from data_shards.sources import Record, directory_source
from data_shards.writer import pack
from fg_dist.experiments.report import command as report_command
from fg_dist.experiments.sweep import local

USER_CONTENT = b'{"author": "user"}'


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(USER_CONTENT)
    return path


@pytest.fixture
def images(tmp_path):
    (directory := tmp_path / "images").mkdir()
    for index in range(3):
        create_noise_image(40, 30, index).save(directory / f"{index}.jpg")
    return directory


def test_report_replaces_only_own_files(
    indicator_run, fusion_run, run_cli, run_failing_cli, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        report_command, "_draw_figures", lambda *_: [("losses", "Loss", create_noise_image(9, 9))]
    )
    for name in ("index.html", "tables.md", "1-summary.csv", "1-losses.png"):
        path = write_user_file(tmp_path / name)
        assert f"{path} already exists" in run_failing_cli("report", indicator_run, f"--out={tmp_path}")
        assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == USER_CONTENT
        path.unlink()
    run_cli("report", indicator_run, f"--out={tmp_path}")
    run_cli("report", fusion_run, f"--out={tmp_path}")
    assert fusion_run.name in (tmp_path / "tables.md").read_text()
    write_user_file(tmp_path / "tables.tex")
    assert "tables.tex already exists" in run_failing_cli("report", indicator_run, f"--out={tmp_path}")


def test_sweep_replaces_only_own_files(tiny_vit, run_cli, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_run_trainer", lambda _: False)
    overrides = {"preset": "small", "backbone": {"name": "test_vit", "weights": str(tiny_vit)}}

    def run_sweep(log_every):
        content = {
            "out": str(tmp_path),
            "stages": ["indicator"],
            "settings": overrides | {"log_every": log_every},
        }
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(content))
        with pytest.raises(SystemExit, match="2"):
            run_cli("sweep", tmp_path / "sweep.yaml")
        return capsys.readouterr().err

    config_path = tmp_path / "jobs/indicator/run.yaml"
    for path in (tmp_path / "jobs/attempts.json", config_path):
        assert str(write_user_file(path)) in run_sweep(1)
        assert path.read_bytes() == USER_CONTENT
        path.unlink()
    for log_every in (1, 2, 3):
        assert "1 of 1 runs failed" in run_sweep(log_every)
        assert yaml.safe_load(config_path.read_text())["log_every"] == log_every
        if log_every == 2:  # Earlier versions wrote no ownership record.
            (tmp_path / "jobs/.fg-dist-sweep.0.jsonl").unlink()


def test_fit_keeps_user_files(tiny_flags, images, run_cli, run_failing_cli, tmp_path):
    flags = [f"--set={x[2:]}" for x in tiny_flags["fusion"] if not x.startswith(("--data", "--warm_start"))]
    argv = [
        "fit",
        images,
        f"--out={(output_directory := tmp_path / 'out')}",
        *flags,
        "--set=mode=none",
        "--set=steps=1",
    ]
    listing, visualization = (
        write_user_file(output_directory / "photos.txt"),
        write_user_file(output_directory / "masks.png"),
    )
    assert f"{visualization} already exists" in run_failing_cli(*argv)
    visualization.unlink()
    run_cli(*argv)
    first_content = visualization.read_bytes()
    shutil.rmtree(output_directory / "fusion")
    assert str(visualization) in run_cli(*argv, "--set=seed=1")
    assert visualization.read_bytes() != first_content
    write_user_file(visualization)
    assert str(visualization) not in run_cli(*argv, "--set=seed=1")
    assert listing.read_bytes() == visualization.read_bytes() == USER_CONTENT


def test_fit_resumes_on_legacy_shards(tiny_flags, images, run_cli, run_failing_cli, tmp_path, monkeypatch):
    """Earlier versions packed an animation as one sample, and skipped HEIC."""
    create_noise_image(40, 30, 5).save(
        images / "3.gif", save_all=True, append_images=[create_noise_image(40, 30, 6)]
    )
    records = [Record(x.stem, x.name, lambda x=x: (x.read_bytes(), {})) for x in sorted(images.iterdir())]
    with monkeypatch.context() as patch:
        patch.setattr(PillowDecoder, "count_frames", lambda _: 1)
        pack({"train": records}, tmp_path / "out/shards", source="folder", workers=1)
    (tmp_path / "out/photos.txt").write_text("0" * 64)
    pillow_heif.from_pillow(create_noise_image(40, 30)).save(images / "4.heic")
    flags = [f"--set={x[2:]}" for x in tiny_flags["fusion"] if not x.startswith(("--data", "--warm_start"))]
    argv = ["fit", images, f"--out={tmp_path / 'out'}", *flags, "--set=mode=none", "--set=steps=1"]
    assert "The model:" in run_cli(*argv)
    create_noise_image(40, 30, 7).save(
        images / "3.gif", save_all=True, append_images=[create_noise_image(40, 30, 6)]
    )
    assert "other images" in run_failing_cli(*argv)


def test_demo_rejects_user_visualization_and_shards(images, run_failing_cli, tmp_path):
    visualization = write_user_file(tmp_path / "masks.png")
    assert f"{visualization} already exists" in run_failing_cli("demo", f"--out={tmp_path}")
    visualization.unlink()
    pack(directory_source.list_splits(images), tmp_path / "shards", source="folder", workers=1)
    assert "has the source 'folder'" in run_failing_cli("demo", f"--out={tmp_path}")


@pytest.mark.parametrize("name", ["inputs.json", "config.yaml", "results.json", "masks.png"])
def test_new_run_rejects_user_file(name, tiny_flags, run_failing_cli, tmp_path):
    path = write_user_file(tmp_path / name)
    assert "is not an fg-dist run" in run_failing_cli(
        "train", "indicator", *tiny_flags["indicator"], f"--out={tmp_path}"
    )
    assert path.read_bytes() == USER_CONTENT


def test_run_restarts_over_own_inputs_file(tiny_flags, indicator_run, run_cli, tmp_path):
    shutil.copy(indicator_run / "inputs.json", tmp_path)
    run_cli("train", "indicator", *tiny_flags["indicator"], "--steps=1", f"--out={tmp_path}")
    assert json.loads((tmp_path / "results.json").read_text())["steps"] == 1


@pytest.mark.parametrize("name", ["results.json", "model.safetensors"])
def test_resumed_run_rejects_user_file(name, tiny_flags, indicator_run, shards, run_failing_cli, tmp_path):
    truncate_run(run := shutil.copytree(indicator_run, tmp_path / "run"), 5)
    path = write_user_file(run / name)
    flags = [*tiny_flags["indicator"], f"--data.val={shards / 'val'}", f"--out={run}"]
    assert str(path) in run_failing_cli("train", "indicator", *flags)
    assert path.read_bytes() == USER_CONTENT


def test_resumed_run_keeps_user_visualization(tiny_flags, indicator_run, run_cli, tmp_path):
    truncate_run(run := shutil.copytree(indicator_run, tmp_path / "run"), 5)
    path = write_user_file(run / "masks.png")
    run_cli("train", "indicator", *tiny_flags["indicator"], f"--out={run}")
    assert path.read_bytes() == USER_CONTENT and (run / "results.json").exists()
