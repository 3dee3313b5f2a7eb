"""The single square view of an image that fusion and the VQ-VAE train on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from data_shards.reader import Sample
from fg_dist.transforms import geometry
from fg_dist.transforms.config import Resize, ViewConfig
from fg_dist.transforms.decoding import Decoder, ViewFormat, crop_views, load_image


@dataclass(frozen=True)
class View:
    """One crop and flip, which applies to both an image and its labels."""

    size: int
    resize: Resize
    position: float = 0.5
    """The crop's offset along the image's long side, from 0 to 1."""
    flipped: bool = False

    def pixels(self, sample: Sample, decode: Decoder = "cpu") -> Any:
        """Return the view of the sample's image, as uint8 (3, size, size)."""
        image = load_image(sample, decode, min_size=max(geometry.LARGE_IMAGE_SIZE // 2, self.size))
        if isinstance(image, Image.Image):
            image = geometry.limit_image_size(image, self.size, self.resize, self.position)
        crop = geometry.get_square_crop(image.size, self.size, self.position, is_flipped=self.flipped)
        return crop_views(image, [crop], ViewFormat(self.size, self.resize), decode)

    def labels(self, plane: np.ndarray) -> np.ndarray:
        """Apply the view to a plane of labels, giving (size, size)."""
        square = geometry.crop_square_labels(plane, self.size, self.position)
        return square[:, ::-1] if self.flipped else square


def draw_view(config: ViewConfig, size: int, rng: np.random.Generator) -> View:
    position, flip_draw = rng.random(2).tolist()
    position = position if config.crop == "random" else 0.5
    return View(size, config.resize, position, config.flip and flip_draw < 0.5)


def load_view(
    config: ViewConfig, size: int, sample: Sample, rng: np.random.Generator, decode: Decoder = "cpu"
) -> dict[str, Any]:
    """Load a random view of a sample. `pixels` is uint8 (3, size, size)."""
    return {"pixels": draw_view(config, size, rng).pixels(sample, decode)}
