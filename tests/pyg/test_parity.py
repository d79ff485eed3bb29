"""The drop-in layers against PyG's: the interface, unusual inputs, and the cases that run PyG's code."""

import inspect

import pytest
import torch
import torch_geometric
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg_nn

import kgfast
from kgfast import pyg as drop_ins
from kgfast.pyg.attention import MIN_FUSED_MESSAGE_ELEMENTS
from support.drop_ins import ATTENTION_NAMES, LAYER_NAMES, assert_same, compute_results, make_example

pytestmark = pytest.mark.filterwarnings("ignore:Sparse|.*torch-scatter")


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_graph_with_the_wrong_size_is_rejected(name):
    layer, (x, edge_index, *edge_type) = make_example(name, drop_ins)
    with pytest.raises(ValueError, match=r"edge_index has \(12, 9\) sources and targets, but x has \(9, 9\)"):
        layer((x, x), kgfast.Graph.from_edge_index(edge_index, (12, 9)), *edge_type)


def test_rgcn_rejects_a_graph_without_edge_types():
    layer, (x, edge_index, _) = make_example("RGCNConv", drop_ins)
    with pytest.raises(ValueError, match="edge_type is required"):
        layer(x, kgfast.Graph.from_edge_index(edge_index, 9))


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_interface_matches_pyg(name):
    layer, _ = make_example(name, drop_ins)
    original, _ = make_example(name)
    assert isinstance(layer, type(original))
    assert repr(layer) == repr(original)
    assert inspect.signature(type(layer)) == inspect.signature(type(original))
    assert [*inspect.signature(layer.forward).parameters] == [*inspect.signature(original.forward).parameters]
    assert_same(layer.state_dict(), original.state_dict())


@pytest.mark.parametrize("name", ATTENTION_NAMES)
def test_small_cpu_graphs_run_pygs_code(name, native, pyg_forward_calls, monkeypatch):
    monkeypatch.setattr(drop_ins.attention, "MIN_FUSED_MESSAGE_ELEMENTS", MIN_FUSED_MESSAGE_ELEMENTS)
    layer = getattr(drop_ins, name)(4, 32, heads=2).to(native.device)
    x = torch.randn(9, 4, device=native.device)
    edge_index = torch.randint(9, (2, MIN_FUSED_MESSAGE_ELEMENTS // 64), device=native.device)
    small_edge_index = edge_index[:, 1:]
    for edges in (edge_index, small_edge_index.int(), kgfast.Graph.from_edge_index(small_edge_index, 9)):
        layer(x, edges)
    assert not pyg_forward_calls
    layer(x, small_edge_index)
    assert bool(pyg_forward_calls) == (native.device.type == "cpu")


@pytest.mark.parametrize("name", LAYER_NAMES)
@pytest.mark.parametrize("bias", [False, True])
def test_autocast_gives_pygs_dtype(name, bias):
    layer, arguments = make_example(name, drop_ins, bias=bias)
    original, _ = make_example(name, bias=bias)
    with torch.autocast("cpu", torch.bfloat16):
        actual = layer(*arguments)
        expected = original(*arguments)
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("name", ATTENTION_NAMES)
def test_output_is_differentiable_by_the_returned_weights(name):
    grads = []
    for layer, arguments in (make_example(name, module, dropout=0.3, edge_dim=3) for module in (drop_ins, pyg_nn)):
        torch.manual_seed(1)
        edge_attr = None if name == "GATv2Conv" else torch.randn(30, 3)
        out, (_, weights) = layer(*arguments, edge_attr, return_attention_weights=True)
        grads.append(torch.autograd.grad(out.sin().sum() + weights.square().sum(), weights))
    assert_same(*grads)


@pytest.mark.parametrize("name", ATTENTION_NAMES)
def test_csr_matrix_with_duplicate_entries_matches_pyg(name, pyg_forward_calls):
    layer, (x, edges) = make_example(name, drop_ins)
    original, _ = make_example(name)
    matrix = EdgeIndex(edges.repeat(1, 2), sparse_size=(9, 9)).sort_by("row")[0].to_sparse_csr()
    assert_same(layer(x, matrix), original(x, matrix))
    assert layer not in pyg_forward_calls


@pytest.mark.parametrize(
    ("name", "make_edge_attr"),
    [
        ("GATConv", lambda: torch.ones(1, 3)),
        ("GATConv", lambda: torch.rand(30, 1, 3)),
        ("TransformerConv", lambda: torch.ones(1, 3)),
        ("TransformerConv", lambda: torch.eye(30, 3).to_sparse()),
    ],
)
def test_edge_attr_that_pyg_reshapes_is_accepted(name, make_edge_attr):
    options = {"add_self_loops": False} if name == "GATConv" else {}
    edge_attr = make_edge_attr()
    layer, arguments = make_example(name, drop_ins, edge_dim=3, **options)
    original, _ = make_example(name, edge_dim=3, **options)
    assert_same(layer(*arguments, edge_attr), original(*arguments, edge_attr))


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_edited_edges_are_converted_again(name):
    layer, arguments = make_example(name, drop_ins)
    original, _ = make_example(name)
    for edited in arguments[1:]:
        layer(*arguments)
        edited.numpy()[..., :10] = 1
        assert_same(layer(*arguments), original(*arguments))


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_int32_edges_give_the_results_of_int64(name):
    """PyG's int32 gradients are no reference: on a CPU, torch 2.13's `gather` misreads an expanded int32 index."""
    options = {"edge_dim": 3} if name in ("GATConv", "TransformerConv") else {}
    layer, (x, edges, *edge_inputs) = make_example(name, drop_ins, **options)
    original, _ = make_example(name, **options)
    edge_inputs += [torch.randn(30, 3, requires_grad=True)] if options else []
    assert_same(
        compute_results(layer, (x, edges.int(), *edge_inputs)), compute_results(original, (x, edges, *edge_inputs))
    )


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_a_node_out_of_range_is_an_error(name):
    layer, (x, edges, *edge_type) = make_example(name, drop_ins)
    edges[0, 0] = 9
    with pytest.raises(IndexError):
        layer(x, edges, *edge_type)


def test_relation_out_of_range_falls_back_to_pyg():
    layer, (x, edges, edge_type) = make_example("RGCNConv", drop_ins, num_blocks=2)
    original, _ = make_example("RGCNConv", num_blocks=2)
    assert_same(layer(x, edges, edge_type + 1), original(x, edges, edge_type + 1))


def test_rgcn_falls_back_to_pyg_for_the_mean_that_pyg_lib_changes(monkeypatch, pyg_forward_calls):
    monkeypatch.setattr(torch_geometric.typing, "WITH_SEGMM", True)
    monkeypatch.setattr(torch_geometric.backend, "use_segment_matmul_heuristic", lambda **_: False)
    layers = [make_example("RGCNConv", drop_ins, **options) for options in ({}, {"num_bases": 2}, {"aggr": "add"})]
    for layer, arguments in layers:
        layer(*arguments)
    assert pyg_forward_calls == [layers[0][0]]


@pytest.mark.parametrize("name", ATTENTION_NAMES)
def test_no_saved_tensor_has_a_vector_per_edge(name):
    """Every tensor that is saved for the backward pass is much smaller than `[E, C]`."""
    num_edges = 2000
    width = 64
    has_edge_attr = name != "GATv2Conv"
    layer = getattr(drop_ins, name)(4, width, heads=2, dropout=0.5, edge_dim=3 if has_edge_attr else None)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: sizes.append(saved.numel()) or saved, lambda saved: saved
    ):
        layer(
            torch.randn(20, 4), torch.randint(20, (2, num_edges)), torch.randn(num_edges, 3) if has_edge_attr else None
        )
    assert 0 < max(sizes) < num_edges * width // 8
