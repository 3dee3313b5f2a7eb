"""Reading an image whose values or colours are ids: a ground-truth mask, or a predicted label map."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from data_shards.decoders.base import ArrayFrame
from data_shards.images import apply_orientation, get_orientation, open_image, open_single_frame, to_upright
from fg_dist.utils.errors import InputError

MAX_IDS = 65_535
VOC_VOID, VOC_VOID_COLOUR = 255, (224, 224, 192)

_LOSSY_FORMATS = {"JPEG": "JPEG", "MPO": "JPEG", "HEIF": "HEIF"}
_INTERPOLATED_ID_THRESHOLD = 3
"""A mask with at least this many interpolated ids is rejected.

A thin outline around objects puts one id between two others, whereas interpolation produces a range of ids.
"""
_SAMPLED_LINE_COUNT, _MIN_PLATEAU_LENGTH, _MIN_SLOPE_COUNT, _MIN_SLOPE_FRACTION = 80, 4, 10, 0.45
_LINE_SEPARATOR = -(2**30)
"""Separates the rows and columns once they are concatenated. It is far from every id."""


class MaskFile(NamedTuple):
    ids: np.ndarray
    """int32 (H, W): values or palette indices. In a mask saved in colour, each colour is one id."""
    void_id: int | None
    """The id that has the colour of VOC's void outline, if any."""
    interpolated_id_count: int
    """The number of ids that appear to be interpolated between two others."""

    def get_id(self, value: int) -> int:
        """Return the id of a pixel value. In an RGB mask, `value` is a grey level, so 255 is white."""
        is_rgb = self.void_id == int.from_bytes(VOC_VOID_COLOUR)
        return value * 0x010101 if is_rgb and value <= 255 else value


def read_mask_file(path: Path, frame_index: int | None = None) -> MaskFile:
    """Read one frame. Without a `frame_index`, a multi-frame file is rejected."""
    context = open_single_frame(path, path) if frame_index is None else open_image(path, path, frame_index)
    with context as image:
        if lossy_format := _LOSSY_FORMATS.get(str(image.format)):
            hint = "save the original ids as a PNG"
            raise InputError(f"{path} is a {lossy_format} file, whose lossy compression alters ids; {hint}")
        ids, void_id = _decode_ids(_restore_full_precision(image, path))
    if (interpolated_id_count := count_interpolated_ids(ids)) >= _INTERPOLATED_ID_THRESHOLD:
        raise create_interpolation_error(path)
    return MaskFile(ids, void_id, interpolated_id_count)


def create_interpolation_error(path: Path) -> InputError:
    return InputError(
        f"{path} was resized with interpolation, which mixes ids at mask boundaries; "
        "resize it by nearest neighbour, or before the argmax"
    )


def compact_ids(ids: np.ndarray, path: Path) -> np.ndarray:
    """Renumber large ids consecutively, to keep contingency tables small. 0 stays the background."""
    if 0 <= ids.min() <= ids.max() <= 255:
        return ids
    if len(object_ids := np.setdiff1d(ids, [0])) > MAX_IDS:
        raise InputError(f"{path} has {len(object_ids):,} ids, and the limit is {MAX_IDS:,} for a mask")
    return (np.searchsorted(object_ids, ids) + 1) * (ids != 0)


def find_void_palette_index(image: Image.Image) -> int | None:
    """Return the palette index of VOC's void colour, if the image has one.

    It is 255 in the official VOC files, but an editor that optimises the palette changes the index.
    """
    palette = (image.getpalette() or []) if image.mode == "P" else []
    colours = [tuple(palette[start : start + 3]) for start in range(0, len(palette), 3)]
    return colours.index(VOC_VOID_COLOUR) if VOC_VOID_COLOUR in colours else None


def _restore_full_precision(image: Image.Image, path: Path) -> Image.Image:
    """Return the upright mask with its ids unscaled, since scaling to 8 bits would merge them."""
    if not isinstance(image, ArrayFrame) or image.samples.dtype == np.uint8:
        return to_upright(image)
    samples = image.samples
    if image.mode.endswith("A"):
        samples = samples[..., :-1] * (samples[..., -1:] > 0)
    if (samples == samples[..., :1]).all():
        pixels = samples[..., 0].astype(np.int32)
    else:
        pixels = np.asarray(image)
        colour_counts = [len(np.unique(x.reshape(-1, x.shape[2]), axis=0)) for x in (image.samples, pixels)]
        if colour_counts[0] != colour_counts[1]:
            raise InputError(
                f"{path} has {samples.dtype} colours that are equal in 8 bits; save one channel of ids"
            )
    return apply_orientation(Image.fromarray(pixels), get_orientation(image))


def _decode_ids(image: Image.Image) -> tuple[np.ndarray, int | None]:
    if len(image.getbands()) == 1:
        return np.array(image, dtype=np.int32), find_void_palette_index(image)
    red, green, blue, alpha = np.array(image.convert("RGBA"), dtype=np.int32).transpose(2, 0, 1)
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return red * (alpha > 0), None
    return (red << 16 | green << 8 | blue) * (alpha > 0), int.from_bytes(VOC_VOID_COLOUR)


def count_interpolated_ids(ids: np.ndarray) -> int:
    """Count the ids that appear interpolated between two masks. Return 0 if few boundaries have such ids.

    Ids are arbitrary, so a valid map steps from 1 to 5 directly. An interpolated one passes through 2 to 4.
    """
    sampled = (x[:: max(1, len(x) // _SAMPLED_LINE_COUNT)] for x in (ids, ids.T))
    padded = [np.pad(x, ((0, 0), (0, 1)), constant_values=_LINE_SEPARATOR) for x in sampled]
    lines = np.concatenate(padded, axis=None)
    starts = np.flatnonzero(np.diff(lines, prepend=_LINE_SEPARATOR - 1))
    values, lengths = lines[starts].astype(np.int64), np.diff(starts, append=len(lines))
    steps = np.diff(values, prepend=0, append=0)
    # In a map that was upscaled by a large factor, the ids rise in steps of one, in wide bands.
    is_unit_step = (abs(steps[1:]) == 1) & (steps[1:] == steps[:-1])
    plateaus = np.flatnonzero((lengths >= _MIN_PLATEAU_LENGTH) & ~is_unit_step)
    first, last = plateaus[:-1], plateaus[1:]
    rise = values[last] - values[first]
    line_index, total_variation = np.cumsum(values == _LINE_SEPARATOR), np.cumsum(abs(steps[:-1]))
    is_border = (line_index[first] == line_index[last]) & (abs(rise) > 1)
    # Bicubic and Lanczos filters overshoot a little.
    is_monotonic = total_variation[last] - total_variation[first] <= 1.6 * abs(rise)
    is_slope = is_border & (last > first + 1) & is_monotonic
    for direction in (rise > 0, rise < 0):
        slope_count, border_count = (is_slope & direction).sum(), (is_border & direction).sum()
        if slope_count < max(_MIN_SLOPE_COUNT, _MIN_SLOPE_FRACTION * border_count):
            return 0
    on_slope = np.zeros(len(values) + 1, np.int64)
    on_slope[first[is_slope] + 1], on_slope[last[is_slope]] = 1, -1
    return len(np.unique(values[np.cumsum(on_slope[:-1]) > 0]))
