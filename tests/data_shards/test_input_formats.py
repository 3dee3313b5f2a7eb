"""Variants of image, mask, annotation and tar files."""

import io
import json
import os
import shutil
import struct
import tarfile
import tracemalloc
import zlib
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from helpers import create_noise_image, create_orientation_exif, snapshot_files
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from pycocotools import mask as rle

from data_shards.images import encode_png, find_images, read_rgb_image, to_upright_rgb
from data_shards.labels import BOX
from data_shards.manifest import find_splits
from data_shards.order import BatchPartition
from data_shards.reader import Split, verify_splits
from data_shards.sources import coco, directory_source
from data_shards.stream import Stream
from data_shards.writer import pack
from fg_dist.transforms.geometry import crop_square_image, crop_square_labels
from fg_dist.utils.errors import InputError

FILE_NAMES = st.text(st.sampled_from("aB1 .é名'$-"), min_size=1, max_size=6).map("x{}".format)


def save_image(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or create_noise_image(12, 8, zlib.crc32(os.fsencode(path.name)))).save(path, **options)


@given(
    st.sets(
        st.tuples(
            st.sampled_from(["", "a/", "a/b.c/"]), FILE_NAMES, st.sampled_from([".png", ".JPG", ".tif"])
        ),
        min_size=1,
        max_size=7,
    ),
    st.integers(1, 4),
)
def test_epoch_streams_each_packed_image_once(tmp_path_factory, files, shard_size):
    root, paths = tmp_path_factory.mktemp("images"), sorted(set(map("".join, files)))
    for path in (*paths, "._x.png", "@eaDir/x.png"):
        save_image(root / "in" / path)
    pack(directory_source.list_splits(root / "in"), root, source="folder", shard_size=shard_size, workers=1)

    def describe_sample(sample, _):
        return {"path": sample.meta["path"], "name": sample.name, "pixels": np.array(sample.photo())}

    stream = Stream(Split(root / "train"), describe_sample, BatchPartition(len(paths), len(paths)), seed=0)
    ((batch,),) = stream.load_steps(range(1), workers=0)
    assert sorted(batch["path"]) == paths and len(set(batch["name"])) == len(paths)
    for path, pixels in zip(batch["path"], batch["pixels"], strict=True):
        assert np.array_equal(pixels, read_rgb_image(root / "in" / path, path))


REPLACEMENT_VALUES = [None, -1, 0, 2.5, 10**20, "x", "../x", [], {}, [None], True]
SHARD_FIELDS = ["file", "samples", "labelled", "size", "sha256", "offsets", "crc32"]
# Maps the path of a manifest value to the replacements with which the split is still readable.
VALID_REPLACEMENTS = {
    "format_version": [True],
    "samples": [],
    "source": ["x", "../x"],
    "shards": [],
    "photos": [[], {}],
    "downscaled_count": REPLACEMENT_VALUES,
    **{f"shards/0/{name}": [0] if name == "labelled" else [] for name in SHARD_FIELDS},
    **{f"shards/1/offsets/{index}": [] if index else [0] for index in range(9)},
}


@pytest.mark.parametrize("path", VALID_REPLACEMENTS)
def test_manifest_accepts_exactly_the_valid_values(path, shards, tmp_path):
    directory = shutil.copytree(shards / "train", tmp_path / "train")
    content = container = json.loads((directory / "manifest.json").read_text())
    *parent_keys, key = (int(x) if x.isdigit() else x for x in path.split("/"))
    for parent_key in parent_keys:
        container = container[parent_key]
    accepted = []
    for value in REPLACEMENT_VALUES:
        container[key] = value
        (directory / "manifest.json").write_text(json.dumps(content))
        with suppress(InputError):
            assert [x.name for x in Split(directory).read(range(20))] == [f"train-{i:05}" for i in range(20)]
            accepted.append(value)
    assert accepted == VALID_REPLACEMENTS[path]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [9_000, 12_000, 60_000])
def test_excess_pixels_are_rejected_from_header(size):
    small = encode_png(np.zeros((1, 1), np.uint8))
    header = b"IHDR" + struct.pack(">II", size, size) + small[24:29]
    with pytest.raises(InputError, match="more than 80 megapixels"):
        read_rgb_image(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:], "huge.png")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(suffix, orientation, tmp_path):
    save_image(path := tmp_path / f"a.{suffix}", exif=create_orientation_exif(orientation))
    image = read_rgb_image(path, path)
    assert np.array_equal(image, ImageOps.exif_transpose(Image.open(path)))
    assert np.array_equal(image, to_upright_rgb(image.copy()))


@pytest.mark.parametrize(("orientation", "size"), [(6, (8, 12)), (0, (12, 8)), (77, (12, 8))])
def test_malformed_exif_is_tolerated(orientation, size, tmp_path):
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 3, b"72")
    tags = struct.pack("<IHHHII", 8, 2, 274, 3, 1, orientation) + resolution_as_text
    save_image(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0" + tags + bytes(4))
    pack(directory_source.list_splits(tmp_path), tmp_path / "out", source="folder")
    assert Split(tmp_path / "out/train")[0].photo().size == size


def test_symlinked_directories_are_listed_once(tmp_path, caplog):
    for path in ("in/local/a.png", "elsewhere/deep/b.png", "beside.png"):
        save_image(tmp_path / path)
    (tmp_path / "in/IMG_1.CR3").touch()
    links = {"in/link": "elsewhere", "in/link 2": "elsewhere/deep", "in/again": "in/local", "in/up": "."}
    for link, target in (links | {"elsewhere/deep/loop": "elsewhere"}).items():
        (tmp_path / link).symlink_to(tmp_path / target)
    image_paths = [x.resolve().relative_to(tmp_path).as_posix() for x in find_images(tmp_path / "in")]
    assert image_paths == ["elsewhere/deep/b.png", "in/local/a.png"]
    assert "1 unsupported image(s) such as" in caplog.text and "IMG_1.CR3" in caplog.text


def test_extreme_aspect_ratio_is_cropped_before_resizing():
    plane = np.zeros((2, 20_000), np.int32)
    plane[:, 10_000:] = 200
    tracemalloc.start()
    pixels, labels = (
        crop_square_image(Image.fromarray(plane).convert("RGB"), 64),
        crop_square_labels(plane, 64),
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22 and np.array_equal(pixels[0] > 100, labels > 0) and labels.mean() == 100


@pytest.mark.parametrize("encoding", ["gray", "palette", "color", "16-bit"])
@pytest.mark.parametrize("orientation", [1, 5, 6, 8])
@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_directory_masks_match_upright_image(encoding, orientation, suffix, tmp_path):
    save_image(image := tmp_path / f"in/a/b.{suffix}", exif=create_orientation_exif(orientation))
    ids = np.zeros(read_rgb_image(image, "").size[::-1], np.uint8)
    ids[:2, :3], ids[-1] = 1, 2
    pixels = {"color": np.stack([0 * ids, 90 * ids, 0 * ids], -1), "16-bit": 900 * ids.astype(np.uint16)}
    mask = Image.fromarray(pixels.get(encoding, ids))
    if encoding == "palette":
        mask.putpalette(bytes(range(9, 0, -1)))
    save_image(tmp_path / "in/masks/a/b.png", mask)
    pack(
        directory_source.list_splits(tmp_path / "in", masks=tmp_path / "in/masks"), tmp_path, source="folder"
    )
    assert len(split := Split(tmp_path / "train")) == 1
    assert np.array_equal(split[0].labels().instances, ids)


def test_val_split_is_seeded_and_labelled(run_cli, run_failing_cli, tmp_path):
    for i in range(20):
        save_image(tmp_path / f"in/{i}.jpg")
        if i < 10:
            save_image(tmp_path / f"masks/{i}.png", Image.new("L", (12, 8), 1))

    def pack_val_names(output_name, seed):
        options = [f"--masks={tmp_path / 'masks'}", "--val_share=0.3", f"--seed={seed}"]
        run_cli("shards", "folder", tmp_path / "in", tmp_path / output_name, *options)
        (split := Split(tmp_path / output_name / "val")).require_labels()
        assert (len(Split(tmp_path / output_name / "train")), len(split)) == (17, 3)
        return [x.name for x in split.read(range(3))]

    assert pack_val_names("a", 0) == pack_val_names("b", 0) != pack_val_names("c", 1)
    save_image(tmp_path / "masks/3_mask.png")
    assert "3_mask.png" in run_failing_cli(
        "shards", "folder", tmp_path / "in", tmp_path / "d", f"--masks={tmp_path / 'masks'}"
    )


def test_interrupted_packing_reuses_unchanged_shards(tmp_path):
    for i in range(8):
        save_image(tmp_path / f"in/{i}.png")
    read_names = []

    def pack_images(output_name, interrupt_at=None):
        def read_record(record):
            if record.name == interrupt_at:
                raise KeyboardInterrupt
            read_names.append(record.name)
            return record.read()

        records = [
            replace(x, read=lambda x=x: read_record(x))
            for x in directory_source.list_splits(tmp_path / "in")["train"]
        ]
        read_names.clear()
        return pack({"train": records}, tmp_path / output_name, source="folder", shard_size=2, workers=1)

    with pytest.raises(KeyboardInterrupt):
        pack_images("out", interrupt_at="7")
    assert not find_splits(tmp_path / "out")
    save_image(tmp_path / "in/2.png", create_noise_image(30, 30))
    resumed = pack_images("out")
    assert read_names == ["2", "3", "6", "7"]
    assert resumed == pack_images("fresh") and [x.name for x in (tmp_path / "out").iterdir()] == ["train"]
    assert len(list((tmp_path / "out/train").iterdir())) == 5


@pytest.mark.parametrize(
    ("file", "image_path", "file_name", "split"),
    [
        ("annotations/instances_val2017.json", "val2017/a.jpg", "a.jpg", "val"),
        ("annotations/instances_default.json", "images/a.jpg", "a.jpg", "train"),
        ("valid/_annotations.coco.json", "valid/a.jpg", "a.jpg", "val"),
        ("labels.json", "data/a.jpg", "a.jpg", "train"),
        ("result.json", "images/a.jpg", "images\\a.jpg", "train"),
    ],
)
def test_coco_export_layouts(file, image_path, file_name, split, tmp_path):
    square = [2, 2, 6, 2, 6, 6, 2, 6]
    images = [
        {"id": image_id, "file_name": file_name.replace("a.", f"{image_id}."), "width": 12, "height": 8}
        for image_id in "abc"
    ]
    annotations = [
        {"image_id": image_id, "category_id": 40, "bbox": [2, 2, 4, 4], "segmentation": segmentation}
        for image_id, segmentation in zip("abc", [[square], square, []], strict=True)
    ]
    for image_id in "abc":
        save_image(tmp_path / image_path.replace("a.jpg", f"{image_id}.jpg"))
    (tmp_path / file).parent.mkdir(exist_ok=True)
    content = {"images": images, "annotations": annotations, "categories": [{"id": 0}, {"id": 40}]}
    (tmp_path / file).write_text(json.dumps(content), encoding="utf-8-sig")
    assert coco.list_splits(tmp_path / file).keys() == {split}
    pack(coco.list_splits(tmp_path), tmp_path / "out", source="coco")
    packed = Split(tmp_path / "out" / split)
    assert [(packed[i].labels().classes == 2).sum() for i in range(2)] == [16, 16]
    assert (packed[2].meta["boxes"], packed[2].labels().has_flags(BOX).sum()) == (1, 16)


def pack_coco(root, image=(), annotation=(), extra_images=()):
    """Pack one image with a square object, after overriding fields of its entries. Return its labels."""
    save_image(root / "a.png")
    image = {"id": 1, "file_name": "a.png", "width": 12, "height": 8, **dict(image)}
    square = {"image_id": 1, "category_id": 1, "segmentation": [[2, 2, 6, 2, 6, 6, 2, 6]], **dict(annotation)}
    images = [image, *(image | other for other in extra_images)]
    (root / "result.json").write_text(
        json.dumps({"images": images, "annotations": [square], "categories": [{"id": 1}]})
    )
    pack(coco.list_splits(root), root / "out", source="coco")
    return Split(root / "out/train")[0].labels()


@pytest.mark.parametrize(
    "overrides",
    [
        {"image": {"id": "1", "width": 12.0, "height": "8"}},
        {"annotation": {"image_id": 1.0, "category_id": "1", "iscrowd": "0"}},
        {"annotation": {"segmentation": [[2, 2], [6, 2], [6, 6], [2, 6]]}},
        {"annotation": {"segmentation": [[["2", "2"], ["6", "2"], ["6", "6"], ["2", "6"]]]}},
    ],
)
def test_coco_number_and_polygon_variants(overrides, tmp_path):
    labels = pack_coco(tmp_path, **overrides)
    assert labels.instances[2:6, 2:6].sum() == labels.instances.sum() == 16 and not labels.flags.any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *(
            ({"annotation": {"segmentation": [[x, 2, 6, 2, 6, 6]]}}, "NaN or exceeds")
            for x in (np.inf, np.nan, None, 1e9)
        ),
        ({"annotation": {"segmentation": {"size": [8, 12], "counts": [5, 5]}}}, "must sum to"),
        ({"image": {"width": 10**6, "height": 10**6}}, r"a\.png has size \(12, 8\)"),
        ({"extra_images": [{"file_name": "b.png"}]}, "2 images have the id 1"),
        ({"extra_images": [{"id": 2}]}, "2 images have the file_name a.png"),
    ],
)
def test_invalid_coco_entry_is_rejected(overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        pack_coco(tmp_path, **overrides)


@pytest.mark.parametrize("drawn_on", ["stored", "upright"])
def test_coco_sizes_determine_mask_orientation(drawn_on, tmp_path):
    stored, images, annotations = np.zeros((8, 12), np.uint8), [], []
    stored[:3, :5] = 255
    for orientation in (3, 6):  # The first image has the same size in both orientations.
        save_image(
            path := tmp_path / f"{orientation}.png",
            Image.fromarray(stored),
            exif=create_orientation_exif(orientation),
        )
        mask = stored if drawn_on == "stored" else np.array(read_rgb_image(path, path))[..., 0]
        runs = rle.encode(np.asfortranarray(mask // 255))
        images.append({"id": orientation, "file_name": path.name, "height": len(mask), "width": len(mask.T)})
        runs["counts"] = runs["counts"].decode()
        annotations.append({"image_id": orientation, "category_id": 1, "segmentation": runs})
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1}]}
    (tmp_path / "result.json").write_text(json.dumps(content))
    pack(coco.list_splits(tmp_path), tmp_path / "out", source="coco")
    for sample in Split(tmp_path / "out/train").read(range(2)):
        assert np.array_equal(np.array(sample.photo())[..., 0] > 0, sample.labels().instances)


@pytest.mark.parametrize("tar_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_third_party_tars_are_indexed_in_place(tar_format, run_cli, run_failing_cli, tmp_path):
    images = {
        name: create_noise_image(9, 7, len(name))
        for name in ("./a.png", f"{'long/' * 30}b.left.PNG", "cc.png")
    }
    with tarfile.open(tmp_path / "part 0.tar", "w", format=tar_format) as tar:
        for name, image in images.items():
            members = {"notes.txt": b"hello", "._a.png": b"AppleDouble", name: encode_png(np.array(image))}
            for member, content in members.items():
                (info := tarfile.TarInfo(member)).size = len(content)
                tar.addfile(info, io.BytesIO(content))
    before = snapshot_files(tmp_path)
    assert "3 images" in run_cli("shards", "index", tmp_path)
    assert before.items() < snapshot_files(tmp_path).items() and verify_splits(tmp_path)
    for sample, (name, image) in zip(Split(tmp_path).read(range(3)), images.items(), strict=True):
        assert sample.meta["path"] == name and np.array_equal(sample.photo(), image)

    (tmp_path / "manifest.json").unlink()
    os.truncate(tmp_path / "part 0.tar", 3072)  # Exactly after a sample.
    assert "truncated" in run_failing_cli("shards", "index", tmp_path)
