import torch
from torch import Tensor

from kgfast.graph import Graph
from kgfast.ops.reference.gather import compute_edge_messages
from kgfast.ops.reference.segment_softmax import scatter_max, scatter_sum


def _select_first_maximum(messages: Tensor, target: Tensor, num_targets: int) -> Tensor:
    """Reduces `messages` `[E, H, C]` to `[num_targets, H, C]`, with each element taken from a single edge.

    That is the target's first edge whose element is NaN, or else the first of those with the maximum.
    """
    edge_count = messages.shape[0]
    values = messages.detach()
    is_maximum = (values == scatter_max(values, target, num_targets).index_select(0, target)) | values.isnan()
    # Numbering the edges from E down to 1 makes the first the largest, and leaves 0 for a target with no edge.
    reversed_edge = edge_count - torch.arange(edge_count, device=target.device)
    argmax = edge_count - scatter_max(is_maximum * reversed_edge[:, None, None], target, num_targets, 0)
    # Such a target has `argmax == E`, which selects a row of zeros.
    return torch.cat([messages, values.new_zeros(1, *values.shape[1:])]).gather(0, argmax)


def neighbor_aggregate(
    value: Tensor,
    graph: Graph,
    *,
    weight: Tensor | None,
    relation: Tensor | None,
    compose: str | None,
    reduce: str,
) -> Tensor:
    source, target = graph.edge_index.unbind()
    messages = compute_edge_messages(value, source, graph.edge_type, relation, compose)
    if weight is not None:
        messages = weight[..., None] * messages
    if reduce == "max":
        return _select_first_maximum(messages, target, graph.num_targets).to(value.dtype)
    out = scatter_sum(messages, target, graph.num_targets)
    if reduce == "mean":
        out = out / graph.in_degree().clamp(min=1)[:, None, None]
    return out.to(value.dtype)
