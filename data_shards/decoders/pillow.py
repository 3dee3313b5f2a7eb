"""JPEG, WebP, AVIF, GIF, BMP and any other format that Pillow identifies."""

from typing import IO, Any

from PIL import Image

from data_shards.decoders.base import require_pixel_limit


class PillowDecoder:
    def __init__(self, file: IO[bytes]) -> None:
        self._image: Any = Image.open(file)

    def count_frames(self) -> int:
        if self._image.format == "MPO":
            return len(self._list_mpo_frames())
        # Pillow counts a PSD's layers as frames.
        return 1 if self._image.format == "PSD" else getattr(self._image, "n_frames", 1)

    def open_frame(self, frame_index: int) -> Image.Image:
        require_pixel_limit(self._image.width * self._image.height)  # Seeking decodes the previous frames.
        if frame_index:
            is_mpo = self._image.format == "MPO"
            self._image.seek(self._list_mpo_frames()[frame_index] if is_mpo else frame_index)
            require_pixel_limit(self._image.width * self._image.height)
        return self._image

    def _list_mpo_frames(self) -> list[int]:
        """Return the indices of the primary image and other views, omitting previews, gain and depth maps."""
        types = [entry["Attribute"]["MPType"] for entry in self._image.mpinfo[0xB002]]
        return [index for index, name in enumerate(types) if index == 0 or name.startswith("Multi-Frame")]
