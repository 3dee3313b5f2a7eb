"""COCO, and other tools' exports in its format: one split for each instance file whose images exist."""

import logging
import os
import posixpath
import re
from collections import Counter
from functools import partial
from pathlib import Path, PurePosixPath

from data_shards.images import encode_png, get_image_names, open_image, undo_orientation
from data_shards.labels import CLASSES, FLAGS, INSTANCES, require_mask_size
from data_shards.sources import Contents, Record
from data_shards.sources.coco_file import FRAMES_DIRECTORY, AnnotationTool, ListedImage, read_instance_file
from data_shards.sources.coco_masks import rasterize_annotations, scale_annotation
from data_shards.sources.mask_orientation import MaskOrientation, get_mask_geometry, infer_mask_orientation
from fg_dist.utils.errors import InputError

log = logging.getLogger(__name__)

_INSTANCE_FILE_PATTERNS = (
    "annotations/instances_*.json",  # COCO and CVAT
    "*/_annotations.coco.json",  # Roboflow
    "labels.json",  # FiftyOne
    "*/labels.json",  # FiftyOne
    "result.json",  # Label Studio
    "result_coco.json",  # Label Studio
)
_SPLIT_ALIASES = {"valid": "val", "validation": "val", "default": "train"}
# Label Studio's sizes are misleading: it records the stored size, but displays the image upright.
_TOOL_ORIENTATIONS: dict[AnnotationTool | None, MaskOrientation] = {
    "COCO": "stored",
    "Label Studio": "upright",
    "fg-dist": "upright",
}


def list_splits(
    source: Path, *, photos: Path | None = None, drawn_on: MaskOrientation | None = None
) -> dict[str, list[Record]]:
    """List the records by split.

    `source` is the data set's directory, or one instance file. `photos` overrides the image search path.
    """
    if not source.exists():
        raise InputError(f"{source} is not a directory or an instance file")
    matches = (path for pattern in _INSTANCE_FILE_PATTERNS for path in source.glob(pattern))
    files = [source] if source.is_file() else sorted(matches)
    if not files:
        patterns = ", ".join(_INSTANCE_FILE_PATTERNS)
        raise InputError(f"{source} has none of {patterns}; pass the instance file itself")
    records_by_split: dict[str, list[Record]] = {}
    for file in files:
        name = _get_split_name(file, is_nested=source.is_dir() and file.parent != source)
        if records := _list_records(file.absolute(), name, photos, drawn_on):
            if name in records_by_split:
                raise InputError(f"{source} has two instance files for the split '{name}'; pass one of them")
            records_by_split[name] = records
    if not records_by_split:
        raise InputError(f"{source} has annotations but no image directory; specify it with --photos")
    short_names = {name: re.sub(r"(?<=[a-z])\d{4}$", "", name) for name in records_by_split}
    short_names = {name: _SPLIT_ALIASES.get(x, x) for name, x in short_names.items()}
    if len(set(short_names.values())) < len(short_names):
        return records_by_split
    return {short_names[name]: records for name, records in records_by_split.items()}


def _get_split_name(file: Path, *, is_nested: bool) -> str:
    if file.stem.startswith("instances_"):
        return file.stem.removeprefix("instances_")
    directory = file.parent.resolve().name
    is_named_split = file.name == "labels.json" and directory in ("val", "valid", "validation", "test")
    return directory if is_nested or is_named_split or file.name == "_annotations.coco.json" else "train"


def _list_records(
    file: Path, split: str, image_directory: Path | None, drawn_on: MaskOrientation | None
) -> list[Record]:
    images, tool = read_instance_file(file)
    parent, root = file.parent, file.parent.parent
    directories = [parent, parent / "images", parent / "data"]
    if parent.name == "annotations":
        directories = [root / "images" / split, root / split, root / "images", *directories, root]
    located = _locate_images(images, [image_directory] if image_directory else directories, file)
    if not located:
        log.warning("Skipped: %s, whose images were not found", file)
        return []
    path, count = Counter(directory / path for directory, path in located).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} images of {file} resolve to the same file {path}")
    names = get_image_names([path for _, path in located])
    paths = [directory / path for directory, path in located]

    sizes = ((path, x.size) for path, x in zip(paths, images, strict=True) if x.size)
    drawn_on = drawn_on or _TOOL_ORIENTATIONS.get(tool) or infer_mask_orientation(sizes)
    drawn_on = drawn_on or ("upright" if tool == "CVAT" else None)
    box_counts = [sum(not x["segmentation"] for x in image.annotations) for image in images]
    has_masks = not sum(box_counts) or sum(box_counts) < sum(len(image.annotations) for image in images)
    if not has_masks:
        log.warning("%s has only boxes, so its images can be trained on but not scored", file)
    elif sum(box_counts):
        log.warning("%d object(s) of %s have only a box, and are excluded from scores", sum(box_counts), file)
    return [
        Record(
            name,
            os.path.relpath(path, root),
            partial(_read_image_and_labels, path, image if has_masks else None, tool, drawn_on),
            files=(path, file),
            mask_options=str(drawn_on),
            num_boxes=num_boxes * has_masks,
        )
        for name, path, image, num_boxes in zip(names, paths, images, box_counts, strict=True)
    ]


def _locate_images(
    images: list[ListedImage], directories: list[Path], file: Path
) -> list[tuple[Path, PurePosixPath]]:
    """Return each image's directory and relative path, or an empty list if no directory contains them."""
    located: dict[str, tuple[Path, PurePosixPath]] = {}
    for is_frame in {image.is_frame for image in images}:
        file_names = [image.file_name for image in images if image.is_frame == is_frame]
        search_directories = [file.parent / FRAMES_DIRECTORY] if is_frame else directories
        directory, paths = _find_image_directory(search_directories, file_names)
        if not directory:
            return []
        located |= {name: (directory, path) for name, path in zip(file_names, paths, strict=True)}
    return [located[image.file_name] for image in images]


def _find_image_directory(
    search_directories: list[Path], file_names: list[str]
) -> tuple[Path | None, list[PurePosixPath]]:
    """Return the first of `search_directories` that contains any of the images, and their relative paths.

    A file name may be a path on the exporter's machine. Only its trailing parts are used, so it cannot
    escape the directory.
    """
    paths = [PurePosixPath(re.sub(r"^(/|\.\.(/|$))+", "", posixpath.normpath(x)) or "_") for x in file_names]

    def find_trailing_path(directory: Path, path: PurePosixPath) -> PurePosixPath | None:
        candidates = (PurePosixPath(*path.parts[start:]) for start in range(len(path.parts)))
        return next((candidate for candidate in candidates if (directory / candidate).is_file()), None)

    for directory in search_directories:
        if any((directory / path).is_file() for path in paths[:100]):
            return directory, paths
    for directory in search_directories:
        if any(find_trailing_path(directory, path) for path in paths[:100]):
            return directory, [find_trailing_path(directory, path) or path for path in paths]
    return None, paths


def _read_image_and_labels(
    path: Path, image: ListedImage | None, tool: AnnotationTool | None, drawn_on: MaskOrientation | None
) -> Contents:
    content = path.read_bytes()
    if not image or not (image.size or image.annotations):
        return content, {}
    with open_image(content, path) as pillow_image:
        # Without annotations, the orientation makes no difference.
        drawn_on = drawn_on or (None if image.annotations else "stored")
        mask_size, exif_orientation = get_mask_geometry(pillow_image, path, drawn_on)
    annotations, size = image.annotations, image.size or mask_size
    try:
        if tool == "Label Studio" and size == mask_size[::-1] != mask_size:
            # Label Studio's points are percentages of the upright image, multiplied by the stored size.
            scales = mask_size[0] / size[0], mask_size[1] / size[1]
            annotations = [scale_annotation(x, *scales) for x in annotations]
        else:
            require_mask_size(size, mask_size, path)
        labels = rasterize_annotations(annotations, *mask_size[::-1])
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise InputError(f"an annotation of {path} is malformed: {error}") from error
    planes = {INSTANCES: labels.instances, CLASSES: labels.classes}
    planes |= {FLAGS: labels.flags} if labels.flags.any() else {}
    return content, {name: encode_png(undo_orientation(x, exif_orientation)) for name, x in planes.items()}
