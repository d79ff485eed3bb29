"""A warm start trains on from an earlier run's weights: its graph, and which triples it may validate on."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.data import KnowledgeGraph, Vocabulary
from kgfast.data.insertion import insert_triples
from kgfast.data.knowledge_graph import deduplicate_triples, is_among
from kgfast.data.labels import LabelledTriples
from kgfast.data.removal import IdMapping, drop_unknown_rows
from kgfast.data.splits import MIN_VALIDATION_TRIPLES, get_default_validation_count
from kgfast.errors import log
from kgfast.io import Rows
from kgfast.prediction.model import InitialWeights, Model
from kgfast.prediction.updates import GraphMetadata

_MIN_EPOCH_FRACTION = 0.2


class WarmStart(NamedTuple):
    graph: KnowledgeGraph  # with sorted names and triples, as for any training
    metadata: GraphMetadata
    initial_weights: InitialWeights
    is_new: Tensor  # [T]: the triples that the earlier run certainly did not train on

    @property
    def epoch_fraction(self) -> float:
        """The fraction of the recipe's epochs to train for."""
        return max(int(self.is_new.sum()) / len(self.is_new), _MIN_EPOCH_FRACTION)

    def get_user_validation(self) -> LabelledTriples | None:
        """Returns the earlier run's user-supplied validation examples that are still outside the graph.

        Returns None if it had none, or if the graph now has at least half of the true ones.
        """
        validation = self.metadata.validation
        remaining = validation.select_triples(~is_among(validation.triples, self.graph.triples))
        was_user_supplied = len(self.metadata.true_validation_triples) > 0
        return remaining if was_user_supplied and 2 * remaining.labels.sum() > validation.labels.sum() else None

    def sample_holdout_candidates(self) -> Tensor:
        """Returns a `[T]` mask of the triples that may be held out for validation.

        Triples that the earlier run trained on would inflate the metric. So the candidates are the triples that it
        held out, and the same fraction of the new ones. If those are too few, every triple is a candidate.
        """
        validation = self.metadata.validation
        triples = self.graph.triples
        was_held_out = is_among(triples, validation.triples[validation.labels])
        holdout_fraction = 1.0
        if was_held_out.any():
            holdout_fraction = int(was_held_out.sum()) / int((was_held_out | ~self.is_new).sum())
        is_candidate = was_held_out | (self.is_new & (torch.rand(len(triples)) < holdout_fraction))

        default_count = get_default_validation_count(len(triples))
        if default_count == 0 or is_candidate.sum() >= max(default_count // 4, 1.25 * MIN_VALIDATION_TRIPLES):
            return is_candidate
        log.warning(
            "Too few triples are new to the earlier run, so validation includes some that it was trained on, "
            "which inflates the validation metric"
        )
        return torch.ones_like(is_candidate)


def prepare_warm_start(model: Model, metadata: GraphMetadata, new_rows: Rows | None) -> WarmStart:
    """The graph has the run's triples, its pending triples and `new_rows`, without the triples that it removed."""
    # In `combined`, the run's entities, relations and triples keep their ids, and the new ones follow.
    combined = insert_triples(model.graph, metadata.pending_triples, new_rows, takes_all=True).graph
    new_triples = _drop_removed_triples(combined, combined.triples[len(model.graph.triples) :], metadata)
    triples = torch.cat([model.graph.triples, new_triples])

    # Training needs ids in the order of the names, for only the names that are in use.
    entities = _build_sorted_vocabulary(combined.entities, triples[:, ::2])
    relations = _build_sorted_vocabulary(combined.relations, triples[:, 1])
    id_map = IdMapping.from_graphs(combined, KnowledgeGraph(entities, relations, triples[:0]))
    graph = KnowledgeGraph(entities, relations, deduplicate_triples(id_map(triples)))

    # Extending the model estimates an initial embedding for each new entity.
    extended_graph = insert_triples(
        model.graph, list(combined.lookup_names(new_triples)), None, model.accepts_any_triple
    ).graph
    extended_model = model.add_triples(extended_graph, False)
    initial_weights = InitialWeights(
        extended_model.export_tensors(), IdMapping.from_graphs(graph, extended_model.graph)
    )

    training_triples = model.graph.triples[: metadata.num_training_triples]
    training_triples = training_triples[(training_triples[:, ::2] < model.num_trained_entities).all(1)]
    is_new = ~is_among(graph.triples, id_map(training_triples))
    metadata = dataclasses.replace(metadata.remap_ids(id_map), pending_triples=[])
    return WarmStart(graph, metadata, initial_weights, is_new)


def _drop_removed_triples(graph: KnowledgeGraph, triples: Tensor, metadata: GraphMetadata) -> Tensor:
    if not metadata.removed_triples:
        return triples
    is_removed = is_among(triples, drop_unknown_rows(graph.lookup_ids(metadata.removed_triples)))
    if is_removed.any():
        example = graph.lookup_names(triples[is_removed][:1])[0]
        log.warning("Triples left out, as the run removed them: %s, such as %r", f"{is_removed.sum():,}", example)
    return triples[~is_removed]


def _build_sorted_vocabulary(vocabulary: Vocabulary, used_ids: Tensor) -> Vocabulary:
    return Vocabulary(sorted(vocabulary.names[index] for index in used_ids.unique().tolist()))
