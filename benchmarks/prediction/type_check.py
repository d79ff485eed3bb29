"""Measures how often `classify` accepts ill-typed triples, and true triples of the same relation, on FB15K-237.

An ill-typed triple gives the most frequent profession to a film, a location or a school. The thresholds are those that
the model chose in training.
"""

import argparse
from collections import Counter

import torch
from common.datasets import add_data_argument
from common.records import Record, record_measurement

import kgfast
from kgfast.experiments.datasets import FB15K_237, NameRows, PredictionSplit, read_split

PROFESSION = "/people/person/profession"
# The prefix of a relation's name gives the type of its head.
PERSON_PREFIX = "/people/person/"
NON_PERSON_PREFIXES = ("/film/film/", "/location/", "/education/educational_institution/")
NUM_EPOCHS = 3


def _build_ill_typed_triples(train: NameRows) -> NameRows:
    profession_counts = Counter(tail for _, relation, tail in train if relation == PROFESSION)
    profession, _ = profession_counts.most_common(1)[0]
    people = {head for head, relation, _ in train if relation.startswith(PERSON_PREFIX)}
    non_people = {head for head, relation, _ in train if relation.startswith(NON_PERSON_PREFIXES)} - people
    return [(head, PROFESSION, profession) for head in sorted(non_people)]


def _compute_acceptance_rate(model: kgfast.Predictor, triples: NameRows) -> float:
    return sum(row.label for row in model.classify(triples)) / len(triples)


def measure_acceptance_rates(split: PredictionSplit) -> Record:
    torch.manual_seed(0)
    ill_typed_triples = _build_ill_typed_triples(split.train)
    true_triples = [triple for triple in split.test if triple[1] == PROFESSION]
    record: Record = {"ill_typed_count": len(ill_typed_triples)}
    for model_name in ("dan", "auto"):
        model = kgfast.fit(split.train, model_name, task="classification", epochs=NUM_EPOCHS)
        record[model_name] = {
            "ill_typed_accepted": _compute_acceptance_rate(model, ill_typed_triples),
            "true_accepted": _compute_acceptance_rate(model, true_triples),
        }
    return record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_argument(parser)


def run_benchmark(arguments: argparse.Namespace) -> None:
    split = read_split(FB15K_237, arguments.data)
    record_measurement("prediction", "type-check-fb15k-237", measure_acceptance_rates, split)
