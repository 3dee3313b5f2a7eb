import errno
import logging
import shutil
import signal
import sys
from dataclasses import replace
from functools import partial

import pytest
from helpers import (
    ROOT,
    assert_same_state,
    build_launch_command,
    get_engine_flags,
    load_metrics,
    run_process,
    snapshot_files,
    start_process,
    train,
    wait_until,
)
from safetensors.torch import load_file, save_file

from data_shards import writer
from data_shards.reader import verify_splits
from data_shards.sources import scenes
from data_shards.writer import pack
from fg_dist.layers.backbone import Backbone
from fg_dist.training.cache import samples as sample_cache
from fg_dist.training.cache.disk import DiskTier
from fg_dist.utils.errors import InputError

SGD_FLAGS = ["--optimizer.name=sgd", "--optimizer.lr=0.02", "--cache_gib=0"]


@pytest.fixture
def train_with_cache(tiny_flags, tmp_path, monkeypatch, caplog):
    """A function that trains an unfused host with a shared three-shard cache, and returns (run, log)."""
    monkeypatch.setattr(DiskTier, "images_per_shard", 8)
    caplog.set_level(logging.INFO)

    def train_with_cache(name, *extra_flags):
        caplog.clear()
        cache_flags = ["--mode=none", "--token_cache=always", f"--token_folder={tmp_path / 'tokens'}"]
        return train(
            "fusion", tmp_path / name, *tiny_flags["fusion"], *SGD_FLAGS, *cache_flags, *extra_flags
        ), caplog.text

    return train_with_cache


@pytest.mark.slow
@pytest.mark.parametrize("flip", ["true", "false"])
def test_token_cache_preserves_weights(flip, stage_flags, tmp_path, monkeypatch):
    flags = [*stage_flags["fusion"], *SGD_FLAGS, f"--view.flip={flip}", "--steps=10"]
    expected = train("fusion", tmp_path / "uncached", *flags, "--token_cache=never")
    batch_sizes, trunk = [], Backbone.forward_trunk
    monkeypatch.setattr(
        Backbone,
        "forward_trunk",
        lambda self, x, *depth, **options: batch_sizes.append(len(x)) or trunk(self, x, *depth, **options),
    )
    cached = train("fusion", tmp_path / "cached", *flags)
    assert_same_state(cached, expected, atol=1e-5)
    assert (
        sum(batch_sizes) == (40 if flip == "true" else 20) + 20 + 2 * 2
    )  # Plus the probe images and two visualizations.
    assert not (cached / "tokens").exists()


def test_cache_is_shared_and_repaired(train_with_cache, tmp_path):
    first, log = train_with_cache("first")
    (directory,) = (tmp_path / "tokens").iterdir()
    assert f"writing {40 * 17 * 64 * 4 / 2**20:.1f} MiB in {directory}" in log
    assert verify_splits(directory)[str(directory)].samples == 40
    before = snapshot_files(directory)
    assert "complete" in train_with_cache("other seed", "--seed=1")[1]
    assert all(snapshot_files(directory)[path] == before[path] for path in directory.glob("*.tar"))

    (directory / "000000.tar").write_bytes(b"truncated")
    content = bytearray((directory / "000001.tar").read_bytes())
    content[5000::5000] = bytes(len(content[5000::5000]))
    (directory / "000001.tar").write_bytes(content)
    with pytest.raises(InputError, match=r"000001\.tar was altered"):
        train_with_cache("repaired")
    assert_same_state(train_with_cache("repaired")[0], first)


def test_cache_key_covers_weights_preprocessing_and_data(train_with_cache, tiny_vit, shards, tmp_path):
    weights = load_file(tiny_vit)
    weights["blocks.0.norm1.bias"][0] += 1
    save_file(weights, tmp_path / "other.safetensors")
    changes = [
        *(
            "--seed=0",
            f"--backbone.weights={tmp_path / 'other.safetensors'}",
            f"--data.train={shards / 'val'}",
        ),
        *("--image_size=32", "--view.resize=bicubic", "--view.flip=false"),
    ]
    for cache_count, change in enumerate(changes, 1):
        assert "writing" in train_with_cache(str(cache_count), "--steps=1", change)[1]
        assert len(list((tmp_path / "tokens").iterdir())) == cache_count


def test_auto_mode_skips_unusable_cache(train_with_cache, tmp_path, monkeypatch):
    train_with_cache("short", "--token_cache=auto")
    train_with_cache("random", "--token_cache=auto", "--steps=10", "--view.crop=random")
    with pytest.raises(InputError, match="random crops cannot be cached"):
        train_with_cache("rejected", "--view.crop=random")
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**5))
    assert "Training from the images" in train_with_cache("full", "--token_cache=auto", "--steps=10")[1]
    with pytest.raises(InputError, match=r"needs 0\.2 MiB"):
        train_with_cache("required")
    assert not (tmp_path / "tokens").exists()


def test_quota_error_falls_back_and_keeps_shared_cache(train_with_cache, tmp_path, monkeypatch):
    def write_shard(samples, path):
        if path.name == "000001.tar":
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return writer.write_shard(samples, path)

    with monkeypatch.context() as patch:
        patch.setattr(sample_cache, "write_shard", write_shard)
        run_directory, log = train_with_cache("run", "--token_cache=auto", "--steps=10")
    assert "Disk quota exceeded" in log
    assert len(load_metrics(run_directory)) == 10
    assert [path.name for path in tmp_path.glob("tokens/*/*.tar")] == ["000000.tar"]

    train_with_cache("another")
    before = snapshot_files(tmp_path / "tokens")
    monkeypatch.setattr(sample_cache, "write_atomically", lambda _: write_shard([], tmp_path / "000001.tar"))
    train_with_cache("reader")
    assert snapshot_files(tmp_path / "tokens") == before


@pytest.mark.slow
def test_interrupted_cache_is_completed_by_two_ranks(tiny_flags, tmp_path):
    records = scenes.splits(train=8)["train"]
    contents = [x.read() for x in records]
    repeated_records = [
        replace(records[0], name=str(i), read=partial(contents.__getitem__, i % 8)) for i in range(1200)
    ]
    pack({"train": repeated_records}, tmp_path, source="scenes", workers=1)
    flags = [
        *tiny_flags["fusion"],
        *SGD_FLAGS,
        "--mode=none",
        f"--data.train={tmp_path / 'train'}",
        "--image_size=16",
    ]
    cached_flags = [
        *flags,
        "--token_cache=always",
        f"--out={tmp_path / 'run'}",
        f"--token_folder={tmp_path / 'tokens'}",
    ]

    with start_process([sys.executable, ROOT / "launch/fusion.py", *cached_flags]) as process:
        wait_until(lambda: list(tmp_path.glob("tokens/*/*.lock")))
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 75
    before = {path: x for path, x in snapshot_files(tmp_path / "tokens").items() if path.suffix == ".tar"}
    assert 1 <= len(before) <= 3 and not load_metrics(tmp_path / "run")

    run_process(
        build_launch_command("fusion", *cached_flags, "--workers=1", launcher=get_engine_flags("ddp"))
    )
    assert before.items() <= snapshot_files(tmp_path / "tokens").items()
    assert_same_state(tmp_path / "run", train("fusion", tmp_path / "uncached", *flags), atol=1e-5)
