"""A background thread uploads batches to the GPU one step ahead."""

import threading
from queue import SimpleQueue

import pytest
import torch

from fg_dist.engine.cuda_graphs import CAPTURE_LOCK
from fg_dist.engine.upload import upload_ahead
from fg_dist.utils.errors import InputError

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")
TIMEOUT_SECONDS = 60


def generate_steps(count):
    for step in range(count):
        yield [{"index": torch.tensor([step, micro_batch])} for micro_batch in range(2)]


def to_device(batch):
    return {"index": batch["index"].to(CUDA, non_blocking=True)}


def test_upload_preserves_order(gpu):
    batches = [x["index"] for step in upload_ahead(generate_steps(3), to_device, CUDA) for x in step]
    assert all(x.is_cuda for x in batches)
    assert [x.tolist() for x in batches] == [
        [step, micro_batch] for step in range(3) for micro_batch in range(2)
    ]


def test_thread_prefetches_one_step(gpu):
    calls = SimpleQueue()

    def record_call(name):
        calls.put((name, threading.current_thread(), CAPTURE_LOCK._is_owned()))

    def load_steps():
        try:
            while True:
                record_call("load")
                yield [{}]
        finally:
            record_call("close")

    uploaded = upload_ahead(steps := load_steps(), lambda _: record_call("upload"), CUDA)
    next(uploaded)
    names, threads, lock_states = zip(*(calls.get(timeout=TIMEOUT_SECONDS) for _ in range(4)), strict=True)
    uploaded.close()

    assert (names, lock_states) == (("load", "upload") * 2, (False, True) * 2)
    assert [thread is threading.current_thread() for thread in threads] == [True, True, False, False]
    assert calls.get_nowait()[0] == "close" and next(steps, None) is None
    assert not threads[-1].is_alive()


@pytest.mark.parametrize("failing_step", [0, 2])
def test_error_is_raised_at_its_step(failing_step, gpu):
    def upload_or_fail(batch):
        if batch["index"][0] == failing_step:
            raise InputError("corrupt")
        return to_device(batch)

    uploaded = upload_ahead(steps := generate_steps(5), upload_or_fail, CUDA)
    for _ in range(failing_step):
        next(uploaded)
    with pytest.raises(InputError, match="corrupt"):
        next(uploaded)
    assert next(steps, None) is None
