"""Chooses between an op's kernels and its reference implementation, for the forward and the backward pass.

The kernels give first-order gradients only. A backward pass that is itself differentiated (`create_graph=True`) or
transformed recomputes the op with its reference implementation, and differentiates that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from kgfast import _native
from kgfast._library import needs_dispatcher, register_op
from kgfast._torch_compat import is_transformed
from kgfast.graph import Graph

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Backward = Callable[..., tuple[Tensor | None, ...]]


def define_graph_op(schema: str, fake: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Like `define_raw_op`, for a function whose first argument is a `Graph`, which `schema` declares as `Tensor[]`."""

    def accept_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda graph_tensors, *arguments: function(Graph(graph_tensors), *arguments)

    def register_function(function: _Function) -> _Function:
        operator = register_op(schema, accept_tensors(function), accept_tensors(fake))

        @functools.wraps(function)
        def call_op(graph: Graph, *arguments: Any) -> Any:
            if needs_dispatcher(arguments):
                return operator(graph.get_tensors(), *arguments)
            return function(graph, *arguments)

        return cast(_Function, call_op)

    return register_function


def needs_reference_backward() -> bool:
    """Whether the running backward pass is itself being differentiated or transformed."""
    return not torch.compiler.is_compiling() and (torch.is_grad_enabled() or is_transformed())


def differentiate_reference(
    reference: Callable[..., Tensor | tuple[Tensor, ...]],
    inputs: Sequence[Any],
    needs_grad: Sequence[bool],
    grad_outputs: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Returns the gradient of `reference(*inputs)` for each input, or None where `needs_grad` is false."""
    with torch.enable_grad():
        # Aliases separate the gradients of inputs that are one tensor, or that were computed from each other.
        aliases = [
            value.view_as(value) if is_needed else value for value, is_needed in zip(inputs, needs_grad, strict=True)
        ]
        result = reference(*aliases)
    outputs = result if isinstance(result, tuple) else (result,)
    pairs = zip(outputs, grad_outputs, strict=True)
    grad_by_output = {output: grad for output, grad in pairs if output.requires_grad and grad is not None}
    leaves = [alias for alias, is_needed in zip(aliases, needs_grad, strict=True) if is_needed]
    grads = torch.autograd.grad(
        list(grad_by_output),
        leaves,
        list(grad_by_output.values()),
        create_graph=torch.is_grad_enabled(),
        allow_unused=True,
    )
    return expand_gradients(grads, needs_grad)


def select_gradients(grads: Sequence[Any], needs_grad: Sequence[bool]) -> list[Tensor]:
    """Returns those of `grads` for which `needs_grad` is true. A raw op cannot return None."""
    return [grad for grad, is_needed in zip(grads, needs_grad, strict=True) if is_needed]


def expand_gradients(grads: Sequence[Tensor | None], needs_grad: Sequence[bool]) -> list[Tensor | None]:
    """The inverse of `select_gradients`: inserts None wherever `needs_grad` is false."""
    remaining = iter(grads)
    return [next(remaining) if is_needed else None for is_needed in needs_grad]


def allocate_fake_gradients(inputs: Sequence[Any], needs_grad: Sequence[bool]) -> list[Tensor]:
    """Returns a contiguous tensor like each input that needs a gradient, for the fake of a backward op."""
    return [tensor.new_empty(tensor.shape) for tensor in select_gradients(inputs, needs_grad)]


# An op whose backward kernels read all of its inputs calls `differentiate_reference` from its own autograd node. The
# rest of this module is for the other ops, whose inputs may be modified in place before a first-order backward pass.


def dispatch_op(run_kernels: Callable[..., Tensor], reference: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Returns `run_kernels(*inputs)` if the kernels support the first input, and otherwise `reference(*inputs)`.

    `inputs` must hold every tensor that may need a gradient. Each backward pass in `run_kernels` must be decorated
    with `restrict_to_first_order`.
    """
    assert inputs[0] is not None
    if not _native.can_run_kernels(inputs[0]):
        return reference(*inputs)
    output = run_kernels(*inputs)
    if torch.compiler.is_compiling() or not output.requires_grad:
        return output
    return _ReferenceFallback.apply(reference, output, *inputs)


def restrict_to_first_order(backward: _Backward) -> _Backward:
    """Makes a kernel's backward pass return no gradients when `dispatch_op` differentiates the reference instead."""

    def run_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return (None,) * len(ctx.needs_input_grad) if needs_reference_backward() else backward(ctx, *grads)

    return run_backward


class _ReferenceFallback(torch.autograd.Function):
    """The identity on the kernels' output, unless the backward pass needs the reference implementation.

    As a separate node, it unpacks the saved inputs only in that case. So an input that the kernels do not save, such
    as a queue of keys, may be modified before a first-order backward pass.
    """

    @staticmethod
    def forward(ctx: Any, reference: Callable[..., Tensor], output: Tensor, *inputs: Any) -> Tensor:
        ctx.reference = reference
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return output.detach()  # a view could not be modified in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        needs_grad = ctx.needs_input_grad[2:]
        if not needs_reference_backward():
            return None, grad, *[None] * len(needs_grad)
        return None, None, *differentiate_reference(ctx.reference, ctx.saved_tensors, needs_grad, [grad])
