"""Untrusted models, checkpoints, runs and config files are treated as data only."""

import copy
import json
import shutil
import socket
import sys

import pytest
import torch
import yaml
from helpers import ROOT, run_process, train, truncate_run
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fg_dist
from data_shards.manifest import Manifest
from data_shards.reader import Split
from data_shards.writer import write_shard
from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import load_tensors, save_tensors

EDGE_CASE_VALUES = [
    None,
    -1,
    0,
    1,
    3,
    2.5,
    30_000,
    10**30,
    True,
    "x",
    "/etc/passwd",
    [],
    [1],
    {},
    {"class_path": "a.B"},
]


@pytest.fixture(scope="module")
def runs(short_flags, stable_diffusion, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    lsd = ["--host=lsd", f"--lsd.autoencoder={stable_diffusion / 'vae'}", "--lsd.size=16"]
    return {
        "dinosaur": train("fusion", directory / "dinosaur", *short_flags["fusion"], "--checkpoint_every=2"),
        "lsd": train("fusion", directory / "lsd", *short_flags["fusion"], *lsd, "--steps=1"),
    }


def save_mutated_model(source, directory, mutate):
    """Copy the model in `source` with a valid checksum, after calling `mutate(tensors, info)`."""
    tensors, info = load_tensors(source / "model.safetensors", version=1)
    mutate(tensors, info)
    save_tensors(directory / "model.safetensors", tensors, info, version=1)
    return directory


def iterate_entries(values):
    """Yield (container, key) for every entry of the nested dictionaries and lists in `values`."""
    for key in values if isinstance(values, dict) else range(len(values)):
        yield values, key
        if isinstance(values[key], dict | list):
            yield from iterate_entries(values[key])


@pytest.fixture
def forbid_side_effects(monkeypatch, tmp_path):
    """Assert that the test opens no connection and does not import the module `canary`."""
    connection_attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: connection_attempts.append(arguments))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **_: connection_attempts.append(arguments))
    (tmp_path / "canary.py").write_text("class Canary: ...")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    assert not connection_attempts and "canary" not in sys.modules


@pytest.mark.parametrize(
    ("host", "path", "value"),
    [
        ("dinosaur", "description.model.dinosaur", {"class_path": "canary.Canary"}),
        ("dinosaur", "description.indicator", {"class_path": "canary.Canary"}),
        ("dinosaur", "description.model.backbone", "SECRET"),
        ("dinosaur", "description.model.backbone.name", "hf-hub:someone/model"),
        ("dinosaur", "description.model.backbone.name", "local-dir:DIRECTORY"),
        ("dinosaur", "description.model.dinosaur.slot_width", 64),
        ("dinosaur", "stage", "other"),
        ("lsd", "description.pretrained", {}),
        ("lsd", "description.pretrained.autoencoder", "someone/model"),
        ("lsd", "description.pretrained.autoencoder._class_name", "canary.Canary"),
    ],
)
def test_description_causes_no_import_read_or_connection(
    host, path, value, runs, forbid_side_effects, run_failing_cli, shards, tmp_path
):
    (tmp_path / "secret.yaml").write_text("name: hunter2")
    if isinstance(value, str):
        value = value.replace("SECRET", str(tmp_path / "secret.yaml")).replace("DIRECTORY", str(tmp_path))

    def mutate(_, info):
        *sections, name = path.split(".")
        for section in sections:
            info = info[section]
        info[name] = value

    message = run_failing_cli(
        "eval", save_mutated_model(runs[host], tmp_path, mutate), f"--data={shards / 'val'}"
    )
    assert "is not a valid model for this fg-dist version" in message and "hunter2" not in message


def test_missing_or_unexpected_tensor_is_rejected(runs, run_failing_cli, tmp_path):
    save_mutated_model(runs["dinosaur"], tmp_path, lambda tensors, _: tensors.pop("host.start.slots"))
    assert "host.start.slots is missing" in run_failing_cli("export", tmp_path, f"--out={tmp_path / 'out'}")
    save_mutated_model(runs["dinosaur"], tmp_path, lambda tensors, _: tensors.update(more=torch.zeros(1)))
    assert "more is unexpected" in run_failing_cli("export", tmp_path, f"--out={tmp_path / 'out'}")


@pytest.mark.slow
@pytest.mark.parametrize("host", ["dinosaur", "lsd"])
@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_mutated_description_loads_or_raises_input_error(host, runs, forbid_side_effects, tmp_path, data):
    def mutate(_, info):
        container, key = (entries := list(iterate_entries(info)))[data.draw(st.integers(0, len(entries) - 1))]
        container[key] = copy.deepcopy(data.draw(st.sampled_from(EDGE_CASE_VALUES)))

    try:
        model = fg_dist.load(save_mutated_model(runs[host], tmp_path, mutate), device="cpu").model
    except InputError as error:
        assert "\n" not in str(error) and len(str(error)) < 500
    else:
        assert model.state_dict().keys() == load_tensors(tmp_path / "model.safetensors", version=1)[0].keys()


RESOURCE_LIMITED_SCRIPT = """
import json, resource, sys, psutil
from fg_dist import cli
from fg_dist.training import pipeline
from fg_dist.experiments.sweep import command
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(psutil.Process().cpu_times()[:2])) + 30,) * 2)
for arguments in json.loads(sys.argv[1]):
    try:
        cli.main(arguments)
    except SystemExit as error:
        assert error.code == 2
"""


@pytest.mark.slow
def test_oversized_input_is_rejected_within_resource_limits(runs, tmp_path):
    expected = {}
    oversized_fields = {
        "mlp_width": (16_000, "has shape"),
        "mlp_depth": (250, "more layers"),
        "slot_width": (10**9, "most"),
    }
    for name, (size, message) in oversized_fields.items():
        (directory := tmp_path / name).mkdir()
        overrides = {name: size}
        save_mutated_model(
            runs["dinosaur"],
            directory,
            lambda _, x, overrides=overrides: x["description"]["model"]["dinosaur"].update(overrides),
        )
        expected[f"export {directory} --out {tmp_path}/out"] = message
    aliases = ["a0: &a0 [1]", *(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]" for i in range(12))]
    merges = ["a0: &a0 {x: 1}", *(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}" for i in range(7))]
    files = {
        "\n".join(aliases): "50,000 values",
        "\n".join(merges): "50,000 values",
        "grid: &a {x: *a}": "refers to itself",
        "grid: " + "[" * 5000: "16 levels",
        "#" * 300_000: "256 KiB",
        "out: !!python/object/apply:os.getcwd []": "not a plain value",
        "out: caf\udce9": "not UTF-8",
        "out: x\nsettings: {batch_size: 100000000000}": "batch_size must be at most 65536",
        "out: x\nsettings: {dinosaur.mlp_width: 1000000}": "at most 16384",
        "out: x\nsettings: {head.width: 1000000}": "at most 16384",
    }
    for index, (text, message) in enumerate(files.items()):
        (tmp_path / f"{index}.yaml").write_text(text, errors="surrogateescape")
        expected[f"sweep {tmp_path}/{index}.yaml --dry_run"] = message
    commands = json.dumps([line.split() for line in expected])
    lines = run_process(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, commands], OMP_NUM_THREADS="1"
    ).stderr.splitlines()
    for line, message in zip(lines, expected.values(), strict=True):
        assert line.startswith("error: ") and message in line


def test_checkpoint_with_mismatched_shapes_is_rejected(runs, short_flags, tmp_path):
    truncate_run(directory := shutil.copytree(runs["dinosaur"], tmp_path / "run"), 2)
    tensors, info = load_tensors(path := next(directory.glob("checkpoints/step-*")), version=2)
    name = next(x for x in tensors if x.endswith("exp_avg"))
    save_tensors(path, tensors | {name: torch.zeros(1)}, info, version=2)
    with pytest.raises(InputError, match=f"does not belong to this run: {name} has shape"):
        train("fusion", directory, *short_flags["fusion"])


@pytest.mark.parametrize(
    "metadata", [b"[]", b"{", b'{"name": 1, "photo": "jpg"}', b'{"name": "a", "photo": "png"}', None]
)
def test_malformed_sample_is_rejected(metadata, shards, run_failing_cli, tmp_path):
    members = Split(shards / "val")[0].members
    traversal_metadata = json.dumps(json.loads(members["json"]) | {"name": "../outside"}).encode()
    Manifest(
        "scenes", [write_shard([(0, members | {"json": metadata or traversal_metadata})], tmp_path / "0.tar")]
    ).write(tmp_path)
    message = run_failing_cli("score", tmp_path, f"--data={tmp_path}")
    assert ("pack the split again" if metadata else "lies outside") in message


@pytest.mark.parametrize(
    "url", ["http://hunter2@127.0.0.1/a", "s3://key:hunter2@a/b", "http://127.0.0.1/a#hunter2"]
)
def test_url_token_is_rejected_and_redacted(url, forbid_side_effects, run_failing_cli, tmp_path):
    (tmp_path / "sweep.yaml").write_text(f"out: {tmp_path}/runs\nsettings: {{data.val: '{url}'}}")
    for arguments in (["shards", "verify", url], ["sweep", tmp_path / "sweep.yaml"]):
        assert "contains a token" in (message := run_failing_cli(*arguments)) and "hunter2" not in message
    assert not (tmp_path / "runs").exists()


def test_report_redacts_urls_without_fetching(indicator_run, forbid_side_effects, run_cli, tmp_path):
    directory = shutil.copytree(
        indicator_run, tmp_path / "run", ignore=shutil.ignore_patterns("*.safetensors")
    )
    config = yaml.safe_load((directory / "config.yaml").read_text())
    config["data"] = {"train": "http://hunter2@127.0.0.1/train", "val": "http://hunter2@127.0.0.1/val"}
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    run_cli("report", directory, f"--out={tmp_path / 'report'}")
    assert "http://127.0.0.1/val" in (tmp_path / "report/tables.md").read_text()
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "report").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("subcommand", "output_name"), [("export", "README.md"), ("report", "index.html")])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_mutated_run_metadata_is_accepted_or_rejected_cleanly(
    subcommand, output_name, run_cli, tmp_path, data
):
    directory = shutil.copytree(
        ROOT / "tests/fixtures/released/1/fusion", tmp_path / "run", dirs_exist_ok=True
    )
    path = directory / data.draw(st.sampled_from(["config.yaml", "inputs.json", "results.json"]))
    values = (yaml.safe_load if path.suffix == ".yaml" else json.loads)(path.read_text())
    container, key = (entries := list(iterate_entries(values)))[data.draw(st.integers(0, len(entries) - 1))]
    container[key] = data.draw(st.sampled_from(EDGE_CASE_VALUES))
    path.write_text(json.dumps(values))
    shutil.rmtree(tmp_path / "out", ignore_errors=True)
    try:
        run_cli(subcommand, directory, f"--out={tmp_path / 'out'}")
    except SystemExit as error:
        assert error.code == 2 and not (tmp_path / "out").exists()
    else:
        assert (tmp_path / "out" / output_name).exists()
