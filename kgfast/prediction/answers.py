"""Selects the top answers to queries, and converts answers and their attributions to rows of names.

A *query* is `(entity, relation, ?)`. A query for a head has the inverse relation, whose id is the relation's id plus
the number of relations. An *attribution* is the decrease in an answer's raw score when one triple is left out.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast._index_ops import compute_in_chunks
from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency
from kgfast.data.values import format_labelled_name
from kgfast.prediction.model import Model, Scorer, check_scores

_BLOCK_SIZE = 256  # scores per block in `_select_top_candidates`
_MIN_BLOCKS_PER_RESULT = 16  # with fewer, `_select_top_candidates` calls `topk` directly
_MIN_EXPONENT = -80.0  # below this, the exponential is subnormal and slow

_MIN_SAMPLED_TRIPLES = 100
_MAX_SAMPLED_TRIPLES = 1500
_SAMPLE_COST_BUDGET = 200_000_000  # dot products, to rank the sampled triples

_MAX_ATTRIBUTIONS_PER_FIELD = 3
_MIN_DISPLAYED_WEIGHT = 0.005
# A triple gets no row of its own if it is on a path that has at least this fraction of its weight.
_COVERED_WEIGHT_FRACTION = 0.25


class Prediction(NamedTuple):
    """One row of `Predictor.predict`."""

    head: str
    relation: str
    tail: str
    score: float
    rank: int


class EdgeAttribution(NamedTuple):
    """One row of `Predictor.explain`: a neighbor, the stored triple that links it, and that triple's attribution."""

    neighbor: str
    head: str
    relation: str
    tail: str
    weight: float


class PathAttribution(NamedTuple):
    """One row of `Predictor.explain(paths=True)`: a path, and the lowest attribution among its triples."""

    path: str
    weight: float


class Answers(NamedTuple):
    """One query and its answers, in rank order."""

    entity: int
    relation: int
    candidates: list[int]
    scores: list[float]


class TopAnswers(NamedTuple):
    """The `K` top answers to each of `Q` queries, on the CPU. A row with fewer answers ends in scores of -inf.

    Probabilities here are the softmax of the raw scores over the query's candidates that are not known answers.
    """

    candidates: Tensor  # [Q, K]
    scores: Tensor  # [Q, K], raw
    is_known: Tensor  # [Q, K]
    log_normalizer: Tensor  # [Q]: of that softmax
    margin: Tensor  # [Q]: `log_normalizer` minus the mean score of all entities
    max_log_probability: Tensor  # [Q]

    @property
    def log_probabilities(self) -> Tensor:
        return self.scores - self.log_normalizer[:, None]

    def iterate_answers(self, queries: Tensor, scores: Tensor) -> Iterator[Answers]:
        """Yields the answers to each of `queries` `[Q, 2]`, without padding, and with `scores` `[Q, K]` as scores."""
        answer_counts = self.scores.isfinite().sum(1)
        rows = zip(queries.tolist(), self.candidates.tolist(), scores.tolist(), answer_counts.tolist(), strict=True)
        for (entity, relation), candidates, query_scores, count in rows:
            yield Answers(entity, relation, candidates[:count], query_scores[:count])


class CandidateFilter(NamedTuple):
    """Which candidates may be returned as answers. No field changes an answer's score or probability."""

    is_allowed: Tensor | None = None  # [entities]; None allows all
    keeps_known: bool = False  # known answers may be returned too
    excluded: Adjacency | None = None  # triples that are never returned
    ranks_known_first: bool = False  # with `keeps_known`: known answers precede all others, whatever their scores


def find_top_answers(
    scorer: Scorer,
    queries: Tensor,
    top: int,
    known: Sequence[Adjacency],
    candidate_filter: CandidateFilter | None = None,
) -> TopAnswers:
    """Returns the `top` highest-scoring answers to each query, in the order of `queries`.

    Args:
        scorer: The model. The triples of its graph are known.
        queries: `[Q, 2]` rows of entity and directed relation, with `Q >= 1`.
        top: The maximum number of answers per query.
        known: Further known triples.
        candidate_filter: By default, every candidate but the known answers may be returned.
    """
    adjacency = scorer.adjacency
    is_allowed, keeps_known, excluded, ranks_known_first = candidate_filter or CandidateFilter()
    # Group the queries by relation, because `Scorer.compute_scores` is then fastest.
    order = queries[:, 1].argsort(stable=True)
    query_entity, query_relation = queries[order].to(adjacency.degree.device).T

    def find_tile_answers(tile: slice) -> list[Tensor]:
        """Returns the fields of `TopAnswers` for a slice of the sorted queries."""
        entity = query_entity[tile]
        relation = query_relation[tile]
        scores = check_scores(scorer.compute_scores(entity, relation))  # [queries, entities]
        mean_score = scores.mean(1)

        # Set the known answers to -inf. Without `keeps_known`, this masks them in `scores` too.
        unknown_scores = scores.clone() if keeps_known else scores
        for known_edges in (adjacency, *known):
            known_edges.get_target_edges(entity, relation).mask_scores(unknown_scores)

        # Compute the logsumexp of the rest. If every candidate is known, the mean score stands in for it.
        max_score = unknown_scores.amax(1)
        max_score = max_score.where(max_score.isfinite(), mean_score)
        exponentials = (unknown_scores - max_score[:, None]).clamp_(min=_MIN_EXPONENT).exp_()
        log_normalizer = max_score + exponentials.sum(1).clamp_(min=1).log_()
        del exponentials  # as large as the tile

        # Filter only after normalizing, so that the filter changes no probability.
        if excluded is not None:
            excluded.get_target_edges(entity, relation).mask_scores(scores)
        if is_allowed is not None:
            scores.masked_fill_(~is_allowed.to(scores.device), -torch.inf)
        if keeps_known and ranks_known_first:
            top_scores, candidates = _select_known_first(scores, unknown_scores.isinf(), top)
        else:
            top_scores, candidates = _select_top_candidates(scores, top)

        is_known = unknown_scores.gather(1, candidates).isinf()
        # Stacked, so that the three take one transfer from a GPU.
        query_statistics = torch.stack([log_normalizer, log_normalizer - mean_score, max_score - log_normalizer]).cpu()
        return [candidates.cpu(), top_scores.cpu(), is_known.cpu(), *query_statistics]

    fields = compute_in_chunks(adjacency.split_into_query_tiles(query_entity), find_tile_answers)
    inverse_order = order.argsort()
    return TopAnswers(*(field[inverse_order] for field in fields))


def _select_known_first(scores: Tensor, is_known: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Like `_select_top_candidates`, but known candidates precede all others. Scores of -inf stay last."""
    known_scores, known_candidates = _select_top_candidates(scores.masked_fill(~is_known, -torch.inf), top)
    other_scores, other_candidates = _select_top_candidates(scores.masked_fill(is_known, -torch.inf), top)
    merged_scores = torch.cat([known_scores, other_scores], 1)
    merged_candidates = torch.cat([known_candidates, other_candidates], 1)
    # A stable sort moves the padding to the end, and keeps the order of the rest.
    order = merged_scores.isinf().byte().argsort(dim=1, stable=True)[:, : known_scores.shape[1]]
    return merged_scores.gather(1, order), merged_candidates.gather(1, order)


def _select_top_candidates(scores: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Returns the values and columns of the `top` highest scores in each row, both `[rows, min(top, columns)]`.

    On a CPU, `amax` is many times faster than `topk`. So a long row is cut into blocks, and `topk` runs only on the
    `top` blocks with the highest maxima, which must contain the `top` highest scores.
    """
    num_rows, num_columns = scores.shape
    num_blocks = num_columns // _BLOCK_SIZE
    if not scores.is_cpu or num_blocks < _MIN_BLOCKS_PER_RESULT * top:
        return scores.topk(min(top, num_columns))

    blocked_width = num_blocks * _BLOCK_SIZE
    block_maxima = scores[:, :blocked_width].unflatten(1, (num_blocks, _BLOCK_SIZE)).amax(2)
    top_blocks = block_maxima.topk(top).indices  # [rows, top]
    # Search the columns of those blocks, and the trailing columns that fill no block.
    block_columns = (top_blocks[:, :, None] * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE)).flatten(1)
    trailing_columns = torch.arange(blocked_width, num_columns).expand(num_rows, -1)
    columns = torch.cat([block_columns, trailing_columns], 1)
    top_scores, index = scores.gather(1, columns).topk(top)
    return top_scores, columns.gather(1, index)


class TripleSample(NamedTuple):
    """A uniform sample of triples, restricted to a random subset of the relations."""

    triples: Tensor  # [n, 3], grouped by relation
    relations: Tensor  # the ids of that subset
    unrestricted_count: int  # the size of the sample before the restriction


def sample_within_budget(scorer: Scorer, triples: Tensor) -> TripleSample:
    """Samples as many of `triples` `[N, 3]`, `N >= 1`, as `scorer` can rank in about `_SAMPLE_COST_BUDGET`.

    Some models pay a fixed cost for each relation, to encode the candidates. If those costs exceed the budget, only
    the triples of some relations are kept. Random numbers come from torch's global generator.
    """
    # Size the sample by the cost of the cheapest triple, which includes no fixed cost.
    triples = triples[torch.randperm(len(triples))[:_MAX_SAMPLED_TRIPLES]]
    min_triple_cost = max(int(scorer.estimate_cost(triples, True).min()), 1)
    triples = triples[: max(_SAMPLE_COST_BUDGET // min_triple_cost, _MIN_SAMPLED_TRIPLES)]

    # Group the triples by relation, with the relations in random order.
    relation_rank = torch.randperm(scorer.adjacency.num_relations)
    triples = triples[relation_rank[triples[:, 1]].argsort(stable=True)]

    # Count the leading triples that fit the budget, which is doubled to allow for the fixed costs.
    costs = scorer.estimate_cost(triples, True)
    budget = 2 * max(_SAMPLE_COST_BUDGET, int(costs.min()) * len(triples))
    num_within_budget = int((costs.cumsum(0) <= budget).sum())

    # Keep whole relations, up to and including the one in which the budget runs out.
    is_over_budget = num_within_budget < len(triples)
    last_rank = relation_rank[triples[num_within_budget, 1]] if is_over_budget else len(relation_rank)
    is_relation_kept = relation_rank <= last_rank
    return TripleSample(triples[is_relation_kept[triples[:, 1]]], is_relation_kept.nonzero()[:, 0], len(triples))


def build_prediction_rows(graph: KnowledgeGraph, answers: Answers) -> Iterator[Prediction]:
    """Yields the triple that each answer makes with its query, with names for ids."""
    entity_names = graph.entities.names
    is_inverse, relation = divmod(answers.relation, len(graph.relations))
    for rank, (candidate, score) in enumerate(zip(answers.candidates, answers.scores, strict=True), 1):
        head, tail = (candidate, answers.entity) if is_inverse else (answers.entity, candidate)
        yield Prediction(entity_names[head], graph.relations.names[relation], entity_names[tail], score, rank)


def explain_by_edges(model: Model, answers: Answers, top: int) -> Iterator[list[EdgeAttribution]]:
    """Yields, for each candidate, the `top` triples with the highest attributions, in descending order."""
    graph = model.graph
    for edges, weights in model.explain_edges(answers.entity, answers.relation, answers.candidates):
        order = weights.argsort(descending=True, stable=True)[:top]
        triples = graph.lookup_names(model.adjacency.triples[edges.triple[order]])
        rows = zip(edges.neighbor[order].tolist(), triples, weights[order].tolist(), strict=True)
        yield [EdgeAttribution(graph.entities.names[neighbor], *triple, weight) for neighbor, triple, weight in rows]


class _WeightedPath(NamedTuple):
    weight: float
    start_entity: int
    triple_ids: list[int]  # in order from `start_entity`


def explain_by_paths(
    model: Model, answers: Answers, top: int, labels: Mapping[str, str]
) -> Iterator[list[PathAttribution]]:
    """Yields, for each candidate, the `top` paths with the highest weights, in descending order."""
    attributions = model.explain_edges(answers.entity, answers.relation, answers.candidates)
    for candidate, (edges, weights) in zip(answers.candidates, attributions, strict=True):
        triple_weights = dict(zip(edges.triple.tolist(), weights.tolist(), strict=True))
        paths = _compute_path_weights(model, answers.entity, answers.relation, candidate, triple_weights)
        paths.sort(key=lambda path: -path.weight)
        yield [PathAttribution(_format_path(model.graph, path, labels), path.weight) for path in paths[:top]]


def _compute_path_weights(
    model: Model, entity: int, relation: int, candidate: int, triple_weights: dict[int, float]
) -> list[_WeightedPath]:
    """Returns the paths from the predicted triple's head to its tail, and then the triples that no path covers.

    `triple_weights` maps triple ids to attributions. A path's weight is the lowest among its triples, because leaving
    out any one of them breaks it.
    """
    is_head_query = relation >= len(model.graph.relations)
    head = candidate if is_head_query else entity
    paths = []
    uncovered_weights = dict(triple_weights)
    for path_edges in model.find_paths(entity, relation, candidate):
        triple_ids = path_edges.triple.tolist()
        if is_head_query:
            triple_ids.reverse()
        path_weight = min(triple_weights[triple_id] for triple_id in triple_ids)
        paths.append(_WeightedPath(path_weight, head, triple_ids))
        for triple_id in triple_ids:
            triple_weight = triple_weights[triple_id]
            # The `min` handles a negative weight, which is below any fraction of itself.
            if path_weight >= min(_COVERED_WEIGHT_FRACTION * triple_weight, triple_weight):
                uncovered_weights.pop(triple_id, None)

    for triple_id, weight in uncovered_weights.items():
        paths.append(_WeightedPath(weight, int(model.graph.triples[triple_id, 0]), [triple_id]))
    return paths


def _format_path(graph: KnowledgeGraph, path: _WeightedPath, labels: Mapping[str, str]) -> str:
    """Returns text such as `acme <-founded- ada -lives_in-> paris`. Each arrow points to its triple's tail."""
    entity = path.start_entity
    tokens = [format_labelled_name(graph.entities.names[entity], labels)]
    for head, relation, tail in graph.triples[path.triple_ids].tolist():
        relation_name = format_labelled_name(graph.relations.names[relation], labels)
        is_forward = head == entity
        entity = tail if is_forward else head
        tokens.append(f"-{relation_name}->" if is_forward else f"<-{relation_name}-")
        tokens.append(format_labelled_name(graph.entities.names[entity], labels))
    return " ".join(tokens)


def format_explanations(model: Model, answers: Answers, labels: Mapping[str, str]) -> Iterator[str]:
    """Yields the `because` field of each candidate: its top paths if the model has paths, or else its top triples."""
    if not answers.candidates:
        return
    if model.accepts_any_triple:
        for paths in explain_by_paths(model, answers, _MAX_ATTRIBUTIONS_PER_FIELD, labels):
            yield _join_attributions(paths)
    else:
        for rows in explain_by_edges(model, answers, _MAX_ATTRIBUTIONS_PER_FIELD):
            yield _join_attributions([(_format_triple(row, labels), row.weight) for row in rows])


def _format_triple(row: EdgeAttribution, labels: Mapping[str, str]) -> str:
    return " ".join(format_labelled_name(name, labels) for name in (row.head, row.relation, row.tail))


def _join_attributions(attributions: Sequence[tuple[str, float]]) -> str:
    """Joins pairs of text and weight as `text (+0.42); text (+0.10)`, without negligible or negative weights."""
    return "; ".join(f"{text} ({weight:+.2f})" for text, weight in attributions if weight >= _MIN_DISPLAYED_WEIGHT)
