"""A job that cannot train reports the cause and exits at once."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    FAULT_INJECTION_SCRIPT,
    TRAINER_SCRIPT,
    find_processes,
    load_metrics,
    run_process,
    run_ranks,
    start_process,
    train,
    wait_until,
)

import fg_dist
from fg_dist.engine import hardware, throughput
from fg_dist.engine.trainer import Trainer
from fg_dist.training.indicator import task as indicator_task
from fg_dist.utils.errors import InputError


@pytest.fixture
def failing_command(short_flags, tmp_path):
    """Python's arguments for a run with two workers, whose last rank raises in step 3."""
    flags = [*short_flags["indicator"], "--steps=100000", "--workers=2", "--threads=1", f"--out={tmp_path}"]
    return [FAULT_INJECTION_SCRIPT, "exception", "indicator", *flags]


@pytest.mark.slow
def test_exception_terminates_trainer_and_workers(failing_command, tmp_path):
    with start_process([sys.executable, *failing_command]) as process:
        wait_until(lambda: "ZeroDivisionError" in process.output())
        assert process.wait(30) == 1
        wait_until(lambda: not find_processes(str(tmp_path)), 30)


@pytest.mark.slow
def test_exception_terminates_blocked_ranks(failing_command, tmp_path):
    (blocked_status, output), (failed_status, _) = run_ranks(failing_command, failing_command)
    assert blocked_status == failed_status == 1
    assert output.splitlines()[-1].startswith("error: rank 1, on ")
    assert output.endswith("failed with ZeroDivisionError: division by zero\n")
    wait_until(lambda: not find_processes(str(tmp_path)), 30)


def test_out_of_memory_error_suggests_micro_batch_size(short_flags, tmp_path, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total of")

    monkeypatch.setattr(Trainer, "step", raise_out_of_memory)
    with pytest.raises(InputError, match=r"allocate 2\.00 GiB\. Set --micro_batch_size below 4"):
        train("indicator", tmp_path, *short_flags["indicator"])


@pytest.mark.slow
def test_workers_support_long_tmpdir(short_flags, shards, tmp_path):
    (temporary_directory := tmp_path / ("long" * 30)).mkdir()
    flags = [
        *short_flags["indicator"],
        "--workers=1",
        f"--data.val={shards / 'val'}",
        f"--out={tmp_path}/run",
    ]
    run_process([sys.executable, TRAINER_SCRIPT, *flags], TMPDIR=str(temporary_directory))
    assert len(load_metrics(tmp_path / "run")) == 3


@pytest.mark.slow
def test_full_shared_memory_is_reported(short_flags, tmp_path):
    script = 'mount -t tmpfs -o size=64k tmpfs /dev/shm && exec "$@"'
    in_private_namespace = ["unshare", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*in_private_namespace, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    flags = [*short_flags["indicator"], "--workers=2", "--batch_size=8", f"--out={tmp_path}"]
    result = run_process([*in_private_namespace, sys.executable, TRAINER_SCRIPT, *flags], check=False)
    assert result.returncode == 2
    assert "error: /dev/shm is too small" in result.stderr.splitlines()[-1]


@pytest.fixture(params=["slurm", "nvml"])
def unusable_gpus(request, monkeypatch):
    """Four GPUs that SLURM or NVML reports, with an outdated driver."""

    def raise_driver_error():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raise_driver_error)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 4 if request.param == "nvml" else -1)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "4" if request.param == "slurm" else "0")


def test_unusable_gpu_is_rejected(
    unusable_gpus, short_flags, indicator_run, run_failing_cli, shards, tmp_path
):
    with pytest.raises(InputError, match=r"has 4 GPU.*driver on your system is too old.*driver 580"):
        train("indicator", tmp_path / "run", *short_flags["indicator"])
    assert not (tmp_path / "run").exists()
    assert "too old" in run_failing_cli("eval", indicator_run, "--data", shards / "val")
    assert "too old" in run_failing_cli("fit", shards, "--out", tmp_path / "fit")


def test_explicit_cpu_ignores_unusable_gpu(unusable_gpus, short_flags, indicator_run, monkeypatch, tmp_path):
    assert not next(fg_dist.load(indicator_run, device="cpu").model.parameters()).is_cuda
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert len(load_metrics(train("indicator", tmp_path, *short_flags["indicator"]))) == 3


def test_more_ranks_than_gpus_are_rejected(short_flags, gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "99")
    with pytest.raises(InputError, match=r"99 processes were started on a node with \d GPU"):
        train("indicator", tmp_path, *short_flags["indicator"])


@pytest.mark.parametrize(("core_count", "rank_count", "expected"), [(64, 4, 15), (256, 1, 24), (2, 4, 1)])
def test_default_worker_count_reserves_one_core(core_count, rank_count, expected, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_count", lambda: core_count)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(rank_count))
    assert hardware.get_default_worker_count(torch.device("cuda")) == expected


@pytest.mark.parametrize("bottleneck", ["loader", "step"])
def test_loader_bottleneck_warns_once(bottleneck, short_flags, caplog, monkeypatch, tmp_path):
    """Only `bottleneck` advances the fake clock, so the machine's load has no effect."""
    clock = SimpleNamespace(seconds=0.0, perf_counter=lambda: clock.seconds)
    owner, original = {
        "loader": (indicator_task, indicator_task.load_views),
        "step": (Trainer, Trainer.step),
    }[bottleneck]

    def advance_clock_and_call(*args, **kwargs):
        clock.seconds += 3
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, original.__name__, advance_clock_and_call)
    monkeypatch.setattr(throughput, "time", clock)
    train("indicator", tmp_path, *short_flags["indicator"], "--steps=6", "--workers=0")
    assert caplog.text.count("waits for data 100% of the time") == (bottleneck == "loader")
    assert ("--cpus-per-task" in caplog.text) == (bottleneck == "loader")
