"""Exact counts of one-hop rules, `rule_body(x, y) => rule_head(x, y)`, for DAN and the one-hop baseline.

Both relations are directed: relation `r` has the inverse `r + num_relations`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kgfast._cooccurrence import CooccurrenceCounter
from kgfast._index_ops import lookup_sorted
from kgfast._sparse_sum import get_key_limit
from kgfast.data.edges import Adjacency
from kgfast.errors import InputError

_MAX_PARALLEL_EDGE_PAIRS = 200_000_000


class OneHopRules(NamedTuple):
    """The one-hop rules that hold at least once. Each field is `[rules]` int64."""

    key: Tensor  # sorted: `rule_head * 2 * num_relations + rule_body`
    support: Tensor  # the edges of `rule_body` that have a parallel edge of `rule_head`
    body_count: Tensor  # all edges of `rule_body`


def count_one_hop_rules(adjacency: Adjacency) -> OneHopRules:
    """Counts the rules that hold at least once. Above `get_key_limit` rules, it keeps the most confident.

    Raises:
        InputError: If there are too many pairs of parallel edges to enumerate.
    """
    edge_counts = adjacency.count_edges_by_relation()
    counter = CooccurrenceCounter(edge_counts, get_key_limit(len(adjacency.triples)))
    pair_count = 0
    for edges in adjacency.iterate_chunks():
        # Parallel edges have the same key `entity * num_entities + neighbor`, so sorting groups them.
        endpoint_keys, order = torch.sort(edges.row * adjacency.num_entities + edges.neighbor)
        _, group_sizes = endpoint_keys.unique_consecutive(return_counts=True)
        # Each ordered pair of distinct edges in a group is one instance of a rule.
        pair_count += int((group_sizes * (group_sizes - 1)).sum())
        if pair_count > _MAX_PARALLEL_EDGE_PAIRS:
            raise InputError(
                f"two entities are linked by {int(group_sizes.max()):,} relations, and the graph exceeds the limit of "
                f"{_MAX_PARALLEL_EDGE_PAIRS:,} pairs of edges with the same endpoints. "
                "Are the columns in the order head, relation, tail?"
            )
        counter.add_groups(endpoint_keys, edges.relation[order])
    keys, supports = counter.reduce_counts()
    rule_body = keys % len(edge_counts)
    return OneHopRules(keys, supports, edge_counts[rule_body])


def find_rule_indices(sorted_keys: Tensor, rule_head: Tensor, rule_body: Tensor, num_relations: int) -> Tensor:
    """Returns the index in `sorted_keys` of each rule `rule_body => rule_head`, or `len(sorted_keys)` if it is absent.

    `num_relations` does not include the inverses.
    """
    index, is_present = lookup_sorted(sorted_keys, rule_head * (2 * num_relations) + rule_body)
    return torch.where(is_present, index, len(sorted_keys))
