"""`DANLayer` with tied weights against PyG's `GATConv`."""

import copy
import inspect

import pytest
import torch
from nn.cases import (
    EDGE_FORMATS,
    compute_output_and_grads,
    make_adjacency,
    make_distinct_edges,
    make_random_edges,
    randomize_parameters,
)
from torch.testing import assert_close
from torch_geometric.nn import GATConv, aggr

from kgfast import DANLayer


def make_tied_layers(in_channels=(5, 6), **options):
    """Returns a `DANLayer` and a `GATConv`, with their weights tied as the manual describes."""
    options = {"heads": 3, "add_self_loops": False, **options}
    gat_conv, dan_layer = (cls(in_channels, 4, **copy.deepcopy(options)).double() for cls in (GATConv, DANLayer))
    dan_layer.load_state_dict(randomize_parameters(gat_conv).state_dict(), strict=False)
    dan_layer.lin_src.weight = (gat_conv.lin or gat_conv.lin_src).weight
    dan_layer.lin_dst.weight = (gat_conv.lin or gat_conv.lin_dst).weight
    dan_layer.lin_key.weight = dan_layer.lin_src.weight
    return dan_layer, gat_conv


def make_features(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def assert_parity(dan_layer, gat_conv, x, edges, edge_attr=None):
    inputs = [*x] if edge_attr is None else [*x, edge_attr]
    names = [name for name, _ in gat_conv.named_parameters()]
    dan_layer.lin = gat_conv.lin  # so that `get_parameter` finds the tied weight under GATConv's name
    results = []
    for layer in (dan_layer, gat_conv):
        out, attention = layer(x, edges, edge_attr, return_attention_weights=True)
        out_and_weights = torch.cat([out.flatten(), attention[1].flatten()])
        results.append(
            [
                *compute_output_and_grads(out_and_weights, inputs + [layer.get_parameter(name) for name in names]),
                out,
                *attention,
            ]
        )
    assert_close(*results, rtol=1e-11, atol=1e-11)


def test_constructor_differs_only_in_the_self_loop_default_and_in_keywords():
    def get_defaults(layer):
        parameters = inspect.signature(layer.__init__).parameters.values()
        return [(param.name, param.default) for param in parameters if param.kind != param.VAR_KEYWORD]

    expected = [(name, False if name == "add_self_loops" else default) for name, default in get_defaults(GATConv)]
    keywords = {"bounded": False, "aggr": "add", "aggr_kwargs": None, "flow": "source_to_target"}
    assert get_defaults(DANLayer) == [*expected, *keywords.items()]


def test_forward_has_the_same_signature_and_one_more_argument():
    def get_parameters(cls):
        parameters = inspect.signature(cls.forward).parameters.values()
        return [(param.name, param.default, param.kind) for param in parameters]

    assert get_parameters(DANLayer) == [
        *get_parameters(GATConv),
        ("edge_weight", None, inspect.Parameter.POSITIONAL_OR_KEYWORD),
    ]


@pytest.mark.parametrize("size", [(9, 7), (7, 9)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 1},
        {"concat": False},
        {"bias": False},
        {"negative_slope": 0.7},
        {"residual": True},
        {"residual": True, "concat": False},
        {"add_self_loops": True},
        {"edge_dim": 2},
        {"edge_dim": 2, "add_self_loops": True, "fill_value": 0.5, "residual": True},
    ],
    ids=str,
)
def test_outputs_weights_and_gradients(options, size):
    x = (make_features(size[0], 5), make_features(size[1], 6))
    assert_parity(
        *make_tied_layers(**options),
        x,
        make_random_edges(*size),
        make_features(30, 2) if "edge_dim" in options else None,
    )


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_homogeneous_input(flow):
    dan_layer, gat_conv = make_tied_layers(5, flow=flow, residual=True)
    x = make_features(9, 5)
    edges = make_random_edges()
    assert_parity(dan_layer, gat_conv, (x, x), edges)
    assert_close(dan_layer((x, x), edges), gat_conv(x, edges))


@pytest.mark.parametrize("options", [{}, {"edge_dim": 2, "add_self_loops": True}, {"aggr": "mean"}], ids=str)
def test_reversed_flow(options):
    x = (make_features(9, 5), make_features(9, 6))
    edge_attr = make_features(30, 2)
    layers = make_tied_layers(flow="target_to_source", **options)
    assert_parity(*layers, x, make_random_edges(), edge_attr if "edge_dim" in options else None)


@pytest.mark.parametrize("concat", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        *({"aggr": name} for name in ("sum", "mean", "max", "min", "mul", "std")),
        {"aggr": "softmax", "aggr_kwargs": {"learn": True}},
        {"aggr": aggr.PowerMeanAggregation(2.0)},
        {"aggr": ["mean", "max"], "aggr_kwargs": {"mode": "sum"}},
    ],
    ids=lambda options: str(options["aggr"]),
)
def test_aggregations(options, concat):
    assert_parity(
        *make_tied_layers(concat=concat, **options), (make_features(9, 5), make_features(7, 6)), make_random_edges(9, 7)
    )


@pytest.mark.parametrize("in_channels", [(5, 6), -1])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_features(in_channels, layout):
    layer = DANLayer(in_channels, 4, heads=2, residual=True)
    edges = make_random_edges(9, 7)
    dense = torch.randn(9, 5).relu(), torch.randn(7, 6).relu()
    out = layer(tuple(x.to_sparse(layout=layout) for x in dense), edges)
    assert_close(
        compute_output_and_grads(out, layer.parameters()),
        compute_output_and_grads(layer(dense, edges), layer.parameters()),
    )


@pytest.mark.parametrize("fill_value", ["mean", "add", "sum", "min", "max", "mul", 2.0, torch.tensor([1.0, -2.0])])
def test_fill_value(fill_value):
    layers = make_tied_layers(edge_dim=2, add_self_loops=True, fill_value=fill_value)
    assert_parity(*layers, (make_features(9, 5), make_features(7, 6)), make_random_edges(9, 7), make_features(30, 2))


def test_fill_value_with_a_row_for_each_loop():
    layers = make_tied_layers(edge_dim=2, add_self_loops=True, fill_value=torch.randn(7, 2))
    assert_parity(*layers, (make_features(7, 5), make_features(9, 6)), make_random_edges(7, 9), make_features(30, 2))


@pytest.mark.parametrize("add_self_loops", [False, True])
def test_scalar_edge_attr(add_self_loops):
    layers = make_tied_layers(edge_dim=1, add_self_loops=add_self_loops)
    assert_parity(*layers, (make_features(9, 5), make_features(7, 6)), make_random_edges(9, 7), make_features(30))


def test_edge_attr_is_ignored_without_edge_dim():
    assert_parity(
        *make_tied_layers(), (make_features(9, 5), make_features(7, 6)), make_random_edges(9, 7), make_features(30, 2)
    )


def test_edge_attr_is_optional():
    assert_parity(*make_tied_layers(edge_dim=2), (make_features(9, 5), make_features(7, 6)), make_random_edges(9, 7))


@pytest.mark.parametrize("edge_format", ["int64", "EdgeIndex", "csr"])
def test_no_target_features(edge_format):
    dan_layer, gat_conv = make_tied_layers(residual=True)
    x = (make_features(9, 5), None)
    edges = EDGE_FORMATS[edge_format](make_distinct_edges(9, 7), (9, 7))
    size = (9, 7) if edge_format == "int64" else None
    assert_close(dan_layer(x, edges, size=size), gat_conv(x, edges, size=size))


@pytest.mark.parametrize("edge_format", ["uncoalesced", "coo", "csr", "csc"])
def test_edge_attr_follows_the_stored_order_of_a_sparse_matrix(edge_format):
    dan_layer, gat_conv = make_tied_layers(edge_dim=2)
    x = (make_features(9, 5), make_features(7, 6))
    edges = make_distinct_edges(9, 7)
    matrix = EDGE_FORMATS[edge_format](edges, (9, 7))
    edge_attr = make_features(edges.shape[1], 2)
    source, target = edges
    by_row = (target * 9 + source).argsort()
    by_column = (source * 7 + target).argsort()
    stored_edges = {"uncoalesced": edges, "csc": edges[:, by_column]}.get(edge_format, edges[:, by_row])
    assert_close(dan_layer(x, matrix, edge_attr), gat_conv(x, stored_edges, edge_attr))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_vectors_in_a_sparse_matrix_are_edge_attr(layout):
    dan_layer, gat_conv = make_tied_layers(edge_dim=2)
    x = (make_features(9, 5), make_features(7, 6))
    edges = make_distinct_edges(9, 7)
    edge_attr = make_features(edges.shape[1], 2)
    matrix = make_adjacency(edges, (9, 7), edge_attr.detach()).to_dense().to_sparse(layout=layout, dense_dim=1)
    assert_close(dan_layer(x, matrix), gat_conv(x, edges, edge_attr))


def test_vectors_in_a_sparse_matrix_get_gradients():
    dan_layer, gat_conv = make_tied_layers(edge_dim=2)
    x = (make_features(9, 5), make_features(7, 6))
    edges = make_distinct_edges(9, 7)
    edge_attr = make_features(edges.shape[1], 2)
    out = dan_layer(x, make_adjacency(edges, (9, 7), edge_attr).coalesce())
    assert_close(
        compute_output_and_grads(out, [edge_attr]), compute_output_and_grads(gat_conv(x, edges, edge_attr), [edge_attr])
    )


@pytest.mark.parametrize("edge_format", ["coo", "csr"])
def test_weights_of_a_sparse_matrix(edge_format):
    dan_layer, gat_conv = make_tied_layers()
    x = (make_features(9, 5), make_features(7, 6))
    matrix = EDGE_FORMATS[edge_format](make_distinct_edges(9, 7), (9, 7))
    _, (actual_matrix, actual_weights) = dan_layer(x, matrix, return_attention_weights=True)
    _, (expected_matrix, expected_weights) = gat_conv(x, matrix, return_attention_weights=True)
    assert_close(actual_weights, expected_weights)
    assert_close(actual_matrix.to_dense(), expected_matrix.detach().to_dense())


def test_initial_weights_have_the_same_scale():
    dan_layer, gat_conv = (layer((60, 90), 64, heads=8, edge_dim=20, residual=True) for layer in (DANLayer, GATConv))
    for name, parameter in gat_conv.named_parameters():
        assert_close(dan_layer.get_parameter(name).abs().max(), parameter.abs().max(), rtol=0.03, atol=0)
