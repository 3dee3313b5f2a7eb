"""Several processes on loopback give the result of one process."""

import json
import shutil

import pytest
import torch
from helpers import (
    FAULT_INJECTION_SCRIPT,
    ROOT,
    assert_same_state,
    build_launch_command,
    create_noise_image,
    get_engine_flags,
    load_metrics,
    load_results,
    run_concurrently,
    run_process,
    run_ranks,
    train,
    truncate_run,
)

from data_shards.reader import Split
from fg_dist.evaluation.model_scores import score_model
from fg_dist.models.base import Model
from fg_dist.models.serialization import load_model

pytestmark = pytest.mark.slow

ENGINE_NAMES = {"ddp": "DDP", "zero1": "ZeRO-1", "zero2": "ZeRO-2"}
# Adam would turn a gradient of ±1e-9 into a full step in either direction. Seven images divide unevenly.
SGD_FLAGS = ["--optimizer.name=sgd", "--optimizer.lr=0.02", "--optimizer.clip_norm=0.5", "--batch_size=7"]
KEEP_ALL_FLAGS = ["--checkpoint_every=1", "--keep_checkpoints=5"]


@pytest.fixture(scope="module")
def validation_flags(shards):
    return [f"--data.val={shards / 'val'}", "--eval_every=3", "--eval_images=3"]


@pytest.fixture(scope="module")
def single_process_runs(stage_flags, validation_flags, tmp_path_factory):
    return {
        stage: train(stage, tmp_path_factory.mktemp(stage), *flags, *SGD_FLAGS, *validation_flags)
        for stage, flags in stage_flags.items()
    }


def assert_same_training(actual_run, expected_run):
    assert_same_state(actual_run, expected_run, atol=1e-5)
    for key in ("loss", "lr", "grad_norm"):
        actual, expected = ([row[key] for row in load_metrics(x)] for x in (actual_run, expected_run))
        assert actual == pytest.approx(expected, 1e-4)


def assert_same_scores(actual_run, expected_run):
    actual, expected = (load_metrics(x)[2]["val/fg_ari"] for x in (actual_run, expected_run))
    assert actual == pytest.approx(expected, abs=0.5)
    actual, expected = (load_results(x)["val"] for x in (actual_run, expected_run))
    assert actual["images"] == 11
    assert actual["mbo_i"] == pytest.approx(expected["mbo_i"], abs=0.05)


@pytest.mark.parametrize("stage", ["indicator", "fusion"])
def test_accumulation_matches_full_batch(stage, stage_flags, single_process_runs, tmp_path):
    train(stage, tmp_path, *stage_flags[stage], *SGD_FLAGS, "--micro_batch_size=2")
    assert_same_training(tmp_path, single_process_runs[stage])


@pytest.mark.parametrize(
    ("stage", "engine_name", "validates", "fork"),
    [
        # DDP and ZeRO each start once in new interpreters, with their own imports and a hash seed per rank.
        ("indicator", "ddp", True, False),
        ("fusion", "zero2", True, False),
        ("indicator", "zero1", False, True),
        ("indicator", "zero2", False, True),
        ("fusion", "ddp", False, True),
        ("fusion", "zero1", False, True),
    ],
)
def test_two_ranks_match_one_process(
    stage, engine_name, validates, fork, stage_flags, validation_flags, single_process_runs, tmp_path
):
    flags = [*stage_flags[stage], *SGD_FLAGS, "--micro_batch_size=2", f"--out={tmp_path}"]
    flags += validation_flags if validates else []
    log = run_process(
        build_launch_command(stage, *flags, launcher=get_engine_flags(engine_name)), fork=fork
    ).stderr
    assert f"2 process(es) × 2 micro-batch(es), fp32 on cpu, {ENGINE_NAMES[engine_name]}" in log
    assert_same_training(tmp_path, single_process_runs[stage])
    if validates:
        assert_same_scores(tmp_path, single_process_runs[stage])


def test_batch_norm_spans_ranks(tiny_flags, tmp_path):
    """test_compile.py covers DDP."""
    flags = [*tiny_flags["indicator"], *SGD_FLAGS, "--head.norm=batch", "--steps=2"]
    launcher = get_engine_flags("zero2")
    run_process(build_launch_command("indicator", *flags, f"--out={tmp_path / 'two'}", launcher=launcher))
    assert_same_training(tmp_path / "two", train("indicator", tmp_path / "one", *flags))


@pytest.mark.parametrize(("stage", "engine_name"), [("indicator", "zero2"), ("fusion", "ddp")])
def test_two_nodes_with_more_workers_than_shards(
    stage, engine_name, stage_flags, validation_flags, single_process_runs, tmp_path
):
    launcher = [*get_engine_flags(engine_name), "--num_machines=2", "--main_process_ip=127.0.0.1"]
    flags = [
        *stage_flags[stage],
        *SGD_FLAGS,
        *validation_flags,
        "--workers=2",
        "--threads=1",
        f"--out={tmp_path}",
    ]
    (first_status, output), (second_status, _) = run_concurrently(
        [build_launch_command(stage, *flags, launcher=[*launcher, f"--machine_rank={x}"]) for x in range(2)]
    )
    assert first_status == second_status == 0
    assert f"2 process(es) × 1 micro-batch(es), fp32 on cpu, {ENGINE_NAMES[engine_name]}" in output
    assert_same_training(tmp_path, single_process_runs[stage])
    assert_same_scores(tmp_path, single_process_runs[stage])


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_checkpoint_resumes_across_engines_and_world_sizes(optimizer, tiny_flags, tmp_path):
    """One process → two ranks under ZeRO-2 → one process, and with SGD → four ranks under DDP."""
    flags = [*tiny_flags["indicator"], *SGD_FLAGS, *KEEP_ALL_FLAGS]
    flags += ["--optimizer.name=adam", "--optimizer.lr=1e-5"] if optimizer == "adam" else []
    expected = train("indicator", tmp_path / "uninterrupted", *flags)
    resumed = shutil.copytree(expected, tmp_path / "resumed")

    def resume_under_launcher(step, launcher):
        truncate_run(resumed, step)
        log = run_process(
            build_launch_command("indicator", *flags, f"--out={resumed}", launcher=launcher)
        ).stderr
        assert f"Resuming after step {step}" in log

    resume_under_launcher(1, ["--use_deepspeed", "--zero_stage=2", *get_engine_flags("ddp")[1:]])
    truncate_run(resumed, 4)
    train("indicator", resumed, *flags)
    assert_same_state(resumed, expected, atol=1e-5)
    if optimizer == "sgd":
        resume_under_launcher(3, ["--multi_gpu", *get_engine_flags("ddp", 4)[1:]])
        assert_same_state(resumed, expected, atol=1e-5)
    assert [row["step"] for row in load_metrics(resumed)] == [1, 2, 3, 4, 5]


def test_checkpoint_resumes_across_compiled_and_eager_runs(stage_flags, tmp_path):
    flags = [
        *stage_flags["fusion"],
        *SGD_FLAGS,
        *KEEP_ALL_FLAGS,
        "--cache_gib=0",
        "--batch_size=8",
        "--warm_start=0",
    ]
    expected = train("fusion", tmp_path / "eager", *flags)
    resumed = shutil.copytree(expected, tmp_path / "resumed")
    truncate_run(resumed, 2)
    *launcher, _ = build_launch_command(
        "fusion", launcher=[*get_engine_flags("ddp"), "--dynamo_backend=eager"]
    )
    result = run_process([*launcher, FAULT_INJECTION_SCRIPT, "traced", "fusion", *flags, f"--out={resumed}"])
    assert "Dynamo traced a graph" in result.stdout

    images = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    actual_masks, expected_masks = (load_model(x).infer(images).masks for x in (resumed, expected))
    torch.testing.assert_close(actual_masks, expected_masks, atol=1e-4, rtol=0)
    truncate_run(resumed, 4)
    assert_same_state(train("fusion", resumed, *flags), expected, atol=1e-5)


def assert_counts_each_image_once(report, expected_run):
    assert report["images"] == 11
    assert report["mbo_i"] == pytest.approx(load_results(expected_run)["val"]["mbo_i"], abs=0.01)


def test_scores_are_independent_of_world_size(stage_flags, fusion_run, shards, tmp_path):
    train("fusion", tmp_path, *stage_flags["fusion"])
    flags = [*stage_flags["fusion"], f"--data.val={shards / 'val'}", f"--out={tmp_path}"]
    run_process(build_launch_command("fusion", *flags, launcher=get_engine_flags("ddp", 3)))
    assert_counts_each_image_once(load_results(tmp_path)["val"], fusion_run)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_scores_are_independent_of_batch_size(batch_size, fusion_run, shards, monkeypatch):
    monkeypatch.setattr(Model, "inference_batch_size", batch_size)
    assert_counts_each_image_once(score_model(load_model(fusion_run), Split(shards / "val")), fusion_run)


@pytest.mark.parametrize("zero_stage", ["1", "2"])
def test_zero_keeps_teacher_and_gradients_in_fp32_under_bf16(zero_stage, tiny_flags):
    flags = [
        "--precision=bf16",
        "--views.size=16",
        "--batch_size=2",
        "--loss.teacher_momentum=0.999",
        "--steps=20",
    ]
    command = [FAULT_INJECTION_SCRIPT, "probe_zero_engine", "indicator", *tiny_flags["indicator"], *flags]
    environment = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": zero_stage}
    expected_bias = 1.1 - 0.1 * 0.999**20  # In bf16, each update would be rounded away.
    for status, output in run_ranks(command, command, **environment):
        assert status == 0
        assert f"engine=ZeRO-{zero_stage} dtypes={{torch.bfloat16}} teacher={expected_bias:.5f}" in output
        assert "buckets={torch.float32} size=5000000 timeout=2:00:00" in output


@pytest.mark.parametrize(
    ("launcher", "message"),
    [
        (["--num_processes=2"], "2 processes were requested, but Accelerate started 1"),
        ([f"--config_file={ROOT}/launch/engines/zero2.yaml", "--cpu"], "Accelerate dropped it"),
    ],
    ids=["num_processes", "deepspeed"],
)
def test_flag_ignored_by_accelerate_is_rejected(launcher, message, tiny_flags, tmp_path):
    command = build_launch_command(
        "indicator", *tiny_flags["indicator"], f"--out={tmp_path / 'run'}", launcher=launcher
    )
    result = run_process(command, check=False)
    assert result.returncode != 0
    assert message in result.stderr
    assert not (tmp_path / "run").exists()


def test_ranks_with_different_configs_are_rejected(tiny_flags, tmp_path):
    command = [ROOT / "launch/indicator.py", *tiny_flags["indicator"], f"--out={tmp_path / 'run'}"]
    for status, output in run_ranks(command, [*command, "--loss.stuff=0"]):
        assert status == 2
        assert "error: ranks 0 and 1 differ in loss.stuff" in output
    assert not (tmp_path / "run").exists()


def test_fit_and_segment_partition_work_across_ranks(tiny_vit, run_cli, tmp_path):
    (image_directory := tmp_path / "images").mkdir()
    for index in range(7):
        create_noise_image(40 + index, 30, index).save(image_directory / f"{index}.jpg")
    overrides = ["backbone.name=test_vit", f"backbone.weights={tiny_vit}", "image_size=64", "views.size=48"]
    overrides += ["steps=2", "clusters.test_size=64", "precision=fp32", "allow_collapsed_indicator=true"]
    flags = [image_directory, f"--out={tmp_path / 'fit'}", *(f"--set={x}" for x in overrides)]
    result = run_process(build_launch_command("fit", *flags, launcher=get_engine_flags("zero2")))
    assert result.stderr.count("2 process(es) × 1 micro-batch(es)") == 2
    assert result.stdout.count("The model:") == 1

    (image_directory / "broken.jpg").write_text("not an image")
    flags = [tmp_path / "fit/fusion", image_directory, "--coco", "--precision=fp32"]
    result = run_process(
        build_launch_command("segment", *flags, f"--out={tmp_path / 'two'}", launcher=get_engine_flags("ddp"))
    )
    assert result.stdout.count("for 7 image(s)") == 1
    assert "broken.jpg" in result.stderr
    run_cli("segment", *flags, f"--out={tmp_path / 'one'}")
    actual, expected = (json.loads((tmp_path / x / "coco_results.json").read_text()) for x in ("two", "one"))
    assert [x["segmentation"] for x in actual] == [x["segmentation"] for x in expected]
