"""The compile-time constants of a Triton kernel: its problem sizes and tile sizes."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import triton
from torch import Tensor

MAX_SLOTS, MAX_WIDTH = 32, 256
"""A program keeps its slots on the chip, which bounds their number and width."""

MIN_PROGRAMS = 128
"""About the number of a GPU's multiprocessors."""
MIN_TOKENS_PER_PART = 128


def is_supported(num_slots: int, keys: Tensor) -> bool:
    is_within_limits = num_slots <= MAX_SLOTS and keys.shape[-1] <= MAX_WIDTH and keys.numel() > 0
    return is_within_limits and keys.dtype in (torch.float32, torch.float16, torch.bfloat16)


def count_parts(batch_size: int, num_tokens: int) -> int:
    """Return the number of equal parts of each image's tokens, so that a small batch fills the GPU."""
    max_count = min(MIN_PROGRAMS // batch_size, num_tokens // MIN_TOKENS_PER_PART)
    return max((count for count in range(1, max_count + 1) if num_tokens % count == 0), default=1)


@dataclass(frozen=True)
class LaunchConfig:
    N: int
    """Tokens per image."""
    K: int
    """Slots per image."""
    D: int
    """The width of tokens and slots."""
    G: int
    """Images per program."""
    BLOCK_N: int
    BLOCK_K: int
    """At least G × K."""
    BLOCK_D: int

    @classmethod
    def create(cls, num_slots: int, keys: Tensor, *, group: bool = False) -> Self:
        """Select tile sizes. With `group`, a program takes as many images as fit, if the GPU stays full."""
        batch_size, num_tokens, width = keys.shape
        # tl.dot needs an inner dimension of at least 16, and tl.arange a power of two.
        block_k, block_d = (max(16, triton.next_power_of_2(size)) for size in (num_slots, width))
        max_count = min(block_k // num_slots, batch_size // MIN_PROGRAMS) if group else 1
        group_size = max((count for count in range(1, max_count + 1) if batch_size % count == 0), default=1)
        # The largest tiles that spill no registers and fit the 99 KiB of shared memory of sm_86.
        block_n = 32 if keys.dtype != torch.float32 and block_k == 16 else 16
        return cls(num_tokens, num_slots, width, group_size, block_n, block_k, block_d)

    def launch_kernel(
        self, kernel: Any, keys: Tensor, *arguments: Any, stages: int, **constants: Any
    ) -> None:
        """Launch `kernel`. `stages` is the depth to which tiles are prefetched, in half precision."""
        stages = 1 if keys.dtype == torch.float32 else stages
        options = {"num_warps": 8, "num_stages": stages, "maxnreg": 255, "enable_fp_fusion": True}
        with torch.cuda.device_of(keys):
            kernel[(len(keys) // self.G,)](*arguments, S=self, **constants, **options)
