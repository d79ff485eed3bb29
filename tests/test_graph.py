import copy
import pickle

import pytest
import torch

from kgfast import Graph
from kgfast._native import CHUNK_EDGES
from support.op_inputs import make_graph

EDGES = torch.tensor([[2, 0, 2, 2], [1, 3, 1, 0]])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_returns_edges_in_the_input_order(dtype):
    types = torch.tensor([1, 0, 4, 1])
    graph = Graph.from_edge_index(EDGES.to(dtype), (3, 6), types.to(dtype))
    assert (graph.size, graph.num_edges, graph.num_relations) == ((3, 6), 4, 5)
    for clone in (graph, copy.deepcopy(graph), pickle.loads(pickle.dumps(graph)), graph.to("cpu")):
        assert torch.equal(clone.edge_index, EDGES) and torch.equal(clone.edge_type, types)


def test_size_defaults_to_the_largest_index():
    assert Graph.from_edge_index(EDGES).size == (4, 4)
    assert Graph.from_edge_index(EDGES, 7).size == (7, 7)
    assert Graph.from_edge_index(EDGES[:, :0]).size == (0, 0)


def test_graph_copies_its_edges():
    edges = EDGES.int()
    graph = Graph.from_edge_index(edges)
    edges.fill_(10**6)
    assert torch.equal(graph.edge_index, EDGES)


@pytest.mark.parametrize("degrees", [[CHUNK_EDGES + 1] * 9, [CHUNK_EDGES] * 3, [0, 5 * CHUNK_EDGES, 0, 1000, 3], []])
def test_chunks_cover_every_hub_exactly(degrees):
    graph = make_graph(degrees)
    for order in (graph.by_target, graph.by_source, graph.by_relation):
        ptr = order.ptr.tolist()
        row_count = len(ptr) - 1
        hubs = [row for row in range(row_count) if ptr[row + 1] - ptr[row] > CHUNK_EDGES]
        expected = [(row, begin) for row in hubs for begin in range(ptr[row], ptr[row + 1], CHUNK_EDGES)]
        chunks = list(zip(order.chunk_row.tolist(), order.chunk_begin.tolist(), strict=True))
        assert chunks[: len(expected)] == expected
        assert all(row == row_count for row, _ in chunks[len(expected) :])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"size": (2, 4)}, IndexError, r"edge_index\[0\] holds 2"),
        ({"size": (3, 3)}, IndexError, r"edge_index\[1\] holds 3"),
        ({"edge_index": -EDGES}, IndexError, "edge_index"),
        ({"edge_index": EDGES + 2**32, "size": 4}, IndexError, "edge_index"),
        ({"edge_index": EDGES + 2**32}, ValueError, "size"),
        ({"edge_index": EDGES.T}, ValueError, "edge_index"),
        ({"edge_index": EDGES.float()}, TypeError, "edge_index"),
        ({"edge_index": EDGES.tolist()}, TypeError, "edge_index"),
        ({"size": -1}, ValueError, "size"),
        ({"size": (4, 4, 4)}, TypeError, "size"),
        ({"size": 4.0}, TypeError, "size"),
        ({"edge_type": torch.tensor([0, 1])}, ValueError, "edge_type"),
        ({"edge_type": torch.tensor([0, 1, -1, 0])}, IndexError, "edge_type"),
        ({"edge_type": torch.tensor([0, 1, 2, 0]), "num_relations": 2}, IndexError, "edge_type"),
        ({"edge_type": torch.zeros(4)}, TypeError, "edge_type"),
    ],
)
def test_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        Graph.from_edge_index(**{"edge_index": EDGES} | arguments)
