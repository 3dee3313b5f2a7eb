"""Image files that hold several frames: TIFF stacks, animations and HEIF collections."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from data_shards.decoders import open_decoder
from data_shards.images import get_orientation, open_image, to_upright_rgb, undo_orientation
from fg_dist.utils.errors import InputError

MAX_FRAMES = 100_000

_suspended_iterators: dict[tuple[Path, int, int], Iterator[bytes]] = {}
"""At most one iterator of `extract_frame`, keyed by its path, modification time and next frame index."""


def count_frames(source: Path | bytes, name: object) -> int:
    """Return the number of frames. Previews, thumbnails and pyramid levels are not frames."""
    with open_decoder(source, name) as decoder:
        frame_count = decoder.count_frames()
    if not 1 <= frame_count <= MAX_FRAMES:
        raise InputError(f"{name} has {frame_count:,} frames; expected 1 to {MAX_FRAMES:,}")
    return frame_count


def read_frames(source: Path | bytes, name: object, *, start_index: int = 0) -> Iterator[Image.Image]:
    """Decode the frames from `start_index` on, one at a time, as upright RGB."""
    with open_decoder(source, name) as decoder:
        for frame_index in range(start_index, decoder.count_frames()):
            yield to_upright_rgb(decoder.open_frame(frame_index)).copy()  # Pillow reuses the frame's buffer.


def read_frame(
    source: Path | bytes, name: object, frame_index: int, *, min_size: int | None = None
) -> Image.Image:
    """Decode one frame as upright RGB. An animation is decoded from its start; see `read_frames`.

    A JPEG is decoded at 1/2, 1/4 or 1/8 scale if both dimensions remain at least `min_size`.
    """
    with open_image(source, name, frame_index) as image:
        if min_size:
            image.draft(None, (min_size, min_size))
        return to_upright_rgb(image)


def extract_frame(path: Path, frame_index: int, frame_count: int) -> bytes:
    """Return one frame as an 8-bit RGB PNG, with the frame's EXIF orientation.

    The file stays open until its last frame, so extracting consecutive frames takes linear time.
    """
    mtime_ns = path.stat().st_mtime_ns
    frames = _suspended_iterators.pop((path, mtime_ns, frame_index), None)
    _suspended_iterators.clear()
    content = next(frames := frames or _encode_frames(path, range(frame_index, frame_count)))
    if frame_index + 1 < frame_count:
        _suspended_iterators[path, mtime_ns, frame_index + 1] = frames
    return content


def _encode_frames(path: Path, frame_indices: range) -> Iterator[bytes]:
    with open_decoder(path, path) as decoder:
        for frame_index in frame_indices:
            frame, exif = decoder.open_frame(frame_index), Image.Exif()
            exif[ExifTags.Base.Orientation] = exif_orientation = get_orientation(frame)
            pixels = undo_orientation(np.asarray(to_upright_rgb(frame)), exif_orientation)
            Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG", compress_level=3, exif=exif)
            yield buffer.getvalue()


def format_frame_name(name: str, frame_index: int, frame_count: int) -> str:
    """Return `name` for a single frame, and otherwise a name such as `stack.frame0003`."""
    return name if frame_count == 1 else f"{name}.frame{frame_index:04}"
