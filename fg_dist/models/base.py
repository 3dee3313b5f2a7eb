"""The interface through which evaluation, `segment` and export use a trained model of either stage."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fg_dist.config.field_types import ImageSize
from fg_dist.layers.backbone import FrozenBackbone
from fg_dist.layers.merging import NumMasks
from fg_dist.models.config import RegionsConfig
from fg_dist.utils.errors import InputError
from fg_dist.utils.precision import disable_tf32_convolutions

CLUSTERS = "clusters"
"""The source name of the hard masks from clustering."""
INSTANCES = "instances"
"""The source name of masks that are a background, followed by objects with scores."""
_MAX_PATCH_PAIRS = 2**26
"""The maximum number of patch pairs per batch, which bounds the memory for attention and for clustering."""


@dataclass
class SizeOverrides:
    """Test-time size overrides. None keeps the model's value."""

    num_slots: NumMasks | None = None
    image_size: ImageSize | None = None

    @property
    def overrides(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if x is not None}


@dataclass
class Prediction:
    images: Tensor
    """uint8 (B, 3, H, W)"""
    slots: Tensor
    """(B, K, D)"""
    masks: dict[str, Tensor]
    """Soft masks (B, K, h, w) that sum to one over K, by source."""
    foreground: Tensor | None = None
    """(B, h, w): the indicator's probability of foreground."""
    features: Tensor | None = None
    """(B, h × w, C): the frozen ViT's patch features, if the masks lie on its grid."""
    keys: Tensor | None = None
    """(B, h, w, C): the frozen ViT's attention keys, if the model has a ViT."""
    reported_source: str = ""
    """The key in `masks` of the masks to score and export. It is optional if there is only one source."""
    scores: Tensor | None = None
    """(B, K): each mask's estimated quality from 0 to 1, if the model predicts that."""

    def __post_init__(self) -> None:
        if not self.reported_source:
            (self.reported_source,) = self.masks

    @property
    def reported_masks(self) -> Tensor:
        return self.masks[self.reported_source]

    @property
    def background_label(self) -> int | None:
        """The index of the reported mask that is the background, if one is known to be."""
        source, *steps = self.reported_source.split("+")
        if source in (INSTANCES, "indicator"):
            return 0
        return self.reported_masks.shape[1] - 1 if "gate" in steps else None


class Model(nn.Module, ABC):
    stage: ClassVar[str]
    image_size: int
    backbone: Any
    """The frozen `Backbone`, or None for a host that reads only pixels."""
    has_foreground = True
    has_free_sizes = False
    """Whether the model supports any mask count, image size and aspect ratio."""
    predicts_scores = False
    """Whether `predict` returns `scores`."""
    samples_noise = False
    """Whether `predict` uses its `seeds`."""
    regions: RegionsConfig | None = None
    inference_dtype = torch.float32
    """The dtype of the matrix products in `infer`."""
    trunk_depth = -1
    """The number of ViT blocks that all branches share. A negative value counts from the end."""
    taps: Sequence[int] = ()
    """The smaller depths whose tokens the model also reads."""
    _frozen_backbone: FrozenBackbone | None = None

    @abstractmethod
    def predict(self, images: Tensor, seeds: Sequence[int] | None = None) -> Prediction:
        """Segment images (B, 3, S, S) from 0 to 255. No result depends on the rest of the batch.

        `seeds` holds each image's `compute_seed`. Without it, the images are copied to the CPU to be hashed.
        """

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @contextmanager
    def use_inference_mode(self) -> Iterator[torch.device]:
        """Disable gradients and dropout within the block, and yield the model's device."""
        training_modules = [module for module in self.modules() if module.training]
        try:
            if training_modules:  # Setting every module's mode is slow relative to a GPU batch.
                self.eval()
            with torch.no_grad():
                yield self.device
        finally:
            for module in training_modules:
                module.training = True

    def use_precision(self, dtype: torch.dtype) -> None:
        """Make `infer` compute in `dtype`, as training at that precision does. The weights stay fp32."""
        self.inference_dtype = dtype
        is_cast = self.backbone and dtype == torch.bfloat16  # Fp16 inference relies on autocast alone.
        self._frozen_backbone = FrozenBackbone(self.backbone, dtype) if is_cast else None

    def run_trunk(self, images: Tensor) -> Tensor:
        """Map uint8 images (B, 3, H, W) to the tokens (B, prefix + N, C) after `trunk_depth` blocks."""
        backbone = self.backbone
        # The cast copy is not differentiable, and an exported graph should hold each weight once.
        if self._frozen_backbone and not (
            torch.compiler.is_exporting() or any(x.requires_grad for x in (images, *backbone.parameters()))
        ):
            backbone = self._frozen_backbone.recast_if_modified()
        return backbone.forward_trunk(images / 255, self.trunk_depth, taps=self.taps)

    @disable_tf32_convolutions()
    def infer(self, images: Tensor, seeds: Sequence[int] | None = None) -> Prediction:
        """Run `predict_in_batches` without gradients or dropout, at the precision of `use_precision`."""
        with self.use_inference_mode():
            return self.predict_in_batches(images, seeds, self.inference_dtype)

    def predict_in_batches(
        self, images: Tensor, seeds: Sequence[int] | None, dtype: torch.dtype
    ) -> Prediction:
        """Run `predict` in `dtype` on `images` from any device. The result is fp32, on the model's device."""
        size, device = self.inference_batch_size, self.device
        if seeds is None and self.samples_noise:
            seeds = [compute_seed(image) for image in images.detach().round().byte().cpu()]
        # Splitting would fix the batch size of an exported graph.
        batches = [images] if torch.compiler.is_exporting() else images.split(size)
        with torch.autocast(device.type, dtype, dtype != torch.float32):
            parts = [
                self.predict(batch.to(device), seeds and seeds[index * size : (index + 1) * size])
                for index, batch in enumerate(batches)
            ]
        first = parts[0]
        names = [name for name, value in vars(first).items() if isinstance(value, Tensor)]
        tensors: dict[str, Any] = {
            x: _concatenate_batches([getattr(part, x) for part in parts]) for x in names
        }
        masks = {
            source: _concatenate_batches([part.masks[source] for part in parts]) for source in first.masks
        }
        return replace(first, masks=masks, **tensors)

    @property
    def inference_batch_size(self) -> int:
        num_pairs = self.backbone.get_grid_size(self.image_size) ** 4 if self.backbone else 1
        if self.device.type == "cuda":
            return max(1, min(64, _MAX_PATCH_PAIRS // num_pairs))
        # A CPU is fastest on batches that fit its cache.
        return max(1, min(8, _MAX_PATCH_PAIRS // 32 // num_pairs))

    @abstractmethod
    def apply_size_overrides(self, sizes: SizeOverrides) -> Self:
        """Return the model for `sizes`, possibly modified in place. Raise `InputError` if unsupported."""

    def calibrate_foreground(self, images: Tensor) -> Prediction | None:
        """Select the foreground slot using the training `images`. Return the prediction, if one was made."""
        return None

    def reconstruct(self, images: Tensor) -> dict[str, Tensor]:
        """Return a generative model's reconstructions (B, 3, H, W) in [0, 1] of uint8 `images`, by source."""
        return {}

    def use_ensemble(self) -> None:
        """Average the decoder's masks over its patch orders."""
        raise InputError("ensemble requires the SPOT host")

    def get_inference_config(self) -> dict[str, Any]:
        """Return the options that were set after loading, which the description therefore omits."""
        return {"image_size": self.image_size}

    @abstractmethod
    def get_description(self) -> dict[str, Any]:
        """Return the JSON-serialisable values from which `from_description` builds this architecture."""

    @classmethod
    @abstractmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        """Build the architecture without its weights, all of which the caller must load."""


def compute_seed(image: Tensor) -> int:
    """Hash uint8 (3, H, W) on the CPU, so that an image gets the same noise in any batch and on any rank."""
    return zlib.crc32(image.numpy().tobytes())


def _concatenate_batches(parts: list[Tensor]) -> Tensor:
    """Concatenate `parts`, and convert floating-point results to fp32."""
    result = torch.cat(parts)
    return result.float() if result.is_floating_point() else result
