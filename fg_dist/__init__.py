"""Foreground-aware object-centric learning. docs/api.md describes each of these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fg_dist.diagnostics.dry_run.command import estimate
    from fg_dist.evaluation.tensors import score
    from fg_dist.inference.loading import load
    from fg_dist.inference.segmentation import Instance, Segmentation
    from fg_dist.inference.segmenter import Segmenter, SegmenterOutput
    from fg_dist.inference.split_evaluation import evaluate, slot_features
    from fg_dist.layers.slot_attention import GaussianStart, LearnedStart, SlotAttention
    from fg_dist.models.plugins import register
    from fg_dist.training.api import Run, train
    from fg_dist.utils.errors import InputError

__all__ = [
    "GaussianStart",
    "InputError",
    "Instance",
    "LearnedStart",
    "Run",
    "Segmentation",
    "Segmenter",
    "SegmenterOutput",
    "SlotAttention",
    "estimate",
    "evaluate",
    "load",
    "register",
    "score",
    "slot_features",
    "train",
]

_NAMES_BY_MODULE = {
    "evaluation.tensors": ["score"],
    "diagnostics.dry_run.command": ["estimate"],
    "inference.loading": ["load"],
    "inference.segmentation": ["Instance", "Segmentation"],
    "inference.segmenter": ["Segmenter", "SegmenterOutput"],
    "inference.split_evaluation": ["evaluate", "slot_features"],
    "layers.slot_attention": ["GaussianStart", "LearnedStart", "SlotAttention"],
    "models.plugins": ["register"],
    "training.api": ["Run", "train"],
    "utils.errors": ["InputError"],
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `fg-dist --help` does not wait for torch.
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"fg_dist.{module}"), name)
    raise AttributeError(f"module 'fg_dist' has no attribute '{name}'")
