"""PASCAL VOC: one split for each list in `ImageSets/Segmentation`."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from data_shards.images import encode_png, open_image, open_single_frame, undo_orientation
from data_shards.labels import CLASSES, INSTANCES, require_mask_size
from data_shards.mask_files import VOC_VOID, compact_ids, find_void_palette_index, read_mask_file
from data_shards.sources import Contents, Record
from data_shards.sources.mask_orientation import MaskOrientation, get_mask_geometry, infer_mask_orientation
from fg_dist.utils.errors import InputError

LIST_DIRECTORY = "ImageSets/Segmentation"
MASK_DIRECTORIES = {INSTANCES: "SegmentationObject", CLASSES: "SegmentationClass"}


def list_splits(source: Path, *, drawn_on: MaskOrientation | None = None) -> dict[str, list[Record]]:
    root = _find_root(source)
    lists = {path.stem: _read_list(path, root) for path in sorted((root / LIST_DIRECTORY).glob("[!.]*.txt"))}
    if not lists:
        raise InputError(f"{root / LIST_DIRECTORY} contains no .txt list of images")
    masks = {name: _find_masks(root, name) for names in lists.values() for name in names}
    pairs = ((_get_image_path(root, x), masks[x][INSTANCES]) for x in masks if masks[x])
    drawn_on = drawn_on or infer_mask_orientation(pairs)
    # `labelmap.txt` marks a CVAT export. The official VOC images were annotated as they are stored.
    drawn_on = drawn_on or ("upright" if (root / "labelmap.txt").exists() else None)
    drawn_on = drawn_on or ("stored" if re.fullmatch(r"VOC20(0[7-9]|1[0-2])", root.resolve().name) else None)

    def create_record(name: str) -> Record:
        image_path = _get_image_path(root, name)
        read = partial(_read_image_and_labels, image_path, masks[name], drawn_on)
        path, files = image_path.relative_to(root).as_posix(), (image_path, *masks[name].values())
        return Record(name, path, read, void=VOC_VOID, files=files, mask_options=str(drawn_on))

    return {split: list(map(create_record, names)) for split, names in lists.items()}


def _find_root(source: Path) -> Path:
    if not source.is_dir():
        raise InputError(f"{source} is not a directory")
    candidates = [source, *source.glob("VOC*"), *source.glob("VOCdevkit/VOC*")]
    roots = sorted(root for root in candidates if (root / LIST_DIRECTORY).is_dir())
    if not roots:
        raise InputError(f"{source} is not a VOC directory: it has no {LIST_DIRECTORY}")
    if len(roots) > 1:
        raise InputError(f"{source} contains several VOC years; specify one: {' or '.join(map(str, roots))}")
    return roots[0]


def _read_list(path: Path, root: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text") from error
    return list(dict.fromkeys(_parse_image_name(line.strip(), root) for line in lines if line.strip()))


def _parse_image_name(line: str, root: Path) -> str:
    """Parse the image name in one line of a list. It may contain spaces, and other columns may follow."""
    # Published `trainaug` lists have the form "/JPEGImages/NAME.jpg /SegmentationClassAug/NAME.png".
    if match := re.match(r'"(.+?)"|(.+?)\.jpg(?:\s|$)', line):
        return Path(match[1] or match[2]).name
    candidates = [Path(x).name for x in (line, line.rsplit(maxsplit=1)[0], line.split()[0])]
    return next((name for name in candidates if _get_image_path(root, name).exists()), candidates[0])


def _get_image_path(root: Path, name: str) -> Path:
    return root / "JPEGImages" / f"{name}.jpg"


def _find_masks(root: Path, name: str) -> dict[str, Path]:
    masks = {member: root / directory / f"{name}.png" for member, directory in MASK_DIRECTORIES.items()}
    return masks if all(path.exists() for path in masks.values()) else {}


def _read_image_and_labels(path: Path, masks: dict[str, Path], drawn_on: MaskOrientation | None) -> Contents:
    content, labels = path.read_bytes(), {member: x.read_bytes() for member, x in masks.items()}
    for member, mask_path in masks.items():
        with open_image(content, path) as image:
            mask_size, exif_orientation = get_mask_geometry(image, path, drawn_on)
        with open_single_frame(labels[member], mask_path) as mask_image:
            properties = (exif_orientation, mask_image.size, mask_image.format, len(mask_image.getbands()))
            is_canonical = properties == (1, mask_size, "PNG", 1)
            if is_canonical and find_void_palette_index(mask_image) == VOC_VOID:
                continue  # The official VOC files are packed unchanged.
        mask = read_mask_file(mask_path)
        require_mask_size(mask.ids.shape[::-1], mask_size, path)
        if is_canonical and mask.void_id is None:
            continue
        is_void = mask.ids == (VOC_VOID if mask.void_id is None else mask.void_id)
        ids = compact_ids(mask.ids * ~is_void, mask_path)
        ids = np.where(is_void, VOC_VOID, ids + (ids >= VOC_VOID))
        labels[member] = encode_png(undo_orientation(ids.astype(np.uint16), exif_orientation))
    return content, labels
