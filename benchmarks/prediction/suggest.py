"""Measures the precision of the default model's top 1,000 suggestions. The validation and test triples are correct.

The baseline ranks triples by their raw, uncalibrated scores. It scores a random fraction of all queries, and its
precision is that of the same fraction of 1,000 triples.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from common.datasets import PREDICTION_DATASETS, add_data_argument
from common.measurement import time_call
from common.records import Record, record_measurement

import kgfast
from kgfast.experiments.datasets import PredictionSplit, read_split

TOP_COUNT = 1000
MAX_RAW_QUERIES = 350_000  # in expectation


def _compute_precision(rows: Sequence[Any], top_count: int, split: PredictionSplit) -> dict[str, float]:
    """Returns the precision of the first `top_count` rows, and of the first ones whose entities no triple links."""
    held_out_triples = {*split.valid, *split.test}
    linked_pairs = {frozenset(triple[::2]) for triple in split.train}
    unlinked_rows = [row for row in rows if frozenset((row.head, row.tail)) not in linked_pairs]
    selections = {"all_pairs": rows[:top_count], "unlinked_pairs": unlinked_rows[:top_count]}
    return {
        name: sum(row[:3] in held_out_triples for row in selected) / len(selected)
        for name, selected in selections.items()
    }


def measure_suggestions(split: PredictionSplit, run_directory: Path | None) -> Record:
    torch.manual_seed(0)
    model = kgfast.load(run_directory) if run_directory else kgfast.fit(split.train)
    suggestions, seconds = time_call(model.suggest, top=10 * TOP_COUNT)

    rng = random.Random(0)
    query_fraction = min(MAX_RAW_QUERIES / len(model.entities) / len(model.relations), 1)
    queries = [
        (head, relation, "?")
        for head in model.entities
        for relation in model.relations
        if rng.random() < query_fraction
    ]
    raw_rows = sorted(model.predict(queries=queries, top=3, raw=True), key=lambda row: -row.score)
    return {
        "seconds": seconds,
        "precision": _compute_precision(suggestions, TOP_COUNT, split),
        "mean_score": sum(row.score for row in suggestions[:TOP_COUNT]) / TOP_COUNT,
        "raw_precision": _compute_precision(raw_rows, round(query_fraction * TOP_COUNT), split),
        "raw_query_fraction": query_fraction,
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", choices=PREDICTION_DATASETS)
    add_data_argument(parser)
    parser.add_argument(
        "run", type=Path, nargs="?", help="skips training: a saved default model, trained on the training triples only"
    )


def run_benchmark(arguments: argparse.Namespace) -> None:
    split = read_split(PREDICTION_DATASETS[arguments.dataset], arguments.data)
    record_measurement("prediction", f"suggest-{arguments.dataset}", measure_suggestions, split, arguments.run)
