"""Compares three ways to add 5% new entities to the default model, by test MRR and training time.

extended      `extend` on a model that was trained without those entities
warm_start    training that starts from the extended model (`--from`)
from_scratch  training on all triples
"""

import argparse
import random

import torch
from common.datasets import PREDICTION_DATASETS, add_data_argument, collect_entities, partition_triples
from common.measurement import time_call
from common.records import Record, record_measurement

import kgfast
from kgfast.experiments.datasets import PredictionSplit, read_split

NEW_ENTITY_FRACTION = 0.05


def compare_updates(split: PredictionSplit) -> Record:
    torch.manual_seed(0)
    entities = sorted(collect_entities(split.train))
    new_entities = set(random.Random(0).sample(entities, round(NEW_ENTITY_FRACTION * len(entities))))
    old_triples, new_triples = partition_triples(split.train, new_entities)
    extended = kgfast.fit(old_triples).extend(new_triples)
    timed_models = {
        "extended": (extended, 0),
        "warm_start": time_call(kgfast.fit, start=extended),
        "from_scratch": time_call(kgfast.fit, split.train),
    }
    record = {}
    for name, (model, seconds) in timed_models.items():
        mrr = model.evaluate(split.test, known=split.valid)["mrr"]
        record[name] = {"seconds": seconds, "epochs": len(model.history), "mrr": mrr}
    return record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", choices=PREDICTION_DATASETS)
    add_data_argument(parser)


def run_benchmark(arguments: argparse.Namespace) -> None:
    split = read_split(PREDICTION_DATASETS[arguments.dataset], arguments.data)
    record_measurement("prediction", f"warm-start-{arguments.dataset}", compare_updates, split)
