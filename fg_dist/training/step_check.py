"""The check of CUDA graphs against eager steps, on a run's model and training images."""

import copy
import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from data_shards.order import BatchPartition
from data_shards.reader import Split
from fg_dist.autotune.checks import Benchmark, Check, MismatchError, time_on_device
from fg_dist.autotune.selection import KERNEL_SELECTOR
from fg_dist.config.schema import to_values
from fg_dist.engine.cuda_graphs import WARM_UP_CALLS
from fg_dist.engine.distributed import join_process_group
from fg_dist.engine.trainer import Trainer
from fg_dist.run_directory.resume_checks import select_result_values
from fg_dist.training.config import StageConfig
from fg_dist.training.stage import Stage
from fg_dist.utils.seeding import PrivateGenerator

STEP_COUNT = WARM_UP_CALLS + 2
TOLERANCES = {"the losses": 0.02, "the update": 0.25}
"""Relative errors. Atomics add in no fixed order, and Adam turns a gradient near 0 into a whole step."""
LEARNING_RATE_SCALE = 0.01
"""The check's learning rate starts at this fraction of the run's, and doubles in each step."""

_SCHEDULE_FIELDS = ("seed", "steps", "epochs", "least_steps", "batch_size", "optimizer.lr")


class StepGraphCheck(NamedTuple):
    """The check does not compile, which would take longer than a short run."""

    build: Callable[[Any], Stage]
    config: StageConfig
    location: str
    """The training split."""
    kernels: dict[Check, str]
    can_record_step: bool

    @property
    def candidates(self) -> tuple[str, ...]:
        return ("parts", "step", "none") if self.can_record_step else ("parts", "none")

    @property
    def label(self) -> str:
        return "CUDA graph capture"

    def get_cache_key(self) -> str:
        values = select_result_values(to_values(self.config))
        values = {name: x for name, x in values.items() if name not in _SCHEDULE_FIELDS}
        return repr((values, sorted(self.config.parent_runs), sorted(self.kernels.values())))

    def create_benchmark(self, batch_size: int, device: torch.device) -> Benchmark:
        KERNEL_SELECTOR.selected.update(self.kernels)
        with PrivateGenerator(0):
            task = self.build(self.config).task
        stream = task.create_stream(Split(self.location), BatchPartition(batch_size, batch_size), seed=0)
        batches = [task.to_device(stream.load_micro_batch(index), device) for index in range(2)]
        config = replace(self.config, batch_size=batch_size, compile="never", decode="cpu")
        expected: dict[str, Tensor] = {}

        def measure_graphs(graphs: Any) -> float | None:
            gc.collect()  # The previous candidate's trainer is in a reference cycle.
            trainer = Trainer(config, join_process_group())
            trainer.runtime.graphs = graphs
            trainer.attach(copy.deepcopy(task), STEP_COUNT)
            initial, losses = parameters_to_vector(trainer.trainable_parameters.values()).detach(), []
            for step in range(STEP_COUNT):
                lr = LEARNING_RATE_SCALE * 2**step * config.optimizer.lr
                losses.append(trainer.step([batches[step % 2]], lr=lr, progress=step / 1e5)["loss"].clone())
            update = parameters_to_vector(trainer.trainable_parameters.values()).detach() - initial
            if trainer.step_graph and not trainer.step_graph.is_recorded:
                raise MismatchError("cannot be recorded, because the step synchronises with the GPU")
            for name, actual in {"the losses": torch.stack(losses), "the update": update}.items():
                reference = expected.setdefault(name, actual)
                error = ((actual - reference).norm() / reference.norm().clamp_min(1e-30)).item()
                if not error <= TOLERANCES[name]:
                    raise MismatchError(f"differs by {error:.1%} in {name}")
            if graphs == "none":  # Not timed: its launch overhead would only dominate once compiled.
                return None
            return time_on_device(lambda: trainer.step(batches[:1], lr=0, progress=0))

        return measure_graphs
