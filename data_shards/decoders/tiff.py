"""TIFF: tifffile for the structure and for grey and RGB samples, and Pillow for other colour spaces."""

import struct
from functools import cached_property, partial
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from data_shards.decoders.base import ArrayFrame, require_pixel_limit

_ALPHA_SUFFIXES: dict[int, str] = {EXTRASAMPLE.ASSOCALPHA: "a", EXTRASAMPLE.UNASSALPHA: "A"}


class TiffDecoder:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._tiff = file, TiffFile(file)
        pages = [page.aspage() for page in self._tiff.pages]
        self._pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or [pages[0]]
        # For a stack above 4 GB, ImageJ writes one page header and then the samples of all the frames.
        has_shape = self._tiff.is_imagej or self._tiff.is_shaped
        self._is_contiguous_stack = len(pages) == 1 and has_shape and self._tiff.series[0].is_truncated

    def count_frames(self) -> int:
        # tifffile only logs a page offset that is invalid, and returns the pages before it.
        self._file.seek(self._tiff.pages.next_page_offset or 0)
        tiff_format = self._tiff.tiff
        if struct.unpack(tiff_format.offsetformat, self._file.read(tiff_format.offsetsize)) != (0,):
            raise ValueError(f"the file is truncated or corrupt after page {len(self._tiff.pages)}")
        return sum(map(self._count_planes, self._pages))

    def open_frame(self, frame_index: int) -> Image.Image:
        page, plane_index = self._locate_frame(frame_index)
        require_pixel_limit(max(page.imagedepth * page.imagelength * page.imagewidth, page.size // 4))
        if not (mode := _get_mode(page)):
            if plane_index:
                raise ValueError("a stack within one page must be grey or RGB, with at least 8 bits")
            self._pillow_image.seek(page.index)
            return self._pillow_image
        decode = partial(self._decode_plane, page, plane_index, len(mode))
        frame = ArrayFrame("TIFF", mode, (page.imagewidth, page.imagelength), decode)
        frame.getexif()[ExifTags.Base.Orientation] = page.tags.valueof("Orientation", 1)
        return frame

    @cached_property
    def _pillow_image(self) -> Image.Image:
        return Image.open(self._file, formats=["TIFF"])

    def _count_planes(self, page: TiffPage) -> int:
        depth = self._tiff.series[0].size // page.size if self._is_contiguous_stack else page.imagedepth
        return depth * _count_bands(page)

    def _locate_frame(self, frame_index: int) -> tuple[TiffPage, int]:
        """Return the page that holds a frame, and the frame's index within that page."""
        plane_index = frame_index
        for page in self._pages:
            if plane_index < (plane_count := self._count_planes(page)):
                return page, plane_index
            plane_index -= plane_count
        raise IndexError(f"frame index {frame_index} is out of range")

    def _decode_plane(self, page: Any, plane_index: int, channel_count: int) -> np.ndarray:
        """Return (H, W, `channel_count`) from tifffile's (planar channels, depth, H, W, packed channels)."""
        depth_index, band_index = divmod(plane_index, _count_bands(page))
        if self._is_contiguous_stack:
            offset = page.dataoffsets[0] + depth_index * page.nbytes
            dtype = self._tiff.byteorder + page.dtype.char
            plane = self._tiff.filehandle.read_array(dtype, page.size, offset).reshape(page.shaped)[:, 0]
        else:
            plane = page.asarray(squeeze=False, maxworkers=1)[:, depth_index]
        if plane.dtype == np.int8:  # Pillow reads these as unsigned, and existing shards rely on that.
            plane = plane.view(np.uint8)
        return np.dstack(list(plane))[..., band_index : band_index + channel_count]


def _get_mode(page: TiffPage) -> str | None:
    """Return the Pillow mode of a page's frames, or None if Pillow decodes it."""
    if page.bitspersample in (1, 2, 4):
        return None
    if page.photometric == PHOTOMETRIC.RGB:  # Extra channels other than alpha are not part of the image.
        alpha = _ALPHA_SUFFIXES.get(page.extrasamples[0], "") if page.extrasamples else "A"
        return "RGB" + (alpha if page.samplesperpixel > 3 else "")
    if page.photometric == PHOTOMETRIC.MINISBLACK:
        alpha = _ALPHA_SUFFIXES.get(page.extrasamples[-1], "") if page.extrasamples else ""
        # GDAL marks 16-bit and float colour images as grey with extra channels.
        return {1: "L" + alpha, 3: "RGB" + alpha}.get(page.samplesperpixel - len(alpha), "L")
    return None


def _count_bands(page: TiffPage) -> int:
    """Return the number of bands, each of which is a frame. Only a multispectral page has several."""
    return page.samplesperpixel if _get_mode(page) == "L" else 1
