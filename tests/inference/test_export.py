"""An export keeps its backbone's license, and no command overwrites a user's file."""

import pytest
import timm
import torch
import yaml

from fg_dist.inference import export, split_evaluation
from fg_dist.layers.backbone import Backbone
from fg_dist.models import import_spot
from fg_dist.models.indicator import Indicator, IndicatorModelConfig
from fg_dist.models.serialization import load_model, save_model

DINOV3 = "vit_small_patch16_dinov3.lvd1689m"


@pytest.fixture
def create_run(monkeypatch, tmp_path):
    """A function that saves an untrained indicator with a one-block backbone. The hub is offline."""
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create_model(name, depth=1, **options))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def save_indicator(backbone_name):
        config = IndicatorModelConfig()
        config.backbone.name = backbone_name
        (run := tmp_path / "run").mkdir()
        with torch.random.fork_rng(devices=[]):
            save_model(Indicator(config, Backbone(config.backbone, pretrained=False)), run)
        return run

    return save_indicator


def read_card_header(directory):
    return yaml.safe_load((directory / "README.md").read_text().split("---")[1])


def test_dinov3_export_copies_base_license(create_run, run_cli, tmp_path):
    repository, commit = tmp_path / f"hub/models--timm--{DINOV3}", "0" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (snapshot / "LICENSE.md").write_text("Terms of the base model")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert "LICENSE.md" in run_cli(
        "export", create_run(DINOV3), "--out", output_directory := tmp_path / "out"
    )
    assert (output_directory / "LICENSE.md").read_text() == "Terms of the base model"
    expected = {"license": "other", "license_name": "dinov3-license", "license_link": "LICENSE.md"}
    assert read_card_header(output_directory).items() >= expected.items()
    assert f"https://huggingface.co/timm/{DINOV3}" in (output_directory / "README.md").read_text()


def test_offline_dinov3_export_requires_license_file(create_run, run_cli, run_failing_cli, tmp_path):
    argv = ["export", create_run(DINOV3), "--out", output_directory := tmp_path / "out"]
    assert "unreachable" in (message := run_failing_cli(*argv)) and "--license_file" in message
    (license_file := tmp_path / "terms.txt").touch()
    assert "non-empty file" in run_failing_cli(*argv, "--license_file", license_file)
    assert not output_directory.exists()
    license_file.write_text("Terms")
    run_cli(*argv, "--license_file", license_file)
    assert (output_directory / "LICENSE.md").read_text() == "Terms"


@pytest.mark.parametrize(
    ("backbone", "license_id"), [(DINOV3, "dinov3-license"), ("vit_base_patch16_224.mae", "cc-by-nc-4.0")]
)
def test_restrictive_license_cannot_be_replaced(backbone, license_id, create_run, run_failing_cli, tmp_path):
    message = run_failing_cli("export", create_run(backbone), "--out", tmp_path / "out", "--license=mit")
    assert f"--license mit cannot replace {license_id}" in message
    assert not (tmp_path / "out").exists()


def test_card_names_replaced_permissive_license(fusion_run, run_cli, tmp_path):
    run_cli("export", fusion_run, "--out", tmp_path, "--license=mit")
    assert read_card_header(tmp_path)["license"] == "mit"
    assert "under the licence `apache-2.0`" in (tmp_path / "README.md").read_text()


def create_file_during(monkeypatch, module, function_name, path):
    function = getattr(module, function_name)

    def create_file_and_call(*args, **kwargs):
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
        return function(*args, **kwargs)

    monkeypatch.setattr(module, function_name, create_file_and_call)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "README.md"])
def test_export_keeps_concurrently_created_file(name, fusion_run, run_failing_cli, monkeypatch, tmp_path):
    create_file_during(monkeypatch, export, "open_model", tmp_path / name)
    assert f"{name} already exists" in run_failing_cli("export", fusion_run, "--out", tmp_path)
    assert (tmp_path / name).read_text() == "user data"


def test_import_keeps_concurrently_created_file(fusion_run, run_failing_cli, monkeypatch, tmp_path):
    monkeypatch.setattr(import_spot, "_read_checkpoint", lambda _: {})
    monkeypatch.setattr(import_spot, "_infer_config", lambda *_, **__: load_model(fusion_run).config)
    monkeypatch.setattr(import_spot, "_convert_state_dict", lambda _, model: model.state_dict())
    create_file_during(monkeypatch, import_spot, "_read_checkpoint", path := tmp_path / "model.safetensors")
    assert "already exists" in run_failing_cli(
        "import", "spot", "spot.pt", "--out", tmp_path, "--final_norm=true"
    )
    assert path.read_text() == "user data"


def test_slots_keeps_concurrently_created_file(fusion_run, shards, run_failing_cli, monkeypatch, tmp_path):
    create_file_during(monkeypatch, split_evaluation, "slot_features", path := tmp_path / "slots.npz")
    assert "already exists" in run_failing_cli("slots", fusion_run, "--data", shards / "val", "--out", path)
    assert path.read_text() == "user data"


@pytest.mark.parametrize("name", ["slots", "export"])
def test_dangling_symlink_is_kept(name, fusion_run, shards, run_failing_cli, tmp_path):
    (link := tmp_path / "out").symlink_to("unmounted/target")
    flags = ["--data", shards / "val"] if name == "slots" else []
    assert "already exists" in run_failing_cli(name, fusion_run, *flags, "--out", link)
    assert link.is_symlink()
