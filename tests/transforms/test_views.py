from itertools import permutations

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from helpers import create_noise_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import default_collate

from fg_dist.kernels.crop import crop_image
from fg_dist.transforms import augment
from fg_dist.transforms.geometry import crop_square_image, get_square_crop, to_tensor
from fg_dist.transforms.two_views import ViewsConfig, augment_views, draw_views, sample_overlap

ADJUSTMENTS = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]


def create_images(count):
    batch = torch.rand(count, 3, 18, 22, generator=torch.Generator().manual_seed(0))
    batch[:, :, 0, :4] = torch.tensor([[0.0, 1, 0.5, 1], [0, 1, 0.5, 1], [0, 1, 0.5, 0]])  # Ties in hue.
    return batch


def jitter_with_torchvision(image, factors, order):
    for index in order:
        image = ADJUSTMENTS[index](image, float(factors[index]))
    return image


def sample_view_batch(config, image, count):
    return default_collate([draw_views(config, image, np.random.default_rng(seed)) for seed in range(count)])


def test_colour_jitter_matches_torchvision_in_every_order():
    order = torch.tensor(list(permutations(range(4))))
    factors = torch.rand(24, 4, generator=torch.Generator().manual_seed(1)) + torch.tensor(
        [0.5, 0.5, 0.5, -0.5]
    )
    expected = torch.stack(list(map(jitter_with_torchvision, create_images(24), factors, order)))
    torch.testing.assert_close(augment.apply_colour_jitter(create_images(24), factors, order), expected)


def test_blur_matches_torchvision():
    batch, sigmas = create_images(4), [0.1, 0.7, 2.0]
    expected = [TF.gaussian_blur(image, 13, sigma) for image, sigma in zip(batch, sigmas, strict=False)]
    blurred = augment.apply_gaussian_blur(batch, torch.tensor([*sigmas, 0.0]))
    torch.testing.assert_close(blurred, torch.stack([*expected, batch[3]]))


@pytest.mark.parametrize(
    ("transform", "parameters", "reference"),
    [
        (augment.flip_horizontally, [True, False], TF.horizontal_flip),
        (augment.to_grayscale, [True, False], lambda image: TF.rgb_to_grayscale(image, 3)),
        (augment.invert_colours, [-np.inf, np.inf], TF.invert),
        (augment.invert_colours, [0.5, np.inf], lambda image: TF.solarize(image, 0.5)),
    ],
)
def test_transform_matches_torchvision_on_selected_images(transform, parameters, reference):
    batch = create_images(2)
    torch.testing.assert_close(
        transform(batch, torch.tensor(parameters)), torch.stack([reference(batch[0]), batch[1]])
    )


def test_augmentation_matches_torchvision_under_autocast():
    batch = sample_view_batch(ViewsConfig(size=32), create_noise_image(60, 50), 16)
    with torch.autocast("cpu", torch.bfloat16):
        views = augment_views(batch)
    for index, view in enumerate(views):
        sample = {name: values[divmod(index, 2)] for name, values in batch.items()}
        image = sample["pixels"].permute(2, 0, 1) / 255
        image = TF.horizontal_flip(image) if sample["flip"] else image
        image = jitter_with_torchvision(image, sample["jitter"], sample["jitter_order"])
        image = TF.rgb_to_grayscale(image, 3) if sample["grayscale"] else image
        image = TF.gaussian_blur(image, 13, float(sample["blur_sigma"])) if sample["blur_sigma"] else image
        torch.testing.assert_close(view, TF.invert(image) if sample["invert_from"] < 0 else image)


def test_augmentation_probabilities_match_paper():
    batch = sample_view_batch(ViewsConfig(size=16), create_noise_image(40, 30), 4000)
    jitter_offsets = batch["jitter"] - torch.tensor([1, 1, 1, 0])
    transforms = {
        "flip": (batch["flip"], [0.5, 0.5]),
        "jitter": (jitter_offsets.any(dim=-1), [0.8, 0.8]),
        "grayscale": (batch["grayscale"], [0.2, 0.2]),
        "blur": (batch["blur_sigma"] > 0, [1.0, 0.1]),
        "invert": (batch["invert_from"] < 0, [0.2, 0.2]),
    }
    for name, (is_applied, expected) in transforms.items():
        assert is_applied.float().mean(dim=0).tolist() == pytest.approx(expected, abs=0.025), name
        assert is_applied.all(dim=1).float().mean() == pytest.approx(np.prod(expected), abs=0.025), name
    assert jitter_offsets.abs().amax(dim=(0, 1)).tolist() == pytest.approx([0.4, 0.4, 0.2, 0.1], abs=0.005)
    assert len(batch["jitter_order"].flatten(0, 1).unique(dim=0)) == 24


def test_views_align_over_their_overlap():
    y, x = np.mgrid[:180, :250].astype(np.uint8)
    image = Image.fromarray(np.stack([x, y, 0 * x], axis=-1))
    config = ViewsConfig(size=112, jitter=0, grayscale=0, blur_first=0, blur_second=0, invert=0)
    batch = sample_view_batch(config, image, 64)
    coordinates = 255 * augment_views(batch).unflatten(0, (-1, 2))[:, :, :2]
    first, second = sample_overlap(coordinates, batch["overlap"]).unbind(dim=1)

    assert len(batch["flip"].unique(dim=0)) == 4
    assert (coordinates[:, 0] - coordinates[:, 1]).abs().mean() > 20
    assert (first - second).abs().max() < 2
    assert (first - second).mean(dim=(2, 3)).abs().max() < 0.35
    assert (first[:, 0, 0, -1] > first[:, 0, 0, 0]).all(), "a flip was not undone"


def test_resampling_matches_grid_sample():
    maps, box = torch.rand(1, 2, 7, 7), torch.tensor([0.9, 0.0, 0.2, 0.6])
    theta = torch.tensor([[[-0.7, 0, 0.1], [0, 0.6, -0.4]]])
    grid = torch.nn.functional.affine_grid(theta, maps.shape, align_corners=False)
    expected = torch.nn.functional.grid_sample(maps, grid, padding_mode="border", align_corners=False)
    torch.testing.assert_close(sample_overlap(maps, box[None]), expected)


@given(st.integers(1, 900), st.integers(1, 900), st.integers(0, 999))
def test_views_overlap_for_any_image_size(width, height, seed):
    views = draw_views(ViewsConfig(size=16), Image.new("RGB", (width, height)), np.random.default_rng(seed))
    box = views["overlap"]
    assert views["pixels"].shape == (2, 16, 16, 3)
    assert box.min() >= -1e-6 and box.max() <= 1 + 1e-6
    assert np.abs((box[:, 2:] - box[:, :2]).prod(axis=1)).max() >= 0.049


@pytest.mark.parametrize("resize", ["bilinear", "bicubic", "pillow_bicubic"])
@pytest.mark.parametrize("size", [48, 224])
def test_uint8_resize_matches_published_resize(resize, size):
    image = create_noise_image(20, 15).resize((200, 150), Image.Resampling.BICUBIC)
    actual = crop_image(to_tensor(image), get_square_crop(image.size, size, 0.3), size, resize).float()
    expected = crop_square_image(image, size, resize, 0.3).float()
    assert (actual - expected).abs().mean() < 0.3
