"""Measures alignment by text, with no known pairs by default.

On DBP15K, the text is the entities' names. The record has Hits@1, and precision and recall at two thresholds.
On Abt-Buy, DBLP-ACM and Person, it has the precision and F1 of `match --one-to-one --min-score 0.5`.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

from common.datasets import add_data_argument, filter_pairs, remove_counterparts, shuffle_rows
from common.measurement import time_call
from common.records import Record, record_measurement

import kgfast
from kgfast.experiments.datasets import DBP15K, LANGUAGE_PAIRS, NameRows, PublicDataset, open_dataset_files
from kgfast.io import PAIRS, TRIPLES, read_rows

# For each record linkage data set, its files by their parameter of `kgfast.align`.
_VALUE_FILES = {"left_values": "left-values.tsv", "right_values": "right-values.tsv"}
LINKAGE_FILES = {
    "abt-buy": _VALUE_FILES,
    "dblp-acm": _VALUE_FILES,
    "person": {"left": "left.ttl", "right": "right.ttl"},
}
_LINKAGE_INSTRUCTIONS = (
    "Write Abt-Buy and DBLP-ACM (Köpcke, Thor and Rahm, 2010) as values, and OAEI 2010's Person as Turtle"
)
MIN_SCORES = (0.5, 0.9)


def evaluate_record_linkage(data_directory: Path, dataset: str) -> Record:
    file_names = LINKAGE_FILES[dataset] | {"pairs": "pairs.tsv"}
    suffixes = {role: f"{dataset}/{file_name}" for role, file_name in file_names.items()}
    with open_dataset_files(PublicDataset(("Records",), suffixes, _LINKAGE_INSTRUCTIONS), data_directory) as files:
        true_pairs = set(read_rows(files.pop("pairs"), PAIRS, "pairs").names)
        start = time.perf_counter()
        aligner = kgfast.align(**files)
    matched_pairs = {match[:2] for match in aligner.match(one_to_one=True, min_score=0.5)}
    seconds = time.perf_counter() - start

    if dataset == "person":
        # Its reference alignment covers only the persons, so matches between other entities are not evaluated.
        persons = {entity for pair in true_pairs for entity in pair}
        matched_pairs = {pair for pair in matched_pairs if not persons.isdisjoint(pair)}
    num_correct = len(matched_pairs & true_pairs)
    return {
        "seconds": seconds,
        "precision": num_correct / len(matched_pairs),
        "f1": 2 * num_correct / (len(matched_pairs) + len(true_pairs)),
    }


def _read_named_dbp15k(data_directory: Path, language_pair: str) -> dict[str, NameRows]:
    """Returns the triples "left" and "right", and the pairs "known" and "test", with each entity's URI for its id."""
    id_files = {role: DBP15K.files["left"].replace("triples_1", role) for role in ("ent_ids_1", "ent_ids_2")}
    dataset = replace(DBP15K, files=DBP15K.files | id_files)
    rows_by_role = {}
    with open_dataset_files(dataset, data_directory, language_pair.replace("-", "_")) as files:
        names = dict(row for role in id_files for row in read_rows(files[role], PAIRS, role).names)
        for role in ("left", "right"):
            triples = read_rows(files[role], TRIPLES, role).names
            rows_by_role[role] = [(names[head], relation, names[tail]) for head, relation, tail in triples]
        for role in ("known", "test"):
            pairs = read_rows(files[role], PAIRS, role).names
            rows_by_role[role] = [(names[left], names[right]) for left, right in pairs]
    return rows_by_role


def evaluate_dbp15k(
    data_directory: Path, language_pair: str, use_known_pairs: bool, has_dangling: bool, text_model: str | None
) -> Record:
    rows = _read_named_dbp15k(data_directory, language_pair)
    left = rows["left"]
    right = rows["right"]
    if has_dangling:
        left, right = remove_counterparts(left, right, shuffle_rows(rows["test"], 0))
    known_pairs = filter_pairs(rows["known"], left, right) if use_known_pairs else None
    test_pairs = filter_pairs(rows["test"], left, right)

    aligner, seconds = time_call(kgfast.align, left, right, known_pairs, text_model=text_model, progress=True)
    record = {"seconds": seconds, "hits@1": aligner.evaluate(test_pairs)["hits@1"]}

    # Only matches of a test entity are evaluated, including one that has lost its counterpart.
    test_entities = {entity for pair in rows["test"] for entity in pair}
    matches = [match for match in aligner.match() if not test_entities.isdisjoint(match[:2])]
    true_pairs = set(test_pairs)
    for min_score in MIN_SCORES:
        is_correct = [match[:2] in true_pairs for match in matches if match.score >= min_score]
        record[f"min_score {min_score}"] = {
            "precision": sum(is_correct) / len(is_correct),
            "recall": sum(is_correct) / len(true_pairs),
        }
    return record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_argument(parser)
    parser.add_argument("case", choices=(*LINKAGE_FILES, *LANGUAGE_PAIRS))
    parser.add_argument("--known", action="store_true", help="DBP15K only: train on its 4,500 known pairs")
    parser.add_argument(
        "--dangling",
        action="store_true",
        help="DBP15K only: remove the left entity of a third of the test pairs, and the right entity of another third",
    )
    parser.add_argument("--text-model", help="DBP15K only: a sentence-transformers model")


def run_benchmark(arguments: argparse.Namespace) -> None:
    options = {"known": arguments.known, "dangling": arguments.dangling, "text_model": arguments.text_model}
    flags = [name.replace("_", "-") for name, value in options.items() if value]
    is_linkage = arguments.case in LINKAGE_FILES
    if is_linkage and flags:
        sys.exit(f"--{flags[0]} applies only to DBP15K, not to {arguments.case}")

    def measure_case() -> Record:
        if is_linkage:
            return options | evaluate_record_linkage(arguments.data, arguments.case)
        return options | evaluate_dbp15k(
            arguments.data, arguments.case, arguments.known, arguments.dangling, arguments.text_model
        )

    record_measurement("alignment", "-".join(["text", arguments.case, *flags]), measure_case)
