"""The kernels, CUDA graphs and caches that a run on a GPU uses by default."""

import gc
import json
import os
import shutil
import weakref

import pytest
import torch
from faulty_checks import CrashingStepGraphCheck, patch_step_capture
from fork_server import fork_python_processes
from helpers import HAS_GPU, assert_same_state, create_attached_trainer, load_metrics, train, truncate_run

from data_shards.workers import prefetch
from fg_dist.benchmarks.measure import Options
from fg_dist.benchmarks.trainers import TrainerBenchmark
from fg_dist.engine.trainer import Trainer
from fg_dist.models.hosts.dinosaur import Dinosaur

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SGD = ["--optimizer.name=sgd", "--optimizer.lr=0.02", "--optimizer.warmup_steps=0"]
SHORT_RUN = [*SGD, "--steps=5", "--batch_size=2", "--workers=0", "--kernel=reference", "--decode=cpu"]
SHORT_RUN += ["--eval_every=0"]
TOLERANCE = 1e-3 if HAS_GPU else 1e-6


@pytest.fixture(autouse=True)
def shorten_probes_and_timings(monkeypatch):
    monkeypatch.setattr("fg_dist.autotune.checks.TIMING_COUNT", 1)
    monkeypatch.setattr("fg_dist.training.evaluator.FINAL_PROBE_COUNT", 2)


def read_paths(run_directory):
    return json.loads((run_directory / "tuning.json").read_text())["paths"]


@pytest.mark.parametrize("stage", ["indicator", "fusion"])
def test_default_run_replays_the_step(stage, short_flags, gpu, caplog, tmp_path):
    caplog.set_level("INFO", "fg_dist")
    arguments = [
        *short_flags[stage],
        *SHORT_RUN,
        "--precision=fp32",
        "--checkpoint_every=1",
        "--keep_checkpoints=5",
    ]
    default_run = train(stage, tmp_path / "default", *arguments)
    assert caplog.text.count("CUDA graph capture uses 'step': parts ") == 1
    assert_same_state(
        default_run, train(stage, tmp_path / "eager", *arguments, "--compile=never"), atol=TOLERANCE
    )

    truncate_run(resumed := shutil.copytree(default_run, tmp_path / "resumed"), 1)
    assert_same_state(train(stage, resumed, *arguments), default_run, atol=TOLERANCE)
    assert "CUDA graph capture uses 'step', as earlier in this run" in caplog.text


def assert_run_uses_per_part_graphs(run_directory):
    assert read_paths(run_directory) == {"graphs": "parts"}
    assert len({row["loss"] for row in load_metrics(run_directory)}) == 5


@pytest.mark.isolated
def test_crashed_check_falls_back_to_per_part_graphs(short_flags, gpu, caplog, monkeypatch, tmp_path):
    monkeypatch.setattr("fg_dist.training.path_selection.StepGraphCheck", CrashingStepGraphCheck)
    with fork_python_processes():
        assert_run_uses_per_part_graphs(train("indicator", tmp_path, *short_flags["indicator"], *SHORT_RUN))
    assert "CUDA graph capture uses 'parts', since 'step' crashed" in caplog.text


def test_wrong_step_graph_falls_back_to_per_part_graphs(short_flags, gpu, caplog, tmp_path):
    with patch_step_capture(lambda graph: setattr(graph, "replay", lambda: None)):
        assert_run_uses_per_part_graphs(train("indicator", tmp_path, *short_flags["indicator"], *SHORT_RUN))
    assert "CUDA graph capture uses 'parts', since 'step' differs by" in caplog.text


def test_wrong_per_part_graphs_fall_back_to_eager(short_flags, gpu, caplog, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
    assert read_paths(train("indicator", tmp_path, *short_flags["indicator"], *SHORT_RUN)) == {
        "graphs": "none"
    }
    assert "CUDA graph capture uses 'none', since 'parts' differs by" in caplog.text


def test_plugin_is_not_captured_by_default(short_flags, gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(Dinosaur, "__module__", "my_plugin")
    calls, decode = [], Dinosaur.decode
    monkeypatch.setattr(Dinosaur, "decode", lambda *x: calls.append(torch.is_grad_enabled()) or decode(*x))
    train("fusion", tmp_path, *short_flags["fusion"], *SHORT_RUN)
    assert sum(calls) == 1 + 5  # The first call lists the kernels.


def test_single_launched_process_skips_ddp(short_flags, gpu, monkeypatch):
    for name, value in {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    trainer, _ = create_attached_trainer(("indicator", short_flags["indicator"]), "--kernel=reference")
    assert trainer.module is trainer.task and trainer.can_record_step
    assert os.environ["LOCAL_RANK"] == "0"


def test_finished_stage_frees_its_graphs(short_flags, gpu, monkeypatch, tmp_path):
    references, attach = [], Trainer.attach

    def attach_and_track(trainer, task, total_steps):
        attach(trainer, task, total_steps)
        references.extend(map(weakref.ref, (trainer, task, trainer.step_graph)))

    monkeypatch.setattr(Trainer, "attach", attach_and_track)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    train("fusion", tmp_path, *short_flags["fusion"], *SHORT_RUN, "--compile=graphs")
    assert [reference() for reference in references] == [None] * 3


def test_loader_worker_never_finalizes_inherited_garbage(tmp_path):
    class Cycle:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    def collect_garbage(_):
        gc.collect()
        return gc.isenabled()

    gc.collect()
    cycle = Cycle()
    cycle.reference = cycle
    del cycle
    assert list(prefetch(collect_garbage, [0], workers=1)) == [True]
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]


@pytest.mark.parametrize("host", ["clusters", "slot_attention"])
def test_gpu_cache_preserves_losses(host, short_flags, host_flags, gpu, caplog, tmp_path):
    caplog.set_level("INFO", "fg_dist")
    arguments = [*short_flags["fusion"], *host_flags[host], *SHORT_RUN, "--precision=fp32", "--compile=never"]
    # 20 images make two full batches and a padded one.
    arguments += ["--batch_size=9", "--view.flip=true", "--token_cache=never"]
    losses = {}
    for cache_gib in ("auto", "0.0001"):
        caplog.clear()
        losses[cache_gib] = [
            x["loss"]
            for x in load_metrics(
                train("fusion", tmp_path / cache_gib, *arguments, f"--cache_gib={cache_gib}")
            )
        ]
        assert ("in the GPU's memory" in caplog.text) == (cache_gib == "auto")
    assert losses["auto"] == pytest.approx(losses["0.0001"], rel=10 * TOLERANCE)


def test_cached_fast_step_meets_launch_budget(shards, gpu, monkeypatch, tmp_path):
    monkeypatch.setattr("fg_dist.benchmarks.trainers.WINDOW_SECONDS", 0)
    monkeypatch.setattr("fg_dist.benchmarks.measure.measure_matmul_gflops", lambda *_: 1)
    overrides = {"backbone.name": "test_vit", "image_size": 80, "batch_size": 2, "workers": 1}
    benchmark = TrainerBenchmark("fusion", cache="memory", preset="fast")
    result = benchmark(Options(tmp_path, str(shards / "train"), 1, overrides))["ours"]
    assert (result["graphs"], result["synchronizations"]) == ("step", 0)
    assert 0 < result["launches"] <= 150 < result["operations"]
