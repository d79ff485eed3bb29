"""LAN, Neighbor-T and the pooling aggregators in plain torch, on neighbour lists that are padded to one length.

These functions use the weights of kgfast's layers but none of their code. They are the reference for those layers.

In all of them, `x` is `[entities, channels]`, and `query` is `[targets]`, the query relation of each target.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import embedding, normalize

import kgfast
from kgfast.nn.transition import Transition


class PaddedNeighbors(NamedTuple):
    """Each field is `[targets, length]`. Padding has neighbour 0 and relation 0."""

    neighbor: Tensor
    relation: Tensor
    is_edge: Tensor  # false for padding


def pad_neighbors(graph: kgfast.Graph, length: int) -> PaddedNeighbors:
    """Returns each target's incoming edges as one row. `length` must be at least the maximum in-degree."""
    source, target = graph.edge_index
    row, order = target.sort(stable=True)
    # An edge's column is its offset from the first edge of its target.
    column = torch.arange(len(row), device=row.device) - torch.searchsorted(row, row)
    zeros = row.new_zeros(graph.num_targets, length)
    return PaddedNeighbors(
        neighbor=zeros.index_put((row, column), source[order]),
        relation=zeros.index_put((row, column), graph.edge_type[order]),
        is_edge=zeros.index_put((row, column), torch.ones_like(order)).bool(),
    )


def _compute_messages(transition: Transition, x: Tensor, padded: PaddedNeighbors) -> Tensor:
    """Returns `[targets, length, channels]`: each neighbour's embedding, transformed by its edge's relation."""
    neighbors = embedding(padded.neighbor, x)
    if transition.kind == "identity":
        return neighbors
    if transition.kind == "translation":
        return neighbors - embedding(padded.relation, transition.weight)
    if transition.kind == "projection":
        normal = embedding(padded.relation, normalize(transition.weight))
        return neighbors - (neighbors * normal).sum(2, keepdim=True) * normal
    # The remaining transitions apply a matrix per relation, and are named after their activation function.
    activation = getattr(torch, transition.kind)
    return activation((transition.weight[padded.relation] @ neighbors[..., None])[..., 0])


def apply_aggregator(layer: kgfast.Aggregator, x: Tensor, padded: PaddedNeighbors) -> Tensor:
    messages = _compute_messages(layer.transition, x, padded)
    is_edge = padded.is_edge[..., None]
    if layer.pooling == "max":
        return messages.masked_fill(~is_edge, -torch.inf).amax(1).where(is_edge.any(1), 0)
    if layer.pooling == "lstm":
        messages, _ = layer.lstm(messages)
    total = (messages * is_edge).sum(1)
    return total if layer.pooling == "sum" else total / is_edge.sum(1).clamp(min=1)


def _compute_logic_weights(layer: kgfast.LAN, padded: PaddedNeighbors, query: Tensor) -> Tensor:
    """Returns `[targets, length]`: the confidence that each edge's relation implies the query, over its redundancy."""
    relations = torch.arange(layer.rules.num_relations, device=query.device)
    # [relations, relations]: the confidence that the row's relation implies the column's.
    confidence = layer.rules.get_confidence(relations[:, None], relations)
    # [targets, relations]: whether the target has an edge of the relation.
    edge_counts = confidence.new_zeros(len(query), len(relations))
    has_relation = edge_counts.scatter_add_(1, padded.relation, padded.is_edge.to(confidence)) > 0
    # [targets, relations]: the highest confidence with which another relation of the target implies this one.
    redundancy = (has_relation[:, :, None] * confidence.clone().fill_diagonal_(0)).amax(1)
    return confidence[padded.relation, query[:, None]] / (1 + redundancy.gather(1, padded.relation)) * padded.is_edge


def _sum_with_attention(
    layer: kgfast.LAN, messages: Tensor, logic_weights: Tensor, padded: PaddedNeighbors, query: Tensor
) -> Tensor:
    """Returns `[targets, channels]`: the sum of `messages`, weighted by `logic_weights` plus the learned attention."""
    query_matrix, message_matrix = layer.hidden.weight.chunk(2, 1)
    hidden = torch.tanh((layer.queries[query] @ query_matrix.T)[:, None] + messages @ message_matrix.T)
    scores = layer.score(hidden)[..., 0]
    attention = scores.masked_fill(~padded.is_edge, -1e30).softmax(1) * padded.is_edge
    return ((logic_weights + attention)[:, None] @ messages)[:, 0]


def apply_lan(layer: kgfast.LAN, x: Tensor, padded: PaddedNeighbors, query: Tensor) -> Tensor:
    messages = _compute_messages(layer.transition, x, padded)
    logic_weights = _compute_logic_weights(layer, padded, query)
    return _sum_with_attention(layer, messages, logic_weights, padded, query)


def _apply_transformer(layer: kgfast.NeighborT, messages: Tensor, padded: PaddedNeighbors) -> Tensor:
    """Runs `nn.TransformerEncoderLayer` on `messages`, with the weights of `layer.transformer`."""
    transformer = layer.transformer
    feedforward_width = transformer.feedforward[0].out_features
    encoder = nn.TransformerEncoderLayer(
        messages.shape[2], 1, feedforward_width, transformer.dropout, batch_first=True, device="meta"
    ).train(layer.training)
    encoder.dropout.p = 0  # kgfast has no dropout inside the feed-forward block
    modules_by_prefix = {
        "self_attn.in_proj_": transformer.project,
        "self_attn.out_proj.": transformer.out,
        "linear1.": transformer.feedforward[0],
        "linear2.": transformer.feedforward[2],
        "norm1.": transformer.attention_norm,
        "norm2.": transformer.feedforward_norm,
    }
    weights = {
        prefix + name: weight
        for prefix, module in modules_by_prefix.items()
        for name, weight in module.named_parameters()
    }
    # A row with no edge stays unmasked, because masking all of its keys would give NaN.
    padding_mask = ~padded.is_edge & padded.is_edge.any(1, keepdim=True)
    return functional_call(encoder, weights, messages, {"src_key_padding_mask": padding_mask})


def apply_neighbor_t(layer: kgfast.NeighborT, x: Tensor, padded: PaddedNeighbors, query: Tensor) -> Tensor:
    messages = _compute_messages(layer.lan.transition, x, padded)
    logic_weights = _compute_logic_weights(layer.lan, padded, query)
    encoded_messages = _apply_transformer(layer, messages, padded)
    lan_output = _sum_with_attention(layer.lan, messages, logic_weights, padded, query)
    return lan_output + layer.balance * (logic_weights[:, None] @ encoded_messages)[:, 0]
