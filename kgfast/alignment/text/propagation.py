"""Matching by text similarity, propagated along the graphs' edges. It needs no training and no known pairs.

A candidate pair's score is its text cosine plus its neighbor cosine. Belief propagation converts the scores to the
log-odds of a one-to-one matching. The probable pairs then become anchors, which changes the neighbor cosines, and the
round repeats.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgfast import _budgets
from kgfast._index_ops import lookup_values
from kgfast.alignment.graph_pair import GraphPair
from kgfast.alignment.ivf_index import find_nearest_pairs
from kgfast.alignment.neighbor_overlap import (
    MatrixPair,
    build_adjacency_matrices,
    build_anchor_features,
    search_anchor_features,
)
from kgfast.alignment.pair_keys import contains_either_entity, encode_pairs, merge_pairs
from kgfast.alignment.sparse import CsrMatrix, compute_dot_products, find_similar_rows, scale_rows

_CANDIDATES_PER_ENTITY = 10
_MAX_PRODUCTS_PER_ENTITY = 4000
_EMBEDDING_WEIGHT = 0.7  # of the text model's cosine, in its mixture with the TF-IDF cosine

_MAX_ROUNDS = 16
_MAX_ROUNDS_AFTER_DELETION = 4
_CONVERGENCE_TOLERANCE = 0.003  # the fraction of a round's anchors that may be new
_MIN_ANCHOR_LOG_ODDS = -1.0

_TEMPERATURE = 0.05
_DANGLING_SCORE = 0.3  # a pair with this score and no competitor has odds of 1
_MESSAGE_ITERATIONS = 8


class ScoredPairs(NamedTuple):
    pairs: Tensor  # [P, 2], sorted
    cosines: Tensor  # [P, 2]: the text cosine and the neighbor cosine
    log_odds: Tensor  # [P]

    @property
    def text_cosines(self) -> Tensor:
        return self.cosines[:, 0]

    @property
    def scores(self) -> Tensor:
        return self.cosines.sum(1)

    def select_rows(self, mask: Tensor) -> "ScoredPairs":
        return ScoredPairs(self.pairs[mask], self.cosines[mask], self.log_odds[mask])


class TextVectors(NamedTuple):
    """The left and the right entities' normalized text vectors."""

    tf_idf: MatrixPair
    embeddings: tuple[Tensor, Tensor] | None  # from a text model

    def compute_cosines(self, pairs: Tensor) -> Tensor:
        """Returns each pair's text cosine. A text model can raise it above the TF-IDF cosine, but not lower it."""
        cosines = compute_dot_products(*self.tf_idf, pairs)
        if self.embeddings is None:
            return cosines
        left, right = self.embeddings
        chunks = [(left[chunk[:, 0]] * right[chunk[:, 1]]).sum(1) for chunk in pairs.split(_budgets.MAX_CHUNK_ROWS)]
        return cosines.maximum(cosines.lerp(torch.cat(chunks), _EMBEDDING_WEIGHT))

    def find_candidates(self) -> Tensor:
        """Returns `[P, 2]`, sorted: each entity paired with those that have the most similar texts."""
        pairs = find_similar_rows(*self.tf_idf, _CANDIDATES_PER_ENTITY, _MAX_PRODUCTS_PER_ENTITY)
        if self.embeddings is None:
            return merge_pairs(pairs)
        return merge_pairs(pairs, find_nearest_pairs(*self.embeddings, _CANDIDATES_PER_ENTITY))


def _propagate_beliefs(pairs: Tensor, cosines: Tensor) -> ScoredPairs:
    """Approximates each pair's marginal log-odds over all matchings in which an entity is in at most one pair.

    A matching's weight is the product of its pairs' weights, so an unmatched entity contributes a factor of 1.
    `pairs` and `cosines` are `[P, 2]`.
    """
    weights = ((cosines.sum(1).double() - _DANGLING_SCORE) / _TEMPERATURE).exp()
    # competition[0][i] is the sum of the messages from the other pairs of pair i's left entity, and [1] of its right.
    competition = [torch.zeros_like(weights), torch.zeros_like(weights)]
    for _ in range(_MESSAGE_ITERATIONS):
        for side in (0, 1):
            # A pair's message to one entity is its weight, discounted by the competition for its other entity.
            entity_ids = pairs[:, side]
            messages = weights / (1 + competition[1 - side])
            competition[side] = (entity_ids.bincount(messages)[entity_ids] - messages).clamp_(min=0)
    log_odds = weights.log() - competition[0].log1p() - competition[1].log1p()
    return ScoredPairs(pairs, cosines, log_odds.float())


def _drop_paired_entities(pairs: Tensor, known_pairs: Tensor) -> Tensor:
    return pairs[~contains_either_entity(pairs, *known_pairs.T)]


def match_by_text(vectors: TextVectors, known_pairs: Tensor) -> ScoredPairs:
    """Scores the candidates of the unpaired entities by text alone, with a neighbor cosine of 0."""
    pairs = _drop_paired_entities(vectors.find_candidates(), known_pairs)
    cosines = torch.stack([vectors.compute_cosines(pairs), torch.zeros(len(pairs))], 1)
    return _propagate_beliefs(pairs, cosines)


def _delete_entities(adjacency: CsrMatrix, entity_ids: Tensor) -> CsrMatrix:
    """Returns a copy of a symmetric matrix with the rows and columns of `entity_ids` set to zero."""
    is_kept = torch.ones(adjacency.shape[0]).index_fill_(0, entity_ids, 0)
    without_columns = scale_rows(adjacency, is_kept).T.tocsr()
    return scale_rows(without_columns, is_kept)


class TextPropagation:
    """Runs the propagation on construction.

    Attributes:
        known_pairs: `[K, 2]`: anchors in every round.
        result: The scored candidates of the unpaired entities.
    """

    def __init__(self, graphs: GraphPair, vectors: TextVectors, known_pairs: Tensor) -> None:
        self.known_pairs = known_pairs
        self._vectors = vectors
        self._adjacency = build_adjacency_matrices(graphs)
        self._text_candidates = match_by_text(vectors, known_pairs)
        self.result = self._run_rounds(self._text_candidates, self._text_candidates, self._adjacency, _MAX_ROUNDS)

    def rerun_without_entities(self, left_ids: Tensor, right_ids: Tensor) -> ScoredPairs:
        """Deletes these entities' edges and candidates, and returns the outcome of a few more rounds."""

        def drop_deleted_entities(candidates: ScoredPairs) -> ScoredPairs:
            return candidates.select_rows(~contains_either_entity(candidates.pairs, left_ids, right_ids))

        adjacency = (_delete_entities(self._adjacency[0], left_ids), _delete_entities(self._adjacency[1], right_ids))
        text_candidates = drop_deleted_entities(self._text_candidates)
        initial_state = drop_deleted_entities(self.result)
        return self._run_rounds(text_candidates, initial_state, adjacency, _MAX_ROUNDS_AFTER_DELETION)

    def _run_rounds(
        self, text_candidates: ScoredPairs, state: ScoredPairs, adjacency: MatrixPair, max_rounds: int
    ) -> ScoredPairs:
        """Updates `state` until its anchors converge. `text_candidates` are candidates in every round."""
        if not all(matrix.nnz for matrix in adjacency):
            return _propagate_beliefs(text_candidates.pairs, text_candidates.cosines)

        previous_anchors = self.known_pairs[:0]
        for _ in range(max_rounds):
            probable = state.select_rows(state.log_odds > _MIN_ANCHOR_LOG_ODDS)
            anchors = torch.cat([self.known_pairs, probable.pairs])
            if _has_converged(anchors, previous_anchors):
                break
            previous_anchors = anchors

            anchor_probabilities = pad(probable.log_odds.sigmoid(), (len(self.known_pairs), 0), value=1)
            anchor_features = build_anchor_features(adjacency, anchors, anchor_probabilities)
            neighbor_candidates = _drop_paired_entities(search_anchor_features(*anchor_features), self.known_pairs)
            pairs = merge_pairs(text_candidates.pairs, probable.pairs, neighbor_candidates)

            text_cosines = self._complete_text_cosines(text_candidates, pairs)
            neighbor_cosines = compute_dot_products(*anchor_features, pairs)
            state = _propagate_beliefs(pairs, torch.stack([text_cosines, neighbor_cosines], 1))
        return state

    def _complete_text_cosines(self, text_candidates: ScoredPairs, pairs: Tensor) -> Tensor:
        """Returns the text cosine of each of `pairs`, computing only those that `text_candidates` does not have."""
        # The lookup gives 0 for a missing pair. With the offset, that becomes -1, which no text cosine is.
        offset_cosines = text_candidates.text_cosines + 1
        cosines = lookup_values(encode_pairs(text_candidates.pairs), offset_cosines, encode_pairs(pairs)) - 1
        is_missing = cosines < 0
        cosines[is_missing] = self._vectors.compute_cosines(pairs[is_missing])
        return cosines


def _has_converged(anchors: Tensor, previous_anchors: Tensor) -> bool:
    if not len(previous_anchors):
        return False
    num_new_anchors = len(merge_pairs(anchors, previous_anchors)) - len(previous_anchors)
    return num_new_anchors <= _CONVERGENCE_TOLERANCE * len(anchors)
