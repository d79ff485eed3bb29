"""Bidirectional beam search for short paths between two entities. Their triples are the candidates to explain a score.

Relations are directed, so a path can follow a triple in either direction.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast._index_ops import join_sorted_keys
from kgfast.data.edges import Adjacency, Edges
from kgfast.rules.relation_statistics import RelationStatistics

_MAX_PATHS = 16
_MAX_HOPS = 6
_MIN_SEARCHED_HOPS = 3  # longer paths are searched only while there are fewer than `_MAX_PATHS`
_BEAM_WIDTH = 4096  # partial paths that are kept from each endpoint, and edges that are read of an endpoint
_MAX_BRANCHING = 64  # edges that are read of an intermediate entity, and continuations that are joined at one
_CONFIDENCE_WEIGHT = 10  # of a rule's confidence in a path's priority, whose other term is at most 1


class _Paths(NamedTuple):
    """P paths with H hops each."""

    entity: Tensor  # [P, H + 1]
    relation: Tensor  # [P, H]
    triple: Tensor  # [P, H]

    def get_edges(self, index: int) -> Edges:
        """Returns the hops of one path. `row` is the entity that a hop leaves."""
        return Edges(self.entity[index, :-1], self.relation[index], self.entity[index, 1:], self.triple[index])


def search_paths(statistics: RelationStatistics, source: int, query_relation: int, target: int) -> list[Edges]:
    """Returns up to `_MAX_PATHS` simple paths from `source` to `target`. `row` is the entity that a hop leaves.

    Paths that instantiate a confident rule for `query_relation` come first, and then those through entities of low
    degree.
    """
    forward_beams = _iterate_beams(statistics.adjacency, source)
    backward_beams = _iterate_beams(statistics.adjacency, target)
    forward = next(forward_beams)
    backward = next(backward_beams)
    candidates: list[tuple[float, Edges]] = []
    for hop_count in range(1, _MAX_HOPS + 1):
        # The two sides grow in turn, so their lengths add up to `hop_count`.
        if hop_count % 2:
            backward = next(backward_beams)
        else:
            forward = next(forward_beams)
        paths = _join_paths(statistics, forward, backward)
        priorities = _compute_priorities(statistics, paths, query_relation)
        simple = _is_simple(paths).nonzero()[:, 0]
        best = simple[priorities[simple].argsort(descending=True, stable=True)[:_MAX_PATHS]]
        candidates += [(float(priorities[index]), paths.get_edges(index)) for index in best.tolist()]
        if hop_count >= _MIN_SEARCHED_HOPS and len(candidates) >= _MAX_PATHS:
            break
    candidates.sort(key=lambda candidate: -candidate[0])
    return [path for _, path in candidates[:_MAX_PATHS]]


def _iterate_beams(adjacency: Adjacency, origin: int) -> Iterator[_Paths]:
    """Yields up to `_BEAM_WIDTH` paths from `origin` with 0 hops, then with 1 hop, and so on without end."""
    entity = adjacency.degree.new_tensor([[origin]])
    beam = _Paths(entity, relation=entity[:, :0], triple=entity[:, :0])
    max_edges = _BEAM_WIDTH
    while True:
        yield beam
        # Extend each path by edges of its last entity. `edges.row` is the path. Only the origin may be visited again.
        edges = adjacency.subsample_edges(beam.entity[:, -1], max_edges)
        edges = edges.select_edges((beam.entity[edges.row, 1:] != edges.neighbor[:, None]).all(1))
        # Keep the extensions of the paths whose entities have the lowest product of degrees.
        degree_product = adjacency.degree[beam.entity[:, 1:]].float().prod(1)
        kept_index = degree_product[edges.row].argsort(stable=True)[:_BEAM_WIDTH]
        parent = edges.row[kept_index]
        beam = _Paths(
            entity=torch.cat([beam.entity[parent], edges.neighbor[kept_index, None]], 1),
            relation=torch.cat([beam.relation[parent], edges.relation[kept_index, None]], 1),
            triple=torch.cat([beam.triple[parent], edges.triple[kept_index, None]], 1),
        )
        max_edges = _MAX_BRANCHING


def _join_paths(statistics: RelationStatistics, forward: _Paths, backward: _Paths) -> _Paths:
    """Continues each `forward` path along the reverse of up to `_MAX_BRANCHING` `backward` paths with the same end."""
    backward_endpoints, order = backward.entity[:, -1].sort(stable=True)
    forward_index, sorted_index = join_sorted_keys(backward_endpoints, forward.entity[:, -1], _MAX_BRANCHING)
    # A reversed path has its hops in the opposite order, and the inverse of each relation.
    suffix = _Paths(*(field[order[sorted_index]].flip(1) for field in backward))
    return _Paths(
        entity=torch.cat([forward.entity[forward_index], suffix.entity[:, 1:]], 1),
        relation=torch.cat([forward.relation[forward_index], statistics.lists.invert_relation(suffix.relation)], 1),
        triple=torch.cat([forward.triple[forward_index], suffix.triple], 1),
    )


def _compute_priorities(statistics: RelationStatistics, paths: _Paths, query_relation: int) -> Tensor:
    """Returns `[P]`: the product of `1 / sqrt(degree)` over a path's inner entities, plus its weighted confidence."""
    priorities = statistics.adjacency.degree[paths.entity[:, 1:-1]].float().rsqrt().prod(1)
    hop_count = paths.relation.shape[1]
    if hop_count <= 2:  # no longer rules are mined
        rule_head = paths.entity.new_tensor(query_relation)
        first = paths.relation[:, 0]
        # In a one-hop rule, the second relation is the number of directed relations.
        second = paths.relation[:, 1] if hop_count == 2 else statistics.num_directed_relations
        priorities += _CONFIDENCE_WEIGHT * statistics.rules.lookup_confidence(
            statistics.num_directed_relations, rule_head, first, second
        )
    return priorities


def _is_simple(paths: _Paths) -> Tensor:
    """Returns `[P]`: whether a path repeats no triple and no entity, except that it may end at its source."""
    avoids_source = (paths.entity[:, 1:-1] != paths.entity[:, :1]).all(1)
    return avoids_source & _has_distinct_values(paths.entity[:, 1:]) & _has_distinct_values(paths.triple)


def _has_distinct_values(rows: Tensor) -> Tensor:
    """Returns whether the values within each of `rows` `[P, n]` are all different."""
    return rows.sort(1).values.diff().all(1)
