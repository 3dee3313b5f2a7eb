"""Training a host, with the frozen indicator fused in."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_shards.reader import Sample, Split
from data_shards.stream import Batch
from fg_dist.engine.preemption import Preemption
from fg_dist.engine.runtime import Runtime
from fg_dist.engine.task import Task, compute_fade_weight
from fg_dist.engine.trainer import Trainer
from fg_dist.layers.grid import resample_tokens
from fg_dist.layers.slot_attention import set_kernel
from fg_dist.models.extra_loss import LossInputs
from fg_dist.models.fused import FusedModel, IndicatorFeatures
from fg_dist.models.hosts.base import HostInputs, require_tensor
from fg_dist.models.loss_terms import merge_loss_terms
from fg_dist.training.cache.frozen_cache import FrozenCache
from fg_dist.training.fusion import losses
from fg_dist.training.fusion.config import FusionConfig
from fg_dist.training.fusion.frozen import FrozenNetworks
from fg_dist.training.fusion.indicator_check import validate_indicator
from fg_dist.training.fusion.parent_runs import ParentModels
from fg_dist.transforms.one_view import draw_view, load_view
from fg_dist.utils.distributed import run_on_main_rank


class FusionInputs(NamedTuple):
    host: HostInputs
    indicator: IndicatorFeatures | None
    teacher_labels: Tensor | None
    """The teacher's slot index (B, N) for each patch, if there is a teacher."""
    warm_start_weight: Tensor | None
    """None after the warm start."""


class FusionTask(Task[FusionInputs]):
    cpu_keys: Collection[str] = ("index", "flipped")

    def __init__(self, config: FusionConfig, parents: ParentModels) -> None:
        super().__init__()
        self.config = config
        pretrained = parents.start.pretrained if parents.start else None
        self.model = FusedModel(config.model, parents.backbone, parents.indicator, pretrained)
        if parents.start:
            self.model.load_parent_weights(parents.start)
        self.teacher = parents.teacher.host.requires_grad_(False) if parents.teacher else None
        host_configs = [x.config.host_config for x in (self.model, parents.teacher) if x]
        with_keys = bool(config.cluster_teacher) or any(x.reads_keys for x in host_configs)
        self.frozen = FrozenNetworks(self.model, self.teacher, self.runtime, with_keys)
        self.image_loader = partial(load_view, config.view, config.model.image_size)
        self.cache = FrozenCache(config.cache, config.view)
        self.lr_multipliers = {f"model.host.{name}": x for name, x in self.model.host.lr_multipliers.items()}
        self.warm_start = float(config.warm_start) if self.model.indicator else 0
        host = self.model.host
        self.extra_loss = config.extra.build_loss(slot_width=host.slot_width, token_width=host.token_width)
        set_kernel(self, config.kernel)

    def check_training_data(self, split: Split) -> None:
        self.model.host.check_training_data(split)
        run_on_main_rank(lambda: validate_indicator(self.config, self.model, split))

    def compile_and_cast(self, runtime: Runtime) -> None:
        super().compile_and_cast(runtime)
        self.frozen = self.frozen.cast_networks(runtime)

    def fill_cache(
        self, split: Split, trainer: Trainer, preemption: Preemption
    ) -> AbstractContextManager[None]:
        return self.cache.fill_tiers(split, self.frozen, trainer, preemption)

    @property
    def reads_images(self) -> bool:
        host = self.model.host
        needs_pixels = host.encodes_image if self.frozen.has_cacheable_latents else host.size
        return not self.cache.device and (bool(needs_pixels) or not self.cache.disk)

    def load_sample(self, sample: Sample, rng: np.random.Generator) -> dict[str, Any]:
        host, view = self.model.host, draw_view(self.config.view, self.config.model.image_size, rng)
        loaded: dict[str, Any] = {"flipped": view.flipped, "draws": host.draw(rng)}
        if self.teacher:
            loaded["teacher_draws"] = self.teacher.draw(rng)
        if (annotation := host.annotate(sample, view)) is not None:
            loaded["annotation"] = annotation
        if self.cache.device:
            loaded["cache_row"] = self.cache.device.get_row_index(sample.index, flipped=view.flipped)
        elif self.cache.disk:
            loaded |= self.cache.disk.read_entries(sample.index, flipped=view.flipped)
        if self.reads_images:
            loaded["pixels"] = view.pixels(sample, self.runtime.decoder)
        return loaded

    def prepare(self, micro_batches: list[Batch], progress: float) -> list[FusionInputs]:
        return [self._prepare_micro_batch(batch, progress) for batch in micro_batches]

    def _prepare_micro_batch(self, batch: Batch, progress: float) -> FusionInputs:
        frozen = self.cache.get_outputs(batch, self.frozen.compute_outputs)
        noise, random_integer = batch["draws"]
        weight = losses.WARM_START_WEIGHT * compute_fade_weight(progress, self.warm_start)
        # Values that change between steps are tensors, since each Python number would cause a recompilation.
        inputs = frozen.host._replace(noise=noise, random_integer=random_integer)
        inputs = inputs._replace(annotation=batch.get("annotation"), progress=noise.new_full((), progress))
        teacher_draws = batch.get("teacher_draws")
        labels = self.frozen.compute_teacher_labels(frozen.host, teacher_draws) if teacher_draws else None
        return FusionInputs(inputs, frozen.indicator, labels, noise.new_full((), weight) if weight else None)

    def compute_losses(self, inputs: FusionInputs) -> dict[str, Tensor]:
        grouped, encoding = self.model(inputs.host, inputs.indicator)
        decoded = self.model.host.decode(grouped.slots, encoding, inputs.host)
        scalars = merge_loss_terms(decoded.losses, grouped.losses)
        loss, slot_masks = torch.stack(list(scalars.values())).sum(), grouped.attention.mT
        grid = self.model.host.grid
        if inputs.teacher_labels is not None:
            scalars["self_training"] = losses.compute_self_training_loss(slot_masks, inputs.teacher_labels)
            loss = loss + losses.SELF_TRAINING_WEIGHT * scalars["self_training"]
        if self.config.cluster_teacher:
            scalars["cluster_teacher"] = losses.compute_cluster_teacher_loss(slot_masks, inputs.host, grid)
            loss = loss + float(self.config.cluster_teacher) * scalars["cluster_teacher"]
        if inputs.warm_start_weight is not None:
            foreground = require_tensor(inputs.host.foreground).flatten(1)[..., None]
            foreground = resample_tokens(foreground, grid)[..., 0]
            masks = [slot_masks] if decoded.masks is None else [decoded.masks, slot_masks]
            scalars["warm_start"] = losses.compute_warm_start_loss(torch.stack(masks), foreground.float())
            loss = loss + inputs.warm_start_weight * scalars["warm_start"]
        if self.extra_loss:
            maps = slot_masks.unflatten(2, (grid, -1))
            scalars["extra_loss"] = self.extra_loss(LossInputs(grouped.slots, maps, encoding.tokens))
            loss = loss + self.extra_loss.config.weight * scalars["extra_loss"]
        return {"loss": loss, **scalars}
