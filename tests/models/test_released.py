"""Files that released versions wrote, from generated scenes and a random ViT. Never regenerate them.

`1` predates af40d5d, `1-with-spot` is from af40d5d, and `2-with-clusters` is from 08ef6eb. The last is an
archive, since its ViT has two-valued weights that compress well.
"""

import shutil

import pytest
import torch
from helpers import ROOT, list_saved_steps, load_results, train
from safetensors.torch import load_file, save_file

import fg_dist
from data_shards.reader import Split, verify_splits
from fg_dist.evaluation.model_scores import score_model

RELEASES = {
    path.name.partition(".")[0]: path for path in sorted((ROOT / "tests/fixtures/released").iterdir())
}
MODEL_PREFIX = "task/model."
pytestmark = pytest.mark.parametrize("stage", ["indicator", "fusion"])


@pytest.fixture(params=RELEASES)
def release(request, tmp_path, monkeypatch):
    """A copy of one release, as the working directory, with the ViT weights that its configs name."""
    source, copy = RELEASES[request.param], tmp_path / request.param
    if source.is_dir():
        shutil.copytree(source, copy)
    else:
        shutil.unpack_archive(source, copy, filter="data")
    monkeypatch.chdir(copy)
    weights = load_file("fusion/model.safetensors")
    vit = {name.removeprefix("backbone.vit."): x for name, x in weights.items() if ".vit." in name}
    save_file(vit, "vit.safetensors")
    return copy


def test_model_reproduces_recorded_scores(release, stage):
    assert verify_splits(release / "shards")
    report = score_model(
        fg_dist.load(release / stage, device="cpu", precision="fp32").model, Split(release / "shards/train")
    )
    for source, scores in load_results(release / stage)["val"]["sources"].items():
        assert report["sources"][source] == pytest.approx(scores, abs=0.1)


@pytest.mark.parametrize("release", ["2-with-clusters"], indirect=True)
def test_version_2_checkpoint_loads_as_model(release, stage):
    [path] = (release / stage).glob("checkpoints/step-*")
    expected = load_file(release / stage / "model.safetensors") | read_model_tensors(path)
    actual = fg_dist.load(path, device="cpu", precision="fp32").model.state_dict()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_resumed_checkpoint_reproduces_model(release, stage, caplog):
    run = release / stage
    [step], [path] = list_saved_steps(run), run.glob("checkpoints/step-*")
    expected = load_file(run / "model.safetensors")
    remaining_update = compute_distance(read_model_tensors(path), expected)
    (run / "results.json").unlink()
    (run / "model.safetensors").unlink()
    caplog.set_level("INFO")
    train(stage, stage, f"--config={stage}/config.yaml")
    assert f"Resuming after step {step}" in caplog.text
    actual = load_file(run / "model.safetensors")
    assert actual.keys() == expected.keys()
    # The indicator's crops have moved by up to a pixel since release 1, which changes its update by 30%.
    tolerance = 0.4 if (release.name, stage) == ("1", "indicator") else 0.05
    assert compute_distance(actual, expected) < tolerance * remaining_update


def read_model_tensors(checkpoint_path):
    tensors = load_file(checkpoint_path)
    return {
        name.removeprefix(MODEL_PREFIX): x for name, x in tensors.items() if name.startswith(MODEL_PREFIX)
    }


def compute_distance(actual, expected):
    """Return the L2 distance over the tensors that both state dicts contain."""
    return torch.cat(
        [(actual[x].double() - expected[x].double()).flatten() for x in actual if x in expected]
    ).norm()
