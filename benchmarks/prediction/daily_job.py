"""Times `load`, `extend`, `predict` and `explain` on a DAN for FB15K-237, compared with an epoch of its training.

The DAN is trained without 1,000 random entities, whose triples `extend` then adds. Times are medians of nine rounds.
"""

import argparse
import random
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from common.datasets import add_data_argument, collect_entities, partition_triples, write_tsv
from common.measurement import time_call
from common.records import Record, record_measurement

import kgfast
from kgfast.experiments.datasets import FB15K_237, NameRows, read_split

NUM_NEW_ENTITIES = 1000
NUM_EPOCHS = 3
NUM_ROUNDS = 9


def measure_latencies(triples: NameRows, work_directory: Path) -> Record:
    new_entities = set(random.Random(0).sample(sorted(collect_entities(triples)), NUM_NEW_ENTITIES))
    old_triples, new_triples = partition_triples(triples, new_entities)
    new_triples_path = work_directory / "today.tsv"
    run_directory = work_directory / "run"
    write_tsv(new_triples_path, new_triples)
    history = kgfast.fit(old_triples, "dan", epochs=NUM_EPOCHS, out=run_directory).history

    rounds = []
    for round_index in range(NUM_ROUNDS):
        seconds = {}
        model, seconds["load"] = time_call(kgfast.load, run_directory)
        extended, seconds["extend"] = time_call(model.extend, new_triples_path)
        added_entities = set(extended.extension.entities)
        candidates = [triple for triple in new_triples if triple[0] in added_entities]
        first, second = random.Random(round_index).sample(candidates, 2)
        _, seconds["first_predict"] = time_call(extended.predict, head=first[0], relation=first[1])
        _, seconds["predict"] = time_call(extended.predict, head=second[0], relation=second[1])
        _, seconds["explain"] = time_call(extended.explain, second)
        rounds.append(seconds)

    milliseconds = {job: 1000 * statistics.median(seconds[job] for seconds in rounds) for job in rounds[0]}
    milliseconds["epoch"] = 1000 * statistics.median(epoch["seconds"] for epoch in history)
    return {
        "entities_added": len(added_entities),
        "triples_added": extended.extension.triples,
        "milliseconds": milliseconds,
        "extend_to_epoch_ratio": milliseconds["extend"] / milliseconds["epoch"],
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_argument(parser)


def run_benchmark(arguments: argparse.Namespace) -> None:
    triples = read_split(FB15K_237, arguments.data).train
    with TemporaryDirectory() as work_directory:
        record_measurement("prediction", "daily-job", measure_latencies, triples, Path(work_directory))
