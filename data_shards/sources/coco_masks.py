"""Converting an image's COCO annotations to label planes."""

from math import ceil, floor
from typing import Any

import numpy as np
from pycocotools import mask as rle

from data_shards.labels import BOX, CROWD, OBJECT_OVERLAP, OVERLAP, Labels
from data_shards.mask_files import MAX_IDS

Annotation = dict[str, Any]
"""One object: `segmentation` and `box` as in the file, `class` counted from 1, and a `crowd` flag."""


def rasterize_annotations(annotations: list[Annotation], height: int, width: int) -> Labels:
    """Rasterize annotations. On overlap, objects take precedence over crowds, and then the higher class."""
    # Flat and column-major, as pycocotools decodes.
    instances, classes = np.zeros((2, width * height), np.uint16)
    flags = np.zeros(width * height, np.uint8)
    with_masks = [x for x in annotations if x["segmentation"]]
    with_masks.sort(key=lambda x: (not x["crowd"], x["class"]))
    if len(with_masks) > MAX_IDS:
        raise ValueError(f"the image has {len(with_masks):,} masks, and the limit is {MAX_IDS:,}")
    for box in (x["box"] for x in annotations if not x["segmentation"] and x["box"]):
        left, top, box_width, box_height = map(float, box)
        columns = slice(*np.clip([floor(left), ceil(left + box_width)], 0, None))
        rows = slice(*np.clip([floor(top), ceil(top + box_height)], 0, None))
        flags.reshape(width, height)[columns, rows] = BOX
    for instance_id, annotation in enumerate(with_masks, 1):
        mask = _decode_segmentation(annotation["segmentation"], height, width)
        pixels = np.flatnonzero(mask.ravel("F").view(bool))
        is_covered = instances[pixels] > 0
        has_object = is_covered & (flags[pixels] & CROWD == 0)
        flags[pixels] = OVERLAP * is_covered | (CROWD if annotation["crowd"] else OBJECT_OVERLAP * has_object)
        instances[pixels], classes[pixels] = instance_id, annotation["class"]
    return Labels(instances, classes, flags).map(lambda plane: plane.reshape(width, height).T)


def scale_annotation(annotation: Annotation, scale_x: float, scale_y: float) -> Annotation:
    """Scale an annotation's polygons and box by these factors. Run-length masks are left unchanged."""

    def scale_points(points: list[float]) -> list[float]:
        return (np.array(points, dtype=float).reshape(-1, 2) * (scale_x, scale_y)).ravel().tolist()

    polygons, box = annotation["segmentation"], annotation["box"]
    polygons = list(map(scale_points, polygons)) if isinstance(polygons, list) else polygons
    return annotation | {"segmentation": polygons, "box": box and scale_points(box)}


def _decode_segmentation(segmentation: list[Any] | dict[str, Any], height: int, width: int) -> np.ndarray:
    """Decode polygons, or plain or compressed run lengths, to a binary mask (H, W)."""
    if isinstance(segmentation, list):
        if not (polygons := _parse_polygons(segmentation, max_coordinate=100 * max(height, width))):
            return np.zeros((height, width), np.uint8)
        return rle.decode(rle.merge(rle.frPyObjects(polygons, height, width)))
    if list(map(int, segmentation["size"])) != [height, width]:
        raise ValueError(f"the mask has size {segmentation['size']}; expected {[height, width]}")
    encoded: Any = {"size": [height, width], "counts": segmentation["counts"]}
    if isinstance(encoded["counts"], list):
        if sum(map(int, encoded["counts"])) != height * width:
            raise ValueError(f"the run lengths must sum to the pixel count {height * width}")
        encoded = rle.frPyObjects(encoded, height, width)
    return rle.decode(encoded)


def _parse_polygons(segmentation: list[Any], *, max_coordinate: int) -> list[list[float]]:
    # Some tools omit the list around a single polygon, or store its points as pairs.
    is_single_polygon = all(np.size(part) <= 2 for part in segmentation)
    polygons = [np.array(x, float).ravel() for x in ([segmentation] if is_single_polygon else segmentation)]
    # pycocotools would run out of memory on a larger coordinate.
    if not all((np.abs(x) <= max_coordinate).all() for x in polygons):
        raise ValueError(f"a polygon coordinate is NaN or exceeds ±{max_coordinate}")
    return [x.tolist() for x in polygons if len(x) >= 6]  # pycocotools would read two points as a box.
