"""Winograd's convolution (Lavin and Gray, 2016) for a CPU, where PyTorch has only the direct one.

A 4 × 4 tile of outputs takes (k + 3)² products per pair of channels, instead of 16 k².
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

TILE_SIZE = 4
MIN_CHANNELS, MIN_PIXELS = 64, 256
"""Below these, the transforms of the tiles and of the weights cost more than they save."""
_CHUNK_TILES = 128
"""The tiles that are transformed at once, and stay in the CPU's cache."""
_INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)


def is_winograd_faster(maps: Tensor, weight: Tensor) -> bool:
    """Return whether to use `convolve_maps` on (B, C, H, W): in eager fp32 on a CPU, at large sizes."""
    if not maps.is_cpu or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    is_large = min(weight.shape[:2]) >= MIN_CHANNELS and math.prod(maps.shape[2:]) >= MIN_PIXELS
    return is_large and maps.dtype == torch.float32


def convolve_maps(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `conv2d` with `same` padding, for k = 3 or 5, as channels-last. Its relative error is 1e-5."""
    output = _Convolution.apply(maps, weight)
    return output if bias is None else output.add_(bias[:, None, None])


def convolve_maps_transposed(maps: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Return (B, O, 2H, 2W), the start of `conv_transpose2d` at stride 2, for k = 5 and `padding` 1 or 2.

    Each of the four output phases is a 3 × 3 convolution of the input.
    """
    taps = F.pad(weight, [2 - padding, padding - 1] * 2).unflatten(3, (3, 2)).unflatten(2, (3, 2)).flip(2, 4)
    biases = None if bias is None else bias.repeat(4)
    phases = convolve_maps(maps, taps.permute(3, 5, 1, 0, 2, 4).flatten(0, 2), biases).unflatten(
        1, (2, 2, -1)
    )
    return phases.permute(0, 4, 1, 5, 2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


class WinogradConv2d(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        if is_winograd_faster(maps, self.weight):
            return convolve_maps(maps, self.weight, self.bias)
        return super().forward(maps)


def enable_winograd(module: nn.Module) -> None:
    """Convert the 3 × 3 and 5 × 5 convolutions that preserve their input's size, in place."""
    for layer in module.modules():
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros":
            is_dense = (layer.stride, layer.dilation, layer.groups) == ((1, 1), (1, 1), 1)
            if is_dense and (layer.kernel_size, layer.padding) in (((3, 3), (1, 1)), ((5, 5), (2, 2))):
                layer.__class__ = WinogradConv2d


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(maps, weight)
        return _convolve_tiles(maps, weight).detach()  # Autograd forbids in-place changes to a view here.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (maps, weight), (needs_maps, needs_weight) = context.saved_tensors, context.needs_input_grad
        return (
            _convolve_tiles(gradient, weight.flip(2, 3).transpose(0, 1)) if needs_maps else None,
            _compute_weight_gradient(maps, gradient, weight.shape[-1]) if needs_weight else None,
        )


class _Transforms(NamedTuple):
    """The matrices of one axis, for kernel size k and n = k + 3."""

    input: Tensor
    """(n, n)"""
    weight: Tensor
    """(n, k)"""
    output: Tensor
    """(4, n)"""


@functools.cache
def _create_transforms(kernel_size: int) -> _Transforms:
    """Evaluate polynomials at n − 1 points and at infinity, as Toom-Cook multiplication does."""
    size = TILE_SIZE + kernel_size - 1

    def create_vandermonde(column_count: int) -> np.ndarray:
        finite = np.vander(_INTERPOLATION_POINTS[: size - 1], column_count, increasing=True)
        return np.vstack([finite, np.eye(column_count)[-1]])

    inputs, weights, outputs = map(create_vandermonde, (size, kernel_size, TILE_SIZE))
    return _Transforms(*(torch.tensor(x).float() for x in (np.linalg.inv(inputs).T, weights, outputs.T)))


def _convolve_tiles(maps: Tensor, weight: Tensor) -> Tensor:
    transforms, (height, width) = _create_transforms(weight.shape[-1]), maps.shape[2:]
    weights = _transform_tiles(transforms.weight, weight.permute(2, 3, 1, 0)).flatten(0, 1)
    row_count, column_count = _count_tiles(maps)
    rows, start = maps.new_empty(len(maps) * row_count, TILE_SIZE, column_count, TILE_SIZE, len(weight)), 0
    for tiles in _iterate_tiles(maps, len(transforms.input)):
        products = _transform_tiles(transforms.input, tiles).flatten(0, 1) @ weights
        outputs = _transform_tiles(transforms.output, products.unflatten(0, tiles.shape[:2]))
        outputs = outputs.unflatten(2, (-1, column_count)).permute(2, 0, 3, 1, 4)
        rows[start : start + len(outputs)] = outputs
        start += len(outputs)
    padded = rows.view(len(maps), row_count * TILE_SIZE, column_count * TILE_SIZE, len(weight))
    return padded[:, :height, :width].permute(0, 3, 1, 2)


def _compute_weight_gradient(maps: Tensor, gradient: Tensor, kernel_size: int) -> Tensor:
    transforms = _create_transforms(kernel_size)
    size = len(transforms.input)
    total = maps.new_zeros(size**2, gradient.shape[1], maps.shape[1])
    for inputs, outputs in zip(_iterate_tiles(maps, size), _iterate_tiles(gradient, TILE_SIZE), strict=True):
        outputs = _transform_tiles(transforms.output.T, outputs).flatten(0, 1)
        total.baddbmm_(outputs.mT, _transform_tiles(transforms.input, inputs).flatten(0, 1))
    return _transform_tiles(transforms.weight.T, total.unflatten(0, (size, size))).permute(2, 3, 0, 1)


def _count_tiles(maps: Tensor) -> list[int]:
    return [math.ceil(size / TILE_SIZE) for size in maps.shape[2:]]


def _iterate_tiles(maps: Tensor, size: int) -> Iterator[Tensor]:
    """Yield the zero-padded tiles of (B, C, H, W) at stride 4, in chunks (size, size, tiles, C).

    A chunk has about `_CHUNK_TILES` tiles in row-major order: whole images, or whole rows of one.
    """
    margin, (height, width) = (size - TILE_SIZE) // 2, maps.shape[2:]
    padding = (0, 0, margin, margin + -width % TILE_SIZE, margin, margin + -height % TILE_SIZE)
    row_count, column_count = _count_tiles(maps)
    rows_per_chunk = math.ceil(_CHUNK_TILES / column_count)
    for images in maps.split(math.ceil(rows_per_chunk / row_count)):
        padded = F.pad(images.permute(0, 2, 3, 1), padding).contiguous()
        tiles = padded.unfold(1, size, TILE_SIZE).unfold(2, size, TILE_SIZE).permute(4, 5, 0, 1, 2, 3)
        yield from (chunk.flatten(2, 4) for chunk in tiles.split(rows_per_chunk, dim=3))


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Apply `matrix` (m, n) to both leading axes of `tiles` (n, n, ...)."""
    rows = (matrix @ tiles.flatten(1)).view(len(matrix), len(tiles), -1)
    return (matrix @ rows).unflatten(2, tiles.shape[2:])
