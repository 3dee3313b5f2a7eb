"""`fg-dist shards` keeps the user's files, and a split's scores do not depend on how it was packed."""

import json
import os
import tarfile

import numpy as np
import pytest
from helpers import create_noise_image
from PIL import Image

from data_shards.images import find_images
from data_shards.reader import Split


def write_tars(directory, count):
    (directory / "tars").mkdir()
    for index in range(count):
        with tarfile.open(directory / f"tars/{index:05}.tar", "w") as tar:
            for suffix in ("jpg", "png"):
                create_noise_image(40, 30, index).save(path := directory / f"{index}.{suffix}")
                tar.add(path, path.name)
    return directory / "tars"


def write_user_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)
    return names


@pytest.fixture
def pack_arguments(tmp_path):
    """The command that packs four images with masks."""
    for name in ("in", "masks"):
        (tmp_path / name).mkdir()
    for index in range(4):
        create_noise_image(200, 150, index).save(tmp_path / f"in/{index}.jpg")
        Image.fromarray(np.tri(150, 200, dtype=np.uint8)).save(tmp_path / f"masks/{index}.png")
    return ["shards", "folder", tmp_path / "in", f"--masks={tmp_path / 'masks'}"]


def test_index_keeps_user_files(run_cli, tmp_path):
    directory = write_tars(tmp_path, 1)
    names = write_user_files(directory, "preview.jpg", ".manifest.json", ".indexing/notes.txt")
    for member in ("jpg", "jpg", "png"):
        (directory / "manifest.json").unlink(missing_ok=True)
        run_cli("shards", "index", directory, f"--photo={member}")
    assert tuple((directory / name).read_text() for name in names) == names
    assert sorted(path.name for path in directory.glob("preview-*")) == ["preview-1.jpg", "preview-2.jpg"]
    assert [path.name for path in (directory / ".indexing").iterdir()] == ["notes.txt"]
    assert [path.name for path in find_images(tmp_path)] == ["0.jpg", "0.png"]


def test_index_keeps_dangling_symbolic_links(run_cli, run_failing_cli, tmp_path):
    directory = write_tars(tmp_path, 1)
    for name in ("manifest.json", "preview.jpg"):
        (directory / name).symlink_to(tmp_path / name)
    assert "already exists" in run_failing_cli("shards", "index", directory, "--photo=jpg")
    (directory / "manifest.json").unlink()
    run_cli("shards", "index", directory, "--photo=jpg")
    assert not (tmp_path / "preview.jpg").exists()


def test_packing_removes_only_own_staged_files(run_cli, pack_arguments, tmp_path):
    staging = tmp_path / "out/.packing-train"
    names = write_user_files(staging, "notes.txt", "splits/val/notes.txt")
    write_user_files(staging / "splits", "train/preview.jpg", "train/000007.tar", "val/000000.tar")
    run_cli(*pack_arguments, tmp_path / "out")
    assert {x.relative_to(staging).as_posix() for x in staging.rglob("*") if x.is_file()} == set(names)
    assert (tmp_path / "out/train/preview.jpg").read_text() == "train/preview.jpg"
    assert not (tmp_path / "out/train/000007.tar").exists()


def test_index_lists_every_incomplete_tar(run_cli, run_failing_cli, tmp_path):
    directory = write_tars(tmp_path, 5)
    sizes = {"00001.tar": 2000, "00002.tar": 0, "00004.tar": 5000}
    for name, size in sizes.items():
        os.truncate(directory / name, size)
    error = run_failing_cli("shards", "index", directory, "--photo=jpg")
    assert "3 of the 5 tars" in error and ": 00001.tar, 00002.tar, 00004.tar. " in error
    assert "img2dataset" in error and "move them out" in error
    for name in sizes:
        (directory / name).rename(tmp_path / name)
    assert "2 images" in run_cli("shards", "index", directory, "--photo=jpg")


@pytest.mark.parametrize(("flags", "split"), [(["--val_share=0.5"], "val"), ([], "train")])
def test_max_side_leaves_scored_split_unchanged(flags, split, run_cli, pack_arguments, tmp_path):
    run_cli(*pack_arguments, tmp_path / "original", *flags)
    run_cli(*pack_arguments, tmp_path / "downscaled", *flags, "--max_side=64")
    assert Split(tmp_path / "downscaled" / split).manifest == Split(tmp_path / "original" / split).manifest


def test_downscaled_split_is_not_scored(
    run_cli, run_failing_cli, pack_arguments, fusion_run, caplog, tmp_path
):
    run_cli(*pack_arguments, tmp_path / "out", "--val_share=0.5", "--max_side=64", "--splits", "train")
    train = tmp_path / "out/train"
    assert Split(train)[0].photo().size == (64, 48)
    assert "--max_side downscaled 2 of its 2 images" in run_failing_cli("eval", fusion_run, "--data", train)

    manifest = json.loads((train / "manifest.json").read_text())
    del manifest["downscaled_count"]  # Earlier versions did not write this key.
    (train / "manifest.json").write_text(json.dumps(manifest))
    run_cli("eval", fusion_run, "--data", train)
    assert "was packed with --max_side, which changes its scores" in caplog.text
