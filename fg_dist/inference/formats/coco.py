"""Writing masks as COCO files."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from data_shards.sources.coco_file import FG_DIST_DESCRIPTION, FRAMES_DIRECTORY
from fg_dist.inference.formats.polygons import trace_polygons
from fg_dist.inference.progress_log import ImageResult
from fg_dist.inference.regions import Region
from fg_dist.utils.storage import OutputDirectory
from fg_dist.utils.threads import map_in_threads

PARTITION_FILES, OBJECT_FILES = ("coco.json", "coco_results.json"), ("objects.json", "objects_results.json")
"""Each is a data set of masks, and the same masks as a list, which `COCO.loadRes` reads."""

_COCO_STEM = re.compile(r"(?:COCO_[a-z]+[0-9]{4}_)?([0-9]{12})")
_NUMERIC_STEM = re.compile(r"(?:COCO_[a-z]+[0-9]{4}_)?([0-9]{1,15})")

type _Annotation = dict[str, Any]


def write_coco(
    outputs: OutputDirectory,
    entries: Sequence[ImageResult],
    read_labels: Callable[[ImageResult], np.ndarray],
    extract_masks: Callable[[ImageResult, np.ndarray], Iterable[Region]],
    names: tuple[str, str],
    *,
    category: str,
    polygons: bool,
) -> None:
    """Write a data set and its results atomically, as `names`.

    With `polygons`, the data set has polygons. The results always have RLE, which `loadRes` requires.
    """

    def read_annotations(entry: ImageResult) -> tuple[tuple[int, ...], list[tuple[_Annotation, _Annotation]]]:
        regions = extract_masks(entry, labels := read_labels(entry))
        return labels.shape, [
            _build_annotations(x, entry.scores[x.label], polygons=polygons) for x in regions
        ]

    images, annotation_ids = list[dict[str, Any]](), count(1)
    with ExitStack() as stack:
        paths = (stack.enter_context(outputs.write_atomically(name)) for name in names)
        dataset, results = files = [stack.enter_context(path.open("w")) for path in paths]
        dataset.write(f'{{"info": {{"description": "{FG_DIST_DESCRIPTION}"}}, "annotations": [')
        results.write("[")
        encoded = map_in_threads(read_annotations, entries)
        for entry, image_id, ((height, width), pairs) in zip(
            entries, _assign_image_ids(entries), encoded, strict=True
        ):
            location = _locate_image(entry, outputs.path)
            images.append({"id": image_id, **location, "height": height, "width": width})
            for pair in pairs:
                ids = {"id": next(annotation_ids), "image_id": image_id}
                for file, annotation in zip(files, pair, strict=True):
                    file.write("," * (ids["id"] > 1) + json.dumps(ids | annotation))
        dataset.write(
            f'], "categories": [{{"id": 1, "name": "{category}"}}], "images": {json.dumps(images)}}}'
        )
        results.write("]")


def _locate_image(entry: ImageResult, output_directory: Path) -> dict[str, Any]:
    if entry.frame_index is None:
        return {"file_name": entry.file_name}
    # Absolute, since importers resolve a relative `file_name` against the directory of the inputs.
    path = output_directory.resolve() / FRAMES_DIRECTORY / f"{entry.name}.png"
    return {"file_name": str(path), "source_file_name": entry.file_name, "frame_index": entry.frame_index}


def _assign_image_ids(entries: Sequence[ImageResult]) -> list[int]:
    """Parse the ids of COCO file names, or of numeric names if all are. Other images get the next ids."""

    def parse_unique_ids(pattern: re.Pattern[str]) -> list[int | None]:
        matches = (pattern.fullmatch(Path(x.file_name).stem) for x in entries)
        counts = Counter(ids := [int(match[1]) if match else None for match in matches])
        return [x if counts[x] == 1 else None for x in ids]

    if None in (ids := parse_unique_ids(_NUMERIC_STEM)):
        ids = parse_unique_ids(_COCO_STEM)
    unused_ids = count(max(x or 0 for x in ids) + 1)
    return [next(unused_ids) if x is None else x for x in ids]


def _build_annotations(region: Region, score: float, *, polygons: bool) -> tuple[_Annotation, _Annotation]:
    """Return the data set's and the results' annotation."""
    encoded = rle.encode(np.asfortranarray(region.mask).view(np.uint8))
    result = {
        "category_id": 1,
        "label_index": region.label,  # FiftyOne reserves the key `label`.
        "score": score,
        "area": int(rle.area(encoded)),
        "iscrowd": 0,
        "segmentation": {"size": region.image_shape, "counts": encoded["counts"].decode()},
    }
    # A result has no `bbox`: `loadRes` would take the box's area for the mask's, and computes a missing box.
    annotation = result | {"bbox": rle.toBbox(encoded).tolist()}
    if polygons:
        annotation["segmentation"] = [x.ravel().tolist() for x in trace_polygons(region)]
    return annotation, result
