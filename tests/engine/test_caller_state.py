"""A library call leaves the state of the calling process unchanged."""

import logging
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from helpers import assert_same_state, build_launch_command, get_engine_flags, run_process
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch.utils.data._utils.collate import default_collate_fn_map

import fg_dist
from fg_dist.engine.distributed import AccelerateState
from fg_dist.models.extra_loss import ExtraLoss
from fg_dist.utils import allocator
from fg_dist.utils.precision import disable_tf32_convolutions
from fg_dist.utils.seeding import PrivateGenerator

SINGLETONS = (PartialState, AcceleratorState, GradientState)


@pytest.fixture
def overrides(tiny_flags):
    """The keyword arguments of a two-step indicator run."""
    flags = dict(flag.removeprefix("--").split("=", 1) for flag in tiny_flags["indicator"])
    return flags | {"steps": 2, "batch_size": 4, "eval_every": 0}


@pytest.fixture
def mallopt(monkeypatch):
    monkeypatch.setattr(allocator, "ctypes", ctypes := Mock())
    return ctypes.CDLL.return_value.mallopt


def get_process_state():
    loggers = [logging.getLogger(name) for name in ("", "fg_dist", "data_shards")]
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": repr(np.random.get_state()),
        "random": random.getstate(),
        "accelerate": [dict(singleton._shared_state) for singleton in SINGLETONS],
        "thread_count": torch.get_num_threads(),
        "loggers": [(logger.level, list(logger.handlers)) for logger in loggers],
        "environment": dict(os.environ),
        "signals": [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "compiler": (autograd_config.backward_pass_autocast, inductor_config.compile_threads),
    }


@pytest.mark.parametrize("call", [fg_dist.train, fg_dist.estimate])
def test_call_preserves_process_state(call, overrides, mallopt, monkeypatch, tmp_path):
    monkeypatch.setattr(logging.getLogger("fg_dist"), "propagate", False)  # As without pytest's handlers.
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    with AccelerateState({}).activate():
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        expected, threads = get_process_state(), set(threading.enumerate())
        call("indicator", **overrides, threads=torch.get_num_threads() + 1, out=tmp_path / "run")
        assert get_process_state() == expected
        assert set(threading.enumerate()) <= threads  # An idle pool of a previous test may exit meanwhile.
        assert (accelerator.mixed_precision, accelerator.gradient_accumulation_steps) == ("bf16", 4)
    mallopt.assert_not_called()


def test_caller_can_create_accelerator_after_training(overrides, tmp_path):
    with AccelerateState({}).activate():
        fg_dist.train("indicator", **overrides, out=tmp_path)
        assert [singleton._shared_state for singleton in SINGLETONS] == [{}, {}, {}]
        assert Accelerator(cpu=True, mixed_precision="bf16").mixed_precision == "bf16"


@pytest.mark.gpu
@pytest.mark.parametrize("precisions", [("tf32", "tf32"), ("ieee", "tf32"), ("tf32", "ieee")])
def test_overlapping_calls_restore_cudnn_precision(precisions, gpu, request):
    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", True))
    layers = (torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
    for layer, precision in zip(layers, precisions, strict=True):
        layer.fp32_precision = precision
    first, second = disable_tf32_convolutions(), disable_tf32_convolutions()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert layers[0].fp32_precision != "tf32"
    second.__exit__(None, None, None)
    assert tuple(layer.fp32_precision for layer in layers) == precisions


def test_import_registers_no_collate_function():
    assert not [
        type_ for type_ in default_collate_fn_map if getattr(type_, "__module__", "").startswith("fg_")
    ]


def test_command_tunes_allocator(run_cli, tiny_flags, mallopt, tmp_path):
    run_cli(
        "train", "indicator", *tiny_flags["indicator"], "--steps=1", "--eval_every=0", f"--out={tmp_path}"
    )
    assert mallopt.called != torch.cuda.is_available()


def test_weights_do_not_depend_on_draws_of_another_thread(overrides, tmp_path):
    with torch.no_grad():
        fg_dist.train("indicator", **overrides, out=tmp_path / "expected")
    torch.manual_seed(7)
    with ThreadPoolExecutor(1) as pool:
        future, draws = pool.submit(fg_dist.train, "indicator", **overrides, out=tmp_path / "actual"), []
        while not future.done():
            draws.append(torch.rand(()).item())
            threading.Event().wait(0.001)
        future.result()
    assert_same_state(tmp_path / "actual", tmp_path / "expected")
    generator = torch.Generator().manual_seed(7)
    assert draws == [torch.rand((), generator=generator).item() for _ in draws]


def test_plugin_that_draws_from_global_generator_is_seeded(overrides, tmp_path):
    class NoisyLoss(ExtraLoss):
        def forward(self, inputs):
            return (inputs.slots * torch.randn_like(inputs.slots)).mean()

    for seed in (1, 2):
        expected = torch.manual_seed(seed).get_state()
        fg_dist.train("indicator", **overrides, extra_loss=NoisyLoss, out=tmp_path / str(seed))
        assert torch.equal(torch.get_rng_state(), expected)
    assert_same_state(tmp_path / "1", tmp_path / "2")


def test_training_within_autocast_is_rejected(overrides, tmp_path):
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.autocast(device_type), pytest.raises(fg_dist.InputError, match="set `precision`"):
        fg_dist.train("indicator", **overrides, out=tmp_path)


@given(st.integers(0, 2**32 - 1))
def test_private_generator_draws_like_manual_seed(seed):
    def draw_tensors():
        layers = nn.Sequential(nn.Linear(3, 5), nn.Embedding(4, 20), nn.GRUCell(2, 2))
        initialized = [
            initialize(torch.empty(5, 7)) for initialize in (nn.init.trunc_normal_, nn.init.orthogonal_)
        ]
        factories = [torch.randn(3), torch.rand(2), torch.randint(2, 9, (4,)), torch.randperm(6)]
        return [*layers.parameters(), *initialized, *factories, torch.randn_like(factories[0])]

    torch.manual_seed(seed)
    expected, global_state = draw_tensors(), torch.get_rng_state()
    with PrivateGenerator(seed):
        torch.testing.assert_close(draw_tensors(), expected, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), global_state)


@pytest.mark.slow
def test_repeated_training_under_launcher_reuses_process_group(overrides, tmp_path):
    """One rank is late for each call, and the second call fails on all ranks."""
    (script := tmp_path / "script.py").write_text(f"""
import os, time, torch, fg_dist
from fg_dist.engine import watchdog

watchdog.GRACE_SECONDS, groups = 0, []
for index in range(3):
    time.sleep(int(os.environ["RANK"]))
    overrides = {overrides!r} | ({{"data.train": "missing"}} if index == 1 else {{}})
    try:
        fg_dist.train("indicator", **overrides, out=f"{tmp_path}/{{index}}")
    except fg_dist.InputError:
        assert index == 1
    groups.append(torch.distributed.group.WORLD)
assert groups[0] is groups[1] is groups[2] is not None
""")
    *launcher, _ = build_launch_command("indicator", launcher=get_engine_flags("ddp"))
    run_process([*launcher, script])
    assert_same_state(tmp_path / "2", tmp_path / "0")
