"""Finds the most probable missing triples of a whole graph, by the probabilities that `predict` gives their tails.

A large graph has too many `(head, relation, ?)` queries to score them all. Two sets are then scored: the queries with
the highest rates of missing answers, and the queries whose heads are top answers to `(?, relation, tail)` queries.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast import _budgets
from kgfast.data.edges import Adjacency
from kgfast.prediction.answers import CandidateFilter, find_top_answers
from kgfast.prediction.calibration import ScoreCalibrator, convert_to_probability
from kgfast.prediction.model import Model

# These three limit the queries of each direction.
_COST_BUDGET = 4_000_000_000  # dot products
_MIN_QUERIES = 2048
_MAX_QUERIES = 100_000

_INITIAL_ANSWERS_PER_QUERY = 16
_HEAD_ANSWERS_PER_SUGGESTION = 8


class Suggestion(NamedTuple):
    """One row of `Predictor.suggest`."""

    head: str
    relation: str
    tail: str
    score: float


class _ScoredRows(NamedTuple):
    rows: Tensor  # [n, 2] queries or [n, 3] triples, as ids
    scores: Tensor  # [n]


def find_missing_triples(
    model: Model,
    calibrator: ScoreCalibrator,
    relation: int | None,
    top: int,
    known: Sequence[Adjacency],
    candidate_filter: CandidateFilter,
) -> tuple[Tensor, Tensor]:
    """Returns up to `top` missing triples `[n, 3]` and their probabilities `[n]`, in descending order.

    Args:
        model: Scores the queries. The triples of its graph are never suggested.
        calibrator: Converts its scores to probabilities.
        relation: The only relation to search, or None for all.
        top: The maximum number of triples.
        known: Further triples that are never suggested.
        candidate_filter: Restricts the tails.
    """
    adjacency = model.adjacency
    nonempty_relations = adjacency.by_relation.ptr.diff().nonzero()[:, 0].tolist()
    relations = [relation_id for relation_id in nonempty_relations if relation in (None, relation_id)]
    if not relations:  # every triple of `relation` was removed
        return model.graph.triples[:0], torch.zeros(0)
    find_top_triples = partial(_find_top_triples, model, calibrator, known)

    # Select the tail queries to score.
    entities = torch.arange(adjacency.num_entities)
    max_queries = max(_compute_query_limit(model), top)
    queries = _select_incomplete_queries(model, entities, relations, max_queries)
    if len(queries) < len(entities) * len(relations):
        # Some were left out. Add those whose heads are the top answers to head queries.
        is_allowed = candidate_filter.is_allowed
        tails = entities if is_allowed is None else entities[is_allowed]
        inverse_relations = [relation_id + adjacency.num_relations for relation_id in relations]
        head_queries = _select_incomplete_queries(model, tails, inverse_relations, max_queries)
        head_filter = candidate_filter._replace(is_allowed=None)
        max_heads = _HEAD_ANSWERS_PER_SUGGESTION * top
        head_answers = find_top_triples(head_filter, head_queries, _INITIAL_ANSWERS_PER_QUERY, max_heads)
        _, inverse_relation, head = head_answers.rows.T
        added_queries = torch.stack([head, inverse_relation - adjacency.num_relations], 1)
        queries = torch.cat([queries, added_queries]).unique(dim=0)

    triples, log_odds = find_top_triples(candidate_filter, queries, _INITIAL_ANSWERS_PER_QUERY, top)

    # If all of a query's initial answers are in the result, its next ones may belong there too. Score it again.
    result_queries, query_index, answer_counts = triples[:, :2].unique(dim=0, return_inverse=True, return_counts=True)
    is_truncated = answer_counts == _INITIAL_ANSWERS_PER_QUERY
    if is_truncated.any():
        is_kept = ~is_truncated[query_index]
        kept_rows = _ScoredRows(triples[is_kept], log_odds[is_kept])
        rescored = find_top_triples(candidate_filter, result_queries[is_truncated], top, top)
        triples, log_odds = _merge_top_rows([kept_rows, rescored], top)
    return triples, convert_to_probability(log_odds)


def _compute_query_limit(model: Model) -> int:
    """Returns the number of queries to score in each direction."""
    # Estimate one triple twice: the second estimate has no fixed cost for the relation. A triple is two queries.
    repeated_triple = model.graph.triples[:1].expand(2, 3)
    query_cost = int(model.estimate_cost(repeated_triple, True)[1]) // 2
    return max(min(_COST_BUDGET // query_cost, _MAX_QUERIES), _MIN_QUERIES)


def _select_incomplete_queries(model: Model, entities: Tensor, relations: list[int], max_queries: int) -> Tensor:
    """Returns `[n, 2]`: the pairs of one of `entities` and one of `relations` with the highest missing-answer rates."""

    def estimate_query_rates(relation: int) -> _ScoredRows:
        queries = torch.stack([entities, torch.full_like(entities, relation)], 1)
        return _ScoredRows(queries, model.missing_link_rates.estimate_rates_for_relation(entities, relation).log_rate)

    return _merge_top_rows(map(estimate_query_rates, relations), max_queries).rows


def _find_top_triples(
    model: Model,
    calibrator: ScoreCalibrator,
    known: Sequence[Adjacency],
    candidate_filter: CandidateFilter,
    queries: Tensor,
    answers_per_query: int,
    max_triples: int,
) -> _ScoredRows:
    """Returns the `max_triples` most probable rows of `(entity, relation, answer)`, with their calibrated log odds.

    Only the top `answers_per_query` answers to each of `queries` `[Q, 2]` are considered.
    """

    def find_chunk_triples(chunk: Tensor) -> _ScoredRows:
        top_answers = find_top_answers(model, chunk, answers_per_query, known, candidate_filter)
        log_odds = calibrator.compute_log_odds(top_answers, model.missing_link_rates.estimate_rates(*chunk.T))
        # Flatten `[queries, answers]`, without the padding.
        row, column = top_answers.scores.isfinite().nonzero().T
        triples = torch.cat([chunk[row], top_answers.candidates[row, column, None]], 1)
        return _ScoredRows(triples, log_odds[row, column])

    queries_by_relation = queries[queries[:, 1].argsort(stable=True)]
    chunk_size = max(_budgets.MAX_CHUNK_EDGES // answers_per_query, 1)
    return _merge_top_rows(map(find_chunk_triples, queries_by_relation.split(chunk_size)), max_triples)


def _merge_top_rows(chunks: Iterable[_ScoredRows], max_rows: int) -> _ScoredRows:
    """Returns the `max_rows` highest-scoring rows of one or more `chunks`, in descending order. Ties keep their order.

    Only one chunk is in memory at a time.
    """
    top_rows: _ScoredRows | None = None
    for rows, scores in chunks:
        if top_rows is not None:
            # Once the result is full, only a row that outscores its last one can enter.
            min_score = top_rows.scores[-1] if len(top_rows.scores) == max_rows else -torch.inf
            can_enter = scores > min_score
            rows = torch.cat([top_rows.rows, rows[can_enter]])
            scores = torch.cat([top_rows.scores, scores[can_enter]])
        order = scores.argsort(descending=True, stable=True)[:max_rows]
        top_rows = _ScoredRows(rows[order], scores[order])
    assert top_rows is not None
    return top_rows
