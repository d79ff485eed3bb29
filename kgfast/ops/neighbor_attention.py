from typing import Any, Literal, overload

import torch
from torch import Tensor

from kgfast import _native
from kgfast._checks import check_tensor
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
    gather_sum,
    prepare_relation,
)


@overload
def neighbor_attention(
    query_score: Tensor,
    key_score: Tensor,
    value: Tensor,
    graph: Graph,
    *,
    return_weights: Literal[True],
    **options: Any,
) -> tuple[Tensor, Tensor]: ...
@overload
def neighbor_attention(
    query_score: Tensor,
    key_score: Tensor,
    value: Tensor,
    graph: Graph,
    *,
    return_weights: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
@overload
def neighbor_attention(
    query_score: Tensor, key_score: Tensor, value: Tensor, graph: Graph, *, return_weights: bool, **options: Any
) -> Tensor | tuple[Tensor, Tensor]: ...
def neighbor_attention(  # type: ignore[misc]
    query_score: Tensor,
    key_score: Tensor,
    value: Tensor,
    graph: Graph,
    *,
    edge_score: Tensor | None = None,
    edge_bias: Tensor | None = None,
    relation: Tensor | None = None,
    compose: str | None = None,
    negative_slope: float = 0.2,
    dropout: float | Tensor = 0.0,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of each target over its incoming edges, with no `[E, C]` tensor in either pass.

        weight_ij = softmax_j(LeakyReLU(query_score_i + key_score_j + edge_score_ij) + edge_bias_ij)
        out_i     = sum_j weight_ij * compose(value_j, relation_ij)

    A target with no edge, or whose logits are all `-inf`, gives zeros. With half-precision values, the other
    tensors may be float32.

    Args:
        query_score: `[targets, H]`.
        key_score: `[sources, H]`.
        value: `[sources, H, C]`.
        graph: The edges.
        edge_score: `[E, H]`, in the order of the `edge_index` that made the graph.
        edge_bias: `[E, H]`, in the same order.
        relation: `[R, H, C]`, indexed by the graph's edge types.
        compose: `"add"`, `"multiply"`, `"project"` (`v - (v.r) r`) or `"reflect"` (`v - 2 (v.r) r`).
            The caller normalises `r`.
        negative_slope: The slope of the LeakyReLU for negative inputs.
        dropout: The probability that a weight is zeroed; the rest are scaled up. Pass 0 when not training.
            Or an `[E, H]` mask by which to multiply the weights. It gets no gradient.
        return_weights: Also return the `[E, H]` weights, after dropout.

    Returns:
        `[targets, H, C]`, in the dtype of `value`.
    """
    dtypes = check_gather_arguments(value, graph, relation, compose, edge_score=edge_score, edge_bias=edge_bias)
    head_count = value.shape[1]
    device = value.device
    check_tensor("query_score", query_score, dtypes, (graph.num_targets, head_count), device=device)
    check_tensor("key_score", key_score, dtypes, (graph.num_sources, head_count), device=device)
    # The seed of the kernels' own dropout, or the caller's mask.
    seed_or_mask: Tensor | None = None
    dropout_rate = 0.0
    if isinstance(dropout, Tensor) and dropout.dim():
        check_tensor("dropout", dropout, dtypes, (graph.num_edges, head_count), device=device)
        seed_or_mask = dropout.detach()
    elif not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, not {dropout}")
    elif dropout > 0:
        seed_or_mask = torch.randint(2**62, (1,), device=device)
        dropout_rate = float(dropout)
    scores = [query_score, key_score, edge_score, edge_bias]
    options = (seed_or_mask, graph, compose, float(negative_slope), dropout_rate)

    if not _native.can_run_kernels(value):
        out, weights = _run_reference(value, *scores, relation, *options)
        return (out, weights.to(value.dtype)) if return_weights else out
    # Otherwise a strided score would be copied for each pass.
    scores = [None if score is None else score.float().contiguous() for score in scores]
    tensors = alias_tensors(value, *scores, prepare_relation(relation, graph))
    out, weights = _NeighborAttention.apply(*tensors, *options, return_weights)
    return (out, graph.restore_input_order(weights).to(value.dtype)) if return_weights else out


def _run_reference(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Takes the arguments of `_NeighborAttention.apply`, without the last. The weights are in the input order."""
    value, query, key, edge_score, edge_bias, relation, seed_or_mask, graph, compose, slope, dropout = arguments
    return reference.neighbor_attention(
        query,
        key,
        value,
        graph,
        edge_score=edge_score,
        edge_bias=edge_bias,
        relation=relation,
        compose=compose,
        negative_slope=slope,
        dropout=dropout,
        seed_or_mask=seed_or_mask,
    )


def _get_score_fields(
    graph: Graph, query: Tensor, key: Tensor, edge_score: Tensor | None, slope: float
) -> dict[str, Any]:
    """Returns the fields of AttentionScores in csrc/core/neighbor_attention.h."""
    return {
        "by_target": graph.by_target,
        "heads": query.shape[1],
        "sources": key.shape[0],
        "query_score": query,
        "key_score": key,
        "edge_score": edge_score,
        "negative_slope": slope,
    }


def _allocate_fake_outputs(graph: Graph, value: Tensor, query: Tensor, *rest: Any) -> list[Tensor]:
    seed_or_mask = rest[-1]
    out = value.new_empty((query.shape[0], *value.shape[1:]))
    softmax = query.new_empty((graph.num_edges, value.shape[1]))
    return [out, softmax] if seed_or_mask is None else [out, softmax, torch.empty_like(softmax)]


@define_graph_op(
    "neighbor_attention(Tensor[] graph, Tensor value, Tensor query, Tensor key, Tensor? edge_score, Tensor? edge_bias,"
    " Tensor? relation, str? compose, float slope, float dropout, Tensor? seed_or_mask) -> Tensor[]",
    _allocate_fake_outputs,
)
def _run_forward(
    graph: Graph,
    value: Tensor,
    query: Tensor,
    key: Tensor,
    edge_score: Tensor | None,
    edge_bias: Tensor | None,
    relation: Tensor | None,
    compose: str | None,
    slope: float,
    dropout: float,
    seed_or_mask: Tensor | None,
) -> list[Tensor]:
    """Returns the output, the `[E, H]` softmax in the order by target and, with dropout, the weights after it."""
    mask = seed_or_mask if seed_or_mask is not None and seed_or_mask.is_floating_point() else None
    softmax = _native.allocate_tensor((graph.num_edges, value.shape[1]), query)
    dropped = _native.allocate_tensor(softmax.shape, query)  # without dropout, the CPU kernel uses it as scratch
    _native.launch_kernel(
        "attention_weights",
        value.device,
        {"softmax": softmax, "weights": dropped, "partials": _native.allocate_hub_partials(softmax)},
        edge_bias=edge_bias,
        dropout=dropout,
        seed=seed_or_mask if mask is None else None,
        **_get_score_fields(graph, query, key, edge_score, slope),
    )
    if seed_or_mask is None:
        return [gather_sum(graph.by_target, value, softmax, relation, compose), softmax]
    if mask is not None:
        torch.mul(softmax, mask.index_select(0, graph.by_target.edge), out=dropped)
    return [gather_sum(graph.by_target, value, dropped, relation, compose), softmax, dropped]


def _allocate_fake_input_gradients(graph: Graph, *arguments: Any) -> list[Tensor]:
    value, query, key, _, relation, softmax, *_, needs_grad = arguments
    return allocate_fake_gradients((value, query, key, softmax, softmax, relation), needs_grad)


@define_graph_op(
    "neighbor_attention_backward(Tensor[] graph, Tensor value, Tensor query, Tensor key, Tensor? edge_score,"
    " Tensor? relation, Tensor softmax, Tensor weights, Tensor grad, Tensor? grad_weights, str? compose, float slope,"
    " bool[] needs_grad) -> Tensor[]",
    _allocate_fake_input_gradients,
)
def _run_backward(
    graph: Graph,
    value: Tensor,
    query: Tensor,
    key: Tensor,
    edge_score: Tensor | None,
    relation: Tensor | None,
    softmax: Tensor,
    weights: Tensor,
    grad: Tensor,
    grad_weights: Tensor | None,
    compose: str | None,
    slope: float,
    needs_grad: list[bool],
) -> list[Tensor]:
    """Returns those gradients of value, query, key, edge_score, edge_bias and relation that `needs_grad` selects."""
    needs_value, needs_query, needs_key, needs_edge_score, needs_edge_bias, needs_relation = needs_grad
    needs_scores = needs_query or needs_key or needs_edge_score or needs_edge_bias
    grad = _native.as_contiguous_aligned(grad)
    # The gradient of an edge's weight is the dot product of its message and its target's `grad`.
    grad_value, grad_edge_weights = compute_gather_grads(
        graph.by_source, grad, weights, relation, compose, value if needs_scores else None, needs_value
    )
    score_grads = {
        "grad_query": _native.allocate_tensor(query.shape, query) if needs_scores else None,
        "grad_key": _native.allocate_tensor(key.shape, key) if needs_key else None,
        "grad_edge_score": _native.allocate_tensor(softmax.shape, softmax) if needs_edge_score else None,
        "grad_edge_bias": _native.allocate_tensor(softmax.shape, softmax) if needs_edge_bias else None,
    }
    if grad_edge_weights is not None:
        if grad_weights is not None:
            grad_edge_weights += grad_weights
        _native.launch_kernel(
            "attention_score_grad",
            value.device,
            {
                "grad_weights": grad_edge_weights,
                "partials": _native.allocate_hub_partials(grad_edge_weights),
                **score_grads,
            },
            by_source=graph.by_source,
            softmax=softmax,
            weights=weights,
            **_get_score_fields(graph, query, key, edge_score, slope),
        )
    grad_relation = None
    if needs_relation and relation is not None and graph.by_relation is not None:
        grad_relation = compute_relation_grad(graph.by_relation, grad, value, weights, relation, compose)
    return select_gradients((grad_value, *score_grads.values(), grad_relation), needs_grad)


class _NeighborAttention(torch.autograd.Function):
    """Returns the output and, if `return_weights`, the weights in the order by target."""

    @staticmethod
    def forward(
        ctx: Any,
        value: Tensor,
        query: Tensor,
        key: Tensor,
        edge_score: Tensor | None,
        edge_bias: Tensor | None,
        relation: Tensor | None,
        seed_or_mask: Tensor | None,
        graph: Graph,
        compose: str | None,
        slope: float,
        dropout: float,
        return_weights: bool,
    ) -> tuple[Tensor, Tensor | None]:
        out, softmax, *dropped = _run_forward(
            graph, value, query, key, edge_score, edge_bias, relation, compose, slope, dropout, seed_or_mask
        )
        weights = dropped[0] if dropped else softmax
        ctx.save_for_backward(value, query, key, edge_score, edge_bias, relation, seed_or_mask, softmax, weights)
        ctx.options = (graph, compose, slope, dropout)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # so that unused weights cost nothing
        return out, weights if return_weights else None

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_weights: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, softmax, weights = ctx.saved_tensors
        value, query, key, edge_score, _, relation, _ = inputs
        graph, compose, slope, _ = ctx.options
        if needs_reference_backward():
            if grad_weights is not None:
                grad_weights = grad_weights.index_select(0, graph.by_target.edge.argsort())  # to the input order
            arguments = [*inputs, *ctx.options]
            needs_grad = ctx.needs_input_grad[:-1]
            return *differentiate_reference(_run_reference, arguments, needs_grad, [grad, grad_weights]), None
        if grad is None:
            grad = value.new_zeros(graph.num_targets, *value.shape[1:])
        needs_grad = list(ctx.needs_input_grad[:6])
        grads = _run_backward(
            graph,
            value,
            query,
            key,
            edge_score,
            relation,
            softmax,
            weights,
            grad,
            grad_weights,
            compose,
            slope,
            needs_grad,
        )
        return tuple(expand_gradients(grads, ctx.needs_input_grad))
