"""Random numbers generated on the device from each image's seed, for tensors too large for the loader.

Each is a function of the seed, a `stream` number and its position. Unlike a stateful generator's output, it
therefore does not change with batching or resuming.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

NUM_SEEDS = 2**31
_FIRST_DROPOUT_STREAM = 16


def uniform(seeds: Tensor, shape: Sequence[int], *, stream: int) -> Tensor:
    """Return uniform random numbers (B, *shape), strictly between 0 and 1."""
    num_rows, num_columns = math.prod(shape[:-1]), shape[-1]
    positions = torch.arange(num_rows + num_columns, device=seeds.device)
    keys = _hash_int32(_hash_int32(_hash_int32(seeds) + stream)[:, None] ^ _hash_int32(positions)) >> 1 | 1
    # Only rows and columns are hashed. Each number then costs one product, whose middle bits are uniform.
    product = keys[:, :num_rows, None] * keys[:, None, num_rows:]
    bits = product.bitwise_right_shift_(16).bitwise_and_(2**23 - 1)
    return bits.float().add_(0.5).mul_(2**-23).view(-1, *shape)


def normal(seeds: Tensor, shape: Sequence[int], *, stream: int) -> Tensor:
    return math.sqrt(2) * (2 * uniform(seeds, shape, stream=stream) - 1).erfinv()


def gumbel(seeds: Tensor, shape: Sequence[int], *, stream: int) -> Tensor:
    return uniform(seeds, shape, stream=stream).log_().neg_().log_().neg_()


class Dropout(nn.Module):
    """Dropout that is a function of each image's seed. Call `seed_dropouts` before each batch."""

    seeds: Tensor

    def __init__(self, rate: float, stream: int) -> None:
        super().__init__()
        self.rate, self.stream = rate, stream

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        keep_mask = uniform(self.seeds, x.shape[1:], stream=self.stream) >= self.rate
        return x * keep_mask / (1 - self.rate)


def replace_dropouts(module: nn.Module) -> list[Dropout]:
    """Replace each `nn.Dropout` with a nonzero rate by a seeded `Dropout`, and return the new layers."""
    dropouts: list[Dropout] = []
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.Dropout) and layer.p:
            dropouts.append(Dropout(layer.p, _FIRST_DROPOUT_STREAM + len(dropouts)))
            module.set_submodule(name, dropouts[-1])
    return dropouts


def seed_dropouts(dropouts: list[Dropout], seeds: Tensor) -> None:
    for dropout in dropouts:
        dropout.seeds = seeds


def _hash_int32(x: Tensor) -> Tensor:
    """Hash to 32 bits. The products cannot overflow int64."""
    x = x & 0xFFFFFFFF
    for factor in (0x21F0AAAD, 0x735A2D97):
        x = (x ^ x >> 15) * factor & 0xFFFFFFFF
    return x ^ x >> 15
