"""`fg-dist doctor`."""

import re
import shutil
import sys

import pytest
import torch
from helpers import (
    build_launch_command,
    get_engine_flags,
    get_gpu_environment,
    get_rank_environments,
    run_concurrently,
    run_process,
)

from fg_dist.diagnostics.doctor import command as doctor_command
from fg_dist.engine.trainer import Trainer
from fg_dist.training.fusion.task import FusionTask

OVERRIDES = ["preset=demo", "backbone.name=test_vit", "image_size=64", "views.size=48", "batch_size=4"]
FLAGS = [f"--set={override}" for override in OVERRIDES]
CHECK_NAMES = ["device", "ranks", "C compiler", "torch.compile", "weights", "/dev/shm", "indicator"]
CHECK_NAMES += ["its loader", "fusion", "its loader", "kernels", "disk"]


def parse_checks(output):
    """Return the name, status and message of each check, in order."""
    rows = re.findall(r"^(ok|warning|FAILED|skipped) +(\S.*?)  +(.*(?:\n {24}.*)*)", output, re.MULTILINE)
    return [(name, status, " ".join(message.split())) for status, name, message in rows]


def parse_checks_by_name(output):
    return {name: (status, message) for name, status, message in parse_checks(output)}


@pytest.mark.slow
@pytest.mark.parametrize(("engine_name", "label", "node_count"), [("ddp", "DDP", 2), ("zero2", "ZeRO-2", 1)])
def test_passes_on_two_cpu_ranks(engine_name, label, node_count, shards, tmp_path):
    flags = [*FLAGS, f"--out={tmp_path}/runs", f"--data={shards / 'train'}"]
    launcher = [*get_engine_flags(engine_name), f"--num_machines={node_count}", "--main_process_ip=127.0.0.1"]
    commands = [
        build_launch_command("doctor", *flags, launcher=[*launcher, f"--machine_rank={x}"])
        for x in range(node_count)
    ]
    statuses, outputs = zip(*run_concurrently(commands), strict=True)
    assert set(statuses) == {0}
    output = "".join(outputs)
    assert [name for name, _, _ in parse_checks(output)] == CHECK_NAMES
    checks = parse_checks_by_name(output)
    assert {checks[x][0] for x in ("device", "ranks", "indicator", "fusion", "disk")} == {"ok"}
    assert f"2 processes, under {label} and GLOO" in checks["ranks"][1]
    assert output.count("Ready to train") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_missing_compiler_fails_with_hints_but_trains(tmp_path):
    environment = get_gpu_environment(CC=str(tmp_path / "absent"), TRITON_CACHE_DIR=str(tmp_path / "triton"))
    result = run_process(
        [sys.executable, "-m", "fg_dist", "doctor", *FLAGS], cwd=tmp_path, check=False, **environment
    )
    checks = parse_checks_by_name(result.stdout)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1] == "error: not ready: C compiler, kernels failed"
    assert "Hint: install gcc" in checks["C compiler"][1]
    assert "'triton' cannot run" in checks["kernels"][1]
    assert {checks[x][0] for x in ("device", "/dev/shm", "indicator", "fusion")} == {"ok"}
    assert all("Hint: " in text for status, text in checks.values() if status in ("warning", "FAILED"))


@pytest.mark.slow
def test_unusable_gpu_is_the_only_failure():
    result = run_process([sys.executable, "-m", "fg_dist", "doctor"], check=False, SLURM_GPUS_ON_NODE="2")
    ((name, status, text),) = parse_checks(result.stdout)
    assert (result.returncode, name, status) == (2, "device", "FAILED")
    assert "has 2 GPU(s)" in text and "update the driver" in text


@pytest.mark.slow
def test_unreachable_node_is_reported_as_network_failure():
    script = f"import {doctor_command.__name__} as command; command.NETWORK_TIMEOUT_SECONDS = 1"
    script += "; command.run_doctor('.', None, [])"
    environment, _ = get_rank_environments(2, LOCAL_WORLD_SIZE="1")
    result = run_process([sys.executable, "-c", script], check=False, **environment)
    assert result.returncode == 2
    assert "NCCL_SOCKET_IFNAME" in parse_checks_by_name(result.stdout)["ranks"][1]


@pytest.fixture
def get_failed_checks(run_cli, capsys, tmp_path):
    """A function that runs the doctor, expects status 2, and returns each failed check's message by name."""

    def run_failing_doctor(*flags):
        with pytest.raises(SystemExit, match="2"):
            run_cli("doctor", *FLAGS, f"--out={tmp_path}", *flags)
        checks = parse_checks(capsys.readouterr().out)
        return {name: message for name, status, message in checks if status == "FAILED"}

    return run_failing_doctor


@pytest.mark.slow
def test_insufficient_shared_memory_and_disk_fail(get_failed_checks, monkeypatch, tmp_path):
    def get_disk_usage(path, original=shutil.disk_usage):
        usage = original(path)
        return usage._replace(free=10**5) if str(path) in ("/dev/shm", str(tmp_path)) else usage

    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)
    failed = get_failed_checks("--set=workers=1")
    assert failed.keys() == {"/dev/shm", "disk"}
    assert "--shm-size" in failed["/dev/shm"] and "more space" in failed["disk"]


def test_out_of_memory_fails_its_stage(get_failed_checks, monkeypatch):
    def fail_in_fusion(self, *args, original=Trainer.step, **kwargs):
        if isinstance(self.task, FusionTask):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(self, *args, **kwargs)

    monkeypatch.setattr(Trainer, "step", fail_in_fusion)
    ((name, text),) = get_failed_checks().items()
    assert name == "fusion" and "--micro_batch_size below 4" in text
