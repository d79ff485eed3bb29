import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kgfast
from kgfast import neighbor_aggregate
from support.comparison import DTYPES, Frozen, assert_matches_reference, compute_results, format_test_id, move_arguments
from support.op_inputs import COMPOSITIONS, make_aggregate_inputs, make_graph
from support.pairwise import parametrize_pairwise

each_reduce = pytest.mark.parametrize("reduce", ["sum", "mean", "max"])


def make_inputs(reduce, graph=None, **options):
    """For a maximum, rounds to a grid on which float32 is exact: it has the argmax of float64, and many ties."""
    arguments = make_aggregate_inputs(reduce, graph, **options)
    for name, steps in {"value": 4, "weight": 8, "relation": 32}.items():
        if reduce == "max" and name in arguments:
            arguments[name] = (arguments[name] * steps).round() / steps
    return arguments


def assert_runs_natively(kernels, arguments):
    actual = assert_matches_reference(neighbor_aggregate, arguments, kernels.device)
    assert {tensor.dtype for tensor in actual.values()} == {arguments["value"].dtype}
    forward = "gather_max" if arguments["reduce"] == "max" else "gather"
    assert set(kernels.launched_kernels) == {
        "aggregate_weights",
        forward,
        "gather",
        *["relation_grad"] * ("relation" in arguments),
    }


@parametrize_pairwise(compose=COMPOSITIONS, dtype=DTYPES, reduce=["sum", "mean"])
def test_sum_or_mean_matches_reference(kernels, reduce, compose, dtype):
    assert_runs_natively(kernels, make_inputs(reduce, dtype=dtype, compose=compose))


@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
@pytest.mark.parametrize("compose", COMPOSITIONS)
@pytest.mark.parametrize(("heads", "width"), [(3, 37), (2, 64)])
def test_max_matches_reference(kernels, heads, width, compose, dtype):
    """On CUDA, each case is a separate kernel, and aligned rows use vector loads."""
    assert_runs_natively(kernels, make_inputs("max", heads=heads, width=width, dtype=dtype, compose=compose))


@pytest.mark.parametrize(("compose", "dtype"), [*zip(COMPOSITIONS, DTYPES * 2, strict=False)], ids=format_test_id)
def test_max_of_wide_rows(kernels, compose, dtype):
    assert_runs_natively(kernels, make_inputs("max", heads=1, width=520, dtype=dtype, compose=compose))


@pytest.mark.parametrize(("heads", "width"), [(1, 1), (4, 4), (1, 100), (17, 3), (2, 259), (1, 256)])
def test_other_shapes(kernels, heads, width):
    assert_runs_natively(kernels, make_inputs("max", heads=heads, width=width, compose="project"))


@pytest.mark.parametrize(("reduce", "compose"), [("sum", None), ("mean", "project"), ("max", None), ("max", "project")])
def test_without_weights(kernels, reduce, compose):
    arguments = make_inputs(reduce, compose=compose)
    del arguments["weight"]
    assert_runs_natively(kernels, arguments)


@pytest.mark.parametrize(("heads", "width"), [(1, 32), (2, 32), (4, 8), (3, 5)])
def test_weighted_sum_with_no_gradient_takes_one_kernel_and_gives_the_same_bits(kernels, heads, width):
    arguments = move_arguments(make_inputs("sum", heads=heads, width=width), kernels.device)
    with torch.no_grad():
        out = neighbor_aggregate(**arguments)
    assert kernels.launched_kernels == ["gather"]
    assert torch.equal(out, compute_results(neighbor_aggregate, arguments)["out"])
    assert "aggregate_weights" in kernels.launched_kernels


def test_output_of_32_megabytes(native):
    """From that size, the CPU kernel uses non-temporal stores."""
    arguments = move_arguments(
        make_inputs("sum", make_graph([130, *[0] * (2**15 - 3), 2, 5]), heads=2, width=128), native.device
    )
    out = neighbor_aggregate(**arguments)
    with kgfast.use_backend("reference"):
        torch.testing.assert_close(out, neighbor_aggregate(**arguments), rtol=1e-5, atol=1e-4)


@each_reduce
def test_float32_weights_with_half_precision_values(native, reduce):
    arguments = make_inputs(reduce, compose="multiply")
    actual = assert_matches_reference(
        neighbor_aggregate, arguments | {"value": arguments["value"].half()}, native.device
    )
    assert (actual["out"].dtype, actual["weight"].dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize("trained", ["value", "weight", "relation"])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_only_one_input_requires_grad(kernels, reduce, trained):
    arguments = make_inputs(reduce, compose="add")
    arguments |= {name: Frozen(arguments[name]) for name in {"value", "weight", "relation"} - {trained}}
    assert set(assert_matches_reference(neighbor_aggregate, arguments, kernels.device)) == {"out", trained}


@each_reduce
def test_unused_nodes_and_relations_get_zeros(kernels, reduce):
    arguments = make_inputs(reduce, compose="project")
    arguments["relation"] = arguments["relation"].repeat(2, 1, 1)
    actual = assert_matches_reference(neighbor_aggregate, arguments, kernels.device)
    assert not any(unused.any() for unused in (actual["out"][[0, 5, -1]], actual["value"][-1], actual["relation"][2:]))


@pytest.mark.parametrize(("degrees", "sources"), [([0, 0, 0], 4), ([], 4), ([0, 0], 0), ([], 0)])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_no_edges(kernels, reduce, degrees, sources):
    arguments = make_inputs(reduce, make_graph(degrees, sources), compose="reflect")
    assert not any(
        tensor.any() for tensor in assert_matches_reference(neighbor_aggregate, arguments, kernels.device).values()
    )


@pytest.mark.parametrize(("reduce", "dtype"), [("mean", torch.float16), ("max", torch.float32)], ids=format_test_id)
def test_hub_of_100_000_neighbours(kernels, reduce, dtype):
    arguments = make_inputs(reduce, make_graph([2, 100_000, 0]), heads=1, width=8, dtype=dtype, compose="reflect")
    # The sum of these is too large for float16, and their mean is not.
    arguments |= {"value": arguments["value"] + 3, "weight": arguments["weight"].abs()}
    assert assert_matches_reference(neighbor_aggregate, arguments, kernels.device)["out"].isfinite().all()


def make_star_inputs(messages, device):
    """One target, whose edge e comes from source `E - 1 - e` and has the message `messages[e]`."""
    source = torch.arange(len(messages)).flip(0)
    graph = kgfast.Graph.from_edge_index(torch.stack([source, 0 * source]), (len(source), 1))
    return move_arguments({"value": messages.flip(0)[:, None], "graph": graph, "reduce": "max"}, device)


@pytest.mark.parametrize("edge_count", [5, 400])
def test_argmax_with_ties_and_nan(kernels, edge_count):
    """In the hub, the tied edges are in different chunks."""
    early = edge_count // 2
    late = edge_count - 1
    messages = torch.full((edge_count, 6), -2.0)
    messages[[early, late], 1] = -1.0
    messages[:, 2] = -torch.inf
    messages[0, 3] = torch.inf
    messages[[early, late], 3] = torch.nan
    messages[[early, late], 4] = torch.tensor([torch.nan, torch.inf])
    messages[[early, late], 5] = torch.tensor([-0.0, 0.0])
    expected_argmax = [0, early, 0, early, early, early]
    for backend in ("native", "reference"):
        with kgfast.use_backend(backend):
            actual = compute_results(neighbor_aggregate, make_star_inputs(messages, kernels.device))
        torch.testing.assert_close(actual["out"][0, 0], messages[expected_argmax, range(6)], equal_nan=True)
        assert actual["value"].flip(0)[:, 0].T.nonzero().tolist() == [list(pair) for pair in enumerate(expected_argmax)]


@pytest.mark.parametrize("dtype", DTYPES, ids=format_test_id)
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_nan_weight_propagates_only_to_its_own_row_and_head(kernels, reduce, dtype):
    arguments = make_inputs(reduce, dtype=dtype)
    target = arguments["graph"].edge_index[1]
    for row, edge in ((4, 0), (6, -1), (12, 200)):
        arguments["weight"][(target == row).nonzero()[edge], 1] = torch.nan
    is_nan = assert_matches_reference(neighbor_aggregate, arguments, kernels.device)["out"].isnan()
    assert is_nan.any(2).nonzero().tolist() == is_nan.all(2).nonzero().tolist() == [[4, 1], [6, 1], [12, 1]]


class TensorSizeRecorder(TorchDispatchMode):
    """Records the size of the largest tensor that any op returns, also inside kgfast's raw ops."""

    max_elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "kgfast":
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        out = op(*args, **(kwargs or {}))
        self.max_elements = max(self.max_elements, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


@each_reduce
def test_no_tensor_has_a_row_per_edge(native, reduce):
    arguments = move_arguments(make_inputs(reduce, heads=1, width=64, compose="project"), native.device)
    with TensorSizeRecorder() as recorder:
        compute_results(neighbor_aggregate, arguments)
    assert recorder.max_elements == arguments["value"].numel()


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("graph", lambda graph: graph.edge_index, TypeError),
        ("graph", lambda graph: graph.to("meta"), ValueError),
        ("graph", lambda graph: kgfast.Graph.from_edge_index(graph.edge_index, graph.size), ValueError),
        ("value", lambda value: value[1:], ValueError),
        ("value", lambda value: value[:, 0], ValueError),
        ("value", lambda value: value[:, :0], ValueError),
        ("value", lambda value: value.long(), TypeError),
        ("weight", lambda weight: weight[1:], ValueError),
        ("weight", lambda weight: weight[:, 0], ValueError),
        ("weight", lambda weight: weight.double(), TypeError),
        ("weight", lambda weight: weight.to("meta"), ValueError),
        ("weight", lambda _: 0.5, TypeError),
        ("relation", lambda relation: relation[:2], IndexError),
        ("relation", lambda relation: relation[:, :, 1:], ValueError),
        ("relation", lambda _: None, ValueError),
        ("compose", lambda _: None, ValueError),
        ("compose", lambda _: "rotate", ValueError),
        ("reduce", lambda _: "min", ValueError),
        ("reduce", lambda _: None, ValueError),
    ],
)
def test_bad_argument_is_named(name, change, error):
    arguments = make_inputs("sum", compose="add")
    with pytest.raises(error, match=name):
        neighbor_aggregate(**arguments | {name: change(arguments[name])})
