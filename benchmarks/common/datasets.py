"""Helpers for the benchmarks' input data."""

import argparse
import random
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency
from kgfast.experiments.datasets import FB15K_237, WN18RR, NameRows
from kgfast.io import TRIPLES, read_rows
from kgfast.prediction.evaluate import RankingValidation

PREDICTION_DATASETS = {"fb15k-237": FB15K_237, "wn18rr": WN18RR}


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the directory of the public data sets")


def read_graph(source: Path | str | NameRows) -> KnowledgeGraph:
    """Returns the graph of a file of triples, or of a list of triples."""
    return KnowledgeGraph.from_rows(read_rows(source, TRIPLES, "triples"))


def write_tsv(path: Path, rows: Iterable[Sequence[str]]) -> None:
    path.write_text("".join("\t".join(row) + "\n" for row in rows))


def collect_entities(triples: NameRows) -> set[str]:
    return {name for triple in triples for name in triple[::2]}


def partition_triples(triples: NameRows, entities: set[str]) -> tuple[NameRows, NameRows]:
    """Returns the triples that have no endpoint in `entities`, and those that have one."""
    other_triples = [triple for triple in triples if entities.isdisjoint(triple[::2])]
    incident_triples = [triple for triple in triples if not entities.isdisjoint(triple[::2])]
    return other_triples, incident_triples


def filter_pairs(pairs: NameRows, left: NameRows, right: NameRows) -> NameRows:
    """Returns the pairs whose first entity occurs in the triples `left`, and whose second occurs in `right`."""
    left_entities = collect_entities(left)
    right_entities = collect_entities(right)
    return [pair for pair in pairs if pair[0] in left_entities and pair[1] in right_entities]


def shuffle_rows(rows: NameRows, seed: int) -> NameRows:
    """Returns a shuffled copy of `rows`."""
    return random.Random(seed).sample(rows, len(rows))


def remove_counterparts(left: NameRows, right: NameRows, pairs: NameRows) -> tuple[NameRows, NameRows]:
    """Returns the triples of both graphs after making two thirds of `pairs` dangling (without a counterpart).

    Pairs 0, 3, 6, ... lose their left entity with its triples, and pairs 1, 4, 7, ... lose their right entity.
    """
    remaining_left, _ = partition_triples(left, {pair[0] for pair in pairs[0::3]})
    remaining_right, _ = partition_triples(right, {pair[1] for pair in pairs[1::3]})
    return remaining_left, remaining_right


def build_task_inputs(graph: KnowledgeGraph, device: torch.device) -> tuple[Adjacency, RankingValidation]:
    """Returns the arguments of a prediction recipe's training task: the edges, and an empty validation set."""
    triples = graph.triples.to(device)
    num_entities = len(graph.entities)
    num_relations = len(graph.relations)
    adjacency = Adjacency(triples, num_entities, num_relations)
    return adjacency, RankingValidation(triples, triples[:0], num_entities, num_relations, 0)
