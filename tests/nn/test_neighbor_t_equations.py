"""Each equation of Neighbor-T's paper on an example small enough to compute by hand."""

import math
from unittest import mock

import pytest
import torch

import kgfast
from kgfast import LAN, Aggregator, Graph, LogicRules, NeighborT, _budgets, _native
from kgfast.nn.logic_rules import count_relation_cooccurrences
from kgfast.nn.transition import TRANSITIONS
from support.op_inputs import make_graph

X = torch.tensor([[1.0, 2.0], [3.0, -4.0]])
# Target 0 has an edge from source 0 with relation 0, and one from source 1 with relation 1. Target 1 has no edge.
GRAPH = Graph.from_edge_index(torch.tensor([[0, 1], [0, 0]]), (2, 2), torch.tensor([0, 1]))
SWAP_AND_NEGATE = [[[0.0, 1.0], [1.0, 0.0]], [[-1.0, 0.0], [0.0, -1.0]]]


def make_typed_graph(*relations_of_targets):
    """Returns a graph with one source, in which target i has an edge for each relation in argument i."""
    edges = [(target, relation) for target, relations in enumerate(relations_of_targets) for relation in relations]
    target, relation = torch.tensor(edges).T
    return Graph.from_edge_index(torch.stack([0 * target, target]), (1, len(relations_of_targets)), relation)


# Four targets have relation 0, two have relation 1, and one has relation 2.
TRAINING_GRAPH = make_typed_graph([0, 1, 1], [0, 1, 2], [0], [0, 0])


def set_parameter(parameter, values):
    parameter.data = torch.tensor(values)


@pytest.mark.parametrize(
    ("transition", "weight", "messages"),
    [
        ("identity", None, [[1, 2], [3, -4]]),
        ("translation", [[1.0, 1.0], [0.0, 2.0]], [[0, 1], [3, -6]]),
        ("projection", [[5.0, 0.0], [3.0, 4.0]], [[0, 2], [3 + 1.4 * 0.6, -4 + 1.4 * 0.8]]),
        ("tanh", SWAP_AND_NEGATE, [[math.tanh(2), math.tanh(1)], [math.tanh(-3), math.tanh(4)]]),
        ("relu", SWAP_AND_NEGATE, [[2, 1], [0, 4]]),
    ],
)
@pytest.mark.parametrize(("pooling", "pool"), [("sum", sum), ("mean", lambda pair: sum(pair) / 2), ("max", max)])
def test_equations_1_to_8(transition, weight, messages, pooling, pool):
    layer = Aggregator(2, 2, transition, pooling)
    if weight is not None:
        set_parameter(layer.transition.weight, weight)
    pooled, empty = layer(X, GRAPH).tolist()
    assert pooled == pytest.approx([pool(column) for column in zip(*messages, strict=True)])
    assert empty == [0, 0]


def test_equation_9_counts_entities_and_not_edges():
    relations = torch.arange(3)
    assert LogicRules(TRAINING_GRAPH).get_confidence(relations[:, None], relations).tolist() == [
        [1, 0.5, 0.25],
        [1, 1, 0.5],
        [1, 1, 1],
    ]
    damped = LogicRules(TRAINING_GRAPH, damp_own=True).get_confidence(relations[:, None], relations)
    assert damped.tolist() == [[0.75 / 4, 0.5, 0.25], [1, 1.5 / 4, 0.5], [1, 1, 2 / 4]]


def test_only_cooccurring_pairs_are_stored():
    rules = LogicRules(make_typed_graph([0, 99_999], [5]))
    assert len(rules.key) == 5
    assert rules.get_confidence(torch.tensor([0, 5]), torch.tensor(99_999)).tolist() == [1, 0]


def test_equation_10_follows_the_authors_code():
    # Target 0 has both relations. P(0 => 1) = 0.5 divides relation 1 by 1.5, and P(1 => 0) = 1 divides relation 0 by 2.
    weights = LogicRules(TRAINING_GRAPH)(make_typed_graph([1, 0], [1, 1]), torch.tensor([2, 2]))
    assert weights.tolist() == pytest.approx([0.5 / 1.5, 0.25 / 2, 0.5, 0.5])


def make_small_lan():
    layer = LAN(2, LogicRules(TRAINING_GRAPH), hidden_channels=1, transition="identity")
    set_parameter(layer.queries, [[0.0, 0.0], [0.0, 0.0], [0.5, 9.0]])
    set_parameter(layer.hidden.weight, [[1.0, 0.0, 0.25, 0.25]])
    set_parameter(layer.score.weight, [[2.0]])
    return layer


def compute_expected_lan_output():
    """Returns the output of `make_small_lan` for target 0 of `GRAPH` and query relation 2."""
    first = math.exp(2 * math.tanh(0.5 + 0.75))
    second = math.exp(2 * math.tanh(0.5 - 0.25))
    return (0.25 / 2 + first / (first + second)) * X[0] + (0.5 / 1.5 + second / (first + second)) * X[1]


@pytest.mark.parametrize("query", [2, torch.tensor([2, 0])])
def test_equations_11_to_13(query):
    torch.testing.assert_close(
        make_small_lan()(X, GRAPH, query), torch.stack([compute_expected_lan_output(), torch.zeros(2)])
    )


def test_equations_14_and_19():
    layer = NeighborT(make_small_lan(), dropout=0.0)
    transformer = layer.transformer
    for weight in (
        *transformer.project.parameters(),
        *transformer.out.parameters(),
        *transformer.feedforward.parameters(),
    ):
        weight.data.zero_()
    # With no queries or keys, each neighbour attends equally to both, and so gains (2, -1), their mean.
    transformer.project.weight.data[4:] = torch.eye(2)
    transformer.out.weight.data = torch.eye(2)
    # That gives (3, 1) and (5, -5), and a norm over two channels keeps only which is larger.
    expected = (0.25 / 2 + 0.5 / 1.5) * torch.tensor([1.0, -1.0])
    torch.testing.assert_close(layer.compute_transformer_term(X, GRAPH, 2)[0], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(layer(X, GRAPH, 2)[0], compute_expected_lan_output() + expected, atol=1e-4, rtol=0)


def test_logic_weights_of_a_hub_sum_to_those_of_a_sample():
    layer = kgfast.LAN(2, LogicRules(TRAINING_GRAPH), sampled_neighbors=3)
    x = X[:1]
    sample, hub, low_degree = layer(x, make_typed_graph([1] * 3, [1] * 12, [1] * 2), 2)
    torch.testing.assert_close(hub, sample)
    torch.testing.assert_close(low_degree, sample * (1 + 2 * 0.5) / (1 + 3 * 0.5))


@pytest.mark.parametrize("transition", TRANSITIONS)
@pytest.mark.parametrize("query", [None, 1, torch.arange(15) % 4], ids=["none", "one", "each"])
def test_fused_lan_matches_materialized_messages(simd, transition, query):
    """The graph has unsorted edges, and fewer edge types than the layer."""
    layer = LAN(5, LogicRules(make_graph(relations=4)), 7, transition)
    graph = make_graph()
    x = torch.randn(23, 5, requires_grad=True)
    hook_calls = []

    def compute_results():
        out = layer(x, graph, query)
        return out, torch.autograd.grad(out.sin().mean(), [x, *layer.parameters()], materialize_grads=True)

    fused = compute_results()
    layer.score.register_forward_hook(lambda *_: hook_calls.append(1))
    torch.testing.assert_close(fused, compute_results(), atol=2e-4, rtol=1e-4)
    assert hook_calls
    assert simd.launched_kernels.count("tanh_scores") == (transition not in ("tanh", "relu"))


def test_native_redundancy_matches_the_reference(monkeypatch):
    rules = LogicRules(make_graph([*range(30)], relations=40))
    graph = make_graph([*range(30)], relations=40)
    query = torch.randint(40, (30,))
    run_on_host = mock.Mock(wraps=_native.run_on_host)
    monkeypatch.setattr(_native, "run_on_host", run_on_host)
    with kgfast.use_backend("reference"):
        expected = rules(graph, query)
    assert rules(graph, query).equal(expected)
    assert [call.args[0] for call in run_on_host.call_args_list] == ["find_max_confidence"]


@pytest.mark.parametrize("max_chunk_size", [1, 1000])
def test_cooccurrence_counts_match_a_dense_product(monkeypatch, max_chunk_size):
    monkeypatch.setattr(_budgets, "MAX_CHUNK_EDGES", max_chunk_size)
    has_relation = (torch.rand(12, 7) < 0.3).long()  # [entity, relation]
    expected = (has_relation.T @ has_relation).flatten()
    keys, counts = count_relation_cooccurrences(*has_relation.nonzero().T.contiguous(), num_relations=7, max_keys=49)
    assert torch.equal(keys, expected.nonzero()[:, 0])
    assert torch.equal(counts, expected[keys])


@pytest.mark.parametrize("damp_own", [False, True])
def test_a_hub_stores_a_linear_number_of_rules_and_keeps_the_most_confident(monkeypatch, damp_own):
    # Target 0 has relations 0 to 99, and each of those has one more target, so their 9,900 rules have confidence 0.5.
    # Relations 100 and 101 always occur together.
    graph = make_typed_graph(range(100), *([relation] for relation in range(100)), [100, 101])
    exact = LogicRules(graph, damp_own)
    monkeypatch.setattr("kgfast._sparse_sum._MIN_KEY_LIMIT", 1)
    monkeypatch.setattr(_budgets, "MAX_CHUNK_EDGES", 500)
    bounded = LogicRules(graph, damp_own)

    relations = torch.arange(102)
    assert len(exact.key) == 100 * 100 + 2 * 2
    assert len(bounded.key) == 8 * graph.num_edges + len(relations)
    assert bounded.get_confidence(torch.tensor([100, 101]), torch.tensor([101, 100])).tolist() == [1, 1]
    assert torch.equal(bounded.get_confidence(relations, relations), exact.get_confidence(relations, relations))
