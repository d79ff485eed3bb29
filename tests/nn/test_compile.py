"""The layers under `torch.compile`."""

import pytest
import torch
from nn.cases import EDGE_FORMATS, LAYERS, compute_output_and_grads, make_random_edges
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from kgfast import DAN, DANLayer, Graph, neighbor_aggregate

# The third size runs the code that was compiled for the second. It also has hubs.
SIZES = [(9, 30), (14, 600), (3, 1500)]
# The two forms differ only in what Dynamo sees, so the backward pass is traced for one.
parametrize_format = pytest.mark.parametrize(("edge_format", "backend"), [("int64", "aot_eager"), ("Graph", "eager")])

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_compiler")]


def compile_fullgraph(module, backend="aot_eager", **options):
    return torch.compile(module, fullgraph=True, backend=backend, **options)


def assert_matches_eager(module, compiled, x, *inputs):
    leaves = [leaf.requires_grad_() for leaf in tree_leaves(x) if isinstance(leaf, torch.Tensor)]
    outputs = compiled(x, *inputs), module(x, *inputs)
    if leaves:
        outputs = [compute_output_and_grads(out, [*leaves, *module.parameters()]) for out in outputs]
    assert_close(*outputs, rtol=1e-4, atol=1e-4)


# Each of these layers contains the previous one, so it can reuse that one's compiled subgraphs.
NESTED_LAYERS = ["LogicRules", "LAN", "NeighborT"]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "names", [*([name] for name in LAYERS if name not in NESTED_LAYERS), NESTED_LAYERS], ids=", ".join
)
def test_compiled_layer_matches_eager(names, dynamic):
    for name in names:
        torch.manual_seed(0)
        make_layer, make_arguments = LAYERS[name]
        layer = make_layer()
        is_fullgraph = name.startswith(("DAN", "AutoDistiller", "Aggregator mean"))  # other shapes depend on the data
        # Tracing the backward pass for symbolic sizes is slow, and the tests of changing sizes do it.
        backend = "aot_eager" if is_fullgraph and not dynamic else "eager"
        compiled = torch.compile(layer, dynamic=dynamic, fullgraph=is_fullgraph, backend=backend)
        # A size that equals the width would be tied to it, and so be a constant.
        for sizes in [(9, 7, 30), (12, 12, 300)] if dynamic and is_fullgraph else [(9, 7, 30)]:
            assert_matches_eager(layer, compiled, *make_arguments(*sizes))


def test_graph_built_in_compiled_code_accepts_any_size():
    def sum_neighbors(value, edges):
        return neighbor_aggregate(value, Graph.from_edge_index(edges, value.shape[0]))

    compiled = compile_fullgraph(sum_neighbors, dynamic=True)
    for num_nodes, stance in ((9, "default"), (14, "fail_on_recompile")):
        value = torch.randn(num_nodes, 3, 4)
        edges = make_random_edges(num_nodes, num_nodes)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(value, edges), sum_neighbors(value, edges))


@parametrize_format
def test_layer_on_graphs_of_changing_size(native, edge_format, backend):
    layer = DANLayer(5, 4, heads=2, edge_dim=3, residual=True).to(native.device)
    compiled = compile_fullgraph(layer, backend)
    for call_index, (num_nodes, num_edges) in enumerate(SIZES):
        edges = EDGE_FORMATS[edge_format](
            make_random_edges(num_nodes, num_nodes, num_edges).to(native.device), (num_nodes, num_nodes)
        )
        x = torch.randn(num_nodes, 5, device=native.device)
        edge_attr = torch.randn(num_edges, 3, device=native.device)
        with torch.compiler.set_stance("fail_on_recompile" if call_index == 2 else "default"):
            assert_matches_eager(layer, compiled, x, edges, edge_attr)


@parametrize_format
def test_self_loops(native, conversions, edge_format, backend):
    layer = DANLayer(5, 4, edge_dim=3, add_self_loops=True).to(native.device)
    compiled = compile_fullgraph(layer, backend)
    for num_nodes, num_edges in SIZES[:2]:
        edges = EDGE_FORMATS[edge_format](
            make_random_edges(num_nodes, num_nodes, num_edges).to(native.device), (num_nodes, num_nodes)
        )
        x = torch.randn(num_nodes, 5, device=native.device)
        edge_attr = torch.randn(num_edges, 3, device=native.device)
        assert_matches_eager(layer, compiled, x, edges, edge_attr)
    conversions.clear()
    compiled(x, edges, edge_attr)
    assert not conversions


@parametrize_format
def test_dan_with_relations_on_graphs_of_changing_size(native, conversions, edge_format, backend):
    model = DAN(4, 1, num_relations=6).to(native.device)
    compiled = compile_fullgraph(model, backend)
    for call_index, (num_nodes, num_edges) in enumerate(SIZES):
        edges = make_random_edges(num_nodes, num_nodes, num_edges).to(native.device)
        edge_type = torch.randint(6, (num_edges,)).to(native.device)
        inputs = (
            (edges, edge_type)
            if edge_format == "int64"
            else (Graph.from_edge_index(edges, num_nodes, edge_type, num_relations=6),)
        )
        x = torch.randn(num_nodes, 4, device=native.device)
        with torch.compiler.set_stance("fail_on_recompile" if call_index == 2 else "default"):
            assert_matches_eager(model, compiled, x, *inputs)
    conversions.clear()
    compiled(x, *inputs)
    assert not conversions


def test_inductor_converts_once_and_detects_an_edit(native, conversions):
    layer = DANLayer(5, 4, heads=2).to(native.device)
    compiled = compile_fullgraph(layer, "inductor")
    x = torch.randn(9, 5).to(native.device)
    edges = make_random_edges().to(native.device)
    for _ in range(2):
        assert_matches_eager(layer, compiled, x, edges)
    assert len(conversions) == 1
    edges[0, :10] = 2
    assert_matches_eager(layer, compiled, x, edges)


def test_lazy_layer_with_dropout_and_returned_weights(native):
    layer = DANLayer(-1, 1, heads=2, dropout=0.5).to(native.device)
    compiled = compile_fullgraph(layer)
    x = torch.randn(9, 5, device=native.device)
    edges = make_random_edges().to(native.device)
    out, (returned_edges, weights) = compiled(x, edges, return_attention_weights=True)
    assert torch.equal(returned_edges, edges)
    assert weights.any()
    assert not weights.all()
    assert_close(out, torch.zeros_like(out).index_add(0, edges[1], weights * layer.lin_src(x)[edges[0]]))
    assert not torch.equal(compiled(x, edges, return_attention_weights=True)[0], out)


def test_self_loops_and_relations_without_fullgraph(conversions):
    model = DAN(4, 1, num_relations=6, add_self_loops=True)
    x = torch.randn(9, 4)
    compiled = torch.compile(model, backend="eager")
    edges = make_random_edges()
    edge_type = torch.randint(6, (30,))
    for _ in range(2):
        assert_matches_eager(model, compiled, x, edges, edge_type)
    assert len(conversions) == 2


def test_a_sparse_matrix_runs_with_graph_breaks():
    layer = DANLayer(5, 4)
    assert_matches_eager(
        layer,
        torch.compile(layer, backend="eager"),
        torch.randn(9, 5),
        EDGE_FORMATS["csr"](make_random_edges(), (9, 9)),
    )


def test_an_index_out_of_range_is_still_an_error():
    with pytest.raises(IndexError, match="edge_index"):
        compile_fullgraph(DANLayer(5, 4), "eager")(torch.randn(4, 5), make_random_edges())
