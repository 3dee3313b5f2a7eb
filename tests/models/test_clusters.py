"""The `clusters` host, and the inference-time overrides of `num_slots` and `image_size`."""

import json

import numpy as np
import pytest
import torch
from helpers import build_fusion_task, create_noise_image, load_metrics, load_results, train
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import fg_dist
from data_shards.reader import Split
from fg_dist.layers.merging import find_clusters
from fg_dist.transforms.geometry import crop_square_image


@pytest.fixture(scope="module")
def clusters_flags(stage_flags, host_flags):
    return [*stage_flags["fusion"], *host_flags["clusters"]]


@pytest.fixture(scope="module")
def clusters_run(clusters_flags, shards, tmp_path_factory):
    extra_flags = ["--clusters.test_size=96", f"--data.val={shards / 'val'}"]
    return train("fusion", tmp_path_factory.mktemp("clusters"), *clusters_flags, *extra_flags)


def test_untrained_masks_equal_key_clusters(clusters_flags, shards):
    images = torch.stack([crop_square_image(x.photo(), 128) for x in Split(shards / "val").read_spaced(3)])
    prediction = build_fusion_task(*clusters_flags).model.infer(images)
    expected = find_clusters(prediction.keys, prediction.foreground, 6).argmax(dim=-1)
    assert torch.equal(prediction.reported_masks.argmax(dim=1).flatten(1), expected)


def test_evaluation_uses_test_size_without_gate(clusters_run):
    report = load_results(clusters_run)["val"]
    assert list(report["sources"]) == ["slot+edges", "slot", "clusters", "indicator+edges", "indicator"]
    assert list(report["baselines"]) == ["untrained clusters", "grid of 6", "all foreground"]
    assert fg_dist.load(clusters_run).model.image_size == 96
    assert load_metrics(clusters_run)[0].keys() >= {"pairs", "attention", "reconstruction"}


@pytest.mark.parametrize("num_slots", [1, 3, 40])
def test_any_slot_count_at_any_aspect_ratio(num_slots, clusters_run):
    segmenter = fg_dist.load(clusters_run, num_slots=num_slots, image_size=128)
    images = [
        create_noise_image(200, 50),
        create_noise_image(60, 60),
        create_noise_image(200, 50, 1),
        create_noise_image(1, 900),
    ]
    input_shapes = []
    segmenter.model.backbone.vit.patch_embed.register_forward_pre_hook(
        lambda _, x: input_shapes.append(x[0].shape)
    )
    batched_results = segmenter.segment(images, refine="none")
    assert sorted(input_shapes) == [(1, 3, 64, 256), (1, 3, 64, 256), (1, 3, 128, 128), (1, 3, 256, 64)]
    for image, result in zip(images, batched_results, strict=True):
        assert result.labels.shape == image.size[::-1]
        assert len(result.slots) == len(result.scores) == len(result.boxes) == num_slots
        assert np.array_equal(result.labels, segmenter.segment(image, refine="none")[0].labels)


def test_boxes_are_tight(clusters_run):
    (result,) = fg_dist.load(clusters_run, num_slots="auto").segment(create_noise_image(90, 70))
    for label, box in enumerate(result.boxes):
        rows, columns = np.nonzero(result.labels == label)
        expected_box = (
            [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else [0] * 4
        )
        assert box.tolist() == expected_box
    assert 0 <= result.scores.min() < result.scores.max() <= 1


def test_cocoeval_accepts_segment_output(clusters_run, run_cli, tmp_path):
    for image_id in (139, 285):
        create_noise_image(80, 60, image_id).save(tmp_path / f"{image_id:012}.jpg")
    run_cli("segment", clusters_run, *tmp_path.glob("*.jpg"), f"--out={tmp_path}/out", "--coco")
    ground_truth = COCO(tmp_path / "out/coco.json")
    assert sorted(ground_truth.getImgIds()) == [139, 285]
    for iou_type in ("segm", "bbox"):
        evaluator = COCOeval(
            ground_truth, ground_truth.loadRes(str(tmp_path / "out/coco_results.json")), iou_type
        )
        evaluator.evaluate()
        evaluator.accumulate()
        assert evaluator.eval["precision"][0, :, 0, 0, -1].mean() == pytest.approx(1)


def test_size_overrides_equal_to_training_sizes_keep_scores(fusion_run, run_cli, shards):
    eval_flags = [f"--data={shards / 'val'}", "--json"]
    report = json.loads(run_cli("eval", fusion_run, *eval_flags, "--num_slots=6", "--image_size=64"))
    assert report["sources"] == load_results(fusion_run)["val"]["sources"]


def test_dinosaur_accepts_num_slots_override(fusion_run):
    (result,) = fg_dist.load(fusion_run, num_slots=3).segment(create_noise_image(40, 30), refine="none")
    assert len(result.slots) == 3


def test_transformer_decoder_accepts_image_size_override(stage_flags, tmp_path):
    decoder_flags = ["--dinosaur.decoder=transformer", "--dinosaur.transformer_depth=1", "--steps=1"]
    model = fg_dist.load(
        train("fusion", tmp_path, *stage_flags["fusion"], *decoder_flags), image_size=96
    ).model
    assert model.infer(torch.zeros(1, 3, 96, 96, dtype=torch.uint8)).reported_masks.shape == (1, 6, 6, 6)


def test_unsupported_size_overrides_are_rejected(
    fusion_run, clusters_run, indicator_run, run_failing_cli, shards
):
    for run, flag, message in [
        (fusion_run, "--image_size=96", "require image_size=64; got 96"),
        (fusion_run, "--num_slots=auto", "requires a clustering model"),
        (indicator_run, "--num_slots=3", "must be 2 for an indicator"),
        (clusters_run, "--image_size=2000", "image_size must be at most 1120"),
        (clusters_run, "--num_slots=many", "num_slots must be"),
    ]:
        assert message in run_failing_cli("eval", run, f"--data={shards / 'val'}", flag)


def test_centered_keys_are_shift_invariant(stage_flags, host_flags):
    flags = [*stage_flags["fusion"], *host_flags["clusters"], "--clusters.centre_keys=true"]
    model = build_fusion_task(*flags).model.eval()
    inputs, _ = model.prepare_inference_inputs(torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8))
    shifted = inputs._replace(keys=inputs.keys + torch.randn(2, 1, 1, model.backbone.width))
    torch.testing.assert_close(
        *(model.host.encode(x).embedding for x in (inputs, shifted)), atol=1e-4, rtol=0
    )
