"""Neighbor sampling, for encoding a mini-batch or a chunk of entities.

A *hop* holds the edges that one layer aggregates over. A *block* is a hop restricted to the edges into some target
entities. It is a bipartite graph with local ids, whose sources are numbered with the targets first.
"""

from collections.abc import Sequence
from typing import Protocol, Self, TypeVar

import torch
from torch import Tensor

from kgfast._batches import compact_ids, sample_lists
from kgfast._index_ops import concat_ranges
from kgfast.graph import Graph

# Each layer multiplies the batch size by the fan-out, so the fan-out is lowered to keep a block near this size.
_MAX_BLOCK_EDGES = 1 << 18
_MIN_FAN_OUT = 2


class Hop(Protocol):
    @property
    def graph(self) -> Graph: ...

    def sample_block(self, target_ids: Tensor, max_neighbors: int | None) -> tuple[Tensor, Self]:
        """Returns the source entity ids and the block of the distinct `target_ids`.

        Each target gets a sample of up to `max_neighbors` edges, or all its edges if that is None.
        """


HopT = TypeVar("HopT", bound=Hop)


def sample_incoming_edges(graph: Graph, target_ids: Tensor, max_neighbors: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Selects up to `max_neighbors` edges into each target, or all edges if that is None.

    Returns `[E]` each: an edge's source id, its target's index in `target_ids`, and its edge id in `graph`.
    """
    csr = graph.by_target
    start = csr.ptr[target_ids].long()
    degree = csr.ptr[target_ids + 1] - start
    if max_neighbors is None:
        target_index, csr_index = concat_ranges(start, degree)
    else:
        fan_out = max_neighbors
        while fan_out > _MIN_FAN_OUT and int(degree.clamp(max=fan_out).sum()) > _MAX_BLOCK_EDGES:
            fan_out = fan_out * 3 // 4
        target_index, csr_index = sample_lists(csr.ptr, target_ids, fan_out)
    return csr.neighbor[csr_index].long(), target_index.long(), csr.edge[csr_index].long()


def sample_block_edges(
    graph: Graph, target_ids: Tensor, max_neighbors: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Like `sample_incoming_edges`, with local ids for the sources too.

    Returns the distinct source ids, which start with `target_ids`, and then `[E]` each: an edge's source index in
    those, its target index, and its edge id in `graph`.
    """
    edge_source_ids, target_index, edge_ids = sample_incoming_edges(graph, target_ids, max_neighbors)
    # Local ids follow the order of first occurrence, so the targets get the lowest.
    source_ids, local_ids = compact_ids(torch.cat([target_ids, edge_source_ids]))
    source_index = local_ids[len(target_ids) :].long()
    return source_ids, source_index, target_index, edge_ids


def sample_blocks(hops: Sequence[HopT], target_ids: Tensor, max_neighbors: int) -> tuple[Tensor, list[HopT]]:
    """Returns the ids of the entities that the first layer reads to encode `target_ids`, and each layer's block."""
    blocks: list[HopT] = []
    for hop in reversed(hops):
        # A layer's sources are the targets of the layer before it.
        target_ids, block = hop.sample_block(target_ids, max_neighbors)
        blocks.insert(0, block)
    return target_ids, blocks
