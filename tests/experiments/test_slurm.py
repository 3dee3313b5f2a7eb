"""The batch scripts and `fg-dist sweep --slurm`, under real SLURM."""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import yaml
from cluster import IS_SLURM_INSTALLED, start_cluster
from helpers import (
    ROOT,
    assert_same_state,
    find_processes,
    get_gpu_environment,
    load_results,
    parse_sweep_states,
    wait_until,
)

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.slow,
    pytest.mark.skipif(not IS_SLURM_INSTALLED, reason="needs slurm-wlm and munge"),
]

BIN_DIRECTORY = Path(sys.executable).parent
MINIMAL_TRAINER = ROOT / "tests/support/minimal_trainer.py"
CPU_FLAGS = ["--gres=none", "--cpus-per-task=1"]


@pytest.fixture(scope="module")
def shared_cluster():
    # The path of a socket under `tmp_path` could exceed 107 bytes.
    with tempfile.TemporaryDirectory() as directory, start_cluster(Path(directory)) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.cancel_all_jobs()


def submit_job(cluster, *arguments):
    """Submit a job from the repository's root, by default on two nodes, and return its ID."""
    path = os.pathsep.join([str(BIN_DIRECTORY), cluster.environment["PATH"]])
    return cluster.run_command(
        "sbatch", "--parsable", "--nodes=2", *CPU_FLAGS, *arguments, cwd=ROOT, PATH=path
    )


def preempt_all_jobs(cluster):
    submit_job(cluster, "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")


def get_restart_count(cluster, job_id):
    return int(cluster.get_job(job_id)["Restarts"])


def wait_until_started(directory, attempt=0, world_size=2):
    """Wait until all ranks of the minimal trainer's `attempt` handle signals."""
    wait_until(lambda: len(list(directory.glob(f"{attempt}.started.*-of-{world_size}"))) == world_size)


def find_rank_process(directory, rank):
    (process,) = (x for x in find_processes(str(directory)) if x.environ().get("RANK") == str(rank))
    return process


def test_single_gpu_job_captures_whole_step(cluster, tiny_flags, tmp_path):
    variables = ",".join(f"{name}={value}" for name, value in get_gpu_environment().items())
    options = ["--nodes=1", f"--export=ALL,{variables}", f"--output={tmp_path}/job.log"]
    flags = [
        *tiny_flags["indicator"],
        "--batch_size=2",
        "--kernel=reference",
        "--decode=cpu",
        f"--out={tmp_path}/run",
    ]
    job_id = submit_job(cluster, *options, "launch/slurm/train.sbatch", "launch/indicator.py", *flags)
    cluster.wait_until_queue_is_empty()
    log, job = (tmp_path / "job.log").read_text(), cluster.get_job(job_id)
    assert (job["JobState"], job["MinMemoryNode"]) == ("COMPLETED", "128G"), log
    assert "CUDA graph capture uses 'step'" in log and "not recorded" not in log


@pytest.mark.parametrize("script", ["train", "array"])
def test_memory_flag_overrides_script(script, cluster):
    job_id = submit_job(cluster, "--hold", "--mem=1G", f"launch/slurm/{script}.sbatch")
    assert cluster.get_job(job_id)["MinMemoryNode"] == "1G"


def test_each_interruption_saves_and_requeues_one_array_task(cluster, tmp_path):
    sibling_directory, directory, log_path = tmp_path / "task0", tmp_path / "task1", tmp_path / "1.log"
    options = ["--array=0-1", f"--output={tmp_path}/%a.log", "launch/slurm/array.sbatch"]
    array_id = submit_job(cluster, *options, MINIMAL_TRAINER, sibling_directory, directory)
    # The last task is interrupted, since its job ID is also that of the array.
    sibling_id, job_id = f"{array_id}_0", f"{array_id}_1"

    def assert_requeued_after(interrupt):
        attempt = get_restart_count(cluster, job_id)
        wait_until_started(directory, attempt)
        interrupt()
        wait_until(lambda: get_restart_count(cluster, job_id) > attempt, poll_interval=0.2)
        cluster.run_command("scontrol", "update", f"JobId={job_id}", "TimeLimit=60", check=False)
        assert (directory / f"{attempt}.saved").exists()
        assert get_restart_count(cluster, job_id) == attempt + 1 == log_path.read_text().count("Requeueing")

    wait_until_started(sibling_directory)
    assert_requeued_after(lambda: cluster.run_command("scancel", "--batch", "--signal=USR1", job_id))
    wait_until_started(directory, attempt=1)
    assert cluster.get_job(sibling_id)["JobState"] == "RUNNING"
    assert not (sibling_directory / "0.saved").exists()

    cluster.run_command("scancel", sibling_id)
    wait_until(lambda: cluster.get_job(sibling_id)["JobState"] == "CANCELLED", poll_interval=0.2)
    assert get_restart_count(cluster, sibling_id) == 0
    assert (sibling_directory / "0.saved").exists()

    # SLURM sends USR2 two minutes before the time limit.
    assert_requeued_after(lambda: cluster.run_command("scontrol", "update", f"JobId={job_id}", "TimeLimit=2"))
    assert_requeued_after(lambda: cluster.run_command("scancel", "--full", "--signal=TERM", job_id))
    # test_preemption.py sends each stop signal to a rank of the real trainer.
    assert_requeued_after(lambda: find_rank_process(directory, 1).send_signal(signal.SIGTERM))
    assert_requeued_after(lambda: preempt_all_jobs(cluster))

    # Torch's launchers exit concurrently, and the slower one may log that the other has exited. They also log
    # a second TERM that arrives while they handle the first. No other traceback may appear.
    log, launcher_errors = (
        log_path.read_text(),
        ("Error waiting on exit barrier", "api.SignalException: Process"),
    )
    assert log.count("Traceback") == sum(map(log.count, launcher_errors))


def test_killed_job_fails_and_restarts_after_manual_requeue(cluster, tmp_path):
    options = [f"--output={tmp_path}/job.log", "launch/slurm/train.sbatch"]
    job_id = submit_job(cluster, *options, MINIMAL_TRAINER, tmp_path)
    wait_until_started(tmp_path)
    find_rank_process(tmp_path, 1).kill()
    cluster.wait_until_queue_is_empty()
    assert (cluster.get_job(job_id)["JobState"], get_restart_count(cluster, job_id)) == ("FAILED", 0)

    cluster.run_command("scontrol", "requeue", job_id)
    wait_until_started(tmp_path, attempt=1)


def test_requeued_sweep_matches_uninterrupted_sweep(cluster, shards, tiny_vit, tmp_path):
    directory = tmp_path / """it's "100%j" $(touch injected) `touch injected`; é"""
    directory.mkdir()
    (directory / "shards").symlink_to(shards)
    overrides = {"preset": "small", "backbone.name": "test_vit", "backbone.weights": str(tiny_vit)}
    overrides |= {"image_size": 64, "views.size": 48, "clusters.test_size": 64, "precision": "fp32"}
    overrides |= {"indicator.steps": 5, "fusion.steps": 3, "batch_size": 4, "log_every": 1, "threads": 1}
    overrides |= {"data.train": f"{directory}/shards/train", "fusion.data.val": f"{directory}/shards/val"}
    spec = {
        "out": str(directory / "runs"),
        "settings": overrides | {"allow_collapsed_indicator": True},
        "grid": {"rate": {"it's low": {}, "high": {"indicator.optimizer": {"name": "sgd", "lr": 1e30}}}},
        "slurm": {"nodes": 2, "gres": "none", "cpus_per_task": 1, "time": "1:00:00"},
    }
    (directory / "slurm.yaml").write_text(yaml.safe_dump(spec))
    (directory / "subset.yaml").write_text(yaml.safe_dump(spec | {"grid": {"rate": {"it's low": {}}}}))
    (directory / "local.yaml").write_text(yaml.safe_dump(spec | {"out": "uninterrupted", "processes": 2}))
    indicator, fusion = "indicator/run", "fusion/rate=it's low"
    expected_states = {indicator: "finished", fusion: "finished"}
    expected_states |= {"indicator/rate=high": "failed", "fusion/rate=high": "blocked"}

    def run_sweep_command(name, *flags, **options):
        command = [BIN_DIRECTORY / "fg-dist", "sweep", directory / name, *flags]
        return parse_sweep_states(cluster.run_command(*command, cwd=tmp_path, **options))

    def read_job_ids():
        return json.loads((directory / "runs/jobs/attempts.json").read_text())

    assert run_sweep_command("slurm.yaml", "--slurm") == dict.fromkeys(expected_states, "queued")
    job_ids = read_job_ids()
    assert cluster.get_job(job_ids[indicator])["TimeLimit"] == "01:00:00"
    # Once srun has started, run.sh handles the signal, and the trainer stops after its first step.
    list_steps = ["squeue", "--noheader", "--steps", f"--jobs={job_ids[indicator]}", "--format=%j"]
    wait_until(lambda: "bash" in cluster.run_command(*list_steps), poll_interval=0.1)
    cluster.run_command("scancel", "--batch", "--signal=USR2", job_ids[indicator])
    assert set(run_sweep_command("subset.yaml", "--slurm").values()) <= {"queued", "running"}
    assert read_job_ids() == job_ids
    cluster.wait_until_queue_is_empty()

    assert get_restart_count(cluster, job_ids[indicator]) == 1
    assert "Resuming after step" in (directory / f"runs/jobs/{job_ids[indicator]}.log").read_text()
    assert run_sweep_command("slurm.yaml", "--status") == expected_states
    assert run_sweep_command("local.yaml", check=False) == expected_states
    for name in (indicator, fusion):
        assert_same_state(directory / "runs" / name, tmp_path / "uninterrupted" / name)
    assert (
        load_results(directory / "runs" / fusion)["val"]
        == load_results(tmp_path / "uninterrupted" / fusion)["val"]
    )
    assert not list(tmp_path.rglob("injected"))


def test_job_requeues_regardless_of_submitter_environment(cluster, tmp_path):
    """One job inherits no environment, and the other that of another job's array task."""
    shutil.copytree(ROOT / "launch", tmp_path / "launch")
    (tmp_path / ".venv").symlink_to(BIN_DIRECTORY.parent)
    inherited = {"SLURM_ARRAY_JOB_ID": "1", "SLURM_ARRAY_TASK_ID": "3", "SLURM_TIME_FORMAT": "relative"}
    inherited |= {"SLURM_CPU_BIND": "mask_cpu:0xf0", "SLURM_MEM_PER_CPU": "9", "SRUN_CPUS_PER_TASK": "64"}
    job_ids = {}
    for export in ("NONE", "ALL"):
        options = ["--parsable", f"--export={export}", f"--output={export}.log", *CPU_FLAGS]
        command = ["sbatch", *options, "launch/slurm/train.sbatch", MINIMAL_TRAINER, tmp_path / export]
        job_ids[export] = cluster.run_command(*command, cwd=tmp_path, **inherited)
    for export in job_ids:
        wait_until_started(tmp_path / export, world_size=1)
    preempt_all_jobs(cluster)
    wait_until(
        lambda: all(get_restart_count(cluster, x) == 1 for x in job_ids.values()), 60, poll_interval=0.2
    )
    assert all((tmp_path / export / "0.saved").exists() for export in job_ids)


@pytest.fixture
def user_sweep_path(cluster, run_cli, tmp_path, monkeypatch):
    """The path for a sweep beside an edited array.sbatch, with variables that change SLURM's defaults."""
    variables = {"SQUEUE_STATES": "RUNNING", "SQUEUE_PARTITION": "urgent"}
    variables |= {"SBATCH_NO_REQUEUE": "1", "SBATCH_EXPORT": "NONE"}
    with monkeypatch.context() as patch:  # This must end before `cluster` reads the queue.
        for name, value in (cluster.environment | variables).items():
            patch.setenv(name, value)
        run_cli("launchers", tmp_path / "user")
        script = tmp_path / "user/slurm/array.sbatch"
        script.write_text(
            script.read_text().replace("--gres=gpu:1 --cpus-per-task=16", "--comment=edited --hold")
        )
        yield tmp_path / "user/sweeps/sweep.yaml"


@pytest.mark.parametrize(
    ("option", "message"), [("fusion.partiton: normal", "partiton"), ("partition: absent", "absent")]
)
def test_sweep_rejects_invalid_slurm_option(option, message, user_sweep_path, run_failing_cli, tmp_path):
    user_sweep_path.write_text(f"out: {tmp_path}/runs\nslurm: {{{option}}}")
    assert message in run_failing_cli("sweep", user_sweep_path, "--slurm", "--dry_run")
    assert message in run_failing_cli("sweep", user_sweep_path, "--slurm")
    assert not (tmp_path / "runs/jobs/attempts.json").exists()


def test_sweep_submits_user_script_once(user_sweep_path, cluster, run_cli, tmp_path):
    user_sweep_path.write_text(f"out: {tmp_path}/runs")
    run_cli("sweep", user_sweep_path, "--slurm")
    job_ids = json.loads((tmp_path / "runs/jobs/attempts.json").read_text())
    assert set(parse_sweep_states(run_cli("sweep", user_sweep_path, "--slurm")).values()) == {"queued"}
    assert json.loads((tmp_path / "runs/jobs/attempts.json").read_text()) == job_ids
    assert {"Comment": "edited", "Requeue": "1"}.items() <= cluster.get_job(job_ids["indicator/run"]).items()
