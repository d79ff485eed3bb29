"""Distinguishes header lines from rows of data, in text files that may or may not have a header."""

import re
from collections.abc import Sequence, Set

import numpy as np

from kgfast.errors import InputError, log
from kgfast.io.columns import TRIPLES, VALUES, Schema, format_truncated, match_schema
from kgfast.io.names import Rows
from kgfast.io.normalization import IRI_PATTERN, find_headings, is_number, is_placeholder
from kgfast.io.verdicts import ColumnType, Verdict, normalize_field, parse_verdict

# With fewer triples than this, it is normal for a row to share no name with the others.
MIN_EVIDENCE_ROWS = 20
# Labels that are also verdict headings, each with its opposite.
_LABEL_PAIRS = (
    {"true", "false"},
    {"positive", "negative"},
    {"wahr", "falsch"},
    {"vrai", "faux"},
    {"verdadero", "falso"},
)


def has_all_headings(fields: Sequence[str], schema: Schema) -> bool:
    """Whether `fields` has a known heading for every column. A row with a score or a `?` is data regardless."""
    return (
        all(match_schema(fields, schema))
        and not any(map(is_number, fields[1:]))
        and not any(map(is_placeholder, fields))
    )


def _collect_known_headings(fields: Sequence[str], schema: Schema) -> list[str]:
    return [fields[positions[0]] for positions in match_schema(fields, schema) if positions]


def is_header(fields: Sequence[str], data_names: Set[str], schema: Schema, is_first_row: bool) -> bool:
    """Decides whether `fields`, which satisfy `has_all_headings`, are a header or a triple such as `e1 r e2`.

    They are a triple if their words also occur in `data_names`, the fields of the other rows.
    """
    # Primary headings need no evidence from `data_names`, which could mislead: `audit` writes "head" and "tail" in its
    # `end` column.
    is_wide = len(fields) > len(schema) + 1
    if (is_first_row or is_wide) and all(find_headings(fields, patterns[0]) for patterns in schema.values()):
        return True
    headings = _collect_known_headings(fields, schema)
    max_shared_count = 0 if all(len(heading) <= 2 for heading in headings) else 1
    return sum(heading in data_names for heading in headings) <= max_shared_count


def is_partial_header(fields: Sequence[str], next_fields: Sequence[str], schema: Schema) -> bool:
    """Decides whether a row that shares no name with any other is a header, although not all its headings are known."""
    if len(fields) < len(schema) or any(is_number(field) or is_placeholder(field) for field in fields):
        return False
    if all(re.fullmatch(r"\?\w+", field) for field in fields):  # variables in SPARQL's TSV
        return True
    is_above_iris = len(next_fields) > 1 and all(re.match(f"<?({IRI_PATTERN})", field) for field in next_fields[:2])
    if is_above_iris and len(fields) == len(schema) and all(map(str.isidentifier, fields)):  # and in its CSV
        return True
    if schema is VALUES:  # only primary headings count, because `Q1 label Object` is data
        schema = {column: patterns[:1] for column, patterns in schema.items()}

    # Two known headings are required, so a header of pairs cannot be partial. Headings such as `r` or `node1` are also
    # plausible names, so they suffice only in a wide row.
    headings = _collect_known_headings(fields, schema)
    has_distinctive_heading = any(len(heading) > 2 and not heading[-1].isdigit() for heading in headings)
    is_wide = len(fields) > len(schema) + 1
    return bool(next_fields) and len(headings) >= 2 and (has_distinctive_heading or is_wide)


def is_verdict_header(fields: Sequence[str], next_rows: Sequence[Sequence[str]], location: str) -> bool:
    """Decides whether a first row that ends in a verdict heading, such as `person property thing wrong`, is a header.

    Under that heading 1 marks a wrong row, and without a header a true one. So an ambiguous row raises `InputError`.
    """
    rows = [row for row in next_rows if len(row) == len(fields)]
    if not rows:
        return False
    heading = normalize_field(fields[-1])
    if parse_verdict(heading, ColumnType.VERDICT) is None:  # it cannot be a label
        return True

    spellings = {row[-1] for row in rows}
    verdicts = {label: parse_verdict(label, ColumnType.UNKNOWN) for label in map(normalize_field, spellings)}
    labels = {label for label, verdict in verdicts.items() if verdict is not Verdict.UNDECIDED}
    is_triple = len(fields) > len(TRIPLES)
    shares_relation = is_triple and any(row[1] == fields[1] for row in next_rows if len(row) > 1)
    if label_pair := next((pair for pair in _LABEL_PAIRS if heading in pair), None):
        similar_labels = labels & label_pair
        differs_in_case = heading in labels and fields[-1] not in spellings  # `falsch` above `FALSCH`
        is_plausible_data = shares_relation or not differs_in_case
    else:
        similar_labels = {label for label in labels if verdicts[label] is not None}
        is_plausible_data = shares_relation or not is_triple

    if labels == similar_labels and is_plausible_data:
        return False
    if labels and not similar_labels and not shares_relation:
        return True
    name_headings = "head, relation, tail" if is_triple else "left, right"
    raise InputError(
        f"{location}: {format_truncated(list(fields))} may be a header or a row of data, so the meaning of the column "
        f"{fields[-1]!r} is unclear. Start the file with a header that names the other columns {name_headings}"
    )


def has_unrecognized_header(rows: Rows) -> bool:
    """Decides, after a whole file of triples was read, whether its first row is a header.

    That requires that it shares no name with any other row. A valid triple may also share none, so a row that
    does not resemble a header is kept, with a warning if it consists of plain words.
    """
    if rows.has_header or not rows.delimiter or len(rows) < MIN_EVIDENCE_ROWS:
        return False
    codes = rows.names.codes[:, :3]
    # The relation column is searched first, as it is the most likely to have a match.
    if any(np.isin(codes[1:, position], codes[0]).any() for position in (1, 0, 2)):
        return False

    first_row = rows.names[0][:3]
    is_numbered = re.fullmatch(r"(\D*)(0 \1[1] \1[2]|1 \1[2] \1[3])", " ".join(first_row))  # `0 1 2` or R's `V1 V2 V3`
    has_primary_heading = any(find_headings(first_row, patterns[0]) for patterns in TRIPLES.values())
    if is_numbered or has_primary_heading or len(_collect_known_headings(first_row, TRIPLES)) > 1:
        return True
    if re.fullmatch(r"[^\W\d]+", "".join(first_row).replace(" ", "")):
        log.warning(
            "%s: %s shares no name with the other rows and was read as a triple; if it is a header, delete it",
            rows.format_location(0),
            first_row,
        )
    return False
