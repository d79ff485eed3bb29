import functools
from typing import Any

import torch
from torch import Tensor

from kgfast import _native
from kgfast._checks import check_tensor
from kgfast._library import alias_tensors
from kgfast.graph import EdgeOrder, Graph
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
    gather_sum,
    get_weighted_edge_fields,
)


def edge_scores(
    query: Tensor, key: Tensor, graph: Graph, *, attention: Tensor | None = None, negative_slope: float = 0.2
) -> Tensor:
    """A score for each edge and head from the vectors at its endpoints, with no `[E, C]` tensor in either pass.

        score_ij = query_i . key_j                               (a transformer's, before it is scaled)
        score_ij = attention . LeakyReLU(query_i + key_j)        (GATv2's, with `attention`)

    To attend with them, pass them to `neighbor_attention` as `edge_bias`.

    Args:
        query: `[targets, H, C]`.
        key: `[sources, H, C]`.
        graph: The edges.
        attention: `[H, C]`.
        negative_slope: The slope of the LeakyReLU for negative inputs.

    Returns:
        `[E, H]` in the order of the `edge_index` that made the graph, and in at least float32.
    """
    dtypes = check_gather_arguments(key, graph, None, None, name="key")
    check_tensor("query", query, dtypes, (graph.num_targets, *key.shape[1:]), device=key.device)
    if attention is not None:
        check_tensor("attention", attention, dtypes, key.shape[1:], device=key.device)
    slope = float(negative_slope)

    if not _native.can_run_kernels(query):
        return _run_reference(query, key, attention, graph, slope)
    if query.dtype != key.dtype:
        dtype = torch.promote_types(query.dtype, key.dtype)
        query = query.to(dtype)
        key = key.to(dtype)
    return _EdgeScores.apply(*alias_tensors(query, key, None if attention is None else attention.float()), graph, slope)


def _run_reference(query: Tensor, key: Tensor, attention: Tensor | None, graph: Graph, slope: float) -> Tensor:
    return reference.edge_scores(query, key, graph, attention=attention, negative_slope=slope)


def _get_endpoint_fields(
    order: EdgeOrder, row_values: Tensor, table: Tensor, per_edge: Tensor, slope: float
) -> dict[str, Any]:
    """Returns the fields of EdgeEndpoints in csrc/core/edge_scores.h."""
    edge_fields = get_weighted_edge_fields(order, table, per_edge, None, None)
    return {
        "row_values": row_values,
        "table": table,
        "neighbors": table.shape[0],
        "negative_slope": slope,
        **edge_fields,
    }


@define_graph_op(
    "edge_scores(Tensor[] graph, Tensor query, Tensor key, Tensor? attention, float slope) -> Tensor",
    lambda graph, query, *_: query.new_empty((graph.num_edges, query.shape[1]), dtype=torch.float32),
)
def _run_forward(graph: Graph, query: Tensor, key: Tensor, attention: Tensor | None, slope: float) -> Tensor:
    scores = _native.allocate_tensor((graph.num_edges, key.shape[1]), key, torch.float32)
    fields = _get_endpoint_fields(graph.by_target, query, key, scores, slope)
    _native.launch_kernel("edge_scores", key.device, {"scores": scores}, attention=attention, **fields)
    return scores


def _sum_row_products(left: Tensor, right: Tensor) -> Tensor:
    """Returns `(left * right).sum(0)` for float32 `[N, H, C]` inputs, with no intermediate of that size.

    It is computed as the gradient of one relation that has a self-loop at each of the N nodes. Unlike the sum in
    torch, that gives the same bits at any thread count.
    """
    node_count = left.shape[0]
    if node_count == 0:
        return left.new_zeros(left.shape[1:])
    make_range = functools.partial(torch.arange, dtype=torch.int32, device=left.device)
    node = make_range(node_count)
    ptr = make_range(0, node_count + 1, node_count)  # [0, N]: one row with every edge
    is_hub = node_count > _native.CHUNK_EDGES
    chunk_begin = make_range(0, node_count if is_hub else 0, _native.CHUNK_EDGES)
    by_relation = EdgeOrder(ptr, node, node, node, torch.zeros_like(chunk_begin), chunk_begin)
    weights = left.new_ones(left.shape[:2])
    return compute_relation_grad(by_relation, left, right, weights, left.new_empty(1, *left.shape[1:]), "multiply")[0]


def _compute_additive_grads(
    order: EdgeOrder,
    row_values: Tensor,
    table: Tensor,
    attention: Tensor,
    grad: Tensor,
    slope: float,
    needs_attention: bool,
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradient of GATv2's score for one endpoint, `row_values`, and its term of that for `attention`.

    LeakyReLU(q + k) equals its slope times q plus its slope times k. So both gradients follow from each node's sum of
    `grad` times the slope over its edges in `order`.
    """
    slope_sums = _native.allocate_tensor(row_values.shape, row_values, torch.float32)
    fields = _get_endpoint_fields(order, row_values, table, grad, slope)
    _native.launch_kernel("gather_slopes", row_values.device, {"out": slope_sums}, **fields)
    grad_attention = _sum_row_products(slope_sums, row_values.float()) if needs_attention else None
    return slope_sums.mul_(attention).to(row_values.dtype), grad_attention


@define_graph_op(
    "edge_scores_backward(Tensor[] graph, Tensor query, Tensor key, Tensor? attention, Tensor grad, float slope,"
    " bool[] needs_grad) -> Tensor[]",
    lambda graph, *arguments: allocate_fake_gradients(arguments[:3], arguments[-1]),
)
def _run_backward(
    graph: Graph,
    query: Tensor,
    key: Tensor,
    attention: Tensor | None,
    grad: Tensor,
    slope: float,
    needs_grad: list[bool],
) -> list[Tensor]:
    """Returns those gradients of query, key and attention that `needs_grad` selects."""
    needs_query, needs_key, needs_attention = needs_grad
    sorted_grad = grad.index_select(0, graph.by_target.edge)
    grad_query = grad_key = query_term = key_term = None
    if attention is None:
        if needs_query:
            grad_query = gather_sum(graph.by_target, key, sorted_grad, None, None)
        if needs_key:
            grad_key, _ = compute_gather_grads(graph.by_source, query, sorted_grad)
        return select_gradients((grad_query, grad_key, None), needs_grad)

    if needs_query or needs_attention:
        grad_query, query_term = _compute_additive_grads(
            graph.by_target, query, key, attention, grad, slope, needs_attention
        )
    if needs_key or needs_attention:
        grad_key, key_term = _compute_additive_grads(
            graph.by_source, key, query, attention, sorted_grad, slope, needs_attention
        )
    grad_attention = None if query_term is None or key_term is None else query_term + key_term
    return select_gradients((grad_query, grad_key, grad_attention), needs_grad)


class _EdgeScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, attention: Tensor | None, graph: Graph, slope: float) -> Tensor:
        ctx.save_for_backward(query, key, attention)
        ctx.options = (graph, slope)
        return _run_forward(graph, query, key, attention, slope)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, attention = ctx.saved_tensors
        graph, slope = ctx.options
        if needs_reference_backward():
            inputs = (query, key, attention, graph, slope)
            return tuple(differentiate_reference(_run_reference, inputs, ctx.needs_input_grad, [grad]))
        grads = _run_backward(graph, query, key, attention, grad, slope, list(ctx.needs_input_grad[:3]))
        return tuple(expand_gradients(grads, ctx.needs_input_grad))
