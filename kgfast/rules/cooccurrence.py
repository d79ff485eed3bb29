"""Estimates how often two relations occur at the same entity.

Exact counting would enumerate the square of each entity's number of relations. Here, only sampled runs are paired, and
each with a bounded number of other runs, so the time is linear in the sample even at a hub.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kgfast import _budgets
from kgfast._index_ops import select_evenly_spaced, split_by_cost
from kgfast._sparse_sum import SparseSum
from kgfast.data.edges import add_inverse_triples
from kgfast.rules.marginals import Marginals, encode_runs

_RUN_PAIR_BUDGET = 1 << 24  # divided equally among the sampled runs, within the next two bounds
_MIN_PAIRS_PER_RUN = 32
_MAX_PAIRS_PER_RUN = 512


class Cooccurrences(NamedTuple):
    """Estimated counts for the P ordered pairs of relations `(a, b)` that occur at some entity. Each field is `[P]`."""

    key: Tensor  # sorted: `a * R + b`
    shared_head_counts: Tensor  # the entities that are heads of both a and b
    edge_pair_counts: Tensor  # the pairs of distinct edges, one under each relation, that leave the same entity


def estimate_cooccurrences(marginals: Marginals, sample: Tensor) -> Cooccurrences:
    """Estimates the counts of all pairs of relations from `sample`, the `[S, 3]` triples that `marginals` samples.

    A *run* is the list of one entity's edges under one directed relation. Two relations co-occur wherever one entity
    has a run of each, so both counts are sums over pairs of runs. Only a sample of those pairs is visited, and each is
    weighted by the number of pairs that it represents.
    """
    lists = marginals.lists
    num_directed = marginals.num_directed_relations
    run_keys = encode_runs(lists.ptr, lists.relation, num_directed)

    # Find the runs that contain a sampled edge, and how many edges of the graph those samples represent.
    edge_entity, edge_relation, _ = add_inverse_triples(sample, marginals.adjacency.num_relations).T
    edge_run = torch.searchsorted(run_keys, edge_entity * num_directed + edge_relation)
    runs, sampled_edge_counts = edge_run.unique(return_counts=True)
    entity = run_keys[runs] // num_directed
    relation = run_keys[runs] % num_directed
    edge_weights = sampled_edge_counts * marginals.sample_weights[relation]
    run_lengths = lists.get_run_length(runs)

    # Each is paired with up to `max_pairs` runs of its entity. `pair_weights` corrects for those that are skipped.
    first_run = lists.ptr[entity]
    entity_run_counts = (lists.ptr[entity + 1] - first_run).long()
    max_pairs = min(max(_RUN_PAIR_BUDGET // max(len(runs), 1), _MIN_PAIRS_PER_RUN), _MAX_PAIRS_PER_RUN)
    pairs_per_run = entity_run_counts.clamp(max=max_pairs)
    pair_weights = entity_run_counts / pairs_per_run
    frequency_rank = marginals.triple_counts.argsort(stable=True).argsort()  # [R]: 0 for the rarest relation

    def count_pairs(start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Returns a key `[n]` and counts `[n, 2]` for each pair whose first run is in `runs[start:stop]`.

        The two columns are the pair's terms of `shared_head_counts` and of `edge_pair_counts`.
        """
        # Offsets are cyclic within the entity's runs and start at 0, so a run is always paired with itself.
        row, offset = select_evenly_spaced(entity_run_counts[start:stop], max_pairs, torch.zeros_like(runs[start:stop]))
        row += start
        other_run = first_run[row] + (runs[row] - first_run[row] + offset) % entity_run_counts[row]
        # Count a pair only from its rarer relation, of which a larger fraction is sampled.
        kept_index = (frequency_rank[relation[row]] <= frequency_rank[lists.relation[other_run]]).nonzero()[:, 0]
        row = row[kept_index]
        other_run = other_run[kept_index]
        # An edge counts as `1 / run length` of its entity, and pairs with each other edge of `other_run`.
        is_same_run = other_run == runs[row]
        counts = torch.stack([1 / run_lengths[row], lists.get_run_length(other_run) - is_same_run.float()], 1)
        # A run's pair with itself is never skipped, so it needs no correction.
        counts *= (edge_weights[row] * pair_weights[row].where(~is_same_run, 1))[:, None]
        return relation[row] * num_directed + lists.relation[other_run], counts

    # Enumerate the pairs a block at a time, which bounds memory, and sum a chunk of blocks before mirroring its keys.
    total = _create_pair_sum(marginals)
    for chunk in split_by_cost(pairs_per_run, _budgets.MAX_TILE_ELEMENTS):
        chunk_sum = _create_pair_sum(marginals)
        for block in split_by_cost(pairs_per_run[chunk], _budgets.MAX_CHUNK_EDGES):
            chunk_sum.add(*count_pairs(chunk.start + block.start, chunk.start + block.stop))
        keys, counts = chunk_sum.reduce()
        total.add(keys, counts)
        # Both counts are symmetric: add them under (b, a) too, except on the diagonal.
        rarer = keys // num_directed
        commoner = keys % num_directed
        total.add(commoner * num_directed + rarer, counts * (rarer != commoner)[:, None])
    keys, counts = total.reduce()
    return Cooccurrences(keys, *counts.unbind(1))


def _create_pair_sum(marginals: Marginals) -> SparseSum:
    """Returns an empty sum that, when full, evicts the pairs with the lowest Jaccard index of their heads."""
    head_counts = marginals.head_counts
    num_directed = marginals.num_directed_relations

    def compute_overlap(keys: Tensor, counts: Tensor) -> Tensor:
        # This ratio is monotonic in the Jaccard index.
        return counts[:, 0] / (head_counts[keys // num_directed] + head_counts[keys % num_directed])

    return SparseSum(marginals.sample_weights.new_empty(0, 2), marginals.max_keys, compute_overlap)
