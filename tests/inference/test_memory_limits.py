"""The memory of `eval` and `slots` stays bounded."""

import json
import weakref

import pytest
from helpers import train

import fg_dist
from data_shards.sources import scenes
from data_shards.writer import pack
from fg_dist.evaluation import baselines
from fg_dist.inference import split_evaluation
from fg_dist.utils.storage import load_tensors, save_tensors


@pytest.fixture(scope="module")
def single_image_split(tmp_path_factory):
    pack(
        scenes.splits(train=1, val=1), directory := tmp_path_factory.mktemp("one"), source="scenes", workers=1
    )
    return directory / "val"


@pytest.mark.parametrize(("image_size", "max_patches"), [(1136, 80**2), (64, 15)])
def test_eval_omits_clustering_baseline_above_limits(
    image_size, max_patches, indicator_run, single_image_split, run_cli, caplog, monkeypatch
):
    monkeypatch.setattr(baselines, "MAX_BASELINE_PATCHES", max_patches)
    output = run_cli(
        "eval", indicator_run, f"--data={single_image_split}", f"--image_size={image_size}", "--json"
    )
    assert list(json.loads(output)["baselines"]) == ["grid of 2", "all foreground"]
    assert f"'untrained clusters' is omitted at image_size {image_size}" in caplog.text


def test_saved_model_above_size_limit_requires_override(stage_flags, host_flags, tmp_path):
    flags = [x for x in stage_flags["fusion"] if not x.startswith(("--dinosaur", "--host", "--warm_start"))]
    run = train("fusion", tmp_path, *flags, *host_flags["clusters"], "--steps=1")
    tensors, info = load_tensors(run / "model.safetensors", version=1)
    info["description"]["model"]["image_size"] = 2048
    info["description"]["model"]["clusters"]["test_size"] = None
    save_tensors(run / "model.safetensors", tensors, info, version=1)
    with pytest.raises(fg_dist.InputError, match=r"image_size 2048, but .* limited to 1120"):
        fg_dist.load(run)
    assert fg_dist.load(run, image_size=64).model.image_size == 64


def test_slot_features_frees_previous_batches(fusion_run, shards, monkeypatch):
    compute_objectness, references, live_counts = split_evaluation.compute_objectness, [], []

    def track_storage(prediction):
        live_counts.append(sum(reference() is not None for reference in references))
        scores = compute_objectness(prediction)
        references.append(weakref.ref(scores.untyped_storage()))
        return scores

    monkeypatch.setattr(split_evaluation, "compute_objectness", track_storage)
    segmenter = fg_dist.load(fusion_run, device="cpu")
    monkeypatch.setattr(type(segmenter.model), "inference_batch_size", 2)
    features = fg_dist.slot_features(segmenter, shards / "val")
    assert len(live_counts) == 6 and max(live_counts) == 1
    assert {len(x) for x in features.values()} == {11}
