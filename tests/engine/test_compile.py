"""torch.compile preserves gradients and works under DDP, and a run survives its failure."""

import json
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from helpers import (
    FAULT_INJECTION_SCRIPT,
    HAS_GPU,
    assert_same_state,
    create_attached_trainer,
    run_ranks,
    train,
    truncate_run,
)
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel

from fg_dist import SlotAttention
from fg_dist.autotune import selection
from fg_dist.engine import runtime
from fg_dist.kernels.clustering_check import ClusteringCheck

pytestmark = pytest.mark.gpu

SGD = ["--optimizer.name=sgd", "--optimizer.lr=0.05", "--optimizer.warmup_steps=0"]


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def set_compiler_backend(backend, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["indicator", "fusion"])
def test_compiled_bf16_gradients_match_eager(stage, short_flags, monkeypatch):
    """Inductor rounds differently. Without it, any difference reveals an operation in another dtype."""
    set_compiler_backend("aot_eager", monkeypatch)

    def compute_gradients(compile_mode):
        flags = ["--precision=bf16", "--kernel=reference", f"--compile={compile_mode}"]
        trainer, steps = create_attached_trainer((stage, short_flags[stage]), *flags)
        monkeypatch.setattr(trainer, "_update", lambda: torch.zeros(()))
        trainer.step(steps[0], lr=0, progress=0)
        assert trainer.runtime.compile_failure is None
        return {name: x.grad for name, x in trainer.trainable_parameters.items()}

    # A GPU's fused attention adds its gradients with atomics, so two eager runs would differ too.
    with sdpa_kernel(SDPBackend.MATH) if HAS_GPU else nullcontext():
        eager, compiled = compute_gradients("never"), compute_gradients("always")
    for name, expected in eager.items():
        # This weight is used twice, and the sum of its two gradients may be rounded to bf16 or not.
        tolerance = 2**-8 if name.endswith("decoder.mlp.0.weight") else 1e-5
        assert (compiled[name] - expected).norm() <= tolerance * expected.norm(), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "flag"),
    [
        ("indicator", "--micro_batch_size=1"),
        ("fusion", "--micro_batch_size=1"),
        ("indicator", "--head.norm=batch"),
    ],
)
def test_two_compiled_ranks_match_one_eager_process(stage, flag, short_flags, tmp_path):
    # Wide enough for several of DDP's buckets, at which Dynamo splits the graph.
    width_flag = {"indicator": "--head.projector_width=2816", "fusion": "--dinosaur.mlp_width=2816"}[stage]
    arguments = [*short_flags[stage], *SGD, width_flag, flag, "--precision=fp32", "--eval_every=0"]
    command = [
        FAULT_INJECTION_SCRIPT,
        "traced",
        stage,
        *arguments,
        "--compile=always",
        f"--out={tmp_path}/two",
    ]
    (first_status, output), (second_status, _) = run_ranks(command, command)
    assert first_status == second_status == 0
    assert "DDP split a graph" in output
    assert json.loads((tmp_path / "two/tuning.json").read_text())["compiled"] is True
    assert_same_state(tmp_path / "two", train(stage, tmp_path / "one", *arguments), atol=1e-4)


def raise_compiler_error(*_):
    raise RuntimeError("the assembler is missing")


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["fw_compiler", "bw_compiler"])
def test_failed_compilation_falls_back_without_retry(phase, short_flags, caplog, monkeypatch, tmp_path):
    set_compiler_backend(
        aot_autograd(**{"fw_compiler": lambda graph, _: graph, phase: raise_compiler_error}), monkeypatch
    )
    caplog.set_level("INFO", "fg_dist")
    command = [
        *short_flags["indicator"],
        *SGD,
        "--checkpoint_every=1",
        "--keep_checkpoints=3",
        "--kernel=reference",
        "--eval_every=0",
    ]
    expected = train("indicator", tmp_path / "eager", *command)
    failed = train("indicator", tmp_path / "failed", *command, "--compile=always")
    assert caplog.text.count("Training without torch.compile") == 1
    assert "the assembler is missing" in caplog.text
    assert_same_state(failed, expected, atol=1e-3 if HAS_GPU else 1e-6)

    truncate_run(failed, 1)
    train("indicator", failed, *command)
    assert "Not compiling, since that failed previously in this run" in caplog.text


def test_model_error_is_not_a_compile_failure(monkeypatch):
    set_compiler_backend("eager", monkeypatch)
    compiled_runtime = runtime.Runtime(torch.device("cpu"), torch.float32, compiles=True)
    with pytest.raises(RuntimeError, match="must match the size"):
        compiled_runtime.run(lambda x: x + x[1:], torch.ones(3))
    assert compiled_runtime.compile_failure is None


def test_compile_workers_are_bounded(monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_COMPILE_THREADS", raising=False)
    for core_count, expected in [(64, 8), (2, 2)]:
        monkeypatch.setattr(runtime, "_count_cores", partial(int, core_count))
        with runtime.configure_compiler():
            assert torch._inductor.config.compile_threads == expected


@pytest.mark.parametrize("is_attention", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_kernel_selection_is_traced_as_a_constant(dynamic, is_attention, monkeypatch):
    module, keys = SlotAttention(16, 16, 16), torch.randn(2, 9, 16)
    monkeypatch.setattr(selection.KERNEL_SELECTOR, "selected", {})

    @torch.compile(backend="eager", fullgraph=True, dynamic=dynamic)
    def add_one_if_fused(keys):
        check = module.create_check(3, keys, is_guided=False) if is_attention else ClusteringCheck()
        return keys + (selection.KERNEL_SELECTOR.select_candidate(check, keys.device, len(keys)) == "triton")

    assert torch.equal(add_one_if_fused(keys), keys)  # No check can run within a graph.
    selection.KERNEL_SELECTOR.selected.update(
        dict.fromkeys([module.create_check(3, keys, is_guided=False), ClusteringCheck()], "triton")
    )
    torch.compiler.reset()
    assert torch.equal(add_one_if_fused(keys), keys + 1)
