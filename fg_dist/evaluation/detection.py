"""Class-agnostic mask AP and recall, as pycocotools computes them."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from data_shards.labels import BOX, CROWD, Labels
from fg_dist.evaluation.metrics import encode_runs
from fg_dist.evaluation.protocols import IGNORED, GroundTruth

MAX_DETECTIONS = 100
COCO_THRESHOLDS = np.linspace(0.5, 0.95, 10)


class Detections(NamedTuple):
    """The true objects and the predicted masks of one image, as COCO annotations without ids."""

    objects: list[dict[str, Any]]
    masks: list[dict[str, Any]]


def encode_detections(predicted: np.ndarray, scores: Sequence[float], truth: GroundTruth) -> Detections:
    """Encode a map (H, W) of ids, each with its entry in `scores`. Ignored pixels belong to no mask."""
    # Run lengths go down the columns. Transposing each map once avoids a copy of every mask.
    instances = np.asfortranarray(truth.instances)
    predicted_ids = np.where(instances == IGNORED, IGNORED, np.asfortranarray(predicted, dtype=np.int16))
    objects = [_encode_annotation(instances == x) for x in _find_unique_ids(instances) if x > 0]
    mask_ids = [x for x in _find_unique_ids(predicted_ids) if x != IGNORED]
    masks = [_encode_annotation(predicted_ids == x) | {"score": scores[x]} for x in mask_ids]
    return Detections(objects, masks)


def encode_whole_image(predicted: np.ndarray, scores: Sequence[float], labels: Labels) -> Detections:
    """Encode a whole image under CutLER's protocol.

    A mask within a crowd region, or within the box of an object that has no mask, is not counted.
    """
    instances, predicted = np.asfortranarray(labels.instances), np.asfortranarray(predicted)
    crowd_ids = np.unique(instances[labels.has_flags(CROWD)])
    objects = [
        _encode_annotation(instances == x) | {"iscrowd": int(x in crowd_ids)}
        for x in _find_unique_ids(instances)
        if x > 0
    ]
    if (boxes := labels.has_flags(BOX)).any():
        objects.append(_encode_annotation(boxes) | {"iscrowd": 1})
    mask_ids = _find_unique_ids(predicted)
    return Detections(objects, [_encode_annotation(predicted == x) | {"score": scores[x]} for x in mask_ids])


def score_detections(images: Sequence[Detections]) -> dict[str, float]:
    """Return `ap50` and `recall50` over all the images, in percent."""
    (precision,), (recall,) = _compute_precision_and_recall(images, COCO_THRESHOLDS[:1])
    return {"ap50": precision, "recall50": recall}


def score_whole_images(images: Sequence[Detections]) -> dict[str, float]:
    """Return COCO's `ap`, `ap50` and `ar` over all the images, in percent."""
    precisions, recalls = _compute_precision_and_recall(images, COCO_THRESHOLDS)
    return {"ap": fmean(precisions), "ap50": precisions[0], "ar": fmean(recalls)}


def _compute_precision_and_recall(
    images: Sequence[Detections], thresholds: np.ndarray
) -> tuple[list[float], list[float]]:
    """Return the average precision and the recall at each of the IoU `thresholds`."""
    with redirect_stdout(io.StringIO()):  # Pycocotools prints its progress.
        objects, masks = (_build_coco_index(annotations) for annotations in zip(*images, strict=True))
        scorer = COCOeval(objects, masks, "segm")
        scorer.params.iouThrs, scorer.params.maxDets = thresholds, [MAX_DETECTIONS]
        scorer.params.areaRng = scorer.params.areaRng[:1]  # The first range holds objects of every size.
        scorer.evaluate()
        scorer.accumulate()
    precisions, recalls = (scorer.eval[name].reshape(len(thresholds), -1) for name in ("precision", "recall"))
    return (100 * precisions.mean(axis=1)).tolist(), (100 * recalls.mean(axis=1)).tolist()


def _find_unique_ids(plane: np.ndarray) -> np.ndarray:
    """Return the distinct ids of a column-major map. Sorting its runs is faster than sorting its pixels."""
    (values,), _ = encode_runs(plane.T)
    return np.unique(values)


def _encode_annotation(mask: np.ndarray) -> dict[str, Any]:
    encoded = rle.encode(np.asfortranarray(mask).view(np.uint8))
    return {"segmentation": encoded, "area": int(rle.area(encoded)), "category_id": 1, "iscrowd": 0}


def _build_coco_index(images: Sequence[list[dict[str, Any]]]) -> Any:
    annotations = [x | {"image_id": image_id} for image_id, entries in enumerate(images) for x in entries]
    coco: Any = COCO()
    coco.dataset = {
        # The sizes are only read to draw polygons, and these masks are already run lengths.
        "images": [{"id": image_id, "height": 0, "width": 0} for image_id in range(len(images))],
        "annotations": [x | {"id": annotation_id} for annotation_id, x in enumerate(annotations, 1)],
        "categories": [{"id": 1}],
    }
    coco.createIndex()
    return coco
