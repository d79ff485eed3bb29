"""Reads the input of `fit`, and splits it into training edges and validation examples."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.data import KnowledgeGraph
from kgfast.data.edges import Adjacency
from kgfast.data.insertion import read_additions
from kgfast.data.knowledge_graph import is_among
from kgfast.data.labels import LabelledTriples, add_negative_triples, has_labels, parse_labels, require_both_labels
from kgfast.data.lookup import lookup_labelled_triples
from kgfast.data.splits import MAX_VALIDATION_TRIPLES, sample_validation_mask
from kgfast.data.values import Values, read_values, respell_values
from kgfast.errors import InputError, NoRowsError, log
from kgfast.io import LABELLED, TRIPLES, Source, read_rows
from kgfast.prediction.predictor import Predictor
from kgfast.prediction.updates import GraphMetadata
from kgfast.prediction.warm_start import WarmStart, prepare_warm_start
from kgfast.train.checkpoints import compute_digest

_UNTYPED_NEGATIVE_FRACTION = 0.3  # of the generated false triples, whose replaced entity may be of any type


class TrainingInputs(NamedTuple):
    graph: KnowledgeGraph
    metadata: GraphMetadata
    warm_start: WarmStart | None
    user_validation: LabelledTriples | None  # from `valid`, or inherited from the earlier run
    digests: dict[str, str]  # which `--resume` compares


class TrainingSplit(NamedTuple):
    adjacency: Adjacency  # of the training triples
    validation: LabelledTriples
    is_held_out: Tensor  # [T]: the graph's triples that are not training triples


def read_graph(
    triples: Source | None, values: Source | None, earlier_run: Predictor | None
) -> tuple[KnowledgeGraph, GraphMetadata, WarmStart | None]:
    """Returns the graph of `triples`, added to that of `earlier_run` if there is one. The metadata has all values."""
    value_rows = [] if values is None else read_values(values)
    warm_start = None
    if earlier_run is not None:
        rows = None if triples is None else read_additions(triples, "triples", keeps_values=True)
        warm_start = prepare_warm_start(earlier_run._model_with_vectors, earlier_run._metadata, rows)
        graph = warm_start.graph
        metadata = warm_start.metadata
    else:
        assert triples is not None
        rows = read_rows(triples, TRIPLES, "triples", keeps_values=True)
        if not rows:
            raise NoRowsError(
                f"{rows.location_prefix.rpartition(',')[0]} has values, but no triple that links two entities"
            )
        graph = KnowledgeGraph.from_rows(rows)
        metadata = GraphMetadata(
            true_validation_triples=graph.triples.new_empty(0, 3),
            validation=_label_as_true(graph.triples.new_empty(0, 3)),
            values=Values(),
        )
    all_values = metadata.values.append_values(() if rows is None else rows.values).replace_values(
        respell_values(graph, value_rows)
    )
    return graph, dataclasses.replace(metadata, values=all_values), warm_start


def read_training_inputs(
    triples: Source | None, values: Source | None, valid: Source | None, task: str, earlier_run: Predictor | None
) -> TrainingInputs:
    graph, metadata, warm_start = read_graph(triples, values, earlier_run)
    user_validation = None
    if valid is not None:
        user_validation = _read_validation_examples(graph, valid, task)
    elif warm_start is not None:
        user_validation = _inherit_validation_examples(warm_start, task)

    validation_rows = torch.column_stack(user_validation or _label_as_true(graph.triples[:0]))
    digests = {"training": compute_digest(graph), "validation": compute_digest(validation_rows)}
    if earlier_run is not None:  # its losses identify it, and are cheaper to hash than its weights
        losses = [epoch["loss"] for epoch in earlier_run.history]
        digests["starting"] = compute_digest(torch.tensor(losses, dtype=torch.float64))
    return TrainingInputs(graph, metadata, warm_start, user_validation, digests)


def _read_validation_examples(graph: KnowledgeGraph, valid: Source, task: str) -> LabelledTriples:
    rows = read_rows(valid, LABELLED, "valid")
    is_labelled = task == "classification" or has_labels(rows)
    labels = parse_labels(rows) if is_labelled else torch.ones(len(rows), dtype=torch.bool)
    examples = lookup_labelled_triples(graph, rows, labels)
    if not examples.labels.any():
        raise InputError("no validation triple that can be scored is labelled true")
    if task == "prediction":
        examples = examples.select_triples(examples.labels)

    is_training_triple = is_among(examples.triples, graph.triples)
    if is_training_triple[examples.labels].all():
        raise InputError(
            "every validation triple is a training triple; pass other triples as valid, or omit it to hold some out"
        )
    if is_training_triple.any():
        log.warning(
            "%d of the %d validation triples are training triples, and are left out",
            is_training_triple.sum(),
            len(is_training_triple),
        )
    examples = examples.select_triples(~is_training_triple)
    return require_both_labels(examples) if task == "classification" else examples


def _inherit_validation_examples(warm_start: WarmStart, task: str) -> LabelledTriples | None:
    examples = warm_start.get_user_validation()
    if examples is None:
        return None
    if task == "prediction":
        return examples.select_triples(examples.labels)
    return None if examples.labels.all() else examples  # classification also needs false examples


def split_training_data(
    graph: KnowledgeGraph,
    user_validation: LabelledTriples | None,
    task: str,
    device: torch.device,
    warm_start: WarmStart | None,
) -> TrainingSplit:
    """Holds out some of the graph's triples for validation, unless there is a `user_validation`."""
    is_candidate = None if warm_start is None else warm_start.sample_holdout_candidates()
    if user_validation is None:
        is_held_out = sample_validation_mask(graph.triples, MAX_VALIDATION_TRIPLES, is_candidate)
        training_triples = graph.triples[~is_held_out]
        validation = _build_validation_examples(graph.triples, graph.triples[is_held_out], task)
    else:
        is_held_out = torch.zeros(len(graph.triples), dtype=torch.bool)
        training_triples = graph.triples
        validation = user_validation
    adjacency = Adjacency(training_triples.to(device), len(graph.entities), len(graph.relations))
    return TrainingSplit(adjacency, validation, is_held_out)


def _build_validation_examples(all_triples: Tensor, held_out_triples: Tensor, task: str) -> LabelledTriples:
    """For classification, it adds false triples, each made by replacing one endpoint of a held-out triple."""
    if task == "prediction":
        return _label_as_true(held_out_triples)
    keeps_head = torch.rand(len(held_out_triples)) < 0.5
    examples = add_negative_triples(held_out_triples, keeps_head, all_triples, all_triples, _UNTYPED_NEGATIVE_FRACTION)
    if examples.labels.all():
        raise InputError("the graph is too small to hold out triples for the thresholds; pass labelled ones as valid")
    return examples


def _label_as_true(triples: Tensor) -> LabelledTriples:
    return LabelledTriples(triples, torch.ones(len(triples), dtype=torch.bool))


def make_graph_rebuilder(
    graph: KnowledgeGraph, training_triples: Tensor, is_held_out: Tensor
) -> Callable[[], KnowledgeGraph]:
    """Returns a function that rebuilds `graph` from `training_triples`, so that training holds one copy of them."""
    held_out_graph = dataclasses.replace(graph, triples=graph.triples[is_held_out])

    def rebuild_graph() -> KnowledgeGraph:
        triples = held_out_graph.triples.new_empty(len(is_held_out), 3)
        triples[~is_held_out] = training_triples.cpu()
        triples[is_held_out] = held_out_graph.triples
        return dataclasses.replace(held_out_graph, triples=triples)

    return rebuild_graph
