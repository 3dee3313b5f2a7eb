"""Per-image metrics in percent, from contingency tables. A score is None if there is no object to find."""

from collections.abc import Iterable

import numpy as np
import scipy  # Submodules load on first use, which saves every job half a second at its start.

from fg_dist.evaluation.protocols import IGNORED, GroundTruth

Scores = dict[str, float | None]


def score_masks(predicted: np.ndarray, truth: GroundTruth) -> Scores:
    """Score a map (H, W) of small non-negative ids."""
    scores = score_counts(*compute_contingency_tables(predicted, truth.instances, truth.classes))
    # By convention, an image without objects has an FG-ARI of 100. An image whose objects have only boxes
    # is not scored.
    return scores | {"fg_ari": None} if truth.has_box_only_objects and scores["mbo_i"] is None else scores


def score_counts(instances: np.ndarray, classes: np.ndarray) -> Scores:
    instance_iou, class_iou = compute_object_iou(instances), compute_object_iou(classes)
    matched = instance_iou[scipy.optimize.linear_sum_assignment(instance_iou, maximize=True)]
    return {
        "mbo_i": _to_percent(instance_iou.max(axis=1).sum(), len(instance_iou)),
        "mbo_c": _to_percent(class_iou.max(axis=1).sum(), len(class_iou)),
        "miou": _to_percent(matched.sum(), len(instance_iou)),
        "fg_ari": 100 * compute_adjusted_rand_index(instances[1:]),
    }


def score_foreground(predicted: np.ndarray, truth: GroundTruth) -> Scores:
    """Score a boolean foreground map (H, W) against the union of all objects."""
    objects = truth.foreground == 1
    union = np.count_nonzero(objects | predicted & (truth.foreground == 0))
    return {"fg_iou": _to_percent(np.count_nonzero(objects & predicted), union if objects.any() else 0)}


def match_objects(
    predicted: np.ndarray, truth: GroundTruth, mask_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each mask's best IoU with an object, and that object's class and box. Without one, all are 0.

    A box is the left, top, right and bottom, from 0 to 1.
    """
    (counts,) = compute_contingency_tables(predicted, truth.instances)
    objects = np.flatnonzero(counts[1:].any(axis=1)) + 1
    # Row 0 represents "no object".
    iou = np.pad(compute_object_iou(counts), [(1, 0), (0, mask_count - counts.shape[1])])
    classes = [np.bincount(truth.classes[truth.instances == x].clip(0)).argmax() for x in objects]
    spans = filter(None, scipy.ndimage.find_objects(truth.instances.clip(0)))
    boxes = np.array([[0] * 4, *([x.start, y.start, x.stop, y.stop] for y, x in spans)]) / (
        2 * predicted.shape[::-1]
    )
    best = iou.argmax(axis=0)
    return iou.max(axis=0).astype(np.float32), np.array([0, *classes])[best], boxes[best].astype(np.float32)


def compute_contingency_tables(predicted: np.ndarray, *truths: np.ndarray) -> list[np.ndarray]:
    """Return pixel counts for each ground truth, by true id (rows, from 0) and predicted id (columns).

    Ignored pixels are not counted.
    """
    (ids, *true_ids), lengths = encode_runs(predicted, *truths)
    tables, columns = [], ids.max() + 1
    for true in true_ids:
        rows = true.max(initial=0) + 1 - IGNORED
        counts = np.bincount((true - IGNORED) * columns + ids, lengths, rows * columns)
        tables.append(counts.astype(np.int64).reshape(rows, columns)[-IGNORED:])
    return tables


def encode_runs(*planes: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each plane's values in the runs of pixels over which no plane changes, and the runs' lengths.

    Masks change rarely along a row, so there are far fewer runs than pixels.
    """
    pixels = [plane.ravel() for plane in planes]
    ends_run = np.zeros(planes[0].size, dtype=bool)
    ends_run[-1] = True
    for plane in pixels:
        ends_run[:-1] |= plane[:-1] != plane[1:]
    ends = np.flatnonzero(ends_run)
    return [plane[ends].astype(np.intp) for plane in pixels], np.diff(ends, prepend=-1)


def compute_object_iou(counts: np.ndarray) -> np.ndarray:
    """Return the IoU of each non-empty object (rows) with each mask. Background counts in the union."""
    objects = counts[1:][counts[1:].any(axis=1)]
    return objects / (objects.sum(axis=1, keepdims=True) + counts.sum(axis=0) - objects)


def compute_adjusted_rand_index(counts: np.ndarray) -> float:
    """Return a contingency table's ARI. As in scikit-learn, it is 1 for trivially equal partitions."""

    def count_pairs(sizes: np.ndarray) -> int:
        return int((sizes * (sizes - 1)).sum())

    true, predicted = count_pairs(counts.sum(axis=1)), count_pairs(counts.sum(axis=0))
    expected = true * predicted / max(count_pairs(counts.sum()), 1)
    span = (true + predicted) / 2 - expected
    return (count_pairs(counts) - expected) / span if span > 0 else 1.0


def average_scores(per_image: Iterable[Scores]) -> Scores:
    """Return each score's mean over the images that have it."""
    columns: dict[str, list[float]] = {}
    for scores in per_image:
        for name, value in scores.items():
            columns.setdefault(name, []).extend([] if value is None else [value])
    return {name: float(np.mean(values)) if values else None for name, values in columns.items()}


def _to_percent(total: float | np.number, count: int | np.integer) -> float | None:
    return float(100 * total / count) if count else None
