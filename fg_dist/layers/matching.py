"""Optimal one-to-one matching between two sets of K slots."""

import numpy as np
import scipy
import torch
from torch import Tensor

MAX_SLOTS_ON_DEVICE = 12
"""The maximum K for matching on the GPU. The search enumerates all subsets, so it costs O(2^K)."""


def solve_assignment(scores: Tensor) -> Tensor:
    """Return the column (B, K) assigned to each row of `scores` (B, K, K), maximising the total score."""
    finite = scores.float().nan_to_num(0, 0, 0)  # The training loop reports a diverged run.
    if scores.is_cuda and scores.shape[1] <= MAX_SLOTS_ON_DEVICE:
        return assign_by_subsets(finite)
    return _assign_on_cpu(finite)


def assign_by_subsets(scores: Tensor) -> Tensor:
    """Match by dynamic programming in K steps of fixed shape, without synchronising."""
    batch_size, count, _ = scores.shape
    subsets = torch.arange(2**count, device=scores.device)
    bits = 2 ** torch.arange(count, device=scores.device)
    # best[b, s] is the maximum total for assigning the preceding rows to the columns in subset s. Each
    # row flips one bit. Only paths that set a new bit every time reach the full subset after K rows.
    best = torch.where(subsets == 0, 0.0, -torch.inf).expand(batch_size, -1)
    last_columns = []
    for row in scores.unbind(dim=1):
        best, last_column = (best[:, subsets[:, None] ^ bits] + row[:, None]).max(dim=-1)
        last_columns.append(last_column)

    subset, columns = subsets[-1].expand(batch_size, 1), []
    for last_column in reversed(last_columns):
        columns.append(last_column.gather(1, subset))
        subset = subset ^ bits[columns[-1]]
    return torch.cat(columns[::-1], dim=1)


@torch.library.custom_op("fg_dist::assign", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _assign_on_cpu(scores: Tensor) -> Tensor:
    """Run SciPy's Hungarian method as an operator that torch.compile can trace. This synchronises."""
    columns = [scipy.optimize.linear_sum_assignment(x, maximize=True)[1] for x in scores.cpu().numpy()]
    return torch.from_numpy(np.stack(columns)).to(scores.device)


_assign_on_cpu.register_fake(lambda scores: scores.new_empty(scores.shape[:2], dtype=torch.long))
