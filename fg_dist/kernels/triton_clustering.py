"""Triton kernels for `clustering_reference`, as torch ops. Each is one launch, with one program per image."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fg_dist.kernels.clustering_reference import NON_ADJACENT_COST, allocate_merges

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _get_element(vector: tl.tensor, is_selected: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_selected, vector, 0), axis=0)


@triton.jit(do_not_specialize=["num_tokens"])
def link_chain(
    distances: tl.tensor, parents: tl.tensor, heights: tl.tensor, num_tokens: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Run the nearest-neighbour chain in place on `distances`, which must be finite and exactly symmetric.

    The chain is a linked list in registers. A merge keeps the lower id, so token 0 always comes first.
    """
    offset = tl.program_id(0).to(tl.int64) * num_tokens
    distances += offset * num_tokens
    ids = tl.arange(0, BLOCK)
    sizes = tl.where(ids < num_tokens, 1.0, 0.0)
    predecessors = tl.full((BLOCK,), -1, tl.int32)
    tip = 0
    previous = -1
    merge_count = 0
    step = 0
    # N − 1 merges remove at most two elements each from the chain, and every other step appends one.
    while (merge_count < num_tokens - 1) & (step < 3 * num_tokens):
        is_other = (sizes > 0) & (ids != tip)
        tip_row = tl.load(distances + tip * num_tokens + ids, mask=is_other, other=INFINITY)
        height = tl.min(tip_row, axis=0)
        # `previous` wins a tie, as -1. Distances then fall strictly along the chain, so it has no cycle.
        ranks = tl.where(ids == previous, -1, ids)
        nearest = tl.min(tl.where(tip_row == height, ranks, num_tokens - 1), axis=0)
        if nearest < 0:
            is_other = is_other & (ids != previous)
            previous_row = tl.load(distances + previous * num_tokens + ids, mask=is_other, other=0.0)
            masked_row = tl.where(is_other, tip_row, 0.0)
            tip_size = _get_element(sizes, ids == tip)
            previous_size = _get_element(sizes, ids == previous)
            size = tip_size + previous_size
            merged = masked_row * (tip_size / size) + previous_row * (previous_size / size)
            # A mean that is rounded below both of its terms would invalidate the rest of the chain.
            merged = tl.maximum(merged, tl.minimum(masked_row, previous_row))
            merged = tl.minimum(merged, tl.maximum(masked_row, previous_row))
            kept = tl.minimum(tip, previous)
            absorbed = tl.maximum(tip, previous)
            # Threads read elements that other threads write, both before and after these stores.
            tl.debug_barrier()
            tl.store(distances + kept * num_tokens + ids, merged, mask=is_other)
            tl.store(distances + ids * num_tokens + kept, merged, mask=is_other)
            tl.store(parents + offset + absorbed, kept.to(tl.int64))
            tl.store(heights + offset + absorbed, height)
            tl.debug_barrier()
            sizes = tl.where(ids == kept, size, tl.where(ids == absorbed, 0.0, sizes))
            tip = tl.maximum(_get_element(predecessors, ids == previous), 0)
            previous = _get_element(predecessors, ids == tip)
            merge_count += 1
        else:
            predecessors = tl.where(ids == nearest, tip, predecessors)
            previous = tip
            tip = nearest
        step += 1


@torch.library.custom_op("fg_dist::link_by_chain", mutates_args=())
def link_by_chain(distances: Tensor) -> tuple[Tensor, Tensor]:
    """See `clustering_reference.link_by_scipy`. The heights are fp32."""
    batch_size, num_tokens, _ = distances.shape
    symmetric = torch.maximum(distances, distances.mT).float().contiguous().nan_to_num_(0, 0, 0)
    parents, heights = _allocate_tree(distances)
    block = max(128, triton.next_power_of_2(num_tokens))
    with torch.cuda.device_of(distances):
        outputs, warp_count = (parents.zero_(), heights.fill_(torch.inf)), min(max(4, block // 256), 16)
        link_chain[(batch_size,)](symmetric, *outputs, num_tokens, BLOCK=block, num_warps=warp_count)
    return parents, heights


@link_by_chain.register_fake
def _allocate_tree(distances: Tensor) -> tuple[Tensor, Tensor]:
    shape = distances.shape[:2]
    return distances.new_empty(shape, dtype=torch.long), distances.new_empty(shape, dtype=torch.float32)


@triton.jit
def _add_row_and_column(matrix: tl.tensor, ids: tl.tensor, source: tl.tensor, target: tl.tensor) -> tl.tensor:
    row = tl.sum(tl.where(ids[:, None] == source, matrix, 0.0), axis=0)
    matrix += tl.where(ids[:, None] == target, row[None, :], 0.0)
    column = tl.sum(tl.where(ids[None, :] == source, matrix, 0.0), axis=1)
    return matrix + tl.where(ids[None, :] == target, column[:, None], 0.0)


@triton.jit
def _compute_costs(
    cosines: tl.tensor,
    contacts: tl.tensor,
    sizes: tl.tensor,
    foreground: tl.tensor,
    mean_distance: tl.tensor,
    APART: tl.constexpr,
) -> tl.tensor:
    # `div_rn` and `sqrt_rn` round as torch does. Triton's default versions are approximate.
    pair_sizes = sizes[:, None] * sizes[None, :]
    distances = tl.div_rn(1 - tl.div_rn(cosines, tl.maximum(pair_sizes, 1.0)), mean_distance)
    background = 1 - tl.div_rn(foreground, tl.maximum(sizes, 1.0))
    either_is_foreground = 1 - background[:, None] * background[None, :]
    weights = tl.sqrt_rn(tl.where(either_is_foreground < 0, 0.0, either_is_foreground))
    costs = weights * (distances + tl.where(contacts == 0, APART, 0.0))
    return tl.where((pair_sizes > 0) & (tl.abs(costs) < INFINITY), costs, -1.0)


@triton.jit
def merge_cheapest(
    pair_stats: tl.tensor,
    cluster_stats: tl.tensor,
    clusters: tl.tensor,
    costs: tl.tensor,
    M: tl.constexpr,
    APART: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run all M − 1 merges in registers. No thread reads global memory that another has written."""
    image = tl.program_id(0).to(tl.int64)
    ids = tl.arange(0, BLOCK)
    is_cluster = ids < M
    is_pair = is_cluster[:, None] & is_cluster[None, :]
    pairs = ids[:, None] * M + ids[None, :]
    cosines = tl.load(pair_stats + 2 * (image * M * M + pairs), mask=is_pair, other=0.0)
    contacts = tl.load(pair_stats + 2 * (image * M * M + pairs) + 1, mask=is_pair, other=0.0)
    sizes = tl.load(cluster_stats + 2 * (image * M + ids), mask=is_cluster, other=0.0)
    foreground = tl.load(cluster_stats + 2 * (image * M + ids) + 1, mask=is_cluster, other=0.0)
    num_tokens = tl.sum(sizes, axis=0)
    mean_distance = 1 - tl.div_rn(tl.sum(tl.sum(cosines, axis=1), axis=0), num_tokens * num_tokens)
    mean_distance = tl.where(mean_distance < 1e-6, 1e-6, mean_distance)  # `tl.maximum` would drop a NaN.

    can_merge = is_pair & (ids[:, None] < ids[None, :])
    labels = ids
    tl.store(clusters + (image * M + M - 1) * M + ids, labels.to(tl.int64), mask=is_cluster)
    for step in range(M - 1):
        candidates = _compute_costs(cosines, contacts, sizes, foreground, mean_distance, APART)
        candidates = tl.where(can_merge, candidates, INFINITY)
        cost = tl.min(tl.min(candidates, axis=1), axis=0)
        best_pair = tl.min(tl.min(tl.where(candidates == cost, pairs, M * M), axis=1), axis=0)
        kept = best_pair // M
        absorbed = best_pair % M
        cosines = _add_row_and_column(cosines, ids, absorbed, kept)
        contacts = _add_row_and_column(contacts, ids, absorbed, kept)
        sizes += tl.where(ids == kept, _get_element(sizes, ids == absorbed), 0.0)
        foreground += tl.where(ids == kept, _get_element(foreground, ids == absorbed), 0.0)
        can_merge = can_merge & (ids[:, None] != absorbed) & (ids[None, :] != absorbed)
        # Labels are consecutive, so those above the absorbed cluster's fall by one.
        kept_label = _get_element(labels, ids == kept)
        absorbed_label = _get_element(labels, ids == absorbed)
        labels = tl.where(
            labels == absorbed_label, kept_label, labels - (labels > absorbed_label).to(tl.int32)
        )
        tl.store(clusters + (image * M + M - 2 - step) * M + ids, labels.to(tl.int64), mask=is_cluster)
        tl.store(costs + image * (M - 1) + M - 2 - step, cost)


@torch.library.custom_op("fg_dist::merge_in_registers", mutates_args=())
def merge_in_registers(pair_stats: Tensor, cluster_stats: Tensor) -> tuple[Tensor, Tensor]:
    """See `clustering_reference.merge_greedily`."""
    batch_size, cluster_count, _ = cluster_stats.shape
    clusters, costs = allocate_merges(pair_stats, cluster_stats)
    block = max(32, triton.next_power_of_2(cluster_count))
    tensors = (pair_stats.float().contiguous(), cluster_stats.float().contiguous(), clusters, costs)
    options = {"num_warps": block // 8, "enable_fp_fusion": False}
    with torch.cuda.device_of(cluster_stats):
        merge_cheapest[(batch_size,)](
            *tensors, M=cluster_count, APART=NON_ADJACENT_COST, BLOCK=block, **options
        )
    return clusters, costs


merge_in_registers.register_fake(allocate_merges)
