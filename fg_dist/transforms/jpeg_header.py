"""Determining from a JPEG's header whether nvJPEG decodes it to the same image as Pillow."""

from PIL import Image

from data_shards.images import get_orientation

_END_OF_IMAGE = b"\xff\xd9"
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
"""Baseline, extended and progressive. The other frames are arithmetic-coded, lossless or hierarchical."""
_SAMPLING_FACTORS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")
"""Greyscale, 4:4:4, 4:2:2 and 4:2:0."""


def is_gpu_decodable(content: bytes, image: Image.Image) -> bool:
    """Return whether nvJPEG supports `content`, which Pillow has opened as `image`."""
    if image.format != "JPEG" or not content.endswith(_END_OF_IMAGE):
        return False
    marker, frame = _find_frame_header(content)
    component_ids, sampling_factors = frame[6::3], frame[7::3]
    # A JPEG that declares RGB instead of YCbCr is rare, and decoders disagree on its colours.
    is_rgb = image.info.get("adobe_transform") == 0 or component_ids == b"RGB"
    is_supported = marker in _HUFFMAN_FRAME_MARKERS and sampling_factors in _SAMPLING_FACTORS
    return is_supported and not is_rgb and get_orientation(image) == 1


def _find_frame_header(content: bytes) -> tuple[int | None, bytes]:
    """Return the frame header's marker and payload, or no marker if stray bytes come before it."""
    offset = 2
    while offset + 4 <= len(content) and content[offset] == 0xFF:
        end = offset + 2 + int.from_bytes(content[offset + 2 : offset + 4])
        if (marker := content[offset + 1]) in _FRAME_MARKERS:
            return marker, content[offset + 4 : end]
        offset = end
    return None, b""
