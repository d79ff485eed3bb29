"""Measures how `align` and `match` scale, and how much accuracy candidate generation loses against exact search.

By default, it aligns two views of a generated graph, with 30,000 and with 300,000 entities.

With a directory of one DBP15K language pair, it compares every decoder with candidate generation forced on and off.
Those graphs are small enough to use exact search by default.
"""

import argparse
import math
import sys
from collections.abc import Iterable
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from common.datasets import write_tsv
from common.records import Record, record_measurement
from torch import Tensor

import kgfast
from kgfast.alignment import ivf_index
from kgfast.alignment.decoders import MATCH_DECODERS, find_best_matches, gather_normalized_rows
from kgfast.alignment.graph_pair import SIDES, read_pairs
from scale.power_law import TRIPLES_PER_ENTITY, generate_triples, write_triples
from scale.processes import call_in_subprocess, measure_command

SMALL_SIZE = 30_000  # entities per graph
LARGE_SIZE = 300_000
NUM_TEST_PAIRS = 10_000
VIEW_TRIPLE_FRACTION = 0.7
SETTINGS = {"dim": 64, "epochs": 2}
_QUERIES_PER_CHUNK = 500


def _write_views(num_entities: int) -> None:
    """Writes two random subgraphs of one graph, with unrelated names. 30% of their shared entities are known pairs."""
    rng = np.random.default_rng(1)
    triples = generate_triples(num_entities, TRIPLES_PER_ENTITY * num_entities)
    left = triples[rng.random(len(triples)) < VIEW_TRIPLE_FRACTION]
    right = triples[rng.random(len(triples)) < VIEW_TRIPLE_FRACTION]
    shared_entities = rng.permutation(np.intersect1d(left[:, ::2], right[:, ::2]))
    right_ids = rng.permutation(num_entities)  # by left id
    right[:, ::2] = right_ids[right[:, ::2]]
    write_triples(Path("left.tsv"), left)
    write_triples(Path("right.tsv"), right)

    num_known = len(shared_entities) * 3 // 10
    for role, entities in (("known", shared_entities[:num_known]), ("test", shared_entities[-NUM_TEST_PAIRS:])):
        write_tsv(Path(f"{role}.tsv"), [(f"entity_{entity}", f"entity_{right_ids[entity]}") for entity in entities])


def _measure_commands(num_entities: int) -> Record:
    call_in_subprocess(_write_views, num_entities)
    options = " ".join(f"--{name} {value}" for name, value in SETTINGS.items())
    align_command = f"align left.tsv right.tsv --pairs known.tsv --no-text {options}"
    record = {
        "align": measure_command(f"{align_command} --out run"),
        "match": measure_command("match run --out matches.tsv"),
    }
    if num_entities == SMALL_SIZE:  # the large graphs use mini-batches by default
        record["align in mini-batches"] = measure_command(f"{align_command} --mini-batch --out mini-batch-run")
    return record


def _find_exact_matches(aligner: kgfast.Aligner, query_ids: Tensor) -> Tensor:
    """Returns the best right entity by exact CSLS for each left entity in `query_ids`, among all unpaired entities.

    Within a row, CSLS ranks by `2 * cosine - penalty[column]`, where the penalty is the mean cosine of the column's
    nearest rows. Computing every penalty would need the whole matrix. A penalty from the candidate set is a lower bound
    on the exact one, so a row's best column is final as soon as that column's penalty is exact.
    """
    space = aligner._build_embedding_space()
    left_ids, right_ids = space.unpaired_ids
    candidates = space.build_cosine_matrix(left_ids, right_ids).generate_candidates(1)
    penalties = candidates.score[candidates.select_top_entries(candidates.column, space.csls_neighbors)].mean(1)
    is_exact = torch.zeros(len(right_ids), dtype=torch.bool)
    left_embeddings = gather_normalized_rows(space.left, left_ids)
    right_embeddings = gather_normalized_rows(space.right, right_ids)

    matches = []
    for chunk in query_ids.split(_QUERIES_PER_CHUNK):
        doubled_cosines = 2 * gather_normalized_rows(space.left, chunk) @ right_embeddings.T  # [chunk, columns]
        while True:
            best_columns = (doubled_cosines - penalties).argmax(1)
            inexact_columns = best_columns[~is_exact[best_columns]].unique()
            if not len(inexact_columns):
                break
            # Raise these columns' penalties to their exact values, which can change the best columns.
            column_cosines = right_embeddings[inexact_columns] @ left_embeddings.T
            penalties[inexact_columns] = column_cosines.topk(space.csls_neighbors).values.mean(1)
            is_exact[inexact_columns] = True
        matches.append(right_ids[best_columns])
    return torch.cat(matches)


def _read_id_pairs(aligner: kgfast.Aligner, source: str) -> Tensor:
    """Returns `[pairs, 2]` entity ids from a file of pairs, or the test pairs of a data set's directory."""
    return aligner._graphs.lookup_ids(read_pairs(source, aligner._graphs, test=True), SIDES, "are left out")[0]


def _compute_hits_at_1(matched_pairs: Tensor, test_pairs: Tensor) -> float:
    correct_pairs = set(map(tuple, matched_pairs.tolist())) & set(map(tuple, test_pairs.tolist()))
    return len(correct_pairs) / len(test_pairs)


def _evaluate_saved_run() -> Record:
    """Returns Hits@1 among all unpaired entities: of the `match` command's output, and of exact search."""
    aligner = kgfast.load("run")
    test_pairs = _read_id_pairs(aligner, "test.tsv")
    query_ids = test_pairs[:, 0]
    exact_pairs = torch.stack([query_ids, _find_exact_matches(aligner, query_ids)], 1)
    hits = {
        "candidate generation": _compute_hits_at_1(_read_id_pairs(aligner, "matches.tsv"), test_pairs),
        "exact match": _compute_hits_at_1(exact_pairs, test_pairs),
    }
    return {"hits@1": hits, "model": repr(aligner), "settings": vars(aligner.recipe), "history": aligner.history}


def _evaluate_decoders(
    sources: Iterable[str], test_source: str, decoders: Iterable[str], *, is_exact: bool, **settings: Any
) -> dict[str, float]:
    """Trains `align(*sources)`, and returns each decoder's Hits@1 among all unpaired entities.

    Both training and matching use exact search if `is_exact`, and otherwise candidate generation, at any graph size.
    """
    hits = {}
    with patch.object(ivf_index, "_MAX_EXACT_PAIRS_PER_ENTITY", math.inf if is_exact else 0):
        aligner = kgfast.align(*sources, text=False, **settings)
        space = aligner._build_embedding_space()
        test_pairs = _read_id_pairs(aligner, test_source)
        left_ids, right_ids = space.unpaired_ids
        cosines = space.build_cosine_matrix(left_ids, right_ids)
        for decoder in decoders:
            _, best_columns = find_best_matches(cosines, decoder, 1)
            hits[decoder] = _compute_hits_at_1(torch.stack([left_ids, right_ids[best_columns[:, 0]]], 1), test_pairs)
    return hits


def measure_generated_graphs() -> Record:
    metrics_by_size = {}
    with TemporaryDirectory() as small_directory, TemporaryDirectory() as large_directory:
        directories = {SMALL_SIZE: small_directory, LARGE_SIZE: large_directory}
        # All commands run before any evaluation, because a command inherits this process's peak memory.
        for size, directory in directories.items():
            with chdir(directory):
                metrics_by_size[size] = _measure_commands(size)
        for size, directory in directories.items():
            with chdir(directory):
                metrics_by_size[size] |= _evaluate_saved_run()
        with chdir(small_directory):
            sources = ["left.tsv", "right.tsv", "known.tsv"]
            exact_hits = _evaluate_decoders(sources, "test.tsv", ["csls"], is_exact=True, **SETTINGS)

    small = metrics_by_size[SMALL_SIZE]
    large = metrics_by_size[LARGE_SIZE]
    small["hits@1"]["exact align and match"] = exact_hits["csls"]
    growth = {job: large[job]["seconds"] / small[job]["seconds"] for job in ("align", "match")}
    return {f"{SMALL_SIZE} entities": small, f"{LARGE_SIZE} entities": large, "growth": growth}


def compare_search_methods(directory: str) -> Record:
    return {
        "candidate generation": _evaluate_decoders([directory], directory, MATCH_DECODERS, is_exact=False),
        "exact align and match": _evaluate_decoders([directory], directory, MATCH_DECODERS, is_exact=True),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, nargs="?", help="a DBP15K language pair, such as DBP15K/ja_en")


def run_benchmark(arguments: argparse.Namespace) -> None:
    directory = arguments.directory
    if directory is None:
        record_measurement("scale", "align", measure_generated_graphs)
    elif directory.is_dir():
        record_measurement("scale", f"align-{directory.name}", compare_search_methods, str(directory))
    else:
        sys.exit(f"{directory} is not a directory")
