"""A predictor's graph metadata, and the additions and removals that `extend` applies to it and to the model."""

import dataclasses
from collections.abc import Iterable
from itertools import chain, compress
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.data import Extension, KnowledgeGraph
from kgfast.data.insertion import group_into_triples, insert_triples
from kgfast.data.knowledge_graph import is_among
from kgfast.data.labels import LabelledTriples
from kgfast.data.removal import IdMapping, NamedTriple, delete_triples, drop_unknown_rows
from kgfast.data.values import Values, respell_values
from kgfast.errors import InputError, log
from kgfast.io import Rows
from kgfast.io.names import ValueRow
from kgfast.prediction.model import Model
from kgfast.storage.saved_run import SavedRun


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GraphMetadata:
    """A predictor's data outside its model's graph."""

    true_validation_triples: Tensor  # [V, 3]: known to be true, but not in the graph
    validation: LabelledTriples  # the examples that selected the best epoch, whether user-supplied or held out
    values: Values
    num_training_triples: int = 0  # the graph's first triples, which training saw
    pending_triples: list[NamedTriple] = dataclasses.field(default_factory=list)  # those that the model cannot use yet
    # These are not predicted again. Both entities of each still have a triple or a value.
    removed_triples: list[NamedTriple] = dataclasses.field(default_factory=list)

    def export_names(self) -> dict[str, list[str]]:
        return {
            "waiting": list(chain.from_iterable(self.pending_triples)),
            "values": list(chain.from_iterable(self.values.rows)),
            "removed": list(chain.from_iterable(self.removed_triples)),
        }

    def export_tensors(self) -> dict[str, Tensor]:
        return {
            "valid": self.true_validation_triples,
            "learned": torch.tensor(self.num_training_triples),
            "validation.triples": self.validation.triples,
            "validation.labels": self.validation.labels,
        }

    @classmethod
    def from_saved_run(cls, run: SavedRun) -> "GraphMetadata":
        return cls(
            true_validation_triples=run.tensors["valid"],
            validation=LabelledTriples(run.tensors["validation.triples"], run.tensors["validation.labels"]),
            values=Values(group_into_triples(run.names["values"])),
            num_training_triples=int(run.tensors["learned"]),
            pending_triples=group_into_triples(run.names["waiting"]),
            removed_triples=group_into_triples(run.names["removed"]),
        )

    def remap_ids(self, id_map: IdMapping) -> "GraphMetadata":
        """Returns the metadata in another graph's ids, without the triples that have a name which that graph lacks."""
        validation = LabelledTriples(id_map(self.validation.triples), self.validation.labels)
        return dataclasses.replace(
            self,
            true_validation_triples=drop_unknown_rows(id_map(self.true_validation_triples)),
            validation=validation.select_triples((validation.triples >= 0).all(1)),
        )


class Update(NamedTuple):
    model: Model
    metadata: GraphMetadata
    report: Extension


def apply_update(
    model: Model,
    metadata: GraphMetadata,
    additions: Rows | None,
    removals: Rows | None,
    new_values: list[ValueRow],
    refresh: bool,
) -> Update:
    """Applies the additions first, so that an entity whose only triple is corrected keeps its trained embedding."""
    insertion = insert_triples(model.graph, metadata.pending_triples, additions, model.accepts_any_triple)
    added_triples: set[NamedTriple] = set()
    if additions and (removals or metadata.removed_triples):
        added_triples = set(insertion.graph.respell_names(additions.names))
    values = metadata.values.append_values(() if additions is None else additions.values)
    values = values.replace_values(respell_values(insertion.graph, new_values))
    still_removed = [triple for triple in metadata.removed_triples if triple not in added_triples]
    report = dataclasses.replace(insertion.report, restored=len(metadata.removed_triples) - len(still_removed))
    metadata = dataclasses.replace(
        metadata, pending_triples=insertion.pending_triples, removed_triples=still_removed, values=values
    )
    if removals is None:
        return Update(model.add_triples(insertion.graph, refresh), metadata, report)

    update = _apply_removals(
        Update(model.add_triples(insertion.graph, False), metadata, report), removals, added_triples
    )
    if refresh:
        return update._replace(model=update.model.add_triples(update.model.graph, True))
    return update


def _apply_removals(update: Update, removals: Rows, added_triples: set[NamedTriple]) -> Update:
    """A row of three names removes the triple and the value that it matches. A literal removes only a value."""
    model, metadata, report = update
    if removals:
        model.graph.check_column_order(removals)
    rows = list(model.graph.respell_names(removals.names))
    for index, row in enumerate(rows):
        if row in added_triples:
            raise InputError(
                f"{removals.format_location(index)}: {row!r} is both added and removed; leave it out of one"
            )

    literals = respell_values(model.graph, removals.values, warns=False)
    values, value_rows = metadata.values.remove_rows([*rows, *literals])
    triples = _find_stored_triples(model.graph, metadata, rows)
    absent_rows = {*rows, *literals} - value_rows - triples
    if absent_rows:
        located_rows = (
            f"{removals.format_location(index)}: {row!r}" for index, row in enumerate(rows) if row in absent_rows
        )
        example = next(located_rows, repr(min(absent_rows)))
        log.warning("Triples to remove that are not there: %s, such as %s", f"{len(absent_rows):,}", example)

    value_count = len(metadata.values) - len(values) if value_rows else 0
    report = dataclasses.replace(
        report, removed=len(triples) + value_count, removed_values=value_count, absent=len(absent_rows)
    )
    update = Update(model, dataclasses.replace(metadata, values=values), report)
    if triples:
        update = _remove_triples(update, triples)
    return update._replace(metadata=_purge_erased_entities(update.metadata, update.model.graph))


def _find_stored_triples(graph: KnowledgeGraph, metadata: GraphMetadata, rows: list[NamedTriple]) -> set[NamedTriple]:
    """Returns those of `rows` that are edges, true validation triples or pending triples."""
    ids = graph.lookup_ids(rows)
    has_ids = (ids >= 0).all(1)
    is_stored = torch.zeros_like(has_ids)
    ids = ids[has_ids]
    is_stored[has_ids] = is_among(ids, graph.triples) | is_among(ids, metadata.true_validation_triples)
    return set(compress(rows, is_stored.tolist())) | set(metadata.pending_triples).intersection(rows)


def _collect_endpoints(triples: Iterable[NamedTriple]) -> set[str]:
    return {name for triple in triples for name in triple[::2]}


def _remove_triples(update: Update, triples: set[NamedTriple]) -> Update:
    """Removes stored `triples`, and the embeddings of the entities that have no triple left. Values stay."""
    model, metadata, report = update
    sorted_triples = sorted(triples)
    ids = drop_unknown_rows(model.graph.lookup_ids(sorted_triples))
    removal = delete_triples(model.graph, ids, model.num_trained_entities, model.accepts_any_triple)
    entity_ids = removal.graph.entities.ids_by_name
    pending_triples = [*sorted(set(metadata.pending_triples) - triples), *removal.unreachable_triples]
    affected_entities = _collect_endpoints(triples) - _collect_endpoints(pending_triples)
    removed_entities = {name for name in affected_entities if name not in entity_ids}
    validation_triples = metadata.true_validation_triples
    metadata = dataclasses.replace(
        metadata,
        true_validation_triples=validation_triples[~is_among(validation_triples, ids)],
        validation=metadata.validation.select_triples(~is_among(metadata.validation.triples, ids)),
        pending_triples=pending_triples,
        num_training_triples=int(removal.is_triple_kept[: metadata.num_training_triples].sum()),
        removed_triples=[*metadata.removed_triples, *sorted_triples],
    )

    unreachable = _collect_endpoints(removal.unreachable_triples)
    if unreachable:
        log.warning("Entities now pending, as they have no path to a trained entity: %s", f"{len(unreachable):,}")
    entities_with_values = removed_entities & metadata.values.names
    if entities_with_values:
        log.warning(
            "Entities that have no triple left but keep their values: %s, such as %r. Remove the values to erase them",
            f"{len(entities_with_values):,}",
            min(entities_with_values),
        )
    report = dataclasses.replace(
        report,
        entities=[name for name in report.entities if name in entity_ids],
        unreachable=sorted(unreachable.union(report.unreachable) - removed_entities),
        removed_entities=sorted(removed_entities),
    )
    return Update(model.remove_triples(removal), metadata.remap_ids(removal.id_mapping), report)


def _purge_erased_entities(metadata: GraphMetadata, graph: KnowledgeGraph) -> GraphMetadata:
    """Drops the removed triples of each entity that has neither a triple nor a value, so that its name is not saved."""
    candidates = _collect_endpoints(metadata.removed_triples) - _collect_endpoints(metadata.pending_triples)
    erased = {name for name in candidates - metadata.values.names if name not in graph.entities.ids_by_name}
    remaining = [triple for triple in metadata.removed_triples if erased.isdisjoint(triple[::2])]
    return dataclasses.replace(metadata, removed_triples=remaining)
