"""The clustering kernels, against SciPy and the torch reference."""

import pytest
import torch
import torch.nn.functional as F
from helpers import HAS_GPU
from triton_compiler import compile_instead_of_launching, count_spilled_bytes

pytest.importorskip("triton")

from fg_dist.autotune import selection
from fg_dist.autotune.checks import MismatchError
from fg_dist.kernels import triton_clustering
from fg_dist.kernels.clustering_check import MAX_INITIAL_CLUSTERS, MAX_TOKENS, ClusteringCheck
from fg_dist.kernels.clustering_reference import link_by_scipy
from fg_dist.layers.clustering import Tree
from fg_dist.layers.merging import find_clusters, find_initial_clusters, merge_initial_clusters

LINKAGE_SIZES = [(2, 1), (2, 2), (2, 21), *([(64, 256), (64, 1024), (3, 1036), (1, 4100)] if HAS_GPU else [])]
MERGE_SIZES = [(2, 3, 2), (2, 4, 11), *([(64, 16, 24), (64, 32, 24), (8, 9, 64)] if HAS_GPU else [])]


def mark_kernel_test(test):
    return pytest.mark.gpu(pytest.mark.runs_kernels(test))


@pytest.fixture
def select_triton(gpu):
    selection.KERNEL_SELECTOR.selected[ClusteringCheck()] = "triton"


def create_embedding(*shape):
    return torch.randn(*shape, 8, generator=torch.Generator().manual_seed(0))


def link_on_gpu(distances):
    return Tree(*(x.cpu() for x in triton_clustering.link_by_chain(distances.to("cuda"))))


@mark_kernel_test
@pytest.mark.parametrize(("batch_size", "num_tokens"), LINKAGE_SIZES)
def test_linkage_matches_scipy(batch_size, num_tokens, gpu):
    unit_vectors = F.normalize(create_embedding(batch_size, num_tokens), dim=-1)
    distances = 1 - unit_vectors @ unit_vectors.mT
    actual, expected = link_on_gpu(distances), Tree(*link_by_scipy(distances))
    # SciPy averages in fp64, so a near tie may resolve differently in a few images of a large batch.
    is_equal = (actual.parent == expected.parent).all(dim=1)
    assert is_equal.float().mean() >= 0.9
    torch.testing.assert_close(actual.height[is_equal], expected.height[is_equal].float())
    if HAS_GPU:  # The interpreter is sequential.
        assert all(map(torch.equal, link_on_gpu(distances), actual)), "a race changed the result"


@mark_kernel_test
@pytest.mark.parametrize("values", [[0.0], [0.1], [torch.nan], [0.1, 0.3, 0.7], [torch.inf, torch.nan, 3e38]])
def test_linkage_handles_degenerate_distances(values, gpu):
    num_tokens = 300 if HAS_GPU else 9
    indices = torch.randint(
        len(values), (2, num_tokens, num_tokens), generator=torch.Generator().manual_seed(0)
    )
    tree = link_on_gpu(torch.tensor(values)[indices])
    assert tree.height[:, 1:].isfinite().all() and (tree.parent < torch.arange(num_tokens))[:, 1:].all()
    assert (tree.height.gather(1, tree.parent) >= tree.height).all()
    assert tree.cut(4)[1].unique().tolist() == [0, 1, 2, 3]


@mark_kernel_test
@pytest.mark.parametrize(("batch_size", "grid_size", "num_clusters"), MERGE_SIZES)
@pytest.mark.parametrize("case", ["random", "no_foreground", "all_background", "nan"])
def test_merging_matches_the_reference(batch_size, grid_size, num_clusters, case, select_triton):
    generator = torch.Generator().manual_seed(1)
    embedding = create_embedding(batch_size, grid_size, grid_size) * (torch.nan if case == "nan" else 1)
    # If every token is background, all costs tie at 0.
    foreground = torch.rand(batch_size, grid_size, grid_size, generator=generator) * (
        case != "all_background"
    )
    labels = torch.randint(
        1, num_clusters, (batch_size, grid_size**2), generator=generator
    )  # Cluster 0 is empty.
    inputs = embedding, None if case == "no_foreground" else foreground, labels
    expected = merge_initial_clusters(*inputs, num_clusters)
    actual = merge_initial_clusters(*(x if x is None else x.to("cuda") for x in inputs), num_clusters)
    is_equal = (actual.clusters.cpu() == expected.clusters).flatten(1).all(dim=1)
    assert is_equal.float().mean() >= 0.9
    torch.testing.assert_close(actual.costs.cpu()[is_equal], expected.costs[is_equal], atol=1e-4, rtol=1e-4)


@mark_kernel_test
def test_clustering_replays_in_a_cuda_graph(select_triton):
    first, second = create_embedding(2, 1, 3, 4)
    embedding = first.to("cuda")
    find_clusters(embedding, None, 3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        clusters = find_clusters(embedding, None, 3)
    embedding.copy_(second)
    graph.replay()
    assert torch.equal(clusters.cpu(), find_clusters(second, None, 3))


@mark_kernel_test
def test_check_accepts_correct_kernels(gpu):
    find_initial_clusters(create_embedding(1, 2, 2).to("cuda"), 2)
    ((check, outcomes),) = selection.KERNEL_SELECTOR.history
    assert not any(outcome.fault for outcome in outcomes.values())
    assert selection.KERNEL_SELECTOR.selected[check] == ("triton" if HAS_GPU else "reference")


@pytest.mark.gpu
def test_check_rejects_wrong_costs(gpu, monkeypatch):
    def merge_with_nan_costs(*inputs):
        clusters, costs = torch.ops.fg_dist.merge_greedily(*inputs)
        return clusters, costs * torch.nan

    monkeypatch.setattr(triton_clustering, "link_by_chain", link_by_scipy)
    monkeypatch.setattr(triton_clustering, "merge_in_registers", merge_with_nan_costs)
    with pytest.raises(MismatchError, match="by nan in the costs"):
        ClusteringCheck().create_benchmark(1, torch.device("cuda"))("triton")


@pytest.mark.parametrize("candidate", ["triton", "reference"])
def test_torch_compile_traces_the_selected_merge_as_one_op(candidate, monkeypatch):
    monkeypatch.setattr(selection.KERNEL_SELECTOR, "selected", {ClusteringCheck(): candidate})
    with torch._subclasses.FakeTensorMode():
        embedding, labels = torch.empty(2, 3, 3, 8, device="cuda"), torch.empty(2, 9, device="cuda")
        graph = torch._dynamo.export(lambda *x: merge_initial_clusters(x[0], None, x[1], 4).costs)(
            embedding, labels
        )[0]
    assert ("merge_in_registers" if candidate == "triton" else "merge_greedily") in graph.code


@pytest.mark.slow
@pytest.mark.parametrize(
    ("num_tokens", "num_clusters", "max_spill_bytes"),
    [(1024, 24, 0), (MAX_TOKENS, MAX_INITIAL_CLUSTERS, 512)],
)
def test_kernels_compile_for_sm_90(num_tokens, num_clusters, max_spill_bytes, monkeypatch, tmp_path):
    binaries = compile_instead_of_launching(monkeypatch)
    triton_clustering.link_by_chain(torch.empty(0, num_tokens, num_tokens))
    triton_clustering.merge_in_registers(
        torch.empty(1, num_clusters, num_clusters, 2), torch.empty(1, num_clusters, 2)
    )
    assert [x.name for x in binaries] == ["link_chain", "merge_cheapest"]
    assert "ld.global.nc" not in binaries[0].asm["ptx"], "the read-only cache would miss the kernel's stores"
    assert max(count_spilled_bytes(binary, tmp_path) for binary in binaries) <= max_spill_bytes
