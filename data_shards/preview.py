"""`preview.jpg`: a few decoded samples of a split, for checking that images and masks were read correctly."""

import io
import itertools
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from data_shards.labels import BOX, CROWD, VOID
from data_shards.reader import Sample, Split
from fg_dist.utils.visualization import create_image_grid, overlay_masks

IMAGE_COUNT, TILE_SIZE = 8, 192
_CANDIDATE_COUNT = 200


def write_preview(directory: Path) -> Path:
    """Write the split's preview and return its path.

    Images with masks come first, and among them those with an EXIF rotation, which are most often misread.
    """
    split = Split(directory)
    counts = [x.labelled for x in split.manifest.shards]
    labelled = [i for n, count in enumerate(counts) if count for i in range(*split.starts[n : n + 2])]
    candidates = labelled or range(len(split))
    # Shuffling spreads the first few samples over the whole split.
    permutation = np.random.default_rng(0).permutation(len(candidates))
    indices = [candidates[i] for i in permutation[:_CANDIDATE_COUNT]]
    indices.sort(key=lambda i: (not (x := split[i]).has_labels, x.meta["orientation"] == 1))
    samples, tile_shape = split.read(indices[:IMAGE_COUNT]), (TILE_SIZE, TILE_SIZE)
    images = [ImageOps.contain(x.photo(min_size=TILE_SIZE), tile_shape) for x in samples]
    rows = {"image": images}
    if labelled:
        rows["objects; black is void, crowd or only a box"] = list(map(_draw_masks, samples, images))
    padded = {title: [ImageOps.pad(x, tile_shape, color="white") for x in row] for title, row in rows.items()}
    create_image_grid(padded).save(buffer := io.BytesIO(), "JPEG", quality=88)
    return _write_new_file(directory, buffer.getvalue())


def _write_new_file(directory: Path, content: bytes) -> Path:
    """Write `preview.jpg`, or `preview-1.jpg` and so on: a directory of indexed tars belongs to the user."""
    for index in itertools.count():
        path = directory / (f"preview-{index}.jpg" if index else "preview.jpg")
        if path.is_file() and path.read_bytes() == content:
            break
        with suppress(FileExistsError), path.open("xb") as file:
            file.write(content)
            break
    return path


def _draw_masks(sample: Sample, image: Image.Image) -> Image.Image:
    if not sample.has_labels:
        return image
    nearest = Image.Resampling.NEAREST
    labels = sample.labels().map(lambda plane: np.asarray(Image.fromarray(plane).resize(image.size, nearest)))
    visualization = overlay_masks(image, labels.instances.astype(np.uint8))
    visualization.paste(image, mask=Image.fromarray(labels.instances == 0))
    visualization.paste("black", mask=Image.fromarray(labels.has_flags(VOID | CROWD | BOX)))
    return visualization
