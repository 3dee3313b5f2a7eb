"""Commands resume after an interruption, and never read their own outputs as input."""

import errno
import fcntl
import os
import shutil
import signal
import sys

import pytest
import yaml
from helpers import (
    create_noise_image,
    load_results,
    snapshot_files,
    start_process,
    train,
    truncate_run,
    wait_until,
)

from data_shards.images import find_images
from data_shards.reader import Split
from fg_dist.inference.segmenter import Segmenter
from fg_dist.utils import locks
from fg_dist.utils.errors import InputError


@pytest.fixture
def images(tmp_path):
    (directory := tmp_path / "images").mkdir()
    for index in range(40):
        create_noise_image(40, 30, index).save(directory / f"{index:02}.jpg")
    return directory


def read_tree(directory):
    return {x.relative_to(directory): x.read_bytes() for x in directory.rglob("*") if x.is_file()}


def test_outputs_are_excluded_from_input_images(indicator_run, images, run_cli):
    before = find_images(images)
    run_cli("segment", indicator_run, images, f"--out={images / 'masks'}", "--foreground")
    run_cli("shards", "folder", images, images / "shards")
    shutil.copytree(indicator_run, images / "run", ignore=shutil.ignore_patterns("*.safetensors"))
    run_cli("report", indicator_run, f"--out={images / 'report'}")
    assert len(list(images.rglob("*.png"))) == 84 and find_images(images) == before
    assert "40 image(s)" in run_cli("segment", indicator_run, images, f"--out={images}")
    assert find_images(images) == before and len(find_images(images / "labels")) == 40


def test_interrupted_segment_resumes(indicator_run, images, run_cli, run_failing_cli, tmp_path, monkeypatch):
    argv, stream, written = (
        ["segment", indicator_run, images, "--coco", "--slots"],
        Segmenter.segment_stream,
        [],
    )

    def interrupt_stream(*args, **options):
        for result in stream(*args, **options):
            if written.append(result) or len(written) == 26:
                raise KeyboardInterrupt
            yield result

    monkeypatch.setattr(Segmenter, "segment_stream", interrupt_stream)
    with pytest.raises(SystemExit, match="130"):
        run_cli(*argv, out_flag := f"--out={tmp_path / 'out'}")
    assert "another model or options" in run_failing_cli(*argv, out_flag, "--refine=none")
    assert "other images" in run_failing_cli(
        "segment", indicator_run, images / "39.jpg", "--coco", "--slots", out_flag
    )
    create_noise_image(20, 50).save(images / "03.jpg")
    os.utime(images / "04.jpg")
    assert "40 image(s)" in run_cli(*argv, out_flag)
    assert [entry.name for entry in written[26:]] == ["03", *map(str, range(25, 40))]

    run_cli(*argv, f"--out={tmp_path / 'uninterrupted'}")
    resumed, uninterrupted = read_tree(tmp_path / "out"), read_tree(tmp_path / "uninterrupted")
    assert resumed.keys() == uninterrupted.keys()
    assert all(resumed[x] == uninterrupted[x] for x in resumed if x.suffix in (".png", ".json"))
    assert "already exists" in run_failing_cli(*argv, out_flag)


def test_fit_resumes_after_touch_but_not_after_edit(short_flags, images, run_cli, run_failing_cli, tmp_path):
    (images / "broken.jpg").write_bytes(b"not an image")
    flags = [f"--set={x[2:]}" for x in short_flags["indicator"] if not x.startswith("--data.train")]
    argv = ["fit", images, f"--out={tmp_path / 'out'}", *flags, "--set=checkpoint_every=2"]
    run_cli(*argv)
    indicator = snapshot_files(tmp_path / "out/indicator")
    truncate_run(tmp_path / "out/fusion", 2)
    for path in images.iterdir():
        path.touch()
    run_cli(*argv)
    assert load_results(tmp_path / "out/fusion") and snapshot_files(tmp_path / "out/indicator") == indicator
    create_noise_image(40, 30, 99).save(images / "00.jpg")
    assert "other images" in run_failing_cli(*argv)
    for name in ("out", "data.train"):
        assert f"{name} cannot be set" in run_failing_cli(*argv, f"--set={name}=elsewhere")


def test_train_val_overlap_is_reported(short_flags, shards, run_cli, tmp_path):
    train_samples, val_samples = Split(shards / "train").read(range(3)), Split(shards / "val").read(range(2))
    for index, sample in enumerate([*train_samples, *val_samples]):
        for directory, member in [("images", "jpg"), ("masks", "instances.png")]:
            (tmp_path / directory).mkdir(exist_ok=True)
            (tmp_path / directory / f"{index}.{member[-3:]}").write_bytes(sample.members[member])
    run_cli("shards", "folder", tmp_path / "images", tmp_path / "mixed", f"--masks={tmp_path / 'masks'}")
    mixed = tmp_path / "mixed/train"
    # The indicator trained on three of the images, and the host trains on the other two.
    data_flags = [f"--data.train={shards / 'val'}", f"--data.val={mixed}"]
    fused = train("fusion", tmp_path / "runs/fused", *short_flags["fusion"], *data_flags)
    assert load_results(fused)["val"]["images_trained_on"] == 5
    indicator = yaml.safe_load((fused / "config.yaml").read_text())["indicator"]
    assert "3 of the scored images were trained on" in run_cli("eval", indicator, f"--data={mixed}")
    assert "trained on" not in run_cli("eval", indicator, f"--data={shards / 'val'}")

    shutil.copytree(fused, tmp_path / "runs/fused copy")
    run_cli("report", tmp_path / "runs", f"--out={tmp_path / 'report'}")
    header, row = (x.split(",") for x in (tmp_path / "report/1-summary.csv").read_text().splitlines())
    cells = dict(zip(header, row, strict=True))
    assert cells["Seeds"] == "1" and "5 of the scored images were trained on" in cells["Notes"]
    assert float(cells["FG IoU"]) == load_results(fused)["val"]["fg_iou"] != float(cells["Raw FG IoU"])


def test_other_host_sections_are_ignored_on_resume(short_flags, tmp_path):
    run = train("fusion", tmp_path, *short_flags["fusion"], "--checkpoint_every=2")
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert "dinosaur" in config and "spot" not in config
    (run / "config.yaml").write_text(yaml.safe_dump(config | {"spot": {"depth": 1}}))
    truncate_run(run, 2)
    assert load_results(train("fusion", run, *short_flags["fusion"], "--spot.depth=2"))["steps"] == 3


LEASE_HOLDER_SCRIPT = """
import errno, fcntl, sys, time
from pathlib import Path
from fg_dist.utils import locks
def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, locks.LEASE_SECONDS = flock, 2.0
with locks.acquire_lock(Path(sys.argv[1])):
    print("held", flush=True)
    time.sleep(600)
"""


def test_lease_lock_expires_without_flock(short_flags, tmp_path, monkeypatch):
    def fail_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    with start_process([sys.executable, "-c", LEASE_HOLDER_SCRIPT, tmp_path / ".lock"]) as holder:
        wait_until(lambda: "held" in holder.output())
        with pytest.raises(InputError, match=r"another job .* holds .*\.lock\.lease"):
            train("indicator", tmp_path, *short_flags["indicator"])
        holder.send_signal(signal.SIGSTOP)  # Like a job on another node, the process is never seen to exit.
        assert load_results(train("indicator", tmp_path, *short_flags["indicator"]))["steps"] == 3
