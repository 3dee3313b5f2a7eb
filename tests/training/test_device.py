"""Every stage, host and command on the GPU, or else on the fake CUDA device."""

import json
import shutil
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    HAS_GPU,
    ROOT,
    assert_same_state,
    build_config,
    create_attached_trainer,
    create_noise_image,
    get_gpu_environment,
    load_metrics,
    load_results,
    run_process,
    run_ranks,
    train,
    truncate_run,
)
from torch.nn.utils import parameters_to_vector

import fg_dist
from data_shards.sources import directory_source, scenes
from data_shards.writer import pack
from fg_dist.autotune.selection import KERNEL_SELECTOR
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.refinement.steps import STEPS
from fg_dist.training.run import build_stage
from fg_dist.training.stages import STAGES
from fg_dist.transforms import decoding

pytestmark = pytest.mark.gpu

# A GPU accumulates some gradients in a nondeterministic order.
TOLERANCE = 1e-3 if HAS_GPU else 0.0
SGD = ["--optimizer.name=sgd", "--optimizer.lr=0.02", "--optimizer.warmup_steps=0"]
SPOT = ["--host=spot", "--spot.num_orders=9"]
FUSION_VARIANTS = {
    "transformer": [
        f"--dinosaur.{x}" for x in ("decoder=transformer", "transformer_depth=1", "start=gaussian")
    ],
    "slots": ["--mode=slots", "--cache_gib=0"],
    "vit_indicator": ["--vit_indicator=true"],
    "spot_stage_2": SPOT,
    "cluster_teacher": ["--cluster_teacher=0.1", "--warm_start=0"],
}
MODEL_CASES = ["indicator", *HOSTS, "stable_lsd", *FUSION_VARIANTS]
CASES = ["vqvae", *MODEL_CASES]
HOST_FAMILY_CASES = [
    "indicator",
    "dinosaur",
    "clusters",
    "instances",
    "spot_stage_2",
    "slash",
    "slate",
    "stable_lsd",
]

requires_fake_cuda = pytest.mark.skipif(HAS_GPU, reason="requires the fake CUDA device")


def parametrize_cases(names):
    return pytest.mark.parametrize("case_name", names)


@pytest.fixture(scope="session")
def small_shards(tmp_path_factory):
    """6 training and 2 validation scenes. Caching, calibrating and scoring read every image."""
    directory = tmp_path_factory.mktemp("small-shards")
    pack(scenes.splits(train=6, val=2), directory, source="scenes", workers=1)
    return directory


@pytest.fixture(scope="session")
def spot_teacher(short_flags, small_shards, tmp_path_factory):
    arguments = [*short_flags["fusion"], *SPOT, "--mode=none", f"--data.train={small_shards / 'train'}"]
    return train("fusion", tmp_path_factory.mktemp("teacher"), *arguments, "--steps=1", "--eval_every=0")


@pytest.fixture
def case(case_name, short_flags, host_flags, small_shards, request):
    """The stage and the arguments for `case_name`. Request it before `gpu`, since it may train a teacher."""
    common = [f"--data.train={small_shards / 'train'}", "--steps=3", "--batch_size=2"]
    if case_name == "vqvae":
        return "vqvae", ["--preset=small", "--log_every=1", *common]
    if case_name == "indicator":
        return "indicator", [*short_flags["indicator"], *common]
    flags = FUSION_VARIANTS.get(case_name) or host_flags[case_name]
    if case_name == "spot_stage_2":
        teacher = request.getfixturevalue("spot_teacher")
        flags = [*flags, f"--teacher={teacher}"]
    return "fusion", [*short_flags["fusion"], *flags, *common, "--token_cache=always"]


@pytest.fixture(autouse=True)
def time_checks_once(monkeypatch):
    monkeypatch.setattr("fg_dist.autotune.checks.TIMING_COUNT", 1)


@pytest.fixture
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for seed in range(3):
        create_noise_image(90, 70, seed).save(directory / f"{seed}.jpg")
    return directory


def create_images():
    return torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def copy_weights(trainer):
    return parameters_to_vector(trainer.trainable_parameters.values()).detach()


@requires_fake_cuda
def test_fake_cuda_rejects_invalid_operations(gpu):
    x = torch.ones(2, 2, device="cuda")
    for operation, message in [
        (lambda: x + torch.ones(2), "same device"),
        (lambda: torch.ones(2)[x[0].long()], "same device"),
        (x.numpy, "to numpy"),
        (lambda: x.long() @ x.long(), "not implemented"),
        (lambda: F.layer_norm(x.bfloat16(), [2], x[0]), "one dtype"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            operation()


@requires_fake_cuda
def test_fake_cuda_uses_cuda_autocast(gpu):
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):  # CPU autocast leaves the softmax in bf16.
        assert ((x @ x).dtype, (x @ x).softmax(dim=0).dtype) == (torch.bfloat16, torch.float32)


@requires_fake_cuda
def test_fake_cuda_lists_synchronizations(gpu):
    x = torch.ones(2, 2, device="cuda")
    for call in (x.sum().item, x.cpu, x.nonzero, lambda: x[x > 0], lambda: torch.tensor([1], device="cuda")):
        gpu.synchronizations.clear()
        call()
        assert len(gpu.synchronizations) == 1


@requires_fake_cuda
def test_fake_cuda_fills_uninitialized_memory_with_nan(gpu):
    assert torch.empty(2, device="cuda").isnan().all()


@pytest.mark.slow
@parametrize_cases(CASES)
def test_run_end_to_end(
    case_name, case, small_shards, image_directory, gpu, run_cli, caplog, monkeypatch, tmp_path
):
    monkeypatch.setattr("fg_dist.models.hosts.diffusion.SAMPLING_STEPS", 2)  # For the logged visualizations.
    stage, arguments = case
    arguments = [*arguments, *SGD, "--checkpoint_every=2", "--workers=0"]
    caplog.set_level("INFO")
    uninterrupted = train(stage, tmp_path / "uninterrupted", *arguments, "--eval_every=0")
    assert "on cuda" in caplog.text
    assert ("cache: writing" in caplog.text) == (stage == "fusion")

    truncate_run(resumed := shutil.copytree(uninterrupted, tmp_path / "resumed"), 2)
    train(stage, resumed, *arguments, "--workers=1", f"--data.val={small_shards / 'val'}")
    assert "Resuming after step 2" in caplog.text
    assert_same_state(resumed, uninterrupted, atol=TOLERANCE)
    assert load_results(resumed)["val"]["images"] == 2
    if case_name not in (MODEL_CASES if HAS_GPU else HOST_FAMILY_CASES):
        return

    run_cli("export", resumed, "--out", model := tmp_path / "model")
    options = ["--refine", "+".join(STEPS), *(["--ensemble"] if "spot" in case_name else [])]
    report = json.loads(run_cli("eval", model, "--data", small_shards / "val", "--json", *options))
    source = report["masks"].partition("+")[0].replace("ensemble", "decoder")
    assert report["masks"].endswith("+edges")
    assert report["sources"][source] == pytest.approx(
        load_results(resumed)["val"]["sources"][source], abs=0.5
    )
    run_cli(
        "segment", model, image_directory, "--out", tmp_path / "masks", "--foreground", "--slots", "--coco"
    )
    assert len(list(tmp_path.glob("masks/*/*"))) == 4 * 3

    actual, expected = (
        fg_dist.load(model, device=device, precision="fp32").model.infer(create_images()).reported_masks
        for device in (None, "cpu")
    )
    assert actual.is_cuda
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-2, rtol=0)


@pytest.mark.slow
def test_fit_uses_fast_preset(short_flags, image_directory, small_shards, gpu, run_cli, caplog, tmp_path):
    overrides = [x[2:] for x in short_flags["indicator"] if not x.startswith(("--preset", "--data"))]
    overrides += ["clusters.test_size=128", "allow_collapsed_indicator=true"]
    caplog.set_level("INFO")
    run_cli("fit", image_directory, "--out", tmp_path / "run", *(f"--set={x}" for x in overrides))
    assert "preset 'fast'" in caplog.text
    assert "in the GPU's memory" in caplog.text
    assert (tmp_path / "run/masks.png").exists()
    run_cli("report", tmp_path / "run", "--out", tmp_path / "report", "--data", small_shards / "val")
    assert list(tmp_path.glob("report/*.html"))


@contextmanager
def assert_no_synchronization(device_state):
    if HAS_GPU:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    device_state.synchronizations.clear()
    initial_launch_count = device_state.launch_count
    yield
    assert device_state.launch_count > initial_launch_count
    # Without Triton, SciPy clusters new keys on the CPU.
    assert not [x for x in device_state.synchronizations if "clustering_reference.py" not in x]


def assert_loss_scale_converges(trainer, initial_weights, micro_batches):
    """After one step, assert that the scaler skips steps only until the gradients are finite."""
    scaler, expected_scale = trainer.accelerator.scaler, 2.0**16
    while torch.equal(copy_weights(trainer), initial_weights):
        expected_scale /= 2
        assert scaler.get_scale() == expected_scale >= 16
        trainer.step(micro_batches, lr=1e-4, progress=0)
    assert scaler.get_scale() == expected_scale
    assert copy_weights(trainer).isfinite().all()


@pytest.mark.slow
@parametrize_cases(CASES)
def test_step_in_each_precision(case_name, case, gpu, monkeypatch):
    """The loss matches the CPU's, fp16 converges on a loss scale, and later steps do not synchronize."""
    losses = {}
    for precision in ("fp32", "fp16", "bf16"):
        accumulation = ["--micro_batch_size=1"] if precision == "bf16" else []
        trainer, steps = create_attached_trainer(
            case, f"--precision={precision}", "--compile=never", *accumulation
        )
        initial_weights = copy_weights(trainer)
        losses[precision] = trainer.step(steps[0], lr=1e-4, progress=0)["loss"].item()
        if precision == "fp16":
            assert_loss_scale_converges(trainer, initial_weights, steps[0])
        if precision == "bf16" or (case_name, precision) == ("indicator", "fp16"):
            with assert_no_synchronization(gpu):
                trainer.step(steps[1], lr=1e-4, progress=0.1)

    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    trainer, steps = create_attached_trainer(case, "--precision=fp32")
    expected = trainer.step(steps[0], lr=0, progress=0)["loss"].item()
    assert len(set(losses.values())) == 3
    for precision, tolerance in {"fp32": 1e-4 + TOLERANCE, "fp16": 1e-2, "bf16": 5e-2}.items():
        assert losses[precision] == pytest.approx(expected, rel=tolerance), precision


@pytest.mark.slow
@parametrize_cases(["indicator"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_fp16_overflow_skips_first_step(optimizer, case, gpu):
    def step_with_scale(trainer, micro_batches, scale):
        scaler = trainer.accelerator.scaler
        scaler.load_state_dict(scaler.state_dict() | {"scale": scale})
        trainer.step(micro_batches, lr=0.01, progress=0)

    arguments = (case, "--precision=fp16", f"--optimizer.name={optimizer}")
    trainer, steps = create_attached_trainer(*arguments)
    initial_weights = copy_weights(trainer)
    step_with_scale(trainer, steps[0], 2.0**60)
    assert trainer.accelerator.scaler.get_scale() == 2.0**59
    assert torch.equal(copy_weights(trainer), initial_weights)
    saved_state = {name: x.cpu() for name, x in trainer.get_state().items()}
    assert all(x.isfinite().all() for x in saved_state.values())

    resumed, _ = create_attached_trainer(*arguments)
    resumed.load_state(saved_state)
    assert resumed.accelerator.scaler.get_scale() == 2.0**59
    step_with_scale(resumed, steps[1], 1024.0)
    assert all(x.isfinite().all() for x in resumed.get_state().values())
    assert resumed.accelerator.scaler.get_scale() == 1024
    assert not torch.equal(copy_weights(resumed), initial_weights)


def attach_with_graphs(monkeypatch, *arguments):
    """Return a trainer with CUDA graphs of uncompiled kernels, whose rounding equals an eager step's."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    return create_attached_trainer(*arguments, "--compile=graphs")


@pytest.mark.slow
@parametrize_cases(CASES)
def test_replayed_step_matches_eager_step(case_name, case, gpu, monkeypatch):
    """The batch, the learning rate and the progress change at each step, and each fourth step is a replay."""
    # A step has one signature during the warm start, while SLATE's temperature also decays, and one after it.
    has_both_phases = HAS_GPU or case_name in ("indicator", "dinosaur", "slate")
    schedule = [
        start + index / 100 for start in ((0, 0.9) if has_both_phases else (0.9,)) for index in range(4)
    ]

    def train_steps(trainer, steps):
        initial_weights, losses = copy_weights(trainer), []
        for index, progress in enumerate(schedule):
            losses.append(
                trainer.step(steps[index % 3], lr=1e-5 * 2**index, progress=progress)["loss"].item()
            )
        return losses, copy_weights(trainer) - initial_weights

    expected_losses, expected_update = train_steps(
        *create_attached_trainer(case, "--precision=fp32", "--compile=never")
    )
    trainer, steps = attach_with_graphs(monkeypatch, case, "--precision=fp32")
    losses, update = train_steps(trainer, steps)
    assert trainer.step_graph.is_recorded
    assert losses == pytest.approx(expected_losses, rel=1e-4 + 10 * TOLERANCE)
    # Adam amplifies the rounding error of a zero gradient to a full step, so single weights may differ.
    assert (update - expected_update).norm() < 0.05 * expected_update.norm()


@pytest.mark.slow
@requires_fake_cuda
@parametrize_cases(["transformer"])
def test_replayed_step_has_few_launches(case, gpu, monkeypatch):
    trainer, steps = attach_with_graphs(monkeypatch, case, "--micro_batch_size=1")
    launch_counts = []
    for _ in range(4):
        initial_launch_count = gpu.launch_count
        trainer.step(steps[0], lr=0.01, progress=1)
        launch_counts.append(gpu.launch_count - initial_launch_count)
    assert launch_counts[3] < launch_counts[1] / 10


@pytest.mark.slow
@parametrize_cases(["spot_stage_2"])
def test_synchronizing_step_is_not_captured(case, gpu, caplog, monkeypatch):
    caplog.set_level("INFO")
    trainer, steps = attach_with_graphs(monkeypatch, case)
    monkeypatch.setattr("fg_dist.layers.matching.MAX_SLOTS_ON_DEVICE", 1)
    losses = [trainer.step(steps[0], lr=1e-3, progress=1)["loss"].item() for _ in range(4)]
    assert caplog.text.count("The step is not recorded as a CUDA graph") == 1
    assert len(set(losses)) == 4


@pytest.mark.slow
@parametrize_cases(["indicator", "dinosaur", "vqvae"])
def test_gpu_decoding_preserves_losses(case, image_directory, gpu, monkeypatch, tmp_path):
    decoded_batches, decode = [], decoding._decode_with_nvjpeg
    monkeypatch.setattr(
        decoding, "_decode_with_nvjpeg", lambda *x: decoded_batches.append(decode(*x)) or decoded_batches[-1]
    )
    stage, arguments = case
    (split,) = pack(directory_source.list_splits(image_directory), tmp_path, source="folder", workers=1)
    arguments = [*arguments, *SGD, f"--data.train={tmp_path / split}", "--precision=fp32", "--log_every=1"]
    arguments += ["--workers=1", "--eval_every=0"]
    arguments += ["--token_cache=never", "--cache_gib=0"] if stage == "fusion" else []
    expected, actual = (
        [
            row["loss"]
            for row in load_metrics(train(stage, tmp_path / device, *arguments, f"--decode={device}"))
        ]
        for device in ("cpu", "gpu")
    )
    assert len(decoded_batches) == 3
    assert actual == pytest.approx(expected, rel=2e-2)


@pytest.mark.slow
@parametrize_cases(MODEL_CASES)
def test_bf16_inference_matches_fp32(case_name, case, gpu):
    stage, arguments = case
    model = build_stage(STAGES[stage].build, build_config(stage, *arguments)).task.model
    expected = model.infer(images := create_images()).reported_masks
    # An untrained model's masks are nearly uniform, so the tolerance is relative to their variation.
    constant_mask_error = (expected - expected.mean(dim=(2, 3), keepdim=True)).abs().mean()
    model.use_precision(torch.bfloat16)
    for device in ("cpu", "cuda"):
        actual = model.to(device).infer(images).reported_masks.cpu()
        assert actual.dtype == torch.float32
        assert (actual - expected).abs().mean() < 0.25 * constant_mask_error, device


@pytest.mark.slow
@parametrize_cases(["slots"])
def test_missing_c_compiler_falls_back_to_reference(case, image_directory, gpu, run_cli, caplog, tmp_path):
    arguments = [*case[1], "--eval_every=0"]
    segment_arguments = ["segment", tmp_path / "run", image_directory, f"--out={tmp_path}/masks"]
    if HAS_GPU:
        environment = get_gpu_environment(
            CC=str(tmp_path / "missing"), TRITON_CACHE_DIR=str(tmp_path / "triton")
        )
        train_command = [sys.executable, ROOT / "launch/fusion.py", *arguments, f"--out={tmp_path}/run"]
        segment_command = [sys.executable, "-m", "fg_dist", *segment_arguments]
        logs = [run_process(x, **environment).stderr for x in (train_command, segment_command)]
    else:  # Triton already fails in this process, which has no driver.
        train("fusion", tmp_path / "run", *arguments)
        logs = [caplog.text]
        caplog.clear()
        KERNEL_SELECTOR.history.clear()
        KERNEL_SELECTOR.selected.clear()
        run_cli(*segment_arguments)
        logs.append(caplog.text)
    assert [x.count("uses 'reference', since 'triton' cannot run") for x in logs] == [1, 1]
    assert set(json.loads((tmp_path / "run/tuning.json").read_text())["kernels"].values()) == {"reference"}


@pytest.mark.slow
@requires_fake_cuda
@parametrize_cases(["indicator", "dinosaur"])
def test_two_nodes_match_one_cpu_process(case, small_shards, request, tmp_path):
    stage, arguments = case
    arguments = [*arguments, *SGD, "--precision=fp32", "--batch_size=4", "--micro_batch_size=1"]
    arguments += [f"--data.val={small_shards / 'val'}"]
    expected = train(stage, tmp_path / "one", *arguments)
    request.getfixturevalue("gpu")
    create_attached_trainer(
        (stage, arguments)
    )  # This caches the kernel checks, for which each rank would start subprocesses.
    command = [ROOT / f"launch/{stage}.py", *arguments, f"--out={tmp_path / 'two'}"]
    (first_status, output), (second_status, _) = run_ranks(
        command, command, **get_gpu_environment(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    )
    assert first_status == second_status == 0
    assert "2 process(es) × 2 micro-batch(es), fp32 on cuda, DDP" in output
    assert_same_state(tmp_path / "two", expected, atol=1e-5)
