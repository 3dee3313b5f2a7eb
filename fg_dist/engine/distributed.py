"""This process's rank and device, and the process group, which lasts as long as the process."""

__lazy_modules__ = ["accelerate.state", "accelerate.utils"]

import atexit
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import patch_environment

from fg_dist.engine import hardware
from fg_dist.engine.launch import get_zero_stage
from fg_dist.engine.watchdog import abort_on_peer_failure
from fg_dist.utils.compat import patch_singleton_state
from fg_dist.utils.errors import InputError
from fg_dist.utils.launcher import get_launched_world_size

TIMEOUT = timedelta(hours=2)
"""The timeout of a collective. NCCL's default of 10 minutes can expire while a rank compiles or scores."""

_destroyed_groups: list[object] = []
"""Destroyed groups are never freed: DDP would hold the GIL while it waits for a thread that needs the GIL."""


class AccelerateState:
    """A private copy of Accelerate's singletons, which isolates them from those of the calling program.

    Objects that are created within `activate` keep this copy afterwards.
    """

    def __init__(self, partial_state: dict[str, Any]) -> None:
        self._states = {PartialState: dict(partial_state), AcceleratorState: {}, GradientState: {}}

    @contextmanager
    def activate(self) -> Iterator[None]:
        with ExitStack() as stack:
            for singleton, state in self._states.items():
                stack.enter_context(patch_singleton_state(singleton, state))
            yield


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int
    world_size: int
    zero_stage: int | None
    """The ZeRO stage, or None without DeepSpeed."""
    partial_state: dict[str, Any]
    """The content of Accelerate's `PartialState`, from which each trainer creates its `Accelerator`."""

    @property
    def engine_name(self) -> str:
        return f"ZeRO-{self.zero_stage}" if self.zero_stage else "DDP"


def join_process_group() -> DistributedContext:
    """Create the launcher's process group, unless this process has one already.

    The group is destroyed only at exit. A second group would read the first one's stale addresses from the
    launcher's store, and hang if one rank joined late.
    """
    zero_stage, world_size, on_cpu = get_zero_stage(), get_launched_world_size(), hardware.is_cpu_only()
    if not on_cpu:
        hardware.require_gpu_per_rank()
    had_group = dist.is_initialized()
    # With a launcher's LOCAL_RANK, Accelerate would wrap even a single process in DDP.
    environment = {"local_rank": -1} if world_size == 1 and not zero_stage else {}
    with AccelerateState({}).activate(), patch_environment(**environment):
        state = PartialState(cpu=on_cpu, timeout=TIMEOUT)
    if dist.is_initialized() and not had_group:
        atexit.register(_destroy_process_group, os.getpid())
    if (joined_count := dist.get_world_size() if dist.is_initialized() else 1) != world_size:
        raise InputError(
            f"WORLD_SIZE is {world_size}, but the process group has {joined_count} rank(s); "
            "start the run with `accelerate launch --multi_gpu` or `--use_deepspeed`"
        )
    return DistributedContext(state.device, state.process_index, world_size, zero_stage, vars(state))


@contextmanager
def open_process_group(thread_count: int | None = None) -> Iterator[DistributedContext]:
    """Join the other ranks, which all exit if the block raises on one of them. Blocks may be nested.

    Within the block, a rank on a CPU has `thread_count` threads, by default its fraction of the cores.
    """
    initial_thread_count = torch.get_num_threads()
    try:
        context = join_process_group()
        if context.device.type == "cpu":  # The launcher would otherwise limit each process to one thread.
            torch.set_num_threads(thread_count or hardware.get_cores_per_rank())
        with abort_on_peer_failure():
            yield context
    except Exception:
        atexit.unregister(_destroy_process_group)  # It could wait for ranks that have failed.
        raise
    finally:
        if torch.get_num_threads() != initial_thread_count:
            torch.set_num_threads(initial_thread_count)


def _destroy_process_group(owner_pid: int) -> None:
    if dist.is_initialized() and os.getpid() == owner_pid:
        _destroyed_groups.append(dist.group.WORLD)
        dist.destroy_process_group()
