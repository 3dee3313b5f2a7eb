"""Masks and tars from third-party tools are read correctly, or rejected with a hint that names a flag."""

import io
import json
import tarfile

import numpy as np
import pytest
from helpers import create_noise_image, create_orientation_exif
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle

from data_shards import index
from data_shards.images import encode_png, undo_orientation
from data_shards.labels import VOID
from data_shards.mask_files import count_interpolated_ids
from data_shards.reader import Split
from data_shards.sources import scenes

IDS = np.zeros((64, 96), np.uint8)
IDS[4:25, 20:45], IDS[40:60, 50:70] = 1, 2
OUTLINED = IDS.copy()
OUTLINED[25:31, 20:45] = 255
SQUARES = [[20, 4, 45, 4, 45, 25, 20, 25], [50, 40, 70, 40, 70, 60, 50, 60]]
LABEL_STUDIO = {"info": {"contributor": "Label Studio"}}


def save_image(path, pixels=None, *, orientation=1, **options):
    """Save the upright `pixels` as a camera with the EXIF `orientation` would store them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = 100 * IDS if pixels is None else pixels
    image = (
        pixels if isinstance(pixels, Image.Image) else Image.fromarray(undo_orientation(pixels, orientation))
    )
    image.save(path, **options, **({"exif": create_orientation_exif(orientation)} if orientation > 1 else {}))


def create_voc_mask(ids, encoding):
    mask = Image.fromarray(ids)
    if encoding != "gray":
        mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, *[9] * 3 * 252, 224, 224, 192])
    return mask.convert("RGB") if encoding == "color" else mask


def write_voc(root, mask, name="a", line="a", **options):
    save_image(root / f"JPEGImages/{name}.jpg", **options)
    for directory in ("SegmentationObject", "SegmentationClass"):
        save_image(root / directory / f"{name}.png", mask)
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/train.txt").write_text(f"{line}\n")


def write_coco(path, images, annotations=None, **extra_fields):
    """Write a COCO file. Each image has the two squares of `IDS`, unless `annotations` lists others."""
    images = [{"id": i, "width": 96, "height": 64, **x} for i, x in enumerate(images)]
    annotations = annotations or [[{"segmentation": [x]} for x in SQUARES]] * len(images)
    annotation_entries = [
        {"image_id": i, "category_id": 1, **x}
        for i, image_annotations in enumerate(annotations)
        for x in image_annotations
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps(
            {"images": images, "annotations": annotation_entries, "categories": [{"id": 1}], **extra_fields}
        )
    )


def encode_brush_annotation(mask):
    runs = rle.encode(np.asfortranarray(mask.astype(np.uint8)))
    return {"segmentation": {"size": runs["size"], "counts": runs["counts"].decode()}, "iscrowd": 1}


def assert_same_masks(actual, expected):
    pairs = set(zip(actual.ravel().tolist(), expected.ravel().tolist(), strict=True))
    assert len(pairs) == len(np.unique(actual)) == len(np.unique(expected)) and (0, 0) in pairs


@pytest.fixture
def pack_source(run_cli, tmp_path):
    def pack_source(source_format, *flags, source="in", output_name="out", split="train"):
        run_cli("shards", source_format, tmp_path / source, tmp_path / output_name, *flags)
        return Split(tmp_path / output_name / split)

    return pack_source


@pytest.fixture
def score_label_maps(run_cli, tmp_path):
    def score_label_maps(split, *flags, ids=IDS):
        for sample in split.read(range(len(split))):
            save_image(tmp_path / "maps" / f"{sample.name}.png", ids)
        return json.loads(run_cli("score", tmp_path / "maps", f"--data={split.location}", "--json", *flags))

    return score_label_maps


@pytest.mark.parametrize("encoding", ["palette", "color", "gray"])
def test_void_outline_scores_equally_from_voc_and_directory(
    encoding, pack_source, score_label_maps, run_failing_cli, tmp_path
):
    write_voc(tmp_path / "in", create_voc_mask(OUTLINED, encoding))
    flags = [f"--masks={tmp_path / 'in/SegmentationObject'}"]
    if encoding == "gray":
        assert "--void 255" in run_failing_cli(
            "shards", "folder", tmp_path / "in/JPEGImages", tmp_path / "unflagged", *flags
        )
        as_object = pack_source(
            "folder", *flags, "--void=none", source="in/JPEGImages", output_name="unflagged"
        )
        assert_same_masks(as_object[0].labels().instances, OUTLINED)
        flags.append("--void=255")
    for split in (
        pack_source("voc", output_name="voc"),
        pack_source("folder", *flags, source="in/JPEGImages"),
    ):
        assert np.array_equal(split[0].labels().has_flags(VOID), OUTLINED == 255)
        dilated_ids = np.where(OUTLINED == 255, 1, IDS).astype(np.uint8)
        assert score_label_maps(split, "--protocol=dinosaur", ids=dilated_ids)["mbo_i"] == 100
        assert score_label_maps(split, ids=dilated_ids)["mbo_i"] == pytest.approx(50 + 50 * 21 / 27, abs=0.1)


def test_binary_mask_is_one_object(pack_source, tmp_path):
    save_image(tmp_path / "in/a.jpg")
    save_image(tmp_path / "masks/a.png", 255 * (IDS > 0).astype(np.uint8))
    assert_same_masks(pack_source("folder", f"--masks={tmp_path / 'masks'}")[0].labels().instances, IDS > 0)


def test_too_many_mask_ids_are_rejected(run_failing_cli, tmp_path):
    flag = f"--masks={tmp_path / 'masks'}"
    for path in ("in/a.jpg", "masks/a.png"):
        save_image(tmp_path / path, create_noise_image(300, 300))
    assert "limit is 65,535" in run_failing_cli("shards", "folder", tmp_path / "in", tmp_path / "many", flag)


@pytest.mark.parametrize("orientation", [2, 3])
@pytest.mark.parametrize("source_format", ["coco", "voc"])
def test_ambiguous_orientation_requires_drawn_on(
    source_format, orientation, pack_source, run_failing_cli, tmp_path
):
    write_voc(tmp_path / "in", create_voc_mask(IDS, "palette"), orientation=orientation)
    write_coco(tmp_path / "in/result.json", [{"file_name": "JPEGImages/a.jpg"}])
    assert "--drawn_on" in run_failing_cli("shards", source_format, tmp_path / "in", tmp_path / "out")
    assert_same_masks(pack_source(source_format, "--drawn_on=upright")[0].labels().instances, IDS)
    stored = pack_source(source_format, "--drawn_on=stored", output_name="other")[0].labels().instances
    assert_same_masks(stored, undo_orientation(IDS, orientation))


@pytest.mark.parametrize("orientation", [2, 3, 6])
@pytest.mark.parametrize("tool", ["CVAT", "Label Studio"])
def test_annotation_tool_masks_are_upright(tool, orientation, pack_source, tmp_path):
    save_image(tmp_path / "in/images/a.png", orientation=orientation)
    image, squares = {"file_name": "a.png"}, SQUARES
    if tool == "Label Studio" and orientation == 6:  # It scales its percentages by the stored size.
        image |= {"width": 64, "height": 96}
        squares = [(np.reshape(x, (-1, 2)) * [64 / 96, 96 / 64]).ravel().tolist() for x in SQUARES]
    tool_fields = {"attributes": {"occluded": False}} if tool == "CVAT" else {}
    annotations = [[{"segmentation": [x], **tool_fields} for x in squares]]
    write_coco(tmp_path / "in/result.json", [image], annotations, **({} if tool_fields else LABEL_STUDIO))
    assert_same_masks(pack_source("coco")[0].labels().instances, IDS)


@pytest.mark.parametrize("has_polygon", [False, True])
def test_cvat_brush_masks_are_objects(has_polygon, pack_source, score_label_maps, tmp_path):
    save_image(tmp_path / "in/images/Train/a.jpg")
    second = {"segmentation": [SQUARES[1]], "attributes": {"occluded": False}}
    annotations = [
        [encode_brush_annotation(IDS == 1), second if has_polygon else encode_brush_annotation(IDS == 2)]
    ]
    write_coco(tmp_path / "in/annotations/instances_Train.json", [{"file_name": "a.jpg"}], annotations)
    split = pack_source("coco", split="Train")
    assert score_label_maps(split, "--protocol=dinosaur")["mbo_i"] == 100
    assert score_label_maps(split, "--protocol=dinosaur", ids=0 * IDS)["fg_ari"] == 0


def test_split_without_objects_is_rejected(pack_source, run_failing_cli, indicator_run, tmp_path):
    save_image(tmp_path / "in/a.jpg")
    save_image(tmp_path / "masks/a.png", 0 * IDS)
    data = f"--data={pack_source('folder', '--masks', tmp_path / 'masks').location}"
    assert "none of its images has an object" in run_failing_cli("score", tmp_path / "masks", data)
    assert "none of its images has an object" in run_failing_cli("eval", indicator_run, data)


def test_box_only_objects_are_excluded_and_counted(pack_source, score_label_maps, run_cli, tmp_path):
    box = {"segmentation": [], "bbox": [50, 40, 20, 20]}
    annotations = [[{"segmentation": [SQUARES[0]]}, box], [box]]
    write_coco(tmp_path / "in/result.json", [{"file_name": f"{x}.jpg"} for x in "ab"], annotations)
    for name in "ab":
        save_image(tmp_path / f"in/{name}.jpg")
    report = score_label_maps(split := pack_source("coco"), ids=(IDS > 0).astype(np.uint8))
    assert (report["mbo_i"], report["objects_without_masks"]) == (100, 2)
    assert report["per_image"]["b"]["fg_ari"] is None
    assert "2 object(s) with only a box" in run_cli("score", tmp_path / "maps", f"--data={split.location}")

    write_coco(tmp_path / "in/result.json", [{"file_name": "a.jpg"}], [[box]])
    assert pack_source("coco", output_name="detection").manifest.labelled == 0


@pytest.mark.parametrize(
    "file_name",
    [
        "..\\..\\label-studio\\media\\upload\\2\\{}",
        "/home/someone/.local/share/label-studio/media/upload/1/{}",
        "https://example.org/data/{}",
        "images/{}",
    ],
)
@pytest.mark.parametrize("file", ["result.json", "result_coco.json"])
def test_label_studio_export_variants(file, file_name, pack_source, tmp_path):
    images = [{"file_name": file_name.format(f"{x}.jpg")} for x in "aab"]
    images[2] |= {"width": None, "height": None}
    annotations = [[{"segmentation": [x]} for x in SQUARES], [{"segmentation": [SQUARES[0]]}], []]
    write_coco(tmp_path / "in" / file, images, annotations, **LABEL_STUDIO)
    for name in "ab":
        save_image(tmp_path / f"in/images/{name}.jpg")
    split = pack_source("coco")
    assert (len(split), split.manifest.labelled) == (2, 1) and split[0].name in ("a", "images/a")
    assert_same_masks(split[0].labels().instances, IDS)


@pytest.mark.parametrize("path_template", ["{}/private/a.jpg", "../private/a.jpg", "x/../../private/a.jpg"])
def test_image_outside_directory_requires_flag(path_template, pack_source, run_failing_cli, tmp_path):
    save_image(tmp_path / "private/a.jpg")
    write_coco(tmp_path / "in/result.json", [{"file_name": path_template.format(tmp_path)}])
    assert "--photos" in run_failing_cli("shards", "coco", tmp_path / "in", tmp_path / "out")
    assert pack_source("coco", f"--photos={tmp_path / 'private'}")[0].name == "a"


def test_void_255_is_white_in_color_mask(pack_source, tmp_path):
    colors = np.zeros((256, 3), np.uint8)
    colors[[1, 2, 255]] = [255, 0, 0], [0, 0, 255], [255, 255, 255]
    save_image(tmp_path / "in/a.jpg")
    save_image(tmp_path / "masks/a.png", Image.fromarray(colors[OUTLINED]))
    labels = pack_source("folder", f"--masks={tmp_path / 'masks'}", "--void=255")[0].labels()
    assert_same_masks(labels.instances, IDS)
    assert np.array_equal(labels.has_flags(VOID), OUTLINED == 255)


def test_fiftyone_split_names_are_kept(pack_source, tmp_path):
    for split in ("train", "validation"):
        save_image(tmp_path / f"in/{split}/data/{split}.jpg")
        write_coco(tmp_path / f"in/{split}/labels.json", [{"file_name": f"{split}.jpg"}])
    assert (pack_source("coco")[0].name, Split(tmp_path / "out/val")[0].name) == ("train", "validation")
    assert pack_source("coco", source="in/validation", output_name="one", split="val")[0].name == "validation"


@pytest.mark.parametrize(
    "line",
    ["leaf 01", '"leaf 01"', "leaf 01  1", "/JPEGImages/leaf 01.jpg /SegmentationClassAug/leaf 01.png"],
)
def test_voc_name_may_contain_spaces(line, pack_source, tmp_path):
    write_voc(tmp_path / "in", IDS, name="leaf 01", line=line)
    assert pack_source("voc")[0].name == "leaf 01"


def test_preview_overlays_masks_on_upright_image(pack_source, tmp_path):
    save_image(tmp_path / "in/a.jpg", np.full_like(IDS, 128), orientation=6)
    save_image(tmp_path / "masks/a.png", IDS)
    pack_source("folder", f"--masks={tmp_path / 'masks'}")
    preview = np.array(Image.open(tmp_path / "out/train/preview.jpg").convert("HSV"))
    is_tinted = preview[196 + 32 : 196 + 160 : 2, 136 : 136 + 192 : 2, 1] > 60
    assert (is_tinted == (IDS > 0)).mean() > 0.96 and is_tinted[IDS > 0].mean() > 0.8


@pytest.mark.parametrize("fault", ["jpeg", "bilinear", "bicubic in color", "upsampled grid"])
def test_interpolated_label_maps_are_rejected(fault, shards, run_failing_cli, tmp_path):
    for sample in Split(shards / "val").read(range(11)):
        image, resampling = (
            Image.fromarray(sample.labels().instances.astype(np.uint8)),
            Image.Resampling.BILINEAR,
        )
        if fault == "bicubic in color":
            image.putpalette(np.random.default_rng(0).bytes(30))
            image, resampling = image.convert("RGB"), Image.Resampling.BICUBIC
        if fault == "upsampled grid":
            image = image.resize((28, 28), Image.Resampling.NEAREST)
        image = image if fault == "jpeg" else image.resize((320, 320), resampling)
        image.save(tmp_path / f"{sample.name}.png", "JPEG" if fault == "jpeg" else "PNG")
    message = run_failing_cli("score", tmp_path, f"--data={shards / 'val'}")
    assert (
        f"{tmp_path}/val-" in message
        and ("JPEG" if fault == "jpeg" else "resized with interpolation") in message
    )


@given(st.integers(0, 10**6), st.integers(32, 600))
def test_nearest_resize_produces_no_blends(seed, size):
    instances = scenes.draw_scene(np.random.default_rng(seed))[1]
    ids = np.array(Image.fromarray(instances).resize((size, size), Image.Resampling.NEAREST), np.int32)
    assert count_interpolated_ids(ids) == 0


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(info, io.BytesIO(content))


def encode_gray_png(value):
    return encode_png(np.full((8, 8), value, np.uint8))


@pytest.mark.parametrize(
    ("other_member", "image_member", "is_unambiguous"),
    [
        ("depth.png", "rgb.jpg", True),
        ("classes.png", "jpg", True),
        ("png", "image.png", True),
        ("png", "jpg", False),
        ("left.png", "right.png", False),
    ],
)
def test_index_selects_image_member_or_requires_flag(
    other_member, image_member, is_unambiguous, run_cli, run_failing_cli, tmp_path
):
    members = {
        f"{i}.{name}": encode_gray_png(x + i)
        for i in range(3)
        for name, x in [(other_member, 0), (image_member, 100)]
    }
    write_tar(tmp_path / "a.tar", members)
    if not is_unambiguous:
        assert f"{other_member}, {image_member}; select one, as in --photo" in run_failing_cli(
            "shards", "index", tmp_path
        )
    run_cli("shards", "index", tmp_path, *([] if is_unambiguous else [f"--photo={image_member}"]))
    first_split = Split(tmp_path)
    assert [x.photo().getpixel((0, 0))[0] for x in first_split.read(range(len(first_split)))] == [
        100,
        101,
        102,
    ]

    (tmp_path / "manifest.json").unlink()
    run_cli("shards", "index", tmp_path, f"--photo={other_member}")
    assert Split(tmp_path)[2].photo().getpixel((0, 0))[0] == 2
    assert Split(tmp_path).manifest.fingerprint != first_split.manifest.fingerprint


def test_index_skips_truncated_image_and_resumes(run_cli, run_failing_cli, tmp_path, caplog, monkeypatch):
    create_noise_image(64, 64).save(jpeg_file := io.BytesIO(), "JPEG")
    write_tar(
        tmp_path / "a.tar",
        {"0.png": encode_gray_png(0), "1.jpg": jpeg_file.getvalue()[:1500], "2.png": encode_gray_png(2)},
    )
    (tmp_path / "b.tar").write_bytes(b"still downloading")
    monkeypatch.setattr("joblib._parallel_backends.cpu_count", lambda: 1)
    assert "b.tar" in run_failing_cli("shards", "index", tmp_path)

    write_tar(tmp_path / "b.tar", {"3.png": encode_gray_png(3)})
    indexed_names, index_shard = [], index._index_tar
    monkeypatch.setattr(
        index, "_index_tar", lambda path, *args: indexed_names.append(path.name) or index_shard(path, *args)
    )
    caplog.clear()
    assert "3 images" in run_cli("shards", "index", tmp_path)
    assert indexed_names == ["b.tar"] and "1.jpg in" in caplog.text
    assert [x.photo().getpixel((0, 0))[0] for x in Split(tmp_path).read(range(3))] == [0, 2, 3]
