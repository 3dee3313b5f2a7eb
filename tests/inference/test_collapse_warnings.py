"""Every use of a collapsed model reports the collapse."""

import json
import shutil

import pytest
from helpers import create_noise_image, train

import fg_dist
from fg_dist.utils.storage import load_tensors, save_tensors

REASON = "one mask covers almost every image"


@pytest.fixture(scope="module")
def collapsed_run(stage_flags, tmp_path_factory):
    flags = ["--num_slots=1", "--steps=4", "--eval_every=2", "--checkpoint_every=2"]
    return train("fusion", tmp_path_factory.mktemp("collapsed"), *stage_flags["fusion"], *flags)


def list_warnings(caplog):
    messages = [x.getMessage() for x in caplog.records if x.levelname == "WARNING"]
    caplog.clear()
    return [message for message in messages if "COLLAPSED" in message]


def remove_collapse_metadata(directory):
    """Rewrite the model file as earlier releases wrote it."""
    tensors, info = load_tensors(path := directory / "model.safetensors", version=1)
    save_tensors(path, tensors, {name: info[name] for name in ("stage", "description")}, version=1)


@pytest.mark.parametrize("name", ["eval", "segment", "export", "slots"])
def test_each_command_warns_once(name, collapsed_run, small_val, run_cli, caplog, tmp_path):
    create_noise_image(20, 20).save(image := tmp_path / "a.png")
    data_flag, out_flag = f"--data={small_val}", f"--out={tmp_path / 'out'}"
    flags = {
        "eval": [data_flag],
        "segment": [image, out_flag],
        "export": [out_flag],
        "slots": [data_flag, out_flag],
    }
    output = run_cli(name, collapsed_run, *flags[name])
    (warning,) = list_warnings(caplog)
    assert REASON in warning and str(collapsed_run) in warning
    assert name != "eval" or REASON in output


def test_report_records_collapse(collapsed_run, small_val):
    report = fg_dist.evaluate(collapsed_run, small_val)
    assert report["collapsed"] is True and REASON in report["collapse_reasons"]


@pytest.mark.parametrize("source", ["", "checkpoints/step-000000002.safetensors"])
def test_export_records_collapse(source, collapsed_run, run_cli, caplog, tmp_path):
    run_cli("export", collapsed_run / source, f"--out={tmp_path / 'first'}")
    (tmp_path / "first/README.md").unlink()
    run_cli("export", tmp_path / "first", f"--out={tmp_path / 'second'}")
    assert REASON in (tmp_path / "second/README.md").read_text()
    caplog.clear()
    assert REASON in fg_dist.load(tmp_path / "second").collapse_reasons
    assert len(list_warnings(caplog)) == 1


def test_copied_model_file_records_collapse(collapsed_run, tmp_path):
    shutil.copy(collapsed_run / "model.safetensors", tmp_path)
    assert REASON in fg_dist.load(tmp_path).collapse_reasons


def test_legacy_runs_and_exports_report_collapse(collapsed_run, run_cli, tmp_path):
    remove_collapse_metadata(run := shutil.copytree(collapsed_run, tmp_path / "run"))
    run_cli("export", run, f"--out={tmp_path / 'export'}")
    remove_collapse_metadata(tmp_path / "export")
    expected = json.loads((run / "results.json").read_text())["collapse_reasons"]
    assert fg_dist.load(run).collapse_reasons == expected
    assert fg_dist.load(tmp_path / "export").collapse_reasons == expected


def test_checkpoint_uses_latest_check_up_to_its_step(collapsed_run, caplog, tmp_path):
    run = shutil.copytree(collapsed_run, tmp_path / "run")
    lines = [
        {"step": step, "collapse/collapsed": float(fraction > 0.95), "collapse/largest_mask_share": fraction}
        for step, fraction in [(1, 1.0), (2, 0.5), (3, 1.0)]
    ]
    (run / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert fg_dist.load(run / "checkpoints/step-000000002.safetensors").collapse_reasons == []
    assert not list_warnings(caplog)
    for name in ("results.json", "model.safetensors"):
        (run / name).unlink()
    assert fg_dist.load(run).collapse_reasons == [REASON]
