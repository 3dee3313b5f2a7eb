"""`Segmentation.instances`, and the files of `fg-dist segment` that hold only the objects."""

import json
from urllib.parse import parse_qs, urlparse

import numpy as np
import pytest
import scipy
from helpers import create_noise_image, create_orientation_exif
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO

import fg_dist
from fg_dist.inference.regions import extract_regions
from fg_dist.inference.segmentation import ObjectFilter

ALL_OUTPUTS = ["--format=coco", "--format=yolo", "--format=label-studio", "--cutouts"]


def compute_outline_iou(points, mask):
    polygon = (np.reshape(points, (-1, 2)) * mask.shape[::-1]).ravel().tolist()
    decoded = rle.decode(rle.frPyObjects([polygon], *mask.shape))[..., 0].astype(bool)
    return (decoded & mask).sum() / (decoded | mask).sum()


@given(st.integers(0, 1000), st.integers(1, 30), st.integers(1, 30), st.floats(0, 0.1))
def test_regions_keep_exactly_the_large_components(seed, height, width, min_area):
    labels = np.random.default_rng(seed).integers(4, size=(height, width), dtype=np.uint8)
    regions = {x.label: x for x in extract_regions(labels, range(5), min_area)}
    for label in range(5):
        components, _ = scipy.ndimage.label(labels == label, np.ones((3, 3)))
        expected = (components > 0) & (np.bincount(components.ravel())[components] >= min_area * labels.size)
        assert (label in regions) == expected.any()
        if region := regions.get(label):
            assert np.array_equal(region.mask, expected)
            assert region.box == Image.fromarray(expected).getbbox()


def test_instances_omit_background_and_low_scores():
    labels, scores = np.uint8([[0, 1, 2, 3]]), np.float32([0.9, 0.5, 0.1, 0.7, 0.8])
    result = fg_dist.Segmentation(labels, None, np.eye(5), scores, None, 0, ObjectFilter(0.5, 0))
    assert [(x.label, x.box, x.slot.argmax()) for x in result.instances] == [
        (3, (3, 0, 4, 1), 3),
        (1, (1, 0, 2, 1), 1),
    ]


@pytest.mark.parametrize(("refine", "expected"), [("gate", 6), ("none", None)])
def test_background_label_follows_refinement(refine, expected, fusion_run):
    assert (
        fg_dist.load(fusion_run).segment(create_noise_image(9, 9), refine=refine)[0].background_label
        == expected
    )


def test_formats_hold_the_instances(fusion_run, run_cli, tmp_path):
    (directory := tmp_path / "in/a/images").mkdir(parents=True)
    name, out = "a/images/b &c", tmp_path / "out"
    create_noise_image(160, 120).save(path := directory / "b &c.jpg", exif=create_orientation_exif(6))
    filters = ["--min_score=0", "--min_area=0.01", "--refine=none"]
    run_cli("segment", fusion_run, tmp_path / "in", f"--out={out}", *ALL_OUTPUTS, *filters)
    instances = fg_dist.load(fusion_run).segment(path, min_score=0, min_area=0.01, refine="none")[0].instances
    assert len(instances) > 1

    coco = COCO(out / "objects.json")
    lines = (out / "yolo/images/a/labels/b &c.txt").read_text().splitlines()
    (task,) = json.loads((out / "label-studio/tasks.json").read_text())
    rows = zip(instances, coco.anns.values(), lines, task["predictions"][0]["result"], strict=True)
    for instance, annotation, line, prediction in rows:
        assert np.array_equal(coco.annToMask(annotation), instance.mask)
        assert compute_outline_iou(list(map(float, line.split()[1:])), instance.mask) > 0.95
        assert compute_outline_iou(np.divide(prediction["value"]["points"], 100), instance.mask) > 0.95
        cutout = np.array(Image.open(out / f"cutouts/{name}.{instance.label}.png"))
        assert np.array_equal(cutout.any(axis=-1), instance.cropped_mask)
    (image_name,) = parse_qs(urlparse(task["data"]["image"]).query)["d"]
    for copy in (out / "label-studio" / image_name, out / f"yolo/images/{name}.jpg"):
        assert Image.open(copy).size == (120, 160)


def test_image_without_objects_is_listed_and_untinted(fusion_run, run_cli, tmp_path):
    Image.new("RGB", (40, 30), "grey").save(path := tmp_path / "a.png")
    run_cli("segment", fusion_run, path, f"--out={(out := tmp_path / 'out')}", *ALL_OUTPUTS, "--min_score=1")
    assert (len((coco := COCO(out / "objects.json")).imgs), len(coco.anns)) == (1, 0)
    assert (out / "yolo/labels/a.txt").read_text() == ""
    assert np.array_equal(Image.open(out / "overlays/a.jpg"), Image.open(path))


@pytest.mark.parametrize("flag", ["--min_area=100", "--min_score=nan"])
def test_invalid_filter_is_rejected(flag, fusion_run, run_failing_cli, tmp_path):
    assert f"{flag[2:].split('=')[0]} must be" in run_failing_cli(
        "segment", fusion_run, ".", f"--out={tmp_path}", flag
    )


@pytest.mark.parametrize("seed", range(20))
def test_dropped_components_match_pixelwise_labelling(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 30, 2)) < rng.uniform(0.2, 0.6)
    components, _ = scipy.ndimage.label(mask, np.ones((3, 3)))
    expected = mask & (np.bincount(components.ravel())[components] >= 0.01 * mask.size)
    actual = [x.mask for x in extract_regions(mask.view(np.uint8), [1], min_area=0.01)]
    np.testing.assert_array_equal(actual, [expected] * expected.any().item())
