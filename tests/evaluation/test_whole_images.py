"""Mask AP on whole images, under CutLER's protocol."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from data_shards.labels import CROWD, Labels
from data_shards.reader import Split
from fg_dist.evaluation.detection import encode_whole_image, score_whole_images


def test_masks_in_crowds_are_ignored():
    instances = np.zeros((10, 30), np.int32)
    instances[:, :10], instances[:, 10:20] = 1, 2
    predicted = np.zeros((10, 30), np.uint8)
    predicted[:, :7], predicted[:3, 10:20] = 1, 2  # An IoU of 0.7, and a part of the second object.

    def score_image(flags):
        detections = encode_whole_image(predicted, [0, 0.5, 0.9], Labels(instances, instances, flags))
        return score_whole_images([detections])

    assert score_image(CROWD * (instances == 2)) == pytest.approx({"ap": 50, "ap50": 100, "ar": 50})
    assert score_image(0 * instances) == pytest.approx({"ap": 12.6, "ap50": 25.2, "ar": 25}, abs=0.1)


def test_eval_matches_cocoeval_on_segment_outputs(fusion_run, small_val, run_cli, tmp_path):
    """Half of the model's own masks are the ground truth, so that the scores are far from 0 and 100."""
    (images := tmp_path / "images").mkdir()
    for index, sample in enumerate(Split(small_val).read(range(3))):
        sample.photo().resize((120, 80)).save(images / f"{index}.png")
    run_cli("segment", fusion_run, images, f"--out={tmp_path / 'masks'}", "--coco", "--precision=fp32")
    dataset = json.loads((tmp_path / "masks/coco.json").read_text())
    dataset |= {"annotations": dataset["annotations"][::2], "info": {}}
    (path := images / "annotations.json").write_text(json.dumps(dataset))
    run_cli("shards", "coco", path, tmp_path / "shards")
    (split,) = (tmp_path / "shards").glob("[!.]*")
    report = json.loads(run_cli("eval", fusion_run, f"--data={split}", "--protocol=cutler", "--json"))

    scorer = COCOeval(truth := COCO(path), truth.loadRes(str(tmp_path / "masks/coco_results.json")), "segm")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    assert 5 < report["ap"] < 95
    assert [report[x] for x in ("ap", "ap50", "ar")] == pytest.approx(100 * scorer.stats[[0, 1, 8]])
    assert "On whole images: mask AP" in run_cli("eval", fusion_run, f"--data={split}", "--protocol=cutler")
