"""The COCO files of `fg-dist segment` load in pycocotools and FiftyOne."""

import numpy as np
import pytest
import scipy
from helpers import create_noise_image, create_orientation_exif
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO

from data_shards.reader import Split
from fg_dist.inference.formats.polygons import trace_polygons
from fg_dist.inference.regions import extract_regions


@pytest.fixture
def segment_images(fusion_run, run_cli, tmp_path):
    """A function that adds `names` to `images/`, segments that directory, and returns the COCO dataset."""

    def run_segment(*names, flag="--coco"):
        for seed, name in enumerate(names):
            create_noise_image(80, 60, seed).save(tmp_path / "images" / name)
        run_cli("segment", fusion_run, tmp_path / "images", f"--out={tmp_path / 'out'}", flag)
        return COCO(tmp_path / "out/coco.json")

    (tmp_path / "images").mkdir()
    return run_segment


def compute_polygon_iou(polygons, mask):
    decoded = rle.decode(rle.merge(rle.frPyObjects(polygons, *mask.shape))).astype(bool)
    return (decoded & mask).sum() / (decoded | mask).sum()


@pytest.mark.parametrize(
    "expected_ids",
    [
        {"COCO_train2014_000000000009.jpg": 9, "COCO_val2014_000000000042.jpg": 42},
        {"000000000139.jpg": 139, "cat.jpg": 140},
        {"7.jpg": 7, "12.jpg": 12},
        {"7.jpg": 1, "cat.jpg": 2},
        {"000000000009.jpg": 1, "000000000009.png": 2},
    ],
)
def test_image_ids_follow_file_names(expected_ids, segment_images):
    assert {x["file_name"]: x["id"] for x in segment_images(*expected_ids).imgs.values()} == expected_ids


@pytest.mark.parametrize("flag", ["--coco", "--polygons"])
def test_results_have_mask_area_and_box(flag, segment_images, tmp_path):
    dataset = segment_images("a.png", flag=flag)
    labels = np.array(Image.open(tmp_path / "out/labels/a.png"))
    results = dataset.loadRes(str(tmp_path / "out/coco_results.json"))
    assert len(results.anns) == len(np.unique(labels)) > 1
    for result, annotation in zip(results.anns.values(), dataset.anns.values(), strict=True):
        assert result["area"] == annotation["area"] == (labels == annotation["label_index"]).sum()
        assert result["bbox"].tolist() == annotation["bbox"]
        # FiftyOne passes unknown keys to `Detection`, along with these.
        assert not annotation.keys() & {"label", "bounding_box", "mask", "confidence"}


def test_polygons_match_label_map(segment_images, tmp_path):
    annotations = segment_images("a.png", flag="--polygons").anns.values()
    labels = np.array(Image.open(tmp_path / "out/labels/a.png"))
    assert min(compute_polygon_iou(x["segmentation"], labels == x["label_index"]) for x in annotations) > 0.95


@given(st.integers(0, 1000), st.integers(1, 90), st.integers(1, 90), st.floats(0, 6), st.floats(0.02, 0.98))
def test_polygons_match_masks_with_holes_and_components(seed, height, width, smoothing, quantile):
    field = scipy.ndimage.gaussian_filter(np.random.default_rng(seed).random((height, width)), smoothing)
    assume((mask := field >= np.quantile(field, quantile)).any())
    polygons = [x.ravel().tolist() for x in trace_polygons(*extract_regions(mask, [True], 0))]
    assert compute_polygon_iou(polygons, mask) >= 0.95
    for points in (np.reshape(x, (-1, 2)) for x in polygons):
        assert len(points) >= 3 and points.min() >= 0 and (points.max(axis=0) <= (width, height)).all()


def test_straight_edge_has_no_inner_vertices():
    (polygon,) = trace_polygons(*extract_regions(np.ones((300, 400)), [1], 0))
    assert len(polygon) <= 10


def test_shards_coco_reads_rotated_images_and_frames(segment_images, run_cli, tmp_path):
    create_noise_image(80, 60).save(tmp_path / "images/rotated.jpg", exif=create_orientation_exif(3))
    frames = [create_noise_image(80, 60, seed) for seed in (1, 2)]
    frames[0].save(tmp_path / "images/stack.tif", save_all=True, append_images=frames[1:])
    _, _, last = segment_images().imgs.values()
    assert (last["source_file_name"], last["frame_index"]) == ("stack.tif", 1)
    assert np.array_equal(Image.open(last["file_name"]), frames[1])

    moved = (tmp_path / "out").rename(tmp_path / "moved")
    run_cli("shards", "coco", moved / "coco.json", tmp_path / "shards", f"--photos={tmp_path / 'images'}")
    samples = Split(tmp_path / "shards/train").read(range(3))
    assert sorted(x.name for x in samples) == ["rotated", "stack.frame0000", "stack.frame0001"]
    for sample in samples:
        _, expected = np.unique(Image.open(moved / f"labels/{sample.name}.png"), return_inverse=True)
        assert np.array_equal(sample.labels().instances, expected + 1)
