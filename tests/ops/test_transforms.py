"""The ops under torch.func, second derivatives, tracing and export. The kernels or float64 give the expected values."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional
from torch.testing import assert_close

import kgfast
from support.comparison import bind_constants, move_arguments
from support.op_inputs import make_attention_inputs, make_graph, make_loss_inputs, make_op_cases, make_softmax_inputs

NAMES = ["attention", "mean", "max", "softmax", "rows+smoothing", "shared+extra", "all+smoothing"]
for_each_op = pytest.mark.parametrize("name", NAMES)
TOLERANCES = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False}


def make_small_case(name, device, dtype=None):
    """Returns an op as a function of its floating-point tensors, and those tensors."""
    torch.manual_seed(0)
    op, arguments = make_op_cases(degrees=[2, 0, 3, 1], width=3, rows=3, keys=5, count=4)[name]
    return bind_constants(op, move_arguments(arguments, device, dtype))


def compute_penalty_gradients(outputs, leaves):
    first = torch.autograd.grad(sum(out.sin().sum() for out in outputs), leaves, create_graph=True)
    return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves, materialize_grads=True)


@for_each_op
def test_second_derivatives_after_the_kernels(native, name):
    actual, expected = (
        compute_penalty_gradients([function(*leaves)], leaves)
        for function, leaves in (make_small_case(name, native.device, dtype) for dtype in (None, torch.float64))
    )
    assert_close(actual, expected, **TOLERANCES)


def test_second_derivatives_with_dropout_weights_and_inputs_that_share_a_source(native):
    graph = make_graph([3, 0, 5, 2], sources=4).to(native.device)
    value = torch.randn(4, 2, 3, device=native.device)

    def compute_gradients(value):
        torch.manual_seed(1)
        score = value.requires_grad_().sum(2)
        outputs = kgfast.neighbor_attention(score, score, value, graph, dropout=0.4, return_weights=True)
        return compute_penalty_gradients(outputs, [value])

    assert_close(compute_gradients(value.clone()), compute_gradients(value.double()), **TOLERANCES)


def test_a_loss_on_the_weights_alone(native):
    def compute_gradients(dtype):
        arguments = move_arguments(inputs, native.device, dtype)
        weights = kgfast.neighbor_attention(**arguments, return_weights=True)[1]
        return torch.autograd.grad(weights.square().sum(), [arguments["key_score"], arguments["edge_bias"]])

    inputs = make_attention_inputs()
    assert_close(compute_gradients(torch.float32), compute_gradients(torch.float64), **TOLERANCES)


def test_keys_and_outputs_may_be_modified_before_a_first_order_backward_pass(native):
    arguments = move_arguments(make_loss_inputs("all"), native.device)
    queue = arguments["keys"] = arguments["keys"].detach()
    expected = torch.autograd.grad(2 * kgfast.info_nce(**arguments), arguments["query"])
    loss = kgfast.info_nce(**arguments).mul_(2)
    queue.zero_()
    assert_close(torch.autograd.grad(loss, arguments["query"]), expected)


@for_each_op
def test_jacobians_in_every_autograd_mode(native, name):
    function, leaves = make_small_case(name, native.device)
    argnums = tuple(range(len(leaves)))
    expected = functional.jacobian(function, leaves)  # one backward pass on the kernels for each row
    assert_close(func.jacrev(function, argnums)(*leaves), expected, **TOLERANCES)
    assert_close(func.jacfwd(function, argnums)(*leaves), expected, **TOLERANCES)
    assert_close(functional.jacobian(function, leaves, vectorize=True), expected, **TOLERANCES)

    out = function(*leaves)
    tangent = torch.randn_like(leaves[0])
    rows = torch.eye(out.numel(), device=out.device).view(-1, *out.shape)
    (batched,) = func.vmap(lambda row: torch.autograd.grad(out, leaves[0], row, retain_graph=True))(rows)
    assert_close(batched.view(expected[0].shape), expected[0], **TOLERANCES)
    with forward_ad.dual_level():
        actual = forward_ad.unpack_dual(function(forward_ad.make_dual(leaves[0], tangent), *leaves[1:])).tangent
    assert_close(actual, torch.tensordot(expected[0], tangent, tangent.dim()), **TOLERANCES)


@for_each_op
def test_hessian(native, name):
    function, (first, *rest) = make_small_case(name, native.device)
    first = first.detach()
    direction = torch.randn_like(first)

    def compute_loss(first):
        return function(first, *rest).sin().sum()

    actual = torch.tensordot(func.hessian(compute_loss)(first), direction, first.dim())
    assert_close(actual, functional.vhp(compute_loss, first, direction)[1], **TOLERANCES)


@for_each_op
def test_vmap_over_all_tensors_or_one(native, name):
    function, leaves = make_small_case(name, native.device)
    others = [0.5 * leaf.flip(0) for leaf in leaves]
    for batched in (range(len(leaves)), [0], [len(leaves) - 1]):
        dims = tuple(0 if index in batched else None for index in range(len(leaves)))
        second = [leaf if dim is None else other for leaf, other, dim in zip(leaves, others, dims, strict=True)]
        stacked = [
            pair[0] if dim is None else torch.stack(pair) for *pair, dim in zip(leaves, second, dims, strict=True)
        ]
        assert_close(
            func.vmap(function, dims)(*stacked), torch.stack([function(*leaves), function(*second)]), **TOLERANCES
        )


def test_vmap_over_indices_still_checks_them(native):
    inputs = move_arguments(make_loss_inputs("rows", has_options=False), native.device)
    query, keys, positive, negatives = inputs.values()
    by_row = func.vmap(lambda *row: kgfast.info_nce(row[0][None], keys, row[1][None], row[2][None]))
    assert_close(by_row(query, positive, negatives), kgfast.info_nce(**inputs, reduction="none"))

    scores = make_softmax_inputs([2, 0, 3])["scores"]
    ptr = torch.tensor([[0, 2, 2, 5], [0, 1, 4, 5]])
    softmax = func.vmap(kgfast.segment_softmax, (None, 0))
    assert_close(softmax(scores, ptr), torch.stack([kgfast.segment_softmax(scores, row) for row in ptr]))
    with pytest.raises(ValueError, match="ptr"):
        softmax(scores, ptr.flip(1))


def test_a_graph_built_under_a_transform_can_run_the_kernels_later(native):
    graphs = []
    edges = torch.randint(5, (2, 12), device=native.device)

    def compute_loss(value):
        graphs.append(kgfast.Graph.from_edge_index(edges, 5))
        return kgfast.neighbor_aggregate(value, graphs[0]).square().sum()

    value = torch.randn(5, 2, 3, device=native.device, requires_grad=True)
    expected = func.grad(compute_loss)(value)
    assert not native.launched_kernels
    assert_close(torch.autograd.grad(compute_loss(value), value)[0], expected)
