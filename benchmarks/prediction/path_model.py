"""Measures the pretrained path model.

untrained     filtered MRR with no training, on GraIL's 12 inductive graphs and on ILPC
speed         on FB15K-237, a command's time to its first answer, and the throughput of `predict`
random-split  the default model and its two components, on a random split of FB15K-237
"""

import argparse
import dataclasses
import random
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from common.datasets import add_data_argument
from common.measurement import CPU, measure_seconds
from common.records import Record, record_measurement

import kgfast
from kgfast.experiments.datasets import FB15K_237, GRAIL, ILPC, open_dataset_files, read_split

GRAIL_SUBSETS = [f"{graph}_v{version}_ind" for graph in ("fb237", "WN18RR", "nell") for version in range(1, 5)]
NUM_QUERIES = 4000
NUM_ROUNDS = 3


def _select_metrics(result: Record) -> dict[str, float]:
    """Returns the model's MRR and Hits@10, and the MRR of the rule baseline, from a result of `evaluate`."""
    return {"mrr": result["mrr"], "hits@10": result["hits@10"], "rules": result["baselines"]["rules"]["mrr"]}


def evaluate_untrained(data_directory: Path) -> Record:
    """GraIL is evaluated on its validation and test triples together, and ILPC on its test triples."""
    record = {}
    for subset in GRAIL_SUBSETS:
        split = read_split(GRAIL, data_directory, subset)
        record[subset] = _select_metrics(kgfast.from_triples(split.train).evaluate(split.valid + split.test))
    metric_names = record[GRAIL_SUBSETS[0]].keys()
    record["GraIL"] = {name: statistics.mean(record[subset][name] for subset in GRAIL_SUBSETS) for name in metric_names}
    for subset in ("small", "large"):
        split = read_split(ILPC, data_directory, subset)
        result = kgfast.from_triples(split.train).evaluate(split.test, known=split.valid)
        record[f"ILPC {subset}"] = _select_metrics(result)
    return record


def _time_predict_command(data_directory: Path, head: str, relation: str) -> float:
    """Returns the median duration of `kgfast predict` for one query, on FB15K-237's file of training triples."""
    with open_dataset_files(FB15K_237, data_directory) as files:
        command = [sys.executable, "-P", "-m", "kgfast", "predict", files["train"]]
        command += ["--head", head, "--relation", relation]
        run_command = partial(subprocess.run, command, check=True, capture_output=True)
        return statistics.median(measure_seconds(run_command, CPU) for _ in range(NUM_ROUNDS))


def measure_speed(data_directory: Path) -> Record:
    """The queries come from random test triples, and ask alternately for the head and for the tail."""
    split = read_split(FB15K_237, data_directory)
    model = kgfast.from_triples(split.train)
    known_entities = set(model.entities)
    scorable_triples = [triple for triple in split.test if known_entities.issuperset(triple[::2])]
    triples = random.Random(0).sample(scorable_triples, NUM_QUERIES)
    queries = [
        (head, relation, "?") if index % 2 else ("?", relation, tail)
        for index, (head, relation, tail) in enumerate(triples)
    ]
    first_answer_seconds = _time_predict_command(data_directory, *triples[0][:2])

    model.predict(queries=queries[:1])  # counts the graph's rules, which the timed calls must not include
    durations: dict[str, list[float]] = {"native": [], "reference": []}
    top_triples = {}
    for _ in range(NUM_ROUNDS):
        for backend, seconds in durations.items():
            with kgfast.use_backend(backend):
                start = time.perf_counter()
                top_triples[backend] = [row[:3] for row in model.predict(queries=queries, top=1)]
                seconds.append(time.perf_counter() - start)

    native_seconds = statistics.median(durations["native"])
    top_pairs = zip(top_triples["native"], top_triples["reference"], strict=True)
    return {
        "first_answer_seconds": first_answer_seconds,
        "queries_per_second": NUM_QUERIES / native_seconds,
        "speed_up_over_reference": statistics.median(durations["reference"]) / native_seconds,
        "top_1_agreement": statistics.mean(native == reference for native, reference in top_pairs),
    }


def evaluate_random_split(data_directory: Path) -> Record:
    """Shuffles FB15K-237's triples into splits of the original sizes.

    Unlike in the original split, a training triple may then link the two entities of a held-out triple.
    """
    split = read_split(FB15K_237, data_directory)
    triples = sorted(split.train + split.valid + split.test)
    random.Random(0).shuffle(triples)
    test_start = len(split.valid)
    train_start = test_start + len(split.test)
    model = kgfast.fit(triples[train_start:], valid=triples[:test_start], progress=True)

    predictors = {
        "dan": dataclasses.replace(model, _model=model._model.dan),
        "paths": dataclasses.replace(model, _model=model._model.paths),
        "auto": model,
    }
    record = {"mix": model.mix}
    for name, predictor in predictors.items():
        record[name] = _select_metrics(predictor.evaluate(triples[test_start:train_start]))
    return record


MEASUREMENTS = {"untrained": evaluate_untrained, "speed": measure_speed, "random-split": evaluate_random_split}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("measurement", choices=MEASUREMENTS)
    add_data_argument(parser)


def run_benchmark(arguments: argparse.Namespace) -> None:
    measure = MEASUREMENTS[arguments.measurement]
    record_measurement("prediction", f"paths-{arguments.measurement}", measure, arguments.data)
