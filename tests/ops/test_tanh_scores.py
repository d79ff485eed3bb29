import pytest
import torch

import kgfast
from kgfast.ops.tanh_scores import compute_tanh_scores
from support.comparison import assert_matches_reference, assert_same_bits, compute_results, get_leaves, move_arguments
from support.op_inputs import make_graph


def make_inputs(width, graph=None, is_typed=True, dtype=torch.float32):
    graph = graph or make_graph()
    shapes = {"query": (graph.num_targets, width), "key": (graph.num_sources, width), "attention": (width,)}
    shapes |= {"relation": (graph.num_relations, width), "weight": (graph.num_edges,)} if is_typed else {}
    terms = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    return {"graph": graph, "relation": None, "weight": None} | terms


@pytest.mark.parametrize("is_typed", [False, True])
@pytest.mark.parametrize(("width", "dtype"), [(1, torch.float32), (32, torch.bfloat16), (117, torch.float32)])
def test_matches_reference(simd, width, dtype, is_typed):
    assert_matches_reference(compute_tanh_scores, make_inputs(width, is_typed=is_typed, dtype=dtype), simd.device)
    assert simd.launched_kernels == ["tanh_scores", "tanh_grads"]


@pytest.mark.parametrize("degrees", [[], [0, 0]], ids=["no targets", "no edges"])
def test_no_edges_give_zero_gradients(simd, degrees):
    actual = assert_matches_reference(compute_tanh_scores, make_inputs(40, make_graph(degrees)), simd.device)
    assert not any(grad.any() for grad in actual.values())


def test_tanh_is_accurate_over_its_range(simd):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([1e-20, 1e30, -torch.inf, torch.inf, torch.nan])])
    graph = kgfast.Graph.from_edge_index(torch.arange(len(x)).expand(2, -1))
    actual = compute_tanh_scores(x[:, None], torch.zeros(len(x), 1), torch.ones(1), graph, None, None)
    torch.testing.assert_close(actual, x.tanh(), rtol=1e-6, atol=0, equal_nan=True)


def test_same_bits_at_any_thread_count(simd, threads):
    arguments = move_arguments(make_inputs(100, make_graph([7] * 300)), simd.device)
    assert_same_bits(*(compute_results(compute_tanh_scores, arguments) for _ in map(threads, (1, 5))))


def test_zero_upstream_gradient_without_storage(simd):
    arguments = move_arguments(make_inputs(40), simd.device)
    grads = torch.autograd.grad(compute_tanh_scores(**arguments).sgn().sum(), list(get_leaves(arguments).values()))
    assert simd.launched_kernels == ["tanh_scores", "tanh_grads"] and not any(grad.any() for grad in grads)
