"""W&B offline and MLflow with a local store, as `--log_with` uses them."""

import os
import signal
import sys
import threading

import pytest
import yaml
from helpers import assert_same_state, load_results, train, truncate_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fg_dist.engine.metric_logger import MetricLogger
from fg_dist.engine.preemption import Stopped
from fg_dist.utils.errors import InputError


@pytest.fixture
def offline_trackers(tmp_path, monkeypatch):
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CACHE_DIR": tmp_path / "cache",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        # The default store, SQLite, takes 3 s more to create and is not part of mlflow-skinny.
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def after_step(monkeypatch):
    """Maps a step to a function that is called once, after that step's scalars are logged."""
    callbacks, log_scalars = {}, MetricLogger.log_scalars

    def log_and_call(self, step, values):
        log_scalars(self, step, values)
        callbacks.pop(step, lambda: None)()

    monkeypatch.setattr(MetricLogger, "log_scalars", log_and_call)
    monkeypatch.setattr("fg_dist.engine.preemption.VOTE_STEPS", 1)  # A signal then stops the next step.
    return callbacks


def read_wandb_records(path):
    """Parse a `.wandb` file: a LevelDB log of 32 KiB blocks, after a 7-byte file header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, records, payload, offset = path.read_bytes(), [], b"", 7
    while offset < len(content):
        if (remaining := -offset % 32768) < 7:
            offset += remaining
        length, chunk_type = int.from_bytes(content[offset + 4 : offset + 6], "little"), content[offset + 6]
        payload += content[offset + 7 : (offset := offset + 7 + length)]
        if chunk_type in (1, 4):  # A full record, or the last chunk of one.
            records.append(Record.FromString(payload))
            payload = b""
    return records


def get_wandb_status(records):
    [exit_code] = [x.exit.exit_code for x in records if x.HasField("exit")]
    return exit_code, any(x.HasField("preempting") for x in records)


def get_process_state():
    return dict(os.environ), sys.exit, sys.excepthook, [x for x in threading.enumerate() if "wandb" in x.name]


@pytest.mark.slow
def test_resumed_jobs_share_one_tracker_run(offline_trackers, after_step, tiny_flags, shards, tmp_path):
    from mlflow import MlflowClient

    run, client = tmp_path / "run", MlflowClient()
    flags = [*tiny_flags["indicator"], "--log_with=wandb,mlflow", f"--data.val={shards / 'val'}"]
    flags += ["--eval_every=5", "--eval_images=2", "--checkpoint_every=2"]

    def get_mlflow_run():
        [mlflow_run] = client.search_runs([client.get_experiment_by_name("fg-dist").experiment_id])
        return mlflow_run

    def get_status():
        records = read_wandb_records(next((run / "wandb/latest-run").glob("*.wandb")))
        return get_mlflow_run().info.status, *get_wandb_status(records)

    after_step[3] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        train("indicator", run, *flags)
    assert get_status() == ("FAILED", 1, False)

    after_step[3] = lambda: signal.raise_signal(signal.SIGTERM)
    with pytest.raises(Stopped):
        train("indicator", run, *flags)
    assert get_status() == ("KILLED", os.EX_TEMPFAIL, True)

    statuses, state = [], get_process_state()
    after_step[5] = lambda: statuses.append(get_mlflow_run().info.status)
    train("indicator", run, *flags, "--keep_checkpoints=3")
    assert statuses == ["RUNNING"]
    assert get_status() == ("FINISHED", 0, False)
    assert get_process_state() == state
    assert "WANDB_SERVICE" not in os.environ

    logged_run = get_mlflow_run()
    assert logged_run.info.run_name == f"{tmp_path.name}/run"
    assert logged_run.data.params["batch_size"] == "8"
    assert "val/mbo_i" in logged_run.data.metrics
    history = client.get_metric_history(logged_run.info.run_id, "train/loss")
    assert [x.step for x in history] == [1, 2, 3, 4, 5]

    files = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert len({x.name for x in files}) == 1
    content = b"".join(x.read_bytes() for x in files)
    for fragment in (
        "val/mbo_i",
        "train/grad_norm",
        "train/pixel",
        "optimizer.lr",
        load_results(run)["version"],
    ):
        assert fragment.encode() in content
    assert list(run.glob("wandb/offline-run-*/files/media/images/masks*"))

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [x.step for x in events.Scalars("train/loss")] == [1, 2, 3, 4, 5]
    assert [x.step for x in events.Images("masks")] == [2, 5]


@pytest.mark.slow
def test_callers_active_runs_are_untouched(offline_trackers, tiny_flags, tmp_path, request):
    import mlflow
    import wandb

    request.addfinalizer(wandb.teardown)
    with wandb.init(dir=tmp_path) as wandb_run, mlflow.start_run() as mlflow_run:
        train("indicator", tmp_path / "run", *tiny_flags["indicator"], "--steps=1", "--log_with=wandb,mlflow")
        assert wandb.run is wandb_run
        assert not dict(wandb_run.config)
        wandb_run.log({"user_metric": 1})
        assert mlflow.active_run() is mlflow_run
        stored = mlflow.get_run(mlflow_run.info.run_id)
        assert (stored.info.status, stored.data.params, stored.data.metrics) == ("RUNNING", {}, {})
    [path] = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert get_wandb_status(read_wandb_records(path)) == (0, False)


def test_tracker_start_failure_raises_input_error(offline_trackers, tiny_flags, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "false")
    with pytest.raises(InputError, match="log_with mlflow failed: The filesystem tracking backend"):
        train("indicator", tmp_path / "run", *tiny_flags["indicator"], "--log_with=mlflow")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mlflow", "mlflow needs its package: pip install mlflow"),
        ("dvclive", "no longer supports dvclive; expected wandb, mlflow"),
        ("neptune", "must be 'wandb' or 'mlflow'"),
    ],
)
def test_unavailable_tracker_is_rejected_before_any_write(name, message, tiny_flags, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(InputError, match=f"log_with {message}"):
        train("indicator", tmp_path / "run", *tiny_flags["indicator"], f"--log_with=wandb,{name}")
    assert not (tmp_path / "run").exists()


def test_run_with_removed_tracker_resumes(tiny_flags, indicator_run, tmp_path, run_cli, caplog):
    run = train("indicator", tmp_path / "run", *tiny_flags["indicator"], "--checkpoint_every=3")
    config = yaml.safe_load((path := run / "config.yaml").read_text())
    path.write_text(yaml.safe_dump(config | {"log_with": ["tensorboard", "aim"]}))
    truncate_run(run, 3)
    train("indicator", run, f"--config={path}")
    assert "no longer supports aim" in caplog.text
    assert_same_state(run, indicator_run)
    run_cli("report", run, "--out", tmp_path / "report")


def test_crash_after_last_step_is_recorded_as_failure(offline_trackers, tiny_flags, monkeypatch, tmp_path):
    from mlflow import MlflowClient

    monkeypatch.setattr("fg_dist.training.run.StageRun.export_model", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("indicator", tmp_path / "run", *tiny_flags["indicator"], "--steps=1", "--log_with=mlflow")
    [run] = MlflowClient().search_runs([MlflowClient().get_experiment_by_name("fg-dist").experiment_id])
    assert run.info.status == "FAILED"
