"""Storing large images at a smaller size, so that a loader spends less time decoding them."""

import io
import json

from PIL import Image

from data_shards.frames import read_frame
from data_shards.images import open_image
from data_shards.manifest import compute_digest

MIN_SIZE, JPEG_QUALITY = 64, 90


def downscale_sample(members: dict[str, bytes], max_side: int) -> dict[str, bytes]:
    """Return `members` with the image as an upright JPEG whose width and height are at most `max_side`.

    The masks are unchanged, since evaluation resizes and crops them independently of the image.
    """
    meta = json.loads(members["json"])
    original = members[meta["photo"]]
    with open_image(original, meta["path"]) as image:
        if max(image.size) <= max_side:
            return members
        dimensions = sorted(max(1, round(length * max_side / max(image.size))) for length in image.size)
    frame = read_frame(original, meta["path"], 0, min_size=2 * dimensions[0])
    width, height = dimensions if frame.width < frame.height else dimensions[::-1]
    resized = frame.resize((width, height), Image.Resampling.BICUBIC)
    resized.save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    # The original's digest identifies the image in splits that were packed at another size.
    encoded_meta = json.dumps(meta | {"photo": "jpg", "digest": compute_digest(original)}).encode()
    labels = {name: x for name, x in members.items() if name not in ("json", meta["photo"])}
    return {"jpg": buffer.getvalue(), "json": encoded_meta, **labels}
