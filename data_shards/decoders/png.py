"""PNG and APNG: Pillow, or libpng for 16-bit colour, of which Pillow drops the low byte."""

from functools import cached_property
from typing import IO

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngStream

from data_shards.decoders.base import ArrayFrame, require_pixel_limit

_METADATA_CHUNKS = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
_16_BIT_COLOUR_MODES = {"LA;16B": "LA", "RGB;16B": "RGB", "RGBA;16B": "RGBA"}


class _TolerantPngStream(PngStream):
    """Skips a metadata chunk that exceeds Pillow's limits. Raising them would affect the whole process."""

    def call(self, cid: bytes, pos: int, length: int) -> bytes:
        try:
            return super().call(cid, pos, length)
        except ValueError:
            if cid not in _METADATA_CHUNKS or self.fp is None:
                raise
            self.fp.seek(pos)
            return self.fp.read(length)


class _TolerantPngFile(PngImageFile):
    """Substitutes a `_TolerantPngStream` for the stream that Pillow creates."""

    @property
    def png(self) -> PngStream | None:
        return self._stream

    @png.setter
    def png(self, stream: PngStream | None) -> None:
        self._stream = _TolerantPngStream(stream.fp) if stream and stream.fp else None


class PngDecoder:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._image = file, _TolerantPngFile(file)
        assert self._image.png
        self._16_bit_mode = _16_BIT_COLOUR_MODES.get(self._image.png.im_rawmode)

    def count_frames(self) -> int:
        return self._image.n_frames

    def open_frame(self, frame_index: int) -> Image.Image:
        require_pixel_limit(self._image.width * self._image.height)
        if not self._16_bit_mode:
            self._image.seek(frame_index)
            return self._image
        mode = "RGBA" if "transparency" in self._image.info else self._16_bit_mode
        frame = ArrayFrame("PNG", mode, self._image.size, lambda: self._16_bit_frames[frame_index])
        frame.getexif().update(self._image.getexif())
        return frame

    @cached_property
    def _16_bit_frames(self) -> np.ndarray:
        """uint16 (F, H, W, C). imagecodecs composes an animation only when it decodes all of its frames."""
        import imagecodecs

        require_pixel_limit(self._image.n_frames * self._image.width * self._image.height)
        self._file.seek(0)
        content = self._file.read()
        if self._image.is_animated:
            return imagecodecs.apng_decode(content)
        return imagecodecs.png_decode(content)[None]
