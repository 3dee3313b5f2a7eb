"""A trained model for images of any size, as a module on tensors and as a stream of files."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self, cast

import torch
from PIL import Image
from torch import Tensor, nn

from fg_dist.engine.hardware import DTYPES, Precision, get_fastest_precision
from fg_dist.inference.batching import PIXEL_BUDGET, LoadedImage, batch_by_shape
from fg_dist.inference.image_inputs import (
    ImageInput,
    read_image,
    resize_batch,
    validate_batch,
    validate_image,
)
from fg_dist.inference.segmentation import (
    DEFAULT_MIN_AREA,
    MIN_HEURISTIC_SCORE,
    MIN_PREDICTED_SCORE,
    ObjectFilter,
    Segmentation,
)
from fg_dist.inference.transfer import BatchDownload, copy_to_array, upload_batch
from fg_dist.layers.slot_attention import set_kernel
from fg_dist.models.base import Model, Prediction, compute_seed
from fg_dist.refinement import DEFAULT_REFINEMENT, steps
from fg_dist.refinement.objectness import compute_boxes, compute_objectness
from fg_dist.transforms.geometry import resize_image
from fg_dist.utils.errors import InputError
from fg_dist.utils.precision import disable_tf32_convolutions
from fg_dist.utils.threads import map_in_threads

GPU_BATCH_SIZE = 16
"""Every batch on a GPU is padded to this size, since the kernels, and so rounding, depend on it."""
ASPECT_STEP = 0.2
"""Aspect ratios are rounded to multiples of this in log2, so that similar images can be batched."""
MAX_ASPECT_STEPS = 10
"""An image with a larger aspect ratio is resized to this one, so that it is several patches across."""


class SegmenterOutput(NamedTuple):
    slots: Tensor
    """(B, K, D)"""
    masks: Tensor
    """(B, K, h, w): soft masks of the whole image that sum to one over K, at the model's resolution."""
    scores: Tensor
    """(B, K), from 0 to 1. An empty mask has 0."""
    boxes: Tensor
    """fp32 (B, K, 4): the left, top, right and bottom in the input's pixels, or zeros for an empty mask."""


class Segmenter(nn.Module):
    def __init__(
        self,
        model: Model,
        *,
        precision: Precision = "auto",
        run: Path | None = None,
        step: int | None = None,
        collapse_reasons: Sequence[str] = (),
    ) -> None:
        """Wrap `model`. `run` is its directory, and `step` its number of training steps, if known.

        `collapse_reasons` is empty unless training found the model collapsed.
        """
        super().__init__()
        self.model, self.precision, self.run, self.step = model, precision, run, step
        self.collapse_reasons = list(collapse_reasons)
        self.keeps_aspect = model.has_free_sizes and not model.backbone.requires_square_images
        if self.keeps_aspect:  # Otherwise each new aspect ratio would compile and time a kernel of its own.
            set_kernel(model, "reference")
        self.eval()._apply_precision()

    @property
    def device(self) -> torch.device:
        return self.model.device

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode. A host's training mode computes its losses, instead of masks."""
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Make a cast, such as `half()`, set the precision. Some layers need their weights in fp32."""
        dtype = self.model.inference_dtype
        if (new_dtype := fn(torch.empty(0, dtype=dtype, device=self.device)).dtype) != dtype:
            self.precision = cast(Precision, {x: name for name, x in DTYPES.items()}.get(new_dtype, "fp32"))
        super()._apply(lambda x: y if (y := fn(x)).dtype == x.dtype else x.to(y.device), recurse)
        self._apply_precision()
        return self

    def _apply_precision(self) -> None:
        is_auto, on_cpu = self.precision == "auto", self.device.type != "cuda"
        self.model.use_precision(DTYPES[get_fastest_precision(on_cpu) if is_auto else self.precision])

    def forward(self, images: Tensor, *, refine: str = DEFAULT_REFINEMENT) -> SegmenterOutput:
        """Segment RGB `images` (B, 3, H, W) on the model's device, as uint8 or as floats from 0 to 1."""
        if torch.compiler.is_exporting():
            self.require_exportable()
        validate_batch(images, self.device)
        size = self.get_input_size(images.shape[-1] / images.shape[-2])
        return self.segment_tensor(images, size, refine)

    def segment_tensor(self, images: Tensor, size: tuple[int, int], refine: str) -> SegmenterOutput:
        """Run `forward` on valid `images`, resized to `size` (width, height)."""
        kind = self.device.type
        dtype = (
            torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.model.inference_dtype
        )
        prediction = self._predict_masks(resize_batch(images, size), None, dtype, refine)
        outputs = (prediction.slots, masks := prediction.reported_masks, compute_objectness(prediction))
        slots, cast_masks, scores = (x.to(images.dtype) if images.is_floating_point() else x for x in outputs)
        return SegmenterOutput(slots, cast_masks, scores, compute_boxes(masks, *images.shape[-2:]))

    def _predict_masks(
        self, pixels: Tensor, seeds: list[int] | None, dtype: torch.dtype, refine: str
    ) -> Prediction:
        with torch.autocast(self.device.type, enabled=False):
            prediction = self.model.predict_in_batches(pixels, seeds, dtype)
            return steps.refine_masks(prediction, refine, self.model.regions)

    def require_exportable(self) -> None:
        """Raise `InputError` unless the model is one static graph. Others cluster or merge on the CPU."""
        if not self.model.predicts_scores:
            name = self.model.get_description().get("model", {}).get("host", self.model.stage)
            raise InputError(f"only the host instances can be exported as a graph; got {name}")

    def create_object_filter(
        self, min_score: float | None = None, min_area: float | None = None
    ) -> ObjectFilter:
        default_score = MIN_PREDICTED_SCORE if self.model.predicts_scores else MIN_HEURISTIC_SCORE
        return ObjectFilter(
            default_score if min_score is None else min_score,
            DEFAULT_MIN_AREA if min_area is None else min_area,
        )

    def segment(
        self,
        images: ImageInput | Iterable[ImageInput],
        *,
        refine: str = DEFAULT_REFINEMENT,
        min_score: float | None = None,
        min_area: float | None = None,
    ) -> list[Segmentation]:
        """Return one result for each image, covering the whole image.

        An image is a path, a PIL image, an array (H, W[, C]) or a tensor ([C,] H, W). Values are uint8, or
        floats from 0 to 1. An array or tensor with four axes is a batch. A file must hold a single frame.
        `min_score` and `min_area`, a fraction of the image, decide which masks become `instances`.
        """
        is_single = isinstance(images, ImageInput) and getattr(images, "ndim", 0) != 4
        sources = map(validate_image, cast(Iterable[ImageInput], [images] if is_single else images))
        indexed_results = self.segment_stream(
            enumerate(sources),
            lambda x: read_image(x[1]),
            lambda x, _, result: (x[0], result),
            refine=refine,
            object_filter=self.create_object_filter(min_score, min_area),
        )
        return [result for _, result in sorted(indexed_results, key=lambda x: x[0])]

    def segment_stream[Source, Result](
        self,
        sources: Iterable[Source],
        read: Callable[[Source], Image.Image | None],
        consume: Callable[[Source, Image.Image, Segmentation], Result],
        *,
        refine: str,
        object_filter: ObjectFilter | None = None,
        with_foreground: bool = True,
    ) -> Iterator[Result]:
        """Yield the result of `consume` for each image and its masks. On a GPU, batching reorders them.

        `read` returns an upright RGB image, or None to skip it. `read` and `consume` run on threads,
        alongside the model. The number of images in memory is bounded. Without `with_foreground`, results
        have no `foreground`, which is slow to upsample for a large image.
        """
        is_cuda, object_filter = self.device.type == "cuda", object_filter or self.create_object_filter()
        batch_size = min(GPU_BATCH_SIZE, self.model.inference_batch_size) if is_cuda else 1

        def prepare_image(source: Source) -> LoadedImage[Source] | None:
            if (original := read(source)) is None:
                return None
            pixels = resize_image(original, self.get_input_size(original.width / original.height))
            seed = compute_seed(pixels) if self.model.samples_noise else 0
            return LoadedImage(source, original, pixels.pin_memory() if is_cuda else pixels, seed)

        def get_lookahead(image: LoadedImage[Source] | None) -> int:
            """Return how many images the threads prepare while this thread launches a batch."""
            return min(2 * batch_size, PIXEL_BUDGET // image.pixel_count) if image else 0

        def predict_batches() -> Iterator[tuple[LoadedImage[Source], BatchDownload, int]]:
            images = filter(None, map_in_threads(prepare_image, sources, get_lookahead=get_lookahead))
            pending: deque[tuple[list[LoadedImage[Source]], BatchDownload]] = deque()
            for batch in batch_by_shape(images, batch_size):
                pending.append((batch, self._launch_batch(batch, batch_size, refine)))
                # Synchronize with a GPU only after its next batch is queued.
                if len(pending) > 1 or not is_cuda:
                    yield from _wait_for_rows(*pending.popleft())
            if pending:
                yield from _wait_for_rows(*pending.popleft())

        def build_result(predicted: tuple[LoadedImage[Source], BatchDownload, int]) -> Result:
            image, download, row = predicted
            slots, scores, masks = (
                copy_to_array(x[row]) for x in (download.slots, download.scores, download.masks)
            )
            labels = download.get_labels(row)
            foreground = download.get_foreground(row) if with_foreground else None
            result = Segmentation(
                labels, foreground, slots, scores, masks, download.background_label, object_filter
            )
            return consume(image.source, image.original, result)

        return map_in_threads(build_result, predict_batches())

    def get_input_size(self, aspect: float) -> tuple[int, int]:
        """Return the model's input (width, height) for width / height. Its area is about `image_size`²."""
        size = self.model.image_size
        if not self.keeps_aspect:
            return size, size
        aspect_steps = min(max(round(math.log2(aspect) / ASPECT_STEP), -MAX_ASPECT_STEPS), MAX_ASPECT_STEPS)
        stretch = 2 ** (aspect_steps * ASPECT_STEP / 2)
        patch_size, get_grid_size = self.model.backbone.patch_size, self.model.backbone.get_grid_size
        return patch_size * get_grid_size(size * stretch), patch_size * get_grid_size(size / stretch)

    @torch.no_grad()
    @disable_tf32_convolutions()
    def _launch_batch[Source](
        self, batch: list[LoadedImage[Source]], batch_size: int, refine: str
    ) -> BatchDownload:
        pixels = upload_batch([x.pixels for x in batch], batch_size, self.device)
        seeds = [x.seed for x in batch] + [0] * (len(pixels) - len(batch))
        prediction = self._predict_masks(pixels, seeds, self.model.inference_dtype, refine)
        return BatchDownload(prediction, [(x.original.height, x.original.width) for x in batch])


def _wait_for_rows[Item](batch: list[Item], download: BatchDownload) -> list[tuple[Item, BatchDownload, int]]:
    download.wait_for_copies()
    return [(item, download, row) for row, item in enumerate(batch)]
