from typing import Any

import torch
from torch import Tensor

from kgfast import _native
from kgfast._library import alias_tensors, define_raw_op
from kgfast.graph import EdgeOrder, Graph
from kgfast.ops import reference
from kgfast.ops.dispatch import dispatch_op, restrict_to_first_order


def compute_tanh_scores(
    query: Tensor, key: Tensor, attention: Tensor, graph: Graph, relation: Tensor | None, weight: Tensor | None
) -> Tensor:
    """Returns LAN's `[E]` attention scores. The kernels are CPU-only, and make no `[E, C]` tensor in either pass.

        score_ij = attention . tanh(query_i + key_j + weight_ij * relation_ij)

    `query` is `[targets, C]`, `key` is `[sources, C]` and `attention` is `[C]`. The last term is optional: `relation`
    has a row for each edge type of `graph`. `weight` `[E]` and the scores are in the order by target.
    """

    def run_reference(query: Tensor, key: Tensor, attention: Tensor, *relation_term: Any) -> Tensor:
        return reference.compute_tanh_scores(query, key, attention, graph, *relation_term)

    def run_kernels(*terms: Tensor | None) -> Tensor:
        return _TanhScores.apply(graph, *alias_tensors(*(None if term is None else term.float() for term in terms)))

    return dispatch_op(run_kernels, run_reference, query, key, attention, relation, weight)


def _get_term_fields(by_target: list[Tensor], terms: list[Any]) -> dict[str, Any]:
    """Returns the fields of TanhTerms in csrc/core/tanh_scores.h."""
    query, key, attention, relation, weight = terms
    return {
        "by_target": EdgeOrder(*by_target),
        "sources": len(key),
        "relations": 0 if relation is None else len(relation),
        "query": query,
        "key": key,
        "attention": attention,
        "relation": relation,
        "weight": weight,
    }


@define_raw_op(
    "tanh_scores(Tensor[] by_target, Tensor?[] terms) -> Tensor",
    lambda by_target, terms: terms[0].new_empty(EdgeOrder(*by_target).edge.shape),
)
def _run_forward(by_target: list[Tensor], terms: list[Any]) -> Tensor:
    scores = _native.allocate_tensor(EdgeOrder(*by_target).edge.shape, terms[0])
    _native.launch_kernel("tanh_scores", scores.device, {"scores": scores}, **_get_term_fields(by_target, terms))
    return scores


@define_raw_op(
    "tanh_scores_backward(Tensor[] by_target, Tensor?[] terms, Tensor grad) -> Tensor[]",
    lambda by_target, terms, grad: [term.new_empty(term.shape) for term in terms if term is not None],
)
def _run_backward(by_target: list[Tensor], terms: list[Any], grad: Tensor) -> list[Tensor]:
    """Returns the gradient of each of `terms` that is not None."""
    query, key, attention, relation, _ = terms
    grads = {
        "grad_query": _native.allocate_tensor(query.shape, grad),
        "grad_key": _native.allocate_tensor(key.shape, grad).zero_(),
        "grad_attention": _native.allocate_tensor(attention.shape, grad),
    }
    if relation is not None:
        grads["grad_relation"] = grad.new_zeros(relation.shape)
        # The kernel writes one partial sum for each block of channels.
        block_count = -(-len(attention) // _native.CHANNELS_PER_BLOCK)
        grads["grad_weight"] = _native.allocate_tensor((block_count, len(grad)), grad)
    _native.launch_kernel("tanh_grads", grad.device, {**grads}, grad=grad, **_get_term_fields(by_target, terms))
    if relation is not None:
        grads["grad_weight"] = grads["grad_weight"].sum(0)
    return list(grads.values())


class _TanhScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, *terms: Any) -> Tensor:
        ctx.save_for_backward(*terms)
        ctx.graph = graph
        return _run_forward(list(graph.by_target), list(terms))

    @staticmethod
    @restrict_to_first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        terms = list(ctx.saved_tensors)
        grads = _run_backward(list(ctx.graph.by_target), terms, grad)
        return None, *grads, *[None] * (len(terms) - len(grads))
