"""Cropping, resizing and flipping: of one image on a CPU, or of a batch as the op `fg_dist::crop_batch`."""

import math
import os
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fg_dist.kernels import can_run_triton

BLOCK_SIZE = 2**14 if os.environ.get("TRITON_INTERPRET") == "1" else 256
"""The pixels per program. The interpreter's time grows with the number of programs."""


class Crop(NamedTuple):
    """A box of an image, the size that it is resized to, and the corner of the square that is then kept."""

    left: int
    top: int
    width: int
    height: int
    resized_width: int
    resized_height: int
    square_left: int = 0
    square_top: int = 0
    is_flipped: bool = False


def crop_image(image: Tensor, crop: Crop, size: int, resize: str) -> Tensor:
    """Crop uint8 (3, H, W) on the CPU to uint8 (3, size, size), with a filter of `geometry.Resize`.

    Resizing integers is several times as fast as resizing floats, and differs by 0.2 grey levels on average.
    """
    box = image[:, crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]
    # In this order, the batch of one keeps the channels innermost, which torch's fast path needs.
    resized = F.interpolate(
        box.movedim(0, -1)[None].movedim(-1, 1),
        (crop.resized_height, crop.resized_width),
        mode=resize.removeprefix("pillow_"),
        antialias=resize != "bicubic",
    )[0]
    square = resized.narrow(1, crop.square_top, size).narrow(2, crop.square_left, size)
    return square.flip(-1) if crop.is_flipped else square


@torch.library.custom_op("fg_dist::crop_batch", mutates_args=())
def crop_batch(images: Tensor, table: Tensor, size: int, resize: str, channels_last: bool) -> Tensor:
    """Apply `crop_image` to V views in one launch. Return uint8 (V, 3, size, size) or (V, size, size, 3).

    `images` is uint8 (N,), and holds concatenated images (3, H, W). `table` is int64 (V, 12). Its rows
    are the offset, width and height of a view's image, followed by its `Crop`.
    """
    output = images.new_empty((len(table), size, size, 3) if channels_last else (len(table), 3, size, size))
    if can_run_triton(images.device):
        from fg_dist.kernels.triton_crop import crop_views

        crop_views[(len(table) * math.ceil(size * size / BLOCK_SIZE),)](
            images.contiguous(),
            table.contiguous(),
            output,
            size,
            COLUMN_COUNT=table.shape[1],
            CUBIC=resize != "bilinear",
            ANTIALIAS=resize != "bicubic",
            CHANNELS_LAST=channels_last,
            BLOCK=BLOCK_SIZE,
        )
        return output
    images = images.cpu()
    for view, (offset, width, height, *crop) in zip(output, table.tolist(), strict=True):
        image = images.narrow(0, offset, 3 * height * width).view(3, height, width)
        pixels = crop_image(image, Crop(*crop), size, resize)
        view.copy_(pixels.movedim(0, -1) if channels_last else pixels)
    return output
