"""The optimiser's config and learning rate schedule. Methods import torch, so that `--help` does not."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from fg_dist.config.field_types import Fraction, NonNegative, Steps

if TYPE_CHECKING:
    from torch import Tensor, optim


@dataclass
class OptimizerConfig:
    """The optimiser and its schedule."""

    name: Literal["sgd", "adam"] = "adam"
    """Optimiser: SGD with momentum, or AdamW."""
    lr: NonNegative = 4e-4
    """Learning rate at the end of the warm-up."""
    momentum: Annotated[float, Field(ge=0, le=0.9999)] = 0.9
    """SGD's momentum, or Adam's β₁."""
    weight_decay: NonNegative = 0.0
    """Weight decay. It is added to the gradient under SGD, and decoupled under Adam."""
    clip_norm: NonNegative = 1.0
    """Maximum gradient norm. 0 disables clipping."""
    clip_by: Literal["l2", "max"] = "l2"
    """Norm used for clipping: the Euclidean norm, or the largest absolute value."""
    warmup_steps: Annotated[int, Field(ge=0)] = 10_000
    """Number of steps over which the learning rate rises linearly."""
    warmup_share: Fraction = 0.5
    """Maximum fraction of the run that the warm-up takes."""
    decay: Literal["exponential", "cosine", "none"] = "exponential"
    """Learning rate decay after the warm-up: halved every `half_life` steps, cosine, or constant."""
    half_life: Steps = 100_000
    """Number of steps in which exponential decay halves the learning rate."""
    half_life_share: Annotated[float, Field(ge=1e-6)] | None = None
    """Half-life as a fraction of the run, instead of `half_life`."""
    final_lr: NonNegative = 0.0
    """Learning rate at which cosine decay ends."""

    def compute_warmup_steps(self, total_steps: int) -> int:
        return min(self.warmup_steps, int(self.warmup_share * total_steps))

    def compute_lr(self, step: int, total_steps: int) -> float:
        """Return the learning rate of the zero-based `step`."""
        warmup = self.compute_warmup_steps(total_steps)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        if self.decay == "cosine":
            remaining = (1 + math.cos(math.pi * (step - warmup) / (total_steps - warmup))) / 2
            return self.final_lr + (self.lr - self.final_lr) * remaining
        half_life = self.half_life_share * total_steps if self.half_life_share else self.half_life
        return self.lr * (1 if self.decay == "none" else 0.5 ** ((step - warmup) / half_life))

    def get_state_template(self, parameter: "Tensor") -> "dict[str, Tensor]":
        """Return tensors with the names and shapes of the optimiser's state for `parameter`."""
        import torch

        if self.name == "sgd":
            return {"momentum_buffer": parameter} if self.momentum else {}
        return {"step": torch.zeros(()), "exp_avg": parameter, "exp_avg_sq": parameter}

    def build_optimizer(self, groups: list[dict[str, Any]]) -> "optim.Optimizer":
        from torch import optim

        if self.name == "sgd":
            return optim.SGD(groups, self.lr, self.momentum, weight_decay=self.weight_decay, fused=True)
        betas = (self.momentum, 0.999)
        return optim.AdamW(groups, self.lr, betas, weight_decay=self.weight_decay, fused=True)
