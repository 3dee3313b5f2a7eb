"""Training the `instances` host on scenes that are composed from its teacher's pseudo-masks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_shards.reader import Sample, Split
from data_shards.stream import Batch
from fg_dist.engine.preemption import Preemption
from fg_dist.engine.trainer import Trainer
from fg_dist.models.fused import IndicatorFeatures
from fg_dist.models.hosts.base import HostInputs, require_tensor
from fg_dist.training.cache.memory import MemoryTier, count_bytes, get_memory_limit
from fg_dist.training.cache.samples import delete_caches
from fg_dist.training.fusion.config import FusionConfig
from fg_dist.training.fusion.parent_runs import ParentModels
from fg_dist.training.fusion.task import FusionInputs, FusionTask
from fg_dist.training.instances.labelling import LabelledImage, build_pseudo_masks
from fg_dist.training.instances.layout import draw_scene
from fg_dist.training.instances.mask_cache import PseudoMaskCache
from fg_dist.training.instances.object_pool import MAX_POOL_IMAGES, ObjectPool
from fg_dist.training.instances.scenes import Scene, render_scenes, select_seeds
from fg_dist.transforms.geometry import crop_square_image
from fg_dist.utils.storage import compute_checksum


class RenderedScenes(NamedTuple):
    """What a scene determines, and so can be cached."""

    pixels: Tensor
    ids: Tensor
    layers: Tensor
    indicator: IndicatorFeatures | None


class InstancesTask(FusionTask):
    cpu_keys = ("scene_key",)
    reads_images = False

    def __init__(self, config: FusionConfig, parents: ParentModels) -> None:
        super().__init__(config, parents._replace(teacher=None))
        assert parents.teacher
        # A partial, unlike an attribute, does not make the teacher a submodule, which checkpoints would hold.
        self._create_cache = partial(
            PseudoMaskCache,
            teacher=parents.teacher,
            size=config.model.image_size,
            margin=config.self_training.teacher_margin,
        )
        # Each round of a chain has the same seed, but should repeat other scenes.
        self._scene_seed = [config.seed, *compute_checksum(parents.teacher.host.state_dict()).encode()]
        self.mask_cache: PseudoMaskCache | None = None
        self.pool: ObjectPool | None = None
        self.memory: MemoryTier[RenderedScenes] | None = None

    def create_mask_cache(self, split: Split, trainer: Trainer) -> PseudoMaskCache:
        return self._create_cache(self.cache.get_root(self.config.out), split, trainer.runtime)

    def plan_memory_tier(self, split: Split, trainer: Trainer) -> MemoryTier[RenderedScenes] | None:
        """Return the empty cache of repeated scenes. A GPU recomputes them."""
        limit, scenes_per_image = self.config.cache.cache_gib, self.config.self_training.scenes_per_image
        if trainer.device.type != "cpu" or limit in (0, "auto") or not scenes_per_image:
            return None
        with torch.no_grad(), trainer.runtime.autocast():
            bytes_per_scene = count_bytes(self._render_batch(self.create_example_batch(split[0])))
        capacity = int(get_memory_limit(float(limit)) / bytes_per_scene)
        return MemoryTier(range(min(capacity, scenes_per_image * len(split))), bytes_per_scene)

    @contextmanager
    def fill_cache(self, split: Split, trainer: Trainer, preemption: Preemption) -> Iterator[None]:
        self.mask_cache = cache = self.create_mask_cache(split, trainer)
        cache.fill_shards(preemption, threads=trainer.workers)
        self.pool = ObjectPool(cache.read_image, split.get_spaced_indices(MAX_POOL_IMAGES))
        self.memory = self.plan_memory_tier(split, trainer)
        yield
        self.mask_cache = self.pool = self.memory = None
        if not self.config.cache.token_folder:  # Every rank has read its last batch.
            delete_caches(cache.directory.parent)

    def load_sample(self, sample: Sample, rng: np.random.Generator) -> dict[str, Any]:
        config = self.config.self_training
        loaded: dict[str, Any] = {"quantile": np.float32(rng.random()), "draws": self.model.host.draw(rng)}
        if count := config.scenes_per_image:
            loaded["scene_key"] = key = count * sample.index + int(rng.integers(count))
            rng = np.random.default_rng([*self._scene_seed, key])
        image = (
            self.mask_cache.read_image(sample.index) if self.mask_cache else self._create_placeholder(sample)
        )
        return loaded | {"scene": draw_scene(image, self.pool, rng, pastes=config.paste)}

    def _create_placeholder(self, sample: Sample) -> LabelledImage:
        """Label a square as the only object. Checks and estimates time steps before the cache is filled."""
        size = self.config.model.image_size
        labels = np.zeros((size, size), np.uint8)
        labels[size // 4 : size // 2, size // 4 : size // 2] = 1
        masks = build_pseudo_masks(labels, np.array([0.0, 1]), np.array([False, True]), torch.zeros(1, 1, 1))
        return LabelledImage(crop_square_image(sample.photo(), size).numpy(), masks)

    def prepare(self, micro_batches: list[Batch], progress: float) -> list[FusionInputs]:
        return [self._prepare_scenes(batch) for batch in micro_batches]

    def _prepare_scenes(self, batch: Batch) -> FusionInputs:
        if self.memory:
            rendered = self.memory.get_outputs(batch["scene_key"], batch, self._render_batch)
        else:
            rendered = self._render_batch(batch)
        (pixels, ids, layers, indicator), scene, grid = rendered, batch["scene"], self.model.host.grid
        targets = self.runtime.run(
            select_seeds, ids, scene.weights, scene.objectness, batch["quantile"], grid
        )
        inputs = HostInputs(batch["draws"].noise, pixels=pixels, layers=layers, targets=targets)
        return FusionInputs(inputs, indicator, None, None)

    def _render_batch(self, batch: Batch) -> RenderedScenes:
        pixels, ids = self.runtime.replay_frozen(self._run_renderer, batch["scene"])
        frozen = self.frozen.compute_outputs({"pixels": pixels})
        # The layers are normalised, so fp16 holds them, in half the memory.
        return RenderedScenes(pixels, ids, require_tensor(frozen.host.layers).half(), frozen.indicator)

    def _run_renderer(self, scene: Scene) -> tuple[Tensor, Tensor]:
        return self.runtime.run(render_scenes, scene)
