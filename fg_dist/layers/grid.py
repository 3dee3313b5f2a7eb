"""Tokens (B, N, C) on a square grid, in row-major order."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def infer_grid_size(tokens: Tensor) -> int:
    """Return g for tokens (B, g², ...). `math.isqrt` would cause a graph break in torch.compile."""
    return round(tokens.shape[1] ** 0.5)


def to_tokens(maps: Tensor) -> Tensor:
    """Reshape (B, C, g, g) to (B, N, C)."""
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


def to_maps(tokens: Tensor) -> Tensor:
    """Reshape (B, N, C) to (B, C, g, g)."""
    return tokens.unflatten(1, (infer_grid_size(tokens), -1)).permute(0, 3, 1, 2)


def select_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Select `indices` (B, K) of `rows` (B, N, C). Unlike `take_along_dim`, this exports with any sizes."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[-1]))


def resample_tokens(tokens: Tensor, grid: int) -> Tensor:
    """Resize tokens bilinearly to a `grid` × `grid` grid."""
    source_size = infer_grid_size(tokens)
    if source_size == grid:
        return tokens
    weights = _create_resize_matrix(source_size, grid, like=tokens)
    resized_rows = weights @ tokens.reshape(len(tokens), source_size, -1)
    return (weights @ resized_rows.unflatten(-1, (source_size, -1))).flatten(1, 2)


def resize_maps(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize (..., h, w) bilinearly to `size`."""
    rows, columns = (_create_resize_matrix(maps.shape[axis], size[axis], like=maps) for axis in (-2, -1))
    return rows @ (maps @ columns.T)


def _create_resize_matrix(source_size: int, size: int, *, like: Tensor) -> Tensor:
    """Return (size, source_size). Unlike `interpolate`, a product has a deterministic gradient on CUDA."""
    identity = torch.eye(source_size, device=like.device)[None]
    return F.interpolate(identity, size, mode="linear")[0].T.to(like.dtype)


class GridEmbedding(nn.Module):
    """Adds a linear map of (y, x, 1 − y, 1 − x), which span [0, 1] or lie at the cells' `centres`."""

    def __init__(self, width: int, *, centres: bool = False) -> None:
        super().__init__()
        self.centres, self.project = centres, nn.Linear(4, width)

    def forward(self, tokens: Tensor) -> Tensor:
        grid = infer_grid_size(tokens)
        margin = 0.5 / grid if self.centres else 0
        axis = torch.linspace(margin, 1 - margin, grid, device=tokens.device)
        positions = torch.stack(torch.meshgrid(axis, axis, indexing="ij"), dim=-1).flatten(0, 1)
        return tokens + self.project(torch.cat([positions, 1 - positions], dim=1))
