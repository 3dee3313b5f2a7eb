"""Inference leaves the global state of the calling process unchanged."""

import gc
import json
import logging
import random
import sys
import threading

import numpy as np
import pytest
import torch
from helpers import create_noise_image, run_process

import fg_dist
from fg_dist.models.hosts.dinosaur import Dinosaur


def get_process_state():
    loggers = [logging.root, logging.getLogger("fg_dist")]
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": np.random.get_bit_generator().state["state"]["key"].tolist(),
        "numpy_position": np.random.get_bit_generator().state["state"]["pos"],
        "python": random.getstate(),
        "thread_count": torch.get_num_threads(),
        "grad": torch.is_grad_enabled(),
        "gc": (gc.isenabled(), gc.get_threshold()),
        "logging": [(logger.level, list(logger.handlers)) for logger in loggers],
        "tf32": (torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision),
    }


CALLS = {
    "load": lambda model, _: fg_dist.load(model),
    "resize": lambda model, _: fg_dist.load(model, num_slots=3),
    "checkpoint": lambda model, _: fg_dist.load(max(model.glob("checkpoints/step-*"))),
    "segment": lambda model, _: fg_dist.load(model).segment(create_noise_image(20, 30), refine="regions"),
    "evaluate": fg_dist.evaluate,
    "slot_features": fg_dist.slot_features,
}


@pytest.mark.parametrize("name", CALLS)
def test_call_preserves_process_state(name, fusion_run, small_val):
    expected = get_process_state()
    CALLS[name](fusion_run, small_val)
    assert get_process_state() == expected


def test_model_construction_does_not_affect_other_threads(fusion_run, monkeypatch):
    initialize, random_values, errors = Dinosaur.__init__, [], []

    def use_torch():
        random_values.append(torch.rand(1).item())
        try:
            [torch.nn.Linear(1, 1, device="meta") for _ in range(500)]
        except fg_dist.InputError as error:
            errors.append(error)

    def initialize_beside_thread(*arguments):
        initialize(*arguments)
        (thread := threading.Thread(target=use_torch)).start()
        thread.join()

    monkeypatch.setattr(Dinosaur, "__init__", initialize_beside_thread)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        fg_dist.load(fusion_run, num_slots=3)
        use_torch()
    generator = torch.Generator().manual_seed(0)
    assert len(random_values) > 2 and random_values == [
        torch.rand(1, generator=generator).item() for _ in random_values
    ]
    assert not errors


FIRST_CALL_SCRIPT = """
import json, random, sys, fg_dist
state = random.getstate()
fg_dist.evaluate(*sys.argv[1:])
print(json.dumps({"is_unchanged": random.getstate() == state, "has_accelerate": "accelerate" in sys.modules}))
"""


@pytest.mark.slow
def test_deferred_imports_preserve_random_state(fusion_run, small_val):
    output = run_process([sys.executable, "-c", FIRST_CALL_SCRIPT, fusion_run, small_val], fork=False).stdout
    assert json.loads(output) == {"is_unchanged": True, "has_accelerate": False}
