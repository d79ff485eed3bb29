"""Runs the link prediction commands on generated power-law graphs, and records their time and peak memory.

small    every job, on 2 million triples
large    every job, on 20 million triples
sharded  training on 20 million triples, with four workers
workers  training on 1 million triples, in one process and with two and four workers
unseen   the MRR of new entities after mini-batch training, on FB15K-237 (requires the data directory)
"""

import argparse
import resource
import sys
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common.datasets import shuffle_rows
from common.measurement import CPU, get_peak_gigabytes, time_call
from common.records import Record, record_measurement

import kgfast
from kgfast.data.edges import add_inverse_triples
from kgfast.experiments.datasets import FB15K_237, open_dataset_files
from kgfast.prediction import audit
from kgfast.prediction.models import load_pretrained_model
from scale.power_law import TRIPLES_PER_ENTITY, generate_triples, write_triples
from scale.processes import call_in_subprocess, measure_command

NUM_NEW_ENTITIES = 1000
NUM_TEST_TRIPLES = 500  # among the old entities, and as many again with a new entity
NUM_TIMED_QUERIES = 300
NUM_AUDITED_TRIPLES = 256
TRAIN_COMMAND = "train kg.tsv --model dan --dim 64 --epochs 1"


def _write_inputs(min_entities: int) -> None:
    """Writes kg.tsv, with at least `min_entities` entities; today.tsv, with the new entities' triples; and test.tsv."""
    # The margins make up for the entities and triples that are held out of kg.tsv.
    num_entities = min_entities + 2 * NUM_NEW_ENTITIES
    triples = generate_triples(num_entities, TRIPLES_PER_ENTITY * (num_entities + 5 * NUM_NEW_ENTITIES))
    is_new = (triples[:, ::2] < NUM_NEW_ENTITIES).any(1)
    old_triples = triples[~is_new]
    new_triples = triples[is_new]
    write_triples(Path("kg.tsv"), old_triples[NUM_TEST_TRIPLES:])
    write_triples(Path("today.tsv"), new_triples[NUM_TEST_TRIPLES:])
    write_triples(Path("test.tsv"), np.concatenate([old_triples[:NUM_TEST_TRIPLES], new_triples[:NUM_TEST_TRIPLES]]))


def _describe_run(run_directory: str) -> Record:
    model = kgfast.load(run_directory)
    saved_gb = sum(path.stat().st_size for path in Path(run_directory).iterdir()) / 1e9
    return {"model": repr(model), "settings": vars(model.recipe), "history": model.history, "saved_gb": saved_gb}


def _measure_loaded_model() -> Record:
    """On a loaded model, times `predict` for one query at a time, then `extend`, and then a save to the same run."""
    run_directory = Path("run")
    model = kgfast.load(run_directory)
    predict_seconds = []
    for index, line in enumerate(Path("test.tsv").read_text().splitlines()[:NUM_TIMED_QUERIES]):
        head, relation, tail = line.split()
        query_entity = {"tail": tail} if index % 2 else {"head": head}
        _, seconds = time_call(model.predict, **query_entity, relation=relation)
        predict_seconds.append(seconds)
    # The first call is excluded, because it also sorts the edges.
    median, p90, maximum = np.percentile(predict_seconds[1:], (50, 90, 100)).tolist()

    extended, extend_seconds = time_call(model.extend, "today.tsv")
    old_files = set(run_directory.iterdir())
    _, save_seconds = time_call(extended.save, run_directory, overwrite=True)
    new_files = set(run_directory.iterdir()) - old_files
    return {
        "predict_seconds": {"median": median, "p90": p90, "max": maximum},
        "extend_seconds": extend_seconds,
        "save_seconds": save_seconds,
        "written_mb": sum(path.stat().st_size for path in new_files) / 1e6,
    }


@torch.no_grad()
def _estimate_audit() -> Record:
    """Extrapolates the time of `audit`, which would take hours or days, from a sample of one fold's triples."""
    model = load_pretrained_model(kgfast.load("run")._graph, CPU)
    triples = model.graph.triples
    is_hidden = audit._assign_folds(model) == 0
    sampled_triples = triples[is_hidden & (triples[:, 1] == 0)][: NUM_AUDITED_TRIPLES + 1]
    # [2, triples, 3]: the query for each triple's tail, and the query for its head.
    edges = add_inverse_triples(sampled_triples, model.adjacency.num_relations).view(2, -1, 3)
    fold_model = model.mask_triples(is_hidden)

    # The first triple's time is that of counting the fold's rules. The others give the time per triple.
    _, fold_seconds = time_call(audit._score_hidden_edges, fold_model, edges[:, 0], model.adjacency, [])
    _, sample_seconds = time_call(
        audit._score_hidden_edges, fold_model, edges[:, 1:].flatten(0, 1), model.adjacency, []
    )
    return {
        "estimated_seconds": audit._NUM_FOLDS * fold_seconds + len(triples) * sample_seconds / NUM_AUDITED_TRIPLES,
        "peak_gb": get_peak_gigabytes(resource.getrusage(resource.RUSAGE_SELF)),
    }


def measure_jobs(num_entities: int) -> Record:
    call_in_subprocess(_write_inputs, num_entities)
    head, relation, _ = Path("today.tsv").read_text().split(maxsplit=2)
    record = {"train": measure_command(f"{TRAIN_COMMAND} --out run")}

    # The commands extend a hard-linked copy, so that `_measure_loaded_model` can add the same entities to "run".
    Path("copy").mkdir()
    for path in Path("run").glob("[!.]*"):
        Path("copy", path.name).hardlink_to(path)
    record["extend"] = measure_command("extend copy today.tsv --out copy --overwrite")
    record["predict"] = measure_command(f"predict copy --head {head} --relation {relation}")
    record["suggest"] = measure_command("suggest copy")
    record["evaluate"] = measure_command("evaluate copy test.tsv --json")

    record["loaded_model"] = call_in_subprocess(_measure_loaded_model)
    record["audit"] = call_in_subprocess(_estimate_audit)
    return record | _describe_run("run")


def measure_sharded_training(num_entities: int) -> Record:
    call_in_subprocess(_write_inputs, num_entities)
    return {"train": measure_command(f"{TRAIN_COMMAND} --out run", num_workers=4)} | _describe_run("run")


def compare_worker_counts(num_entities: int) -> Record:
    """With 0 workers, one process uses all threads. `difference` is the largest deviation from its embeddings."""
    call_in_subprocess(_write_inputs, num_entities)
    Path("parts.toml").write_text("parts = 4\n")  # equal micro-batches give equal random draws for all worker counts
    metrics_by_count = {
        count: measure_command(f"{TRAIN_COMMAND} --config parts.toml --out run-{count}", count) for count in (0, 2, 4)
    }
    single_process_embeddings = kgfast.load("run-0").embed()
    record = {}
    for count, metrics in metrics_by_count.items():
        difference = (kgfast.load(f"run-{count}").embed() - single_process_embeddings).abs().max()
        record[f"{count} workers"] = metrics | _describe_run(f"run-{count}") | {"difference": f"{difference:.3g}"}
    return record


def evaluate_unseen_entities(data_directory: Path) -> Record:
    """A tenth of the entities are new. Their test triples are joined by equally many among the trained entities."""
    with open_dataset_files(FB15K_237, data_directory) as files:
        split = kgfast.split(files["train"], test=0.1)
    old_triples = shuffle_rows(list(split.train), 0)
    num_held_out = len(split.test)
    model = kgfast.fit(old_triples[num_held_out:], "dan", valid=split.valid, mini_batch=True)
    return {"result": model.extend(split.new).evaluate([*old_triples[:num_held_out], *split.test])}


# Each of these writes its files to the working directory.
GENERATED_STUDIES = {
    "small": partial(measure_jobs, 200_000),
    "large": partial(measure_jobs, 2_000_000),
    "sharded": partial(measure_sharded_training, 2_000_000),
    "workers": partial(compare_worker_counts, 100_000),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", choices=[*GENERATED_STUDIES, "unseen"])
    parser.add_argument("data", type=Path, nargs="?", help="for unseen: the directory of the public data sets")


def run_benchmark(arguments: argparse.Namespace) -> None:
    if (arguments.study == "unseen") != (arguments.data is not None):
        sys.exit("The study unseen requires a data directory, and the other studies take none")
    if arguments.study == "unseen":
        record_measurement("scale", "unseen", evaluate_unseen_entities, arguments.data)
        return
    with TemporaryDirectory() as work_directory, chdir(work_directory):
        record_measurement("scale", arguments.study, GENERATED_STUDIES[arguments.study])
