"""The orientation of a data set's masks, for images that have an EXIF orientation."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from PIL import Image

from data_shards.images import get_orientation, get_stored_size, is_transposed, open_image
from fg_dist.utils.errors import InputError

MaskOrientation = Literal["upright", "stored"]
"""Whether masks were drawn on the image as a viewer displays it, or on its stored pixels."""

Size = tuple[int, int]


def infer_mask_orientation(pairs: Iterable[tuple[Path, Size | Path]]) -> MaskOrientation | None:
    """Infer the mask orientation from the first non-square image whose EXIF orientation transposes it.

    Each image is paired with its mask's size or its mask's path.
    """
    for path, mask in pairs:
        with suppress(InputError), open_image(path, path) as image:  # Packing reports invalid files.
            if image.width == image.height or not is_transposed(image):
                continue
            if isinstance(mask, Path):
                with open_image(mask, mask) as mask_image:
                    mask = _get_upright_size(mask_image)
            return "stored" if mask == get_stored_size(image) else "upright"
    return None


def get_mask_geometry(image: Image.Image, path: Path, drawn_on: MaskOrientation | None) -> tuple[Size, int]:
    """Return the expected size of the image's masks, and the EXIF orientation that is applied to them."""
    if get_orientation(image) != 1 and drawn_on is None:
        raise InputError(
            f"{path} has EXIF orientation {get_orientation(image)}, and that of its masks is unknown; "
            "pass --drawn_on upright if they match the displayed image, or else --drawn_on stored"
        )
    if drawn_on != "upright":
        return get_stored_size(image), 1
    return _get_upright_size(image), get_orientation(image)


def _get_upright_size(image: Image.Image) -> Size:
    width, height = get_stored_size(image)
    return (height, width) if is_transposed(image) else (width, height)
