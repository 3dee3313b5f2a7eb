"""The names and the contents of the files that `fg-dist segment`'s options select."""

import io
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import imagecodecs
import numpy as np
from PIL import Image

from data_shards.images import encode_png
from data_shards.sources.coco_file import FRAMES_DIRECTORY
from fg_dist.inference.formats import coco, label_studio, yolo
from fg_dist.inference.progress_log import ImageResult
from fg_dist.inference.regions import Region, extract_regions
from fg_dist.inference.segmentation import ObjectFilter, Segmentation
from fg_dist.utils.storage import OutputDirectory
from fg_dist.utils.threads import map_in_threads
from fg_dist.utils.visualization import encode_jpeg, tint_region

Encoder = Callable[[Image.Image, Segmentation], bytes]


@dataclass(frozen=True)
class OutputOptions:
    object_filter: ObjectFilter
    extras: Sequence[str] = ()
    """Any of `foreground`, `slots`, `coco`, `polygons` and `cutouts`."""
    formats: Sequence[str] = ()
    """Any of `coco`, `yolo` and `label-studio`, which hold only the objects."""

    @property
    def directories(self) -> list[str]:
        names = ["labels", "overlays", *(x for x in self.extras if x in ("foreground", "slots", "cutouts"))]
        return names + [FRAMES_DIRECTORY] * self._has_coco + self._data_sets

    @property
    def summary_names(self) -> list[str]:
        """The relative paths of the files that describe all images."""
        names = {
            "coco": coco.OBJECT_FILES,
            "yolo": (yolo.CONFIG_NAME,),
            "label-studio": (label_studio.CONFIG_NAME, label_studio.TASKS_NAME),
        }
        return [
            *coco.PARTITION_FILES * ("coco" in self.extras),
            *(x for key in self.formats for x in names[key]),
        ]

    @property
    def _has_coco(self) -> bool:
        return "coco" in (*self.extras, *self.formats)

    @property
    def _data_sets(self) -> list[str]:
        """The directories that hold upright JPEG copies, since their tools misread or modify some inputs."""
        return [x for x in (yolo.DIRECTORY, label_studio.DIRECTORY) if x in self.formats]

    def list_image_outputs(self, entry: ImageResult) -> dict[str, Encoder]:
        """Return the function that encodes each of an image's files, by its relative path."""
        name = entry.name
        encoders: dict[str, Encoder] = {
            f"labels/{name}.png": _encode_labels,
            f"overlays/{name}.jpg": _encode_overlay,
        }
        if "foreground" in self.extras:
            encoders[f"foreground/{name}.png"] = lambda _, result: encode_png(np.asarray(result.foreground))
        if "slots" in self.extras:
            encoders[f"slots/{name}.npy"] = _encode_slots
        if "cutouts" in self.extras:
            labels = enumerate(entry.object_labels)
            encoders |= {f"cutouts/{name}.{label}.png": partial(_encode_cutout, i) for i, label in labels}
        if self._has_coco and entry.frame_index is not None:
            encoders[f"{FRAMES_DIRECTORY}/{name}.png"] = lambda image, _: encode_png(np.asarray(image))
        if "yolo" in self.formats:
            encoders[yolo.get_label_name(name)] = lambda _, result: yolo.encode_labels(result.instances)
        return encoders | {
            f"{x}/images/{name}.jpg": lambda image, _: encode_jpeg(image) for x in self._data_sets
        }

    def write_summary_files(self, outputs: OutputDirectory, entries: Sequence[ImageResult]) -> None:
        """Write `summary_names` from the label maps, a few at a time so that memory use stays constant."""

        def read_labels(entry: ImageResult) -> np.ndarray:
            with Image.open(outputs.path / f"labels/{entry.name}.png") as image:
                return np.asarray(image)

        def extract_all_masks(_: ImageResult, labels: np.ndarray) -> Iterable[Region]:
            return extract_regions(labels, np.flatnonzero(np.bincount(labels.ravel())).tolist(), 0)

        def extract_objects(entry: ImageResult, labels: np.ndarray) -> Iterable[Region]:
            return extract_regions(labels, entry.object_labels, self.object_filter.min_area)

        write_coco = partial(
            coco.write_coco, outputs, entries, read_labels, polygons="polygons" in self.extras
        )
        if "coco" in self.extras:
            write_coco(extract_all_masks, coco.PARTITION_FILES, category="region")
        if "coco" in self.formats:
            write_coco(extract_objects, coco.OBJECT_FILES, category="object")
        if "yolo" in self.formats:
            outputs.write_files({yolo.CONFIG_NAME: yolo.CONFIG})
        if "label-studio" in self.formats:
            outputs.write_files({label_studio.CONFIG_NAME: label_studio.CONFIG})
            tasks = map_in_threads(
                lambda x: label_studio.encode_task(x, extract_objects(x, read_labels(x))), entries
            )
            with outputs.write_atomically(label_studio.TASKS_NAME) as path:
                label_studio.write_tasks(path, tasks)


def _encode_labels(_: Image.Image, result: Segmentation) -> bytes:
    # Pillow tries every filter on each row, which takes 15 times as long.
    return bytes(imagecodecs.png_encode(result.labels, strategy=zlib.Z_RLE, filter=imagecodecs.PNG.FILTER.UP))


def _encode_overlay(image: Image.Image, result: Segmentation) -> bytes:
    overlay = image.copy()
    for instance in result.instances:
        tint_region(overlay, instance.box, instance.cropped_mask, instance.label)
    return encode_jpeg(overlay)


def _encode_slots(_: Image.Image, result: Segmentation) -> bytes:
    np.save(buffer := io.BytesIO(), result.slots)
    return buffer.getvalue()


def _encode_cutout(index: int, image: Image.Image, result: Segmentation) -> bytes:
    """Encode an object as RGBA. Transparent pixels are black, so that they reveal nothing."""
    instance = result.instances[index]
    return encode_png(np.asarray(image.crop(instance.box).convert("RGBA")) * instance.cropped_mask[..., None])
