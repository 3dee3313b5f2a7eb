"""The fused kernels against float64, on a GPU or else in Triton's interpreter."""

import copy
from functools import partial
from itertools import product

import pytest
import torch
from helpers import HAS_GPU, assert_same_state, load_metrics, train

from fg_dist import SlotAttention
from fg_dist.benchmarks import microbenchmarks
from fg_dist.benchmarks.measure import Options
from fg_dist.kernels import fused_attend, fused_iterate, launch_config, reference
from fg_dist.profiling.operations import OperationRecorder

pytestmark = [pytest.mark.gpu, pytest.mark.runs_kernels, pytest.mark.slow]

DEVICE = "cuda" if HAS_GPU else "cpu"
# The maximum error, relative to the magnitude of the expected values.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
# The minimum, both sides of the boundary between the two tile sizes, and the maximum.
SLOT_COUNTS = range(2, launch_config.MAX_SLOTS + 1) if HAS_GPU else [2, 16, 17, launch_config.MAX_SLOTS]


def parametrize_shapes(dtypes_by_shape):
    """Run each shape in every dtype on a GPU, and in the listed dtypes in the slow interpreter."""
    cases = [
        (x, dtype) for x, dtypes in dtypes_by_shape.items() for dtype in (TOLERANCES if HAS_GPU else dtypes)
    ]
    return pytest.mark.parametrize(("sizes", "dtype"), cases, ids=str)


def create_inputs(batch_size, num_tokens, num_slots, width, dtype):
    """Return queries, keys and values."""
    torch.manual_seed(0)
    row_counts = (num_slots, num_tokens, num_tokens)
    return [torch.randn(batch_size, count, width, device=DEVICE).to(dtype) for count in row_counts]


def run_attend(attend, inputs, loss_weights):
    """Return the outputs of `attend`, followed by the gradients of its inputs."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = attend(*inputs, 1e-8)
    loss = sum(
        (x * weight).sum() for x, weight in zip(outputs, loss_weights, strict=True) if weight is not None
    )
    return [*outputs, *torch.autograd.grad(loss, inputs, materialize_grads=True)]


def assert_attend_matches_float64(inputs, outputs_in_loss=(True, True)):
    queries, keys, _ = inputs
    output_sizes = [queries.shape, (*keys.shape[:2], queries.shape[1])]
    loss_weights = [
        torch.randn(size).to(queries) if is_used else None
        for size, is_used in zip(output_sizes, outputs_in_loss, strict=True)
    ]
    for name, actual, expected in zip(
        ["updates", "attention", "d_queries", "d_keys", "d_values"],
        run_attend(fused_attend.attend, inputs, loss_weights),
        run_attend(reference.attend, [x.double() for x in inputs], loss_weights),
        strict=True,
    ):
        assert (actual - expected).abs().max() <= TOLERANCES[queries.dtype] * expected.abs().max(), name


@pytest.mark.parametrize("num_slots", SLOT_COUNTS)
def test_attend_slot_counts(num_slots):
    assert_attend_matches_float64(create_inputs(2, 37, num_slots, 24, torch.float32))


@parametrize_shapes(
    {
        (2, 196, 7, 256): [torch.bfloat16],
        (3, 196, 2, 256): [torch.float16],
        (1, 784, 11, 128): [torch.bfloat16],
        (2, 65, 24, 192): [torch.float32],
        (2, 5, 3, 7): TOLERANCES,
    }
)
def test_attend_shapes(sizes, dtype):
    assert_attend_matches_float64(create_inputs(*sizes, dtype))


@parametrize_shapes({(2, 390, 4, 36): [torch.float16]})
def test_attend_splits_tokens_between_programs(sizes, dtype):
    assert [launch_config.count_parts(*x) for x in [(2, 1024), (64, 1024), (128, 1024), (2, 196)]] == [
        8,
        2,
        1,
        1,
    ]
    queries, keys, values = create_inputs(*sizes, dtype)
    keys[:, :130, 0], queries[:, 1, 0] = 6, -50  # Slot 1 is empty in the first of the three parts.
    assert_attend_matches_float64([queries, keys, values])


@pytest.mark.parametrize("outputs_in_loss", [(True, False), (False, True)])
def test_attend_with_one_unused_output(outputs_in_loss):
    assert_attend_matches_float64(create_inputs(2, 50, 5, 40, torch.float32), outputs_in_loss)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("distance", [20, 500])
def test_attend_with_empty_slot(dtype, distance):
    queries, keys, values = create_inputs(2, 50, 4, 36, dtype)
    keys[..., 0], queries[:, 1], queries[:, 1, 0] = 6, 0, -distance
    assert fused_attend.attend(queries, keys, values, 1e-8)[1][..., 1].max() < 1e-7
    assert_attend_matches_float64([queries, keys, values])


def test_attend_with_strided_inputs():
    queries, keys, values = create_inputs(2, 30, 3, 20, torch.float32)
    assert_attend_matches_float64([queries[:1].expand(2, -1, -1), keys.mT.contiguous().mT, values])


def test_attend_passes_opcheck():
    inputs = [x.requires_grad_() for x in create_inputs(2, 20, 3, 16, torch.float32)]
    assert set(torch.library.opcheck(fused_attend.attend_op, (*inputs, 1e-8)).values()) == {"SUCCESS"}


def create_module_case(batch_size, num_tokens, num_slots, width, hidden_width=40, **options):
    """Return a module, and its tokens, initial slots and the loss weights of its two outputs."""
    torch.manual_seed(0)
    module = SlotAttention(width, width, hidden_width, **options).to(DEVICE)
    for parameter in module.parameters():
        if parameter.ndim == 1:  # A zero bias or a unit gain would hide an error.
            parameter.data += 0.2 * torch.randn_like(parameter)
    if hidden_width > 100:  # Rounding would switch a few of so many ReLUs, so move their inputs away from 0.
        module.mlp[0].bias.data = 5 * module.mlp[0].bias.sign()
    sizes = [(num_tokens, width), (num_slots, width), (num_slots, width), (num_tokens, num_slots)]
    return module, [torch.randn(batch_size, *size, device=DEVICE) for size in sizes]


def run_module(module, tensors, kernel, dtype=torch.float32, forward=None):
    """Return the slots, the attention and all gradients, by name."""
    module.kernel = kernel
    tokens, initial_slots, *loss_weights = (x.to(module.to_keys.weight.dtype) for x in tensors)
    leaves = {"tokens": tokens, "initial_slots": initial_slots}
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    with torch.autocast(DEVICE, dtype, dtype != torch.float32):
        slots, attention, _ = (module if forward is None else forward)(*leaves.values())
    leaves |= dict(module.named_parameters())
    del leaves["norm_slots.bias"]  # It shifts all slots' logits equally, so its gradient is rounding error.
    loss = (slots * loss_weights[0]).sum() + (attention * loss_weights[1]).sum()
    gradients = dict(zip(leaves, torch.autograd.grad(loss, [*leaves.values()]), strict=True))
    return {"slots": slots.detach(), "attention": attention.detach(), **gradients}


def assert_module_matches_float64(module, tensors, kernel="triton", dtype=torch.float32, forward=None):
    expected = run_module(copy.deepcopy(module).double(), tensors, "reference")
    for name, actual in run_module(module, tensors, kernel, dtype, forward).items():
        assert (actual - expected[name]).norm() <= TOLERANCES[dtype] * expected[name].norm(), name


@pytest.mark.parametrize(
    ("num_iterations", "update", "shortcut"), [*product([1, 3], ["gru", "add"], [False, True])]
)
def test_iterate_variants(num_iterations, update, shortcut):
    options = {"num_iterations": num_iterations, "update": update, "shortcut": shortcut}
    assert_module_matches_float64(*create_module_case(2, 19, 3, 20, **options))


def test_iterate_uses_epsilon_of_norms():
    module, tensors = create_module_case(2, 19, 3, 20, num_iterations=1)
    module.norm_slots.eps = module.norm_mlp.eps = 0.1
    assert_module_matches_float64(module, tensors)


@parametrize_shapes(
    {
        (196, 7, 256, 1024, "gru"): [torch.bfloat16],
        (196, 2, 256, 1024, "add"): [torch.float16],
        (784, 11, 128, 512, "gru"): [torch.float16],
        (5, 24, 7, 9, "gru"): TOLERANCES,
        (5, launch_config.MAX_SLOTS, 7, 9, "gru"): [torch.float32],
    }
)
def test_iterate_shapes(sizes, dtype):
    # A GPU runs enough programs to expose a race, which would take minutes in the interpreter.
    batch_size, num_iterations = (256, 3) if HAS_GPU else (1, 1)
    *sizes, update = sizes
    case = create_module_case(batch_size, *sizes, update=update, num_iterations=num_iterations)
    assert_module_matches_float64(*case, dtype=dtype)


@pytest.mark.parametrize(("batch_size", "num_slots", "group_size"), [(16, 2, 8), (6, 5, 3), (5, 2, 1)])
def test_iterate_keeps_grouped_images_independent(batch_size, num_slots, group_size, monkeypatch):
    monkeypatch.setattr(launch_config, "MIN_PROGRAMS", 2)
    module, tensors = create_module_case(batch_size, 11, num_slots, 16, 16, num_iterations=2)
    assert group_size == launch_config.LaunchConfig.create(num_slots, tensors[0], group=True).G
    assert_module_matches_float64(module, tensors)


def test_iterate_passes_opcheck():
    weights = [0.1 * torch.randn(size, device=DEVICE) for size in [(7 * 16 + 2 * 24, 16), (11 * 16 + 24,)]]
    inputs = [x.requires_grad_() for x in (*create_inputs(2, 9, 3, 16, torch.float32), *weights)]
    outcomes = torch.library.opcheck(fused_iterate.iterate_op, (*inputs, 24, True, 1, False, 1e-8, 1e-5))
    assert set(outcomes.values()) == {"SUCCESS"}


def create_typical_case():
    return (
        create_module_case(256, 196, 7, 256)
        if HAS_GPU
        else create_module_case(1, 19, 3, 20, num_iterations=2)
    )


@pytest.mark.parametrize("kernel", ["triton", "triton_step"])
def test_module_compiles_as_one_graph_under_autocast(kernel):
    module, tensors = create_typical_case()
    compiled = torch.compile(module, backend="inductor" if HAS_GPU else "aot_eager", fullgraph=True)
    assert_module_matches_float64(module, tensors, kernel, torch.float16, compiled)


@pytest.mark.parametrize("kernel", ["triton", "triton_step"])
def test_kernel_is_deterministic(kernel):
    module, tensors = create_typical_case()
    first, second = (run_module(module, tensors, kernel, torch.float16) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("kernel", ["triton", "triton_step"])
def test_cuda_graph_replays_on_new_inputs(kernel):
    module, tensors = create_module_case(64, 196, 7, 256)
    with torch.cuda.stream(torch.cuda.Stream()):
        run_module(module, tensors, kernel, torch.float16)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run_module(module, tensors, kernel, torch.float16)
    tensors[0].normal_()
    graph.replay()
    torch.testing.assert_close(replayed, run_module(module, tensors, kernel, torch.float16))


def list_launches(module, tensors, kernel):
    with OperationRecorder() as operations:
        run_module(module, tensors, kernel)
    return operations.launched


def test_fused_kernels_reduce_launches():
    case = create_module_case(1, 9, 3, 16, 16)
    fused, per_step, unfused = (list_launches(*case, x) for x in ("triton", "triton_step", "reference"))
    assert [name for name in fused if "fg_dist" in name] == ["fg_dist::iterate", "fg_dist::iterate_backward"]
    assert len(fused) < len(unfused) / 5 < len(per_step) < len(unfused)


@pytest.mark.parametrize(
    ("num_slots", "width", "is_supported"), [(7, 16, True), (33, 16, False), (7, 264, False)]
)
def test_unsupported_shapes_use_reference(num_slots, width, is_supported):
    case = create_module_case(1, 9, num_slots, width, num_iterations=1)
    assert ("fg_dist::iterate" in list_launches(*case, "triton")) == is_supported
    if not (HAS_GPU and is_supported):
        assert not [name for name in list_launches(*case, "auto") if "fg_dist" in name]


def test_kernel_benchmark_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(microbenchmarks, "KERNEL_CALL_COUNT", 1)
    if not HAS_GPU:
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    timings = microbenchmarks.benchmark_kernel(
        2 if HAS_GPU else 1, 9, 3, 16, "gru", Options(tmp_path, None, 1, {})
    )
    assert len(timings) == (8 if HAS_GPU else 4)
    assert all(x["median"] > 0 and x["gflop_per_image"] > 0 for x in timings.values())


@pytest.mark.parametrize("stage", ["indicator", "fusion"])
def test_training_step_matches_reference(stage, stage_flags, monkeypatch, tmp_path):
    # Adam would amplify a gradient of ±1e-9 to a full step in either direction.
    flags = [*stage_flags[stage], "--steps=1", "--batch_size=2", "--optimizer.name=sgd", "--optimizer.lr=0.1"]
    # The interpreter is slow, so keep the slots small and skip most inference.
    section = {"indicator": "head", "fusion": "dinosaur"}[stage]
    flags += [f"--{section}.{x}" for x in ("slot_width=16", "slot_hidden_width=16", "num_iterations=1")]
    flags += ["--eval_every=0", *(["--mode=none"] if stage == "fusion" else [])]
    monkeypatch.setattr("fg_dist.training.evaluator.FINAL_PROBE_COUNT", 2)
    with OperationRecorder() as operations:
        actual = train(stage, tmp_path / "fused", *flags, "--kernel=triton")
    assert operations.launched.count("fg_dist::iterate_backward") == 1
    expected = train(stage, tmp_path / "reference", *flags, "--kernel=reference")
    assert load_metrics(actual)[0]["loss"] == pytest.approx(load_metrics(expected)[0]["loss"], 1e-5)
    assert_same_state(actual, expected, atol=1e-5)
