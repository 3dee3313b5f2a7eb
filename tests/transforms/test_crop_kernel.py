"""The batched crop kernel matches the loader workers' crops."""

import pytest
import torch
from helpers import HAS_GPU
from triton_compiler import compile_instead_of_launching

from fg_dist.kernels import crop
from fg_dist.kernels.crop import Crop, crop_batch, crop_image

triton = pytest.importorskip("triton")

SIZE = 9
FORMATS = [("bilinear", True), ("bilinear", False), ("bicubic", False), ("pillow_bicubic", False)]


@pytest.mark.gpu
@pytest.mark.runs_kernels
@pytest.mark.parametrize(("resize", "channels_last"), FORMATS)
def test_kernel_matches_cpu_within_rounding(resize, channels_last, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(crop, "BLOCK_SIZE", 64)  # A view then has one full and one partial block.
    generator = torch.Generator().manual_seed(0)
    wide, square = (torch.randint(256, x, generator=generator).byte() for x in [(3, 13, 21), (3, SIZE, SIZE)])
    views = [
        (0, wide, Crop(0, 0, 21, 13, 14, SIZE, square_left=4, is_flipped=True)),
        (0, wide, Crop(15, 2, 4, 11, SIZE, 12, square_top=3)),
        (wide.numel(), square, Crop(0, 0, SIZE, SIZE, SIZE, SIZE)),
    ]
    table = torch.tensor([(offset, x.shape[2], x.shape[1], *region) for offset, x, region in views])
    images, device = torch.cat([wide.flatten(), square.flatten()]), "cuda" if HAS_GPU else "cpu"

    actual = crop_batch(images.to(device), table.to(device), SIZE, resize, channels_last).cpu()

    actual = actual.movedim(-1, 1) if channels_last else actual
    error = (
        actual.float() - torch.stack([crop_image(x, region, SIZE, resize) for _, x, region in views])
    ).abs()
    assert error.max() <= 2 and error.mean() < 0.15
    assert torch.equal(actual[-1], square)


@pytest.mark.slow
@pytest.mark.skipif(triton.knobs.runtime.interpret, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(("resize", "channels_last"), FORMATS[::2])
def test_kernel_compiles_once_for_all_sizes(resize, channels_last, monkeypatch):
    binaries = compile_instead_of_launching(monkeypatch)
    monkeypatch.setattr(crop, "can_run_triton", lambda _: True)
    for size, view_count in [(224, 16), (49, 1)]:
        table = torch.zeros(view_count, 12, dtype=torch.int64)
        crop_batch(torch.zeros(size, dtype=torch.uint8), table, size, resize, channels_last)
    assert binaries[0] is binaries[1] and binaries[0].asm["cubin"]
