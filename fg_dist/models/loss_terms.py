"""Naming a host's loss terms, so that none overwrites another term or a value that the trainer logs."""

from collections.abc import Mapping

from torch import Tensor

RESERVED_METRICS = (
    "loss", "step", "lr", "grad_norm", "version", "images_per_second", "data_wait",
    "self_training", "cluster_teacher", "warm_start", "extra_loss",
)  # fmt: skip
"""The keys that the training loop and the fusion task write to metrics.jsonl."""
RESERVED_METRIC_PREFIXES = ("train/", "val/", "collapse/")


def merge_loss_terms(*groups: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Merge `groups` in order. A name that is reserved or already in use gets the prefix `host_`."""
    original_names = [name for group in groups for name in group]
    merged: dict[str, Tensor] = {}
    for group in groups:
        for name, term in group.items():
            if name in merged or name in RESERVED_METRICS or name.startswith(RESERVED_METRIC_PREFIXES):
                while name in merged or name in original_names:
                    name = f"host_{name}"
            merged[name] = term
    return merged
