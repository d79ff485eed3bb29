"""The accepted formats of `edge_index`, and the caching of their conversion to a `Graph`."""

import gc
import weakref

import pytest
import torch
from nn.cases import EDGE_FORMATS, compute_output_and_grads, make_adjacency, make_distinct_edges, make_random_edges
from torch.testing import assert_close

from kgfast import DAN, DANLayer, Graph
from kgfast.nn._edges import as_graph

parametrize_format = pytest.mark.parametrize("edge_format", EDGE_FORMATS)


@parametrize_format
@pytest.mark.parametrize("add_self_loops", [False, True])
def test_every_format_gives_the_same_result(native, edge_format, add_self_loops):
    layer = DANLayer((5, 6), 4, heads=2, add_self_loops=add_self_loops).to(native.device)
    x = tuple(torch.randn(shape, device=native.device, requires_grad=True) for shape in ((9, 5), (7, 6)))
    edges = make_distinct_edges(9, 7).to(native.device)
    expected = compute_output_and_grads(layer(x, edges[:, edges[1].argsort()]), x)
    assert_close(compute_output_and_grads(layer(x, EDGE_FORMATS[edge_format](edges, (9, 7))), x), expected)


@pytest.mark.parametrize("edge_format", ["int32", "strided", "EdgeIndex", "Graph"])
def test_edge_attr_and_weights_follow_the_order_of_edge_index(native, edge_format):
    layer = DANLayer(5, 4, edge_dim=3).to(native.device)
    x = torch.randn(9, 5, device=native.device)
    edges = make_random_edges().to(native.device)
    edge_attr = torch.randn(30, 3, device=native.device)
    order = edges[1].argsort()
    expected, (_, sorted_weights) = layer(x, edges[:, order], edge_attr[order], return_attention_weights=True)
    out, (returned_edges, weights) = layer(
        x, EDGE_FORMATS[edge_format](edges, (9, 9)), edge_attr, return_attention_weights=True
    )
    assert_close((out, returned_edges, weights[order]), (expected, edges, sorted_weights))


def test_duplicates_in_an_uncoalesced_matrix_count_separately():
    layer = DANLayer(5, 4, edge_dim=3)
    x = torch.randn(9, 5)
    edges = make_random_edges()
    edge_attr = torch.randn(30, 3)
    assert_close(layer(x, make_adjacency(edges, (9, 9), edge_attr)), layer(x, edges, edge_attr))


@pytest.mark.parametrize("edge_format", ["uncoalesced", "csr", "csc"])
def test_weights_of_a_sparse_matrix_with_self_loops(edge_format):
    layer = DANLayer(5, 4, heads=2, add_self_loops=True)
    x = torch.randn(9, 5)
    edges = make_distinct_edges()
    _, (matrix, weights) = layer(x, EDGE_FORMATS[edge_format](edges, (9, 9)), return_attention_weights=True)
    _, (edge_index, edge_weights) = layer(x, edges, return_attention_weights=True)
    assert_close(matrix.to_dense(), make_adjacency(edge_index, (9, 9), edge_weights).to_dense())
    assert torch.equal(matrix.values(), weights)


@parametrize_format
@pytest.mark.parametrize("add_self_loops", [False, True])
def test_layers_share_one_conversion(native, conversions, edge_format, add_self_loops):
    x = torch.randn(9, 5, device=native.device)
    edges = EDGE_FORMATS[edge_format](make_distinct_edges().to(native.device), (9, 9))
    conversions.clear()
    for _ in range(3):
        DANLayer(5, 4, add_self_loops=add_self_loops).to(native.device)(x, edges)
    assert len(conversions) == (0 if edge_format == "Graph" and not add_self_loops else 1)


def test_cache_distinguishes_sizes_and_self_loop_settings():
    edges = make_random_edges()
    for num_nodes, add_self_loops in ((9, False), (12, False), (9, True), (9, False)):
        layer = DANLayer(5, 4, add_self_loops=add_self_loops)
        x = torch.randn(num_nodes, 5)
        assert torch.equal(layer(x, edges), layer(x, edges.clone()))


def test_an_edit_in_place_converts_again(native, conversions):
    layer = DANLayer(5, 4).to(native.device)
    x = torch.randn(9, 5, device=native.device)
    edges = make_random_edges().to(native.device)
    before = layer(x, edges)
    edges[0].fill_(2)
    after = [layer(x, edges) for _ in range(2)]
    assert len(conversions) == 2
    assert torch.equal(after[1], layer(x, edges.clone()))
    assert not torch.equal(after[0], before)


@pytest.mark.parametrize(
    ("edge_format", "get_sources"),
    [
        ("int64", lambda edges: edges.numpy()[0]),
        ("int64", lambda edges: edges.data[0]),
        ("EdgeIndex", lambda edges: edges.as_tensor()[0]),
        ("uncoalesced", lambda matrix: matrix._indices()[1]),
        ("csr", lambda matrix: matrix.col_indices()),
    ],
)
def test_edit_that_bypasses_the_version_counter_is_detected(edge_format, get_sources):
    layer = DANLayer(5, 4)
    x = torch.randn(9, 5)
    edges = EDGE_FORMATS[edge_format](torch.tensor([[0, 1], [2, 3]]), (9, 9))
    layer(x, edges)
    get_sources(edges)[0] = 5
    assert torch.equal(layer(x, edges), layer(x, torch.tensor([[5, 1], [2, 3]])))


def test_edit_through_data_is_detected_on_cuda(native):
    class FakeCudaTensor(torch.Tensor):
        is_cuda = True  # so that a CPU tensor takes the same code path as a CUDA tensor

    layer = DANLayer(5, 4).to(native.device)
    x = torch.randn(9, 5, device=native.device)
    edges = torch.tensor([[0, 1], [2, 3]], device=native.device).as_subclass(FakeCudaTensor)
    layer(x, edges)
    edges.data[0, 0] = 5
    assert torch.equal(layer(x, edges), layer(x, torch.tensor([[5, 1], [2, 3]], device=native.device)))


def test_an_edit_between_forward_and_backward_changes_nothing():
    layer = DANLayer(5, 4)
    x = torch.randn(9, 5, requires_grad=True)
    edges = make_random_edges()
    expected = compute_output_and_grads(layer(x, edges), [x])
    out = layer(x, edges)
    edges.zero_()
    layer(x, edges)
    assert_close(compute_output_and_grads(out, [x]), expected, rtol=0, atol=0)


@parametrize_format
def test_cached_graph_is_freed_with_its_tensor(edge_format):
    edges = EDGE_FORMATS[edge_format](make_distinct_edges(), (9, 9))
    graph_reference = weakref.ref(as_graph(edges, (9, 9), True))
    assert graph_reference() is not None
    del edges
    assert graph_reference() is None


def test_an_edit_frees_the_old_conversion():
    edges = make_random_edges()
    graph_reference = weakref.ref(as_graph(edges, (9, 9), False))
    as_graph(edges.zero_(), (9, 9), False)
    assert graph_reference() is None


@pytest.mark.parametrize("edge_format", ["int64", "csr", "Graph"])
def test_inference_mode_then_training(native, edge_format):
    layer = DANLayer(5, 4, add_self_loops=True).to(native.device)
    x = torch.randn(9, 5, device=native.device)
    edges = EDGE_FORMATS[edge_format](make_distinct_edges().to(native.device), (9, 9))
    with torch.inference_mode():
        expected = layer(x, edges)
    out = layer(x, edges)
    out.sum().backward()
    assert torch.equal(out, expected)
    assert layer.att_src.grad.any()


def test_edges_made_and_edited_under_inference_mode(native):
    layer = DANLayer(5, 4).to(native.device)
    x = torch.randn(9, 5, device=native.device)
    with torch.inference_mode():
        edges = make_random_edges().to(native.device)
        layer(x, edges)
        edges[0] = 2
        assert torch.equal(layer(x, edges), layer(x, edges.clone()))


@pytest.mark.parametrize("uses_typed_graph", [False, True])
def test_dan_converts_edges_and_types_once(conversions, uses_typed_graph):
    model = DAN(4, num_relations=3)
    x = torch.randn(9, 4)
    edges = make_random_edges()
    edge_type = torch.randint(3, (30,))
    inputs = (Graph.from_edge_index(edges, 9, edge_type),) if uses_typed_graph else (edges, edge_type)
    for _ in range(3):
        model(x, *inputs)
    assert len(conversions) == 2


def test_dan_detects_an_edit_to_edge_index_or_edge_type():
    model = DAN(4, num_relations=3)
    x = torch.randn(9, 4)
    edges = make_random_edges()
    edge_type = torch.randint(3, (30,))
    for edited in (edges[1], edge_type):
        before = model(x, edges, edge_type)
        edited[:15] = 2
        after = model(x, edges, edge_type)
        assert torch.equal(after, model(x, edges.clone(), edge_type.clone()))
        assert not torch.equal(after, before)


def test_dan_frees_the_graphs_of_deleted_edges():
    def count_graphs():
        gc.collect()
        return sum(type(instance) is Graph for instance in gc.get_objects())

    model = DAN(4, num_relations=3)
    x = torch.randn(9, 4)
    edge_type = torch.randint(3, (30,))
    before = count_graphs()
    for _ in range(3):
        model(x, make_random_edges(), edge_type)
    assert count_graphs() == before
