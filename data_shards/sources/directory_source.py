"""A directory of images, with optional masks."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from data_shards.frames import count_frames, extract_frame, format_frame_name
from data_shards.images import (
    JPEG_SUFFIXES,
    encode_png,
    find_images,
    get_image_names,
    open_image,
    undo_orientation,
)
from data_shards.labels import FLAGS, INSTANCES, VOID, require_mask_size
from data_shards.mask_files import MaskFile, compact_ids, read_mask_file
from data_shards.sources import Contents, Record
from data_shards.sources.mask_orientation import MaskOrientation, get_mask_geometry, infer_mask_orientation
from fg_dist.utils.errors import InputError

Void = int | Literal["none"] | None
"""The mask value that means "not labelled". With None, it is detected in each file."""


class _Frame(NamedTuple):
    """One frame of an image file or a mask file."""

    path: Path
    frame_index: int
    frame_count: int

    def read_content(self) -> bytes:
        """Return the file's bytes, or a PNG of this frame if the file has several."""
        return self.path.read_bytes() if self.frame_count == 1 else extract_frame(*self)


def list_splits(
    root: Path,
    *,
    masks: Path | None = None,
    val_share: float = 0,
    seed: int = 0,
    void: Void = None,
    drawn_on: MaskOrientation | None = None,
) -> dict[str, list[Record]]:
    """List the records by split.

    The mask of `a/b.jpg` is `masks/a/b.png`. `val_share` is a fraction of the images with masks, or of all
    images if none has a mask. Each frame of a file is a separate record.
    """
    if not 0 <= val_share <= 1:
        raise InputError(f"--val_share must be from 0 to 1; got {val_share}")
    mask_files = find_images(masks) if masks else []
    excluded = {path.resolve() for path in mask_files}  # The masks may be inside `root`.
    paths = [x.relative_to(root) for x in find_images(root) if not excluded or x.resolve() not in excluded]
    images = _list_frames([root / path for path in paths], get_image_names(paths))
    masks_by_name = _match_masks(mask_files, masks, images) if masks else {}
    # Annotation tools display an image upright.
    pairs = ((images[name].path, mask.path) for name, mask in masks_by_name.items() if not mask.frame_index)
    drawn_on = drawn_on or infer_mask_orientation(pairs) or "upright"

    def create_record(name: str, frame: _Frame) -> Record:
        path, mask = frame.path.relative_to(root).as_posix(), masks_by_name.get(name)
        if not mask:
            return Record(name, path, partial(_read_without_mask, frame), required=False, files=(frame.path,))
        read = partial(_read_with_mask, frame, mask, void, drawn_on)
        return Record(name, path, read, files=(frame.path, mask.path), mask_options=f"{void} {drawn_on}")

    records = [create_record(name, frame) for name, frame in images.items()]
    # Order by a hash of the name, so that adding images moves few others from one split to the other.
    hashes = {x: hashlib.sha256(os.fsencode(f"{seed}/{x}")).digest() for x in masks_by_name or images}
    ordered_names = sorted(hashes, key=hashes.__getitem__)
    val_names = set(ordered_names[: max(round(val_share * len(ordered_names)), val_share > 0)])
    records_by_split = {
        "train": [x for x in records if x.name not in val_names],
        "val": [x for x in records if x.name in val_names],
    }
    return {split: split_records for split, split_records in records_by_split.items() if split_records}


def _list_frames(paths: Sequence[Path], names: Sequence[str]) -> dict[str, _Frame]:
    """Map each frame's name to the frame. `names` has the name of each of `paths`."""
    frames: dict[str, _Frame] = {}
    for path, file_name in zip(paths, names, strict=True):
        frame_count = 1
        # Opening every JPEG here would be slow. Packing reports multi-frame JPEGs and unreadable files.
        if path.suffix.lower() not in JPEG_SUFFIXES:
            with suppress(InputError):
                frame_count = count_frames(path, path)
        for frame_index in range(frame_count):
            if (name := format_frame_name(file_name, frame_index, frame_count)) in frames:
                raise InputError(f"{frames[name].path} and {path} both have the name {name}; rename one")
            frames[name] = _Frame(path, frame_index, frame_count)
    return frames


def _match_masks(files: list[Path], directory: Path, images: dict[str, _Frame]) -> dict[str, _Frame]:
    masks = _list_frames(files, [file.relative_to(directory).with_suffix("").as_posix() for file in files])
    for name, mask in masks.items():
        if name not in images or mask.frame_count not in (1, images[name].frame_count):
            raise InputError(
                f"Mask {mask.path} has {mask.frame_count} frame(s), and must match an image with the same "
                "frame count and stem"
            )
    return masks


def _read_without_mask(frame: _Frame) -> Contents:
    return frame.read_content(), {}


def _read_with_mask(frame: _Frame, mask_frame: _Frame, void: Void, drawn_on: MaskOrientation) -> Contents:
    content, path = frame.read_content(), mask_frame.path
    mask = read_mask_file(path, mask_frame.frame_index if mask_frame.frame_count > 1 else None)
    with open_image(content, frame.path) as image:
        mask_size, exif_orientation = get_mask_geometry(image, frame.path, drawn_on)
    require_mask_size(mask.ids.shape[::-1], mask_size, frame.path)
    is_void = np.isin(mask.ids, _get_void_ids(mask, path, void))
    planes = {INSTANCES: compact_ids(mask.ids * ~is_void, path).astype(np.uint16)}
    planes |= {FLAGS: (VOID * is_void).astype(np.uint8)} if is_void.any() else {}
    return content, {name: encode_png(undo_orientation(x, exif_orientation)) for name, x in planes.items()}


def _get_void_ids(mask: MaskFile, path: Path, void: Void) -> list[int]:
    if void == "none":
        return []
    void_ids = [x for x in (void and mask.get_id(void), mask.void_id) if x is not None]
    # 255 or 65,535 may mean "not labelled". It is clearly an object only in a binary mask, or if all lower
    # ids are in use.
    max_id = mask.ids.max()
    if not void_ids and max_id in (255, 65_535) and 1 < len(np.setdiff1d(mask.ids, [0])) < max_id:
        raise InputError(
            f"{path} has the value {max_id} among other ids; pass --void {max_id} if it means "
            "'not labelled', as in VOC, or --void none if it is an object"
        )
    return void_ids
