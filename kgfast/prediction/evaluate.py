"""Link prediction metrics: the filtered ranks of held-out triples under a model and under three baselines.

A rank is *filtered* if the query's other true answers do not count as candidates. Tied candidates get their mean rank.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgfast import _budgets
from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency, add_inverse_triples, build_incident_adjacency, count_targets
from kgfast.data.knowledge_graph import is_among
from kgfast.data.labels import LabelledTriples
from kgfast.data.lookup import report_unknown_names
from kgfast.data.ranks import compute_rank_metrics, compute_ranks
from kgfast.errors import InputError
from kgfast.io import Rows
from kgfast.ops.reference.relation_lists import Queries
from kgfast.ops.reference.rule_evidence import ONE_STEP_MAX, SIBLING_MAX, SIBLING_MEAN, TWO_STEP_MAX, TWO_STEP_SUM
from kgfast.ops.rule_evidence import compute_rule_evidence, get_evidence_capacity
from kgfast.prediction.classify import ClassifiedTriples, Thresholds, classify_test_triples, report_leaked_triples
from kgfast.prediction.model import Model, Scorer, Validation, check_scores
from kgfast.rules.one_hop_rules import count_one_hop_rules, find_rule_indices
from kgfast.rules.relation_statistics import RelationStatistics
from kgfast.train.task import EpochMetrics

# Limits on validation during training.
_MAX_VALIDATION_SCORES = 1 << 30  # triples times entities, so that a large graph ranks fewer triples
_MIN_RANKED_TRIPLES = 250
_MAX_ENCODED_ENTITIES = 1 << 17  # in a larger graph, a model that encodes its candidates ranks among a sample
_NUM_SAMPLED_CANDIDATES = 1 << 13  # the entities in that sample

# Limits on scoring the validation triples again for a report.
_REPORT_COST_BUDGET = 2_000_000_000  # dot products: roughly a minute on one core
_MIN_REPORT_TRIPLES = 20
_MAX_REPORT_TRIPLES = 50_000

# In the `rules` baseline, these make each tie-breaking term small relative to the term before it.
_CONFIDENCE_SUM_DIVISOR = 2**8
_FREQUENCY_DIVISOR = 2**20

# Maps the entities and relations of Q queries to a `[Q, entities]` score matrix for each of several scoring methods.
_ScoreFunction = Callable[[Tensor, Tensor], Iterable[Tensor]]


def compute_filtered_ranks(
    compute_scores: _ScoreFunction, test_edges: Tensor, known: Adjacency, num_candidates: int
) -> list[Tensor]:
    """Ranks the target of each test edge among the candidates for its query, under each scoring method.

    Args:
        compute_scores: Called once for each tile of queries. The matrices that it gives are overwritten.
        test_edges: `[N, 3]` rows of entity, directed relation and target.
        known: All true triples of those entities, including the test triples.
        num_candidates: The candidates are the entities with ids below this.

    Returns:
        For each scoring method, `[N]` float64 ranks on the CPU, in the order of `test_edges`.
    """
    # Score each distinct query once. The keys sort by relation, for the models that encode the candidates for each.
    query_keys, edge_query = (test_edges[:, 1] * known.num_entities + test_edges[:, 0]).unique(return_inverse=True)
    query_relation = query_keys // known.num_entities
    query_entity = query_keys % known.num_entities

    # `[N, 2]`: the row and the column of each edge in the full `[queries, entities]` score matrix.
    targets = torch.stack([edge_query, test_edges[:, 2]], 1).cpu()
    # The edges of query q are `edge_order[edge_ptr[q] : edge_ptr[q + 1]]`.
    edge_order = targets[:, 0].argsort()
    edge_ptr = torch.searchsorted(targets[edge_order, 0], torch.arange(len(query_keys) + 1)).tolist()

    ranks_by_method: dict[int, Tensor] = defaultdict(lambda: torch.empty(len(test_edges), dtype=torch.float64))
    for tile in known.split_into_query_tiles(query_entity):
        entity = query_entity[tile]
        relation = query_relation[tile]
        known_answers = known.get_target_edges(entity, relation)
        edge_index = edge_order[edge_ptr[tile.start] : edge_ptr[tile.stop]]
        tile_targets = targets[edge_index]
        row, column = (tile_targets - torch.tensor([tile.start, 0])).to(entity.device).T  # relative to the tile

        for method, scores in enumerate(compute_scores(entity, relation)):
            check_scores(scores)
            # Mask all true answers but the targets. `compute_ranks` keeps the targets from outranking each other.
            target_scores = scores[row, column]
            known_answers.mask_scores(scores)
            scores[row, column] = target_scores
            ranks_by_method[method][edge_index] = compute_ranks(
                tile_targets, iter([(tile, scores[:, :num_candidates])])
            )
    return list(ranks_by_method.values())


def summarize_ranks(ranks: Tensor, num_candidates: int) -> dict[str, float]:
    """Returns Hits@k, the MRR and the mean rank. An infinite rank is a miss, and the last rank in the mean rank."""
    mean_rank = float(ranks.clamp(max=num_candidates).mean())
    return compute_rank_metrics(ranks, 0, cutoffs=(1, 3, 10)) | {"mr": mean_rank}


class Baselines:
    """The `frequency` and `one_hop` baselines, which have no weights. Each returns `[queries, entities]` scores."""

    def __init__(self, adjacency: Adjacency) -> None:
        self._adjacency = adjacency
        rules = count_one_hop_rules(adjacency)
        self._rule_keys = rules.key
        # Only the order of the confidences matters, so replace each with its rank, from 1 for the lowest.
        _, confidence_index = (rules.support.double() / rules.body_count).unique(return_inverse=True)
        # A frequency is at most the highest degree, so one rank outweighs any frequency.
        rule_scores = (confidence_index + 1) * (adjacency.degree.max() + 1)
        self._rule_scores = pad(rule_scores, (0, 1)).double()  # the last entry, 0, is for a rule that never holds

    def score_by_frequency(self, entity: Tensor, relation: Tensor) -> Tensor:
        """Scores a candidate by how often it is an answer for the query's relation."""
        return count_targets(self._adjacency, relation)

    def score_by_one_hop_rules(self, entity: Tensor, relation: Tensor) -> Tensor:
        """Scores a candidate by the most confident rule `body(entity, candidate) => relation`, then by frequency."""
        scores = self.score_by_frequency(entity, relation).double()
        # Each edge of a query's entity is a rule body, which predicts the edge's neighbor.
        edges = self._adjacency.get_incident_edges(entity)
        rule_index = find_rule_indices(
            self._rule_keys, relation[edges.row], edges.relation, self._adjacency.num_relations
        )
        flat_scores = scores.view(-1)
        flat_index = edges.row * scores.shape[1] + edges.neighbor
        flat_scores.scatter_reduce_(0, flat_index, flat_scores[flat_index] + self._rule_scores[rule_index], "amax")
        return scores


def _score_by_rules(statistics: RelationStatistics, entity: Tensor, relation: Tensor) -> Tensor:
    """Returns `[queries, entities]` scores of the `rules` baseline: the path model's rule evidence, with no weights.

    Candidates are ordered by their most confident rule, then by the sum of all confidences, and then by frequency.
    """
    adjacency = statistics.adjacency
    scores = count_targets(adjacency, relation).double().div_(_FREQUENCY_DIVISOR * (adjacency.degree.max() + 1))
    element_budget = _budgets.MAX_TILE_ELEMENTS * _budgets.get_device_scale(entity.device)
    chunk_size = max(element_budget // (4 * get_evidence_capacity(adjacency.num_entities)), 1)
    for start in range(0, len(entity), chunk_size):
        chunk = slice(start, start + chunk_size)
        evidence = compute_rule_evidence(
            statistics.lists, statistics.rules, Queries.create_unmasked(entity[chunk], relation[chunk])
        )
        # The evidence is sparse: a row of features for each (query, candidate) pair that some rule reaches.
        flat_index, evidence_row = evidence.list_candidates(adjacency.num_entities)
        features = evidence.evidence_values.flatten(0, 1)[evidence_row].double()
        max_confidence = features[:, [ONE_STEP_MAX, TWO_STEP_MAX, SIBLING_MAX]].amax(1)
        confidence_sum = features[:, [ONE_STEP_MAX, TWO_STEP_SUM, SIBLING_MEAN]].sum(1)
        tie_breaker = confidence_sum / (1 + confidence_sum) / _CONFIDENCE_SUM_DIVISOR
        scores[chunk].view(-1)[flat_index] += max_confidence + tie_breaker
    return scores


class RankingValidation(Validation):
    """Validates by the filtered MRR of the heads and tails of up to `max_triples` validation triples."""

    def __init__(
        self, train_triples: Tensor, valid_triples: Tensor, num_entities: int, num_relations: int, max_triples: int
    ) -> None:
        self.true_triples = valid_triples
        sample_size = min(max_triples, max(_MAX_VALIDATION_SCORES // num_entities, _MIN_RANKED_TRIPLES))
        sample = valid_triples[torch.randperm(len(valid_triples))[:sample_size]]
        self._test_edges = add_inverse_triples(sample, num_relations)
        self._known = build_incident_adjacency(
            self._test_edges[:, 0], (train_triples, valid_triples), num_entities, num_relations
        )
        if num_entities > _MAX_ENCODED_ENTITIES:
            random_entities = torch.randint(num_entities, (_NUM_SAMPLED_CANDIDATES,), device=valid_triples.device)
            self.candidates = torch.cat([self._test_edges[:, 2], random_entities]).unique()

    def __call__(self, scorer: Scorer) -> EpochMetrics:
        if not len(self._test_edges):
            return {}
        (mrr,) = self._compute_mrrs(lambda entity, relation: [scorer.compute_scores(entity, relation)])
        return {"valid_mrr": mrr}

    def evaluate_mixtures(self, first: Scorer, second: Scorer, weights: Sequence[float]) -> list[float]:
        def compute_mixtures(entity: Tensor, relation: Tensor) -> Iterator[Tensor]:
            first_scores = first.compute_scores(entity, relation)
            second_scores = second.compute_scores(entity, relation)
            return (first_scores.lerp(second_scores, weight) for weight in weights)

        return self._compute_mrrs(compute_mixtures) if len(self._test_edges) else []

    def _compute_mrrs(self, compute_scores: _ScoreFunction) -> list[float]:
        ranks_by_method = compute_filtered_ranks(
            compute_scores, self._test_edges, self._known, self._known.num_entities
        )
        return [float(ranks.reciprocal().mean()) for ranks in ranks_by_method]


class RankedTriples(NamedTuple):
    """The result of ranking test triples, with a row for each of `N` queries."""

    test_edges: Tensor  # [N, 3]: entity, directed relation and target, with -1 for an unknown name
    ranks: dict[str, Tensor]  # each [N], under "model" and under the name of each baseline
    group_masks: dict[str, Tensor]  # each [N]
    triple_count: int
    leaked_count: int  # of test triples that are in the model's graph
    num_candidates: int
    true_triples: Tensor  # the test triples whose names are all known

    def compute_metrics(self, mask: Tensor) -> dict[str, Any]:
        """Returns the metrics of the queries in `mask`, which must select at least one."""
        metrics = {name: summarize_ranks(ranks[mask], self.num_candidates) for name, ranks in self.ranks.items()}
        model_metrics = metrics.pop("model")
        unscored_count = int(self.ranks["model"][mask].isinf().sum())
        return {**model_metrics, "queries": int(mask.sum()), "unscored": unscored_count, "baselines": metrics}

    def summarize_metrics(self) -> dict[str, Any]:
        """Returns the result of `Predictor.evaluate`: the overall metrics, and those of each group or None."""
        by_group = {name: self.compute_metrics(mask) if mask.any() else None for name, mask in self.group_masks.items()}
        overall = self.compute_metrics(torch.ones(len(self.test_edges), dtype=torch.bool))
        return {**overall, "triples": self.triple_count, "candidates": self.num_candidates, **by_group}


def lookup_distinct_test_triples(graph: KnowledgeGraph, rows: Rows) -> Tensor:
    """Returns the ids of the distinct `rows`, with -1 for each unknown name, and logs a warning about those."""
    report_unknown_names(graph, rows, graph.lookup_ids(rows.names) < 0, "count as misses")
    return graph.lookup_ids(list(dict.fromkeys(rows.names)))


def rank_test_triples(model: Model, triples: Tensor, other_true_triples: Tensor, candidates: str) -> RankedTriples:
    """Ranks the head and the tail of each test triple, under `model` and under the baselines.

    Args:
        model: The model to evaluate.
        triples: `[T, 3]` test triples. One with an unknown name (id -1) gets infinite ranks.
        other_true_triples: Triples to filter by, in addition to `triples` and those of the graph.
        candidates: `"all"`, or `"trained"` to rank only targets that were seen in training, among such entities.
    """
    graph = model.graph
    num_relations = len(graph.relations)
    num_candidates = model.num_trained_entities if candidates == "trained" else len(graph.entities)
    has_known_names = (triples >= 0).all(1)
    leaked_count = report_leaked_triples(graph, triples)

    # Make `[2 * T, 3]` edges: the tail queries, and then the head queries. An unknown relation keeps its id of -1.
    test_edges = torch.cat([triples, triples.flip(1)])
    test_edges[len(triples) :, 1] += num_relations * (triples[:, 1] >= 0)
    is_scorable = has_known_names.repeat(2)
    endpoints = test_edges[:, ::2]
    # The two columns are the query's entity and its target.
    is_unseen = (endpoints < 0) | (endpoints >= model.num_trained_entities)
    if candidates == "trained":
        has_seen_target = ~is_unseen[:, 1]
        test_edges = test_edges[has_seen_target]
        is_scorable = is_scorable[has_seen_target]
        is_unseen = is_unseen[has_seen_target]
    if not is_scorable.any():
        raise InputError("no test triple that can be scored has a trained entity at either end")

    scorable_edges = test_edges[is_scorable].to(model.device)
    true_triples = (graph.triples, other_true_triples, triples[has_known_names])
    known = build_incident_adjacency(scorable_edges[:, 0], true_triples, len(graph.entities), num_relations)
    scorable_ranks = _rank_with_baselines(model, scorable_edges, known, num_candidates)
    infinite_ranks = torch.full((len(test_edges),), torch.inf, dtype=torch.float64)
    return RankedTriples(
        test_edges=test_edges,
        ranks={name: infinite_ranks.masked_scatter(is_scorable, ranks) for name, ranks in scorable_ranks.items()},
        group_masks={
            "seen": ~is_unseen.any(1),
            "unseen": is_unseen.any(1),
            "unseen_question": is_unseen[:, 0],
            "unseen_answer": is_unseen[:, 1],
        },
        triple_count=len(triples),
        leaked_count=leaked_count,
        num_candidates=num_candidates,
        true_triples=triples[has_known_names],
    )


def _rank_with_baselines(model: Model, test_edges: Tensor, known: Adjacency, num_candidates: int) -> dict[str, Tensor]:
    """Returns the `compute_filtered_ranks` of `test_edges` under `"model"` and under the name of each baseline."""
    baselines = Baselines(model.adjacency)
    methods: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "model": model.compute_scores,
        "frequency": baselines.score_by_frequency,
        "one_hop": baselines.score_by_one_hop_rules,
        "rules": partial(
            model.name_ordered_graph.compute_scores, partial(_score_by_rules, model.name_ordered_graph.statistics)
        ),
    }

    def compute_scores(entity: Tensor, relation: Tensor) -> Iterator[Tensor]:
        return (method(entity, relation) for method in methods.values())

    return dict(zip(methods, compute_filtered_ranks(compute_scores, test_edges, known, num_candidates), strict=True))


class ValidationResult(NamedTuple):
    """The evaluation of a run on its own validation triples."""

    results: RankedTriples | ClassifiedTriples
    graph: KnowledgeGraph  # on which they were scored
    sampled_from: int | None  # the number of validation triples, if only a sample was scored
    were_in_graph: bool  # some had been added to the graph after training, and were hidden again


def evaluate_on_validation(
    model: Model, thresholds: Thresholds | None, validation: LabelledTriples
) -> ValidationResult:
    """Evaluates `model` on its validation triples, or on a fixed sample of them if scoring all would be too slow."""
    total_count = len(validation.labels)
    is_ranked = bool(validation.labels.all())
    order = torch.randperm(total_count, generator=torch.Generator().manual_seed(0))[:_MAX_REPORT_TRIPLES]
    cumulative_costs = model.estimate_cost(validation.triples[order], is_ranked).cumsum(0)
    sample_size = max(int((cumulative_costs <= _REPORT_COST_BUDGET).sum()), _MIN_REPORT_TRIPLES)
    sample = validation.select_triples(order[:sample_size].sort().values)

    true_triples = validation.triples[validation.labels]
    is_validation_triple = is_among(model.graph.triples, true_triples)
    were_in_graph = bool(is_validation_triple.any())
    if were_in_graph:
        model = model.mask_triples(is_validation_triple)

    results: RankedTriples | ClassifiedTriples
    if is_ranked or thresholds is None:
        results = rank_test_triples(model, sample.triples, true_triples, "all")
    else:
        results = classify_test_triples(model, thresholds, sample, removed_triples=true_triples[:0])
    sampled_from = total_count if len(sample.labels) < total_count else None
    return ValidationResult(results, model.graph, sampled_from, were_in_graph)
