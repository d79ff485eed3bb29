"""Triple classification: fits thresholds to labelled triples, labels other triples, and measures the accuracy."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency, add_inverse_triples
from kgfast.data.knowledge_graph import deduplicate_triples, is_among
from kgfast.data.labels import LabelledTriples, parse_labels, require_both_labels
from kgfast.data.lookup import lookup_labelled_triples, report_unknown_names
from kgfast.data.removal import drop_unknown_rows
from kgfast.data.splits import MAX_VALIDATION_TRIPLES
from kgfast.errors import log
from kgfast.io import Rows
from kgfast.prediction.answers import find_top_answers, sample_within_budget
from kgfast.prediction.model import Model, Scorer, Validation, check_scores
from kgfast.train.task import EpochMetrics

_MIN_EXAMPLES_PER_LABEL = 5  # for a relation to get its own threshold
_MAX_VALIDATION_EXAMPLES = 2 * MAX_VALIDATION_TRIPLES
_HARD_NEGATIVES_PER_POSITIVE = 0.15
_MAX_HIDDEN_FRACTION = 0.05  # of the graph's triples, per fold

# The grid that is searched for the threshold on type scores, and the accuracy that this threshold may cost.
_MAX_TYPE_THRESHOLD = -2.5
_MIN_TYPE_THRESHOLD = -12.0
_TYPE_THRESHOLD_STEP = 0.25
_MAX_ACCURACY_LOSS = 0.001

# The `note` for each column of `_find_unscorable_triples`.
_UNSCORABLE_NOTES = ("the head has no usable neighbour", "the relation is unknown", "the tail has no usable neighbour")


def find_best_threshold(scores: Tensor, labels: Tensor) -> Tensor:
    """Returns the scalar threshold for which `scores >= threshold` agrees with the most `labels`.

    It is midway between two consecutive scores. If several such gaps are equally accurate, it is in the middle one.
    """
    # D distinct scores leave D + 1 gaps. Gap g lies between `gap_bounds[g]` and `gap_bounds[g + 1]`.
    distinct_scores, score_index = scores.unique(return_inverse=True)
    gap_bounds = torch.cat([distinct_scores[:1] - 1, distinct_scores, distinct_scores[-1:] + 1])

    # Raising the threshold past a score classifies its false examples correctly (+1), and its true ones wrongly (-1).
    changes = torch.zeros(len(distinct_scores) + 1, dtype=torch.int64)
    changes.index_add_(0, score_index + 1, 1 - 2 * labels.long())
    gains = changes.cumsum(0)  # [D + 1]: correct examples, relative to the lowest gap

    best_gaps = (gains == gains.max()).nonzero()[:, 0]
    gap = best_gaps[len(best_gaps) // 2]
    lower = gap_bounds[gap]
    upper = gap_bounds[gap + 1]
    # Between adjacent floats, the midpoint may round down to `lower`, which must stay below the threshold.
    return torch.maximum((lower + upper) / 2, lower.nextafter(upper))


class Thresholds(NamedTuple):
    """A triple is labelled true if its score is at least its relation's `cut` and its type score at least `least_fit`.

    The model's score compares only the answers to one query, so it can be high for an entity of the wrong type. The
    type score (see `_compute_type_scores`) rejects those. The field names are keys of saved runs.
    """

    cut: Tensor  # [relations], on the CPU: the score thresholds
    guess: Tensor  # [relations]: the majority label, for a triple that cannot be scored
    least_fit: Tensor | None = None  # scalar: the type score threshold. Optional; the `paper` recipes have none.

    @classmethod
    def fit(cls, scores: Tensor, relation: Tensor, labels: Tensor, num_relations: int) -> "Thresholds":
        """Fits `cut` and `guess` to `[N]` examples. A relation with too few gets the values for all N together."""
        example_counts = relation.bincount(minlength=num_relations)
        true_counts = relation[labels].bincount(minlength=num_relations)
        thresholds = find_best_threshold(scores, labels).repeat(num_relations)
        majority_labels = (2 * true_counts.sum() >= example_counts.sum()).repeat(num_relations)

        examples_by_relation = relation.argsort(stable=True).split(example_counts.tolist())
        has_enough_examples = torch.minimum(true_counts, example_counts - true_counts) >= _MIN_EXAMPLES_PER_LABEL
        for relation_id in has_enough_examples.nonzero()[:, 0].tolist():
            index = examples_by_relation[relation_id]
            thresholds[relation_id] = find_best_threshold(scores[index], labels[index])
            majority_labels[relation_id] = 2 * true_counts[relation_id] >= example_counts[relation_id]
        return cls(thresholds, majority_labels)

    @classmethod
    def fit_with_types(
        cls, examples: LabelledTriples, scores: Tensor, type_scores: Tensor, num_relations: int
    ) -> "Thresholds":
        """Like `fit`, and sets `least_fit` to the highest grid value that costs at most `_MAX_ACCURACY_LOSS`."""
        triples, labels = require_both_labels(examples)
        thresholds = cls.fit(scores, triples[:, 1], labels, num_relations)
        is_accepted = scores >= thresholds.cut[triples[:, 1]]

        grid = torch.arange(_MAX_TYPE_THRESHOLD, _MIN_TYPE_THRESHOLD, -_TYPE_THRESHOLD_STEP)
        is_rejected = type_scores[is_accepted] < grid[:, None]  # [grid values, accepted examples]
        # Rejecting a true example adds an error (+1), and rejecting a false one removes an error (-1).
        added_errors = (is_rejected * (2 * labels[is_accepted].long() - 1)).sum(1)
        is_within_limit = added_errors <= _MAX_ACCURACY_LOSS * len(labels)
        return thresholds._replace(least_fit=grid.where(is_within_limit, -torch.inf).max())

    def adapt_to_recipe(self, recipe_name: str) -> "Thresholds":
        """Drops the type score threshold for the `paper` recipes, because the papers use the model's score alone."""
        return Thresholds(self.cut, self.guess) if recipe_name == "paper" else self

    def pad_relations(self, num_relations: int) -> "Thresholds":
        """Returns thresholds for `num_relations` relations. An added relation gets the medians of the existing ones."""
        num_added = num_relations - len(self.cut)
        if not num_added:
            return self

        def append_median(values: Tensor) -> Tensor:
            median = values.float().median().to(values.dtype)
            return torch.cat([values, median.repeat(num_added)])

        return self._replace(cut=append_median(self.cut), guess=append_median(self.guess))


def _score_triples(scorer: Scorer, triples: Tensor) -> Tensor:
    """Returns `[N]` finite scores on the CPU, which are comparable between the triples of one relation."""
    if not len(triples):
        return torch.zeros(0)
    scores = scorer.score_triples(triples.to(scorer.adjacency.triples.device))
    return check_scores(scores[None])[0].cpu()


def _compute_type_scores(scorer: Scorer, triples: Tensor) -> Tensor:
    """Returns `[N]` type scores: for each triple, the lower of its head's and its tail's.

    An entity that already has the relation scores 0. Any other is compared, by the relations that it does have, with
    the entities that have this one. A person as the tail of `based_in` scores far below 0.
    """
    if not len(triples):
        return torch.zeros(0)
    entity, relation, _ = add_inverse_triples(triples, scorer.adjacency.num_relations).T
    return scorer.missing_link_rates.estimate_rates(entity, relation).type_fit.view(2, -1).amin(0)


def _find_unscorable_triples(model: Model, triples: Tensor) -> Tensor:
    """Returns an `[N, 3]` mask of the unknown names (id -1), and of the entities with no edge that `model` can use."""
    is_unscorable = triples < 0
    endpoints = triples[:, ::2].clamp(min=0).to(model.device)
    is_unscorable[:, ::2] |= ~model.has_neighbors(endpoints).cpu()
    return is_unscorable


class ClassificationValidation(Validation):
    """Validates by accuracy, under thresholds that are fitted to the validation triples themselves."""

    def __init__(self, examples: LabelledTriples, device: torch.device) -> None:
        self.true_triples = examples.triples[examples.labels].to(device)
        self._examples = examples.select_triples(torch.randperm(len(examples.labels))[:_MAX_VALIDATION_EXAMPLES])

    def __call__(self, scorer: Scorer) -> EpochMetrics:
        scores = _score_triples(scorer, self._examples.triples)
        return {"valid_accuracy": self._compute_accuracy(scores, scorer.adjacency.num_relations)}

    def evaluate_mixtures(self, first: Scorer, second: Scorer, weights: Sequence[float]) -> list[float]:
        first_scores = _score_triples(first, self._examples.triples)
        second_scores = _score_triples(second, self._examples.triples)
        num_relations = first.adjacency.num_relations
        return [self._compute_accuracy(first_scores.lerp(second_scores, weight), num_relations) for weight in weights]

    def _compute_accuracy(self, scores: Tensor, num_relations: int) -> float:
        triples, labels = self._examples
        relation = triples[:, 1]
        thresholds = Thresholds.fit(scores, relation, labels, num_relations)
        predicted_labels = scores >= thresholds.cut[relation]
        return float((predicted_labels == labels).double().mean())


def fit_thresholds(scorer: Scorer, examples: LabelledTriples) -> Thresholds:
    """Fits thresholds to `examples`, none of which is in the graph of `scorer`."""
    scores = _score_triples(scorer, examples.triples)
    type_scores = _compute_type_scores(scorer, examples.triples)
    return Thresholds.fit_with_types(examples, scores, type_scores, scorer.adjacency.num_relations)


def add_hard_negatives(scorer: Scorer, examples: LabelledTriples) -> LabelledTriples:
    """Appends hard negatives: some true triples, with the head or the tail replaced by the top wrong answer."""
    adjacency = scorer.adjacency
    true_triples = examples.triples[examples.labels]
    num_negatives = math.ceil(_HARD_NEGATIVES_PER_POSITIVE * len(true_triples))
    sampled_triples = true_triples[torch.randperm(len(true_triples))[:num_negatives]]
    source_triples = sample_within_budget(scorer, sampled_triples).triples

    # Of n triples in both directions, row i queries the tail of triple i, and row n + i its head.
    count = len(source_triples)
    replaces_head = torch.rand(count) < 0.5
    queries = add_inverse_triples(source_triples, adjacency.num_relations)[
        torch.arange(count) + count * replaces_head, :2
    ]
    true_edges = Adjacency(true_triples.to(adjacency.degree.device), adjacency.num_entities, adjacency.num_relations)
    top_answers = find_top_answers(scorer, queries, 1, [true_edges])

    replaced_column = torch.where(replaces_head, 0, 2)
    corrupted_triples = source_triples.scatter(1, replaced_column[:, None], top_answers.candidates)
    negatives = corrupted_triples[top_answers.scores[:, 0].isfinite()]  # a query may have no wrong answer
    return LabelledTriples(torch.cat([examples.triples, negatives]), pad(examples.labels, (0, len(negatives))))


def fit_thresholds_to_rows(model: Model, rows: Rows) -> Thresholds:
    """Fits thresholds to the labelled triples in `rows`.

    A triple of the graph supports itself, so its score would make the thresholds too high for new triples. Such
    triples are hidden from the model while they are scored, one fold at a time.
    """
    graph = model.graph
    examples = lookup_labelled_triples(graph, rows, parse_labels(rows))
    num_in_graph = int(is_among(examples.triples, graph.triples).sum())
    num_folds = math.ceil(num_in_graph / max(_MAX_HIDDEN_FRACTION * len(graph.triples), 1))
    # The answers to one query compete, so they get the same fold. `examples` is sorted, which makes them consecutive.
    _, query_index = examples.triples[:, :2].unique_consecutive(dim=0, return_inverse=True)
    folds = query_index % max(num_folds, 1)

    scores = torch.zeros(len(folds))
    type_scores = torch.zeros(len(folds))
    is_scored = torch.zeros(len(folds), dtype=torch.bool)
    for fold in folds.unique().tolist():
        index = (folds == fold).nonzero()[:, 0]
        fold_model = model.mask_triples(is_among(graph.triples, examples.triples[index])) if num_in_graph else model
        index = index[~_find_unscorable_triples(fold_model, examples.triples[index]).any(1)]
        scores[index] = _score_triples(fold_model, examples.triples[index])
        type_scores[index] = _compute_type_scores(fold_model, examples.triples[index])
        is_scored[index] = True

    num_unscored = int((~is_scored).sum())
    if num_unscored:
        log.warning("%d labelled triples have an entity with no usable neighbour, and are left out", num_unscored)
    scored_examples = examples.select_triples(is_scored)
    return Thresholds.fit_with_types(scored_examples, scores[is_scored], type_scores[is_scored], len(graph.relations))


class _Decisions(NamedTuple):
    """CPU tensors with a row for each of `N` classified triples."""

    is_unscorable: Tensor  # [N, 3], from `_find_unscorable_triples`
    margin: Tensor  # [N]: the score minus the threshold, or 0 if the triple was not scored
    label: Tensor  # [N]
    is_removed: Tensor  # [N]


def _decide_labels(model: Model, thresholds: Thresholds, triples: Tensor, removed_triples: Tensor) -> _Decisions:
    """Classifies `triples` `[N, 3]`, in which -1 is an unknown name. Those in `removed_triples` are false."""
    is_unscorable = _find_unscorable_triples(model, triples)
    has_known_names = (triples >= 0).all(1)
    is_removed = is_among(triples.clamp(min=0), removed_triples) & has_known_names
    is_scored = ~is_unscorable.any(1) & ~is_removed

    # Score the triples sorted and deduplicated, so that not even rounding depends on the order of the rows.
    unique_triples, inverse_index = triples[is_scored].unique(dim=0, return_inverse=True)
    unique_margins = _score_triples(model, unique_triples) - thresholds.cut[unique_triples[:, 1]]
    if thresholds.least_fit is not None:
        # A triple that fails the type check gets the lower of its two margins, which is negative.
        type_margins = _compute_type_scores(model, unique_triples) - thresholds.least_fit
        unique_margins = unique_margins.where(type_margins >= 0, unique_margins.minimum(type_margins))
    margins = torch.zeros(len(triples))
    margins[is_scored] = unique_margins[inverse_index]

    # An unknown name may be a typo, so it gets false rather than the majority label.
    default_labels = thresholds.guess[triples[:, 1]] & has_known_names & ~is_removed
    return _Decisions(is_unscorable, margins, torch.where(is_scored, margins >= 0, default_labels), is_removed)


def _lookup_triples(graph: KnowledgeGraph, rows: Rows) -> Tensor:
    """Returns the `[N, 3]` ids of `rows`, with -1 for each unknown name, and logs a warning about those."""
    triples = graph.lookup_ids(rows.names)
    report_unknown_names(graph, rows, triples < 0, "are guessed to be false", fatal=False)
    return triples


class ClassificationRow(NamedTuple):
    """One row of `Predictor.classify`. `note` is empty unless the triple was not scored."""

    head: str
    relation: str
    tail: str
    score: float
    label: int
    note: str


def build_classification_rows(
    model: Model, thresholds: Thresholds, rows: Rows, removed_triples: Tensor
) -> Iterator[ClassificationRow]:
    """Yields the classification of each of `rows`, in order."""
    decisions = _decide_labels(model, thresholds, _lookup_triples(model.graph, rows), removed_triples)
    columns = (column.tolist() for column in decisions)
    for names, is_unscorable, margin, label, is_removed in zip(rows.names, *columns, strict=True):
        yield ClassificationRow(
            names[0], names[1], names[2], margin, int(label), _format_note(is_unscorable, is_removed)
        )


def _format_note(is_unscorable: list[bool], is_removed: bool) -> str:
    if is_removed:
        return "it was removed"
    causes = [note for note, applies in zip(_UNSCORABLE_NOTES, is_unscorable, strict=True) if applies]
    return f"guess: {'; '.join(causes)}" if causes else ""


class ClassifiedTriples(NamedTuple):
    """The result of classifying `N` labelled test triples."""

    triples: Tensor  # [N, 3], with -1 for an unknown name
    true_labels: Tensor  # [N]
    predicted_labels: Tensor  # [N]
    is_unscorable: Tensor  # [N]
    group_masks: dict[str, Tensor]  # each [N]
    leaked_count: int  # of test triples that are in the model's graph

    @property
    def true_triples(self) -> Tensor:
        """The distinct true triples whose names are all known."""
        return deduplicate_triples(drop_unknown_rows(self.triples[self.true_labels]))

    def compute_metrics(self, mask: Tensor) -> dict[str, Any]:
        """Returns the metrics of the triples in `mask`, which must select at least one."""
        true_labels = self.true_labels[mask]
        predicted_labels = self.predicted_labels[mask]
        true_count = int(true_labels.sum())
        return {
            "accuracy": _compute_fraction(predicted_labels == true_labels),
            "precision": _compute_fraction(true_labels[predicted_labels]),
            "recall": _compute_fraction(predicted_labels[true_labels]),
            "majority": max(true_count, len(true_labels) - true_count) / len(true_labels),
            "triples": len(true_labels),
            "guessed": int(self.is_unscorable[mask].sum()),
        }

    def summarize_metrics(self) -> dict[str, Any]:
        """Returns the result of `Predictor.evaluate`: the overall metrics, and those of each group or None."""
        by_group = {name: self.compute_metrics(mask) if mask.any() else None for name, mask in self.group_masks.items()}
        return self.compute_metrics(torch.ones_like(self.true_labels)) | by_group


def _compute_fraction(mask: Tensor) -> float | None:
    """Returns the fraction of `mask` that is true, or None if it is empty."""
    return int(mask.sum()) / len(mask) if len(mask) else None


def lookup_labelled_test_triples(graph: KnowledgeGraph, rows: Rows) -> LabelledTriples:
    """Returns the ids and labels of `rows`, with -1 for each unknown name, and logs a warning about those."""
    labels = parse_labels(rows)
    return LabelledTriples(_lookup_triples(graph, rows), labels)


def report_leaked_triples(graph: KnowledgeGraph, test_triples: Tensor) -> int:
    """Returns how many of `test_triples` are in `graph`, and logs a warning if any is. An id may be -1."""
    leaked_count = int(is_among(drop_unknown_rows(test_triples), graph.triples).sum())
    if leaked_count:
        message = "%d of the %d test triples are in the model's graph, which inflates the metrics"
        log.warning(message, leaked_count, len(test_triples))
    return leaked_count


def classify_test_triples(
    model: Model, thresholds: Thresholds, examples: LabelledTriples, removed_triples: Tensor
) -> ClassifiedTriples:
    """Classifies test triples, and groups them by whether both of their entities were seen in training."""
    triples, true_labels = examples
    decisions = _decide_labels(model, thresholds, triples, removed_triples)
    endpoints = triples[:, ::2]
    is_seen = ((endpoints >= 0) & (endpoints < model.num_trained_entities)).all(1)
    return ClassifiedTriples(
        triples=triples,
        true_labels=true_labels,
        predicted_labels=decisions.label,
        is_unscorable=decisions.is_unscorable.any(1),
        group_masks={"seen": is_seen, "unseen": ~is_seen},
        leaked_count=report_leaked_triples(model.graph, triples),
    )
