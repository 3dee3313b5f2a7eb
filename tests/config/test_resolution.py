"""The precedence and validation of files, flags and dictionaries, and `--help`."""

import io
import re
import subprocess
import sys
from contextlib import redirect_stdout
from typing import get_args

import pytest
import yaml
from helpers import build_config
from hypothesis import given, settings
from hypothesis import strategies as st

from fg_dist.config.flags import get_field_docstrings
from fg_dist.config.resolution import Layer, Preset, resolve_layers
from fg_dist.config.schema import flatten_values, get_config_fields, to_values
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.training.fusion.config import FusionConfig
from fg_dist.training.stages import SEGMENTING_STAGES, STAGES, parse_overrides, resolve_stage
from fg_dist.utils.errors import InputError

COMMON_STRATEGIES = {
    "preset": st.sampled_from(get_args(Preset)),
    "steps": st.integers(1, 5000),
    "epochs": st.integers(1, 50),
    "batch_size": st.integers(1, 64),
    "out": st.sampled_from(["2007", "off", "a: b", "1e3", "é #"]),
    "optimizer.lr": st.sampled_from([1e-5, 0.5]),
    "optimizer.half_life": st.integers(1, 99),
    "backbone.name": st.sampled_from(["test_vit", "vit_small_patch8_224.dino"]),
}
STAGE_STRATEGIES = {
    "indicator": {"loss.sep": st.sampled_from([0, 2.5]), "views.area": st.just([0.5, 0.75])},
    "fusion": {
        "host": st.sampled_from(list(HOSTS.built_in)),
        "num_slots": st.integers(2, 30),
        "view.flip": st.booleans(),
    },
}


def capture_output(stage, *arguments):
    with redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit, match="0"):
        build_config(stage, *arguments)
    return output.getvalue()


def test_flags_override_files_which_override_preset(tmp_path):
    (path := tmp_path / "user.yaml").write_bytes(
        b"\xef\xbb\xbfpreset: voc\r\nseed: 1\r\noptimizer:\r\n  lr: 1e-2\r\n"
    )
    config = build_config("indicator", "--config", str(path), "--seed", "2")
    assert (config.seed, config.optimizer.lr) == (2, 0.01)
    assert (config.optimizer.name, config.batch_size) == ("sgd", 512)


def test_length_override_replaces_preset_length():
    assert build_config("fusion", "--preset=voc", "--epochs=2").compute_total_steps(640) == 20
    assert build_config("indicator", "--preset=voc", "--steps=3").compute_total_steps(640) == 3
    assert build_config("fusion", "--preset=fast", "--host=slate", "--steps=7").compute_total_steps(100) == 7


def test_fusion_inherits_indicator_backbone(indicator_run):
    config = build_config("fusion", "--preset=voc", f"--indicator={indicator_run}")
    assert config.model.backbone.name == "test_vit"


def test_resolve_layers_does_not_read_parent_run():
    layers = [Layer({"preset": "voc", "init_from": "missing", "num_slots": 3})]
    config = resolve_layers(FusionConfig, layers, inherited={"num_slots": 9, "image_size": 96})
    assert (config.model.num_slots, config.model.image_size) == (3, 96)


def test_resolve_stage_takes_only_its_fields():
    overrides = {"seed": 3, "loss": {"sep": 2}, "init_from": "missing", "num_slots": 4}
    config = resolve_stage("indicator", {"seed": 1, "steps": 5}, overrides, {"epochs": 2})
    assert (config.seed, config.loss.sep, config.init_from, config.steps) == (3, 2, None, None)


def test_resolve_stage_rejects_unknown_field():
    with pytest.raises(InputError, match="did you mean 'num_slots'"):
        resolve_stage("indicator", {"num_slot": 4})


def test_parse_overrides_orders_by_last_occurrence():
    overrides = parse_overrides(["--steps=1", "--epochs=2", "--steps=3", "--teacher=null"])
    assert list(overrides.items()) == [("epochs", "2"), ("steps", "3"), ("teacher", None)]


def test_parse_overrides_requires_value():
    with pytest.raises(InputError, match="expected indicator=VALUE"):
        parse_overrides(["--indicator"])


@pytest.mark.parametrize("stage", SEGMENTING_STAGES)
def test_saved_config_round_trips(stage, tmp_path):
    config = build_config(stage, "--preset=small", "--data.train=2007", "--out=a: b")
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(to_values(config)))
    assert build_config(stage, f"--config={path}") == config


@pytest.mark.parametrize("stage", SEGMENTING_STAGES)
@settings(max_examples=30)
@given(data=st.data())
def test_printed_config_round_trips_last_overrides(stage, tmp_path_factory, data):
    directory, strategies = tmp_path_factory.mktemp("config"), COMMON_STRATEGIES | STAGE_STRATEGIES[stage]
    arguments, expected = [], {}
    for index, name in enumerate(
        data.draw(st.lists(st.sampled_from(list(strategies)), min_size=2, max_size=7))
    ):
        expected[name] = value = data.draw(strategies[name])
        expected |= {"steps": {"epochs": None}, "epochs": {"steps": None}}.get(name, {})
        (path := directory / f"{index}.yaml").write_text(yaml.safe_dump({name: value}))
        arguments.append(data.draw(st.sampled_from([f"--config={path}", f"--{name}={value}"])))
    config = build_config(stage, *arguments)
    (path := directory / "printed.yaml").write_text(
        text := capture_output(stage, *arguments, "--print_config")
    )
    assert expected.items() <= dict(flatten_values(yaml.safe_load(text))).items()
    if expected.get("epochs"):
        assert config.compute_total_steps(10 * config.batch_size) == 10 * expected["epochs"]
    assert to_values(build_config(stage, f"--config={path}")) == to_values(config)
    assert build_config(stage, f"--config={path}", "--epochs=3").compute_total_steps(config.batch_size) == 3


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--data.trian=x", "unknown config field 'data.trian'; did you mean 'data.train'"),
        ("--batch=4", "unknown config field 'batch'"),
        ("--preset=big", "preset"),
        ("--steps=many", "steps"),
        ("--batch_size=0", "batch_size must be at least 1, not '0'"),
        ("--views.flip=50", "views.flip must be at most 1"),
        ("--views.area=[0.9,0.2]", "smaller first"),
        ("--optimizer.lr=.nan", "lr must be"),
        ("--config=absent.yaml", "absent.yaml"),
        ("--out=~a\0", "out must not contain a zero byte"),
    ],
)
def test_invalid_flag_raises_one_line_error(argument, message):
    with pytest.raises(InputError, match=message) as error:
        build_config("indicator", argument)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"optimizer:\n  warmup_step: 3", "unknown config field 'optimizer.warmup_step'"),
        (b"seed: 1\nseed: 2", "line 2 repeats the key 'seed'"),
        (b"optimizer.lr: 1\noptimizer: {lr: 2}", "optimizer.lr is set twice"),
        (b"steps: 5\nepochs: 7", "both steps and epochs"),
        (b"out: caf\xe9", "not UTF-8"),
        (b"optimizer: other.yaml", "optimizer is a section"),
    ],
)
def test_invalid_file_is_named_in_error(content, message, tmp_path):
    (path := tmp_path / "user.yaml").write_bytes(content)
    with pytest.raises(InputError, match=f"user.yaml.*{message}"):
        build_config("indicator", f"--config={path}")


def test_paths_expand_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "user.yaml").write_text("out: ~/run")
    assert build_config("indicator", "--config=~/user.yaml").out == f"{tmp_path}/run"


def test_empty_section_has_no_effect(tmp_path):
    (path := tmp_path / "user.yaml").write_text("optimizer:\n  # lr: 1\n")
    assert build_config("indicator", f"--config={path}") == build_config("indicator")


@pytest.mark.parametrize("stage", STAGES)
def test_every_field_has_help_text(stage):
    for name, config_field in get_config_fields(STAGES[stage].config_class).items():
        assert get_field_docstrings(config_field.owner)[name.rpartition(".")[2]].endswith("."), name


def test_help_lists_common_fields_of_selected_host():
    def list_flags(help_flag):
        output = capture_output("fusion", "--host=spot", help_flag)
        return set(re.findall(r"^  --([\w.]+) [^ ]", output, re.MULTILINE))

    common_flags, all_flags = list_flags("--help"), list_flags("--help_all")
    assert {"steps", "data.train", "optimizer.lr", "spot.depth"} < common_flags < all_flags
    assert len(common_flags) < 40
    assert all_flags == {"config", *dict(flatten_values(to_values(build_config("fusion", "--host=spot"))))}


def test_help_shows_preset_values():
    output = " ".join(capture_output("indicator", "--preset=voc", "--help").split())
    assert "over all processes. [512]" in output


def test_print_config_shows_preset_values():
    assert "vit_small_patch14_reg4_dinov2" in capture_output("indicator", "--preset=small", "--print_config")


def list_imported_modules(script, *arguments):
    """Run `script` in a new interpreter, and return the names in its `sys.modules`."""
    command = [sys.executable, "-c", f"import sys\n{script}\nprint(*sys.modules)", *map(str, arguments)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return set(output.splitlines()[-1].split())


def test_trainer_help_does_not_import_torch():
    script = """
from fg_dist.cli import main
for stage in ("indicator", "fusion", "vqvae"):
    try:
        main(["train", stage, "--help_all"])
    except SystemExit as error:
        assert error.code == 0
"""
    assert "torch" not in list_imported_modules(script)


@pytest.mark.slow
def test_indicator_training_does_not_import_hosts(tiny_flags, tmp_path):
    script = "from fg_dist.cli import main\nmain(['train', 'indicator', *sys.argv[1:]])"
    modules = list_imported_modules(script, *tiny_flags["indicator"], "--steps=1", f"--out={tmp_path}")
    assert (tmp_path / "model.safetensors").exists()
    assert not modules & {host.path.partition(":")[0] for host in HOSTS.built_in.values()}
