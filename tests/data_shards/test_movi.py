import json

import numpy as np
import pytest
from PIL import Image
from tfrecord.writer import TFRecordWriter

from data_shards.images import encode_png
from data_shards.reader import Split
from data_shards.sources import movi, scenes
from fg_dist.cli import main
from fg_dist.utils.errors import InputError

VIDEOS = {"train": ["00000000", "00000001", "00000002"], "validation": ["00000003"]}


@pytest.fixture(scope="module")
def frames():
    """Twelve (image, instances) pairs at 128 px."""
    generated = [scenes.draw_scene(np.random.default_rng(seed)) for seed in range(12)]
    return [(image[:128, :128], instances[:128, :128]) for image, instances, _ in generated]


@pytest.fixture
def tfrecords(frames, tmp_path):
    (directory := tmp_path / "tfds/movi_c/128x128/1.0.0").mkdir(parents=True)
    images, masks = ([encode_png(x) for x in part] for part in zip(*frames, strict=True))
    for split, names in VIDEOS.items():
        files = [names[:2], names[2:]] if split == "train" else [names]
        for index, videos in enumerate(files):
            writer = TFRecordWriter(str(directory / f"movi_c-{split}.tfrecord-{index:05}-of-{len(files):05}"))
            for name in videos:
                content = {"metadata/video_name": name.encode(), "video": images, "segmentations": masks}
                writer.write({key: (value, "byte") for key, value in content.items()})
            writer.close()
    return directory


@pytest.fixture
def extracted_frames(frames, tmp_path):
    for split, names in VIDEOS.items():
        for name in names:
            (directory := tmp_path / "frames" / split / name).mkdir(parents=True)
            for index, (image, instances) in enumerate(frames):
                Image.fromarray(image).save(directory / f"{index:08}_image.png")
                for instance_id in range(25 if split != "train" else 0):
                    Image.fromarray(255 * (instances == instance_id).astype(np.uint8)).convert("RGB").save(
                        directory / f"{index:08}_mask_{instance_id:02}.png"
                    )
    return tmp_path / "frames"


def test_both_layouts_give_equal_samples(tfrecords, extracted_frames, frames, tmp_path):
    train_names = []
    for index, source in enumerate([tmp_path / "tfds", extracted_frames]):
        main(["shards", "movi", str(source), str(tmp_path / str(index))])
        train, val = (Split(tmp_path / str(index) / name) for name in ("train", "val"))
        train_names.append([sample.name for sample in train.read(range(len(train)))])
        for sample in val.read(range(12)):
            image, instances = frames[int(sample.name[-2:])]
            assert np.array_equal(sample.photo(), image)
            assert np.array_equal(sample.labels().instances, instances)
    assert train_names[0] == train_names[1]
    assert [name[:8] for name in train_names[0]] == [name for name in VIDEOS["train"] for _ in range(9)]
    assert len({tuple(name[9:] for name in train_names[0][i : i + 9]) for i in (0, 9, 18)}) > 1


def test_movi_is_scored_at_128_px_without_classes(tfrecords, frames, fusion_run, tmp_path, capsys):
    main(["shards", "movi", str(tfrecords), str(tmp_path / "shards"), "--splits", "val"])
    (tmp_path / "maps/00000003").mkdir(parents=True)
    for index, (_, instances) in enumerate(frames):
        Image.fromarray(instances).save(tmp_path / f"maps/00000003/{index:08}.png")
    for subcommand, input_path in [("eval", fusion_run), ("score", tmp_path / "maps")]:
        capsys.readouterr()
        main([subcommand, str(input_path), f"--data={tmp_path / 'shards/val'}", "--json"])
        report = json.loads(capsys.readouterr().out)
        assert (report["images"], report["label_size"], report["mbo_c"]) == (12, 128, None)
    assert report["mbo_i"] == 100


def test_incomplete_download_is_rejected(tfrecords):
    first, second = sorted(tfrecords.glob("*train*"))
    content = first.read_bytes()
    for corrupt_content in (content[:-3000], content[:5], b"", b"<html>Access denied</html>"):
        first.write_bytes(corrupt_content)
        with pytest.raises(InputError, match=first.name):
            movi.list_splits(tfrecords)
    second.unlink()
    with pytest.raises(InputError, match="1 of the 2 files of the split 'train'"):
        movi.list_splits(tfrecords)


def test_unknown_layout_is_rejected(tmp_path):
    with pytest.raises(InputError, match="neither"):
        movi.list_splits(tmp_path)


def test_complete_split_packs_beside_incomplete_one(tfrecords, run_cli, tmp_path):
    next(tfrecords.glob("*train*00001-of*")).unlink()
    assert "12 images" in run_cli("shards", "movi", tfrecords, tmp_path / "out", "--splits", "val")
