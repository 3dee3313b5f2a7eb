"""A cache is allocated only if it will be read, and within the job's memory limit."""

import shutil
from collections import Counter

import psutil
import pytest
from helpers import assert_same_state, load_metrics, train, truncate_run

from fg_dist.training.cache.frozen_cache import CachePlan, FrozenCache
from fg_dist.training.cache.memory import count_bytes
from fg_dist.training.fusion.task import FusionTask
from fg_dist.utils import memory

GIB = 2**30


@pytest.fixture
def train_fusion(tiny_flags, tmp_path, monkeypatch):
    """A function that trains on 20 images at batch size 8. It returns (plan, reads per (index, flip))."""
    plans, reads, plan_tiers, outputs = [], Counter(), FrozenCache.plan_tiers, FrozenCache.get_outputs

    def record_plan(*args):
        plans.append(plan_tiers(*args))
        return plans[-1]

    def record_reads(self, batch, compute):
        if plans:
            reads.update(zip(batch["index"].tolist(), batch["flipped"].tolist(), strict=True))
        return outputs(self, batch, compute)

    monkeypatch.setattr(FrozenCache, "plan_tiers", record_plan)
    monkeypatch.setattr(FrozenCache, "get_outputs", record_reads)

    def run_job(name, *flags):
        plans.clear()
        reads.clear()
        train("fusion", tmp_path / name, *tiny_flags["fusion"], "--mode=none", "--token_cache=never", *flags)
        return plans[0], reads.copy()

    return run_job


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """A function that replaces this process's cgroups with `files`, keyed by path under /sys/fs/cgroup."""
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "cgroups/membership")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path / "cgroups")
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        monkeypatch.delenv(name, raising=False)
    node_memory = psutil.virtual_memory()._replace(available=100 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: node_memory)

    def write_files(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (path := tmp_path / "cgroups" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    return write_files


def create_v2_files(directory, limit, usage=0, page_cache=0, high="max"):
    stat = f"anon 1\nactive_file {page_cache // 2}\ninactive_file {page_cache // 2}"
    files = {"max": limit, "high": high, "current": usage, "stat": stat}
    return {f"{directory}/memory.{name}": content for name, content in files.items()}


def create_v1_files(directory, limit, usage, page_cache):
    files = {"limit_in_bytes": limit, "usage_in_bytes": usage, "stat": f"total_inactive_file {page_cache}"}
    return {f"memory/{directory}/memory.{name}": content for name, content in files.items()}


@pytest.mark.parametrize("flags", [["--steps=2"], ["--steps=12", "--view.crop=random"]])
def test_no_cache_without_repeated_views(flags, train_fusion):
    assert train_fusion("run", *flags)[0] == CachePlan()


@pytest.mark.parametrize("flags", [["--steps=3", "--view.flip=false"], ["--steps=6", "--view.flip=true"]])
def test_only_repeated_views_are_stored(flags, train_fusion):
    plan, reads = train_fusion("run", *flags)
    expected = {2 * index + flipped for (index, flipped), count in reads.items() if count > 1}
    assert 0 < len(expected) < len(reads)
    assert plan.memory.entries.keys() == expected
    assert plan.memory_bytes == count_bytes(plan.memory.entries)


def test_resumed_run_caches_only_remaining_steps(train_fusion, tmp_path):
    flags = ["--steps=10", "--checkpoint_every=8"]
    assert train_fusion("uninterrupted", *flags)[0].memory_bytes
    truncate_run(shutil.copytree(tmp_path / "uninterrupted", tmp_path / "resumed"), 8)
    assert not train_fusion("resumed", *flags)[0].memory.entries
    assert_same_state(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_cache_respects_cgroup_limit(train_fusion, write_cgroups, tmp_path):
    write_cgroups("0::/job", create_v2_files("job", "max"))
    full_bytes = train_fusion("unlimited", "--steps=8")[0].memory_bytes
    write_cgroups("0::/job", create_v2_files("job", GIB, usage=GIB - full_bytes))
    assert (
        0.4 * full_bytes
        < count_bytes(train_fusion("limited", "--steps=8")[0].memory.entries)
        <= full_bytes / 2
    )
    assert_same_state(tmp_path / "limited", tmp_path / "unlimited")


@pytest.mark.gpu
def test_device_tier_is_not_refilled_for_last_steps(train_fusion, gpu, tmp_path, monkeypatch):
    flags = ["--steps=5", "--checkpoint_every=3", "--view.flip=false", "--cache_gib=auto", "--decode=gpu"]
    flags += ["--compile=never", "--kernel=reference", "--workers=0"]
    assert train_fusion("run", *flags)[0].memory_bytes
    expected_loss = load_metrics(tmp_path / "run")[-1]["loss"]
    truncate_run(tmp_path / "run", 3)
    decoders, load_sample = set(), FusionTask.load_sample
    monkeypatch.setattr(
        FusionTask,
        "load_sample",
        lambda task, *x: decoders.add(task.runtime.decoder) or load_sample(task, *x),
    )
    assert train_fusion("run", *flags)[0].memory_bytes == 0
    assert decoders == {"cpu"}
    assert load_metrics(tmp_path / "run")[-1]["loss"] == pytest.approx(expected_loss, rel=1e-6)


def test_token_cache_is_not_rewritten_for_last_steps(train_fusion, tmp_path):
    flags = ["--steps=5", "--checkpoint_every=4", "--view.flip=false", "--token_cache=auto"]
    assert train_fusion("run", *flags)[0].disk
    truncate_run(tmp_path / "run", 4)
    assert not train_fusion("run", *flags)[0].disk


def test_resumed_run_reads_complete_token_cache(train_fusion, tmp_path):
    flags = ["--steps=10", "--checkpoint_every=9", "--token_cache=auto", f"--token_folder={tmp_path}/tokens"]
    train_fusion("run", *flags)
    truncate_run(tmp_path / "run", 9)
    assert train_fusion("run", *flags)[0].disk


@pytest.mark.parametrize(
    ("membership", "files", "expected_gib"),
    [
        ("0::/", {}, 100),
        (
            "0::/job/task",
            create_v2_files("job", 8 * GIB, 5 * GIB, 3 * GIB) | create_v2_files("job/task", "max"),
            6,
        ),
        ("0::/job", create_v2_files("job", "max", GIB, high=3 * GIB), 2),
        ("0::/job", create_v2_files("job", GIB, 2 * GIB), 0),
        ("5:cpu:/other\n4:memory:/slurm/job\n0::/", create_v1_files("slurm/job", 8 * GIB, 5 * GIB, GIB), 4),
        ("4:memory:/docker/id", create_v1_files(".", 8 * GIB, 0, 0), 8),
    ],
)
def test_node_ranks_share_smallest_limit(membership, files, expected_gib, write_cgroups):
    write_cgroups(membership, files)
    assert memory.get_available_memory(4) == expected_gib * GIB // 4


@pytest.mark.parametrize("limit", [{"MEM_PER_NODE": 2**16}, {"MEM_PER_CPU": 2**14, "CPUS_ON_NODE": 4}])
def test_slurm_limit_applies_without_cgroups(limit, write_cgroups, monkeypatch):
    for name, value in limit.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    expected = 32 * GIB - psutil.Process().memory_info().rss
    assert memory.get_available_memory(2) == pytest.approx(expected, abs=2**24)


@pytest.mark.parametrize(("steps", "has_cache"), [(2, False), (20, True)])
def test_dry_run_reports_cache_memory(steps, has_cache, stage_flags, run_cli, tmp_path):
    flags = [*stage_flags["fusion"], f"--steps={steps}", "--precision=fp32", f"--out={tmp_path / 'run'}"]
    assert (
        "in each process for cached outputs" in run_cli("train", "fusion", *flags, "--dry_run")
    ) == has_cache
