from typing import Any

import torch
from torch import Tensor

from kgfast import _native
from kgfast._library import alias_tensors
from kgfast.graph import Graph
from kgfast.ops import reference
from kgfast.ops.dispatch import (
    allocate_fake_gradients,
    define_graph_op,
    differentiate_reference,
    expand_gradients,
    needs_reference_backward,
    select_gradients,
)
from kgfast.ops.gather import (
    check_gather_arguments,
    compute_gather_grads,
    compute_relation_grad,
    gather_max,
    gather_sum,
    prepare_relation,
)


def neighbor_aggregate(
    value: Tensor,
    graph: Graph,
    *,
    weight: Tensor | None = None,
    relation: Tensor | None = None,
    compose: str | None = None,
    reduce: str = "sum",
) -> Tensor:
    """The sum, mean or maximum of each target's incoming messages, with no `[E, C]` tensor in either pass.

        out_i = reduce_j weight_ij * compose(value_j, relation_ij)

    A target with no edge gives zeros. With half-precision values, the other tensors may be float32.

    Args:
        value: `[sources, H, C]`.
        graph: The edges.
        weight: `[E, H]`, in the order of the `edge_index` that made the graph. Default: ones.
        relation: `[R, H, C]`, indexed by the graph's edge types.
        compose: `"add"`, `"multiply"`, `"project"` (`v - (v.r) r`) or `"reflect"` (`v - 2 (v.r) r`).
            The caller normalises `r`.
        reduce: `"sum"`; `"mean"`, which divides by the number of edges, whatever their weights; or `"max"`, which is
            elementwise. Of tied edges, the first in `edge_index` gets the entire gradient. NaN propagates.

    Returns:
        `[targets, H, C]`, in the dtype of `value`.
    """
    check_gather_arguments(value, graph, relation, compose, weight=weight)
    if reduce not in ("sum", "mean", "max"):
        raise ValueError(f"reduce must be 'sum', 'mean' or 'max', not {reduce!r}")

    if not _native.can_run_kernels(value):
        return _run_reference(value, weight, relation, graph, compose, reduce)

    if weight is not None:
        weight = weight.float()
        needs_grad = torch.is_grad_enabled() and (value.requires_grad or weight.requires_grad)
        if compose is None and reduce == "sum" and not needs_grad:
            return _sum_weighted_values(graph, value, weight)
    tensors = alias_tensors(value, weight, prepare_relation(relation, graph))
    return _NeighborAggregate.apply(*tensors, graph, compose, reduce)


def _run_reference(
    value: Tensor, weight: Tensor | None, relation: Tensor | None, graph: Graph, compose: str | None, reduce: str
) -> Tensor:
    return reference.neighbor_aggregate(value, graph, weight=weight, relation=relation, compose=compose, reduce=reduce)


@define_graph_op(
    "weighted_sum(Tensor[] graph, Tensor value, Tensor weight) -> Tensor",
    lambda graph, value, weight: value.new_empty((graph.num_targets, *value.shape[1:])),
)
def _sum_weighted_values(graph: Graph, value: Tensor, weight: Tensor) -> Tensor:
    """Reads `weight` in the input order. Only a backward pass needs it in the order by target."""
    return gather_sum(graph.by_target, value, weight, None, None, is_input_order=True)


def _reorder_weights(weights: Tensor | None, graph: Graph, value: Tensor, reduce: str, *, backward: bool) -> Tensor:
    """Permutes `[E, H]` weights (default: ones) into the order by target, or with `backward` into the input order.

    For a mean it also divides them by the in-degree, because dividing the sums would round each output twice.
    """
    head_count = value.shape[1]
    out = _native.allocate_tensor((graph.num_edges, head_count), value, torch.float32)
    if out.numel():
        fields = {"by_target": graph.by_target, "heads": head_count, "mean": reduce == "mean"}
        _native.launch_kernel(
            "aggregate_weights", value.device, {"out": out}, weights=weights, backward=backward, **fields
        )
    return out


def _allocate_fake_outputs(graph: Graph, value: Tensor, *rest: Any) -> list[Tensor]:
    reduce = rest[-1]
    out = value.new_empty((graph.num_targets, *value.shape[1:]))
    sorted_weights = value.new_empty((graph.num_edges, value.shape[1]), dtype=torch.float32)
    return [out, sorted_weights, torch.empty_like(out, dtype=torch.int32)] if reduce == "max" else [out, sorted_weights]


@define_graph_op(
    "neighbor_aggregate(Tensor[] graph, Tensor value, Tensor? weight, Tensor? relation, str? compose, str reduce)"
    " -> Tensor[]",
    _allocate_fake_outputs,
)
def _run_forward(
    graph: Graph, value: Tensor, weight: Tensor | None, relation: Tensor | None, compose: str | None, reduce: str
) -> list[Tensor]:
    """Returns the output, the weights in the order by target and, for a maximum, the argmax of each element."""
    sorted_weights = _reorder_weights(weight, graph, value, reduce, backward=False)
    if reduce == "max":
        out, argmax = gather_max(graph.by_target, value, sorted_weights, relation, compose)
        return [out, sorted_weights, argmax]
    return [gather_sum(graph.by_target, value, sorted_weights, relation, compose), sorted_weights]


@define_graph_op(
    "neighbor_aggregate_backward(Tensor[] graph, Tensor value, Tensor sorted_weights, Tensor? relation, Tensor? argmax,"
    " Tensor grad, str? compose, str reduce, bool[] needs_grad) -> Tensor[]",
    lambda graph, *arguments: allocate_fake_gradients(arguments[:3], arguments[-1]),
)
def _run_backward(
    graph: Graph,
    value: Tensor,
    sorted_weights: Tensor,
    relation: Tensor | None,
    argmax: Tensor | None,
    grad: Tensor,
    compose: str | None,
    reduce: str,
    needs_grad: list[bool],
) -> list[Tensor]:
    """Returns those gradients of value, weight and relation that `needs_grad` selects."""
    needs_value, needs_weight, needs_relation = needs_grad
    grad = _native.as_contiguous_aligned(grad)
    grad_value = grad_weight = grad_relation = None
    if needs_value or needs_weight:
        # The kernel for the gradient of a maximum always computes that of the weights too.
        row_values = value if needs_weight or argmax is not None else None
        grad_value, grad_weight = compute_gather_grads(
            graph.by_source, grad, sorted_weights, relation, compose, row_values, needs_value, argmax
        )
    if needs_weight:
        grad_weight = _reorder_weights(grad_weight, graph, value, reduce, backward=True)
    if needs_relation and relation is not None and graph.by_relation is not None:
        grad_relation = compute_relation_grad(graph.by_relation, grad, value, sorted_weights, relation, compose, argmax)
    return select_gradients((grad_value, grad_weight, grad_relation), needs_grad)


class _NeighborAggregate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        value: Tensor,
        weight: Tensor | None,
        relation: Tensor | None,
        graph: Graph,
        compose: str | None,
        reduce: str,
    ) -> Tensor:
        out, sorted_weights, *argmax = _run_forward(graph, value, weight, relation, compose, reduce)
        ctx.save_for_backward(value, weight, relation, sorted_weights, argmax[0] if argmax else None)
        ctx.options = (graph, compose, reduce)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        value, weight, relation, sorted_weights, argmax = ctx.saved_tensors
        graph, compose, reduce = ctx.options
        if needs_reference_backward():
            inputs = (value, weight, relation, *ctx.options)
            return tuple(differentiate_reference(_run_reference, inputs, ctx.needs_input_grad, [grad]))
        needs_grad = list(ctx.needs_input_grad[:3])
        grads = _run_backward(graph, value, sorted_weights, relation, argmax, grad, compose, reduce, needs_grad)
        return tuple(expand_gradients(grads, ctx.needs_input_grad))
