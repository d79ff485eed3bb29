"""`neighbor_aggregate` as a weighted sum, a mean and a maximum, compared with PyG and torch."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch_geometric.utils import scatter

import kgfast
from speed.baselines import build_weighted_sums, compile_baseline, count_aggregation_bytes
from speed.graphs import Edges
from speed.harness import KGFAST, Case
from speed.shapes import Shape

BASE_SHAPE = Shape()
SWEPT_FIELDS = Shape._fields


def _build_weighted_case(shape: Shape, edges: Edges, graph: kgfast.Graph, include_slow: bool) -> Case:
    options = {"dtype": shape.torch_dtype, "device": edges.device, "requires_grad": True}
    weight = torch.randn(len(edges), shape.heads, **options)
    value = torch.randn(edges.num_nodes, shape.heads, shape.head_width, **options)

    implementations = {KGFAST: lambda: kgfast.neighbor_aggregate(value, graph, weight=weight)}
    weighted_sums = build_weighted_sums(edges, shape.heads, include_slow)
    for baseline, weighted_sum in weighted_sums.items():
        implementations[baseline] = partial(weighted_sum, weight, value)
    if include_slow:
        implementations["torch.compile"] = compile_baseline(lambda: weighted_sums["PyG"](weight, value))
    traffic_bytes = count_aggregation_bytes(edges, value)
    return Case("neighbor_aggregate, weighted sum", (weight, value), implementations, traffic_bytes)


def _build_unweighted_case(shape: Shape, edges: Edges, graph: kgfast.Graph, reduce: str) -> Case:
    source, target = edges.index
    num_nodes = edges.num_nodes
    # The implementations break ties in a maximum differently, so each column is a permutation of distinct values.
    permutations = torch.rand(num_nodes, shape.width, device=edges.device).argsort(0)
    value = ((permutations + 1) / num_nodes).requires_grad_()
    ones = value.new_ones(len(edges))
    adjacency = torch.sparse_csr_tensor(edges.ptr, source, ones, (num_nodes, num_nodes), check_invariants=False)

    def reduce_with_scatter() -> Tensor:
        return scatter(value.index_select(0, source), target, dim=0, dim_size=num_nodes, reduce=reduce)

    implementations = {
        KGFAST: lambda: kgfast.neighbor_aggregate(value.unsqueeze(1), graph, reduce=reduce).squeeze(1),
        "PyG": reduce_with_scatter,
        "embedding_bag": lambda: embedding_bag(source, value, edges.ptr, mode=reduce, include_last_offset=True),
        "torch.sparse": lambda: torch.sparse.mm(adjacency, value, reduce),
    }
    return Case(f"neighbor_aggregate, {reduce}", (value,), implementations)


def build_cases(shape: Shape, edges: Edges, include_slow: bool) -> Iterator[Case]:
    """The mean and the maximum are measured only at the base width, head count and dtype."""
    graph = kgfast.Graph.from_edge_index(edges.index, edges.num_nodes)
    yield _build_weighted_case(shape, edges, graph, include_slow)
    if (shape.width, shape.heads, shape.dtype) == (BASE_SHAPE.width, BASE_SHAPE.heads, BASE_SHAPE.dtype):
        for reduce in ("mean", "max"):
            yield _build_unweighted_case(shape, edges, graph, reduce)
