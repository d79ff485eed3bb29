"""Schemas of input tables, and inference of a table's layout from its header and its first rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from kgfast.errors import InputError
from kgfast.io.filter_columns import RELATION_HEADING_PATTERN, FilterColumn, FilterType, infer_filter_type
from kgfast.io.normalization import (
    IRI_PATTERN,
    NUMBER_PATTERN,
    find_headings,
    is_boolean,
    is_heading_match,
    is_number,
    is_placeholder,
    normalize_name,
)
from kgfast.io.verdicts import ColumnType, classify_heading, is_verdict_heading, is_verdict_like, normalize_field

# Maps each column to patterns for its normalised heading, by descending priority. A pattern applies only if no heading
# matches an earlier one: in a table that has "subject", "source" is the triple's provenance and not its head.
# Schemas are compared by identity, so the copies of TRIPLES are distinct.
Schema = dict[str, tuple[str, ...]]
_SUFFIX = "(entity|node)?(name|id|uri|iri)?"
TRIPLES: Schema = {
    "head": (f"(head|subject){_SUFFIX}", f"(source|src|from|start){_SUFFIX}|(entity|node|e)1|subj?|[hs]"),
    "relation": (
        RELATION_HEADING_PATTERN,
        "(property|edge|metaedge)(type|name|id|label)?|type|label|[rp]",
        "(prop|pred|interaction)(type|name|id|label)?|kind",
    ),
    "tail": (
        f"(tail|object){_SUFFIX}",
        f"(target|dst|destination|to|end){_SUFFIX}|(entity|node|e)2|obj|[to]",
        f"(tgt|dest){_SUFFIX}",
    ),
}
QUERIES: Schema = dict(TRIPLES)  # with ? for the head or the tail
LABELLED: Schema = dict(TRIPLES)  # a label, if the rows have one, is kept as a fourth name
REMOVALS: Schema = dict(TRIPLES)  # extra columns may select the rows, as verdicts.py describes
PAIRS: Schema = {
    "left": (
        f"left{_SUFFIX}",
        f"(source|src|ours|kg1){_SUFFIX}|(entity|name|id|e)1",
        f"(subject|ltable){_SUFFIX}",
    ),
    "right": (
        f"right{_SUFFIX}",
        f"(target|tgt|dst|theirs|kg2){_SUFFIX}|(entity|name|id|e)2",
        f"(object|rtable){_SUFFIX}",
    ),
}
VALUES: Schema = {
    "entity": (f"(entity|subject|head){_SUFFIX}", "(item|node)(id|uri|iri)?|node1|subj?|[ehs]", "q?id|uri|iri"),
    "attribute": ("(attribute|attr|property|predicate|relation)(name|id|uri|iri)?", "prop|pred|key|field|label|[apr]"),
    "value": ("(attribute|attr|property)?value|literal", "object|tail|node2|val|obj|[otv]"),
}
NAMES: Schema = {"name": ()}

SAMPLE_ROWS = 1000  # the layout is inferred from this many rows
Sample = Sequence[Sequence[str]]

_MAX_REPR_LENGTH = 120
_NON_NAME_HEADING_PATTERN = "weight|score|confidence|count|id|index|time|timestamp|date|year|rank|unnamed0|"
# What pandas, Polars, R, Spark and Arrow call the columns of a table without a header.
_DEFAULT_HEADING_PATTERN = r"(column|col|field|unnamed|[cfvx])?\d*"
# An entity in RDF: <iri>, a bare IRI or a prefixed name. `?` matches too, so that it is later rejected as a query.
_RDF_NODE_PATTERN = rf"<[^<].*>$|{IRI_PATTERN}|([a-zA-Z][\w+.-]*)?:\S+$|\?$"
# A literal that cannot be mistaken for a name in any file: "x"@en, "1"^^<int>, 'x'@en or ^1850-01-01.
_TAGGED_LITERAL_PATTERN = r"""".*"(@[a-zA-Z][\w-]*$|\^\^)|'.*'@[a-zA-Z][\w-]*$|\^-?\d{4,}(-\d\d|/\d)"""
_KGTK_UNIT_PATTERN = r"Q\d+|([./]?(kg|mol|cd|ohms|Hz|lx|Wb|Pa|[msCKFMANVJHW])(-1|2|3)?)*"
# Any KGTK literal: a string, date, coordinate, extension, quantity, number or boolean. Elsewhere these may be names.
_KGTK_LITERAL_PATTERN = (
    r"""["^]|'.*'|@[-+.\d]|!\S*["^]"""
    rf"|({NUMBER_PATTERN}(\[.*\])?({_KGTK_UNIT_PATTERN})|0[xXoObB]\w+|True|False|)($|\|)"
)


@dataclass
class Layout:
    """Which column of a table has which role, and the notation of its fields."""

    columns: list[str]  # the headings, or the schema's column names if there is no header
    positions: list[int]  # of the schema's columns, in the schema's order, and of the label for LABELLED
    has_header: bool
    filters: list[FilterColumn] = field(default_factory=list)
    review_positions: list[int] = field(default_factory=list)  # of a removal file's extra columns
    entity_pattern: str = ""  # if set, a tail that does not match it is a literal
    literal_pattern: str = ""  # otherwise, a tail that matches this is one
    has_literal_syntax: bool = False  # literals are written like "text"@en, and need parsing
    has_angle_brackets: bool = False  # names are written like <iri>
    has_escaped_formulas: bool = False  # see `FORMULA_PATTERN`

    @property
    def required_positions(self) -> list[int]:
        """The positions of all columns that must be read."""
        return [*self.positions, *(column.position for column in self.filters), *self.review_positions]


def is_triple_schema(schema: Schema) -> bool:
    """Whether the rows are complete triples, unlike queries, values and pairs."""
    return schema is TRIPLES or schema is LABELLED or schema is REMOVALS


def count_name_columns(schema: Schema) -> int:
    """Returns how many leading columns of `schema` contain names. A value is free text, not a name."""
    return len(schema) - 1 if schema is VALUES else len(schema)


def match_schema(header: Sequence[str], schema: Schema) -> list[list[int]]:
    """Returns, for each column of `schema`, the positions in `header` that match its first pattern with any match."""
    candidates = []
    for patterns in schema.values():
        matches = (find_headings(header, pattern) for pattern in patterns)
        candidates.append(next(filter(None, matches), []))
    if schema is REMOVALS and not all(candidates):  # a removal file may list values
        value_candidates = match_schema(header, VALUES)
        if all(value_candidates):
            return value_candidates
    return candidates


def is_kgfast_header(header: Sequence[str], schema: Schema) -> bool:
    """Whether `header` contains the exact column names of `schema` in order, as kgfast's output does."""
    return " ".join(schema) in " ".join(header)


def format_truncated(value: Any) -> str:
    """Returns `repr(value)`, shortened for use in a message."""
    text = repr(value)
    return text if len(text) <= _MAX_REPR_LENGTH else f"{text[: _MAX_REPR_LENGTH - 3]}..."


def describe_columns(columns: Sequence[str]) -> str:
    return f"{len(columns)} ({', '.join(columns)[:200]})"


def format_header_advice(columns: Sequence[str], delimiter: str) -> str:
    """Says how to name `columns`. An empty `delimiter` means that the source is not a text file."""
    if delimiter:
        return f"add this header line at the top: {delimiter.join(columns)}"
    return f"pass a table whose columns are named {', '.join(columns)}"


def make_field_count_error(
    location: str,
    expected: str,
    fields: Sequence[Any],
    advice: str = "Supply exactly these columns, or name them in a header so that others can be ignored",
) -> InputError:
    return InputError(
        f"{location}: expected {expected}, found {len(fields)}: {format_truncated(list(fields))}. {advice}"
    )


def infer_layout(header: Sequence[str], sample: Sample, schema: Schema, location: str) -> Layout:
    """Assigns the columns by heading, or by position if `header` is empty or not recognised.

    The caller checks that the rows are as wide as the result's `columns`. `location` starts every error message.
    """
    if schema is VALUES:
        _check_long_format(header or sample[0], location)
    positions = _find_positions(header, sample, schema, location) if header else None
    if not positions:
        layout = _infer_positional_layout(sample, schema)
        if not _has_named_extra_column(header, layout, schema):
            return layout
        positions = list(range(len(schema)))
    _check_neo4j_export(header, sample, positions[0], positions[-1], location)
    if schema is QUERIES or schema is VALUES:
        return Layout(list(header), positions, True)

    extra_positions = [position for position in range(len(header)) if position not in positions]
    if schema is REMOVALS:
        return Layout(list(header), positions, True, review_positions=extra_positions)
    filter_columns = _find_filter_columns(header, extra_positions, sample, schema)
    label_positions = [column.position for column in filter_columns if column.filter_type is FilterType.LABEL]
    if schema is LABELLED and label_positions:
        # The label is read instead of filtering rows. Of several candidates, the one headed "label" is preferred.
        exact_positions = [position for position in find_headings(header, "label") if position in label_positions]
        positions.append((exact_positions or label_positions)[0])
        filter_columns = [column for column in filter_columns if column.filter_type is not FilterType.LABEL]
    return Layout(list(header), positions, True, filter_columns)


def infer_table_layout(
    headings: list[str], sample: Sample, schema: Schema, source: str, index_columns: Sequence[str] = ()
) -> tuple[Layout, list[int]]:
    """Infers the layout of a DataFrame or Parquet file, which always has `headings`.

    Unless the headings name every column of `schema`, the pandas `index_columns` are dropped first, except
    those that may say which rows are wrong.

    Returns:
        The layout, and the table's index of each of the layout's columns.
    """
    table_indices = list(range(len(headings)))
    if not all(match_schema(headings, schema)):
        dropped_headings = [name for name in headings if name in index_columns and not _may_hold_verdicts(name, schema)]
        table_indices = [index for index in table_indices if headings[index] not in dropped_headings]
        headings = [headings[index] for index in table_indices]
        sample = [[row[index] for index in table_indices] for row in sample]
    layout = infer_layout(headings, sample, schema, source)
    if len(layout.columns) != len(headings):
        raise make_field_count_error(f"the columns of {source}", describe_columns(list(schema)), headings)
    detect_notation(layout, headings, sample, schema)
    return layout, table_indices


def _may_hold_verdicts(index_heading: str, schema: Schema) -> bool:
    if schema is REMOVALS:
        return not index_heading.startswith("__") and classify_heading(index_heading) is not ColumnType.METADATA
    return (is_triple_schema(schema) or schema is PAIRS) and is_verdict_heading(index_heading)


def _has_named_extra_column(header: Sequence[str], positional_layout: Layout, schema: Schema) -> bool:
    """Whether the last heading of an unrecognised `header` must determine the meaning of its column."""
    if len(header) != len(schema) + 1 or is_heading_match(header[-1], _DEFAULT_HEADING_PATTERN):
        return False
    if is_verdict_heading(header[-1]):
        return is_triple_schema(schema) or schema is PAIRS
    return is_triple_schema(schema) and len(positional_layout.columns) == len(header)


def _get_column(sample: Sample, position: int) -> list[str]:
    return [row[position] for row in sample if position < len(row)]


def _is_boolean_column(sample: Sample, position: int) -> bool:
    distinct_fields = set(_get_column(sample, position))
    return bool(distinct_fields) and all(map(is_boolean, distinct_fields))


def _is_confidence(text: str) -> bool:
    """Integers above 1 do not count, because such a row is more likely a triple of ids than a pair."""
    return is_boolean(text) or (is_number(text) and not text.strip().isdigit())


def _find_positions(header: Sequence[str], sample: Sample, schema: Schema, location: str) -> list[int] | None:
    """Returns the position of each column of `schema`, or None if more than one of them has no known heading."""
    if sum(map(bool, match_schema(header, schema))) < max(len(schema) - 1, 1):
        return None
    # "label" is the relation in KGTK and Gephi, but not if the column contains booleans.
    label_positions = [position for position in find_headings(header, "label") if _is_boolean_column(sample, position)]
    masked_header = ["" if position in label_positions else heading for position, heading in enumerate(header)]
    candidates = match_schema(masked_header, schema)

    # A column without a known heading takes the one position that is left, if exactly one could contain names.
    excluded_positions = {*chain(*candidates), *find_headings(header, _NON_NAME_HEADING_PATTERN)}
    unassigned = [position for position in range(len(header)) if position not in excluded_positions]
    if not unassigned and len(header) == len(schema) and candidates[1]:
        unassigned = find_headings(header, "id")  # as in `id, relation, tail`

    positions = []
    for column, matches in zip(schema, candidates, strict=True):
        if len(matches) > 1:
            headings = " and ".join(repr(header[position]) for position in matches)
            raise InputError(f"{location}: {headings} could each be the {column}; rename the correct one to {column}")
        matches = matches or [position for position in unassigned if not _is_boolean_column(sample, position)]
        if len(matches) != 1:
            raise InputError(
                f"{location}: no heading in {format_truncated(list(header))} identifies the {column}; "
                f"rename that column to {column}"
            )
        positions.append(matches[0])
    return positions


def _find_filter_columns(
    header: Sequence[str], extra_positions: list[int], sample: Sample, schema: Schema
) -> list[FilterColumn]:
    filter_columns = []
    ambiguous_columns = []
    for position in extra_positions:
        filter_type = infer_filter_type(header[position], _get_column(sample, position), schema is PAIRS)
        if filter_type is FilterType.AMBIGUOUS:
            ambiguous_columns.append(FilterColumn(position, header[position], filter_type))
        elif filter_type is not None:
            filter_columns.append(FilterColumn(position, header[position], filter_type))
    # If the table has a label column, its other boolean columns are not labels.
    has_label = any(column.filter_type is FilterType.LABEL for column in filter_columns)
    return filter_columns if has_label else filter_columns + ambiguous_columns


def _infer_positional_layout(sample: Sample, schema: Schema) -> Layout:
    """Assigns the columns in the schema's order. One extra column is accepted if its contents identify it."""
    columns = list(schema)
    positions = list(range(len(schema)))
    extra_position = len(schema)
    if sample and len(sample[0]) == len(schema) + 1:
        extra_fields = _get_column(sample, extra_position)
        if schema is LABELLED:
            return Layout([*columns, "label"], [*positions, extra_position], False)
        if schema is TRIPLES and _is_boolean_column(sample, extra_position):
            label_column = FilterColumn(extra_position, "label", FilterType.LABEL)
            return Layout([*columns, "label"], positions, False, [label_column])
        if schema is REMOVALS and any(map(is_verdict_like, map(normalize_field, extra_fields))):
            return Layout([*columns, "verdict"], positions, False, review_positions=[extra_position])
        if schema is PAIRS and all(map(_is_confidence, extra_fields)):
            confidence_column = FilterColumn(extra_position, "confidence", FilterType.CONFIDENCE)
            return Layout([*columns, "confidence"], positions, False, [confidence_column])
    return Layout(columns, positions, False)


def _check_neo4j_export(
    header: Sequence[str], sample: Sample, head_position: int, tail_position: int, location: str
) -> None:
    heads = _get_column(sample, head_position)
    if "_labels" in header and not all(heads):
        raise InputError(
            f"{location}: this APOC export mixes nodes with edges; export only the relationships, "
            "or delete the rows whose _start is empty"
        )
    # In `:START_ID(Actor)`, Actor is an id space. Different id spaces often both count from 1.
    id_space_matches = (re.search(r"_ID\((.+?)\)", header[position]) for position in (head_position, tail_position))
    id_spaces = {match[1] for match in id_space_matches if match}
    shared_ids = set(filter(str.isdigit, heads)) & set(_get_column(sample, tail_position))
    if len(id_spaces) > 1 and shared_ids:
        raise InputError(
            f"{location}: {min(shared_ids)!r} is an id in both {' and '.join(sorted(id_spaces))}, so two nodes would "
            "be merged into one entity; make the ids unique, for example with a prefix"
        )


def _check_long_format(first_row: Sequence[str], location: str) -> None:
    """Rejects a wide table such as `id, name, description`, in which each name would be read as an attribute."""
    is_long_format = find_headings(first_row, VALUES["attribute"][0]) or match_schema(first_row, VALUES)[2]
    starts_with_id = find_headings(first_row[:1], "(entity|item|node|q)?id|entity|uri|iri")
    if starts_with_id and not is_long_format:
        raise InputError(
            f"{location}: the header {format_truncated(list(first_row))} seems to have a column for each attribute. "
            "Convert the table to one row per value, for example with pandas.melt, with the headings entity, "
            "attribute, value"
        )


def detect_notation(layout: Layout, header: Sequence[str], sample: Sample, schema: Schema) -> bool:
    """Detects SPARQL's and KGTK's notations, and sets the corresponding fields of `layout`.

    Heads are never literals, so they show what a name looks like in this table.

    Returns:
        Whether the table is in a notation of its own, in which a reader must not strip quotes: they mark literals.
    """
    # A schema with fewer than three columns repeats its last one.
    heads, relations, tails = (_get_column(sample, layout.positions[min(index, len(schema) - 1)]) for index in range(3))
    heads = [normalize_name(head) for head in heads if not is_placeholder(head)]
    tagged_literal_count = sum(bool(re.match(_TAGGED_LITERAL_PATTERN, tail)) for tail in tails)
    is_kgfast_output = is_kgfast_header(header, schema)
    is_sparql = bool(header) and header[0].startswith("?")
    is_kgtk = {"node1", "node2"} <= set(header)
    is_rdf = any(head.startswith("<") for head in heads) and all(
        re.match(f"a$|{_RDF_NODE_PATTERN}", normalize_name(relation)) for relation in relations
    )
    if is_kgfast_output and schema is not VALUES:
        # kgfast writes no literals, so without one the brackets are part of the names.
        is_rdf &= any(tail.startswith('"') for tail in tails)
    if heads and (is_rdf or is_sparql):
        layout.has_angle_brackets = all(re.match(f"<<|{_RDF_NODE_PATTERN}", head) for head in heads)
    else:
        layout.has_angle_brackets = False

    if schema is VALUES:
        # A value may be any text, so a minority that look like literals is no evidence.
        is_export = is_kgtk or (layout.has_angle_brackets and (is_sparql or tagged_literal_count > 0))
        layout.has_literal_syntax = (bool(heads) and is_export) or 2 * tagged_literal_count > len(tails)
        return layout.has_literal_syntax
    if layout.has_angle_brackets:  # SPARQL's TSV
        layout.entity_pattern = _RDF_NODE_PATTERN if is_triple_schema(schema) else ""
        layout.has_literal_syntax = True
        return True
    if is_kgfast_output or not is_triple_schema(schema):
        return False

    # Tagged literals are always recognised, since the first one may come after the sample.
    layout.literal_pattern = _TAGGED_LITERAL_PATTERN
    layout.has_literal_syntax = True
    if not heads or any(head.startswith('"') for head in heads):
        return False
    if (tagged_literal_count or is_kgtk) and not any(re.match(_KGTK_LITERAL_PATTERN, head) for head in heads):
        layout.literal_pattern = _KGTK_LITERAL_PATTERN
        return True
    if tagged_literal_count:  # some heads look like numbers, so only quoted strings are literals too
        layout.literal_pattern += '|".*"$'
        return True
    if all(re.match(IRI_PATTERN, name) for name in heads + relations):  # SPARQL's CSV has no brackets or tags
        layout.entity_pattern = _RDF_NODE_PATTERN
        layout.has_literal_syntax = False
    return False
