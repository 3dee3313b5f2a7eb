"""The documented plug-ins, used from outside the checkout."""

import shutil
import sys
import tomllib

import pytest
import torch
from helpers import ROOT, load_last_state, load_metrics, load_results, run_process

import fg_dist
from fg_dist.config.registry import PLUGINS_VARIABLE
from fg_dist.models.config import EXTRA_LOSSES
from fg_dist.models.extra_loss import ExtraLoss
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.utils.errors import InputError

EXAMPLE = ROOT / "docs/example-plugin"
PLUGIN_FLAGS = ["--host=my_ideas:Means", "--means.slot_width=16", "--extra_loss", "my_ideas:Smoothness"]


def unload_plugins():
    """Restore the plug-in state of a new process."""
    sys.modules.pop("my_ideas", None)
    for registry in (HOSTS, EXTRA_LOSSES):
        registry.clear_plugins()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    shutil.copy(EXAMPLE / "my_ideas.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv(PLUGINS_VARIABLE, "")
    yield
    unload_plugins()


def install_example(directory):
    """Write the metadata that pip would install for the example's entry points."""
    groups = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    (info := directory / "my_ideas-0.1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-ideas\nVersion: 0.1\n")
    sections = (f"[{group}]\n{name} = {path}\n" for group, x in groups.items() for name, path in x.items())
    (info / "entry_points.txt").write_text("".join(sections))
    sys.path.append(str(directory))


def test_plugin_run_loads_only_if_named_or_installed(
    stage_flags, shards, run_cli, run_failing_cli, tmp_path, monkeypatch
):
    run_cli(
        "train",
        "fusion",
        *stage_flags["fusion"],
        *PLUGIN_FLAGS,
        "--warm_start=0",
        "--smoothness.weight=3",
        "--out=run",
    )
    line = load_metrics(tmp_path / "run")[0]
    assert line["loss"] == pytest.approx(line["reconstruction"] + 3 * line["extra_loss"])

    unload_plugins()
    (tmp_path / "untrusted.yaml").write_text("host: my_ideas:Means")
    for argv in (["eval", "run", "--data", shards / "val"], ["train", "fusion", "--config=untrusted.yaml"]):
        assert "install its package, or name it yourself" in run_failing_cli(*argv)
    run_cli("report", "run", "--out=report")
    assert "my_ideas" not in sys.modules

    run_cli("export", "run", "--out=export", "--plugin=my_ideas:Means")
    assert "is a plug-in" in (tmp_path / "export/README.md").read_text()
    monkeypatch.setenv(PLUGINS_VARIABLE, "")
    unload_plugins()
    install_example(tmp_path)
    assert fg_dist.load("export").model.host.slot_width == 16


def test_locally_defined_loss_trains_its_parameters(tiny_flags, tmp_path):
    class Centered(ExtraLoss):
        def __init__(self, config, *, slot_width, token_width):
            super().__init__(config, slot_width=slot_width, token_width=token_width)
            self.project = torch.nn.Linear(token_width, slot_width)

        def forward(self, inputs):
            return (self.project(inputs.tokens).mean(dim=1) - inputs.slots[:, 0]).square().mean()

    overrides = dict(flag[2:].split("=") for flag in tiny_flags["indicator"])
    run = fg_dist.train(
        "indicator", **overrides, extra_loss=Centered, centered={"weight": 0.5}, out=tmp_path / "run"
    )
    assert (run.results["steps"], len(run.metrics)) == (5, 5)
    assert load_last_state(tmp_path / "run")["optimizer/extra_loss.project.weight/exp_avg"].any()
    unload_plugins()
    assert fg_dist.load(tmp_path / "run").step == 5


def test_invalid_plugin_class_is_rejected(run_failing_cli):
    for path, message in {
        "absent:Host": "cannot import",
        "my_ideas:Absent": "cannot import",
        "my_ideas:mlp": "is not a class",
        "my_ideas:Smoothness": "must be a subclass",
    }.items():
        assert message in run_failing_cli("train", "fusion", f"--host={path}")


def test_built_in_name_cannot_be_registered():
    with pytest.raises(InputError, match="taken"):
        fg_dist.register(type("Spot", (HOSTS["dinosaur"],), {}))


@pytest.mark.slow
def test_sweep_passes_plugin_to_jobs(tiny_vit, shards, small_val, tmp_path, run_failing_cli):
    data = f"data: {{train: {shards / 'train'}, val: {small_val}}}"
    model = f"backbone: {{name: test_vit, weights: {tiny_vit}}}, image_size: 64, mode: none"
    (tmp_path / "sweep.yaml").write_text(
        f"out: runs\nsettings: {{preset: small, steps: 2, {data}, {model}}}\n"
        "grid: {host: ['my_ideas:Means'], means.slot_width: [8]}"
    )
    assert "--plugin module:Class" in run_failing_cli("sweep", "sweep.yaml")
    run_process(
        [sys.executable, "-P", "-m", "fg_dist", "sweep", "sweep.yaml", "--plugin=my_ideas:Means"],
        cwd=tmp_path,
    )
    (directory,) = (tmp_path / "runs/fusion").iterdir()
    assert load_results(directory)["val"]["images"] == 3
