"""Decoding an image and cropping its views, in a loader worker or on the GPU with nvJPEG."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, cast

import torch
from PIL import Image
from torch import Tensor

from data_shards.images import open_image, read_rgb_image
from data_shards.reader import Sample
from fg_dist.kernels import HAS_TRITON
from fg_dist.kernels.crop import Crop, crop_batch, crop_image
from fg_dist.transforms.config import Decode
from fg_dist.transforms.geometry import Resize, is_within_size_limits, to_tensor
from fg_dist.transforms.jpeg_header import is_gpu_decodable
from fg_dist.utils.compat import collate_with, flatten_tensors
from fg_dist.utils.errors import InputError, format_one_line

log = logging.getLogger(__name__)

Decoder = Literal["cpu", "gpu"]
"""A resolved `Decode`."""


class Jpeg(NamedTuple):
    """An image of which only the header has been read."""

    content: bytes
    size: tuple[int, int]
    name: str


class ViewFormat(NamedTuple):
    """The format shared by all views of a batch."""

    size: int
    resize: Resize
    is_stacked: bool = False
    """Whether a sample's pixels are V views (V, size, size, 3), instead of one view (3, size, size)."""


@dataclass(frozen=True)
class PendingPixels:
    """A sample's pixels under `--decode gpu`."""

    source: Jpeg | Tensor
    """A JPEG, or the cropped views (V, 3, size, size) of an image that the worker has decoded."""
    crops: Sequence[Crop]
    view_format: ViewFormat


def load_image(sample: Sample, decode: Decoder, *, min_size: int) -> Image.Image | Jpeg:
    """Decode the sample's image, or return its JPEG if `decode` is "gpu" and nvJPEG would match Pillow."""
    if decode == "gpu":
        meta = sample.meta
        content = sample.members[meta["photo"]]
        with open_image(content, meta["name"]) as image:
            is_full_size = min(image.size) < 2 * min_size and is_within_size_limits(image.size)
            if is_full_size and is_gpu_decodable(content, image):
                return Jpeg(content, image.size, meta["name"])
    return sample.photo(min_size=min_size)


def crop_views(
    image: Image.Image | Jpeg, crops: Sequence[Crop], view_format: ViewFormat, decode: Decoder
) -> Any:
    """Return the cropped views, or under `--decode gpu` a `PendingPixels` to be cropped on the device."""
    if isinstance(image, Jpeg):
        return PendingPixels(image, crops, view_format)
    pixels = to_tensor(image)
    views = [crop_image(pixels, crop, view_format.size, view_format.resize) for crop in crops]
    if decode == "gpu":
        return PendingPixels(torch.stack(views), crops, view_format)
    return torch.stack([view.permute(1, 2, 0) for view in views]) if view_format.is_stacked else views[0]


class PendingBatch:
    """Collated `PendingPixels`. The worker packs them, to minimise the trainer's work per image."""

    def __init__(self, samples: Sequence[PendingPixels], **_: Any) -> None:
        self.view_format, self.sample_count = samples[0].view_format, len(samples)
        cpu_views = [x.source.numpy().tobytes() for x in samples if isinstance(x.source, Tensor)]
        jpegs = [x.source for x in samples if isinstance(x.source, Jpeg)]
        content = bytearray().join(cpu_views + [x.content for x in jpegs])
        self.data = torch.frombuffer(content, dtype=torch.uint8)
        """uint8 (N,): all the cropped views, and then each JPEG."""
        self.byte_counts = [sum(map(len, cpu_views)), *(len(x.content) for x in jpegs)]
        self.names, self.shapes = [x.name for x in jpegs], [(3, x.size[1], x.size[0]) for x in jpegs]
        self.table = _build_crop_table(samples, self.byte_counts[0])
        self.decoder_error: str | None = None
        """The nvJPEG error that made `to` fall back to the CPU, if any."""

    def pin_memory(self) -> "PendingBatch":
        self.data, self.table = self.data.pin_memory(), self.table.pin_memory()
        return self

    def to(self, device: torch.device, *, non_blocking: bool = False) -> Tensor:
        """Decode and crop on the current stream, giving uint8 (B, 3, S, S) or (B, V, S, S, 3)."""
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        cpu_views, *jpegs = self.data.split(self.byte_counts)
        images = self._decode_jpegs(jpegs, device) if jpegs else []
        if len(cpu_views):
            images.insert(0, cpu_views.to(device, non_blocking=non_blocking))
        table = self.table.to(device, non_blocking=non_blocking)
        views = crop_batch(flatten_tensors(images), table, *self.view_format)
        return views.unflatten(0, (self.sample_count, -1)) if self.view_format.is_stacked else views

    def _decode_jpegs(self, jpegs: list[Tensor], device: torch.device) -> list[Tensor]:
        try:
            return _decode_with_nvjpeg(jpegs, self.shapes, device)
        except RuntimeError as error:  # One image fails the whole call, which does not say which.
            self.decoder_error = format_one_line(error)
        images = [
            to_tensor(read_rgb_image(jpeg.numpy().tobytes(), name)).flatten()
            for jpeg, name in zip(jpegs, self.names, strict=True)
        ]
        log.warning("A batch was decoded on the CPU, since nvJPEG failed: %s", self.decoder_error)
        return [torch.cat(images).to(device)]


def collate_samples(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Collate as `default_collate` does, and also turn `PendingPixels` into a `PendingBatch`."""
    return collate_with(samples, {PendingPixels: PendingBatch})


def is_gpu_decoder_installed() -> bool:
    return HAS_TRITON and find_spec("torchcodec") is not None


def require_decoder(decode: Decode, device: torch.device) -> None:
    if decode != "gpu":
        return
    if device.type != "cuda" or not HAS_TRITON:
        raise InputError("--decode gpu requires a GPU and Triton; use --decode cpu")
    try:
        import torchcodec  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(
            "--decode gpu requires TorchCodec, built for PyTorch's CUDA version "
            f"({format_one_line(error)}); run `pip install torchcodec`"
        ) from error


def _build_crop_table(samples: Sequence[PendingPixels], cpu_view_byte_count: int) -> Tensor:
    """Build the table for `crop_batch`, whose `images` are the cropped views and then the decoded JPEGs."""
    size, rows = samples[0].view_format.size, []
    identity = Crop(0, 0, size, size, size, size)  # Every filter then copies its input exactly.
    view_offset, image_offset = 0, cpu_view_byte_count
    for sample in samples:
        if isinstance(sample.source, Jpeg):
            width, height = sample.source.size
            rows += [(image_offset, width, height, *crop) for crop in sample.crops]
            image_offset += 3 * width * height
        else:
            for _ in sample.crops:
                rows.append((view_offset, size, size, *identity))
                view_offset += 3 * size * size
    return torch.tensor(rows, dtype=torch.int64)


def _decode_with_nvjpeg(
    jpegs: list[Tensor], shapes: list[tuple[int, int, int]], device: torch.device
) -> list[Tensor]:
    from torchcodec.decoders import decode_jpeg

    # The hardware decoder of an A100 or H100 does not wait for the stream. The allocator assumes that it
    # does, and may allocate it memory that queued kernels have yet to read.
    stream = torch.cuda.current_stream(device)
    stream.synchronize()
    try:
        images = cast(list[Tensor], decode_jpeg(jpegs, device=device))
    except RuntimeError:
        stream.synchronize()  # The failed call has freed outputs that may still be being written.
        raise
    if [image.shape for image in images] != shapes:  # The kernel would read out of bounds.
        raise RuntimeError("the decoded sizes differ from those in the headers")
    return images
