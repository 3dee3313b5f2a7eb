"""Checking and timing the clustering kernels against their references."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fg_dist.autotune.checks import TIMING_COUNT, Benchmark, MismatchError
from fg_dist.autotune.selection import KERNEL_SELECTOR
from fg_dist.kernels import HAS_TRITON, clustering_reference
from fg_dist.utils.timing import measure_min_seconds

if HAS_TRITON:
    from fg_dist.kernels import triton_clustering

MAX_TOKENS, MAX_INITIAL_CLUSTERS = 8192, 64
"""The largest sizes for the kernels, which keep their state in registers."""
TOLERANCE = 1e-4
_MAX_TIMING_SECONDS = 0.1


class ClusteringCheck(NamedTuple):
    """One fixed case for both kernels. Its tokens span more than one warp, to expose data races."""

    num_tokens: int = 36
    cluster_count: int = 12

    @property
    def candidates(self) -> tuple[str, ...]:
        return "triton", "reference"

    @property
    def label(self) -> str:
        return "Clustering"

    def get_cache_key(self) -> str:
        return repr(self)

    def create_benchmark(self, batch_size: int, device: torch.device) -> Benchmark:
        inputs = self._create_inputs()
        expected = _run_candidate("reference", *inputs)
        inputs = [x.to(device) for x in inputs]

        def measure_kernels(candidate: str) -> float:
            actual = _run_candidate(candidate, *inputs)
            for name, values in expected.items():
                difference = actual[name].cpu().double() - values
                error = difference.masked_fill(actual[name].cpu() == values, 0).abs().max().item()
                if not error <= TOLERANCE:
                    raise MismatchError(f"differs by {error:.2g} in the {name}")
            # The reference spends its time on the CPU, so this measures wall-clock time.
            call = partial(_run_candidate, candidate, *inputs)
            return 1000 * measure_min_seconds(
                call, device, max_count=TIMING_COUNT, max_seconds=_MAX_TIMING_SECONDS
            )

        return measure_kernels

    def _create_inputs(self) -> list[Tensor]:
        """Return the `distances`, `pair_stats` and `cluster_stats` of two images, on the CPU."""
        generator = torch.Generator().manual_seed(0)
        with torch.autocast("cpu", enabled=False):
            unit = F.normalize(torch.randn(2, self.num_tokens, 8, generator=generator), dim=-1)
            # The last cluster stays empty.
            labels = torch.randint(self.cluster_count - 1, unit.shape[:2], generator=generator)
            members = F.one_hot(labels, self.cluster_count).float()
            sums, contacts = members.mT @ unit, members[:, 1:].mT @ members[:, :-1]
            foreground = members * torch.rand(2, self.num_tokens, 1, generator=generator)
            return [
                1 - unit @ unit.mT,
                torch.stack([sums @ sums.mT, contacts + contacts.mT], dim=-1),
                torch.stack([members.sum(dim=1), foreground.sum(dim=1)], dim=-1),
            ]


def should_use_triton(device: torch.device) -> bool:
    """Return whether the kernels are correct and faster on `device`. The first call runs the check."""
    if not HAS_TRITON or device.type != "cuda":
        return False
    return KERNEL_SELECTOR.select_candidate(ClusteringCheck(), device, batch_size=1) == "triton"


def _run_candidate(
    candidate: str, distances: Tensor, pair_stats: Tensor, cluster_stats: Tensor
) -> dict[str, Tensor]:
    if candidate == "triton":
        tree = triton_clustering.link_by_chain(distances)
        merges = triton_clustering.merge_in_registers(pair_stats, cluster_stats)
    else:
        tree = clustering_reference.link_by_scipy(distances)
        merges = clustering_reference.merge_greedily(pair_stats, cluster_stats)
    return dict(zip(("parents", "heights", "clusters", "costs"), (*tree, *merges), strict=True))
