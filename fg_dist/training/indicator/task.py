"""Training the indicator: a student, its moving-average teacher, and a shared frozen trunk."""

import copy
import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from data_shards.reader import Sample
from data_shards.stream import Batch
from fg_dist.engine.runtime import Runtime
from fg_dist.engine.task import Task, compute_fade_weight
from fg_dist.layers.backbone import FrozenBackbone
from fg_dist.layers.mlp import mlp
from fg_dist.layers.slot_attention import set_kernel
from fg_dist.models.extra_loss import LossInputs
from fg_dist.models.fused import FusedModel
from fg_dist.models.indicator import Indicator, IndicatorOutput, compute_slot_prototypes
from fg_dist.training.indicator import losses
from fg_dist.training.indicator.config import IndicatorConfig
from fg_dist.training.parent_models import get_common_backbone
from fg_dist.transforms.two_views import augment_views, load_views, sample_overlap
from fg_dist.utils.distributed import sum_over_ranks


class Targets(NamedTuple):
    """The outputs of the frozen trunk and of the teacher for one micro-batch of B images."""

    trunk_tokens: Tensor
    """(2B, prefix + N, C)"""
    teacher_scores: Tensor
    """Q (B, 2, K, g, g), resampled over the overlap of the two views."""
    salient_mask: Tensor | None
    """(B, 2, N): the patches with above-average CLS attention. None after the warm start."""


class TeacherSums(NamedTuple):
    """Sums over one micro-batch, for computing the statistics of the global batch."""

    image_count: Tensor
    scores: Tensor
    prototype_moments: Tensor


class StudentInputs(NamedTuple):
    targets: Targets
    overlap: Tensor
    """(B, 2, 4): the intersection box of the two views."""
    moments: Tensor
    """The moments of the teacher's prototypes over the global batch."""
    warm_start_weight: Tensor


class Branch(nn.Module):
    """The student or the teacher: an indicator head, and the MLP for its prototypes."""

    def __init__(self, head: nn.Module, width: int, prototype_width: int) -> None:
        super().__init__()
        self.head = head
        self.prototype_mlp = nn.Sequential(nn.LayerNorm(width), mlp(width, prototype_width, prototype_width))

    def forward(self, trunk_tokens: Tensor) -> tuple[IndicatorOutput, Tensor]:
        """Map tokens (2B, prefix + N, C) to the head's output and the prototypes (B, 2, K, C)."""
        output: IndicatorOutput = self.head(trunk_tokens)
        # A slot with no patch initially has a zero prototype, where the cosine's gradient is very large.
        # In fp16 that would overflow at any loss scale, and the scaler would skip every step.
        with torch.autocast(trunk_tokens.device.type, enabled=False):
            prototypes = self.prototype_mlp(compute_slot_prototypes(output.tokens.float(), output.attention))
        return output, _split_views(prototypes)


class IndicatorTask(Task[StudentInputs]):
    centre: Tensor

    def __init__(self, config: IndicatorConfig, parent: Indicator | FusedModel | None = None) -> None:
        super().__init__()
        self.config, self.image_loader = config, partial(load_views, config.views)
        backbone = get_common_backbone(config.model.backbone, {config.init_from: parent})
        self.model, head = Indicator(config.model, backbone), config.model.head
        if parent:
            self.model.head.load_state_dict(parent.indicator.state_dict())
            self.model.head.move_foreground_to_slot_zero()  # The losses treat slot 0 as the foreground.
        self.frozen_backbone, self.grid = FrozenBackbone(backbone), backbone.get_grid_size(config.views.size)
        # The exported model's head is the teacher's.
        self.teacher = Branch(self.model.head, head.width, config.loss.prototype_width)
        self.student = copy.deepcopy(self.teacher)
        self.teacher.requires_grad_(False)
        self.communicates_in_layers = head.norm == "batch"
        self.register_buffer("centre", torch.zeros(2))
        self.extra_loss = config.extra.build_loss(slot_width=head.slot_width, token_width=head.width)
        set_kernel(self, config.kernel)

    def compile_and_cast(self, runtime: Runtime) -> None:
        super().compile_and_cast(runtime)
        self.frozen_backbone = FrozenBackbone(self.model.backbone, runtime.dtype)

    def get_frozen_parameters(self) -> dict[str, Tensor]:
        """Exclude the teacher, which has no gradients but is updated as a moving average."""
        return dict(self.model.backbone.named_parameters("model.backbone"))

    def load_sample(self, sample: Sample, rng: np.random.Generator) -> dict[str, Any]:
        return load_views(self.config.views, sample, rng, self.runtime.decoder)

    def prepare(self, micro_batches: list[Batch], progress: float) -> list[StudentInputs]:
        """Run the trunk and the teacher on the whole batch first, since L^stuff pairs all its images."""
        weight = compute_fade_weight(progress, self.config.loss.warm_start)
        outputs = [self.runtime.replay_frozen(self.compute_targets, x, weight > 0) for x in micro_batches]
        local_sums = [torch.stack(x).sum(dim=0) for x in zip(*(sums for _, sums in outputs), strict=True)]
        total = TeacherSums(*sum_over_ranks(local_sums))
        self._mean_score = total.scores / total.image_count
        moments = total.prototype_moments / total.image_count
        warm_start_weight = moments.new_full((), weight)
        return [
            StudentInputs(targets, batch["overlap"], moments, warm_start_weight)
            for (targets, _), batch in zip(outputs, micro_batches, strict=True)
        ]

    def run_trunk(self, batch: Batch) -> Tensor:
        """Augment the two views of each image, and return their tokens (2B, prefix + N, C)."""
        images = self.runtime.run(augment_views, batch)
        return self.frozen_backbone.forward_trunk(images, run=self.runtime.run)

    def compute_targets(self, batch: Batch, in_warm_start: bool) -> tuple[Targets, TeacherSums]:
        return self.runtime.run(self.run_teacher, self.run_trunk(batch), batch["overlap"], in_warm_start)

    def run_teacher(
        self, trunk_tokens: Tensor, overlap: Tensor, in_warm_start: bool
    ) -> tuple[Targets, TeacherSums]:
        output, prototypes = self.teacher(trunk_tokens)
        scores, salient_mask = _split_views(output.scores), None
        if in_warm_start:
            salient_mask = _split_views(self.model.backbone.compute_salient_mask(trunk_tokens))
        with torch.autocast(trunk_tokens.device.type, enabled=False):
            moments = losses.compute_prototype_moments(prototypes)
            sums = TeacherSums(scores.new_full((), len(scores)), scores.mean(dim=(1, 2)).sum(dim=0), moments)
            return Targets(trunk_tokens, self._sample_overlap(scores, overlap), salient_mask), sums

    def compute_losses(self, inputs: StudentInputs) -> dict[str, Tensor]:
        config, targets = self.config.loss, inputs.targets
        output, prototypes = self.student(targets.trunk_tokens)
        scores, attention = _split_views(output.scores), _split_views(output.attention)
        with torch.autocast(scores.device.type, enabled=False):
            aligned, temperature = self._sample_overlap(scores, inputs.overlap), config.teacher_temperature
            pixel = losses.compute_pixel_loss(aligned, targets.teacher_scores, self.centre, temperature)
            stuff = losses.compute_stuff_loss(prototypes, inputs.moments)
            sep = losses.compute_separation_loss(
                attention.mT if config.sep_between == "attention" else prototypes
            )
            loss = config.pixel * pixel + config.stuff * stuff + config.sep * sep
            scalars = {"pixel": pixel, "stuff": stuff, "sep": sep}
            if targets.salient_mask is not None:
                scalars["warm_start"] = losses.compute_warm_start_loss(
                    scores, attention, targets.salient_mask
                )
                loss = loss + inputs.warm_start_weight * scalars["warm_start"]
        if self.extra_loss:
            maps = output.attention.mT.unflatten(2, (self.grid, self.grid))
            scalars["extra_loss"] = self.extra_loss(LossInputs(output.slots, maps, output.tokens))
            loss = loss + self.extra_loss.config.weight * scalars["extra_loss"]
        return {"loss": loss, **scalars}

    def after_step(self, progress: float) -> None:
        config = self.config.loss
        rate = (1 - config.teacher_momentum) * (1 + math.cos(math.pi * progress)) / 2
        update_average = get_ema_multi_avg_fn(decay=1 - rate)
        update_average(list(self.teacher.parameters()), list(self.student.parameters()), None)
        self.centre.lerp_(self._mean_score, 1 - config.centre_momentum)

    def _sample_overlap(self, scores: Tensor, overlap: Tensor) -> Tensor:
        return sample_overlap(scores.mT.unflatten(-1, (self.grid, self.grid)), overlap)


def _split_views(tensor: Tensor) -> Tensor:
    return tensor.unflatten(0, (-1, 2))
