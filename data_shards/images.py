"""Finding images, and decoding them to the upright RGB image that every stage uses."""

import io
import logging
import os
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath

import numpy as np
from PIL import ExifTags, Image

from data_shards.bit_depth import scale_to_uint8
from data_shards.decoders import open_decoder
from data_shards.decoders.base import ArrayFrame
from data_shards.output_layouts import select_output_images
from fg_dist.utils.errors import InputError

log = logging.getLogger(__name__)

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
_HEIF_SUFFIXES = (".avif", ".heic", ".heif", ".hif")
SUFFIXES = (*JPEG_SUFFIXES, ".png", ".apng", ".webp", *_HEIF_SUFFIXES, ".tif", ".tiff", ".bmp", ".gif")
_IGNORED_PREFIXES = (".", "@eaDir", "__MACOSX", "$RECYCLE.BIN")
_UNSUPPORTED_SUFFIXES = (".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2")
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The transpose that makes an image upright, for each EXIF orientation.

Pillow's `exif_transpose` is not used, because it rewrites the EXIF data and fails on any mistyped tag.
"""


def find_images(directory: Path) -> list[Path]:
    """List the images at any depth of `directory`, sorted.

    Hidden files, operating system metadata and fg-dist's outputs are skipped.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    files = list(_walk_files(directory))
    if unsupported := [path for path in files if path.suffix.lower() in _UNSUPPORTED_SUFFIXES]:
        count, example = len(unsupported), min(unsupported)
        log.warning("Skipped: %d unsupported image(s) such as %s; convert them to JPEG", count, example)
    if not (paths := sorted(path for path in files if path.suffix.lower() in SUFFIXES)):
        raise InputError(f"{directory} contains no images ({', '.join(SUFFIXES)})")
    return paths


def _walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory`.

    A symlink to a directory is followed, unless its target is listed anyway or is an ancestor of `directory`.
    """
    visited = {root := directory.resolve()}

    def should_visit(path: Path) -> bool:
        target = path.resolve()
        if target in visited or (path.is_symlink() and (root in target.parents or target in root.parents)):
            return False
        visited.add(target)
        return True

    def log_error(error: OSError) -> None:
        log.warning("Skipped: %s cannot be listed: %s", error.filename, error.strerror)

    for parent, subdirectories, names in os.walk(directory, onerror=log_error, followlinks=True):
        if outputs := select_output_images({*subdirectories, *names}):
            log.info("Skipped fg-dist outputs: %s in %s", ", ".join(sorted(outputs)), parent)
        skipped = outputs | {x for x in (*subdirectories, *names) if x.startswith(_IGNORED_PREFIXES)}
        subdirectories[:] = [x for x in sorted({*subdirectories} - skipped) if should_visit(Path(parent, x))]
        yield from (Path(parent, x) for x in names if x not in skipped)


def is_image_member(member: tarfile.TarInfo) -> bool:
    path = PurePath(member.name)
    return member.isfile() and path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def get_image_names(paths: Sequence[PurePath]) -> list[str]:
    """Name each image by its relative path. The suffix is kept only if the stem is ambiguous."""
    stems = [path.with_suffix("").as_posix() for path in paths]
    counts = Counter(stems) + Counter(path.as_posix() for path in paths)
    return [stem if counts[stem] == 1 else path.as_posix() for path, stem in zip(paths, stems, strict=True)]


@contextmanager
def open_image(source: Path | bytes, name: object, frame_index: int = 0) -> Iterator[Image.Image]:
    """Open one frame. A read or decode error within the block raises `InputError` with `name`."""
    with open_decoder(source, name) as decoder:
        yield decoder.open_frame(frame_index)


@contextmanager
def open_single_frame(source: Path | bytes, name: object) -> Iterator[Image.Image]:
    """Open the only frame like `open_image`, or raise `InputError` for a file with several frames."""
    with open_decoder(source, name) as decoder:
        if (frame_count := decoder.count_frames()) != 1:
            raise InputError(f"{name} has {frame_count} frames; expected 1. Save each frame separately")
        yield decoder.open_frame(0)


def require_decodable(image: Image.Image) -> None:
    image.draft(None, (1, 1))  # Decoding a JPEG at an eighth of its size still reads all of it.
    image.load()


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, which is 1 if the stored pixels are upright."""
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(value) if value in _TRANSPOSES else 1


def is_transposed(image: Image.Image) -> bool:
    """Return whether the EXIF orientation swaps the image's width and height."""
    return get_orientation(image) >= 5


def get_stored_size(image: Image.Image) -> tuple[int, int]:
    """Return the (width, height) as stored in the file.

    Pillow rotates a TIFF that it decodes itself, and reports its upright size.
    """
    is_pillow_tiff = image.format == "TIFF" and not isinstance(image, ArrayFrame)
    return image.size[::-1] if is_pillow_tiff and is_transposed(image) else image.size


def apply_orientation(image: Image.Image, exif_orientation: int) -> Image.Image:
    """Apply an EXIF orientation to the stored pixels of an image or of its labels."""
    if exif_orientation not in _TRANSPOSES:
        return image
    transposed = image.transpose(_TRANSPOSES[exif_orientation])
    # Drop the EXIF data, so that the orientation is not applied twice.
    transposed.info = {name: x for name, x in image.info.items() if name == "transparency"}
    return transposed


def undo_orientation(plane: np.ndarray, exif_orientation: int) -> np.ndarray:
    """Invert `apply_orientation`. Every orientation is its own inverse, except the 90° rotations 6 and 8."""
    inverse = {6: 8, 8: 6}.get(exif_orientation, exif_orientation)
    return np.array(apply_orientation(Image.fromarray(plane), inverse))


def to_upright(image: Image.Image) -> Image.Image:
    image.load()
    return apply_orientation(image, get_orientation(image))


def to_upright_rgb(image: Image.Image) -> Image.Image:
    """Return the image as a viewer displays it: upright, 8-bit RGB, with white behind any transparency."""
    image = to_upright(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(scale_to_uint8(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_rgb_image(source: Path | bytes, name: object) -> Image.Image:
    """Decode a single-frame file as upright RGB. See `data_shards.frames` for multi-frame files."""
    with open_single_frame(source, name) as image:
        return to_upright_rgb(image)


def encode_png(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG", compress_level=3)
    return buffer.getvalue()
