"""`fg-dist sweep` on the local machine, and `fg-dist weights`."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap

import pytest
from fork_server import fork_python_processes
from helpers import (
    ROOT,
    list_saved_steps,
    load_metrics,
    load_results,
    parse_sweep_states,
    run_process,
    snapshot_files,
    start_process,
    wait_until,
)

from fg_dist.cli import main
from fg_dist.experiments.sweep.command import run_sweep
from fg_dist.experiments.sweep.grid import expand_grid
from fg_dist.experiments.sweep.spec import read_sweep
from fg_dist.utils.errors import InputError

FG_DIST_COMMAND = [sys.executable, "-m", "fg_dist"]


@pytest.fixture
def write_sweep(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # A dry run would otherwise query the machine's SLURM.

    def write_sweep_file(text):
        (tmp_path / "sweep.yaml").write_text(f"out: {tmp_path / 'runs'}\n{textwrap.dedent(text)}")
        return tmp_path / "sweep.yaml"

    return write_sweep_file


@pytest.fixture
def tiny_overrides(shards):
    data = f"data: {{train: {shards / 'train'}, val: {shards / 'val'}}}"
    sizes = "image_size: 64, views.size: 48, clusters.test_size: 64, allow_collapsed_indicator: true"
    return f"settings: {{preset: small, {sizes}, batch_size: 4, log_every: 1, {data}}}\n"


def test_identical_indicators_are_deduplicated(write_sweep):
    runs = expand_grid(
        read_sweep(
            write_sweep("""
            grid:
              mode: [features, slots, none]
              loss: {all: {}, same: {loss.stuff: 0.50}, off: {loss: {stuff: 0}}}
              seed: [0, 1]
            """)
        )
    )
    assert [run.name for run in runs if run.stage == "indicator"] == [
        *("indicator/seed=0", "indicator/seed=1", "indicator/loss=off,seed=0", "indicator/loss=off,seed=1")
    ]
    fusions = {run.label: run for run in runs if run.stage == "fusion"}
    assert len(fusions) == 2 * 4 + 2
    run = fusions["mode=slots,loss=off,seed=1"]
    indicator = run.parents["indicator"].config
    assert (run.config.model.mode, run.config.seed, run.config.indicator) == ("slots", 1, indicator.out)
    assert (indicator.loss.stuff, indicator.seed) == (0, 1)
    assert not fusions["mode=none,seed=0"].parents


def test_grid_and_stage_values_take_precedence(write_sweep):
    text = "settings: {fusion: {steps: 2, seed: 9}, steps: 1}\ngrid: {seed: [3], fusion.batch_size: 5}"
    indicator, fusion = (run.config for run in expand_grid(read_sweep(write_sweep(text))))
    assert (indicator.steps, indicator.seed, indicator.batch_size) == (1, 3, 8)
    assert (fusion.steps, fusion.seed, fusion.batch_size) == (2, 3, 5)


def test_yaml_scalars_anchors_and_line_endings_are_parsed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    text = """
        out: ~/runs
        stages: [indicator]
        settings: {optimizer.lr: 1e-3, views.area: [.3, 1], data.train: ~/2007, data.val: , seed: 7}
        grid:
          size:
            no: &base {steps: 1_000}
            1.10: {<<: *base, batch_size: 4}
        slurm: {time: 4:00:00}
    """
    (tmp_path / "a.yaml").write_text(textwrap.dedent(text), encoding="utf-8-sig", newline="\r\n")
    sweep = read_sweep(tmp_path / "a.yaml")
    first, second = expand_grid(sweep)
    assert (first.config.out, second.label) == ("/home/someone/runs/indicator/size=no", "size=1.10")
    config = second.config
    assert (config.optimizer.lr, config.views.area) == (1e-3, (0.3, 1))
    assert (config.steps, config.batch_size) == (1000, 4)
    assert (config.data.train, config.data.val) == ("/home/someone/2007", None)
    assert sweep.slurm["time"] == "4:00:00"


def test_labels_map_to_unique_directories_within_output(write_sweep, tmp_path):
    runs = expand_grid(
        read_sweep(write_sweep(f"grid: {{data.train: [../../a, {'b' * 300}1, {'b' * 300}2]}}"))
    )
    assert len({run.directory for run in runs}) == 6
    assert all(run.directory.parents[1] == tmp_path / "runs" and len(run.label) <= 200 for run in runs)


@pytest.mark.parametrize(
    ("name", "indicator_count", "fusion_count"),
    [("losses", 18, 18), ("scenes", 2, 4), ("small-clusters", 12, 18)],
)
def test_shipped_sweeps_expand(name, indicator_count, fusion_count):
    stages = [run.stage for run in expand_grid(read_sweep(ROOT / f"launch/sweeps/{name}.yaml"))]
    assert stages == ["indicator"] * indicator_count + ["fusion"] * fusion_count


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gird: {}", "unknown key 'gird'; did you mean 'grid'"),
        ("grid: {seeds: [0]}", "unknown config field 'seeds'; did you mean 'seed'"),
        ("settings: {fusion: {loss.stuff: 0}}", "unknown config field 'fusion.loss.stuff'"),
        ("grid: {seed: []}", "grid.seed is empty"),
        ("grid: {seed: [0, x]}", "seed=x"),
        ("grid: {host: [unknown]}", "host"),
        ("grid: [seed]", "grid must contain"),
        ("grid: {loss: [{loss.sep: 0}]}", "label each"),
        ("grid: {seed: [0], seed: [1]}", "line 2 repeats the key 'seed'"),
        ("grid: {seed: [0], more: {a: {seed: 1}}}", "both set seed"),
        ("grid: {x: {a/b: {seed: 0}, a_b: {seed: 1}}}", "both be named"),
        (f"grid: {{seed: {list(range(40))}, steps: {list(range(40))}}}", "1600 cells"),
        ("grid: {seed: [0", "sweep.yaml: while parsing"),
        ("settings: {out: here}", "out cannot be set"),
        ("settings: {data.train: absent}", "absent does not exist"),
        ("engine: zero3", "ddp, zero1, zero2"),
        ("processes: 0", "processes"),
        ("slurm: {array: 0-9}", "slurm.array cannot be set"),
        ("slurm: {partition: [a, b]}", "slurm.partition needs one value"),
    ],
)
def test_invalid_sweep_is_rejected_before_writing(text, message, write_sweep, tmp_path):
    with pytest.raises(InputError, match=message) as error:
        run_sweep(write_sweep(text), slurm=True, dry_run=True, status_only=False)
    assert "\n" not in str(error.value)
    assert not (tmp_path / "runs").exists()


def test_dry_run_prints_quoted_sbatch_commands(write_sweep, tiny_vit, shards, tmp_path, capsys):
    text = """
        grid: {x: {"it's $(a) b": {seed: 1}}}
        slurm: {exclusive: true, comment: 'a "b"', indicator: {nodes: 4}}
    """
    backbone = f"backbone: {{name: test_vit, weights: {tiny_vit}}}"
    text += f"    settings: {{preset: small, image_size: 64, data.train: {shards / 'train'}, {backbone}}}"
    main(["sweep", str(write_sweep(text)), "--slurm", "--dry_run"])
    *_, total, indicator_line, fusion_line = capsys.readouterr().out.splitlines()
    assert total.startswith("In all, about ")
    indicator_command, fusion_command = shlex.split(indicator_line), shlex.split(fusion_line)
    assert {"--exclusive", '--comment=a "b"', "--nodes=4"} <= set(indicator_command)
    assert {"--exclusive", "--dependency=afterok:JOB0_0"} <= set(fusion_command)
    assert "--nodes=4" not in fusion_command
    assert fusion_command[-1].endswith("/x=it's $(a) b.yaml")
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_local_sweep_resumes_after_sigterm(write_sweep, tiny_overrides, tiny_vit, tmp_path, capsys):
    backbone = f"backbone: {{name: test_vit, weights: {tiny_vit}}}, precision: fp32"
    sweep_path = write_sweep(
        tiny_overrides + f"grid: {{x: {{a: {{indicator.steps: 60, fusion.steps: 2, {backbone}}}}}}}"
    )
    indicator, fusion = tmp_path / "runs/indicator/x=a", tmp_path / "runs/fusion/x=a"

    def get_states(*flags):
        main(["sweep", str(sweep_path), *flags])
        return list(parse_sweep_states(capsys.readouterr().out).values())

    with start_process([*FG_DIST_COMMAND, "sweep", sweep_path]) as sweep:
        wait_until(lambda: load_metrics(indicator))
        sweep.send_signal(signal.SIGTERM)
        assert sweep.wait(60) == 75
    assert list_saved_steps(indicator) == [load_metrics(indicator)[-1]["step"]]
    assert get_states("--status") == ["waiting", "waiting"]

    with start_process([*FG_DIST_COMMAND, "sweep", sweep_path]) as sweep:
        wait_until(lambda: "Resuming" in sweep.output())
        with pytest.raises(InputError, match="another `fg-dist sweep`"):
            run_sweep(sweep_path, slurm=False, dry_run=False, status_only=False)
        assert sweep.wait(200) == 0
    assert load_results(fusion)["val"]["images"] == 11
    before = snapshot_files(tmp_path / "runs")
    assert get_states() == ["finished", "finished"]
    assert snapshot_files(tmp_path / "runs") == before

    sweep_path.write_text(sweep_path.read_text().replace("fusion.steps: 2", "fusion.steps: 3"))
    with pytest.raises(InputError, match="steps was 2, now 3"):
        run_sweep(sweep_path, slurm=False, dry_run=False, status_only=False)


@pytest.mark.slow
def test_missing_weights_are_reported_before_submission(write_sweep, tiny_overrides, tmp_path):
    sweep_path = write_sweep(tiny_overrides + "grid: {seed: [0, 1, 2, 3]}")
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub"), "PATH": ""}
    result = run_process([*FG_DIST_COMMAND, "sweep", sweep_path, "--slurm"], check=False, **environment)
    assert result.returncode == 2
    assert result.stderr.count("`fg-dist weights vit_small_patch14_reg4_dinov2.lvd142m`") == 1
    assert not (tmp_path / "runs").exists()


def test_cached_weights_need_no_network(capsys, monkeypatch):
    main(["weights", "small", "timm/vit_small_patch14_reg4_dinov2.lvd142m", "demo"])
    (line,) = capsys.readouterr().out.splitlines()
    assert line.endswith("/model.safetensors")

    requests = []
    monkeypatch.setattr("timm.models._hub.hf_hub_download", lambda *args, **_: requests.append(args))
    monkeypatch.setattr("socket.socket.connect", lambda *args: requests.append(args))
    main(["weights", "small"])
    assert not requests


def test_grid_epochs_override_steps(write_sweep):
    runs = expand_grid(read_sweep(write_sweep("settings: {preset: small, steps: 9}\ngrid: {epochs: [1, 2]}")))
    assert [run.config.compute_total_steps(80) for run in runs] == [10, 20, 10, 20]


def test_closed_stdout_exits_without_traceback(write_sweep):
    command = [*FG_DIST_COMMAND, "sweep", write_sweep("grid: {seed: [0, 1]}"), "--status"]
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end) as stdout, fork_python_processes():
        result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, "")
