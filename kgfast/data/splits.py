"""Validation holdouts, and inductive splits whose test triples contain entities that are unseen in training."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgfast._checks import as_choice, as_fraction, as_seed
from kgfast._index_ops import join_sorted_keys
from kgfast._torch_state import use_default_torch_modes, use_seed
from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency
from kgfast.data.labels import add_negative_triples
from kgfast.errors import InputError
from kgfast.io import TRIPLES, Source, Table, read_rows
from kgfast.io.atomic import write_all_atomically
from kgfast.io.table import get_table_writer

TASKS = ("prediction", "classification")
# The default validation set is a fraction of the triples, up to a maximum count.
_VALIDATION_FRACTION = 0.05
MAX_VALIDATION_TRIPLES = 3000
# A validation metric on fewer triples than this is mostly noise, so none are held out.
MIN_VALIDATION_TRIPLES = 20


def sample_holdout_mask(triples: Tensor, max_count: int, is_eligible: Tensor | None = None) -> Tensor:
    """Selects random triples to hold out, such that every entity and relation keeps a triple that is not selected.

    The triples are put in a random order. The last triple of each entity and of each relation is protected, and the
    first `max_count` of the other eligible triples are selected.

    Args:
        triples: `[T, 3]` head, relation and tail ids, on the CPU.
        max_count: The maximum number of triples to select.
        is_eligible: `[T]` mask of the triples that may be selected. Default: all.

    Returns:
        `[T]` mask of the selected triples.
    """
    num_triples = len(triples)
    # `position[i]` is the position of triple i in the random order, and `is_selected` is indexed by position.
    position = torch.randperm(num_triples, dtype=torch.int32)
    is_selected = torch.ones(num_triples + 1, dtype=torch.bool)

    # Move all ineligible triples to one extra, last position, which is never selected. An entity or relation that
    # has an ineligible triple then needs no other protected triple.
    ineligible_position = num_triples
    is_selected[ineligible_position] = False
    if is_eligible is not None:
        is_selected[position[~is_eligible]] = False
        position.masked_fill_(~is_eligible, ineligible_position)

    # Protect the last position of each entity, and then of each relation. An id that occurs in no triple keeps the
    # initial value, and so protects the first position.
    first_position = int(position.min())
    heads, relations, tails = triples.T
    for id_columns in ((heads, tails), (relations,)):
        num_ids = max(int(ids.numpy().max()) for ids in id_columns) + 1
        last_position = position.new_full((num_ids,), first_position)
        for ids in id_columns:
            last_position.scatter_reduce_(0, ids, position, "amax")
        is_selected[last_position] = False

    # Keep the first `max_count` selected positions, and map the mask from positions back to triples.
    is_selected &= is_selected.cumsum(0, dtype=torch.int32) <= max_count
    return is_selected.index_select(0, position)


def sample_validation_mask(triples: Tensor, max_count: int, is_eligible: Tensor | None = None) -> Tensor:
    """Returns a `[T]` mask of random validation triples, which is all false if too few can be held out.

    It selects at most `max_count` triples, and at most `_VALIDATION_FRACTION` of them. Every entity and relation
    keeps a training triple. `is_eligible` is a `[T]` mask of the triples that may be selected.
    """
    max_count = min(max_count, int(_VALIDATION_FRACTION * len(triples)))
    is_validation = sample_holdout_mask(triples, max_count, is_eligible)
    has_enough = is_validation.sum() >= MIN_VALIDATION_TRIPLES
    return is_validation & has_enough


def split_validation_triples(triples: Tensor, max_count: int) -> tuple[Tensor, Tensor]:
    """Returns the training triples, and up to `max_count` random validation triples."""
    is_validation = sample_validation_mask(triples, max_count)
    return triples[~is_validation], triples[is_validation]


def get_default_validation_count(num_triples: int) -> int:
    """Returns the default number of validation triples for a graph with `num_triples` triples."""
    count = min(MAX_VALIDATION_TRIPLES, int(_VALIDATION_FRACTION * num_triples))
    return count if count >= MIN_VALIDATION_TRIPLES else 0


def estimate_pair_masking_fraction(adjacency: Adjacency, validation_triples: Tensor) -> float:
    """Returns the fraction of training queries in which to mask all edges between the query entity and its target.

    Training always masks the queried triple, but a parallel triple (one with the same two endpoints) can still
    reveal the target. Masking those too for this fraction of the queries makes parallel triples as frequent in
    training as they are in validation.

    Args:
        adjacency: The training graph, which stores each triple as two directed edges.
        validation_triples: `[V, 3]` head, relation and tail ids.
    """
    # The key of an unordered pair of entities is `lower_id * num_entities + higher_id`.
    lower_id, higher_id = torch.aminmax(validation_triples[:, ::2], dim=1)
    validation_keys = (lower_id * adjacency.num_entities + higher_id).sort().values

    # Count the training triples, and the validation triples, that are parallel to some other training triple.
    training_parallel_count = 0
    validation_parallel_count = 0
    for entity, relation, neighbor, _ in adjacency.iterate_chunks():
        # Keep one of each triple's two edges: the one from the lower id, or the forward edge of a self-loop.
        is_forward = relation < adjacency.num_relations
        is_canonical = (entity < neighbor) | ((entity == neighbor) & is_forward)
        # A chunk has all edges of its entities, so each pair's triples are counted within one chunk.
        edge_keys = entity * adjacency.num_entities + neighbor
        pair_keys, triple_counts = edge_keys[is_canonical].unique(return_counts=True)
        training_parallel_count += int(triple_counts[triple_counts > 1].sum())
        matched_validation_index, _ = join_sorted_keys(pair_keys, validation_keys)
        validation_parallel_count += len(matched_validation_index)
    if not training_parallel_count or not len(validation_triples):
        return 0.0

    # Solve `(1 - fraction) * training_rate == validation_rate`.
    training_rate = training_parallel_count / len(adjacency.triples)
    validation_rate = validation_parallel_count / len(validation_triples)
    return max(1 - validation_rate / training_rate, 0.0)


class Triple(NamedTuple):
    head: str
    relation: str
    tail: str


class LabelledTriple(NamedTuple):
    head: str
    relation: str
    tail: str
    label: int


class Split(NamedTuple):
    """An inductive split: train on `train` and `valid`, add `new` with `extend`, and evaluate on `test`."""

    train: Table[Any]
    valid: Table[Any]
    new: Table[Any]
    test: Table[Any]

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes `train.tsv`, `valid.tsv`, `new.tsv` and `test.tsv` to the directory `folder`."""
        paths = [Path(folder) / f"{name}.tsv" for name in self._fields]
        with write_all_atomically(paths, overwrite=overwrite) as staged_paths:
            for table, path, staged_path in zip(self, paths, staged_paths, strict=True):
                write_table = get_table_writer(path, overwrite=True)
                write_table(table, staged_path)


@use_default_torch_modes()
def split(triples: Source, *, unseen: float = 0.1, test: float = 0.2, task: str = "prediction", seed: int = 0) -> Split:
    """Holds out random entities of a graph, to measure how well a model handles entities added after training.

    Args:
        triples: A file, rows of three names, or a DataFrame. The order of the rows does not affect the result.
        unseen: The fraction of the entities to hold out. An entity whose neighbors are all held out is unseen too.
        test: The fraction of the unseen entities' triples to use as test triples. Every entity keeps at least one
            triple outside the test set.
        task: With `"classification"`, `valid` and `test` have labels, and a negative triple follows each positive.
        seed: The same seed and triples give the same split.
    """
    unseen = as_fraction("unseen", unseen)
    test = as_fraction("test", test)
    task = as_choice("task", task, TASKS)
    graph = KnowledgeGraph.from_rows(read_rows(triples, TRIPLES, "triples"))
    with use_seed(as_seed(seed), torch.device("cpu")):
        num_entities = len(graph.entities)
        num_unseen = max(round(unseen * num_entities), 1)
        is_unseen = torch.randperm(num_entities) < num_unseen
        has_unseen_endpoint = is_unseen[graph.triples[:, ::2]].any(1)
        if has_unseen_endpoint.all():
            raise InputError(
                f"with unseen={unseen}, every triple has an unseen entity and no training triples remain; lower unseen"
            )
        train_triples, valid_triples = split_validation_triples(
            graph.triples[~has_unseen_endpoint], MAX_VALIDATION_TRIPLES
        )

        # A test triple has an unseen endpoint, and a relation that occurs in training.
        is_testable = has_unseen_endpoint & torch.isin(graph.triples[:, 1], train_triples[:, 1])
        max_test_count = max(round(test * int(has_unseen_endpoint.sum())), 1)
        is_test = sample_holdout_mask(graph.triples, max_test_count, is_testable)
        if not len(valid_triples) or not is_test.any():
            raise InputError(
                "the graph is too small or too sparse to hold out validation and test triples "
                f"({len(graph.triples):,} triples, {num_entities:,} entities)"
            )
        test_triples = graph.triples[is_test]
        new_triples = graph.triples[has_unseen_endpoint & ~is_test]

        if task == "prediction":
            valid_table = _build_triple_table(graph, valid_triples)
            test_table = _build_triple_table(graph, test_triples)
        else:
            valid_table = _build_labelled_table(graph, valid_triples, train_triples, is_unseen)
            test_table = _build_labelled_table(graph, test_triples, graph.triples, is_unseen)
        train_table = _build_triple_table(graph, train_triples)
        new_table = _build_triple_table(graph, new_triples)
        return Split(train_table, valid_table, new_table, test_table)


def _build_triple_table(graph: KnowledgeGraph, triples: Tensor) -> Table[Any]:
    return Table(Triple, map(Triple._make, graph.lookup_names(triples)))


def _build_labelled_table(
    graph: KnowledgeGraph, positives: Tensor, replacement_triples: Tensor, is_unseen: Tensor
) -> Table[Any]:
    """Returns a table of `positives`, `[P, 3]`, each followed by a negative triple with one endpoint replaced.

    The replacement is sampled from `replacement_triples`. `is_unseen` is a mask over all entities.
    """
    is_head_unseen, is_tail_unseen = is_unseen[positives[:, ::2]].T
    # If exactly one endpoint is unseen, the negative keeps that one. Otherwise it keeps a random endpoint.
    random_choice = torch.rand(len(positives)) < 0.5
    keep_head = torch.where(is_head_unseen == is_tail_unseen, random_choice, is_head_unseen)
    examples = add_negative_triples(positives, keep_head, replacement_triples, graph.triples)
    rows = zip(graph.lookup_names(examples.triples), examples.labels.tolist(), strict=True)
    return Table(LabelledTriple, (LabelledTriple(*names, int(label)) for names, label in rows))
