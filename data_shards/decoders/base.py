"""The interface of a decoder, and a Pillow image whose samples another library decodes."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from PIL import Image

from data_shards.bit_depth import scale_to_uint8

MAX_PIXELS = 80_000_000


class Decoder(Protocol):
    """An open image file."""

    def count_frames(self) -> int:
        """Return the number of frames. Previews, thumbnails and pyramid levels are not frames."""

    def open_frame(self, frame_index: int) -> Image.Image:
        """Return a frame that is decoded on first use. It is valid until the next call."""


class ArrayFrame(Image.Image):
    """A frame with its samples at full precision, which Pillow's modes cannot hold for colour images.

    As a Pillow image, it has those samples scaled to 8 bits. `mode` is L, LA, La, RGB, RGBA or RGBa.
    """

    def __init__(
        self, image_format: str, mode: str, size: tuple[int, int], decode: Callable[[], np.ndarray]
    ) -> None:
        super().__init__()
        require_pixel_limit(size[0] * size[1])
        self.format, self._size, self._decode = image_format, size, decode
        self._stored_mode, self._mode = mode, mode.upper()

    @cached_property
    def samples(self) -> np.ndarray:
        """(H, W, C) in the file's data type, without the EXIF orientation applied."""
        return self._decode().reshape(self.height, self.width, len(self.mode))

    def load(self) -> Any:
        if self._im is None:
            # Alpha has its own range: an opaque 65,535 must not determine the scale of 12-bit colours.
            groups = np.split(self.samples, [-1], axis=2) if self.mode.endswith("A") else [self.samples]
            pixels = np.dstack([scale_to_uint8(group) for group in groups])
            self.im = Image.frombytes(self._stored_mode, self.size, pixels.tobytes()).convert(self.mode).im
        return super().load()


def require_pixel_limit(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise Image.DecompressionBombError
