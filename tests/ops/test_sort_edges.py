"""The kernel that builds a `Graph`, against its reference implementation."""

import pytest
import torch

import kgfast
from kgfast._native import CHUNK_EDGES
from kgfast.graph import group_edges

DEGREES = {
    "empty": [0, 0],
    "one row": [3],
    "no hub": [CHUNK_EDGES, 0, 5, CHUNK_EDGES],
    "most chunks": [CHUNK_EDGES + 1] * 9,
    "aligned hubs": [2 * CHUNK_EDGES, CHUNK_EDGES, 3 * CHUNK_EDGES],
    "unaligned hubs": [1, CHUNK_EDGES + 1, 0, 1000, 3, 2 * CHUNK_EDGES - 1, 2 * CHUNK_EDGES + 1, 0],
    "more rows than edges": [0] * 700 + [2] + [0] * 300,
}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize("degrees", DEGREES.values(), ids=DEGREES)
def test_graph_equals_the_reference(kernels, degrees, dtype):
    target = torch.repeat_interleave(torch.tensor(degrees))
    target = target[torch.randperm(len(target))]
    edge_index = torch.stack([torch.randint(5, target.shape), target]).to(kernels.device, dtype)
    edge_type = torch.randint(3, target.shape).to(kernels.device, dtype)
    arguments = (edge_index, (5, len(degrees)), edge_type)
    with kgfast.use_backend("reference"):
        expected = kgfast.Graph.from_edge_index(*arguments, num_relations=3)
    assert kernels.sort_count == 0

    graph = kgfast.Graph.from_edge_index(*arguments, num_relations=3)
    assert kernels.sort_count == 3
    torch.testing.assert_close(graph.get_tensors(), expected.get_tensors(), rtol=0, atol=0)
    in_degree = kgfast.neighbor_aggregate(torch.ones(5, 1, 1, device=kernels.device), graph)
    assert in_degree.flatten().tolist() == degrees


@pytest.mark.kernels
@pytest.mark.parametrize(("row", "row_count"), [(-1, 2), (2, 2), (2**32, 2), (0, 0)])
def test_cpu_kernel_rejects_a_row_out_of_range(row, row_count):
    with pytest.raises(IndexError, match="input_row"):
        group_edges(torch.tensor([row]), row_count, torch.tensor([0]))
