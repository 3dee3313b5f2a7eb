"""The interface of an extra loss, which a user plugs into either trainer."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from fg_dist.models.config import ExtraLossConfig


class LossInputs(NamedTuple):
    """The model's outputs for a micro-batch. For the indicator, B counts both views of each image."""

    slots: Tensor
    """(B, K, D)"""
    attention: Tensor
    """(B, K, h, w), a softmax over the slots."""
    tokens: Tensor
    """(B, h × w, C): the host's encoded tokens, or the indicator's z."""


class ExtraLoss(nn.Module, ABC):
    """A plug-in loss. Its parameters are trained and checkpointed, but not exported with the model."""

    Config: ClassVar[type[ExtraLossConfig]] = ExtraLossConfig

    def __init__(self, config: Any, *, slot_width: int, token_width: int) -> None:
        super().__init__()
        self.config = config

    @abstractmethod
    def forward(self, inputs: LossInputs) -> Tensor:
        """Return the unweighted loss, averaged over the images."""
