"""Generated scenes: a few shaded objects on a textured background, with exact masks."""

import io
from functools import partial

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from data_shards.images import encode_png
from data_shards.labels import CLASSES, INSTANCES
from data_shards.sources import Contents, Record

SIZE = 224
_ANGLES = np.linspace(0, 2 * np.pi, 120, endpoint=False)


def _compute_polygon_radii(vertex_count: int) -> np.ndarray:
    return np.cos(np.pi / vertex_count) / np.cos(_ANGLES % (2 * np.pi / vertex_count) - np.pi / vertex_count)


# Each class is an outline, defined by its radius at each angle: disc, square, triangle, flower.
_OUTLINES = (
    np.full_like(_ANGLES, 0.85),
    _compute_polygon_radii(4),
    1.2 * _compute_polygon_radii(3),
    0.82 + 0.18 * np.cos(5 * _ANGLES),
)


def splits(*, train: int = 256, val: int = 64) -> dict[str, list[Record]]:
    return {
        split: [
            Record(f"{split}-{i:05}", f"{split}-{i:05}.jpg", partial(_generate_sample, (split_index, i)))
            for i in range(count)
        ]
        for split_index, (split, count) in enumerate({"train": train, "val": val}.items())
    }


def draw_scene(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return an image (H, W, 3), its instances (H, W) and its classes (H, W), all uint8."""
    blend = _sample_noise(rng, 4)[..., None]
    pixels = blend * _sample_colour(rng, 10, 35) + (1 - blend) * _sample_colour(rng, 10, 35)
    texture = 0.55 + 0.25 * _sample_noise(rng, rng.integers(12, 32)) + 0.25 * _sample_noise(rng, 96)
    pixels *= texture[..., None]
    instances, classes = np.zeros((2, SIZE, SIZE), np.uint8)
    y, x = np.mgrid[:SIZE, :SIZE]
    for _ in range(rng.integers(2, 6)):
        class_index, radius = rng.integers(len(_OUTLINES)), rng.uniform(0.14, 0.26) * SIZE
        centre_x, centre_y = rng.uniform(radius, SIZE - radius, 2)
        angles = _ANGLES + rng.uniform(0, 7)
        outline = centre_x + 1j * centre_y + radius * _OUTLINES[class_index] * np.exp(1j * angles)
        canvas = Image.new("1", (SIZE, SIZE))
        ImageDraw.Draw(canvas).polygon([(point.real, point.imag) for point in outline], fill=1)
        mask = np.asarray(canvas)
        if instances[mask].astype(bool).mean() > 0.1:
            continue
        light_distance = np.hypot(x - centre_x + radius / 3, y - centre_y + radius / 3) / radius
        pixels[mask] = (1.1 - 0.4 * light_distance[mask])[:, None] * _sample_colour(rng, 70, 100)
        instances[mask], classes[mask] = instances.max() + 1, class_index + 1
    return pixels.clip(0, 255).astype(np.uint8), instances, classes


def _generate_sample(seed: tuple[int, int]) -> Contents:
    pixels, instances, classes = draw_scene(np.random.default_rng(seed))
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=92)
    return buffer.getvalue(), {INSTANCES: encode_png(instances), CLASSES: encode_png(classes)}


def _sample_noise(rng: np.random.Generator, grid_size: int | np.integer) -> np.ndarray:
    coarse = Image.fromarray(rng.random((grid_size, grid_size), dtype=np.float32))
    return np.asarray(coarse.resize((SIZE, SIZE), Image.Resampling.BICUBIC))


def _sample_colour(rng: np.random.Generator, min_saturation: int, max_saturation: int) -> np.ndarray:
    hue, saturation = rng.integers(360), rng.integers(min_saturation, max_saturation)
    return np.array(ImageColor.getrgb(f"hsv({hue},{saturation}%,{rng.integers(70, 100)}%)"), dtype=np.float32)
