"""The frozen parameters, which a run saves once, and the detection of a plug-in's changes to them."""

from typing import Any

import torch
from torch import Tensor

from fg_dist.engine.task import Task


class FrozenParameters:
    """Tracks frozen parameters by checkpoint key. In a plug-in, one may be an updated moving average.

    Changes are detected by comparing values, since a write through `.data` is not otherwise observable.
    """

    def __init__(self, task: Task[Any], *, tracks_changes: bool) -> None:
        """With `tracks_changes`, copy the plug-ins' frozen parameters. Only the saving rank needs this."""
        self._task = task
        prefixes = tuple(f"task/{name}." for name in task.find_plugins()) if tracks_changes else ()
        tracked = {name: x for name, x in self.get_values().items() if name.startswith(prefixes)}
        self._initial_values = {name: x.to("cpu", copy=True) for name, x in tracked.items()}

    def get_values(self) -> dict[str, Tensor]:
        return {f"task/{name}": x.detach() for name, x in self._task.get_frozen_parameters().items()}

    def get_initial_values(self) -> dict[str, Tensor]:
        """Return the values before the run's first step, which are the same in every job of the run."""
        return self.get_values() | self._initial_values

    def get_changed_values(self) -> dict[str, Tensor]:
        values, initial = self.get_values(), self._initial_values
        return {name: values[name] for name in initial if not torch.equal(values[name].cpu(), initial[name])}
