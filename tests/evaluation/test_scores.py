import json

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from helpers import ROOT, create_noise_image
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from sklearn.metrics import adjusted_rand_score, jaccard_score

from data_shards.labels import CROWD, OBJECT_OVERLAP, OVERLAP, VOID, Labels
from fg_dist.evaluation.baselines import create_fixed_grid
from fg_dist.evaluation.collapse import check_collapse
from fg_dist.evaluation.detection import encode_detections, score_detections
from fg_dist.evaluation.metrics import average_scores, score_foreground, score_masks
from fg_dist.evaluation.protocols import IGNORED, PROTOCOLS, GroundTruth
from fg_dist.evaluation.upsample import to_label_map, to_label_maps
from fg_dist.models.base import Prediction
from fg_dist.transforms.geometry import crop_square_image, crop_square_labels


def create_ground_truth(instances, classes=None):
    instances = np.array(instances)
    return GroundTruth(instances, np.array(instances if classes is None else classes), instances.clip(max=1))


def test_scores_match_manual_computation():
    ground_truth = create_ground_truth([0, 0, 1, 1, 2, 2, 2, IGNORED], [0, 0, 7, 7, 7, 7, 7, IGNORED])
    scores = score_masks(np.array([0, 1, 1, 1, 1, 1, 1, 1]), ground_truth)
    # Mask 1 has six scored pixels and best overlaps both objects, but mIoU matches it to only one.
    assert scores == pytest.approx({"mbo_i": 250 / 6, "mbo_c": 500 / 6, "miou": 25, "fg_ari": 0})
    assert score_foreground(np.array([0, 1, 1, 1, 1, 0, 0, 1], bool), ground_truth) == {"fg_iou": 50}


def test_image_without_objects_counts_only_in_fg_ari():
    for empty in (create_ground_truth([0, 0]), create_ground_truth([IGNORED, IGNORED])):
        scores = score_masks(np.array([0, 1]), empty) | score_foreground(np.array([True, False]), empty)
        assert scores == {"mbo_i": None, "mbo_c": None, "miou": None, "fg_ari": 100, "fg_iou": None}
    assert average_scores([{"a": None, "b": 100}, {"a": 20, "b": 0}]) == {"a": 20, "b": 50}


@given(st.integers(1, 30).flatmap(lambda n: arrays(np.int32, (2, n), elements=st.integers(-1, 4))))
def test_scores_match_scikit_learn(pixels):
    true_ids, predicted = pixels[0], pixels[1] + 1
    scores, is_scored, is_object = (
        score_masks(predicted, create_ground_truth(true_ids)),
        true_ids != IGNORED,
        true_ids > 0,
    )
    assert scores["fg_ari"] == pytest.approx(
        100 * adjusted_rand_score(true_ids[is_object], predicted[is_object])
    )
    if is_object.any():
        best_ious = [
            max(jaccard_score(true_ids[is_scored] == i, predicted[is_scored] == k) for k in set(predicted))
            for i in set(true_ids[is_object])
        ]
        assert scores["mbo_i"] == pytest.approx(100 * np.mean(best_ious))
        assert scores["miou"] <= scores["mbo_i"] + 1e-9
    assert score_masks(5 - predicted, create_ground_truth(true_ids)) == pytest.approx(scores)


@pytest.mark.parametrize(
    ("protocol", "instances", "classes", "foreground"),
    [
        ("spot", [1, 0, 2, -1, -1], [5, 0, 6, -1, -1], [1, -1, 1, 1, 1]),
        ("dinosaur", [1, -1, 0, 3, -1], [5, -1, 0, 7, 8], [1, -1, 0, 1, 1]),
    ],
)
def test_protocol_rules_for_void_crowds_and_overlaps(protocol, instances, classes, foreground):
    columns = [[1, 0, 2, 3, 4], [5, 0, 6, 7, 8], [0, VOID, CROWD, OVERLAP, OVERLAP | OBJECT_OVERLAP]]
    result = PROTOCOLS[protocol].create_ground_truth(
        Labels(*(np.tile(np.int32(plane), (5, 1)) for plane in columns))
    )
    planes = (result.instances, result.classes, result.foreground)
    assert [plane[0, ::64].tolist() for plane in planes] == [instances, classes, foreground]


parametrize_sizes = pytest.mark.parametrize(
    ("width", "height"), [(500, 375), (333, 500), (427, 640), (320, 320), (101, 97)]
)


@parametrize_sizes
def test_label_geometry_matches_torchvision(width, height):
    y, x = np.mgrid[:height, :width]
    stripes = Image.fromarray((x % 7 + 7 * (y % 5)).astype(np.uint8))
    expected = TF.center_crop(TF.resize(stripes, 320, TF.InterpolationMode.NEAREST), 320)
    np.testing.assert_array_equal(crop_square_labels(np.array(stripes, np.int32), 320), expected)


@parametrize_sizes
def test_image_geometry_matches_torchvision(width, height):
    image = create_noise_image(width, height)
    assert torch.equal(
        crop_square_image(image, 224), TF.pil_to_tensor(TF.center_crop(TF.resize(image, 224), 224))
    )
    bicubic = TF.resize(TF.pil_to_tensor(image).float(), 224, TF.InterpolationMode.BICUBIC, antialias=False)
    expected = TF.center_crop(bicubic, 224).clamp(0, 255)
    torch.testing.assert_close(crop_square_image(image, 224, "bicubic").float(), expected, atol=0.51, rtol=0)


def test_masks_are_upsampled_before_argmax():
    masks = torch.tensor([[[1.0, 0.4]], [[0.0, 0.6]]])
    assert to_label_map(masks, (1, 8)).tolist() == [[0, 0, 0, 0, 0, 1, 1, 1]]


def test_grid_baseline_has_requested_cell_count():
    assert [len(np.unique(create_fixed_grid(cells, 320))) for cells in range(1, 25)] == list(range(1, 25))
    assert create_fixed_grid(6, 6)[::3, ::2].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_each_collapse_type_is_detected():
    def get_reasons(masks):
        return " ".join(check_collapse(Prediction(None, None, {"decoder": masks}))["collapse_reasons"])

    varied = (4 * torch.randn(16, 3, 5, 5, generator=torch.Generator().manual_seed(0))).softmax(dim=1)
    assert not get_reasons(varied)
    assert "alike" in get_reasons(1 / 3 + varied / 100)
    assert "one mask" in get_reasons(torch.tensor([0.1, 0.9]).view(1, 2, 1, 1).expand(16, 2, 5, 5))
    assert "same masks" in get_reasons(varied[:1].expand_as(varied))


@pytest.mark.parametrize("origin", ["generated", pytest.param("real", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("dataset", "source"), [("voc", "VOCdevkit"), ("coco", "coco")])
def test_scores_match_official_spot_code(origin, dataset, source, run_cli, request, tmp_path):
    """The expected scores come from `datasets.py` and `ocl_metrics.py` of github.com/gkakogeorgiou/spot.

    The generated data are random polygons with void outlines, overlaps, crowds and an image without objects,
    scored at commit 13c5926. Its predictions are shifted, merged and split copies of the ground truth.
    """
    root = request.getfixturevalue("real_data") if origin == "real" else ROOT / "tests/fixtures/spot-parity"
    run_cli("shards", dataset, root / source, tmp_path, "--splits", "val")
    actual = json.loads(run_cli("score", root / "scoring" / dataset, "--data", tmp_path / "val", "--json"))
    expected = json.loads((root / f"scoring/{dataset}-expected.json").read_text())
    for name, scores in expected.pop("per_image").items():
        assert actual["per_image"][name] == pytest.approx(scores, abs=0.01), name
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=0.01)


@given(st.integers(1, 9), st.integers(1, 15), st.integers(1, 15), st.integers(1, 90), st.integers(1, 90))
def test_label_map_is_argmax_of_upsampled_masks(count, rows, columns, height, width):
    masks = torch.rand(count, rows, columns, generator=torch.Generator().manual_seed(0))
    upsampled = torch.nn.functional.interpolate(masks[None], (height, width), mode="bilinear")[0]
    selected = upsampled.gather(0, torch.from_numpy(to_label_map(masks, (height, width))).long()[None])[0]
    torch.testing.assert_close(selected, upsampled.amax(dim=0))


@pytest.mark.gpu
def test_gpu_label_maps_match_cpu(gpu):
    masks = torch.rand(3, 7, 9, 11, generator=torch.Generator().manual_seed(0))
    assert (to_label_maps(masks.to("cuda"), (60, 50)) != to_label_maps(masks, (60, 50))).mean() < 1e-3


def test_ap50_ranks_masks_by_score():
    instances = np.repeat([[0, 1, 2, 3]], 4, axis=0)
    ground_truth = GroundTruth(instances, instances, instances > 0)
    predicted = np.repeat([[0, 1, 2, 0]], 4, axis=0)
    predicted[0, 3] = 3  # No mask has an IoU of 0.5 with the third object.
    best_ranking, worst_ranking = (
        score_detections([encode_detections(predicted, x, ground_truth)])
        for x in ([0, 3, 2, 1], [3, 1, 0, 2])
    )
    assert best_ranking == pytest.approx({"ap50": 100 * 67 / 101, "recall50": 100 * 2 / 3})
    assert worst_ranking == pytest.approx(
        {"ap50": best_ranking["ap50"] / 2, "recall50": best_ranking["recall50"]}
    )
