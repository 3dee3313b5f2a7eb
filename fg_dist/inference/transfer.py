"""Copying a batch to the model's device and its results back, without blocking on a GPU."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fg_dist.evaluation.upsample import to_foreground_map, to_label_map
from fg_dist.models.base import Prediction
from fg_dist.refinement.objectness import compute_objectness

MAX_UPSAMPLED_VALUES = 2**27
"""The limit on masks × pixels for upsampling an image on a GPU. `to_label_map` needs far less memory."""


def upload_batch(images: Sequence[Tensor], batch_size: int, device: torch.device) -> Tensor:
    """Stack uint8 `images` (3, H, W). On a GPU they should be pinned, and are padded to `batch_size`."""
    if device.type != "cuda":
        return torch.stack(list(images))
    # With the channels innermost, as Pillow has them, each copy is one contiguous transfer.
    batch = torch.zeros(batch_size, *images[0].shape[1:], 3, dtype=torch.uint8, device=device).movedim(-1, 1)
    for row, image in zip(batch.unbind(), images, strict=False):
        row.copy_(image, non_blocking=True)
    return batch


class BatchDownload:
    """A batch's results on the CPU. They are valid after `wait_for_copies`, on any thread."""

    def __init__(self, prediction: Prediction, sizes: Sequence[tuple[int, int]]) -> None:
        """Start the copies. `sizes` has each image's original (height, width). Further rows are padding."""
        masks, foreground, self._sizes = prediction.reported_masks.float(), prediction.foreground, sizes

        def download_rows(batch: Tensor) -> Tensor:
            return batch[: len(sizes)].float().contiguous().to("cpu", non_blocking=masks.is_cuda)

        self.masks, self.slots = download_rows(masks), download_rows(prediction.slots)
        self.scores = download_rows(compute_objectness(prediction))
        self._foreground = None if foreground is None else download_rows(foreground)
        self.background_label = prediction.background_label
        self._label_maps: dict[int, Tensor] = {}
        self._foreground_maps: dict[int, Tensor] = {}
        self._event = None
        if masks.is_cuda:
            self._upsample_on_device(masks, foreground)
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(masks.device))

    def wait_for_copies(self) -> None:
        if self._event:
            self._event.synchronize()

    def get_labels(self, row: int) -> np.ndarray:
        """Return the label map, as uint8 (H, W)."""
        if row in self._label_maps:
            return copy_to_array(self._label_maps[row]).reshape(self._sizes[row])
        return to_label_map(self.masks[row], self._sizes[row])

    def get_foreground(self, row: int) -> np.ndarray | None:
        """Return bool (H, W), or None if the model has no indicator."""
        if self._foreground is None:
            return None
        if row in self._foreground_maps:
            return copy_to_array(self._foreground_maps[row]).reshape(self._sizes[row])
        return to_foreground_map(self._foreground[row], self._sizes[row])

    def _upsample_on_device(self, masks: Tensor, foreground: Tensor | None) -> None:
        """Upsample `masks` (B, K, h, w) and `foreground` (B, h, w), and start one download for each."""
        max_pixels = MAX_UPSAMPLED_VALUES // masks.shape[1]
        sizes = {row: size for row, size in enumerate(self._sizes) if size[0] * size[1] <= max_pixels}
        if not sizes:
            return

        def upsample_planes(planes: Tensor) -> Iterator[Tensor]:
            images = planes.contiguous().split(1)
            return (F.interpolate(images[row], size, mode="bilinear") for row, size in sizes.items())

        def download_maps(maps: Tensor) -> dict[int, Tensor]:
            pixel_counts = [height * width for height, width in sizes.values()]
            return dict(zip(sizes, maps.to("cpu", non_blocking=True).split(pixel_counts), strict=True))

        labels = torch.cat([x.argmax(dim=1).flatten() for x in upsample_planes(masks)]).byte()
        self._label_maps = download_maps(labels)
        if foreground is not None:
            planes = upsample_planes(foreground[:, None].float())
            self._foreground_maps = download_maps(torch.cat([x.flatten() for x in planes]) > 0.5)


def copy_to_array(tensor: Tensor) -> np.ndarray:
    """Copy `tensor`, since a view would keep the whole batch's pinned memory allocated."""
    return tensor.numpy().copy()
