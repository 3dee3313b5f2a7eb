"""Selecting among a check's candidates, with the same result on all ranks and one log line."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fg_dist.autotune import cache, isolation
from fg_dist.autotune.checks import Check, Outcome

log = logging.getLogger(__name__)

Gather = Callable[[Callable[[], Any]], list[Any]]
"""Calls a function on every rank, and returns all the results."""


class KernelSelector:
    """The kernels that a process has selected, each at its first use."""

    def __init__(self) -> None:
        self.selected: dict[Check, str] = {}
        """The candidates that `select_candidate` returns. torch.compile reads them as constants."""
        self.history: list[tuple[Check, dict[str, Outcome]]] = []
        """The checks that have been consulted, with their outcomes."""
        self._deferred: dict[Check, int] | None = None

    def select_candidate(self, check: Check, device: torch.device, batch_size: int) -> str:
        """Return the candidate for a hashable `check`, which is run at the first call."""
        if self._deferred is not None:
            self._deferred[check] = batch_size
            return check.candidates[-1]
        if check not in self.selected:
            if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
                return check.candidates[-1]
            self.selected[check] = run_selection(check, device, batch_size, history=self.history)
        return self.selected[check]

    @contextmanager
    def defer_checks(self) -> Iterator[dict[Check, int]]:
        """Within the block, make `select_candidate` record each batch size and return the fallback."""
        outer, self._deferred = self._deferred, {}
        try:
            yield self._deferred
        finally:
            self._deferred = outer


KERNEL_SELECTOR = KernelSelector()
"""Global, since `SlotAttention` also selects its kernel within a user's model."""


def run_selection(
    check: Check,
    device: torch.device,
    batch_size: int,
    *,
    previous: str | None = None,
    history: list[tuple[Check, dict[str, Outcome]]] | None = None,
    gather: Gather = lambda compute: [compute()],
) -> str:
    """Return the fastest correct candidate. A resumed run keeps its `previous` one, if that is correct.

    The outcomes are appended to `history`. A candidate that has failed there in a check of the same type is
    not tried again, so that a faulty kernel logs one warning for all shapes.
    """
    *candidates, fallback = check.candidates
    history = [] if history is None else history
    same_type_outcomes = [outcomes for other, outcomes in history if type(other) is type(check)]
    faulty = {name for outcomes in same_type_outcomes for name, outcome in outcomes.items() if outcome.fault}
    candidates = [] if previous == fallback else [name for name in candidates if name not in faulty]
    if outcomes := _merge_ranks(gather(lambda: _get_outcomes(check, candidates, batch_size, device))):
        history.append((check, outcomes))
    times = {name: x.milliseconds for name, x in outcomes.items() if x.milliseconds is not None}
    selected = min(times, key=lambda name: (name != previous, times[name]), default=fallback)

    if failed := [name for name in candidates if name in outcomes and outcomes[name].fault]:
        message = "%s uses '%s', since '%s' %s"
        log.warning(message, check.label, selected, failed[0], outcomes[failed[0]].fault)
    elif selected == previous:
        log.info("%s uses '%s', as earlier in this run", check.label, selected)
    elif times:
        log.info("%s uses '%s': %s", check.label, selected, format_times(outcomes))
    return selected


def format_times(outcomes: dict[str, Outcome]) -> str:
    return ", ".join(f"{name} {x.milliseconds:.2f} ms" for name, x in outcomes.items() if x.milliseconds)


def _get_outcomes(
    check: Check, candidates: list[str], batch_size: int, device: torch.device
) -> dict[str, Outcome]:
    if not candidates:
        return {}
    outcomes = cache.read_outcomes(path := cache.get_cache_path(check, batch_size, device))
    names = [*candidates, check.candidates[-1]]
    if not outcomes.keys() >= set(names):
        cache.write_outcomes(path, outcomes := isolation.run_check(check, candidates, batch_size, device))
    return {name: outcomes[name] for name in names}


def _merge_ranks(ranks: list[dict[str, Outcome]]) -> dict[str, Outcome]:
    """For each candidate that every rank has checked, keep any rank's fault, or else the slowest time."""
    return {
        name: max((outcomes[name] for outcomes in ranks), key=lambda x: (bool(x.fault), x.milliseconds or 0))
        for name in ranks[0]
        if all(name in outcomes for outcomes in ranks)
    }
