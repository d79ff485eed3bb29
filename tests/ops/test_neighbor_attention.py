import pytest
import torch

import kgfast
from kgfast import _native, neighbor_attention
from support.comparison import DTYPES, Frozen, assert_matches_reference, format_test_id, move_arguments
from support.op_inputs import COMPOSITIONS, make_attention_inputs, make_graph
from support.pairwise import parametrize_pairwise


def assert_runs_natively(kernels, heads, width, compose, dtype):
    arguments = make_attention_inputs(heads=heads, width=width, dtype=dtype, compose=compose)
    actual = assert_matches_reference(neighbor_attention, arguments | {"return_weights": True}, kernels.device)
    assert {tensor.dtype for tensor in actual.values()} == {dtype}
    expected = {"attention_weights", "gather", "attention_score_grad"} | ({"relation_grad"} if compose else set())
    assert set(kernels.launched_kernels) == expected


@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
@pytest.mark.parametrize("compose", COMPOSITIONS)
def test_matches_reference(kernels, compose, dtype):
    assert_runs_natively(kernels, 3, 37, compose, dtype)


@parametrize_pairwise(compose=COMPOSITIONS, dtype=DTYPES, shape=[(1, 1), (2, 64), (1, 1000)])
def test_matches_reference_at_other_widths(kernels, compose, dtype, shape):
    assert_runs_natively(kernels, *shape, compose, dtype)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [*zip([(1, 16), (1, 32), (1, 64), (8, 16), (4, 32), (2, 256), (1, 184)], DTYPES * 3, strict=False)],
    ids=str,
)
def test_full_tiles_with_no_relation(kernels, shape, dtype):
    """The CPU has a kernel for each way that heads can fill a tile. The last shape fits none."""
    assert_runs_natively(kernels, *shape, None, dtype)


@pytest.mark.parametrize("compose", COMPOSITIONS)
@pytest.mark.parametrize(
    ("heads", "width", "dtype"), [(12, 16, torch.float32), (4, 32, torch.bfloat16), (12, 8, torch.float16)]
)
def test_narrow_heads_that_share_a_tile(kernels, heads, width, dtype, compose):
    arguments = make_attention_inputs(make_graph([0, 3, 130]), heads=heads, width=width, dtype=dtype, compose=compose)
    assert_matches_reference(neighbor_attention, arguments, kernels.device)


@pytest.mark.parametrize(("heads", "width"), [(4, 4), (8, 20), (17, 3), (40, 2), (2, 259), (1, 256), (2, 264)])
def test_other_shapes(kernels, heads, width):
    arguments = make_attention_inputs(heads=heads, width=width, compose="reflect", per_edge=False)
    assert_matches_reference(neighbor_attention, arguments | {"negative_slope": 0.7}, kernels.device)


def test_float32_scores_with_half_precision_values(native):
    arguments = make_attention_inputs(compose="multiply")
    actual = assert_matches_reference(
        neighbor_attention, arguments | {"value": arguments["value"].bfloat16()}, native.device
    )
    assert (actual["out"].dtype, actual["key_score"].dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("trained", ["query_score", "key_score", "value", "edge_score", "edge_bias", "relation"])
def test_only_one_input_requires_grad(kernels, trained):
    arguments = {
        name: Frozen(value) if isinstance(value, torch.Tensor) and name != trained else value
        for name, value in make_attention_inputs(compose="add").items()
    }
    assert set(assert_matches_reference(neighbor_attention, arguments, kernels.device)) == {"out", trained}


def test_unused_relations_get_zero_gradients(kernels):
    arguments = make_attention_inputs(compose="project")
    arguments["relation"] = arguments["relation"].repeat(2, 1, 1)
    assert not assert_matches_reference(neighbor_attention, arguments, kernels.device)["relation"][2:].any()


@pytest.mark.parametrize("rate", [0.3, 1.0])
def test_dropout_has_the_mask_of_the_reference(kernels, rate):
    arguments = make_attention_inputs(compose="reflect") | {"dropout": rate, "return_weights": True}
    weights = assert_matches_reference(neighbor_attention, arguments, kernels.device)["output 1"]
    assert (weights == 0).float().mean() == pytest.approx(rate, abs=0.05)


def test_dropout_accepts_a_mask(kernels):
    arguments = make_attention_inputs() | {"return_weights": True}
    mask = 2.0 * (torch.rand(arguments["edge_score"].shape) < 0.5)
    actual = assert_matches_reference(kgfast.neighbor_attention, arguments | {"dropout": Frozen(mask)}, kernels.device)
    with kgfast.use_backend("reference"):
        torch.testing.assert_close(actual["output 1"], mask * kgfast.neighbor_attention(**arguments)[1])


def test_dropout_draws_a_new_mask_each_call(native):
    arguments = move_arguments(make_attention_inputs(), native.device) | {"dropout": 0.5, "return_weights": True}
    first, second = (neighbor_attention(**arguments)[1] for _ in range(2))
    assert ((first == 0) == (second == 0)).float().mean().item() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(("degrees", "sources"), [([0, 0, 0], 4), ([], 4), ([0, 0], 0), ([], 0)])
def test_no_edges(kernels, degrees, sources):
    arguments = make_attention_inputs(make_graph(degrees, sources), compose="reflect")
    assert not any(
        tensor.any() for tensor in assert_matches_reference(neighbor_attention, arguments, kernels.device).values()
    )


def test_isolated_last_nodes_get_zeros(kernels):
    actual = assert_matches_reference(neighbor_attention, make_attention_inputs(), kernels.device)
    assert not any(actual[name][-1].any() for name in ("out", "query_score", "key_score", "value"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=format_test_id)
def test_hub_of_100_000_neighbours(kernels, dtype):
    arguments = make_attention_inputs(make_graph([2, 100_000, 0]), heads=1, width=8, dtype=dtype, compose="reflect")
    # Values far from zero would expose a sum that saturates in half precision.
    assert_matches_reference(neighbor_attention, arguments | {"value": arguments["value"] + 3}, kernels.device)


def test_huge_scores(kernels):
    arguments = make_attention_inputs()
    arguments["edge_bias"] = torch.randint(-2, 3, arguments["edge_bias"].shape) * 1e30
    for name in ("query_score", "key_score", "edge_score"):
        arguments[name] = Frozen(torch.zeros_like(arguments[name]))
    assert all(
        tensor.isfinite().all()
        for tensor in assert_matches_reference(neighbor_attention, arguments, kernels.device).values()
    )


def test_masked_edges_and_rows(kernels):
    arguments = make_attention_inputs()
    target = arguments["graph"].edge_index[1]
    arguments["edge_bias"][(torch.rand(len(target)) < 0.5) | (target == 3) | (target == 12)] = -torch.inf
    actual = assert_matches_reference(neighbor_attention, arguments, kernels.device)
    assert all(tensor.isfinite().all() for tensor in actual.values())
    assert not actual["out"][[3, 12]].any()


@pytest.mark.parametrize("bad_score", [torch.nan, torch.inf])
def test_nan_or_infinite_score_propagates_only_to_its_own_row_and_head(kernels, bad_score):
    arguments = make_attention_inputs()
    target = arguments["graph"].edge_index[1]
    for row in (2, 12):
        arguments["edge_score"][(target == row).nonzero()[0], 1] = bad_score
    out = assert_matches_reference(neighbor_attention, arguments, kernels.device)["out"]
    assert out.isnan().any(2).nonzero().tolist() == [[2, 1], [12, 1]]


UNTYPED_GRAPH = kgfast.Graph.from_edge_index(make_graph().edge_index, (23, 15))


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("graph", lambda graph: graph.edge_index, TypeError),
        ("graph", lambda graph: graph.to("meta"), ValueError),
        ("graph", lambda _: UNTYPED_GRAPH, ValueError),
        ("value", lambda value: value[1:], ValueError),
        ("value", lambda value: value[:, 0], ValueError),
        ("value", lambda value: value[:, :, :0], ValueError),
        ("value", lambda value: value.long(), TypeError),
        ("value", lambda value: value.tolist(), TypeError),
        ("value", lambda value: value.to_sparse(), TypeError),
        ("query_score", lambda score: score[1:], ValueError),
        ("query_score", lambda score: score.double(), TypeError),
        ("query_score", lambda score: score.to("meta"), ValueError),
        ("key_score", lambda score: score[:, :1], ValueError),
        ("key_score", lambda score: score.half(), TypeError),
        ("edge_score", lambda score: score[1:], ValueError),
        ("edge_bias", lambda bias: bias[:, 0], ValueError),
        ("relation", lambda relation: relation[:2], IndexError),
        ("relation", lambda relation: relation[:, :, 1:], ValueError),
        ("relation", lambda _: None, ValueError),
        ("compose", lambda _: None, ValueError),
        ("compose", lambda _: "rotate", ValueError),
        ("dropout", lambda _: torch.ones(3, 2), ValueError),
        ("dropout", lambda _: 1.5, ValueError),
        ("dropout", lambda _: torch.nan, ValueError),
    ],
)
def test_bad_argument_is_named(name, change, error):
    arguments = make_attention_inputs(compose="add")
    with pytest.raises(error, match=name):
        neighbor_attention(**arguments | {name: change(arguments.get(name))})


@pytest.mark.parametrize("shift", [-2, 2])
@pytest.mark.parametrize("compose", ["add", "reflect"])
def test_other_launch_shapes(kernels, monkeypatch, compose, shift):
    monkeypatch.setattr(_native, "group_size_shift", shift)
    arguments = make_attention_inputs(make_graph([0, 3, 9, 130]), heads=2, width=64, compose=compose)
    assert_matches_reference(neighbor_attention, arguments, kernels.device)
