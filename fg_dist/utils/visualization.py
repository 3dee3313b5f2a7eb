"""Mask overlays and image grids."""

import io
import logging
import textwrap
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import OutputDirectory

log = logging.getLogger(__name__)

# Stepping by the golden angle keeps consecutive hues far apart.
_PALETTE = [c for i in range(256) for c in ImageColor.getrgb(f"hsv({(220 + 137 * i) % 360},85%,100%)")]
_TITLE_WIDTH, _GAP = 136, 4
_MAX_JPEG_SIZE = 65_500
_PIXELS_PER_OUTLINE = 400


def overlay_masks(image: Image.Image, labels: np.ndarray) -> Image.Image:
    """Tint `image` by its uint8 `labels` (H, W), with white borders between masks."""
    colours = Image.fromarray(labels)
    colours.putpalette(_PALETTE)
    blended = Image.blend(image, colours.convert("RGB"), 0.5)
    borders = np.zeros(labels.shape, dtype=bool)
    borders[1:] = labels[1:] != labels[:-1]
    borders[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    blended.paste("white", mask=Image.fromarray(borders))
    return blended


def tint_region(image: Image.Image, box: tuple[int, int, int, int], mask: np.ndarray, label: int) -> None:
    """Tint the bool `mask` of `box` in place with the colour of `label`, and outline it."""
    width = max(1, round(max(image.size) / _PIXELS_PER_OUTLINE))
    padded, (rows, columns) = np.pad(mask, width), mask.shape
    is_inner = padded[:rows, width:-width] & padded[-rows:, width:-width]
    is_inner &= padded[width:-width, :columns] & padded[width:-width, -columns:]
    opacity = mask * (np.uint8(255) - np.uint8(144) * is_inner)
    image.paste(tuple(_PALETTE[3 * label : 3 * label + 3]), box, Image.fromarray(opacity))


def encode_jpeg(image: Image.Image) -> bytes:
    """Encode `image`, downscaled if it exceeds JPEG's maximum width or height."""
    if (scale := _MAX_JPEG_SIZE / max(image.size)) < 1:
        image = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))
    image.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def save_visualization(image: Image.Image, path: Path, command: str) -> bool:
    """Save `image`, and return True, unless `path` holds content that `command` did not write.

    A conflict is only logged, since a visualization must not fail the training that precedes it.
    """
    try:
        with OutputDirectory(path.parent, command).write_atomically(path.name) as temporary_path:
            image.save(temporary_path)
    except InputError:
        log.warning("%s is left unchanged, since this version of fg-dist %s did not write it", path, command)
        return False
    return True


def create_image_grid(rows: dict[str, list[Image.Image]]) -> Image.Image:
    """Arrange square images of one size in rows, with a title beside each row."""
    first_row = next(iter(rows.values()))
    tile_size = first_row[0].width
    stride = tile_size + _GAP
    grid = Image.new("RGB", (_TITLE_WIDTH + len(first_row) * stride, len(rows) * stride), "white")
    for row, (title, tiles) in enumerate(rows.items()):
        position = (_GAP, row * stride + tile_size // 2)
        ImageDraw.Draw(grid).text(position, textwrap.fill(title, 16), fill="black", font_size=12, anchor="lm")
        for column, tile in enumerate(tiles):
            grid.paste(tile, (_TITLE_WIDTH + column * stride, row * stride))
    return grid
