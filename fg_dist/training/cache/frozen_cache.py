"""The cache of the frozen networks' outputs.

A centre crop is the same in every epoch, apart from its flip. The disk tier stores the trunk's tokens and an
autoencoder's latents, which dominate the cost. The memory tier (CPU) and the device tier (GPU) store all
frozen outputs.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from data_shards.reader import Split
from data_shards.stream import Batch
from fg_dist.engine.checkpoints import list_checkpoints, parse_step
from fg_dist.engine.preemption import Preemption
from fg_dist.engine.trainer import Trainer
from fg_dist.models.fused import FrozenOutputs
from fg_dist.training.cache.config import CacheConfig
from fg_dist.training.cache.device import DeviceTier
from fg_dist.training.cache.disk import DiskTier
from fg_dist.training.cache.memory import (
    MemoryTier,
    count_bytes,
    find_repeated_views,
    get_memory_limit,
    get_view_key,
)
from fg_dist.training.cache.samples import delete_caches
from fg_dist.training.fusion.frozen import FrozenNetworks
from fg_dist.transforms.one_view import View, ViewConfig
from fg_dist.utils.distributed import gather_from_ranks, run_on_main_rank
from fg_dist.utils.formatting import format_size

log = logging.getLogger(__name__)

PRIVATE_CACHE_DIRECTORY = "tokens"


class CachePlan(NamedTuple):
    device: DeviceTier[FrozenOutputs] | None = None
    disk: DiskTier | None = None
    memory: MemoryTier[Any] | None = None
    requires_cpu_decoding: bool = False
    """True if a resumed run omits its device tier, whose pixels differ from those of the GPU's decoder."""

    @property
    def memory_bytes(self) -> int:
        """The bytes that this rank will cache in the memory of its CPU or GPU."""
        return sum(tier.size_bytes for tier in (self.device, self.memory) if tier)


class FrozenCache:
    def __init__(self, config: CacheConfig, view: ViewConfig) -> None:
        self.config, self.view = config, view
        self.is_possible = view.crop == "centre"
        self.flip_count = 2 if view.flip else 1
        self.disk: DiskTier | None = None
        self.memory: MemoryTier[FrozenOutputs] | None = None
        self.device: DeviceTier[FrozenOutputs] | None = None

    def get_outputs(self, batch: Batch, compute: Callable[[Batch], FrozenOutputs]) -> FrozenOutputs:
        """Return `compute(batch)`, from memory where that is possible."""
        if self.device:
            return self.device.read_rows(batch["cache_row"])
        if self.memory:
            return self.memory.get_outputs(get_view_key(batch["index"], batch["flipped"]), batch, compute)
        return compute(batch)

    def get_root(self, run_directory: str) -> Path:
        """Return the directory that holds a run's disk caches."""
        return Path(self.config.token_folder or Path(run_directory, PRIVATE_CACHE_DIRECTORY))

    def plan_tiers(self, split: Split, frozen: FrozenNetworks, trainer: Trainer) -> CachePlan:
        """Return the empty tiers for the steps after the newest checkpoint. All ranks must call this."""
        if not self.is_possible:
            return CachePlan()
        run_directory = Path(trainer.config.out)
        start = run_on_main_rank(lambda: max(map(parse_step, list_checkpoints(run_directory)), default=0))
        steps = range(start, trainer.config.compute_total_steps(len(split)))
        device, disk = self._plan_device_tier(split, frozen, trainer), None
        if not device or self.config.token_cache != "auto":
            disk = self._plan_disk_tier(split, frozen, trainer, steps)
        if device and not self._is_device_tier_worthwhile(len(steps), split, trainer):
            return CachePlan(disk=disk, requires_cpu_decoding=True)
        return CachePlan(device, disk, self._plan_memory_tier(split, frozen, trainer, steps))

    def _plan_memory_tier(
        self, split: Split, frozen: FrozenNetworks, trainer: Trainer, steps: range
    ) -> MemoryTier[FrozenOutputs] | None:
        limit, image_size = self.config.cache_gib, frozen.model.config.image_size
        # The tier changes the rounding, so only its contents may depend on `steps.start` and on free memory.
        has_repeats = _count_epochs(steps.stop, split, trainer) > 1
        if trainer.device.type != "cpu" or limit in (0, "auto") or not has_repeats:
            return None
        pixels = View(image_size, self.view.resize).pixels(split[0])
        with torch.no_grad(), trainer.runtime.autocast():
            bytes_per_view = count_bytes(frozen.compute_outputs({"pixels": pixels[None]}))
        max_bytes, seed = get_memory_limit(float(limit)), trainer.config.seed
        keys = find_repeated_views(split, self.view, image_size, trainer.partition, steps, seed=seed)
        return MemoryTier(set(islice(keys, int(max_bytes / bytes_per_view))), bytes_per_view)

    def _is_device_tier_worthwhile(self, step_count: int, split: Split, trainer: Trainer) -> bool:
        # Samples reach the ranks in no fixed order, so each rank computes the whole split.
        return _count_epochs(step_count, split, trainer) > self.flip_count * trainer.partition.world_size

    def _plan_device_tier(
        self, split: Split, frozen: FrozenNetworks, trainer: Trainer
    ) -> DeviceTier[FrozenOutputs] | None:
        """Return an uninterrupted run's empty tier, if it fits on every rank. All ranks must call this."""
        limit, total_steps = self.config.cache_gib, trainer.config.compute_total_steps(len(split))
        is_worthwhile = self._is_device_tier_worthwhile(total_steps, split, trainer)
        if trainer.device.type != "cuda" or not is_worthwhile or not all(gather_from_ranks(lambda: limit)):
            return None
        free_bytes = torch.cuda.mem_get_info(trainer.device)[0]
        max_bytes = min(free_bytes / 2, math.inf if limit == "auto" else limit * 2**30)
        view = View(frozen.model.config.image_size, self.view.resize)
        compute = frozen.compute_outputs
        tier = DeviceTier(split, view, self.flip_count, lambda images: compute({"pixels": images}), trainer)
        return tier if all(gather_from_ranks(lambda: tier.size_bytes <= max_bytes)) else None

    def _plan_disk_tier(
        self, split: Split, frozen: FrozenNetworks, trainer: Trainer, steps: range
    ) -> DiskTier | None:
        """Return the disk tier, if the config values and the disk allow it. All ranks must call this."""
        config, run_config = self.config, trainer.config
        if config.token_cache == "never" or not (frozen.backbone or frozen.has_cacheable_latents):
            return None
        disk = DiskTier(self.get_root(run_config.out), split, self.view, frozen, trainer.runtime)
        epochs, remaining_epochs = (_count_epochs(x, split, trainer) for x in (steps.stop, len(steps)))
        required = config.token_cache == "always"
        return disk if disk.is_worthwhile(epochs, remaining_epochs, required=required) else None

    @contextmanager
    def fill_tiers(
        self, split: Split, frozen: FrozenNetworks, trainer: Trainer, preemption: Preemption
    ) -> Iterator[None]:
        """Use the planned tiers within the block. All ranks must call this."""
        self.device, disk, self.memory, requires_cpu_decoding = self.plan_tiers(split, frozen, trainer)
        if requires_cpu_decoding:
            trainer.config.decode = trainer.runtime.decoder = "cpu"
        if self.memory and self.memory.size_bytes:
            log.info("Keeping the frozen outputs in memory: %s", format_size(self.memory.size_bytes))
        if self.device:
            size = format_size(self.device.size_bytes)
            log.info("Keeping the frozen outputs in the GPU's memory: %s", size)
            self.device.fill_rows()
        config, private_directory = self.config, Path(trainer.config.out, PRIVATE_CACHE_DIRECTORY)
        if disk:
            try:
                disk.fill_shards(preemption, threads=trainer.workers)
                self.disk = disk
            except OSError as error:  # The reported free space ignores quotas.
                if config.token_cache == "always":
                    raise
                log.warning("Training from the images, since %s cannot be written: %s", disk.directory, error)
                if not config.token_folder:  # Other jobs may be reading a shared directory.
                    delete_caches(private_directory)
        yield
        self.device = self.memory = None  # Scoring may need the memory.
        if not config.token_folder:  # Every rank has read its last batch.
            self.disk = None
            delete_caches(private_directory)


def _count_epochs(step_count: int, split: Split, trainer: Trainer) -> float:
    return step_count * trainer.config.batch_size / len(split)
