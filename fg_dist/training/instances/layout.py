"""Drawing a scene in the loader: which images it uses, and where each of their objects is pasted.

A teacher merges similar objects that touch. Pasting them beside each other gives examples in which the
boundary is known. Coordinates are (y, x), from 0 to 1.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from fg_dist.training.instances.labelling import MAX_MASKS, LabelledImage, PseudoMasks
from fg_dist.training.instances.object_pool import ObjectPool
from fg_dist.training.instances.scenes import PASTE_COUNT, SOURCE_COUNT, Scene

MIN_CROP, MIN_MOSAIC_CROP = 0.55, 0.75
MOSAIC_RATE, BLANK_RATE, PLAIN_RATE = 0.25, 0.04, 0.1
"""The fractions of scenes that start from four images, that start from no image, and that have no pastes."""
OWN_NEIGHBOUR_RATE, PASTE_RATE, COPY_RATE = 0.65, 0.6, 0.4
RANDOM_SIZES = ((0.09, 0.45), (0.06, 0.25))
"""The ranges of the longer side of the two random objects."""
FLAT_RATE, FLAT_SIZES = 0.2, (0.25, 0.8)
"""The first random object may be a large shape of one colour. Otherwise, the blank scenes would teach that
every flat region is background, and objects without texture would get holes."""
NEIGHBOUR_SCALES, NEIGHBOUR_DISTANCES = (0.6, 1.15), (0.35, 0.95)
"""Relative to the size of the object that a neighbour is pasted beside, and to their summed half-widths."""


class _Object(NamedTuple):
    source: int
    mask_id: int


class _Placement(NamedTuple):
    """An object's box in the scene."""

    centre: np.ndarray
    extent: np.ndarray
    scene_id: int


def draw_scene(
    image: LabelledImage, pool: ObjectPool | None, rng: np.random.Generator, *, pastes: bool
) -> Scene:
    """Draw a scene around `image`. Without objects in `pool`, all of its sources are that image."""
    is_blank = rng.random() < BLANK_RATE
    builder = _SceneBuilder(_draw_blank_image(image, rng) if is_blank else image, rng)
    own = builder.draw_own_object()
    builder.crop_base(is_mosaic=not is_blank and rng.random() < MOSAIC_RATE)
    if not pool or not pool.objects:
        return builder.build_scene()

    def add_source(similar_to: _Object | None) -> _Object:
        feature = builder.get_masks(similar_to).features[similar_to.mask_id] if similar_to else None
        source, mask_id = pool.draw_object(rng, feature)
        builder.sources.append(source)
        return _Object(len(builder.sources) - 1, mask_id)

    first, second = add_source(None), add_source(own)
    similar_to_first = add_source(first)
    if not pastes or rng.random() < (0.5 if is_blank else PLAIN_RATE):
        return builder.build_scene()
    if own:
        copy = own if builder.get_masks(own).is_pastable[own.mask_id] else second
        builder.paste_neighbours(builder.locate_in_base(own), copy, second, OWN_NEIGHBOUR_RATE)
    if rng.random() < PASTE_RATE:
        is_flat = rng.random() < FLAT_RATE
        anchor = (
            builder.paste_flat_shape(first) if is_flat else builder.paste_anywhere(first, RANDOM_SIZES[0])
        )
        builder.paste_neighbours(anchor, first, similar_to_first, PASTE_RATE)
    if rng.random() < PASTE_RATE:
        builder.paste_anywhere(second, RANDOM_SIZES[1])
    return builder.build_scene()


class _SceneBuilder:
    def __init__(self, image: LabelledImage, rng: np.random.Generator) -> None:
        self.sources, self.rng, self.is_mosaic, self.paste_count = [image], rng, False, 0
        self.transforms = np.tile(np.float32([[1], [0]]), (1 + PASTE_COUNT, 1, 2))
        self.fills = np.zeros((1 + PASTE_COUNT, 3), np.float32)
        self.pasted_ids, self.occluder_ids = np.full((2, PASTE_COUNT), -1)

    def get_masks(self, item: _Object) -> PseudoMasks:
        return self.sources[item.source].masks

    def draw_own_object(self) -> _Object | None:
        """Return an object of the first source. Large ones are preferred, since they merge most often."""
        masks = self.sources[0].masks
        rates = (masks.objectness == 1) * np.diff(masks.boxes, axis=1).prod(axis=(1, 2))
        return _Object(0, int(self.rng.choice(MAX_MASKS, p=rates / rates.sum()))) if rates.any() else None

    def crop_base(self, *, is_mosaic: bool) -> None:
        self.is_mosaic = is_mosaic
        side = self.rng.uniform(MIN_MOSAIC_CROP if is_mosaic else MIN_CROP, 1)
        self._set_transform(0, side, self.rng.uniform(side / 2, 1 - side / 2, 2), np.full(2, 0.5))

    def locate_in_base(self, item: _Object) -> _Placement:
        slope, intercept = self.transforms[0]
        box = self.get_masks(item).boxes[item.mask_id] / (2 if self.is_mosaic else 1)
        corners = (box - intercept) / slope
        return _Placement(corners.mean(axis=0), abs(corners[1] - corners[0]), item.mask_id)

    def paste_anywhere(self, item: _Object, sizes: tuple[float, float]) -> _Placement:
        size = np.exp(self.rng.uniform(*np.log(sizes)))
        return self._paste_object(item, self.rng.uniform(0.1, 0.9, 2), self._scale_extent(item, size), -1)

    def paste_flat_shape(self, item: _Object) -> _Placement:
        self.fills[1 + self.paste_count] = self.rng.uniform(1, 255, 3)
        return self.paste_anywhere(item, FLAT_SIZES)

    def paste_neighbours(self, anchor: _Placement, copy: _Object, similar: _Object, rate: float) -> None:
        """Paste up to one object on each side of `anchor`, in front of it or behind it."""
        for side in (-1, 1):
            if self.rng.random() >= rate:
                continue
            item = copy if self.rng.random() < COPY_RATE else similar
            extent = self._scale_extent(item, anchor.extent.max() * self.rng.uniform(*NEIGHBOUR_SCALES))
            angle = self.rng.normal(0, 0.3) if self.rng.random() < 0.8 else self.rng.uniform(-1.6, 1.6)
            direction = side * np.array([np.sin(angle), np.cos(angle)])
            shift = direction * self.rng.uniform(*NEIGHBOUR_DISTANCES) * (anchor.extent + extent) / 2
            self._paste_object(
                item, anchor.centre + shift, extent, int(self.rng.choice([-1, anchor.scene_id]))
            )

    def build_scene(self) -> Scene:
        sources = (self.sources * SOURCE_COUNT)[:SOURCE_COUNT]
        weights = np.concatenate([x.masks.weights for x in sources])
        objectness = np.concatenate([x.masks.objectness for x in sources])
        gains = np.exp(
            self.rng.normal(0, 0.12, (1 + PASTE_COUNT, 1)) + self.rng.normal(0, 0.04, (1 + PASTE_COUNT, 3))
        )
        return Scene(
            pixels=np.stack([x.pixels for x in sources]),
            labels=np.stack([x.masks.labels for x in sources]),
            is_mosaic=np.array(self.is_mosaic),
            transforms=self.transforms,
            gains=(gains * np.where(self.fills > 0, 0.04, 1)).astype(np.float32),
            fills=self.fills,
            pasted_ids=self.pasted_ids,
            occluder_ids=self.occluder_ids,
            weights=np.concatenate([weights, weights[self.pasted_ids]]),
            objectness=np.concatenate([objectness, objectness[self.pasted_ids]]),
        )

    def _scale_extent(self, item: _Object, size: float) -> np.ndarray:
        top_left, bottom_right = self.get_masks(item).boxes[item.mask_id]
        return (bottom_right - top_left) * size / (bottom_right - top_left).max()

    def _paste_object(
        self, item: _Object, centre: np.ndarray, extent: np.ndarray, occluder_id: int
    ) -> _Placement:
        index, box = self.paste_count, self.get_masks(item).boxes[item.mask_id]
        self._set_transform(1 + index, (box[1] - box[0]).max() / extent.max(), box.mean(axis=0), centre)
        self.pasted_ids[index], self.occluder_ids[index] = item.source * MAX_MASKS + item.mask_id, occluder_id
        self.paste_count += 1
        return _Placement(centre, extent, SOURCE_COUNT * MAX_MASKS + index)

    def _set_transform(
        self, layer: int, scale: float, source_point: np.ndarray, scene_point: np.ndarray
    ) -> None:
        slope = scale * np.array([1, self.rng.choice([-1, 1])])
        self.transforms[layer] = slope, source_point - slope * scene_point


def _draw_blank_image(like: LabelledImage, rng: np.random.Generator) -> LabelledImage:
    """Return a flat colour, a gradient or noise, which has no objects."""
    size, channel_count = like.pixels.shape[-1], rng.choice([1, 3])
    resolution = rng.choice([1, 2, size // 4, size // 2, size])
    noise = rng.random() * rng.uniform(-200, 200, (resolution, resolution, channel_count))
    values = (rng.uniform(-40, 295, channel_count) + noise * (resolution > 1) + np.zeros(3)).clip(0, 255)
    resized = Image.fromarray(values.astype(np.uint8)).resize((size, size), Image.Resampling.BILINEAR)
    return LabelledImage(np.asarray(resized).transpose(2, 0, 1), PseudoMasks(*map(np.zeros_like, like.masks)))
