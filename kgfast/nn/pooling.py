"""Summaries of an entity's neighbours and of its relations."""

import torch
from torch import Tensor, nn

from kgfast.graph import Graph
from kgfast.nn._outputs import merge_heads
from kgfast.ops.neighbor_aggregate import neighbor_aggregate
from kgfast.ops.neighbor_attention import neighbor_attention


def compute_neighbor_mean(
    x: Tensor, graph: Graph, log_weight: Tensor | None = None, *, mask: Tensor | None = None
) -> Tensor:
    """Returns `[num_targets, C]`: the mean of `x` over each target's sources, or zeros for a target without edges.

    Args:
        x: `[num_sources, C]`.
        graph: The edges.
        log_weight: `[E, 1]`, the logarithms of unnormalized weights, for a weighted mean.
        mask: `[E, 1]`, factors that scale the terms after normalization.
    """
    # A mean is attention in which all scores are equal.
    dtype = torch.promote_types(x.dtype, torch.float32)
    query = x.new_zeros((graph.num_targets, 1), dtype=dtype)
    key = x.new_zeros((graph.num_sources, 1), dtype=dtype)
    if mask is None:
        return merge_heads(neighbor_attention(query, key, x.unsqueeze(1), graph, edge_bias=log_weight))
    _, weights = neighbor_attention(query, key, key.unsqueeze(1), graph, edge_bias=log_weight, return_weights=True)
    return merge_heads(neighbor_aggregate(x.unsqueeze(1), graph, weight=weights * mask))


def build_relation_incidence(target: Tensor, edge_type: Tensor, num_targets: int, num_relations: int) -> Graph:
    """Returns a bipartite graph from relations to targets, with one edge for each distinct (relation, target) pair.

    `target` and `edge_type` are `[E]`.
    """
    keys = torch.unique(target.long() * num_relations + edge_type)
    edge_index = torch.stack([keys % num_relations, keys // num_relations])
    return Graph.from_edge_index(edge_index, (num_relations, num_targets))


class RelationPooling(nn.Module):
    """An entity's summary of its distinct relations, weighted by attention from its hidden vector (decentRL, A.1).

    y_i = sum_r softmax_r(LeakyReLU(a . hidden_i + b . rho_r)) (W rho_r + c)
    """

    def __init__(self, channels: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = dropout
        self.query = nn.Linear(channels, 1, bias=False)
        self.key = nn.Linear(channels, 1, bias=False)
        self.value = nn.Linear(channels, channels)

    def reset_parameters(self) -> None:
        for linear in (self.query, self.key, self.value):
            linear.reset_parameters()

    def forward(self, hidden: Tensor, relations: Tensor, incidence: Graph) -> Tensor:
        """Returns `[N, C]`, from `hidden` `[N, C]`, `relations` `[R, C]` and a `build_relation_incidence` graph."""
        value = self.value(relations).unsqueeze(1)
        dropout = self.dropout if self.training else 0.0
        out = neighbor_attention(self.query(hidden), self.key(relations), value, incidence, dropout=dropout)
        return merge_heads(out)
