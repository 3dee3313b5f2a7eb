"""`fit`, `segment`, `export` and the installed wheel."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import (
    ROOT,
    build_config,
    create_noise_image,
    get_engine_flags,
    load_results,
    run_process,
    snapshot_files,
)
from PIL import Image
from pycocotools.coco import COCO

import fg_dist
from fg_dist.utils.errors import InputError


def test_fit_handles_irregular_images_and_resumes(run_cli, run_failing_cli, tiny_flags, tmp_path):
    (images := tmp_path / "my images/é").mkdir(parents=True)
    for index, name in enumerate(["a.JPG", "b.webp", os.fsdecode(b"caf\xe9.png")]):
        create_noise_image(1 + 40 * index, 30).save(images / name)
    (images / "broken.jpg").write_text("not an image")
    flags = [f"--set={x[2:]}" for x in tiny_flags["indicator"] if not x.startswith(("--data", "--preset"))]
    flags.append("--set=allow_collapsed_indicator=true")
    argv = ["fit", images.parent, f"--out={(output_directory := tmp_path / 'out')}", *flags, "--set=steps=2"]
    assert str(output_directory / "masks.png") in run_cli(*argv)
    before = snapshot_files(output_directory / "indicator")
    shutil.rmtree(output_directory / "fusion")
    run_cli(*argv)
    assert (
        snapshot_files(output_directory / "indicator") == before
        and load_results(output_directory / "fusion")["steps"] == 2
    )
    assert "3 image(s)" in run_cli(
        "segment", output_directory / "fusion", images, f"--out={tmp_path / 'masks'}", "--coco"
    )

    assert "did you mean 'seed'" in run_failing_cli(*argv, "--set=sed=1")
    assert "must not be inside" in run_failing_cli("fit", images, f"--out={images / 'out'}")
    create_noise_image(9, 9).save(images / "new.png")
    assert "other images" in run_failing_cli(*argv)


@pytest.mark.parametrize("stage", ["indicator", "fusion"])
@pytest.mark.parametrize("image_count", [200, 2_000_000])
def test_fast_schedule_scales_with_image_count(stage, image_count):
    config = build_config(stage, "--preset=fast", *(["--host=dinosaur"] if stage == "fusion" else []))
    steps = config.compute_total_steps(image_count)
    assert steps >= 600 and steps * config.batch_size >= 5 * image_count
    assert 10 <= config.optimizer.compute_warmup_steps(steps) <= steps / 20
    assert config.optimizer.compute_lr(steps - 1, steps) < config.optimizer.lr / 100


def test_segment_writes_optional_outputs(run_cli, fusion_run, tmp_path):
    create_noise_image(90, 50).save(image := tmp_path / "a.png")
    run_cli("segment", fusion_run, image, f"--out={tmp_path}", "--foreground", "--slots", "--coco")
    (expected,) = fg_dist.load(fusion_run).segment(image)
    assert np.array_equal(Image.open(tmp_path / "foreground/a.png"), expected.foreground)
    assert np.array_equal(np.load(tmp_path / "slots/a.npy"), expected.slots)
    coco = COCO(tmp_path / "coco.json")
    assert [x["file_name"] for x in coco.imgs.values()] == ["a.png"]
    assert np.array_equal(
        sum(x["label_index"] * coco.annToMask(x) for x in coco.anns.values()), expected.labels
    )


def test_all_input_types_give_equal_masks(fusion_run):
    segmenter, image = fg_dist.load(fusion_run), create_noise_image(40, 30)
    array = np.array(image)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    (expected,) = segmenter.segment(image)
    for variant in (array, array / 255, array[None], [array], tensor, tensor[None] / 255):
        assert np.array_equal(*(x.labels for x in (expected, *segmenter.segment(variant))))
    for invalid, message in [(tensor.numpy(), "channels"), (tensor.float(), "from 0 to 1")]:
        with pytest.raises(InputError, match=message):
            segmenter.segment(invalid)


def test_stream_is_ordered_with_bounded_prefetch(fusion_run):
    segmenter, started_widths = fg_dist.load(fusion_run, device="cpu"), []

    def read_image(width):
        started_widths.append(width)
        return create_noise_image(width, 9) if width % 10 else None

    stream = segmenter.segment_stream(
        range(1, 60), read_image, lambda *args: args[2].labels.shape[1], refine="none"
    )
    assert next(stream) == 1 and len(started_widths) <= 20
    assert list(stream) == [width for width in range(2, 60) if width % 10]


def test_export_loads_by_hub_name_without_local_paths(run_cli, fusion_run, tmp_path, monkeypatch):
    # Export into the layout of the hub's cache.
    repository, commit = tmp_path / "hub/models--lab--objects", "0" * 40
    run_cli("export", fusion_run, f"--out={(output_directory := repository / 'snapshots' / commit)}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    card = (output_directory / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "fg-dist"
    assert f"{load_results(fusion_run)['val']['mbo_i']:.1f}" in card and "optimizer.lr" in card
    assert json.loads((output_directory / "config.json").read_text())["stage"] == "fusion"
    assert not any(
        str(fusion_run.parent).encode() in file.read_bytes() for file in output_directory.iterdir()
    )

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    expected, actual = (
        fg_dist.load(x).segment(create_noise_image(40, 30))[0].labels for x in (fusion_run, "lab/objects")
    )
    assert np.array_equal(expected, actual)
    with pytest.raises(InputError, match="not a local directory"):
        fg_dist.load("lab/nothing")

    (repository / "refs/main").rename(repository / "refs/v1")
    assert fg_dist.load("lab/objects", revision="v1").run == output_directory
    assert build_config("fusion", "--init_from=lab/objects@v1").init_from == str(output_directory)
    with pytest.raises(InputError, match="is local"):
        fg_dist.load(fusion_run, revision="v1")


@pytest.mark.slow
def test_wheel_trains_outside_checkout(tiny_flags, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "shards", "build")
    )
    run_process(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-build-isolation",
            f"--target={site}",
            source,
        ]
    )
    run_options = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    run_process([sys.executable, "-m", "fg_dist", "launchers", "launch"], **run_options)
    assert (site / "fg_dist/experiments/report/page.html").exists() and (
        tmp_path / "launch/slurm/train.sbatch"
    ).exists()
    launcher = [Path(sys.executable).with_name("accelerate-launch"), "--config_file=launch/engines/ddp.yaml"]
    trainer_argv = ["launch/indicator.py", *tiny_flags["indicator"], "--steps=1", "--out=run"]
    assert (
        "2 process(es)"
        in run_process([*launcher, *get_engine_flags("ddp")[1:], *trainer_argv], **run_options).stderr
    )
    assert (
        str(site)
        in run_process(
            [sys.executable, "-c", "import fg_dist; print(fg_dist.__file__)"], **run_options
        ).stdout
    )
