"""The messages along a graph's edges, and dense layers over each target's sequence of messages."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.graph import Graph
from kgfast.nn._edges import build_unchecked_graph
from kgfast.nn._outputs import merge_heads
from kgfast.ops.neighbor_aggregate import neighbor_aggregate


class Messages(NamedTuple):
    """M message vectors for E edges, which are sorted by target. Several edges may share one message.

    Attributes:
        value: `[M, C]`, the message vectors.
        message_index: `[E]`, each edge's row in `value`.
        target: `[E]`, each edge's target.
        graph: The same edges, from the rows of `value` to the targets.
    """

    value: Tensor
    message_index: Tensor
    target: Tensor
    graph: Graph

    @classmethod
    def from_edges(cls, value: Tensor, message_index: Tensor, target: Tensor, num_targets: int) -> "Messages":
        graph = build_unchecked_graph(message_index, target, (len(value), num_targets))
        return cls(value, message_index, target, graph)

    def replace_values(self, edge_values: Tensor) -> "Messages":
        """Returns the same edges, each with its own row of `edge_values` `[E, C]` as its message."""
        message_index = torch.arange(len(edge_values), device=edge_values.device)
        return self.from_edges(edge_values, message_index, self.target, self.graph.num_targets)

    def aggregate(self, weight: Tensor | None = None, reduce: str = "sum") -> Tensor:
        """Returns `[num_targets, C]`: the reduction of each target's messages, scaled by `weight` `[E]`."""
        weight = None if weight is None else weight[:, None].to(self.value.dtype)
        return merge_heads(neighbor_aggregate(self.value[:, None], self.graph, weight=weight, reduce=reduce))


def run_in_length_buckets(layer: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, messages: Messages) -> Tensor:
    """Runs a dense sequence layer on each target's sequence of edges.

    The sequences are batched by length, rounded up to a power of two, so less than half of a batch is padding.

    Args:
        layer: Maps a batch `[B, L, C]` and a mask `[B, L]` to `[B, L, D]`. The mask is False for the padding at the
            end of a sequence.
        inputs: `[M, C]`, a row for each row of `messages.value`.
        messages: The edges.

    Returns:
        `[E, D]`, the output for each edge.
    """
    # Target i has the edges `start[i]` to `start[i] + length[i]`. Its bucket is ceil(log2(length)), or -1 if empty.
    ptr = messages.graph.by_target.ptr.long()
    start = ptr[:-1]
    length = ptr.diff()
    target_bucket = torch.bucketize(length, 2 ** torch.arange(32, device=ptr.device)).masked_fill(length == 0, -1)

    # Each bucket is a `[B, L]` grid of slots. A slot holds an edge id; padding repeats its sequence's first edge.
    masks = []
    slot_edges = []
    for bucket in target_bucket.unique().tolist():
        if bucket < 0:
            continue
        is_in_bucket = target_bucket == bucket
        position = torch.arange(int(length[is_in_bucket].max()), device=ptr.device)
        mask = position < length[is_in_bucket, None]
        masks.append(mask)
        slot_edges.append((start[is_in_bucket, None] + position * mask).flatten())
    if not masks:  # a dummy sequence gives the empty result its width and its autograd history
        return layer(inputs.sum(0)[None, None], ptr.new_ones(1, 1, dtype=torch.bool))[0, :0]

    # All buckets share one gather, because the gradient of each gather is as large as `inputs`.
    slot_edge = torch.cat(slot_edges)
    batches = inputs.index_select(0, messages.message_index[slot_edge]).split([mask.numel() for mask in masks])
    outputs = [layer(batch.unflatten(0, mask.shape), mask) for batch, mask in zip(batches, masks, strict=True)]

    # Each edge has exactly one slot that is not padding. Inverting that map restores the edge order.
    valid_slot = torch.cat([mask.flatten() for mask in masks]).nonzero()[:, 0]
    edge_slot = torch.empty_like(valid_slot).index_copy_(0, slot_edge[valid_slot], valid_slot)
    return torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, edge_slot)
