"""On a GPU, `segment` batches images by shape, and no image's result depends on its batch."""

from dataclasses import astuple

import numpy as np
import pytest
import torch
from helpers import HAS_GPU, build_fusion_task, create_noise_image
from PIL import Image

from fg_dist.autotune import selection
from fg_dist.inference import batching, transfer
from fg_dist.inference.batching import LoadedImage, batch_by_shape
from fg_dist.inference.segmenter import Segmenter
from fg_dist.kernels.clustering_check import ClusteringCheck
from fg_dist.layers.backbone import BackboneConfig
from fg_dist.layers.slot_attention import set_kernel
from fg_dist.models import zero_shot

COCO_SIZES = [(64, 48), (64, 43), (64, 42), (48, 64), (64, 47), (43, 64), (61, 61), (64, 36)]


def create_images(count):
    return [create_noise_image(*COCO_SIZES[seed % len(COCO_SIZES)], seed) for seed in range(count)]


@pytest.fixture
def model(request, short_flags, host_flags, tiny_vit, monkeypatch):
    if request.param == "zero-shot":
        monkeypatch.setattr(zero_shot, "BackboneConfig", lambda _: BackboneConfig("test_vit", str(tiny_vit)))
        return zero_shot.ZeroShot(zero_shot.ZeroShotConfig(image_size=64))
    flags = host_flags["clusters"] if request.param == "clusters" else ["--dinosaur.start=gaussian"]
    return build_fusion_task(*short_flags["fusion"], *flags).model.cpu()


@pytest.fixture
def segmenter(model, gpu):
    if not HAS_GPU:
        selection.KERNEL_SELECTOR.selected[ClusteringCheck()] = "reference"
    set_kernel(model, "reference")
    return Segmenter(model.to("cuda"), precision="bf16")


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["zero-shot", "clusters", "dinosaur"], indirect=True)
def test_result_is_independent_of_batch(segmenter):
    images = create_images(5)
    expected = [segmenter.segment(image)[0] for image in images[:3]]
    assert [x.labels.shape[::-1] for x in expected] == COCO_SIZES[:3]
    for results in (segmenter.segment(images), segmenter.segment(images[::-1])[::-1]):
        for actual, unbatched in zip(results, expected, strict=False):
            np.testing.assert_equal(astuple(actual), astuple(unbatched))


@pytest.mark.skipif(HAS_GPU, reason="only the fake device counts launches")
@pytest.mark.parametrize("model", ["zero-shot", "clusters"], indirect=True)
def test_batch_meets_launch_budget(segmenter, gpu):
    initial_launch_count = gpu.launch_count
    gpu.synchronizations.clear()
    assert len(segmenter.segment(create_images(64))) == 64
    assert (gpu.launch_count - initial_launch_count) / 64 < 100  # A batch has about 500 launches.
    assert not [x for x in gpu.synchronizations if "/fg_dist/models/" in x], "the model copied to the CPU"


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["dinosaur"], indirect=True)
def test_gpu_upsampling_matches_fallback(segmenter, monkeypatch):
    images = create_images(3)
    expected, sizes, label_map = segmenter.segment(images), [], transfer.to_label_map
    monkeypatch.setattr(transfer, "MAX_UPSAMPLED_VALUES", len(expected[0].scores) * 64 * 43)
    monkeypatch.setattr(transfer, "to_label_map", lambda x, size: sizes.append(size) or label_map(x, size))
    for actual, gpu_result in zip(segmenter.segment(images), expected, strict=True):
        assert (
            actual.labels.dtype == gpu_result.labels.dtype
            and actual.foreground.dtype == gpu_result.foreground.dtype
        )
        assert (actual.labels == gpu_result.labels).mean() > 0.999
        assert (actual.foreground == gpu_result.foreground).mean() > 0.999
    assert sizes == [(48, 64)]


def test_queue_flush_order(monkeypatch):
    """A queue is flushed when it is full, when the pixel budget is exceeded, and at the end of the input."""
    monkeypatch.setattr(batching, "PIXEL_BUDGET", 45)
    images = [
        LoadedImage(index, Image.new("RGB", (10, 1)), torch.empty(3, 1, width), 0)
        for index, width in enumerate([1, 2, 1, 1, 3, 3, 4, 5, 4])
    ]
    batches = [[x.source for x in batch] for batch in batch_by_shape(images, 3)]
    assert batches == [[0, 2, 3], [4, 5], [6, 8], [1], [7]]
