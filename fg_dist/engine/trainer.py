"""One optimiser step on any number of processes, through Accelerate."""

__lazy_modules__ = ["accelerate", "accelerate.utils"]

import logging
import math
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType
from accelerate.utils import DynamoBackend, patch_environment
from torch import Tensor

from data_shards.order import BatchPartition
from data_shards.stream import Batch
from fg_dist.engine import hardware
from fg_dist.engine.autotune_state import AutotuneState
from fg_dist.engine.config import LoopConfig
from fg_dist.engine.cuda_graphs import CAPTURE_LOCK, WARM_UP_CALLS, CudaGraphRunner, get_signature
from fg_dist.engine.distributed import AccelerateState, DistributedContext
from fg_dist.engine.frozen_parameters import FrozenParameters
from fg_dist.engine.runtime import MIN_SAMPLES_TO_COMPILE, Graphs, Runtime, configure_compiler
from fg_dist.engine.task import Task
from fg_dist.transforms.decoding import Decoder, require_decoder
from fg_dist.utils.distributed import gather_from_ranks
from fg_dist.utils.precision import disable_tf32_convolutions
from fg_dist.utils.storage import require_shapes

log = logging.getLogger(__name__)


class Trainer:
    """Trains the task passed to `attach`, with DDP if there are several ranks."""

    def __init__(self, config: LoopConfig, context: DistributedContext) -> None:
        self.config, self.context, self.device = config, context, context.device
        on_cpu = self.device.type == "cpu"
        self.precision = hardware.resolve_precision(config.precision, on_cpu=on_cpu)
        micro_batch_size = config.micro_batch_size or (16 if on_cpu else 128)
        self.partition = BatchPartition(config.batch_size, micro_batch_size, context.rank, context.world_size)
        self._accelerate_state = AccelerateState(context.partial_state)
        with self._accelerate_state.activate():
            self.accelerator = self._create_accelerator()
        require_decoder(config.decode, self.device)
        default_workers = hardware.get_default_worker_count(self.device)
        self.workers = default_workers if config.workers is None else config.workers
        dtype, graphs = hardware.DTYPES[self.precision], self._select_initial_graphs()
        decoder: Decoder = "gpu" if config.decode == "gpu" else "cpu"
        self.runtime = Runtime(self.device, dtype, graphs=graphs, decoder=decoder)
        self.tuning = AutotuneState.read(Path(config.out), self.device)

    def __str__(self) -> str:
        counts = f"{self.context.world_size} process(es) × {self.partition.num_micro_batches} micro-batch(es)"
        engine = f", {self.context.engine_name}" if self._is_distributed else ""
        return f"{counts}, {self.precision} on {self.device.type}{engine}"

    @property
    def _is_distributed(self) -> bool:
        return self.accelerator.distributed_type != DistributedType.NO

    def attach(self, task: Task[Any], total_steps: int) -> None:
        self.runtime.compiles = self._should_compile(total_steps)
        self.step_graph = None
        if self.runtime.graphs == "step":
            # A run never returns to a previous signature, such as that of its warm start.
            self.step_graph = CudaGraphRunner(self._run_optimizer_step, "The step", max_graphs=1)
        self._signature, self._steps_with_signature = get_signature(None), 0
        self.frozen = FrozenParameters(task, tracks_changes=self.context.rank == 0)
        self.task = task.to(self.device)
        task.compile_and_cast(self.runtime)
        self.groups = task.get_parameter_groups()
        self.trainable_parameters = {name: x for group in self.groups.values() for name, x in group.items()}
        optimizer = self.config.optimizer.build_optimizer(
            [{"params": list(x.values())} for x in self.groups.values()]
        )
        if self.accelerator.scaler and optimizer.defaults.get("momentum"):
            # Fused SGD leaves its momentum uninitialised if the scaler skips the first step.
            for parameter in self.trainable_parameters.values():
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        with self._accelerate_state.activate(), warnings.catch_warnings():
            # Accelerate always passes this deprecated argument.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            self.module, self.optimizer = self.accelerator.prepare(task, optimizer)

    @disable_tf32_convolutions()
    def step(self, micro_batches: list[Batch], *, lr: float, progress: float) -> dict[str, Tensor]:
        """Train on one global batch, and return scalars whose sums over ranks are that batch's means."""
        weights = [len(batch["index"]) / self.partition.batch_size for batch in micro_batches]
        batches = [self.task.to_device(batch, self.device) for batch in micro_batches]
        self.runtime.begin_step()
        with torch.no_grad(), self.runtime.autocast():
            prepared = self.task.prepare(batches, progress)
        if self.step_graph and self.runtime.graphs == "step":
            totals = self.step_graph(prepared, weights, torch.full((), float(lr), device=self.device))
        else:
            with self._lock_while_recording(prepared), self._configure_launcher_compiler():
                totals = self._run_optimizer_step(prepared, weights, lr)
        with torch.no_grad():
            self.task.after_step(progress)
        return totals

    def _lock_while_recording(self, prepared: list[Any]) -> AbstractContextManager[object]:
        """Return `CAPTURE_LOCK` in each signature's first steps, when torch.compile records graphs."""
        if self.runtime.graphs != "parts" or not self.runtime.compiles:
            return nullcontext()
        if (signature := get_signature(prepared)) != self._signature:
            self._signature, self._steps_with_signature = signature, 0
        self._steps_with_signature += 1
        return CAPTURE_LOCK if self._steps_with_signature <= WARM_UP_CALLS + 2 else nullcontext()

    def _configure_launcher_compiler(self) -> AbstractContextManager[object]:
        """Configure torch.compile if the launcher's --dynamo_backend compiles outside of `Runtime.run`."""
        is_compiled = self.accelerator.state.dynamo_plugin.backend != DynamoBackend.NO
        return configure_compiler() if is_compiled else nullcontext()

    def _run_optimizer_step(
        self, prepared: list[Any], weights: list[float], lr: float | Tensor
    ) -> dict[str, Tensor]:
        """Run the forward and backward passes of each micro-batch, and then the update."""
        for group, factor in zip(self.optimizer.param_groups, self.groups, strict=True):
            group["lr"] = factor * lr
            if self.step_graph:  # Adam requires this during a capture, and warns otherwise.
                group["capturable"] = torch.cuda.is_current_stream_capturing()
        totals: dict[str, Any] = {}
        for index, (inputs, weight) in enumerate(zip(prepared, weights, strict=True)):
            # Gradients are averaged over ranks, and the weights already sum to one.
            loss_scale, is_last = weight * self.partition.world_size, index == len(prepared) - 1
            scalars = self._accumulate_gradients(inputs, loss_scale, is_last=is_last)
            for name, value in scalars.items():
                totals[name] = totals.get(name, 0) + weight * value.detach()
        totals["grad_norm"] = self._update() / self.partition.world_size
        return totals

    @property
    def can_record_step(self) -> bool:
        """False with DDP, DeepSpeed or the fp16 scaler, whose Python state a replay would not update."""
        return self.device.type == "cuda" and not self._is_distributed and not self.accelerator.scaler

    def save_tuning(self) -> None:
        """Save the autotuning state. If compilation failed on one rank, disable it on all ranks."""
        if self.runtime.compiles:
            failure = next(filter(None, gather_from_ranks(lambda: self.runtime.compile_failure)), None)
            self.tuning.compiled = failure is None
            if failure:
                log.warning("Training without torch.compile, which failed: %s", failure)
                self.runtime.compiles, self.runtime.compile_failure = False, failure
        self.tuning.write(Path(self.config.out))

    def get_state(self) -> dict[str, Tensor]:
        """Return all tensors that training changes, by name, in one layout for any engine and world size."""
        state = self._get_task_tensors() | self.frozen.get_changed_values()
        for name, parameter in self.trainable_parameters.items():
            state |= {f"optimizer/{name}/{key}": x for key, x in self._get_moments(parameter).items()}
        if scaler := self.accelerator.scaler:
            state |= {f"scaler/{key}": torch.tensor(value) for key, value in scaler.state_dict().items()}
        return state

    def load_state(self, state: dict[str, Tensor]) -> None:
        moments = [_select_prefix(f"optimizer/{name}/", state) for name in self.trainable_parameters]
        # Check shapes first: `copy_` would broadcast a tensor of another shape, and a fused optimiser would
        # write past its end.
        tensors = self._get_task_tensors() | {x: y for x, y in self.frozen.get_values().items() if x in state}
        expected = dict(tensors)
        for (name, parameter), saved in zip(self.trainable_parameters.items(), moments, strict=True):
            shapes = self.config.optimizer.get_state_template(parameter) if saved else {}
            expected |= {f"optimizer/{name}/{key}": x for key, x in shapes.items()}
        require_shapes({name: x for name, x in state.items() if name in expected}, expected)

        for name, tensor in tensors.items():
            tensor.copy_(state[name])
        self._load_moments(moments)
        if (scaler := self.accelerator.scaler) and (saved := _select_prefix("scaler/", state)):
            scaler.load_state_dict({key: value.item() for key, value in saved.items()})

    def _select_initial_graphs(self) -> Graphs:
        """Return the initial graph mode. Under `auto`, a check may replace `parts` before `attach`."""
        if self.device.type != "cuda" or self.config.compile in ("never", "always"):
            return "none"
        return "step" if self.config.compile == "graphs" and self.can_record_step else "parts"

    def _should_compile(self, total_steps: int) -> bool:
        compiles = self.config.compile != "never"
        if self.config.compile == "auto" and self.tuning.compiled is False:
            log.info("Not compiling, since that failed previously in this run. --compile always retries")
            compiles = False
        elif self.config.compile == "auto":
            sample_count = total_steps * self.config.batch_size
            compiles = self.device.type == "cuda" and sample_count >= MIN_SAMPLES_TO_COMPILE
        # Nodes may differ in `compile`, but reporting a failure is a collective, so all compile or none.
        if is_unanimous := all(gather_from_ranks(lambda: compiles)):
            log.info("Compiling with torch.compile, so the first step may take a minute")
        return is_unanimous

    def _get_task_tensors(self) -> dict[str, Tensor]:
        # Unlike `state_dict`, these list a tensor once when two modules share it.
        named = (*self.task.named_parameters(), *self.task.named_buffers())
        saved = self.task.state_dict().keys() - self.task.get_frozen_parameters().keys()
        return {f"task/{name}": tensor.detach() for name, tensor in named if name in saved}

    # `ZeroTrainer` overrides the methods below.

    def _create_accelerator(self) -> Accelerator:
        ddp = DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)
        precision, on_cpu = "no" if self.precision == "fp32" else self.precision, self.device.type == "cpu"
        # `step` accumulates gradients itself, so the launcher's value is overridden.
        with patch_environment(accelerate_gradient_accumulation_steps=1):
            return Accelerator(cpu=on_cpu, mixed_precision=precision, kwargs_handlers=[ddp])

    def _accumulate_gradients(self, inputs: object, weight: float, *, is_last: bool) -> dict[str, Tensor]:
        with nullcontext() if is_last else self.accelerator.no_sync(self.module):
            scalars = self.module(inputs)
            self.accelerator.backward(weight * scalars["loss"])
        return scalars

    def _update(self) -> Tensor:
        """Clip the gradient and take the step. Return the gradient's norm before clipping."""
        config, parameters = self.config.optimizer, self.trainable_parameters.values()
        norm_type = {"l2": 2, "max": math.inf}[config.clip_by]
        norm = self.accelerator.clip_grad_norm_(parameters, config.clip_norm or math.inf, norm_type)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _get_moments(self, parameter: Tensor) -> dict[str, Tensor]:
        """Return the optimiser's state for one parameter."""
        return self.optimizer.state[parameter]

    def _load_moments(self, moments: list[dict[str, Tensor]]) -> None:
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": dict(enumerate(moments))})


def _select_prefix(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
