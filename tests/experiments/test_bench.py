"""`fg-dist bench`, and the equivalence of each optimized path and its baseline."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from fork_server import fork_python_processes
from helpers import HAS_GPU, build_launch_command, create_noise_image, get_engine_flags, run_process
from sklearn.metrics import adjusted_rand_score

from data_shards.order import BatchPartition
from data_shards.reader import Split
from data_shards.sources import directory_source
from data_shards.stream import Stream
from data_shards.writer import pack
from fg_dist.benchmarks import baseline, quality
from fg_dist.benchmarks.command import HOST_TRAINERS
from fg_dist.benchmarks.measure import Options
from fg_dist.benchmarks.trainers import REFERENCE_STAGES, TrainerBenchmark
from fg_dist.cli import main
from fg_dist.engine.distributed import join_process_group
from fg_dist.engine.trainer import Trainer
from fg_dist.evaluation.metrics import score_masks
from fg_dist.evaluation.protocols import PROTOCOLS
from fg_dist.layers.merging import find_initial_clusters
from fg_dist.layers.pretrained import ComponentLoader
from fg_dist.profiling.operations import OperationRecorder
from fg_dist.training.path_selection import select_kernels
from fg_dist.training.run import build_stage
from fg_dist.training.stages import STAGES, parse_overrides
from fg_dist.transforms.two_views import ViewsConfig, augment_views, load_views

pytestmark = pytest.mark.gpu

OVERRIDES = [
    *("preset=demo", "backbone.name=test_vit", "image_size=64", "views.size=48", "batch_size=4"),
    *("dinosaur.decoder=transformer", "dinosaur.transformer_depth=2", "dinosaur.start=gaussian"),
    "warm_start=auto",
]
FLAGS = [f"--set={override}" for override in OVERRIDES]


@pytest.fixture
def create_trainer(shards, tmp_path):
    """A function that returns a trainer with its task attached, and the batches of six steps."""

    def create_attached_trainer(stage, *overrides, is_baseline=False, casts_weights=True):
        torch.compiler.reset()
        sgd = ["optimizer.name=sgd", "optimizer.lr=0.05", "optimizer.warmup_steps=0", "micro_batch_size=2"]
        flags = tuple(f"--{x}" for x in (*OVERRIDES, *sgd, "precision=fp32", "compile=never", *overrides))
        options = Options(tmp_path, None, 1, parse_overrides(flags))
        config = TrainerBenchmark(stage, is_reference=is_baseline).resolve_config(options)
        config.compile = "never" if is_baseline else config.compile
        build = REFERENCE_STAGES[stage] if is_baseline else STAGES[stage].build
        trainer, task = Trainer(config, join_process_group()), build_stage(build, config).task
        if not casts_weights:
            task.compile_and_cast = lambda _: None
        select_kernels(task, Split(shards / "train"), trainer)
        trainer.attach(task, 6)
        stream = task.create_stream(Split(shards / "train"), trainer.partition, seed=0)
        return trainer, list(stream.load_steps(range(6), workers=0))

    return create_attached_trainer


def compute_step_losses(trainer, steps):
    return [trainer.step(x, lr=0.05, progress=index / 6)["loss"].item() for index, x in enumerate(steps)]


def test_fusion_losses_match_baseline(create_trainer):
    expected = compute_step_losses(*create_trainer("fusion", is_baseline=True))
    assert compute_step_losses(*create_trainer("fusion")) == pytest.approx(expected, rel=1e-4)


def test_host_benchmark_has_random_autoencoder(tmp_path):
    options = Options(tmp_path, None, 1, {"backbone.name": "test_vit"})
    config = HOST_TRAINERS["slot_diffusion"].resolve_config(options)
    assert (config.model.host, config.cache.token_cache) == ("slot_diffusion", "always")
    autoencoder = ComponentLoader().load("autoencoder", config.model.host_config.autoencoder)
    assert sum(x.numel() for x in autoencoder.encoder.parameters()) == 5_594_051


def test_indicator_losses_match_baseline_on_same_views(create_trainer):
    trainer, steps = create_trainer("indicator")
    expected = compute_step_losses(trainer, steps)
    augmented = [[{**x, "pixels": augment_views(x).unflatten(0, (-1, 2))} for x in step] for step in steps]
    baseline_trainer, _ = create_trainer("indicator", is_baseline=True)
    assert compute_step_losses(baseline_trainer, augmented) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("solarise", [False, True])
def test_views_match_pillow_baseline(solarise, shards):
    split, config = Split(shards / "train"), ViewsConfig(size=64, solarise=solarise)
    actual, expected = (
        next(
            Stream(split, partial(views, config), BatchPartition(20, 20), seed=0).load_steps(
                range(1), workers=0
            )
        )[0]
        for views in (load_views, baseline.load_views_with_pil)
    )
    assert torch.equal(actual["overlap"], expected["overlap"])
    errors = (augment_views(actual) - expected["pixels"].flatten(0, 1)).abs().mean(dim=(1, 2, 3))
    assert errors.max() < 4 / 255


def test_scores_match_one_hot_baseline(shards):
    rng = np.random.default_rng(0)
    for sample in Split(shards / "val").read(range(4)):
        truth = PROTOCOLS["spot"].create_ground_truth(sample.labels())
        truth.instances[:40] = truth.classes[:20] = -1
        predicted = rng.integers(7, size=(20, 20), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
        assert score_masks(predicted, truth) == baseline.score_one_hot_masks(predicted, truth)


@pytest.mark.parametrize("stage", ["indicator", "fusion"])
def test_cast_frozen_weights_match_autocast_with_fewer_copies(stage, create_trainer):
    results = []
    for casts_weights in (True, False):
        trainer, steps = create_trainer(stage, "precision=bf16", casts_weights=casts_weights)
        with OperationRecorder() as operations:
            results.append(
                (compute_step_losses(trainer, steps[:2]), operations.launched.count("aten::_to_copy"))
            )
        assert all(x.dtype == torch.float32 for x in trainer.task.parameters())
    (actual, copy_count), (expected, autocast_copy_count) = results
    assert actual == pytest.approx(expected, rel=1e-2)
    assert copy_count < autocast_copy_count - 100


@pytest.mark.slow
@pytest.mark.parametrize("compile_mode", ["always", *(["parts", "graphs"] if HAS_GPU else [])])
@pytest.mark.parametrize(
    ("stage", "host"), [("indicator", "dinosaur"), ("fusion", "dinosaur"), ("fusion", "spot")]
)
def test_step_compiles_without_graph_breaks(stage, host, compile_mode, create_trainer, monkeypatch):
    flags = [f"host={host}", "spot.num_heads=2", "spot.num_orders=9", "spot.tuned_blocks=2"]
    flags += [] if HAS_GPU else ["loss.warm_start=0.5", "warm_start=0.5", "dinosaur.start=learned"]
    expected = compute_step_losses(*create_trainer(stage, *flags))
    if not HAS_GPU:  # Generating C++ would take minutes, and show nothing about a GPU.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    counters = torch._dynamo.utils.counters
    counters.clear()
    trainer, steps = create_trainer(stage, *flags, f"compile={compile_mode}")
    assert compute_step_losses(trainer, steps) == pytest.approx(expected, rel=2e-3)
    assert trainer.runtime.compile_failure is None
    assert not counters["graph_break"] and not counters["inductor"]["cudagraph_skips"]
    # The views, patch embedding, one block, frozen heads and losses. The warm start retraces the last two.
    assert 4 <= counters["stats"]["unique_graphs"] <= 7


@pytest.mark.slow
@pytest.mark.parametrize("host", ["clusters", "slash", "slate", "slot_diffusion", "lsd"])
def test_host_traces_as_one_graph(host, host_flags, create_trainer, monkeypatch):
    flags = [flag.removeprefix("--") for flag in host_flags[host]] + ["warm_start=0"]
    flags += ["cluster_teacher=0.1"] if host == "slate" else []
    trainer, steps = create_trainer("fusion", *flags)
    expected = compute_step_losses(trainer, steps[:2])
    if not HAS_GPU:
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled = create_trainer("fusion", *flags, "compile=always")[0]
    assert compute_step_losses(compiled, steps[:2]) == pytest.approx(expected, rel=2e-3)
    assert compiled.runtime.compile_failure is None
    # The patch embedding, one block, the frozen heads, the host, and any pixel preprocessing.
    assert counters["stats"]["unique_graphs"] == (4 if host == "clusters" else 5)


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="`make gpu` runs the benchmarks")
def test_bench_continues_after_failed_benchmark(capsys, tmp_path):
    create_noise_image(80, 60).save(tmp_path / "image.jpg")
    pack(directory_source.list_splits(tmp_path), tmp_path, source="folder")
    names = ["eval", "fusion-cached", "loader", "kernel"]
    with pytest.raises(SystemExit), fork_python_processes():
        main(["bench", *names, "--json", "--repeats=2", *FLAGS, f"--data={tmp_path}/train"])
    failed, cached, loader, kernel = json.loads(capsys.readouterr().out)
    assert "have no masks" in failed["error"]
    assert (kernel["name"], kernel["ratio"], kernel["skipped"]) == ("kernel", None, "it needs a GPU")
    for row in (cached, loader):
        assert row["ratio"] == pytest.approx(row["ours"] / row["baseline"])
        assert all(0 < x["low"] <= x["median"] <= x["high"] and x["peak_gib"] for x in row["sides"].values())
    assert cached["sides"]["ours"]["gflop_per_image"] < 2 / 3 * cached["sides"]["baseline"]["gflop_per_image"]


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="`make gpu` runs the benchmarks")
def test_launched_bench_compares_all_ranks_with_one():
    command = build_launch_command("bench", "--json", "--repeats=1", *FLAGS, launcher=get_engine_flags("ddp"))
    (row,) = json.loads(run_process(command).stdout)
    assert [(x["processes"], x["batch_size"]) for x in row["sides"].values()] == [(2, 4), (1, 4)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["indicater"], "did you mean 'indicator'"), (["--set=sed=1"], "'seed'"), (["--set=steps=x"], "steps")],
)
def test_bench_rejects_invalid_argument(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


def cluster_by_definition(vectors, cluster_count):
    """Return the labels of `vectors` (N, C) under average linkage on cosine distance, without SciPy."""
    distances = 1 - torch.cosine_similarity(vectors[:, None].double(), vectors[None].double(), dim=-1)
    labels = torch.arange(len(vectors))
    while len(cluster_ids := labels.unique()) > cluster_count:
        weights = torch.nn.functional.normalize((cluster_ids[:, None] == labels).double(), p=1)
        mean_distances = (weights @ distances @ weights.T).fill_diagonal_(torch.inf)
        first, second = divmod(int(mean_distances.argmin()), len(cluster_ids))
        labels[labels == cluster_ids[second]] = cluster_ids[first]
    return labels


@pytest.mark.parametrize("cluster", [find_initial_clusters, baseline.cluster_with_scipy])
def test_initial_clusters_match_average_linkage(cluster):
    """On a CPU both implementations call SciPy, so each is compared with the definition."""
    keys = torch.randn(2, 7, 7, 16, generator=torch.Generator().manual_seed(0))
    for labels, image_keys in zip(cluster(keys.cuda() if HAS_GPU else keys, 9), keys, strict=True):
        expected = cluster_by_definition(image_keys.flatten(0, 1), 9)
        assert adjusted_rand_score(expected.tolist(), labels.tolist()) == 1


@pytest.fixture
def quality_overrides(tiny_vit):
    overrides = ["backbone.name=test_vit", f"backbone.weights={tiny_vit}", "image_size=64", "views.size=48"]
    return [*overrides, "steps=2", "batch_size=4", "clusters.test_size=64", "precision=fp32"]


def test_quality_benchmark_scores_each_stage(quality_overrides, shards, small_val, tmp_path):
    options = Options(tmp_path, str(shards / "train"), 1, parse_overrides(quality_overrides))
    assert len(quality.QualityBenchmark(str(small_val), 1e9, is_reference=False)(options)) == 2


@pytest.mark.slow
def test_bench_quality_stops_at_time_limit_and_plots(quality_overrides, shards, small_val, run_cli, tmp_path):
    flags = ["--minutes=1e-5", "--json", f"--plot={tmp_path}/curves.png"]
    flags += [f"--set={override}" for override in quality_overrides]
    with fork_python_processes():
        result = json.loads(run_cli("bench-quality", shards / "train", small_val, *flags))
    assert {name: len(curve) for name, curve in result["curves"].items()} == {"ours": 1, "baseline": 1}
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_quality_ratio_compares_times_to_baseline_best_score():
    result = quality.compare_curves([(1, 20), (4, 31), (8, 50)], [(50, 30), (100, 29)])
    assert (result["target_mbo_i"], result["ours"], result["ratio"]) == (30, 4, 25)
    assert quality.format_curves(quality.compare_curves([(1, 20)], [(50, 30)])).endswith(
        "Ours stays below that."
    )
