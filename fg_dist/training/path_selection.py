"""Resolving a run's `auto` config fields on a GPU: its kernels, its JPEG decoder and its CUDA graphs."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from data_shards.reader import Split
from fg_dist.autotune.checks import Check
from fg_dist.autotune.selection import KERNEL_SELECTOR, run_selection
from fg_dist.engine.cuda_graphs import WARM_UP_CALLS
from fg_dist.engine.decode_check import DecodeCheck
from fg_dist.engine.task import Task
from fg_dist.engine.trainer import Trainer
from fg_dist.kernels import require_available
from fg_dist.layers.slot_attention import find_slot_attention_modules
from fg_dist.training.config import StageConfig
from fg_dist.training.stage import Stage
from fg_dist.training.step_check import StepGraphCheck
from fg_dist.transforms.decoding import is_gpu_decoder_installed
from fg_dist.utils.distributed import gather_from_ranks


def validate_kernels(task: nn.Module, device: torch.device) -> None:
    """Raise `InputError` if an explicitly requested kernel cannot run on `device`."""
    for module in find_slot_attention_modules(task):
        require_available(module.kernel, device)


def select_kernels(task: Task[Any], split: Split, trainer: Trainer) -> None:
    """Select every kernel that a step uses, identically on all ranks, before anything is compiled."""
    if trainer.device.type != "cuda":
        return
    with KERNEL_SELECTOR.defer_checks() as checks, trainer.runtime.autocast():
        task.to(trainer.device).compute_example_loss(task.create_example_batch(split[0]), trainer.device)
    # A rank with an explicit kernel lists no check for it, and nodes may differ in `kernel`.
    all_checks = {check: size for local in gather_from_ranks(lambda: checks) for check, size in local.items()}
    for check, size_per_sample in all_checks.items():
        batch_size = size_per_sample * trainer.partition.max_micro_batch_size
        previous, history = trainer.tuning.kernels.get(str(check)), KERNEL_SELECTOR.history
        trainer.tuning.kernels[str(check)] = KERNEL_SELECTOR.selected[check] = run_selection(
            check, trainer.device, batch_size, previous=previous, history=history, gather=gather_from_ranks
        )


def select_graphs(build: Callable[[Any], Stage], task: Task[Any], split: Split, trainer: Trainer) -> None:
    """Under `--compile auto`, select the fastest graph mode that passes a check. Call before `attach`."""
    if trainer.config.compile != "auto" or trainer.device.type != "cuda":
        return
    if task.communicates_in_layers and trainer.partition.world_size > 1:
        trainer.runtime.graphs = "none"
    # A replay skips Python, and no short check can show that a plug-in's Python has no effect.
    elif not task.find_plugins():
        config = cast(StageConfig, trainer.config)
        kernels = dict(KERNEL_SELECTOR.selected)
        check = StepGraphCheck(build, config, str(split.location), kernels, trainer.can_record_step)
        trainer.runtime.graphs = _select_path("graphs", check, split, trainer)


def select_decoder(task: Task[Any], split: Split, trainer: Trainer) -> None:
    """Decode on the GPU under `--decode auto`, if a check allows that. Each rank decides for itself."""
    is_possible = trainer.device.type == "cuda" and is_gpu_decoder_installed()
    if trainer.config.decode == "auto" and is_possible and task.reads_images and task.image_loader:
        check = DecodeCheck(str(split.location), task.image_loader, trainer.workers)
        trainer.runtime.decoder = _select_path("decode", check, split, trainer)


def _select_path(name: str, check: Check, split: Split, trainer: Trainer) -> Any:
    total_steps = trainer.config.compute_total_steps(len(split))
    if total_steps <= WARM_UP_CALLS + 1:  # The run would end within its warm-up.
        return check.candidates[-1]
    batch_size, paths = trainer.partition.max_micro_batch_size, trainer.tuning.paths
    paths[name] = run_selection(check, trainer.device, batch_size, previous=paths.get(name))
    return paths[name]
