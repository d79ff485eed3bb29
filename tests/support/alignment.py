"""Small alignment jobs and file helpers, shared by the tests of the Python interface and of the command line."""

import functools

import torch

import kgfast
from kgfast.alignment.decoders import CosineMatrix
from kgfast.alignment.graph_pair import GraphPair
from kgfast.data import KnowledgeGraph
from kgfast.data.synthetic import generate_graph_pair
from kgfast.io import TRIPLES, read_rows

SYNTHETIC_GRAPH_PAIR = generate_graph_pair(entities=200, relations=10, overlap=0.9)
FAST_SETTINGS = {"dim": 8, "epochs": 2}


def align_synthetic_graphs(**options):
    """Aligns the small synthetic graph pair, by default with settings that are fast rather than accurate."""
    return kgfast.align(
        SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right, SYNTHETIC_GRAPH_PAIR.known, **(FAST_SETTINGS | options)
    )


@functools.cache
def get_trained_aligner():
    """Returns an aligner of the small synthetic graph pair that matches most test pairs correctly."""
    return align_synthetic_graphs(dim=32, epochs=25)


def collect_entity_names(triples):
    """Returns the set of the heads' and tails' names."""
    return {name for head, _, tail in triples for name in (head, tail)}


def write_rows(path, rows):
    path.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_directory_files(directory):
    """Returns each file's bytes by its name, without the lock file."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".kgfast-lock"}


def build_graph_pair(left_triples, right_triples):
    left = KnowledgeGraph.from_rows(read_rows(left_triples, TRIPLES, "left"))
    right = KnowledgeGraph.from_rows(read_rows(right_triples, TRIPLES, "right"))
    return GraphPair(left, right)


def lookup_pair_ids(graphs, name_pairs):
    left_names, right_names = zip(*name_pairs, strict=True)
    return torch.stack([graphs.left.entities.lookup_ids(left_names), graphs.right.entities.lookup_ids(right_names)], 1)


def build_cosines(left, right, **options):
    """Returns the cosine matrix of all rows of `left` and `right`."""
    return CosineMatrix(left, torch.arange(len(left)), right, torch.arange(len(right)), **options)


def write_dbp15k(directory, known_filename="sup_pairs", test_filename="ref_pairs"):
    """Writes the small synthetic graph pair in DBP15K's layout, in which triples and pairs consist of ids."""
    directory.mkdir(parents=True, exist_ok=True)
    ids = {}
    for suffix, triples in ((1, SYNTHETIC_GRAPH_PAIR.left), (2, SYNTHETIC_GRAPH_PAIR.right)):
        relations = {relation for _, relation, _ in triples}
        for prefix, names in (("ent", collect_entity_names(triples)), ("rel", relations)):
            id_rows = [(ids.setdefault(name, str(len(ids))), name) for name in sorted(names)]
            write_rows(directory / f"{prefix}_ids_{suffix}", id_rows)
    files = {
        "triples_1": SYNTHETIC_GRAPH_PAIR.left,
        "triples_2": SYNTHETIC_GRAPH_PAIR.right,
        known_filename: SYNTHETIC_GRAPH_PAIR.known,
        test_filename: SYNTHETIC_GRAPH_PAIR.test,
    }
    for filename, rows in files.items():
        write_rows(directory / filename, [map(ids.get, row) for row in rows])
