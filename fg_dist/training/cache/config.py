"""The config of the cache of frozen outputs."""

from dataclasses import dataclass
from typing import Literal

from fg_dist.config.field_types import NonNegative, OptionalPath


@dataclass
class CacheConfig:
    token_cache: Literal["auto", "always", "never"] = "auto"
    """Whether to cache the ViT trunk's tokens on disk. `auto` does if that saves time and fits the disk."""
    token_folder: OptionalPath = None
    """Directory that keeps cached tokens and pseudo-masks for other runs. By default they are deleted."""
    cache_gib: NonNegative | Literal["auto"] = 0
    """Memory for caching the frozen networks' outputs, in GiB per process. A GPU uses at most half of its
    free memory. `auto` is that limit on a GPU, and 0 on a CPU."""
