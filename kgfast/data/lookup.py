"""Resolves user-supplied names to a graph's ids, and reports unknown names with suggestions."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kgfast.data import KnowledgeGraph, Vocabulary
from kgfast.data.labels import LabelledTriples
from kgfast.data.values import Values
from kgfast.errors import InputError, log
from kgfast.io import Rows
from kgfast.io.normalization import is_placeholder

_MAX_LISTED_NAMES = 5


def _describe_unknown_name(vocabulary: Vocabulary, name: str, role: str) -> str:
    suggestion = vocabulary.format_suggestion(name)
    return f"the model has no {role} {name!r}{suggestion or '; check the spelling, or add it with extend.'}"


def _resolve_label(vocabulary: Vocabulary, label: str, values: Values) -> int:
    """Returns the id of the name in `vocabulary` that has `label`, or -1. Raises if several have it."""
    names = [name for name in values.find_labelled_names(label) if name in vocabulary]
    if len(names) > 1:
        listed_names = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
        if len(names) > _MAX_LISTED_NAMES:
            listed_names += " and more"
        raise InputError(f"{label!r} is the label of {listed_names}; use one of those names instead")
    return vocabulary.get(names[0]) if names else -1


def resolve_id(
    vocabulary: Vocabulary,
    name: Any,
    role: str,
    pending_triples: Iterable[tuple[str, ...]] = (),
    values: Values | None = None,
) -> int:
    """Returns the id of `name`, or else of the name whose label it is. Raises `InputError` if there is neither.

    Args:
        vocabulary: The entities or the relations.
        name: The user's argument.
        role: "entity" or "relation", for messages.
        pending_triples: The triples that `extend` has deferred, to explain why their entities are unknown.
        values: The source of labels.
    """
    if not isinstance(name, str):
        raise InputError(f"names are text, so the {role} cannot be {name!r}; pass a str")
    if name in vocabulary:
        return vocabulary.get(name)
    if values and (labelled_id := _resolve_label(vocabulary, name, values)) >= 0:
        return labelled_id
    if name in Vocabulary(entity for triple in pending_triples for entity in triple[::2]):
        raise InputError(
            f"{name!r} is not embedded yet, because no path connects it to a trained entity; "
            "add a triple that does with extend"
        )
    if values and not vocabulary.format_suggestion(name):  # no name is similar, so suggest a label
        vocabulary = Vocabulary(label for owner, label in values.labels.items() if owner in vocabulary.ids_by_name)
    raise InputError(_describe_unknown_name(vocabulary, name, role))


def resolve_entity_ids(
    entities: Vocabulary, pending_triples: list[tuple[str, ...]], names: Iterable[str] | str | None
) -> Tensor:
    """Returns the ids of `names`, or of all entities for None. The result is one-dimensional even for a single str."""
    if names is None:
        return torch.arange(len(entities))
    if isinstance(names, str):
        names = [names]
    return torch.tensor([resolve_id(entities, name, "entity", pending_triples) for name in names], dtype=torch.int64)


def build_candidate_mask(entities: Vocabulary, rows: Rows, values: Values) -> Tensor:
    """Returns a mask of the entities that `rows` list by name or label. Unknown ones are reported."""
    names = [name for (name,) in rows.names]
    ids = [entities.get(name) if name in entities else _resolve_label(entities, name, values) for name in names]
    unknown_count = ids.count(-1)
    if unknown_count:
        row_index = ids.index(-1)
        problem = f"{rows.format_location(row_index)}: {_describe_unknown_name(entities, names[row_index], 'entity')}"
        if unknown_count == len(names):
            raise InputError(f"{problem} No candidate is known.")
        summary = f"{unknown_count:,} of {len(names):,} candidates are unknown and are ignored"
        log.warning("%s. The first is at %s", summary, problem)
    return torch.isin(torch.arange(len(entities)), torch.tensor(ids))


def report_unknown_names(
    graph: KnowledgeGraph, rows: Rows, is_unknown: Tensor, outcome: str, fatal: bool = True
) -> None:
    """Warns about the rows that have an unknown name.

    Args:
        graph: The graph in which the names were looked up.
        rows: The triples.
        is_unknown: `[len(rows), 3]` bool.
        outcome: What happens to those rows, such as "are left out".
        fatal: Raise `InputError` instead if every row has an unknown name.
    """
    row_count = int(is_unknown.any(1).sum())
    if not row_count:
        return
    graph.check_column_order(rows)  # a wrong order is the more useful explanation
    row_index, position = is_unknown.nonzero()[0].tolist()
    name = rows.names[row_index][position]
    if position == 1:
        description = _describe_unknown_name(graph.relations, name, "relation")
    else:
        description = _describe_unknown_name(graph.entities, name, "entity")
    problem = f"{rows.format_location(row_index)}: {description}"
    summary = f"{row_count:,} of {len(rows):,} rows hold an unknown name"
    if fatal and row_count == len(rows):
        raise InputError(f"{problem} In total, {summary}.")
    log.warning("%s and %s. The first is at %s", summary, outcome, problem)


def lookup_labelled_triples(graph: KnowledgeGraph, rows: Rows, labels: Tensor) -> LabelledTriples:
    """Returns the distinct rows whose names are all known, with their `labels`. Reports the other rows."""
    ids = graph.lookup_ids(rows.names)
    report_unknown_names(graph, rows, ids < 0, "are left out")
    return LabelledTriples(ids, labels).select_triples((ids >= 0).all(1)).drop_duplicates()


def parse_queries(graph: KnowledgeGraph, rows: Rows) -> Tensor:
    """Returns `[Q, 2]` entity and relation ids for the rows whose names are known. Reports the other rows.

    `(head, r, ?)` becomes `(head, r)`. `(?, r, tail)` becomes `(tail, r + len(graph.relations))`, the inverse of `r`.
    """
    is_target = torch.tensor([[is_placeholder(name) for name in row] for row in rows.names])
    is_malformed = is_target[:, 1] | (is_target[:, 0] == is_target[:, 2])
    if is_malformed.any():
        row_index = int(is_malformed.nonzero()[0])
        raise InputError(
            f"{rows.format_location(row_index)}: a query has ? for either its head or its tail, but this row is "
            f"{rows.names[row_index]!r}; write (head, relation, ?) or (?, relation, tail)"
        )
    ids = graph.lookup_ids(rows.names)
    is_unknown = (ids < 0) & ~is_target
    report_unknown_names(graph, rows, is_unknown, "are left out")
    head, relation, tail = ids.T
    tail_queries = torch.stack([head, relation], 1)
    head_queries = torch.stack([tail, relation + len(graph.relations)], 1)
    return torch.where(is_target[:, :1], head_queries, tail_queries)[~is_unknown.any(1)]
