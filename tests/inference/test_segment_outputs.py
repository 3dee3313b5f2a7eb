"""`fg-dist segment` replaces only its own files, verifies them on resume, and isolates failures."""

import errno
import json
import shutil

import numpy as np
import pytest
from helpers import create_noise_image
from PIL import Image

import fg_dist
from fg_dist.inference import input_frames
from fg_dist.inference.segmenter import Segmenter
from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import OutputDirectory

USER_CONTENT = b"the user's content"


@pytest.fixture
def images(tmp_path):
    (directory := tmp_path / "images").mkdir()
    for index in range(4):
        create_noise_image(40, 30, index).save(directory / f"{index}.jpg")
    return directory


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def segment_argv(fusion_run, images, output_directory):
    return ["segment", fusion_run, images, f"--out={output_directory}"]


@pytest.fixture
def run_interrupted(run_cli, monkeypatch):
    """A function that runs a command, and interrupts it after `image_count` images."""
    stream = Segmenter.segment_stream

    def run_and_interrupt(*arguments, image_count):
        def interrupt_stream(self, sources, *others, **options):
            yield from stream(self, list(sources)[:image_count], *others, **options)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(Segmenter, "segment_stream", interrupt_stream)
            with pytest.raises(SystemExit, match="130"):
                run_cli(*arguments)

    return run_and_interrupt


def read_tree(directory):
    return {str(x.relative_to(directory)): x.read_bytes() for x in directory.rglob("*") if x.is_file()}


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def save_stack(path, frame_count, first_seed=0):
    first, *others = (create_noise_image(40, 30, first_seed + index) for index in range(frame_count))
    first.save(path, save_all=True, append_images=others)


@pytest.mark.parametrize("image_count", [0, 2])
@pytest.mark.parametrize("name", ["coco.json", "coco_results.json", "labels/3.png", "overlays/3.jpg"])
def test_file_added_between_runs_is_kept(
    name, image_count, segment_argv, output_directory, run_interrupted, run_failing_cli
):
    run_interrupted(*segment_argv, *(["--coco"] if image_count else []), image_count=image_count)
    (path := output_directory / name).parent.mkdir(exist_ok=True)
    path.write_bytes(USER_CONTENT)
    assert "already exists" in run_failing_cli(*segment_argv, "--coco")
    assert path.read_bytes() == USER_CONTENT


def test_edited_output_fails_only_its_image(
    segment_argv, output_directory, run_interrupted, run_cli, run_failing_cli
):
    run_interrupted(*segment_argv, "--coco", image_count=2)
    (output_directory / "labels/0.png").write_bytes(USER_CONTENT)
    (output_directory / "labels/notes.txt").write_bytes(USER_CONTENT)
    assert "3 image(s) were written and 1 failed" in run_failing_cli(*segment_argv, "--coco")
    assert [x["id"] for x in json.loads((output_directory / "coco.json").read_text())["images"]] == [1, 2, 3]
    assert (output_directory / "labels/0.png").rename(
        output_directory / "edited.png"
    ).read_bytes() == USER_CONTENT
    assert "4 image(s)" in run_cli(*segment_argv, "--coco")
    assert [x["id"] for x in json.loads((output_directory / "coco.json").read_text())["images"]] == [
        0,
        1,
        2,
        3,
    ]
    assert (output_directory / "labels/notes.txt").read_bytes() == USER_CONTENT


@pytest.mark.parametrize("corruption", ["directory removed", "file removed", "truncated", "progress log"])
def test_resume_restores_corrupt_outputs(
    corruption, segment_argv, output_directory, run_interrupted, run_cli, tmp_path
):
    output_flags = ["--coco", "--slots", "--foreground"]
    run_interrupted(*segment_argv, *output_flags, image_count=3)
    if corruption == "directory removed":
        shutil.rmtree(output_directory / "overlays")
    elif corruption == "file removed":
        (output_directory / "slots/1.npy").unlink()
    else:
        path = output_directory / ("labels/2.png" if corruption == "truncated" else ".segmenting")
        path.write_bytes(path.read_bytes()[:-20])
    assert "4 image(s)" in run_cli(*segment_argv, *output_flags)
    run_cli(*segment_argv, *output_flags, f"--out={tmp_path / 'expected'}")
    assert read_tree(output_directory) == read_tree(tmp_path / "expected")


def test_outputs_among_inputs_are_skipped_on_resume(segment_argv, images, run_interrupted, run_cli):
    run_interrupted(*segment_argv, f"--out={images}", image_count=2)
    shutil.rmtree(images / "overlays")
    assert "4 image(s)" in run_cli(*segment_argv, f"--out={images}")


def test_stale_outputs_are_removed_on_resume(
    segment_argv, images, output_directory, run_interrupted, run_cli
):
    save_stack(images / "4.tif", 3)
    run_interrupted(*segment_argv, image_count=7)
    save_stack(images / "4.tif", 2, first_seed=9)
    (images / "1.jpg").write_bytes(b"truncated")
    assert "5 image(s)" in run_cli(*segment_argv)
    assert list_names(output_directory / "labels") == [
        "0.png",
        "2.png",
        "3.png",
        "4.frame0000.png",
        "4.frame0001.png",
    ]


@pytest.mark.parametrize(("size", "overlay_size"), [((66_000, 4), (65_500, 4)), ((1, 70_000), (1, 65_500))])
def test_image_beyond_jpeg_limit_is_segmented(
    size, overlay_size, segment_argv, images, output_directory, run_cli
):
    create_noise_image(*size).save(images / "0-long.png")
    assert "5 image(s)" in run_cli(*segment_argv)
    with (
        Image.open(output_directory / "labels/0-long.png") as labels,
        Image.open(output_directory / "overlays/0-long.jpg") as overlay,
    ):
        assert (labels.size, overlay.size) == (size, overlay_size)


def test_unwritable_output_fails_only_its_image(segment_argv, images, output_directory, run_failing_cli):
    save_stack(path := images / f"0{'x' * 245}.gif", 2)  # The frames' names exceed 255 bytes.
    message = run_failing_cli(*segment_argv)
    assert "4 image(s) were written and 2 failed" in message and f"frame 0 of {path}" in message
    assert list_names(output_directory / "overlays") == [f"{index}.jpg" for index in range(4)]


def test_full_disk_stops_command(segment_argv, run_failing_cli, monkeypatch):
    def fail_write(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(OutputDirectory, "write_files", fail_write)
    assert run_failing_cli(*segment_argv).startswith(
        f"error: Cannot write the outputs of {segment_argv[2] / '0.jpg'}"
    )


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_every_frame_is_segmented_after_resume(
    suffix, segment_argv, fusion_run, images, output_directory, run_interrupted, run_cli
):
    save_stack(path := images / f"stack.{suffix}", 3)
    run_interrupted(*segment_argv, image_count=6)
    (output_directory / "labels/stack.frame0000.png").unlink()
    assert "7 image(s)" in run_cli(*segment_argv)
    segmenter = fg_dist.load(fusion_run)
    with Image.open(path) as stack:
        for index in range(3):
            stack.seek(index)
            (expected,) = segmenter.segment(np.asarray(stack.convert("RGB")))
            assert np.array_equal(
                Image.open(output_directory / f"labels/stack.frame{index:04}.png"), expected.labels
            )


def test_only_unreadable_frame_is_skipped(
    segment_argv, images, output_directory, run_cli, monkeypatch, caplog
):
    read_frames = input_frames.read_frames

    def fail_second_frame(source, name, *, start_index):
        for index, image in enumerate(read_frames(source, name, start_index=start_index), start_index):
            if index == 1:
                raise InputError(f"{name} cannot be read")
            yield image

    monkeypatch.setattr(input_frames, "read_frames", fail_second_frame)
    save_stack(images / "stack.tif", 3)
    assert "6 image(s)" in run_cli(*segment_argv)
    assert list_names(output_directory / "labels")[4:] == ["stack.frame0000.png", "stack.frame0002.png"]
    assert f"frame 1: {images / 'stack.tif'} cannot be read" in caplog.text


def test_frame_outputs_do_not_collide_with_file_outputs(segment_argv, images, output_directory, run_cli):
    save_stack(images / "stack.tif", 2)
    create_noise_image(9, 9).save(images / "stack.frame0001.png")
    run_cli(*segment_argv)
    expected = ["stack.frame0001.png", "stack.tif.frame0000.png", "stack.tif.frame0001.png"]
    assert list_names(output_directory / "labels")[4:] == expected
