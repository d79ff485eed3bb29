"""Measures how well `audit` detects and repairs injected errors, with the pretrained path model and no training.

2% of the training triples are corrupted: their tail is replaced by that of a random triple of the same relation.
The baselines score each triple by frequency and by one-hop rules, from the graph without the triple's fold.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from common.datasets import PREDICTION_DATASETS, add_data_argument
from common.measurement import time_call
from common.records import Record, record_measurement
from torch import Tensor

import kgfast
from kgfast.data.edges import Adjacency
from kgfast.experiments.datasets import NameRows, read_split
from kgfast.prediction.evaluate import Baselines

ERROR_FRACTION = 0.02
NUM_FOLDS = 20
_QUERIES_PER_CHUNK = 128

OriginalTails = dict[tuple[str, ...], str]  # by corrupted triple


def _inject_errors(triples: NameRows) -> tuple[NameRows, OriginalTails]:
    """Returns the triples with each corrupted one in place of its original, and the original tails."""
    tails_by_relation = defaultdict(list)
    for _, relation, tail in triples:
        tails_by_relation[relation].append(tail)

    rng = random.Random(0)
    true_triples = set(triples)
    original_tails: OriginalTails = {}
    for head, relation, tail in rng.sample(triples, len(triples)):
        if len(original_tails) >= ERROR_FRACTION * len(true_triples):
            break
        corrupted = (head, relation, rng.choice(tails_by_relation[relation]))
        if corrupted not in true_triples:
            original_tails[corrupted] = tail
    replaced_triples = {(head, relation, tail) for (head, relation, _), tail in original_tails.items()}
    return [*(true_triples - replaced_triples), *original_tails], original_tails


def _compute_auc(scores: Tensor, is_error: Tensor) -> float:
    """Returns the probability that a random error scores lower than a random correct triple. A tie counts half."""
    correct_scores = scores[~is_error].sort().values
    error_scores = scores[is_error]
    # For each error, the number of correct triples that score lower, and the number that score no higher.
    lower_counts = torch.searchsorted(correct_scores, error_scores)
    lower_or_equal_counts = torch.searchsorted(correct_scores, error_scores, right=True)
    return 1 - float((lower_counts + lower_or_equal_counts).double().mean()) / 2 / len(correct_scores)


def _compute_baseline_scores(model: kgfast.Predictor, named_triples: NameRows) -> tuple[Tensor, Tensor]:
    """Returns each triple's score by frequency and by one-hop rules, cross-validated over random folds."""
    triples = model._graph.lookup_ids(named_triples)
    folds = torch.randperm(len(triples)) % NUM_FOLDS
    frequency_scores = torch.zeros(len(triples), dtype=torch.float64)
    one_hop_scores = torch.zeros(len(triples), dtype=torch.float64)
    for fold in range(NUM_FOLDS):
        baselines = Baselines(Adjacency(triples[folds != fold], len(model.entities), len(model.relations)))
        for chunk in (folds == fold).nonzero()[:, 0].split(_QUERIES_PER_CHUNK):
            head, relation, tail = triples[chunk].T
            # A baseline scores every entity for each query. Select the column of the triple's tail.
            row = torch.arange(len(chunk))
            frequency_scores[chunk] = baselines.score_by_frequency(head, relation)[row, tail].double()
            one_hop_scores[chunk] = baselines.score_by_one_hop_rules(head, relation)[row, tail].double()
    return frequency_scores, one_hop_scores


def _compute_repair_rate(error_rows: Sequence[Any], original_tails: OriginalTails) -> float:
    """Returns the fraction of `error_rows` whose proposed replacement restores the original tail, or 0 for no rows."""
    repaired_count = sum((row.end, row.replacement) == ("tail", original_tails[row[:3]]) for row in error_rows)
    return repaired_count / max(len(error_rows), 1)


def measure_audit(triples: NameRows) -> Record:
    """In the record, `lowest` refers to the lowest-scoring rows, as many as there are errors."""
    torch.manual_seed(0)
    corrupted_triples, original_tails = _inject_errors(triples)
    model = kgfast.from_triples(corrupted_triples)
    rows, seconds = time_call(model.audit, top=None)
    scores = torch.tensor([row.score for row in rows])
    is_error = torch.tensor([row[:3] in original_tails for row in rows])
    frequency_scores, one_hop_scores = _compute_baseline_scores(model, [row[:3] for row in rows])

    error_count = len(original_tails)
    lowest_errors = [row for row in rows[:error_count] if row[:3] in original_tails]
    replaced_rows = [row for row in rows if row.replacement]
    replaced_errors = [row for row in replaced_rows if row[:3] in original_tails]
    return {
        "seconds": seconds,
        "auc": _compute_auc(scores, is_error),
        "frequency_auc": _compute_auc(frequency_scores, is_error),
        "one_hop_auc": _compute_auc(one_hop_scores, is_error),
        "error_fraction_in_lowest": len(lowest_errors) / error_count,
        "repair_rate_in_lowest": _compute_repair_rate(lowest_errors, original_tails),
        "triple_count": len(rows),
        "error_count": error_count,
        "replacement_count": len(replaced_rows),
        "replacement_count_on_errors": len(replaced_errors),
        "replacement_precision_on_errors": _compute_repair_rate(replaced_errors, original_tails),
        "median_score": {"errors": float(scores[is_error].median()), "others": float(scores[~is_error].median())},
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", choices=PREDICTION_DATASETS)
    add_data_argument(parser)


def run_benchmark(arguments: argparse.Namespace) -> None:
    triples = read_split(PREDICTION_DATASETS[arguments.dataset], arguments.data).train
    record_measurement("prediction", f"audit-{arguments.dataset}", measure_audit, triples)
