"""HEIC and HEIF, through pillow-heif. Its plug-in is not registered, since that changes `Image.open`."""

from typing import IO

import numpy as np
import pillow_heif
from PIL import Image, UnidentifiedImageError

from data_shards.decoders.base import ArrayFrame


class HeifDecoder:
    def __init__(self, file: IO[bytes]) -> None:
        if not pillow_heif.is_supported(file):
            raise UnidentifiedImageError
        self._images = pillow_heif.open_heif(file)

    def count_frames(self) -> int:
        return len(self._images)

    def open_frame(self, frame_index: int) -> Image.Image:
        # libheif applies the container's rotation. The EXIF orientation only repeats it, and is ignored.
        image = self._images[frame_index]
        mode = image.mode.partition(";")[0].replace("I", "L")
        return ArrayFrame("HEIF", mode, image.size, lambda: np.asarray(image))
