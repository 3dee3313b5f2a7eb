"""The optimiser step under DeepSpeed ZeRO, which splits the optimiser's state between the ranks."""

import math
from typing import Any

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType
from accelerate.utils import patch_environment
from deepspeed import utils as deepspeed_utils
from deepspeed.utils import groups
from torch import Tensor

from fg_dist.engine.distributed import TIMEOUT
from fg_dist.engine.task import Task
from fg_dist.engine.trainer import Trainer
from fg_dist.utils.errors import InputError

BUCKET_SIZE = 5_000_000
"""Elements in each message: 20 MB, about as in DDP. DeepSpeed's default would take 4 GB on every rank."""


class ZeroTrainer(Trainer):
    def attach(self, task: Task[Any], total_steps: int) -> None:
        super().attach(task, total_steps)
        if self.config.optimizer.clip_by == "max":
            self.module.optimizer.optimizer.register_step_pre_hook(self._clip_by_max_norm)

    def _clip_by_max_norm(self, *_: Any) -> None:
        """Clip the gradient, of which each rank holds a slice, by its max norm. DeepSpeed lacks this."""
        slices = list(self._get_partitions())
        max_norm = torch.nn.utils.get_total_norm([x.grad for x in slices if x.grad is not None], math.inf)
        torch.distributed.all_reduce(max_norm, torch.distributed.ReduceOp.MAX)
        torch.nn.utils.clip_grads_with_norm_(slices, self.config.optimizer.clip_norm or math.inf, max_norm)
        self._max_norm = max_norm

    def _create_accelerator(self) -> Accelerator:
        if self.precision == "fp16":
            raise InputError("--precision fp16 is not supported under DeepSpeed; use bf16 or fp32")
        if self.device.type == "cpu":
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Avoids a slow C++ build.
        optimizer_config = self.config.optimizer
        bucket_sizes = {"reduce_bucket_size": BUCKET_SIZE, "allgather_bucket_size": BUCKET_SIZE}
        deepspeed_config = {
            "zero_optimization": {"stage": self.context.zero_stage, **bucket_sizes},
            "train_micro_batch_size_per_gpu": 1,  # Required, but only DeepSpeed's own loader reads it.
            "gradient_accumulation_steps": self.partition.num_micro_batches,
            "gradient_clipping": optimizer_config.clip_norm if optimizer_config.clip_by == "l2" else 0,
            # DeepSpeed's native bf16 mode would round the parameters, and lose the teacher's small updates.
            "torch_autocast": {
                "enabled": self.precision == "bf16",
                "dtype": "bfloat16",
                # By default, the gradients of linear layers would be communicated in bf16.
                "lower_precision_safe_modules": [],
            },
        }
        # The run's config decides these values, and Accelerate raises an error if they are set twice.
        with patch_environment(
            accelerate_config_ds_fields="",
            accelerate_gradient_accumulation_steps=1,
            accelerate_gradient_clipping="auto",
        ):
            # `cpu=True` would drop DeepSpeed.
            plugin = DeepSpeedPlugin(hf_ds_config=deepspeed_config)
            accelerator = Accelerator(mixed_precision="no", deepspeed_plugin=plugin)
        if accelerator.distributed_type != DistributedType.DEEPSPEED:
            raise InputError("Accelerate dropped DeepSpeed; launch without --cpu and ACCELERATE_USE_CPU")
        # DeepSpeed communicates in a copy of the world group, which would otherwise have the default timeout.
        groups._WORLD_GROUP = groups._WORLD_GROUP or torch.distributed.new_group(timeout=TIMEOUT)
        return accelerator

    def _accumulate_gradients(self, inputs: object, weight: float, *, is_last: bool) -> dict[str, Tensor]:
        self.accelerator.sync_gradients = is_last
        scalars = self.module(inputs)
        self.accelerator.backward(weight * scalars["loss"], scale_wrt_gas=False)
        return scalars

    def _update(self) -> Tensor:
        """Only check for overflow. DeepSpeed has already clipped and stepped in the last backward pass."""
        # On overflow, DeepSpeed skips the step on every rank, so continuing would not match DDP's result.
        if self.module.optimizer.overflow:
            raise FloatingPointError("gradient")
        if self.config.optimizer.clip_by == "max":
            return self._max_norm
        return torch.as_tensor(self.module.get_global_grad_norm(), dtype=torch.float32, device=self.device)

    def _get_moments(self, parameter: Tensor) -> dict[str, Tensor]:
        return {
            key: deepspeed_utils.safe_get_full_optimizer_state(parameter, key)
            if value.ndim
            else value.clone()
            for key, value in next(iter(self._get_partitions().values())).items()
        }

    def _load_moments(self, moments: list[dict[str, Tensor]]) -> None:
        # Create the state now. The optimiser would create it only at its first step, and ZeRO would link it
        # to the parameters only after that.
        for flat, state in self._get_partitions().items():
            for key, value in moments[0].items():
                state[key] = torch.zeros_like(flat) if value.ndim else value.to(flat.device, copy=True)
        self.module.optimizer._lazy_init_hp_params_optimizer_state()
        for parameter, saved in zip(self.trainable_parameters.values(), moments, strict=True):
            deepspeed_utils.safe_set_full_fp32_param(parameter, parameter.detach())
            for key, value in saved.items():
                if value.ndim:
                    deepspeed_utils.safe_set_full_optimizer_state(parameter, value, key)

    def _get_partitions(self) -> dict[Tensor, dict[str, Tensor]]:
        """Return this rank's flat slice of each group of parameters, and the optimiser's state for it."""
        optimizer = self.module.optimizer.optimizer
        return {flat: optimizer.state[flat] for group in optimizer.param_groups for flat in group["params"]}
