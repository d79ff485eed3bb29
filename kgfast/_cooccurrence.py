"""Exact counts of the relations that occur together in a group of edges.

The groups define the statistic. If a group is the edges between two entities, the count of `(a, b)` is the support of
the one-hop rule `b(x, y) => a(x, y)`. If it is the distinct relations of one entity, the count is the support of LAN's
rule "an entity with relation b also has relation a".
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kgfast import _budgets
from kgfast._index_ops import join_sorted_keys, split_by_cost
from kgfast._sparse_sum import SparseSum


class CooccurrenceCounter:
    """Counts the groups that contain both relations of each ordered pair `(a, b)` with `a != b`.

    Time is proportional to the sum of the squared group sizes, and memory to `max_keys` plus one call's input.

    Args:
        relation_counts: `[R]` int64, the total number of groups that contain each relation.
        max_keys: The maximum number of pairs in the result. Up to this many, the counts are exact. Above it, the pairs
            with the lowest confidence of `b => a` so far are evicted, so a count can be too low.
    """

    def __init__(self, relation_counts: Tensor, max_keys: int) -> None:
        num_relations = len(relation_counts)

        def compute_confidence(keys: Tensor, counts: Tensor) -> Tensor:
            return counts / (relation_counts[keys % num_relations] + 1)

        self._num_relations = num_relations
        self._counts = SparseSum(relation_counts.new_empty(0), max_keys, compute_confidence)

    def add_groups(self, group: Tensor, relation: Tensor) -> None:
        """Counts complete groups. `group` `[n]` is sorted, and the group `group[i]` contains `relation[i]`."""
        # A group with one member has no pair, and in a sparse graph most groups are like that.
        paired = (_get_group_sizes(group) > 1).nonzero()[:, 0]
        relation = relation[paired]
        for left, right in iterate_group_pairs(group[paired], _budgets.MAX_CHUNK_EDGES):
            left_relation = relation[left]
            right_relation = relation[right]
            keys = (left_relation * self._num_relations + right_relation)[left_relation != right_relation]
            self._counts.add(keys, torch.ones_like(keys))

    def reduce_counts(self) -> tuple[Tensor, Tensor]:
        """Returns the sorted keys `a * R + b` `[P]` of the pairs that occur, and their counts `[P]`."""
        return self._counts.reduce()


def iterate_group_pairs(group: Tensor, chunk_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields all index pairs `(left, right)` with `group[left] == group[right]`, including those with `left == right`.

    `group` `[n]` is sorted. A chunk has fewer than `chunk_size` pairs, apart from those of its last `left`.
    """
    for chunk in split_by_cost(_get_group_sizes(group), chunk_size):
        left_in_chunk, right = join_sorted_keys(group, group[chunk])
        yield left_in_chunk + chunk.start, right


def _get_group_sizes(group: Tensor) -> Tensor:
    """Returns `[n]`: the size of each member's group. `group` `[n]` is sorted."""
    _, group_index, group_sizes = group.unique_consecutive(return_inverse=True, return_counts=True)
    return group_sizes[group_index]
