"""`load` and `segment` accept valid input, and name the cause when they reject it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import create_noise_image
from huggingface_hub import errors

import fg_dist


@pytest.fixture(scope="module")
def segmenter(indicator_run):
    return fg_dist.load(indicator_run)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_bicubic_overshoot_is_clamped(seed, dtype, segmenter):
    binary = torch.randint(2, (1, 3, 16, 16), generator=torch.Generator().manual_seed(seed)).float()
    image = F.interpolate(binary, (50, 37), mode="bicubic")[0].to(dtype)
    assert image.min() < -0.2 and image.max() > 1.2
    actual, expected = segmenter.segment([image, image.clamp(0, 1)])
    np.testing.assert_array_equal(actual.coarse_masks, expected.coarse_masks)


RAMP = np.linspace(0, 1, 48, dtype=np.float32).reshape(4, 4, 3)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (2 * RAMP - 1, "not from -1 to 1;"),
        (RAMP - 0.5, r"not from -0\.5 to 0\.5;"),
        (255 * RAMP, "not from 0 to 255;"),
        (np.where(RAMP > 0, RAMP, np.nan), "NaN"),
        (RAMP.astype(np.int64), "dtype must be uint8, .* got int64"),
        ([None], "got NoneType"),
    ],
)
def test_invalid_image_is_rejected(image, message, segmenter):
    with pytest.raises(fg_dist.InputError, match=message):
        segmenter.segment(image)


@pytest.mark.parametrize("name", ["stack.tif", "animation.gif"])
def test_multi_frame_file_is_rejected(name, segmenter, tmp_path):
    first, *others = (create_noise_image(20, 20, seed) for seed in range(3))
    first.save(tmp_path / name, save_all=True, append_images=others)
    with pytest.raises(fg_dist.InputError, match=f"{name} has 3 frames"):
        segmenter.segment(tmp_path / name)


def test_zero_shot_is_rejected_as_trained_model(tiny_flags, run_failing_cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for argv in (
        ["export", "zero-shot"],
        ["train", "fusion", *tiny_flags["fusion"], "--indicator=zero-shot"],
    ):
        assert "zero-shot has no trained weights" in run_failing_cli(*argv, "--out=out")
    assert not list(tmp_path.iterdir())


def test_offline_error_names_offline_mode(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(fg_dist.InputError, match=r"not a local directory, .* unreachable, .*(?i:offline)"):
        fg_dist.load("lab/objects")


@pytest.mark.parametrize(
    ("error_class", "message"),
    [
        (errors.RepositoryNotFoundError, "has no model lab/objects"),
        (errors.GatedRepoError, "is gated"),
        (errors.RemoteEntryNotFoundError, r"has no model\.safetensors"),
        (errors.HfHubHTTPError, r"failed \(server message\)"),
    ],
)
def test_hub_errors_map_to_messages(error_class, message, monkeypatch):
    def fail_download(*_, revision):
        raise error_class("server message", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr("fg_dist.config.downloads.hf_hub_download", fail_download)
    with pytest.raises(fg_dist.InputError, match=message):
        fg_dist.load("lab/objects")
