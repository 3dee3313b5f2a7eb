"""Kernel selection under `--kernel auto`, on a GPU or else in Triton's interpreter."""

import json
import pickle
import shutil
from itertools import cycle

import pytest
import torch
from helpers import HAS_GPU, assert_same_state, train, truncate_run
from torch.utils.checkpoint import checkpoint

from fg_dist import SlotAttention
from fg_dist.autotune import cache, checks, selection
from fg_dist.kernels import fused_iterate
from fg_dist.kernels.attention_check import AttentionCheck
from fg_dist.profiling.operations import OperationRecorder

pytestmark = [pytest.mark.gpu, pytest.mark.runs_kernels, pytest.mark.slow]

CUDA = torch.device("cuda")
CHECK = AttentionCheck(SlotAttention, 9, 3, 16, 16, 2, "gru", False, False, torch.bfloat16, has_backward=True)


@pytest.fixture(autouse=True)
def enable_gpu(gpu, caplog, monkeypatch):
    caplog.set_level("INFO", "fg_dist")
    monkeypatch.setattr(checks, "CALLS_PER_TIMING", 1)
    monkeypatch.setattr(checks, "TIMING_COUNT", 1)


def select_kernel(check=CHECK, **options):
    return selection.run_selection(check, CUDA, 2, history=selection.KERNEL_SELECTOR.history, **options)


def create_timer(fastest_index):
    """Return a timer that ranks the candidate at `fastest_index` first. The fallback has index 0."""
    indices = cycle(range(3))
    return lambda _: 1 if next(indices) == fastest_index else 2


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_fastest_correct_kernel_is_selected(dtype, caplog):
    kernel = select_kernel(check := CHECK._replace(dtype=dtype))
    outcomes = dict(selection.KERNEL_SELECTOR.history)[check]
    assert [x.fault for x in outcomes.values()] == [None] * 3
    assert outcomes[kernel].milliseconds == min(x.milliseconds for x in outcomes.values())
    assert f"uses '{kernel}': triton " in caplog.text


def test_check_is_picklable():
    assert pickle.loads(pickle.dumps(CHECK)) == CHECK


def test_slow_kernel_is_not_selected(monkeypatch):
    scratch = torch.ones(8, device=CUDA)

    def iterate_slowly(*arguments, iterate=fused_iterate.iterate):
        for _ in range(2000):
            scratch.neg_()
        return iterate(*arguments)

    monkeypatch.setattr(fused_iterate, "iterate", iterate_slowly)
    assert select_kernel() != "triton"
    assert dict(selection.KERNEL_SELECTOR.history)[CHECK]["triton"].fault is None


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x: 1.2 * x, "in slots"),
        (lambda x: x * torch.nan, "in slots"),
        (lambda x: 0.8 * x + 0.2 * x.detach(), "gradient"),
    ],
)
def test_wrong_kernel_is_rejected_with_one_warning(corrupt, message, monkeypatch, caplog):
    def iterate_incorrectly(*arguments, iterate=fused_iterate.iterate):
        slots, attention = iterate(*arguments)
        return corrupt(slots), attention

    monkeypatch.setattr(fused_iterate, "iterate", iterate_incorrectly)
    assert select_kernel(previous="triton") != "triton"
    assert select_kernel(CHECK._replace(num_slots=2, has_backward=False)) != "triton"
    (warning,) = get_warnings(caplog)
    assert "'triton' differs by" in warning and message in warning


@pytest.mark.parametrize("context", ["inference", "checkpoint"])
def test_first_call_selects_without_side_effects(context, caplog, monkeypatch):
    torch.manual_seed(0)
    module = SlotAttention(16, 16, 16, num_iterations=1).to(CUDA)
    tokens, initial_slots = torch.randn(2, 9, 16).to(CUDA), torch.randn(2, 3, 16).to(CUDA)
    random_state = torch.get_rng_state()
    monkeypatch.setattr("fg_dist.kernels.attention_check.time_on_device", create_timer(fastest_index=1))
    if context == "inference":
        with torch.inference_mode():
            module(tokens, initial_slots)
    else:
        options = {"use_reentrant": False, "preserve_rng_state": False}
        checkpoint(lambda x: module(x, initial_slots).slots, tokens, **options).sum().backward()
    assert torch.equal(torch.get_rng_state(), random_state)
    with torch.set_grad_enabled(context != "inference"), OperationRecorder() as operations:
        module(tokens[:1], initial_slots[:1])
    assert caplog.text.count("uses 'triton'") == 1
    assert operations.launched.count("fg_dist::iterate") == 1


@pytest.mark.parametrize("stage", ["indicator", "fusion"])
def test_resumed_run_keeps_its_kernels(stage, short_flags, caplog, monkeypatch, tmp_path):
    section = {"indicator": "head", "fusion": "dinosaur"}[stage]
    arguments = [f"--{section}.{x}" for x in ("slot_width=16", "slot_hidden_width=16", "num_iterations=1")]
    arguments = [
        *short_flags[stage],
        *arguments,
        "--batch_size=2",
        "--steps=2",
        "--checkpoint_every=1",
        "--workers=0",
        "--compile=never",
        "--eval_every=0",
    ]
    arguments += ["--mode=none"] if stage == "fusion" else []
    monkeypatch.setattr("fg_dist.training.evaluator.FINAL_PROBE_COUNT", 2)
    monkeypatch.setattr("fg_dist.kernels.attention_check.time_on_device", create_timer(fastest_index=1))
    with OperationRecorder() as operations:
        uninterrupted = train(stage, tmp_path / "uninterrupted", *arguments)
    kernels = json.loads((uninterrupted / "tuning.json").read_text())["kernels"]
    assert sum("training" in check for check in kernels) == 1
    # Once in the check, and then in each step.
    assert operations.launched.count("fg_dist::iterate_backward") == 1 + 2
    assert not get_warnings(caplog)

    resumed = shutil.copytree(uninterrupted, tmp_path / "resumed")
    truncate_run(resumed, 1)
    monkeypatch.setenv(cache.DIRECTORY_VARIABLE, str(tmp_path / "empty-cache"))
    monkeypatch.setattr("fg_dist.kernels.attention_check.time_on_device", create_timer(fastest_index=0))
    train(stage, resumed, *arguments)
    assert caplog.text.count("as earlier in this run") == len(kernels)
    assert json.loads((resumed / "tuning.json").read_text())["kernels"] == kernels
    assert_same_state(resumed, uninterrupted, atol=1e-3 if HAS_GPU else 0)
