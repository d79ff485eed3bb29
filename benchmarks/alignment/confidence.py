"""Measures the precision and recall of `match --min-score`, by structure alone, on graphs with dangling entities.

A dangling entity has no counterpart in the other graph. Every match that is not a test pair counts as incorrect.
`best_recall` is the highest recall of any threshold whose precision is at least 0.85.

Each run is added to benchmarks/results/alignment/confidence.json.
"""

import argparse
import json
import random
from collections import defaultdict
from itertools import accumulate
from pathlib import Path

from common.datasets import add_data_argument, filter_pairs, remove_counterparts, shuffle_rows
from common.records import Record, describe_environment, get_record_path

import kgfast
from kgfast.data.synthetic import SyntheticGraphPair
from kgfast.experiments.datasets import LANGUAGE_PAIRS, WN18RR, NameRows, open_dataset_files, read_dbp15k
from kgfast.io import TRIPLES, read_rows

MIN_SCORES = (0, 0.5, 0.7, 0.9)
MIN_PRECISION = 0.85
REGION_SIZE = 4500  # the number of entities that are sampled from WN18RR
SHARED_FRACTION = 0.4  # of those entities, which are in both graphs


def _sample_region(triples: NameRows, rng: random.Random) -> list[str]:
    """Returns up to `REGION_SIZE` entities in random order, visited by breadth-first search from a random entity.

    If a connected component is too small, the search continues from another random entity.
    """
    neighbors = defaultdict(list)
    for head, _, tail in triples:
        neighbors[head].append(tail)
        neighbors[tail].append(head)
    entities = sorted(neighbors)

    visited: set[str] = set()
    region: list[str] = []
    while len(region) < min(REGION_SIZE, len(entities)):
        start = rng.choice(entities)
        if start in visited:
            continue
        visited.add(start)
        queue = [start]
        for entity in queue:  # the loop also visits the entities that it appends
            for neighbor in neighbors[entity]:
                if neighbor not in visited:
                    visited.add(neighbor)
                    queue.append(neighbor)
        region += queue
    region = region[:REGION_SIZE]
    return rng.sample(region, len(region))


def sample_overlapping_graphs(triples: NameRows, seed: int, triple_fraction: float = 1.0) -> SyntheticGraphPair:
    """Returns two overlapping subgraphs of a region of `triples`, with unrelated names. Half of the pairs are known.

    Each subgraph keeps each triple among its entities with probability `triple_fraction`.
    """
    rng = random.Random(seed)
    region = _sample_region(triples, rng)
    num_shared = int(SHARED_FRACTION * len(region))
    shared_entities = region[:num_shared]

    def draw_names(own_entities: list[str]) -> dict[str, str]:
        return {entity: f"e{rng.getrandbits(48)}" for entity in shared_entities + own_entities}

    def sample_subgraph(names: dict[str, str]) -> NameRows:
        return [
            (names[head], relation, names[tail])
            for head, relation, tail in triples
            if head in names and tail in names and rng.random() < triple_fraction
        ]

    # The entities that are not shared go alternately to the left and to the right.
    left_names = draw_names(region[num_shared::2])
    right_names = draw_names(region[num_shared + 1 :: 2])
    left = sample_subgraph(left_names)
    right = sample_subgraph(right_names)
    pairs = filter_pairs([(left_names[entity], right_names[entity]) for entity in shared_entities], left, right)
    return SyntheticGraphPair(left, right, pairs[::2], pairs[1::2])


def _sample_wn18rr(data_directory: Path, seed: int, triple_fraction: float) -> SyntheticGraphPair:
    with open_dataset_files(WN18RR, data_directory) as files:
        triples = read_rows(files["train"], TRIPLES, "train").names
    return sample_overlapping_graphs(triples, seed, triple_fraction)


def _sample_dbp15k(data_directory: Path, language_pair: str, seed: int) -> SyntheticGraphPair:
    """Returns DBP15K without the left entity of a third of its test pairs, and the right entity of another third."""
    split = read_dbp15k(data_directory, language_pair)
    test_pairs = shuffle_rows(split.test, seed)
    left, right = remove_counterparts(split.left, split.right, test_pairs)
    return SyntheticGraphPair(
        left, right, filter_pairs(split.known, left, right), filter_pairs(test_pairs, left, right)
    )


def _evaluate_thresholds(aligner: kgfast.Aligner, dataset: SyntheticGraphPair) -> Record:
    matches = sorted(aligner.match(), key=lambda match: -match.score)
    test_pairs = set(dataset.test)
    # `correct_counts[k]` is the number of correct matches among the k highest-scoring ones.
    correct_counts = [0, *accumulate(match[:2] in test_pairs for match in matches)]

    by_min_score = {}
    for min_score in MIN_SCORES:
        match_count = sum(match.score >= min_score for match in matches)
        by_min_score[min_score] = {
            "matched": match_count,
            "precision": round(correct_counts[match_count] / match_count, 4) if match_count else None,
            "recall": round(correct_counts[match_count] / len(test_pairs), 4),
        }

    # A threshold keeps all tied matches or none, so each distinct score maps to the rank of its last match.
    match_counts = {match.score: rank for rank, match in enumerate(matches, 1)}.values()
    max_correct_count = max(
        (correct_counts[count] for count in match_counts if correct_counts[count] >= MIN_PRECISION * count), default=0
    )
    return {
        "known_pairs": len(dataset.known),
        "test_pairs": len(test_pairs),
        "by_min_score": by_min_score,
        "best_recall": round(max_correct_count / len(test_pairs), 4),
    }


def _add_to_record(settings: Record, metrics: Record) -> None:
    """Appends a run to the record as one line. It replaces an earlier run with the same `settings`."""
    path = get_record_path("alignment", "confidence")
    earlier_runs = json.loads(path.read_text())["runs"] if path.exists() else []
    runs = [run for run in earlier_runs if not settings.items() <= run.items()]
    runs.append(settings | metrics)
    lines = ",\n".join(f"  {json.dumps(run)}" for run in runs)
    path.write_text(f'{{\n "environment": {json.dumps(describe_environment())},\n "runs": [\n{lines}\n ]\n}}\n')
    print(json.dumps(runs[-1]), flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_argument(parser)
    parser.add_argument("case", choices=("wn18rr", *LANGUAGE_PAIRS))
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[100], help="one run per seed, which samples the graphs"
    )
    parser.add_argument(
        "--triple-fraction", type=float, default=1.0, help="wn18rr only: the fraction of its triples that a graph keeps"
    )
    parser.add_argument("--bootstrap", action="store_true", help="passed to `kgfast.align`")


def run_benchmark(arguments: argparse.Namespace) -> None:
    for seed in arguments.seeds:
        if arguments.case == "wn18rr":
            dataset = _sample_wn18rr(arguments.data, seed, arguments.triple_fraction)
        else:
            dataset = _sample_dbp15k(arguments.data, arguments.case, seed)
        aligner = kgfast.align(dataset.left, dataset.right, dataset.known, text=False, bootstrap=arguments.bootstrap)
        settings = {
            "case": arguments.case,
            "triple_fraction": arguments.triple_fraction,
            "bootstrap": arguments.bootstrap,
            "seed": seed,
        }
        _add_to_record(settings, _evaluate_thresholds(aligner, dataset))
