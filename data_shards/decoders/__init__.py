"""Selecting the library that decodes an image file, by the file's signature."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from PIL import Image, UnidentifiedImageError

from data_shards.decoders.base import MAX_PIXELS, Decoder
from data_shards.decoders.pillow import PillowDecoder
from data_shards.decoders.png import PngDecoder
from fg_dist.utils.errors import InputError, format_one_line

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PARSING_ERRORS = (SyntaxError, ValueError, EOFError, LookupError, TypeError, ArithmeticError, struct.error)
_DECODING_ERRORS = (*_PARSING_ERRORS, OSError, RuntimeError, MemoryError)
"""The exceptions that the libraries raise for a corrupt file."""


@contextmanager
def open_decoder(source: Path | bytes, name: object) -> Iterator[Decoder]:
    """Open an image file. A read or decode error within the block raises `InputError` with `name`."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            yield _create_decoder(file)
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more than {MAX_PIXELS // 10**6} megapixels; downscale it") from None
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is not an image") from error
    except _DECODING_ERRORS as error:
        cause = getattr(error, "strerror", None) or format_one_line(error)
        raise InputError(f"{name} cannot be read: {cause}") from error


def _create_decoder(file: IO[bytes]) -> Decoder:
    """Select a decoder. Imports are local, so a process that reads only JPEGs loads no other library."""
    header = file.read(64)
    file.seek(0)
    if header.startswith(b"\x89PNG\r\n\x1a\n"):
        return PngDecoder(file)
    if header.startswith(_TIFF_SIGNATURES):
        from data_shards.decoders.tiff import TiffDecoder

        return TiffDecoder(file)
    # AVIF uses the same container, and Pillow reads it.
    if header[4:8] == b"ftyp" and b"avif" not in header and b"avis" not in header:
        from data_shards.decoders.heif import HeifDecoder

        return HeifDecoder(file)
    return PillowDecoder(file)
