"""Run a real trainer with an injected fault or probe. The arguments are CASE, STAGE and its flags."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import torch
from torch._dynamo.backends.distributed import DDPOptimizer

from data_shards.reader import Split
from fg_dist.config.resolution import parse_config
from fg_dist.engine.checkpoints import list_checkpoints
from fg_dist.engine.distributed import join_process_group
from fg_dist.evaluation import model_scores
from fg_dist.training.indicator.stage import build_indicator_stage
from fg_dist.training.indicator.task import IndicatorTask
from fg_dist.training.run import run_stage
from fg_dist.training.stages import STAGES
from fg_dist.utils.command import run_as_command
from fg_dist.utils.distributed import get_rank, get_world_size


def inject_nan_loss(build, config):
    """Make the indicator's loss NaN on rank 1 in step 3."""

    class NanTask(IndicatorTask):
        call_count = 0

        def forward(self, batch):
            self.call_count += 1
            scalars = super().forward(batch)
            factor = torch.nan if (get_rank(), self.call_count) == (1, 3) else 1
            return {**scalars, "loss": scalars["loss"] * factor}

    run_stage(partial(build_indicator_stage, task_class=NanTask), config)


def inject_exception(build, config):
    """Raise on the last rank in step 3. The other ranks then block, as they would within NCCL."""

    class FailingTask(IndicatorTask):
        call_count = 0

        def forward(self, batch):
            self.call_count += 1
            if self.call_count == 3:
                if get_rank() == get_world_size() - 1:
                    raise ZeroDivisionError("division by zero")
                time.sleep(1000)
            return super().forward(batch)

    run_stage(partial(build_indicator_stage, task_class=FailingTask), config)


def kill_during_validation(build, config):
    """Raise SIGKILL within the first validation, once the first checkpoint is complete."""

    def kill_process(*_):
        while not list_checkpoints(Path(config.out)):
            time.sleep(0.01)
        signal.raise_signal(signal.SIGKILL)

    model_scores.score_masks = kill_process
    run_stage(build, config)


def block_during_save(build, config):
    """Block forever before the checkpoint of step 15 is renamed to its final path."""

    def block_on_rename(event, arguments):
        if event == "os.rename" and os.fspath(arguments[1]).endswith("step-000000015.safetensors"):
            print("Blocked before the rename", flush=True)
            time.sleep(1000)

    sys.addaudithook(block_on_rename)
    run_stage(build, config)


def compile_without_inductor(build, config):
    """Report Dynamo's graphs. Inductor is left out, since compiling its C++ would take minutes."""
    torch.compile, compile_graph = partial(torch.compile, backend="aot_eager"), DDPOptimizer.compile_fn

    def compile_and_report(self, *args, **kwargs):
        compiled = compile_graph(self, *args, **kwargs)
        if len(self.buckets) > 1:
            print("DDP split a graph")
        return compiled

    DDPOptimizer.compile_fn = compile_and_report
    run_stage(build, config)
    if torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        print("Dynamo traced a graph")


def probe_zero_engine(build, config):
    """Update a teacher bias of 1.0 towards a constant student bias of 1.1, and print the engine's state."""
    from fg_dist.engine.zero import ZeroTrainer

    trainer, task = ZeroTrainer(config, join_process_group()), IndicatorTask(config)
    del task.model.backbone.vit.blocks[:-1]  # The trunk is slow on a CPU without bf16 instructions.
    teacher_layer, student_layer = (branch.head.projector[0] for branch in (task.teacher, task.student))
    teacher_layer.bias.data.fill_(1.0)
    student_layer.bias.data.fill_(1.1)
    dtypes = set()
    student_layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    trainer.attach(task, config.steps)
    stream = task.create_stream(Split(config.data.train), trainer.partition, seed=0)
    for micro_batches in stream.load_steps(range(config.steps), workers=0):
        trainer.step(micro_batches, lr=0, progress=0)

    optimizer = trainer.module.optimizer
    groups = (optimizer.dp_process_group, torch.distributed.group.WORLD)
    timeout = min(group._get_backend(trainer.device).options._timeout for group in groups)
    print(f"engine={trainer.context.engine_name} dtypes={dtypes} teacher={teacher_layer.bias.mean():.5f}")
    print(f"buckets={set(optimizer.ipg_buckets)} size={optimizer.reduce_bucket_size} timeout={timeout}")


CASES = {
    "nan_loss": inject_nan_loss,
    "exception": inject_exception,
    "kill_during_validation": kill_during_validation,
    "block_during_save": block_during_save,
    "traced": compile_without_inductor,
    "probe_zero_engine": probe_zero_engine,
}

if __name__ == "__main__":
    case, stage, *flags = sys.argv[1:]
    with run_as_command():
        CASES[case](STAGES[stage].build, parse_config(STAGES[stage].config_class, stage, flags))
