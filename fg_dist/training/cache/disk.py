"""The cache's disk tier: the trunk's tokens and the latents of each image and flip, as shards."""

import logging
import math
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from data_shards.reader import Split
from fg_dist.engine.runtime import Runtime
from fg_dist.training.cache.samples import SampleCache
from fg_dist.training.fusion.frozen import FrozenNetworks
from fg_dist.transforms.one_view import View, ViewConfig
from fg_dist.utils.distributed import gather_from_ranks
from fg_dist.utils.errors import InputError
from fg_dist.utils.formatting import format_size
from fg_dist.utils.precision import disable_tf32_convolutions
from fg_dist.utils.storage import compute_checksum, find_existing_ancestor

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
TOKENS = "tokens.safetensors"


class DiskTier(SampleCache):
    name, progress_label = "token cache", "caching tokens"
    images_per_shard = 256

    def __init__(
        self, root: Path, split: Split, view: ViewConfig, frozen: FrozenNetworks, runtime: Runtime
    ) -> None:
        model, size = frozen.model, frozen.model.config.image_size
        self.frozen, self.view = frozen, View(size, view.resize)
        self.samples_per_image = 2 if view.flip else 1
        model_key: list[Any] = []
        bytes_per_view = 0
        if backbone := model.backbone:
            token_count = backbone.vit.num_prefix_tokens + backbone.get_grid_size(size) ** 2
            bytes_per_view += token_count * backbone.width * runtime.dtype.itemsize
            model_key += [backbone.name, compute_checksum(backbone.state_dict()), model.trunk_depth]
        if frozen.has_cacheable_latents:
            host: Any = model.host
            bytes_per_view += math.prod(host.latent_shape) * torch.float32.itemsize
            checksum = compute_checksum(host.autoencoder.state_dict())
            model_key += [model.pretrained["autoencoder"], checksum, host.size]
        key = (FORMAT_VERSION, split.manifest.fingerprint, *model_key, size, asdict(view))
        super().__init__(root, split, runtime, key, bytes_per_image=self.samples_per_image * bytes_per_view)

    def is_worthwhile(self, epochs: float, remaining_epochs: float, *, required: bool) -> bool:
        """Return whether a run of this length should use the cache. All ranks must call this."""
        size, free = max(gather_from_ranks(self._measure_space), key=lambda space: space[0] - space[1])
        # A resumed run keeps reading a complete cache, but writes only what its remaining steps amortise.
        missing_fraction, min_epochs = (
            size / (self.bytes_per_image * len(self.split)),
            2 * self.samples_per_image,
        )
        if not required and (epochs < min_epochs or remaining_epochs < min_epochs * missing_fraction):
            return False
        # Checkpoints may need the same disk.
        if size > (free if required else free / 2):
            root = self.directory.parent
            problem = f"the token cache needs {format_size(size)} in {root}, with {format_size(free)} free"
            if required:
                raise InputError(f"{problem}; choose another --token_folder")
            log.info("Training from the images: %s. --token_folder can name another disk", problem)
            return False
        return True

    def _measure_space(self) -> tuple[int, int]:
        """Return the missing bytes and the free bytes."""
        return self.missing_bytes, shutil.disk_usage(find_existing_ancestor(self.directory)).free

    def compute_samples(self, indices: range, threads: int) -> Iterator[dict[str, bytes]]:
        device = self.runtime.device
        pixels = self.split.map(lambda index: self.view.pixels(self.split[index]), indices, threads=threads)
        flips = torch.stack([flip for x in pixels for flip in (x, x.flip(-1))[: self.samples_per_image]])
        # Fixed batches, so that the rounding is the same whichever rank writes the shard.
        for images in flips.split(8 if device.type == "cpu" else 64):
            with torch.no_grad(), self.runtime.autocast(), disable_tf32_convolutions():
                entries = self.frozen.compute_disk_entries(images.to(device))
            entries = {name: x.cpu().contiguous() for name, x in entries.items()}
            for row in range(len(images)):
                yield {TOKENS: safetensors.torch.save({name: x[row] for name, x in entries.items()})}

    def read_entries(self, index: int, *, flipped: bool) -> dict[str, Tensor]:
        """Return one image's row of `compute_disk_entries`, once the cache is filled."""
        return safetensors.torch.load(self.read_members(index, flipped)[TOKENS])
