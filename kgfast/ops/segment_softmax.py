from typing import Any

import torch
from torch import Tensor

from kgfast import _native
from kgfast._checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor, needs_device_assertion, unwrap_vmap_batch
from kgfast._library import define_raw_op
from kgfast._torch_compat import assert_on_device, is_traced
from kgfast.ops import reference
from kgfast.ops.dispatch import dispatch_op, restrict_to_first_order


def segment_softmax(scores: Tensor, ptr: Tensor) -> Tensor:
    """Softmax within each segment of rows `scores[ptr[s]:ptr[s + 1]]`, separately for each column.

    A segment that is all `-inf` gives zeros. One that holds NaN or `+inf` gives NaN, as `torch.softmax` does.

    Args:
        scores: `[E]` or `[E, H]`.
        ptr: `[S + 1]` int32 or int64, non-decreasing from 0 to E.

    Returns:
        A tensor like `scores`.
    """
    check_tensor("scores", scores, FLOAT_DTYPES, ("E",), ("E", "H"))
    check_tensor("ptr", ptr, INDEX_DTYPES, ("S + 1",), device=scores.device)
    if not is_traced() and ptr.shape[0] == 0:
        raise ValueError("ptr must have at least one entry")
    return dispatch_op(_SegmentSoftmax.apply, _run_reference, scores, ptr.long())


def _run_reference(scores: Tensor, ptr: Tensor) -> Tensor:
    _check_ptr(ptr, scores.shape[0])
    return reference.segment_softmax(scores, ptr)


def _check_ptr(ptr: Any, edge_count: int) -> None:
    """Checks that `ptr`, a tensor or a NumPy array, is non-decreasing from 0 to `edge_count`."""
    is_valid = (ptr[0] == 0) & (ptr[-1] == edge_count) & (ptr[1:] >= ptr[:-1]).all()
    if isinstance(ptr, Tensor) and needs_device_assertion(ptr):
        assert_on_device(is_valid, "ptr must be non-decreasing from 0 to len(scores)")
    elif not (unwrap_vmap_batch(is_valid).all() if isinstance(ptr, Tensor) else is_valid):
        raise ValueError(f"ptr must be non-decreasing from 0 to len(scores), which is {edge_count}")


@define_raw_op(
    "segment_softmax(Tensor input, Tensor ptr, Tensor? grad) -> Tensor",
    lambda input, ptr, grad: input.new_empty(input.shape),
)
def _run_kernel(input: Tensor, ptr: Tensor, grad: Tensor | None) -> Tensor:
    """Returns the softmax of `input`. With `grad`, `input` is that softmax, and the result is the scores' gradient."""
    columns = input if input.dim() == 2 else input[:, None]
    edge_count, head_count = columns.shape
    if grad is None:
        _check_ptr(ptr.numpy() if ptr.is_cpu else ptr, edge_count)  # NumPy has less overhead per call
    out = _native.allocate_tensor(input.shape, input)
    if out.numel():
        outputs = {"out": out, "partials": _native.allocate_hub_partials(columns)}
        _native.launch_kernel(
            "segment_softmax",
            input.device,
            outputs,
            input=input,
            ptr=ptr,
            grad=grad,
            edges=edge_count,
            heads=head_count,
        )
    return out


class _SegmentSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, ptr: Tensor) -> Tensor:
        out = _run_kernel(scores, ptr, None)
        ctx.save_for_backward(out, ptr)
        return out

    @staticmethod
    @restrict_to_first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        out, ptr = ctx.saved_tensors
        return _run_kernel(out, ptr, grad), None
