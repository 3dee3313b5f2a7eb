"""Communication between ranks. Every rank must make each call; with one process they are no-ops."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fg_dist.utils.errors import InputError


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def sum_over_ranks(tensors: list[Tensor]) -> list[Tensor]:
    """Sum tensors of one dtype over all ranks, in a single all-reduce, without gradients."""
    if get_world_size() == 1:
        return tensors
    flattened = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flattened)
    chunks = flattened.split([x.numel() for x in tensors])
    return [chunk.view_as(x) for chunk, x in zip(chunks, tensors, strict=True)]


def gather_from_ranks[Value](compute: Callable[[], Value]) -> list[Value]:
    """Run `compute` on every rank, and return all the results.

    An `InputError` or `OSError` on one rank is raised on all of them, so that none blocks.
    """
    outcomes = [_capture_error(compute)] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(outcomes, outcomes[0])
    return [_unwrap_outcome(outcome) for outcome in outcomes]


def run_on_main_rank[Value](compute: Callable[[], Value]) -> Value:
    """Run `compute` on rank 0, and broadcast its result or its error to every rank."""
    outcomes: list[Any] = [_capture_error(compute) if get_rank() == 0 else None]
    if get_world_size() > 1:
        dist.broadcast_object_list(outcomes)
    return _unwrap_outcome(outcomes[0])


def _capture_error[Value](compute: Callable[[], Value]) -> Value | InputError | OSError:
    try:
        return compute()
    except (InputError, OSError) as error:
        return error


def _unwrap_outcome[Value](outcome: Value | InputError | OSError) -> Value:
    if isinstance(outcome, InputError | OSError):
        raise outcome
    return outcome
