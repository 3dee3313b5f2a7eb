"""Functions that train, start processes and read run directories for the tests."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from fork_server import fork_python_processes
from PIL import Image
from safetensors.torch import load_file

from data_shards.reader import Split
from fg_dist.config.resolution import parse_config
from fg_dist.engine.distributed import join_process_group
from fg_dist.engine.metric_logger import read_metric_lines
from fg_dist.engine.trainer import Trainer
from fg_dist.training.path_selection import select_kernels
from fg_dist.training.run import build_stage, run_stage
from fg_dist.training.stages import STAGES

ROOT = Path(__file__).parents[2]
FAULT_INJECTION_SCRIPT = ROOT / "tests/support/fault_injection.py"
TRAINER_SCRIPT = ROOT / "launch/indicator.py"
HAS_GPU = torch.cuda.is_available()


def build_config(stage, *arguments):
    return parse_config(STAGES[stage].config_class, stage, arguments)


def train(stage, output_directory, *arguments):
    """Run `stage` in this process, and return `output_directory`."""
    run_stage(STAGES[stage].build, build_config(stage, *arguments, f"--out={output_directory}"))
    return output_directory


def build_fusion_task(*arguments):
    return STAGES["fusion"].build(build_config("fusion", *arguments)).task


def create_attached_trainer(case, *overrides):
    """Return a trainer for `case`, which is (stage, arguments), and the batches of its first three steps."""
    stage, arguments = case
    config = build_config(stage, *arguments, *overrides)
    trainer, task = Trainer(config, join_process_group()), build_stage(STAGES[stage].build, config).task
    select_kernels(task, split := Split(config.data.train), trainer)
    trainer.attach(task, 3)
    stream = task.create_stream(split, trainer.partition, seed=0)
    return trainer, list(stream.load_steps(range(3), workers=0))


def build_launch_command(stage, *arguments, launcher=(), program="accelerate-launch"):
    """Return the command that runs launch/`stage`.py under `program`, with the flags in `launcher`."""
    name, *subcommand = program.split()
    executable, script = Path(sys.executable).with_name(name), ROOT / f"launch/{stage}.py"
    return [str(x) for x in (executable, *subcommand, "--quiet", *launcher, script, *arguments)]


def get_engine_flags(name, processes=2):
    """Return the launcher's flags for launch/engines/`name`.yaml."""
    config = ROOT / f"launch/engines/{name}.yaml"
    return [
        f"--config_file={config}",
        f"--num_processes={processes}",
        f"--main_process_port={find_free_port()}",
    ]


@contextmanager
def start_process(command, *, cwd=None, fork=True, **environment):
    """Start `command` in a new session, and kill it and its descendants after the block.

    The process's `output()` returns its stdout and stderr so far. `fork` is as in `run_process`.
    """
    with tempfile.TemporaryFile("a+") as log:
        with fork_python_processes() if fork else nullcontext():
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=cwd,
                env=get_cpu_environment(**environment),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        process.output = lambda: os.pread(log.fileno(), 10**7, 0).decode(errors="replace")
        try:
            yield process
        finally:
            descendants = []
            with suppress(psutil.NoSuchProcess):
                descendants = psutil.Process(process.pid).children(recursive=True)
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(process.output())  # Pytest shows this if the test fails.


def run_concurrently(commands, environments=None):
    """Run `commands` concurrently, and return the exit status and output of each."""
    with ExitStack() as stack:
        pairs = zip(commands, environments or [{}] * len(commands), strict=True)
        processes = [
            stack.enter_context(start_process(command, **environment)) for command, environment in pairs
        ]
        return [(process.wait(300), process.output()) for process in processes]


def get_rank_environments(world_size, **overrides):
    """Return the variables that a launcher sets for each of `world_size` ranks on one node."""
    common = {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size), **overrides}
    common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    return [{"RANK": str(rank), "LOCAL_RANK": str(rank), **common} for rank in range(world_size)]


def run_ranks(*commands, **environment):
    """Run Python with each of `commands` as one rank. There is no launcher to kill a rank that hangs."""
    environments = get_rank_environments(len(commands), **environment)
    return run_concurrently([[sys.executable, *command] for command in commands], environments)


def wait_until(predicate, timeout=180, poll_interval=0.02):
    """Poll `predicate` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"Timed out after {timeout} s"
        time.sleep(poll_interval)
    return value


def find_processes(substring):
    """Return the live processes whose command line contains `substring`."""
    return [x for x in psutil.process_iter(["cmdline"]) if substring in " ".join(x.info["cmdline"] or ())]


def run_process(command, *, cwd=None, check=True, fork=True, **environment):
    """Run `command` on the CPU and on loopback, and return its `CompletedProcess`.

    Python is forked from a server that has imported torch. `fork=False` starts a new interpreter instead.
    """
    with fork_python_processes() if fork else nullcontext():
        result = subprocess.run(
            command,
            cwd=cwd,
            env=get_cpu_environment(**environment),
            capture_output=True,
            text=True,
            timeout=600,
        )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def get_cpu_environment(**overrides):
    return {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", **overrides}


def get_gpu_environment(**overrides):
    """Return the variables that give a subprocess one GPU, or the fake CUDA device if there is none."""
    if HAS_GPU:
        first_device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        return {"CUDA_VISIBLE_DEVICES": first_device, **overrides}
    paths = [str(ROOT / "tests/support/fake_cuda_site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), **overrides}


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def load_last_state(run_directory):
    return load_file(max((run_directory / "checkpoints").glob("step-*")))


def assert_same_state(actual_run, expected_run, atol=0.0):
    torch.testing.assert_close(load_last_state(actual_run), load_last_state(expected_run), atol=atol, rtol=0)


def load_metrics(run_directory):
    return [json.loads(line) for line in read_metric_lines(run_directory)]


def list_saved_steps(run_directory):
    return sorted(int(path.stem.removeprefix("step-")) for path in run_directory.glob("checkpoints/step-*"))


def truncate_run(run_directory, step):
    """Delete the results of a finished run, and its checkpoints after `step`."""
    (run_directory / "results.json").unlink()
    for later_step in (x for x in list_saved_steps(run_directory) if x > step):
        (run_directory / f"checkpoints/step-{later_step:09}.safetensors").unlink()


def load_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def snapshot_files(directory):
    """Return the size and modification time of each file under `directory`, except hidden files."""
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in files}


def create_noise_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def create_orientation_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def parse_sweep_states(table):
    """Return the state of each run in the `table` that `fg-dist sweep` prints."""
    return dict(re.findall(r"^((?:indicator|fusion)/.*?)  +(\w+)", table, re.MULTILINE))
