"""Seeding torch's random operations without reading or changing the generators of the calling program."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from fg_dist.utils.compat import TorchDispatchMode, get_operator_arguments


class PrivateGenerator(TorchDispatchMode):
    """Within the block, this thread's random CPU operations draw from a private generator.

    They produce the same numbers as after `torch.manual_seed(seed)`. Layers take no generator, and
    `fork_rng` would share the global one with every other thread.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Return True, or else entering the mode sets a global flag that disables torch.compile."""
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        overload = _find_generator_overload(function)
        if overload and kwargs.get("generator") is None and _is_on_cpu(args, kwargs):
            return overload(*args, **kwargs | {"generator": self.generator})
        return function(*args, **kwargs)


@contextmanager
def seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of `device` for the block, and restore them after it.

    On a background thread this does nothing, since the main thread may be drawing from them.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators += torch.cuda.default_generators
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@cache
def _find_generator_overload(function: Any) -> Any:
    """Return the overload with the arguments of `function` and a keyword `generator`, or None."""
    if torch.Tag.nondeterministic_seeded not in function.tags:
        return None

    def get_arguments(overload: Any) -> set[tuple[str, str]]:
        return {(x.name, str(x.type)) for x in get_operator_arguments(overload) if x.name != "generator"}

    packet = function.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        has_generator = any(x.name == "generator" and x.kwarg_only for x in get_operator_arguments(overload))
        if has_generator and get_arguments(overload) == get_arguments(function):
            return overload
    return None


def _is_on_cpu(args: Any, kwargs: dict[str, Any]) -> bool:
    device = kwargs.get("device") or next((x.device for x in args if isinstance(x, torch.Tensor)), None)
    return device is None or device.type == "cpu"
