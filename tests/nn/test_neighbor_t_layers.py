"""`Aggregator`, `LAN` and `NeighborT` against padded implementations in plain torch, and their argument checks."""

import copy

import pytest
import torch

from kgfast import LAN, Aggregator, Graph, LogicRules, NeighborT
from kgfast.nn import aggregator, logic_rules
from kgfast.nn.transition import TRANSITIONS
from support import padded_layers

NUM_SOURCES = 30
NUM_RELATIONS = 5
CHANNELS = 6
DEGREES = torch.tensor([3, 0, 1, 17, 2, 8, 0, 9, 1, 40, 4, 0])
LAYERS = {
    **{
        f"{transition}-mean": lambda _, transition=transition: Aggregator(CHANNELS, NUM_RELATIONS, transition)
        for transition in TRANSITIONS
    },
    "sum": lambda _: Aggregator(CHANNELS, NUM_RELATIONS, pooling="sum"),
    "max": lambda _: Aggregator(CHANNELS, NUM_RELATIONS, pooling="max"),
    "tanh-max": lambda _: Aggregator(CHANNELS, NUM_RELATIONS, "tanh", "max"),
    "lstm": lambda _: Aggregator(CHANNELS, NUM_RELATIONS, pooling="lstm"),
    "lan": lambda rules: LAN(CHANNELS, rules),
    "lan-relu": lambda rules: LAN(CHANNELS, rules, 3, "relu"),
    "neighbor-t": lambda rules: NeighborT(LAN(CHANNELS, rules), dropout=0.0),
}
parametrize_layer = pytest.mark.parametrize("name", LAYERS)


def make_graph(source, target, relation):
    return Graph.from_edge_index(
        torch.stack([source, target]), (NUM_SOURCES, len(DEGREES)), relation, num_relations=NUM_RELATIONS
    )


@pytest.fixture
def edges():
    target = torch.repeat_interleave(DEGREES)[torch.randperm(int(DEGREES.sum()))]
    return torch.randint_like(target, NUM_SOURCES), target, torch.randint_like(target, NUM_RELATIONS)


def run_padded_reference(layer, x, graph, query):
    padded_lists = padded_layers.pad_neighbors(graph, 64)
    if isinstance(layer, Aggregator):
        return padded_layers.apply_aggregator(layer, x, padded_lists)
    return (padded_layers.apply_lan if isinstance(layer, LAN) else padded_layers.apply_neighbor_t)(
        layer, x, padded_lists, query
    )


@parametrize_layer
def test_outputs_and_gradients_match_the_padded_reference(native, edges, name):
    graph = make_graph(*edges)
    x = torch.randn(NUM_SOURCES, CHANNELS)
    query = torch.randint(NUM_RELATIONS, DEGREES.shape)
    layer = LAYERS[name](LogicRules(graph))
    grad_output = torch.randn(len(DEGREES), CHANNELS)
    reference_layer = copy.deepcopy(layer).double()
    x_float64 = x.double().requires_grad_()
    expected = run_padded_reference(reference_layer, x_float64, graph, query)
    expected = (
        expected,
        *torch.autograd.grad(expected, [x_float64, *reference_layer.parameters()], grad_output.double()),
    )

    layer, graph, x, query, grad_output = (value.to(native.device) for value in (layer, graph, x, query, grad_output))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        out = layer.prepare(x.requires_grad_(), graph)(query)
        actual = out, *torch.autograd.grad(out, [x, *layer.parameters()], grad_output)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        torch.testing.assert_close(actual_tensor.cpu().double(), expected_tensor, atol=2e-4, rtol=1e-4)
    assert not out[DEGREES == 0].any()


@pytest.mark.parametrize("autocast", [False, True])
def test_stepwise_lstm_matches_bucketed_lstm(edges, monkeypatch, autocast):
    layer = LAYERS["lstm"](None)
    graph = make_graph(*edges)
    x = torch.randn(NUM_SOURCES, CHANNELS, requires_grad=True)

    def compute_results():
        out = layer(x, graph).float()
        return out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])

    expected = compute_results()
    monkeypatch.setattr(aggregator, "_MIN_EDGES_PER_STEP", 0)
    monkeypatch.setattr(aggregator, "run_in_length_buckets", None)
    with torch.autocast("cpu", enabled=autocast):
        torch.testing.assert_close(compute_results(), expected, atol=0.05 if autocast else 1e-5, rtol=0)


@parametrize_layer
def test_only_the_lstm_depends_on_the_order_of_the_neighbours(edges, name):
    graph = make_graph(*edges)
    x = torch.randn(NUM_SOURCES, CHANNELS)
    layer = LAYERS[name](LogicRules(graph))
    reordered = make_graph(*(column.flip(0) for column in edges))
    assert torch.allclose(layer.prepare(x, graph)(1), layer.prepare(x, reordered)(1), atol=1e-4) == (name != "lstm")


@parametrize_layer
def test_a_graph_with_no_edges_gives_zeros(edges, name):
    layer = LAYERS[name](LogicRules(make_graph(*edges)))
    x = torch.randn(NUM_SOURCES, CHANNELS, requires_grad=True)
    for query in (None, 0, torch.zeros_like(DEGREES)):
        out = layer.prepare(x, make_graph(*(column[:0] for column in edges)))(query)
        assert out.shape == (len(DEGREES), CHANNELS)
        assert not out.any()
        assert not torch.autograd.grad(out.sum(), x)[0].any()


def test_scalar_query_is_broadcast_to_all_targets(edges):
    graph = make_graph(*edges)
    x = torch.randn(NUM_SOURCES, CHANNELS)
    layer = LAYERS["neighbor-t"](LogicRules(graph))
    torch.testing.assert_close(layer(x, graph, 3), layer(x, graph, torch.full_like(DEGREES, 3)))
    assert not torch.allclose(layer(x, graph, 3), layer(x, graph, 2), atol=1e-3)


def test_transformer_term_has_gradients_only_for_the_transformer(edges):
    graph = make_graph(*edges)
    x = torch.randn(NUM_SOURCES, CHANNELS, requires_grad=True)
    layer = LAYERS["neighbor-t"](LogicRules(graph))
    layer.compute_transformer_term(x, graph, 0).square().sum().backward()
    assert x.grad is None
    assert all(weight.grad is None for weight in layer.lan.parameters())
    assert all(weight.grad.any() for weight in layer.transformer.parameters())


def test_load_state_dict_resizes_the_rules(edges):
    graph = make_graph(*edges)
    x = torch.randn(NUM_SOURCES, CHANNELS)
    trained = LAN(CHANNELS, LogicRules(graph))
    without_rules = LAN(CHANNELS, LogicRules(make_graph(*(column[:0] for column in edges))))
    without_rules.load_state_dict(trained.state_dict())
    assert torch.equal(without_rules(x, graph, 1), trained(x, graph, 1))


def test_chunked_counting_is_exact_and_too_many_pairs_are_rejected(edges, monkeypatch):
    graph = make_graph(*edges)
    expected = LogicRules(graph)(graph, 2)
    monkeypatch.setattr("kgfast._budgets.MAX_CHUNK_EDGES", 7)
    assert torch.equal(LogicRules(graph)(graph, 2), expected)
    monkeypatch.setattr(logic_rules, "MAX_RELATION_PAIRS", 20)
    with pytest.raises(ValueError, match=r"one entity has 5 relations.*the limit is 20"):
        LogicRules(graph)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda lan, x, graph: lan(x[:, :2], graph), ValueError, "x must have shape"),
        (lambda lan, x, graph: lan(x, graph.edge_index), TypeError, "graph must be a kgfast.Graph"),
        (lambda lan, x, graph: lan(x, Graph.from_edge_index(graph.edge_index, graph.size)), ValueError, "edge_type"),
        (lambda lan, x, graph: lan(x, graph, NUM_RELATIONS), IndexError, "query holds 5"),
        (lambda lan, x, graph: lan(x, graph, -torch.ones_like(DEGREES)), IndexError, "query holds -1"),
        (lambda lan, x, graph: lan(x, graph, torch.tensor([0])), ValueError, "query must have shape"),
        (lambda lan, x, graph: Aggregator(CHANNELS, 2)(x, graph), IndexError, "graph has 5 edge types"),
        (lambda lan, x, graph: Aggregator(CHANNELS, 5, "rotate"), ValueError, "transition must be one of"),
        (lambda lan, x, graph: Aggregator(CHANNELS, 5, pooling="min"), ValueError, "pooling must be one of"),
        (lambda lan, x, graph: LAN(CHANNELS, NUM_RELATIONS), TypeError, "rules must be"),
        (lambda lan, x, graph: NeighborT(CHANNELS), TypeError, "lan must be"),
    ],
)
def test_errors_name_the_argument(edges, call, error, message):
    graph = make_graph(*edges)
    with pytest.raises(error, match=message):
        call(LAN(CHANNELS, LogicRules(graph)), torch.randn(NUM_SOURCES, CHANNELS), graph)
