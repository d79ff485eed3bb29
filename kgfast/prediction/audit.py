"""Scores each stored triple by how well the rest of the graph supports it, and proposes replacements.

The triples are divided into folds. Each fold is hidden in turn, and each of its triples is queried in both directions.

The *score* is the log ratio of the triple's probability under the model to its probability under a frequency baseline,
so a rare entity is not penalised. Where the graph has little evidence, because the relation has few other triples or an
endpoint has none, the score is shrunk towards the median.

A *replacement* comes from comparing explanations of the triple: it is correct, or it is a corruption of some missing
triple with another head or tail. A missing triple is proposed if it is more probable than all other explanations
together.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.data.edges import Adjacency, add_inverse_triples, count_targets
from kgfast.errors import log
from kgfast.prediction.answers import Answers, format_explanations
from kgfast.prediction.model import Model, check_scores

_SCORES_PER_HOUR = 4 * 10**11
_NUM_FOLDS = 20
_QUERY_PSEUDO_COUNT = 0.5  # added to a query's stored targets
_TARGET_PSEUDO_COUNT = 0.01  # added to a target's triples under the query relation
_RELATION_PSEUDO_COUNT = 5  # evidence from a relation with this many other triples has weight 1/2
_MIN_REPLACEMENT_PROBABILITY = 0.5
_NO_REPLACEMENT = -1


class AuditRow(NamedTuple):
    """One row of `Predictor.audit`. `end` and `replacement` are empty if no replacement is proposed."""

    head: str
    relation: str
    tail: str
    score: float
    end: str
    replacement: str


class AuditResult(NamedTuple):
    """CPU tensors with one entry per triple."""

    score: Tensor
    replaces_head: Tensor  # otherwise the tail
    replacement: Tensor  # an entity id, or _NO_REPLACEMENT


class _QueryStatistics(NamedTuple):
    """CPU tensors with one entry per hidden edge `(entity, relation, target)`.

    Probabilities are the model's softmax over the target and all candidates that are not stored targets of the query.
    """

    target_log_probability: Tensor
    others_log_probability: Tensor  # of all candidates but the target, together
    candidate: Tensor  # the best entity that may replace the target
    candidate_log_probability: Tensor  # -inf if no entity may
    baseline_log_probability: Tensor  # of the target, by frequency alone
    missing_log_rate: Tensor  # of the query's expected number of missing targets
    stored_target_count: Tensor  # this and the next two exclude the hidden fold
    entity_degree: Tensor
    relation_triple_count: Tensor


def _assign_folds(model: Model) -> Tensor:
    """Returns each triple's fold, `[triples]` on the CPU. It depends on names, and not on the order of insertion.

    Triples that link the same two entities support each other, so they are assigned to different folds.
    """
    name_order = model.name_ordered_graph
    triples = model.adjacency.triples
    # Sort the triples by name, and then stably by their unordered pair of endpoints.
    endpoints = name_order.entity.canonical_ids[triples[:, ::2]]
    pair_keys = endpoints.amin(1) * model.adjacency.num_entities + endpoints.amax(1)
    order = name_order.get_canonical_triple_index(torch.arange(len(triples), device=triples.device)).argsort()
    order = order[pair_keys[order].argsort(stable=True)]
    # Assign consecutive triples of that order to consecutive folds.
    return (order.argsort() % _NUM_FOLDS).cpu()


def audit_triples(model: Model, excluded: Sequence[Adjacency]) -> AuditResult:
    """Audits every triple of `model.graph`.

    Args:
        model: A model that retains nothing of a hidden triple (see `Model.get_inductive_component`).
        excluded: Triples that no replacement may produce, in addition to those of the graph.
    """
    triples = model.graph.triples
    score_count = 2 * len(triples) * model.adjacency.num_entities
    if score_count > _SCORES_PER_HOUR:
        log.warning("Auditing ranks every entity for each triple: roughly %d hours", score_count // _SCORES_PER_HOUR)

    folds = _assign_folds(model)
    log_ratios = torch.empty(len(triples))
    evidence_weights = torch.empty(len(triples))
    replaces_head = torch.empty(len(triples), dtype=torch.bool)
    replacements = torch.empty(len(triples), dtype=torch.int64)
    for fold in folds.unique().tolist():
        is_hidden = folds == fold
        edges = add_inverse_triples(triples[is_hidden], model.adjacency.num_relations)
        fold_model = model.mask_triples(is_hidden)
        statistics = _score_hidden_edges(fold_model, edges, model.adjacency, excluded)
        statistics.candidate_log_probability.add_(_correct_for_fold(model, fold_model, edges, statistics.candidate))
        # Reshape to [2, n]: row 0 has the queries for the tails, and row 1 those for the heads.
        statistics = _QueryStatistics(*(field.view(2, -1) for field in statistics))
        log_ratios[is_hidden] = _compute_log_ratios(statistics)
        # Each endpoint that has another triple contributes half of the evidence.
        endpoint_weights = (statistics.entity_degree > 0).float().mean(0)
        evidence_weights[is_hidden] = _compute_relation_weights(statistics) * endpoint_weights
        replaces_head[is_hidden], replacements[is_hidden] = _select_replacements(statistics)
    return AuditResult(_shrink_to_median(log_ratios, evidence_weights), replaces_head, replacements)


def _score_hidden_edges(
    model: Model, edges: Tensor, full_graph: Adjacency, excluded: Sequence[Adjacency]
) -> _QueryStatistics:
    """Scores the queries of hidden edges.

    Args:
        model: The model on the graph without `edges`.
        edges: `[n, 3]` rows of entity, directed relation and target, on the CPU.
        full_graph: The graph with `edges`.
        excluded: Triples that no candidate may produce.

    Returns:
        Tensors of shape `[n]`, in the order of `edges`.
    """
    num_entities = full_graph.num_entities
    allows_self_loops = _find_self_loop_relations(full_graph)

    # Score each distinct query once, grouped by relation. Sorted by query, the edges of query q are the range from
    # `edge_ptr[q]` to `edge_ptr[q + 1]`.
    query_keys, edge_query = (edges[:, 1] * num_entities + edges[:, 0]).unique(return_inverse=True)
    query_relation = (query_keys // num_entities).to(model.device)
    query_entity = (query_keys % num_entities).to(model.device)
    edge_query, edge_order = edge_query.sort(stable=True)
    edge_ptr = torch.searchsorted(edge_query, torch.arange(len(query_keys) + 1)).tolist()

    tile_results = []
    for tile in full_graph.split_into_query_tiles(query_entity):
        entity = query_entity[tile]
        relation = query_relation[tile]
        scores = check_scores(model.compute_scores(entity, relation))  # [queries, entities]
        # Each edge of the tile is the element (row, target) of `scores`.
        tile_edges = slice(edge_ptr[tile.start], edge_ptr[tile.stop])
        row = (edge_query[tile_edges] - tile.start).to(model.device)
        target = edges[edge_order[tile_edges], 2].to(model.device)

        # Normalise over the target and the candidates that are not stored. `mask_scores` sets every stored target to
        # -inf in place, including the hidden ones, so the target's score is read first.
        target_scores = scores[row, target]
        full_graph.get_target_edges(entity, relation).mask_scores(scores)
        others_scores = scores.logsumexp(1)[row]
        log_normalizer = others_scores.logaddexp(target_scores)

        # Find the best candidate that gives neither an excluded triple nor the relation's first self-loop.
        for adjacency in excluded:
            adjacency.get_target_edges(entity, relation).mask_scores(scores)
        self_scores = scores.gather(1, entity[:, None]).where(allows_self_loops[relation, None], -torch.inf)
        candidate_scores, candidates = scores.scatter_(1, entity[:, None], self_scores).max(1)

        # The baseline draws half of its targets by their frequency under the relation, and half uniformly. Each half
        # sums to `triple_counts` over the entities, hence the denominator below.
        target_counts = count_targets(model.adjacency, relation)
        triple_counts = target_counts.sum(1)[row]
        smoothed_counts = target_counts[row, target] + triple_counts / num_entities + _TARGET_PSEUDO_COUNT
        tile_results.append(
            {
                "target_log_probability": target_scores - log_normalizer,
                "others_log_probability": others_scores - log_normalizer,
                "candidate": candidates[row],
                "candidate_log_probability": candidate_scores[row] - log_normalizer,
                "baseline_log_probability": (smoothed_counts / (2 * triple_counts + 1)).log(),
                "relation_triple_count": triple_counts,
            }
        )

    # Join the tiles, and undo the sort by query.
    inverse_order = edge_order.argsort()
    fields = {name: torch.cat([tile[name] for tile in tile_results]).cpu()[inverse_order] for name in tile_results[0]}
    missing = model.missing_link_rates.estimate_rates(edges[:, 0], edges[:, 1])
    return _QueryStatistics(
        **fields,
        missing_log_rate=missing.log_rate,
        stored_target_count=missing.target_count,
        entity_degree=missing.degree,
    )


def _find_self_loop_relations(adjacency: Adjacency) -> Tensor:
    """Returns a mask over the directed relations, true for those that link some entity to itself."""
    head, relation, tail = adjacency.triples.T
    return (relation[head == tail].bincount(minlength=adjacency.num_relations) > 0).repeat(2)


def _correct_for_fold(full_model: Model, fold_model: Model, edges: Tensor, candidates: Tensor) -> Tensor:
    """Returns `[n]` corrections, at most 0, to the log probabilities of `candidates` `[n]` for `edges` `[n, 3]`.

    A candidate whose only triples of the relation are in the hidden fold appears to lack one: a person whose birthplace
    is hidden is a likely head for any other birthplace. The correction is the log ratio of the candidate's rates of
    missing triples with and without the fold.
    """
    num_relations = full_model.adjacency.num_relations
    inverse_relation = (edges[:, 1] + num_relations) % (2 * num_relations)
    with_fold = full_model.missing_link_rates.estimate_rates(candidates, inverse_relation)
    without_fold = fold_model.missing_link_rates.estimate_rates(candidates, inverse_relation)
    is_affected = (without_fold.target_count == 0) & (with_fold.target_count > 0)
    return (with_fold.log_rate - without_fold.log_rate).clamp(max=0) * is_affected


def _compute_log_ratios(statistics: _QueryStatistics) -> Tensor:
    """Returns `[n]` log ratios of model to baseline probability, averaged over the directions of `[2, n]` inputs."""
    # An entity with no other triple gives no evidence. One direction's target is the other's query entity.
    has_entity_evidence = statistics.entity_degree > 0
    has_target_evidence = has_entity_evidence.flip(0)
    # How much more probable the target is for this query than for the relation in general.
    target_term = statistics.target_log_probability - statistics.baseline_log_probability
    # How many targets the query is expected to lack, relative to those that it has.
    entity_term = statistics.missing_log_rate - (statistics.stored_target_count + _QUERY_PSEUDO_COUNT).log()
    return (target_term * has_target_evidence + entity_term * has_entity_evidence).mean(0)


def _compute_relation_weights(statistics: _QueryStatistics) -> Tensor:
    """Returns `[n]` weights in [0, 1) that grow with the number of other triples of each triple's relation."""
    triple_counts = statistics.relation_triple_count[0]
    return triple_counts / (triple_counts + _RELATION_PSEUDO_COUNT)


def _shrink_to_median(log_ratios: Tensor, evidence_weights: Tensor) -> Tensor:
    """Interpolates from the median, at weight 0, to `log_ratios`. The median is over the triples of positive weight."""
    informative = log_ratios[evidence_weights > 0]
    median = informative.median() if len(informative) else log_ratios.new_zeros(())
    return median.lerp(log_ratios, evidence_weights)


def _select_replacements(statistics: _QueryStatistics) -> tuple[Tensor, Tensor]:
    """Chooses at most one replacement per triple from `[2, n]` inputs.

    Returns:
        `[n]` whether the head is replaced, and `[n]` the replacing entity or `_NO_REPLACEMENT`.
    """
    # The likelihood that the triple is correct: the query lacks a target, and it is this one.
    correct = (statistics.missing_log_rate + statistics.target_log_probability).mean(0)
    # The likelihood that one end is corrupted: the query lacks another target, and this one was drawn from the
    # baseline. The prior is 1/2 for a correct triple and 1/4 for each end, hence the log(2).
    corruption = statistics.missing_log_rate + statistics.baseline_log_probability - math.log(2)
    log_normalizer = (corruption + statistics.others_log_probability).logsumexp(0).logaddexp(correct)
    probabilities = (corruption + statistics.candidate_log_probability - log_normalizer).exp()
    # A candidate must also outscore the entity that it replaces.
    probabilities *= statistics.candidate_log_probability > statistics.target_log_probability

    probability, direction = (probabilities * _compute_relation_weights(statistics)).max(0)
    candidate = statistics.candidate.gather(0, direction[None])[0]
    return direction == 1, candidate.where(probability >= _MIN_REPLACEMENT_PROBABILITY, _NO_REPLACEMENT)


def build_audit_rows(model: Model, result: AuditResult, triple_ids: Tensor) -> Iterator[AuditRow]:
    """Yields the row of each triple in `triple_ids`, with names for ids."""
    entity_names = model.graph.entities.names
    named_triples = model.graph.lookup_names(model.graph.triples[triple_ids])
    columns = (column[triple_ids].tolist() for column in result)
    for (head, relation, tail), score, replaces_head, replacement in zip(named_triples, *columns, strict=True):
        if replacement == _NO_REPLACEMENT:
            yield AuditRow(head, relation, tail, score, "", "")
        else:
            yield AuditRow(head, relation, tail, score, "head" if replaces_head else "tail", entity_names[replacement])


def explain_replacements(
    model: Model, result: AuditResult, triple_ids: Tensor, labels: Mapping[str, str]
) -> Iterator[str]:
    """Yields the `because` field of each triple in `triple_ids`: its replacement's attributions, or an empty string."""
    columns = (
        column[triple_ids].tolist() for column in (model.graph.triples, result.replaces_head, result.replacement)
    )
    for (head, relation, tail), replaces_head, replacement in zip(*columns, strict=True):
        if replacement == _NO_REPLACEMENT:
            yield ""
        else:
            query = (tail, relation + model.adjacency.num_relations) if replaces_head else (head, relation)
            yield next(format_explanations(model, Answers(*query, [replacement], []), labels))
