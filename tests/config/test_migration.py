"""Loading the configs that previous releases stored."""

import pytest
from helpers import build_config

from fg_dist.config.migration import migrate_config
from fg_dist.config.schema import to_values
from fg_dist.run_directory.metadata import read_config
from fg_dist.utils.errors import InputError


@pytest.fixture
def release_1_run(tmp_path):
    (tmp_path / "config.yaml").write_text("steps: 5\nepochs: 7\nlog_with: [aim, wandb]")
    (tmp_path / "inputs.json").write_text("{}")
    return tmp_path


def test_current_config_is_unchanged():
    values = to_values(build_config("fusion", "--epochs=2", "--log_with=wandb"))
    assert migrate_config(values) == values


def test_stored_config_is_migrated_on_read(release_1_run, caplog):
    expected = {"steps": 5, "epochs": None, "log_with": ["wandb"], "extra_loss": None}
    assert read_config(release_1_run) == expected
    assert "no longer supports aim" in caplog.text


def test_stored_config_is_migrated_as_config_file(release_1_run):
    config = build_config("indicator", f"--config={release_1_run / 'config.yaml'}")
    assert (config.steps, config.epochs, config.log_with) == (5, None, ["wandb"])


@pytest.mark.parametrize(
    "flags",
    [
        ["--log_with=wandb,aim"],
        ["--image_size=2048"],
        ["--dinosaur.start=gaussian", "--warm_start=0.25"],
    ],
)
def test_legacy_flags_are_accepted_only_on_resume(flags, release_1_run):
    build_config("fusion", *flags, f"--out={release_1_run}")
    with pytest.raises(InputError):
        build_config("fusion", *flags, f"--out={release_1_run / 'new'}")
