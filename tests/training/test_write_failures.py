"""A write error during training exits with one line that names the file."""

import resource
import signal
from contextlib import contextmanager

import pytest
from helpers import assert_same_state, train

from fg_dist.engine.metric_logger import MetricLogger
from fg_dist.engine.trackers import TensorBoardTracker
from fg_dist.training.cache import samples

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@contextmanager
def limit_file_size(max_bytes):
    """Within the block, the kernel fails any write beyond `max_bytes`, as under `ulimit -f`."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("owner", "function_name", "expected_path"),
    [
        (MetricLogger, "log_scalars", "metrics.jsonl"),
        (TensorBoardTracker, "log_scalars", "tensorboard/events.out.tfevents"),
        (MetricLogger, "log_image", "tensorboard/events.out.tfevents"),
        (samples, "write_shard", "tokens/"),
    ],
)
def test_write_error_names_file_and_run_resumes(
    owner, function_name, expected_path, stage_flags, fusion_run, tmp_path, monkeypatch, run_failing_cli
):
    flags = [*stage_flags["fusion"], "--checkpoint_every=2", "--token_cache=always"]
    with monkeypatch.context() as patch:
        patch.setattr(owner, function_name, limit_file_size(10)(getattr(owner, function_name)))
        line = run_failing_cli("train", "fusion", *flags, "--out", tmp_path)
    assert "File too large" in line
    assert f"{tmp_path}/{expected_path}" in line
    assert_same_state(train("fusion", tmp_path, *flags), fusion_run, atol=1e-5)
