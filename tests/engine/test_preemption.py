"""Real signals, kills and full disks lose no saved step and leave no process running."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from helpers import (
    FAULT_INJECTION_SCRIPT,
    ROOT,
    TRAINER_SCRIPT,
    assert_same_state,
    build_launch_command,
    find_processes,
    get_engine_flags,
    get_rank_environments,
    list_saved_steps,
    load_last_state,
    load_metrics,
    run_process,
    run_ranks,
    start_process,
    train,
    wait_until,
)

pytestmark = pytest.mark.slow


def read_logged_values(run_directory, key):
    return [row[key] for row in load_metrics(run_directory)]


@pytest.mark.parametrize("stage", ["indicator", "fusion"])
def test_killed_run_resumes_bit_for_bit(stage, stage_flags, shards, tmp_path):
    # An epoch has five steps.
    flags = [*stage_flags[stage], "--steps=18", "--batch_size=4", "--checkpoint_every=5", "--workers=2"]
    killed = tmp_path / "killed"
    killed_flags = [
        *flags,
        f"--data.val={shards / 'val'}",
        "--eval_every=8",
        "--eval_images=2",
        f"--out={killed}",
    ]

    with start_process(
        [sys.executable, FAULT_INJECTION_SCRIPT, "kill_during_validation", stage, *killed_flags]
    ) as process:
        assert process.wait(300) == -signal.SIGKILL
    with start_process(
        [sys.executable, FAULT_INJECTION_SCRIPT, "block_during_save", stage, *killed_flags]
    ) as process:
        wait_until(lambda: "Blocked before the rename" in process.output())
        process.kill()  # This kills only the trainer. Its workers must exit by themselves.
        assert process.wait() == -signal.SIGKILL
        wait_until(lambda: not find_processes(str(killed)), 30)
        assert "Resuming after step 5" in process.output()
    log = run_process([sys.executable, ROOT / f"launch/{stage}.py", *killed_flags]).stderr
    assert f"ended while it was writing {killed}/checkpoints/step-000000015" in log
    assert "Resuming after step 10" in log

    uninterrupted = train(stage, tmp_path / "uninterrupted", *flags)
    assert_same_state(killed, uninterrupted)
    assert read_logged_values(killed, "step") == list(range(1, 19))
    assert read_logged_values(killed, "loss") == read_logged_values(uninterrupted, "loss")
    assert len(list((killed / "checkpoints").iterdir())) == 3
    assert [row["step"] for row in load_metrics(killed) if "val/mbo_i" in row] == [8, 16, 18]


@pytest.fixture
def long_run_flags(tiny_flags, tmp_path):
    """The flags of a run in `tmp_path` that neither finishes nor saves unless it is stopped."""
    flags = ["--steps=100000", "--checkpoint_every=100000", "--batch_size=4", f"--out={tmp_path}"]
    return [*tiny_flags["indicator"], *flags]


def assert_stopped_with_checkpoint(process, run_directory):
    process.wait(120)
    wait_until(lambda: not find_processes(str(run_directory)), 60)
    step = load_metrics(run_directory)[-1]["step"]
    assert list_saved_steps(run_directory) == [step]
    assert f"Stopped on request, with step {step} saved" in process.output()
    assert not (run_directory / "results.json").exists()


def test_sigterm_to_process_group_saves_without_orphans(long_run_flags, tmp_path):
    with start_process([sys.executable, TRAINER_SCRIPT, *long_run_flags, "--workers=2"]) as process:
        wait_until(lambda: load_metrics(tmp_path))
        assert len(find_processes(str(tmp_path))) == 3
        os.killpg(process.pid, signal.SIGTERM)
        assert_stopped_with_checkpoint(process, tmp_path)
        assert process.returncode == os.EX_TEMPFAIL
        assert "Traceback" not in process.output()


def test_signal_to_one_rank_saves_all_ranks(long_run_flags, tmp_path, tmp_path_factory):
    """Each attempt resumes the previous one, as a requeued job does."""
    command = [sys.executable, TRAINER_SCRIPT, *long_run_flags, "--threads=1"]

    def stop_attempt(rank, signal_number):
        stop_file, step_count = tmp_path_factory.mktemp("job") / "stop", len(load_metrics(tmp_path))
        with ExitStack() as stack:
            environments = get_rank_environments(2, FG_DIST_STOP_FILE=str(stop_file))
            processes = [stack.enter_context(start_process(command, **x)) for x in environments]
            wait_until(lambda: len(load_metrics(tmp_path)) > step_count)
            processes[rank].send_signal(signal_number)
            assert [process.wait(120) for process in processes] == [0, 0]
            assert not any("Traceback" in process.output() for process in processes)
        step = list_saved_steps(tmp_path)[-1]
        assert stop_file.read_text() == f"step {step}\n"
        assert read_logged_values(tmp_path, "step") == list(range(1, step + 1))

    stop_attempt(1, signal.SIGTERM)
    stop_attempt(0, signal.SIGUSR1)
    stop_attempt(1, signal.SIGUSR2)


def test_orphaned_ranks_save_and_exit(long_run_flags, tmp_path):
    command = build_launch_command(
        "indicator", *long_run_flags, "--workers=1", launcher=get_engine_flags("zero2")
    )
    with start_process(command) as launcher:
        wait_until(lambda: load_metrics(tmp_path))
        launcher.send_signal(signal.SIGUSR1)
        assert_stopped_with_checkpoint(launcher, tmp_path)


@pytest.mark.parametrize("use_deepspeed", ["false", "true"])
def test_nan_on_one_rank_stops_all_before_saving(use_deepspeed, tiny_flags, tmp_path):
    flags = [*tiny_flags["indicator"], "--checkpoint_every=1", "--log_every=99", f"--out={tmp_path}"]
    command = [FAULT_INJECTION_SCRIPT, "nan_loss", "indicator", *flags]
    for status, output in run_ranks(command, command, ACCELERATE_USE_DEEPSPEED=use_deepspeed):
        assert status == 2
        assert "not finite at step 3" in output
    assert list_saved_steps(tmp_path) == [1, 2]
    assert all(x.isfinite().all() for x in load_last_state(tmp_path).values())


@pytest.fixture
def tmpfs(tmp_path):
    """The mount point of a new tmpfs."""
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_run_resumes_after_full_disk(tmpfs, tiny_flags, indicator_run):
    frozen_bytes, step_bytes = (x.stat().st_size for x in sorted((indicator_run / "checkpoints").iterdir()))

    def resize_disk(byte_count):
        subprocess.run(["mount", "-o", f"remount,size={byte_count}", tmpfs], check=True)

    def run_until_disk_is_full(*flags):
        command = [TRAINER_SCRIPT, *tiny_flags["indicator"], *flags, f"--out={tmpfs}"]
        for status, output in run_ranks(command, command):
            assert status == 2
            assert "No space left on device" in output.splitlines()[-1]
        assert sorted(x.stem for x in (tmpfs / "checkpoints").iterdir()) == ["frozen", "step-000000002"]
        return output

    resize_disk(frozen_bytes + int(1.5 * step_bytes))
    assert "step-000000004" in run_until_disk_is_full("--checkpoint_every=2")
    resize_disk(sum(path.stat().st_blocks * 512 for path in tmpfs.rglob("*")))
    assert "cannot write the logs" in run_until_disk_is_full("--checkpoint_every=3")
    resize_disk(2 * frozen_bytes + 5 * step_bytes)
    train("indicator", tmpfs, *tiny_flags["indicator"])
    assert read_logged_values(tmpfs, "step") == [1, 2, 3, 4, 5]
    assert read_logged_values(tmpfs, "loss") == pytest.approx(read_logged_values(indicator_run, "loss"), 1e-3)
