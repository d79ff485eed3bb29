import pytest
import torch

import kgfast
from support.comparison import (
    DTYPES,
    Frozen,
    assert_matches_reference,
    assert_same_bits,
    compute_results,
    format_test_id,
    move_arguments,
)
from support.op_inputs import make_graph, make_score_inputs

each_score_type = pytest.mark.parametrize("additive", [False, True], ids=["dot", "gatv2"])


@each_score_type
@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
@pytest.mark.parametrize(("heads", "width"), [(1, 1), (3, 13), (8, 32), (1, 296)])
def test_matches_reference(kernels, additive, dtype, heads, width):
    arguments = make_score_inputs(additive, heads=heads, width=width, dtype=dtype)
    actual = assert_matches_reference(kgfast.edge_scores, arguments, kernels.device)
    assert actual["out"].dtype == torch.float32
    assert set(kernels.launched_kernels) == {
        "edge_scores",
        *(["gather_slopes", "relation_grad"] if additive else ["gather"]),
    }


@each_score_type
def test_reference_follows_the_formula(additive):
    query = torch.randn(3, 2, 5)
    key = torch.randn(4, 2, 5)
    attention = torch.randn(2, 5)
    edges = [(3, 0), (1, 2), (0, 0), (1, 2)]
    graph = kgfast.Graph.from_edge_index(torch.tensor(edges).T, (4, 3))
    with kgfast.use_backend("reference"):
        actual = kgfast.edge_scores(query, key, graph, attention=attention if additive else None, negative_slope=0.1)
    for scores, (j, i) in zip(actual, edges, strict=True):
        terms = (
            attention * torch.maximum(query[i] + key[j], 0.1 * (query[i] + key[j])) if additive else query[i] * key[j]
        )
        torch.testing.assert_close(scores, terms.sum(1))


def test_more_nodes_than_a_chunk(kernels):
    assert_matches_reference(
        kgfast.edge_scores, make_score_inputs(True, make_graph([1] * 300, sources=140)), kernels.device
    )


@each_score_type
@pytest.mark.parametrize("degrees", [[], [0, 0]], ids=["no targets", "no edges"])
def test_no_edges_give_zero_gradients(kernels, additive, degrees):
    actual = assert_matches_reference(
        kgfast.edge_scores, make_score_inputs(additive, make_graph(degrees)), kernels.device
    )
    assert not actual["key"].any()


@pytest.mark.parametrize("trained", ["query", "key", "attention"])
def test_only_one_input_requires_grad(kernels, trained):
    arguments = make_score_inputs(additive=True)
    frozen = {name: Frozen(arguments[name]) for name in ("query", "key", "attention") if name != trained}
    assert set(assert_matches_reference(kgfast.edge_scores, arguments | frozen, kernels.device)) == {"out", trained}


def test_the_attention_vectors_gradient_has_the_same_bits_at_any_thread_count(native, threads):
    arguments = move_arguments(make_score_inputs(True, make_graph([1] * 20_000), heads=3, width=13), native.device)
    assert_same_bits(*(compute_results(kgfast.edge_scores, arguments) for _ in map(threads, (1, 7))))


def test_a_sum_of_exactly_zero_has_the_negative_slope_as_in_torch(kernels):
    arguments = make_score_inputs(additive=True)
    arguments |= {name: arguments[name].round() for name in ("query", "key")}
    assert_matches_reference(kgfast.edge_scores, arguments | {"negative_slope": -0.5}, kernels.device)


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("query", lambda query: query[1:], ValueError),
        ("query", lambda query: query.half(), TypeError),
        ("key", lambda key: key[:, 0], ValueError),
        ("attention", lambda attention: attention[None], ValueError),
        ("graph", lambda graph: graph.edge_index, TypeError),
    ],
)
def test_a_bad_argument_is_named(name, change, error):
    arguments = make_score_inputs(additive=True)
    with pytest.raises(error, match=f"^{name} must"):
        kgfast.edge_scores(**arguments | {name: change(arguments[name])})
