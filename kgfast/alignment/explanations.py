"""Matched neighbors of two entities: the explanation of a match, and a baseline that ranks by their count."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from kgfast import _budgets
from kgfast._index_ops import join_sorted_keys
from kgfast.alignment.confidence import Confidence
from kgfast.alignment.decoders import find_mutual_best_pairs
from kgfast.alignment.embedding_space import EmbeddingSpace
from kgfast.alignment.graph_pair import GraphPair
from kgfast.alignment.pair_keys import split_keys
from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency
from kgfast.data.ranks import ScoreTiles, compute_ranks

MAX_SUMMARY_ROWS = 3  # explanation rows in the `because` column of one match
_MIN_SUMMARY_SCORE = 0.5


class MatchedNeighbors(NamedTuple):
    """A neighbor of each entity, and a relation that links it to that entity in either direction."""

    left: str
    right: str
    left_relation: str
    right_relation: str
    known: bool
    score: float


class _NeighborPair(NamedTuple):
    ids: tuple[int, int]
    left_relation: str
    right_relation: str
    is_known: bool


class _NeighborIndex:
    def __init__(self, graph: KnowledgeGraph) -> None:
        self._relation_names = graph.relations.names
        self._adjacency = Adjacency(graph.triples, len(graph.entities), len(graph.relations))
        self.degree = self._adjacency.degree.tolist()

    def get_neighbors(self, entity_id: int) -> dict[int, str]:
        """Maps each neighbor's id to the name of one relation that links it to the entity."""
        edges = self._adjacency.get_incident_edges(torch.tensor([entity_id]))
        relation_ids = edges.relation % len(self._relation_names)  # an inverse has its relation's name
        return {
            neighbor_id: self._relation_names[relation_id]
            for neighbor_id, relation_id in zip(edges.neighbor.tolist(), relation_ids.tolist(), strict=True)
            if neighbor_id != entity_id
        }


class _NeighborMatcher:
    """Pairs the neighbors of a left entity with those of a right entity."""

    def __init__(self, graphs: GraphPair, space: EmbeddingSpace) -> None:
        self._space = space
        self._left = _NeighborIndex(graphs.left)
        self._right = _NeighborIndex(graphs.right)
        self._paired_right_ids = set(space.known_pairs[:, 1].tolist())
        self._counterparts: dict[int, list[int]] = defaultdict(list)
        for left_id, right_id in space.known_pairs.tolist():
            self._counterparts[left_id].append(right_id)

    def match_neighbors(self, left_id: int, right_id: int) -> list[_NeighborPair]:
        """Returns the known pairs among the neighbors, and then the mutual nearest pairs of the unpaired neighbors."""
        left_neighbors = self._left.get_neighbors(left_id)
        right_neighbors = self._right.get_neighbors(right_id)
        id_pairs = [
            (neighbor, counterpart)
            for neighbor in left_neighbors
            for counterpart in self._counterparts.get(neighbor, ())
            if counterpart in right_neighbors
        ]
        unpaired_left = sorted(neighbor for neighbor in left_neighbors if neighbor not in self._counterparts)
        unpaired_right = sorted(right_neighbors.keys() - self._paired_right_ids)
        if unpaired_left and unpaired_right:
            cosines = self._space.build_cosine_matrix(torch.tensor(unpaired_left), torch.tensor(unpaired_right))
            id_pairs += map(tuple, find_mutual_best_pairs(cosines, "nearest").tolist())
        return [
            _NeighborPair((left, right), left_neighbors[left], right_neighbors[right], left in self._counterparts)
            for left, right in id_pairs
        ]

    def sum_degrees(self, pair: _NeighborPair) -> int:
        left_id, right_id = pair.ids
        return self._left.degree[left_id] + self._right.degree[right_id]


def explain_by_neighbors(
    graphs: GraphPair, space: EmbeddingSpace, confidence: Confidence | None, pairs: Tensor, top: int
) -> list[list[MatchedNeighbors]]:
    """Returns up to `top` matched neighbors for each of `pairs`: known pairs first, and then by descending score.

    Ties go to the neighbors of lower degree, because a hub is weak evidence.
    """
    matcher = _NeighborMatcher(graphs, space)
    neighbor_lists = [matcher.match_neighbors(left_id, right_id) for left_id, right_id in pairs.tolist()]

    # Score all predicted neighbor pairs in one batch.
    predicted_ids = sorted({pair.ids for neighbors in neighbor_lists for pair in neighbors if not pair.is_known})
    scores = {}
    if predicted_ids:
        score_pairs = space.compute_pair_cosines if confidence is None else confidence.lookup_probabilities
        scores = dict(zip(predicted_ids, score_pairs(torch.tensor(predicted_ids)).tolist(), strict=True))

    def get_score(pair: _NeighborPair) -> float:
        return 1.0 if pair.is_known else scores[pair.ids]

    def get_sort_key(pair: _NeighborPair) -> tuple[bool, float, int]:
        return not pair.is_known, -get_score(pair), matcher.sum_degrees(pair)

    def make_row(pair: _NeighborPair) -> MatchedNeighbors:
        left_name = graphs.left.entities.names[pair.ids[0]]
        right_name = graphs.right.entities.names[pair.ids[1]]
        return MatchedNeighbors(
            left_name, right_name, pair.left_relation, pair.right_relation, pair.is_known, get_score(pair)
        )

    return [[make_row(pair) for pair in sorted(neighbors, key=get_sort_key)[:top]] for neighbors in neighbor_lists]


def summarize_explanation(rows: list[MatchedNeighbors]) -> str:
    """Returns the value of the `because` column, such as `Paris = Q90 (known); Lyon = Q456 (0.93)`."""
    return "; ".join(
        f"{row.left} = {row.right} ({'known' if row.known else format(row.score, '.2f')})"
        for row in rows
        if row.score >= _MIN_SUMMARY_SCORE
    )


def rank_by_shared_neighbors(graphs: GraphPair, known_pairs: Tensor, test_pairs: Tensor, candidates: Tensor) -> Tensor:
    """Returns the rank of each test pair's right entity among the sorted right entity ids `candidates`.

    A candidate scores 1 for each known pair that is adjacent to both it and the test pair's left entity. Ties go to
    the candidate that is adjacent to fewer known pairs.
    """
    query_ids, query_index = test_pairs[:, 0].unique(return_inverse=True)

    # Two sparse 0/1 matrices, [queries, known pairs] and [candidates, known pairs], whose product is the score.
    query_row, query_anchor = _find_adjacent_anchors(graphs.left, query_ids, known_pairs[:, 0])
    candidate_row, candidate_anchor = _find_adjacent_anchors(graphs.right, candidates, known_pairs[:, 1])
    anchor_counts = candidate_row.bincount(minlength=len(candidates))
    candidate_offsets = anchor_counts.cumsum(0) - anchor_counts
    tie_breaker = 1 / (2 + anchor_counts)  # below 1, so it never outweighs a shared neighbor

    def iterate_tiles() -> ScoreTiles:
        tile_rows = max(_budgets.MAX_TILE_ELEMENTS // max(len(candidates), len(known_pairs)), 1)
        for start in range(0, len(query_ids), tile_rows):
            stop = start + tile_rows
            # Make this tile's part of the query matrix dense and transposed: [known pairs, queries].
            first_entry, end_entry = torch.searchsorted(query_row, torch.tensor([start, stop])).tolist()
            entries = slice(first_entry, end_entry)
            is_adjacent = torch.zeros(len(known_pairs), min(tile_rows, len(query_ids) - start))
            is_adjacent[query_anchor[entries], query_row[entries] - start] = 1
            # Summing the rows of each candidate's known pairs gives [candidates, queries].
            shared_counts = embedding_bag(candidate_anchor, is_adjacent, candidate_offsets, mode="sum")
            yield slice(start, stop), shared_counts.T.contiguous().add_(tie_breaker)

    target_index = torch.searchsorted(candidates, test_pairs[:, 1].contiguous())
    return compute_ranks(torch.stack([query_index, target_index], 1), iterate_tiles())


def _find_adjacent_anchors(graph: KnowledgeGraph, entity_ids: Tensor, anchor_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sorted distinct `(i, j)` for which an edge joins `entity_ids[i]` and `anchor_ids[j]`."""
    edges = Adjacency(graph.triples, len(graph.entities), len(graph.relations)).get_incident_edges(entity_ids)
    # Join the edges' neighbors with `anchor_ids`, in which an entity may occur several times.
    sorted_anchor_ids, anchor_order = anchor_ids.sort()
    edge_index, sorted_index = join_sorted_keys(sorted_anchor_ids, edges.neighbor)
    # Parallel edges give equal keys.
    keys = (edges.row[edge_index] * len(anchor_ids) + anchor_order[sorted_index]).unique()
    return split_keys(keys, len(anchor_ids))
