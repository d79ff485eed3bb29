"""Attribute values, stored as rows of `(name, attribute, text)`, and the human-readable labels among them."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

from kgfast.data.knowledge_graph import KnowledgeGraph
from kgfast.errors import NoRowsError, log
from kgfast.io import VALUES, Source, Table, read_rows
from kgfast.io.names import ValueRow
from kgfast.io.normalization import normalize_name

_LABEL_ATTRIBUTE = re.compile(
    r"(?P<prefix>.*[/#:])?(?:(?:pref)?label|(?P<name>name))>?(?:@(?P<language>[\w-]+))?", re.IGNORECASE
)
_PREFERRED_LANGUAGES = ("", "en", "mul")  # Wikidata uses `mul` for a label that is the same in all languages
_CONTROL_CHARACTERS = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029]+")  # line breaks and terminal escape codes
_NAME_COLUMNS = ("head", "relation", "tail", "neighbor", "entity", "replacement")  # of result tables
_LabelRank = tuple[bool, ...]


def read_values(source: Source, role: str = "values") -> list[ValueRow]:
    """Returns the rows of a table of values, or the literals of RDF. Raises `NoRowsError` if all are empty."""
    return read_rows(source, VALUES, role).values


def read_new_values(source: Source | None, role: str = "values") -> list[ValueRow]:
    """Like `read_values`, but `source` may be None or, with a warning, empty."""
    try:
        return [] if source is None else read_values(source, role)
    except NoRowsError as error:
        log.warning("%s, so none is added", error)
        return []


def respell_values(graph: KnowledgeGraph, rows: list[ValueRow], warns: bool = True) -> list[ValueRow]:
    """Returns `rows` with their names spelled as in `graph`.

    Rows of other names are kept, because a later update may add those names. They are reported if `warns` is true.
    """
    if not rows:
        return rows
    unmatched_names = {row[0] for row in rows} - graph.entities.ids_by_name.keys() - graph.relations.ids_by_name.keys()
    respellings = graph.relations.find_respellings(unmatched_names) | graph.entities.find_respellings(unmatched_names)
    unknown_names = unmatched_names - respellings.keys()
    if warns and unknown_names:
        log.warning(
            "Names that have values but no triple: %s, such as %r. Their values are stored; check the spelling if "
            "they should be in the graph",
            f"{len(unknown_names):,}",
            min(unknown_names),
        )
    if not respellings:
        return rows
    return [(respellings.get(name, name), attribute, text) for name, attribute, text in rows]


def format_labelled_name(name: str, labels: Mapping[str, str]) -> str:
    """Returns "name (label)", or just `name` if it has no different label."""
    return name if labels.get(name, name) == name else f"{name} ({labels[name]})"


def add_label_columns(table: Table[Any], labels: Mapping[str, str]) -> Table[Any]:
    """Returns `table` with an extra column such as `head_label` for each column of names."""
    label_columns = {
        f"{column}_label": [labels.get(row[position], "") for row in table]
        for position, column in enumerate(table.columns)
        if column in _NAME_COLUMNS
    }
    return table.with_columns(**label_columns)


def inline_labels(table: Table[Any], labels: Mapping[str, str]) -> Table[Any]:
    """Returns a copy of `table` for display, in which each name is followed by its label."""
    name_columns = [column for column in table.columns if column in _NAME_COLUMNS] if labels else []
    result = copy.copy(table)
    result[:] = (
        row._replace(**{column: format_labelled_name(getattr(row, column), labels) for column in name_columns})
        for row in table
    )
    return result


def _rank_label_attribute(attribute: str) -> _LabelRank | None:
    """Returns a sort key that is lowest for the preferred label, or None if `attribute` is not a label.

    A plain `label` is the lowest, so a manually written file overrides a graph's `rdfs:label`.
    """
    match = _LABEL_ATTRIBUTE.fullmatch(attribute)
    if match is None:
        return None
    language = (match["language"] or "").lower().partition("-")[0]
    return language not in _PREFERRED_LANGUAGES, bool(match["name"]), bool(language), bool(match["prefix"])


def _normalize_text(text: str) -> str:
    """Returns `text` normalised like a name, with a space for each run of control characters."""
    return normalize_name(text if text.isprintable() else _CONTROL_CHARACTERS.sub(" ", text))


def _make_match_key(row: tuple[str, ...]) -> tuple[str, str, str]:
    name, attribute, text = row
    return normalize_name(name), normalize_name(attribute), _normalize_text(text)


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Values:
    """An immutable set of `(name, attribute, text)` rows. A name is an entity or a relation. Indexes are lazy."""

    _raw_rows: tuple[ValueRow, ...]  # in any order, and possibly with duplicates

    def __init__(self, rows: Iterable[ValueRow] = ()) -> None:
        object.__setattr__(self, "_raw_rows", tuple(map(tuple, rows)))

    @cached_property
    def rows(self) -> list[ValueRow]:
        """The distinct rows, sorted."""
        # Unlike a set, a dict keeps the order, so sorting rows that were saved sorted is fast.
        return sorted(dict.fromkeys(self._raw_rows))

    def __len__(self) -> int:
        return len(self.rows)

    def __bool__(self) -> bool:
        return bool(self._raw_rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Values) and self.rows == other.rows

    def replace_values(self, rows: Iterable[ValueRow]) -> "Values":
        """Returns these values plus `rows`, which replace all old values with the same name and attribute."""
        replacements = Values(rows)
        if not replacements:
            return self
        if not self:
            return replacements
        replaced_keys = {row[:2] for row in replacements._raw_rows}
        return Values([*(row for row in self._raw_rows if row[:2] not in replaced_keys), *replacements._raw_rows])

    def append_values(self, rows: Iterable[ValueRow]) -> "Values":
        """Returns these values plus `rows`, without replacing any."""
        additions = list(rows)
        return Values([*self._raw_rows, *additions]) if additions else self

    def remove_rows(self, rows: Iterable[tuple[str, ...]]) -> tuple["Values", set[tuple[str, ...]]]:
        """Returns the values that remain without `rows`, and those of `rows` that matched a value.

        A space in a row's text matches a line break or a tab, which a file of triples cannot contain.
        """
        rows_by_key = defaultdict(list)
        for row in rows:
            rows_by_key[_make_match_key(row)].append(row)
        names = {name for name, _, _ in rows_by_key}
        remaining_values = []
        matched_rows: set[tuple[str, ...]] = set()
        for value in self._raw_rows:
            matches = rows_by_key.get(_make_match_key(value)) if normalize_name(value[0]) in names else None
            if matches:
                matched_rows.update(matches)
            else:
                remaining_values.append(value)
        return (Values(remaining_values) if matched_rows else self), matched_rows

    @cached_property
    def names(self) -> set[str]:
        """The entities and relations that have a value."""
        return {name for name, _, _ in self._raw_rows}

    def group_by_name(self) -> dict[str, list[tuple[str, str]]]:
        """Returns the sorted `(attribute, text)` pairs of each name."""
        return {name: [row[1:] for row in rows] for name, rows in groupby(self.rows, itemgetter(0))}

    def _iterate_labels(self) -> Iterator[tuple[str, _LabelRank, str]]:
        """Yields the name, rank and text of every non-blank label, in any language."""
        rank_attribute = cache(_rank_label_attribute)
        for name, attribute, text in self._raw_rows:
            rank = rank_attribute(attribute)
            if rank is not None and (label := _normalize_text(text)):
                yield name, rank, label

    @cached_property
    def labels(self) -> dict[str, str]:
        """The preferred label of each name that has one. Of labels with equal rank, it is the alphabetically first."""
        best_labels: dict[str, tuple[_LabelRank, str]] = {}
        for name, rank, label in self._iterate_labels():
            if name not in best_labels or (rank, label) < best_labels[name]:
                best_labels[name] = rank, label
        return {name: label for name, (_, label) in best_labels.items()}

    @cached_property
    def _label_index(self) -> dict[str, list[tuple[str, str]]]:
        """Maps each case-folded label to its `(name, label)` pairs."""
        index = defaultdict(list)
        for name, _, label in self._iterate_labels():
            index[label.casefold()].append((name, label))
        return index

    def find_labelled_names(self, label: str) -> list[str]:
        """Returns the names that have `label` in any language. Case is ignored only if there is no exact match."""
        label = _normalize_text(label)
        matches = self._label_index.get(label.casefold(), [])
        exact_names = {name for name, spelling in matches if spelling == label}
        return sorted(exact_names or {name for name, _ in matches})
