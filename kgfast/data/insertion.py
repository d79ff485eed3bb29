"""Adds triples to a graph.

Most models can use only trained relations, and only entities that have a path to a trained entity. Triples that fail
either condition are returned as *pending*, and are retried by each later insertion.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kgfast.data.edges import compute_hop_counts
from kgfast.data.knowledge_graph import (
    KnowledgeGraph,
    Vocabulary,
    deduplicate_triples,
    is_among,
    warn_about_confusable_names,
)
from kgfast.errors import NoRowsError, log
from kgfast.io.columns import REMOVALS
from kgfast.io.names import NameRows
from kgfast.io.rows import TRIPLES, Rows, Source, read_rows
from kgfast.storage.copy_on_write import copy_with_rows

_MAX_LISTED_NAMES = 3
# `(embeddings, relation, neighbor, degree)` -> `[len(degree), dim]` embeddings. `relation` and `neighbor` describe
# edges that are grouped by entity, with `degree[i]` consecutive edges for entity `i`.
Estimator = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True, repr=False)
class Extension:
    """A summary of the additions and removals of one `extend` call.

    Attributes:
        entities: The names that were added.
        triples: How many triples were added.
        repeated: How many the graph already had.
        relations: The relations that were added, which only `auto` and `paths` can do.
        unknown_relations: For other models: each untrained relation, and how many of its triples are pending.
        unreachable: For other models: entities with no path to a trained one, pending until a call adds one.
        removed: How many triples and values were removed.
        removed_entities: The entities that lost their last triple. Their values stay.
        absent: How many rows could not be removed, because the model does not have them.
        removed_values: How many of `removed` are values.
        restored: How many triples that an earlier call had removed were added back.
    """

    entities: list[str]
    triples: int
    repeated: int
    unknown_relations: dict[str, int]
    unreachable: list[str]
    relations: list[str] = field(default_factory=list)
    removed: int = 0
    removed_entities: list[str] = field(default_factory=list)
    absent: int = 0
    removed_values: int = 0
    restored: int = 0

    def __repr__(self) -> str:
        counts = [
            f"{len(self.entities):,} new entities",
            f"{self.triples:,} new triples",
            f"{self.repeated:,} repeated",
        ]
        if self.relations:
            counts.append(f"{len(self.relations):,} new relations")
        if self.restored:
            counts.append(f"{self.restored:,} restored")
        if self.removed:
            counts.append(f"{self.removed:,} removed")
        counts.append(f"{sum(self.unknown_relations.values()):,} with an unknown relation")
        counts.append(f"{len(self.unreachable):,} unreachable entities")
        return f"Extension({', '.join(counts)})"


class InsertionResult(NamedTuple):
    graph: KnowledgeGraph  # new entities, relations and triples are appended, so existing ids do not change
    pending_triples: list[tuple[str, ...]]  # those with an unreachable entity or an untrained relation
    report: Extension


def read_additions(source: Source, role: str, keeps_values: bool = False) -> Rows | None:
    """Returns the triples in `source`, or None with a warning if it is empty, as a periodic update may be."""
    try:
        return read_rows(source, TRIPLES, role, keeps_values)
    except NoRowsError as error:
        log.warning("%s, so nothing is added", error)
        return None


def read_removals(source: Source) -> Rows | None:
    """Returns the triples and values that `source` marks for removal, or None if there are none."""
    try:
        return read_rows(source, REMOVALS, "remove", keeps_values=True)
    except NoRowsError as error:
        log.warning("%s, so nothing is removed", error)
        return None


def insert_triples(
    graph: KnowledgeGraph, pending_triples: list[tuple[str, ...]], rows: Rows | None, takes_all: bool = False
) -> InsertionResult:
    """Returns `graph` with the usable triples of `rows` and `pending_triples` appended. Warns about the others.

    With `takes_all`, every triple is usable: new relations and unreachable entities are added too.
    """
    if rows:
        graph.check_column_order(rows)
    row_names = rows.names if rows else NameRows.create_empty(3)
    names = graph.respell_names(row_names.append_rows(pending_triples))
    new_relations = _find_new_relations(graph, names) if takes_all else []
    if new_relations:
        graph = KnowledgeGraph(graph.entities, graph.relations.append_names(new_relations), graph.triples)

    # Set aside the triples whose relation is unknown.
    ids = graph.lookup_ids(names)
    has_known_relation = ids[:, 1] >= 0
    untrained_codes = deduplicate_triples(torch.from_numpy(names.codes)[~has_known_relation])
    untrained_triples = sorted(NameRows(names.distinct_names, untrained_codes.numpy()))
    unknown_relations = dict(sorted(Counter(relation for _, relation, _ in untrained_triples).items()))

    # Give every unknown entity a provisional id, and find those that have a path to an existing entity.
    old_count = len(graph.entities)
    candidates = _assign_provisional_ids(ids, names, old_count)
    triples = deduplicate_triples(ids[has_known_relation])
    if takes_all:
        is_reachable = torch.ones(len(candidates), dtype=torch.bool)
    else:
        is_reachable = compute_hop_counts(triples, old_count, old_count + len(candidates)) > 0
    new_entities = list(compress(candidates.names, is_reachable.tolist()))
    unreachable_entities = list(compress(candidates.names, (~is_reachable).tolist()))

    # Map provisional ids to consecutive final ids, or to -1 if unreachable. A triple connects its endpoints, so its
    # head is unreachable exactly if its tail is.
    new_ids = torch.where(is_reachable, old_count + is_reachable.cumsum(0) - 1, -1)
    final_ids = torch.cat([torch.arange(old_count), new_ids])
    is_unreachable = final_ids[triples[:, 0]] < 0
    candidate_triples = triples[is_unreachable] - torch.tensor([old_count, 0, old_count])
    unreachable_triples = KnowledgeGraph(candidates, graph.relations, candidate_triples).lookup_names(candidate_triples)
    triples = triples[~is_unreachable]
    triples[:, ::2] = final_ids[triples[:, ::2]]

    new_triples = triples[~is_among(triples, graph.triples)]
    entities = graph.entities.append_names(new_entities) if new_entities else graph.entities
    report = Extension(
        entities=new_entities,
        triples=len(new_triples),
        repeated=len(triples) - len(new_triples),
        unknown_relations=unknown_relations,
        unreachable=unreachable_entities,
        relations=new_relations,
    )
    if rows:
        pending_entities = {name for head, _, tail in pending_triples for name in (head, tail)}
        warn_about_confusable_names([name for name in new_entities if name not in pending_entities], entities, rows)
        _warn_about_pending_triples(report, graph, rows, has_known_relation)

    all_triples = copy_with_rows(graph.triples, len(graph.triples) + len(new_triples))
    all_triples[len(graph.triples) :] = new_triples
    new_graph = KnowledgeGraph(entities, graph.relations, all_triples)
    return InsertionResult(new_graph, [*unreachable_triples, *untrained_triples], report)


def _find_new_relations(graph: KnowledgeGraph, names: NameRows) -> list[str]:
    """Returns the sorted relations of `names` that `graph` lacks. Warns about them, since they may be misspelled."""
    new_relations = sorted(set(names.select_column(1).iterate_used_names()) - graph.relations.ids_by_name.keys())
    if new_relations:
        examples = (f"{name!r}{graph.relations.format_suggestion(name)}" for name in new_relations[:_MAX_LISTED_NAMES])
        log.warning("New relations: %s, such as %s", f"{len(new_relations):,}", ", ".join(examples))
    return new_relations


def _assign_provisional_ids(ids: Tensor, names: NameRows, first_id: int) -> Vocabulary:
    """Replaces each -1 among the heads and tails of `ids` `[len(names), 3]`, in place.

    Returns the sorted names of those entities. The name at index `i` gets the id `first_id + i`.
    """
    endpoints = ids[:, ::2]  # a view
    is_unknown = endpoints < 0
    unknown_names = NameRows(names.distinct_names, names.codes[:, ::2][is_unknown.numpy(), None])  # one column
    vocabulary = Vocabulary(sorted(unknown_names.iterate_used_names()))
    endpoints[is_unknown] = first_id + torch.from_numpy(unknown_names.map_to_ids(vocabulary.ids_by_name))[:, 0].long()
    return vocabulary


def _warn_about_pending_triples(
    report: Extension, graph: KnowledgeGraph, rows: Rows, has_known_relation: Tensor
) -> None:
    """`has_known_relation` has an element for each of `rows`, and then for each triple that was already pending."""
    if not has_known_relation[: len(rows)].all():
        row_index = int((~has_known_relation).nonzero()[0])
        relation = rows.names[row_index][1]
        log.warning(
            "Triples with an untrained relation are stored, but not used until you run train --from: %s "
            "(relations: %s). The first is at %s: %r%s",
            f"{sum(report.unknown_relations.values()):,}",
            f"{len(report.unknown_relations):,}",
            rows.format_location(row_index),
            relation,
            graph.relations.format_suggestion(relation),
        )
    if report.unreachable:
        log.warning(
            "Entities with no path to a trained entity are not added until a later triple connects them: "
            "%s, such as %s",
            f"{len(report.unreachable):,}",
            ", ".join(map(repr, report.unreachable[:_MAX_LISTED_NAMES])),
        )


def group_into_triples(names: list[str]) -> list[Any]:
    """Returns consecutive tuples of three. A saved run stores pending triples and values as flat lists."""
    return list(zip(names[::3], names[1::3], names[2::3], strict=True))


def infer_embeddings_by_hop(embeddings: Tensor, edges: Tensor, hops: Tensor, estimator: Estimator) -> None:
    """Overwrites the embedding of each entity in `edges` with an estimate from its neighbours that have fewer `hops`.

    Args:
        embeddings: `[N, dim]`, modified in place.
        edges: `[E, 3]` rows of entity, relation, neighbour.
        hops: `[N]` distances to a trained entity.
        estimator: Called once per distance in ascending order, so that it can use the earlier estimates.
    """
    # Keep the edges that lead towards the trained entities, sorted by (hops, entity).
    edges = edges[hops[edges[:, 2]] < hops[edges[:, 0]]]
    sort_keys = hops[edges[:, 0]] * len(hops) + edges[:, 0]
    edges = edges[sort_keys.argsort(stable=True)]
    if not len(edges):
        return
    _, edge_counts = hops[edges[:, 0]].unique_consecutive(return_counts=True)
    for hop_edges in edges.split(edge_counts.tolist()):
        entities, degree = hop_edges[:, 0].unique_consecutive(return_counts=True)
        embeddings[entities] = estimator(embeddings, hop_edges[:, 1], hop_edges[:, 2], degree)
