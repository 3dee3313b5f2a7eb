import json
import shutil

import numpy as np
import pytest
import webdataset as wds
from helpers import create_noise_image, create_orientation_exif, snapshot_files
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle

from data_shards.images import read_rgb_image
from data_shards.labels import CROWD, OBJECT_OVERLAP, OVERLAP, VOID
from data_shards.manifest import Manifest
from data_shards.reader import Split, verify_splits
from data_shards.sources import coco, coco_masks, directory_source, scenes, voc
from data_shards.writer import pack
from fg_dist.utils.errors import InputError


def write_voc(root, mask, *, listing=b"2007_000032\n", orientation=1, image=None):
    for name in ("JPEGImages", "SegmentationObject", "SegmentationClass", "ImageSets/Segmentation"):
        (root / name).mkdir(parents=True)
    (root / "ImageSets/Segmentation/val.txt").write_bytes(listing)
    exif = create_orientation_exif(orientation)
    (image or create_noise_image(*mask.shape[::-1])).save(
        root / "JPEGImages/2007_000032.jpg", exif=exif, quality=95
    )
    paletted = Image.fromarray(mask.astype(np.uint8))
    paletted.putpalette(list(np.random.default_rng(0).integers(256, size=768)))
    for name in ("SegmentationObject", "SegmentationClass"):
        paletted.save(root / name / "2007_000032.png")
    return root


def pack_first_split(splits, output_directory):
    pack(splits, output_directory, source="test")
    return Split(output_directory / next(iter(splits)))


def test_shards_are_webdataset_with_original_bytes(tmp_path):
    files = ["a.1.jpg", "a.2.JPG", "deep/ü b.png", "same_stem.jpg", "same_stem.png"]
    (tmp_path / "in/deep").mkdir(parents=True)
    for seed, name in enumerate(files):
        create_noise_image(20, 30, seed).save(tmp_path / "in" / name)
    (tmp_path / "in/._a.1.jpg").write_bytes(b"AppleDouble")
    pack(
        directory_source.list_splits(tmp_path / "in"),
        tmp_path / "out",
        source="folder",
        shard_size=2,
        workers=2,
    )

    tars = sorted(map(str, (tmp_path / "out/train").glob("*.tar")))
    samples = [(json.loads(sample["json"]), sample) for sample in wds.WebDataset(tars, shardshuffle=False)]
    assert len(tars) == 3
    assert [metadata["name"] for metadata, _ in samples] == [
        "a.1",
        "a.2",
        "deep/ü b",
        "same_stem.jpg",
        "same_stem.png",
    ]
    for name, (metadata, sample) in zip(files, samples, strict=True):
        assert metadata["path"] == name
        assert sample[metadata["photo"]] == (tmp_path / "in" / name).read_bytes()
    manifest = json.loads((tmp_path / "out/train/manifest.json").read_text())
    assert (manifest["format_version"], manifest["samples"]) == (1, 5)


def test_output_is_independent_of_worker_count(shards, tmp_path):
    manifests = pack(scenes.splits(train=20, val=11), tmp_path, source="scenes", shard_size=8, workers=2)
    assert manifests["train"] == Manifest.read(shards / "train")
    assert manifests["train"].fingerprint != manifests["val"].fingerprint


def test_unreadable_files_are_logged_and_skipped(tmp_path, caplog):
    image = create_noise_image(40, 40)
    image.convert("L").save(tmp_path / "gray.jpg")
    image.convert("CMYK").save(tmp_path / "cmyk.jpg")
    image.save(tmp_path / "png.jpg", "PNG")
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "cmyk.jpg").read_bytes()[:-500])
    split = pack_first_split(directory_source.list_splits(tmp_path), tmp_path / "out")
    assert [(split[i].name, split[i].photo().mode) for i in range(len(split))] == [
        ("cmyk", "RGB"),
        ("gray", "RGB"),
        ("png", "RGB"),
    ]
    assert "empty.jpg" in caplog.text
    assert "truncated.jpg" in caplog.text


def test_16_bit_and_transparent_images_convert_to_rgb(tmp_path):
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(tmp_path / "16_bit.png")
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "transparent.png")
    assert read_rgb_image(tmp_path / "16_bit.png", "").getpixel((0, 0)) == (128, 128, 128)
    assert read_rgb_image(tmp_path / "transparent.png", "").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("dtype", "max_value"), [("u2", 255), ("u2", 1023), (">u2", 4095), ("i4", 65535), ("f4", 1), ("f4", 255)]
)
def test_high_bit_depth_gray_is_rescaled(dtype, max_value, tmp_path):
    Image.fromarray((np.array([[0, 0.2, 1]]) * max_value).astype(dtype)).save(tmp_path / "a.tif")
    assert np.array(read_rgb_image(tmp_path / "a.tif", ""))[0, :, 0].tolist() == [0, 51, 255]


def test_real_edge_case_images_pack_upright(real_data, tmp_path):
    split = pack_first_split(directory_source.list_splits(real_data / "odd-images"), tmp_path)
    images = {split[i].name: np.asarray(split[i].photo(), dtype=float) for i in range(len(split))}
    assert len(images) == 23
    for name, image in images.items():
        if "orientation" in name:
            assert np.abs(image - images["hopper.jpg"]).mean() < 12, name


def test_palette_indices_and_void_are_preserved(tmp_path):
    labels = pack_first_split(
        voc.list_splits(write_voc(tmp_path, np.array([[0, 1, 15, 255]]))), tmp_path / "out"
    )[0].labels()
    assert labels.instances.tolist() == labels.classes.tolist() == [[0, 1, 15, 0]]
    assert labels.has_flags(VOID).tolist() == [[False, False, False, True]]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("width", [32, 48])
def test_masks_follow_image_orientation(tmp_path, orientation, width):
    mask = np.zeros((32, width), np.uint8)
    mask[:8, :16] = 1
    write_voc(tmp_path, mask, orientation=orientation, image=Image.fromarray(255 * mask))
    sample = pack_first_split(voc.list_splits(tmp_path, drawn_on="stored"), tmp_path / "out")[0]
    assert sample.photo().size == ((width, 32) if orientation < 5 else (32, width))
    np.testing.assert_array_equal(np.asarray(sample.photo())[..., 0] > 127, sample.labels().instances)


@pytest.mark.parametrize(
    "listing",
    [
        b"\xef\xbb\xbf2007_000032\r\n\r\n",
        b" 2007_000032 ",
        b"/JPEGImages/2007_000032.jpg /Aug/2007_000032.png\n",
    ],
)
def test_voc_list_format_variants(tmp_path, listing):
    write_voc(tmp_path / "VOCdevkit/VOC2012", np.zeros((4, 4)), listing=listing)
    assert [record.name for record in voc.list_splits(tmp_path)["val"]] == ["2007_000032"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"listing": b"\n"}, "'val' is empty"),
        ({"listing": b"2007_000032\nabsent\n"}, "absent.jpg cannot be read"),
        ({"image": create_noise_image(5, 4)}, "2007_000032.jpg has size"),
    ],
)
def test_invalid_dataset_leaves_no_output(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        pack_first_split(
            voc.list_splits(write_voc(tmp_path, np.zeros((4, 4)), **overrides)), tmp_path / "out"
        )
    assert not list((tmp_path / "out").glob("[!.]*"))  # Completed shards remain in a hidden directory.


def test_existing_shards_are_not_overwritten(shards):
    before = snapshot_files(shards)
    with pytest.raises(InputError, match="already exists"):
        pack({"new": scenes.splits()["val"], "val": scenes.splits()["val"]}, shards, source="scenes")
    assert snapshot_files(shards) == before


def test_coco_overlaps_and_crowds_are_flagged():
    def encode_columns(first, last):
        mask = np.zeros((2, 7), np.uint8, order="F")
        mask[:, first : last + 1] = 1
        return rle.encode(mask)

    annotations = [
        {"segmentation": encode_columns(1, 3), "class": 9, "crowd": False},
        {"segmentation": encode_columns(0, 1), "class": 4, "crowd": False},
        {"segmentation": {"size": [2, 7], "counts": [6, 4, 4]}, "class": 30, "crowd": True},
        {"segmentation": [[5, 0, 6, 0, 6, 2, 5, 2], [0, 0, 3, 3]], "class": 2, "crowd": False},
    ]
    labels = coco_masks.rasterize_annotations(annotations, 2, 7)
    assert labels.classes[0].tolist() == [4, 9, 9, 9, 30, 2, 0]
    assert labels.flags[0].tolist() == [0, OVERLAP | OBJECT_OVERLAP, 0, OVERLAP, CROWD, 0, 0]
    assert len(np.unique(labels.instances)) == 5


def test_coco_supports_300_instances_and_category_zero(tmp_path):
    (tmp_path / "annotations").mkdir()
    (tmp_path / "val2017").mkdir()
    create_noise_image(300, 4).save(tmp_path / "val2017/wide.jpg")
    content = {
        "images": [{"id": 1, "file_name": "wide.jpg", "width": 300, "height": 4}],
        "categories": [{"id": 0}],
        "annotations": [
            {"image_id": 1, "category_id": 0, "segmentation": [[x, 0, x + 1, 0, x + 1, 4, x, 4]]}
            for x in range(300)
        ],
    }
    (tmp_path / "annotations/instances_val2017.json").write_text(json.dumps(content), encoding="utf-8-sig")
    labels = pack_first_split(coco.list_splits(tmp_path), tmp_path / "out")[0].labels()
    assert labels.instances[0].tolist() == list(range(1, 301))
    assert (labels.classes == 1).all()


def test_truncated_shard_is_rejected(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "copy")
    assert len(verify_splits(copy)) == 2
    shard = copy / "val/000001.tar"
    shard.write_bytes(shard.read_bytes()[: Manifest.read(copy / "val").shards[1].offsets[1]])
    for check in (verify_splits, Split):
        with pytest.raises(InputError, match=r"val/000001\.tar"):
            check(copy / "val")


def test_corrupt_shard_is_rejected(shards, tmp_path):
    copy = shutil.copytree(shards / "val", tmp_path / "copy")
    content = bytearray((copy / "000001.tar").read_bytes())
    content[4000] ^= 1
    (copy / "000001.tar").write_bytes(content)
    with pytest.raises(InputError, match=r"000001\.tar"):
        verify_splits(copy)
    with pytest.raises(InputError, match=r"000001\.tar"):
        Split(copy)[8].load()


@given(st.data())
def test_truncated_manifest_is_rejected(shards, tmp_path_factory, data):
    content = (shards / "val/manifest.json").read_bytes()
    directory = tmp_path_factory.mktemp("manifest")
    (directory / "manifest.json").write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(InputError, match="corrupt"):
        Manifest.read(directory)


def test_newer_format_version_is_rejected(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="upgrade fg-dist"):
        Manifest.read(tmp_path)


@pytest.mark.parametrize("exif_orientation", [1, 3, 6])
def test_max_side_preserves_masks_and_digest(exif_orientation, tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    ids = np.zeros((200, 300), np.uint8)
    ids[:80, :120] = 1
    Image.fromarray(255 * ids).save(
        tmp_path / "images/large.jpg", exif=create_orientation_exif(exif_orientation)
    )
    Image.fromarray(ids).save(tmp_path / "masks/large.png")
    Image.fromarray(ids[:50, :60]).save(tmp_path / "images/small.png")
    splits = directory_source.list_splits(tmp_path / "images", masks=tmp_path / "masks", drawn_on="stored")
    pack(splits, tmp_path / "original", source="folder")
    pack(splits, tmp_path / "downscaled", source="folder", max_side=90)
    (original, original_small), (downscaled, small) = (
        Split(tmp_path / x / "train").read_spaced(2) for x in ("original", "downscaled")
    )

    assert small.members == original_small.members
    assert downscaled.photo().size == ((60, 90) if exif_orientation == 6 else (90, 60))
    difference = np.asarray(downscaled.photo(), float) - np.asarray(
        original.photo().resize(downscaled.photo().size)
    )
    assert np.abs(difference).mean() < 2
    assert np.array_equal(downscaled.labels().instances, original.labels().instances)
    assert downscaled.digest == original.digest == downscaled.split.get_digests()[0]
