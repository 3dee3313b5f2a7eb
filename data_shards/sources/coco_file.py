"""Reading a COCO instance file, including the variants that annotation tools export."""

import json
import logging
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, Literal, NamedTuple

from data_shards.sources.coco_masks import Annotation
from data_shards.sources.mask_orientation import Size
from fg_dist.utils.errors import InputError, format_one_line

log = logging.getLogger(__name__)

AnnotationTool = Literal["COCO", "CVAT", "Label Studio", "fg-dist"]

FG_DIST_DESCRIPTION = "Model-labelled by fg-dist"
"""The `info.description` of the instance file that `fg-dist segment` writes."""
FRAMES_DIRECTORY = "coco_frames"
"""The directory next to that file with the frames of multi-frame inputs, as importers need single images."""


class ListedImage(NamedTuple):
    file_name: str
    size: Size | None
    """The (width, height). Label Studio omits it for an unlabelled image."""
    annotations: list[Annotation]
    is_frame: bool
    """Whether the file is in `FRAMES_DIRECTORY`."""


def read_instance_file(path: Path) -> tuple[list[ListedImage], AnnotationTool | None]:
    """Return the file's images, sorted by name, and the tool that wrote it, if that can be detected."""
    try:
        tool = _detect_tool(content := json.loads(path.read_bytes()), path)
        images = _parse_images(content, tool)
        return _select_first_annotator(images, path) if tool == "Label Studio" else images, tool
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        reason = f"{type(error).__name__}: {format_one_line(error)}"
        raise InputError(f"{path} is not a COCO instance file ({reason})") from error


def _detect_tool(content: dict[str, Any], path: Path) -> AnnotationTool | None:
    info = info if isinstance(info := content.get("info"), dict) else {}
    if info.get("contributor") == "Label Studio":
        return "Label Studio"
    if info.get("description") == FG_DIST_DESCRIPTION:
        return "fg-dist"
    has_attributes = any("occluded" in (x.get("attributes") or ()) for x in content["annotations"][:100])
    if has_attributes or path.name == "instances_default.json":
        return "CVAT"
    return "COCO" if info.get("contributor") == "COCO Consortium" else None


def _parse_images(content: dict[str, Any], tool: AnnotationTool | None) -> list[ListedImage]:
    # Renumber the categories from 1. Some tools start at 0, which is the background id.
    category_ids = sorted(_normalize_id(x["id"]) for x in content["categories"])
    class_indices = {category_id: index for index, category_id in enumerate(category_ids, 1)}
    crowd_flags = [bool(int(x.get("iscrowd") or 0)) for x in content["annotations"]]
    # CVAT sets `iscrowd` on every brush mask, only because COCO stores its crowds as run lengths.
    has_crowds = tool == "COCO" or not (tool == "CVAT" or all(crowd_flags))
    annotations_by_image = defaultdict[Any, list[Annotation]](list)
    for annotation, is_crowd in zip(content["annotations"], crowd_flags, strict=True):
        annotations = annotations_by_image[_normalize_id(annotation["image_id"])]
        class_index = class_indices[_normalize_id(annotation["category_id"])]
        geometry = {"segmentation": annotation.get("segmentation"), "box": annotation.get("bbox")}
        annotations.append(geometry | {"class": class_index, "crowd": is_crowd and has_crowds})
    # Merging two instance files can leave duplicates.
    for key in ("id",) if tool == "Label Studio" else ("id", "file_name"):
        for value, count in Counter(_normalize_id(image[key]) for image in content["images"]).items():
            if count > 1:
                raise ValueError(f"{count} images have the {key} {value}")
    return [
        ListedImage(
            x["file_name"].replace("\\", "/"),
            _parse_size(x),
            annotations_by_image[_normalize_id(x["id"])],
            tool == "fg-dist" and "frame_index" in x,
        )
        for x in sorted(content["images"], key=lambda image: image["file_name"])
    ]


def _select_first_annotator(images: list[ListedImage], path: Path) -> list[ListedImage]:
    """Keep only the first annotator's masks for each image.

    Label Studio lists an image once for each annotator. If combined, all of their masks would overlap.
    """
    selected: dict[str, ListedImage] = {}
    for image in images:
        previous = selected.get(image.file_name)
        if previous is None or (image.annotations and not previous.annotations):
            selected[image.file_name] = image
    if duplicate_count := len(images) - len(selected):
        log.warning("%s has %d duplicate images; using the first annotator's masks", path, duplicate_count)
    return list(selected.values())


def _parse_size(image: dict[str, Any]) -> Size | None:
    width, height = image.get("width"), image.get("height")
    return (int(width), int(height)) if width and height else None


def _normalize_id(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value
