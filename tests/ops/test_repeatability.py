"""Results do not depend on the thread count, or on the memory layout of the inputs and the upstream gradient."""

import pytest
import torch

import kgfast
from support.comparison import (
    assert_same_bits,
    compute_results,
    get_leaves,
    make_misaligned,
    make_strided,
    move_arguments,
    wrap_with_views,
)
from support.op_inputs import DEGREES, OP_NAMES, make_op_cases


@pytest.mark.parametrize("name", ["attention", "mean", "max", "softmax", "rows", "rows+smoothing"])
def test_same_bits_at_any_thread_count(kernels, threads, monkeypatch, name):
    # On the CPU, large enough that every kernel is split into many slices.
    scale = 1 if kernels.name == "cuda" else 80
    op, arguments = make_op_cases(degrees=[*DEGREES * scale, 3000], width=20, rows=20 * scale, count=40)[name]
    if name.startswith("rows"):
        arguments["reduction"] = "none"  # torch computes the mean, in an order that depends on the threads
    runs = []
    for thread_count, emulated_order in ((1, "forward"), (2, "reverse"), (5, "random")):
        threads(thread_count)
        monkeypatch.setenv("SIMT_ORDER", emulated_order)
        runs.append(compute_results(op, move_arguments(arguments, kernels.device)))
    assert all(tensor.isfinite().all() for tensor in runs[0].values())
    for run in runs[1:]:
        assert_same_bits(run, runs[0])


@pytest.mark.parametrize("name", [name for name in OP_NAMES if "smoothing" not in name])
def test_wide_rows_and_long_segments_are_deterministic(kernels, monkeypatch, name):
    """These shapes use shared memory on CUDA, where a missing barrier shows in only one order of the threads."""
    count = 2100 if name.startswith("shared") else 9
    op, arguments = make_op_cases(degrees=[3, 1100], width=264, rows=3, keys=2100, count=count)[name]
    runs = []
    for order in ("forward", "reverse"):
        monkeypatch.setenv("SIMT_ORDER", order)
        runs.append(compute_results(op, move_arguments(arguments, kernels.device)))
    assert_same_bits(*runs)
    assert all(tensor.isfinite().all() for tensor in runs[0].values())


@pytest.mark.parametrize("name", OP_NAMES)
def test_offset_and_strided_views(kernels, name):
    op, arguments = make_op_cases(width=16)[name]
    arguments = move_arguments(arguments, kernels.device)
    expected = compute_results(op, arguments)
    for view in (make_misaligned, make_strided):
        torch.testing.assert_close(compute_results(wrap_with_views(op, view), arguments), expected)


@pytest.mark.parametrize("name", ["attention", "mean", "max", "softmax"])
def test_expanded_upstream_gradient(kernels, name):
    op, arguments = make_op_cases()[name]
    arguments = move_arguments(arguments, kernels.device)
    leaf = next(iter(arguments.values()))
    out = op(**arguments)
    (expanded,) = torch.autograd.grad(out.sum(), leaf, retain_graph=True)
    assert torch.equal(expanded, torch.autograd.grad(out, leaf, torch.ones_like(out))[0])


@pytest.mark.parametrize("name", OP_NAMES)
def test_zero_upstream_gradient_without_storage(kernels, name):
    """The derivative of `sgn` is an all-zero tensor with a null data pointer."""
    op, arguments = make_op_cases()[name]
    if op is kgfast.info_nce:
        arguments["reduction"] = "none"  # so that no op of torch's receives the gradient first
    arguments = move_arguments(arguments, kernels.device)
    out = op(**arguments)
    upstream_pointers = []
    out.register_hook(lambda grad: upstream_pointers.append(grad.data_ptr()))
    leaves = list(get_leaves(arguments).values())
    kernels.launched_kernels.clear()

    grads = torch.autograd.grad(out.sgn().sum(), leaves)

    assert upstream_pointers == [0] and kernels.launched_kernels
    torch.testing.assert_close(grads, [torch.zeros_like(leaf) for leaf in leaves], rtol=0, atol=0)
