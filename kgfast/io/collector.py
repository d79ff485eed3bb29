"""The last stage of every reader: skips false rows, separates literals, and encodes and validates the names."""

import re
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kgfast import _budgets
from kgfast.errors import InputError, NoRowsError, UnreadableFileError, log
from kgfast.io.arrow_arrays import convert_to_numpy, make_text_array, match_prefix, take_elements
from kgfast.io.column_order import check_order_by_overlap
from kgfast.io.columns import REMOVALS, TRIPLES, VALUES, Layout, Schema, format_truncated, is_triple_schema
from kgfast.io.filter_columns import FilterColumn
from kgfast.io.headers import has_unrecognized_header
from kgfast.io.name_encoder import NameEncoder
from kgfast.io.names import NameRows, Rows, ValueRow
from kgfast.io.normalization import (
    BLANKS,
    FORBIDDEN_CHARACTER_PATTERN,
    FORMULA_PATTERN,
    is_placeholder,
    normalize_name,
    parse_literal,
)
from kgfast.io.verdicts import Column, UnclearRowError, Verdict, normalize_field, select_removals

TextBlock = tuple[str, int]  # complete lines of a file, and the number of the first line
LITERAL_TAIL_CAUSE = "whose tail is a value rather than an entity"
# The limit on rows and on distinct names. Both are indexed in int32, and one more batch must not overflow.
_MAX_COUNT = 2_000_000_000
# A fast filter that matches every name for which `_describe_invalid_name` can return a problem.
_SUSPECT_NAME_PATTERN = f'^[{BLANKS}?"]*$|[\\t\\n\\r\\x00]'


class _Batch(NamedTuple):
    row_numbers: NDArray[np.int64]
    columns: dict[int, Any]  # an Arrow string array for each position that `layout` requires
    layout: Layout


class _ReviewedBatch(NamedTuple):
    batch: _Batch
    verdicts: NDArray[np.int8]
    column_description: str  # of the verdict columns, for messages


def _concatenate_batches(batches: list[_Batch]) -> _Batch:
    """All `batches` must have the same layout."""
    layout = batches[0].layout
    columns = {
        position: pa.concat_arrays([batch.columns[position] for batch in batches])
        for position in layout.required_positions
    }
    return _Batch(np.concatenate([batch.row_numbers for batch in batches]), columns, layout)


def _encode_review_column(batch: _Batch, position: int) -> Column:
    encoded = batch.columns[position].dictionary_encode()
    heading = batch.layout.columns[position] if batch.layout.has_header else ""
    distinct_fields = [normalize_field(field) for field in encoded.dictionary.to_pylist()]
    return Column(heading, position, distinct_fields, convert_to_numpy(encoded.indices))


def _iterate_triples(reviewed: _ReviewedBatch, verdict: Verdict) -> Iterable[tuple[tuple[str, ...], int]]:
    """Yields the normalised triple and the row number of each row that has `verdict`."""
    batch = reviewed.batch
    indices = np.flatnonzero(reviewed.verdicts == verdict)
    columns = [take_elements(batch.columns[position], indices).to_pylist() for position in batch.layout.positions]
    triples = zip(*(map(normalize_name, column) for column in columns), strict=True)
    return zip(triples, batch.row_numbers[indices].tolist(), strict=True)


def _unescape_names(columns: list[Any], layout: Layout) -> list[Any]:
    """Strips the angle brackets of IRIs, or the apostrophes that escape formulas, if `layout` has them."""
    if layout.has_angle_brackets:
        pattern = f"^[{BLANKS}]*<(.+)>[{BLANKS}]*$"
    elif layout.has_escaped_formulas:
        pattern = f"^'({FORMULA_PATTERN})"
    else:
        return columns
    return [pc.replace_substring_regex(column, pattern, r"\1", max_replacements=1) for column in columns]


def _find_literal_tails(tails: Any, layout: Layout) -> NDArray[np.bool_]:
    if layout.entity_pattern:
        return ~match_prefix(pc.utf8_trim(tails, BLANKS), layout.entity_pattern)
    return match_prefix(tails, layout.literal_pattern)


class RowCollector:
    """Accumulates the rows of one source. A reader calls the `add_` methods, from within `collect_rows`.

    Args:
        source: The file or argument, as messages name it.
        unit: What the row numbers count: "line" or "row".
        schema: The expected columns.
        keeps_values: Return rows whose tail is a literal in `Rows.values`, instead of skipping them.
    """

    def __init__(self, source: str, unit: str, schema: Schema, keeps_values: bool = False) -> None:
        self.source = source
        self.location_prefix = f"{source}, {unit}"
        self.schema = schema
        self.keeps_values = keeps_values or schema is VALUES
        self.delimiter = ""  # set by the reader of delimited text
        self.new_names: dict[str, str] = {}  # replacements to apply at the end; no new name may already be in use
        self._unit = unit
        self._values: list[ValueRow] = []
        self._layouts: list[Layout] = []  # one for each header
        self._skipped_rows: dict[str, tuple[int, int]] = {}  # for each cause, the first row number and the count
        self._row_numbers = array("i")
        self._encoder = NameEncoder()
        self._review_batches: list[_Batch] = []  # of a removal file, buffered until its columns are complete

    def collect_rows(self, read_source: Callable[["RowCollector"], None]) -> Rows:
        """Calls `read_source(self)`, and returns the validated rows that it added. Warns about skipped rows."""
        try:
            read_source(self)
            self._add_reviewed_rows()
        except InputError as error:
            # The first error in the file is reported, so an invalid name in an earlier row takes precedence.
            if self._row_numbers and not isinstance(error, UnreadableFileError):
                self._build_rows()
            raise
        if not self._row_numbers and not self._values:
            content = "values" if self.schema is VALUES else "rows"
            exceptions = f" other than {self._summarize_skipped_rows()}" if self._skipped_rows else ""
            raise NoRowsError(f"{self.source} has no {content}{exceptions}")

        if self._row_numbers:
            rows = self._build_rows()
        else:
            rows = Rows(self.location_prefix, np.empty(0, np.int32), NameRows.create_empty(3))
        for layout in self._layouts:
            for filter_column in layout.filters:
                filter_column.check_unambiguous(self.source)
        if rows and is_triple_schema(self.schema):
            if has_unrecognized_header(rows):
                self.record_skipped_rows(f"read as a header, {format_truncated(rows.names[0])}", rows.numbers[0])
                rows = replace(rows, numbers=rows.numbers[1:], names=rows.names[1:])
            check_order_by_overlap(rows)
        if self._skipped_rows:
            log.warning("%s: rows left out: %s", self.source, self._summarize_skipped_rows())
        if self.new_names:
            self._values = [(self.new_names.get(name, name), attribute, text) for name, attribute, text in self._values]
        return replace(rows, values=self._values) if self._values else rows

    def record_skipped_rows(self, cause: str, first_row_number: int, count: int = 1) -> None:
        """`cause` follows the count in the warning, as in "3 marked as false"."""
        previous_first, previous_count = self._skipped_rows.get(cause, (first_row_number, 0))
        self._skipped_rows[cause] = min(previous_first, first_row_number), previous_count + count

    def add_value(self, entity: str, attribute: str, text: str, language: str = "") -> None:
        """Adds a value unless a field is blank. A `language` is appended to the attribute, as in `label@en`."""
        entity = normalize_name(entity)
        attribute = normalize_name(attribute)
        if entity and attribute and text.strip(BLANKS):
            attribute = f"{attribute}@{language.lower()}" if language else attribute
            self._values.append((sys.intern(entity), sys.intern(attribute), text))

    def add_rows(self, rows: Iterable[tuple[int, Sequence[Any]]], layout: Layout) -> None:
        """Adds `(row_number, fields)` pairs, with one field for each of `layout.columns`.

        If the iterator raises, the earlier rows are still added, because one of them may contain an earlier error.
        """
        pending_rows: list[tuple[int, Sequence[Any]]] = []
        try:
            for row in rows:
                pending_rows.append(row)
                if len(pending_rows) == _budgets.MAX_CHUNK_ROWS:
                    full_batch = pending_rows
                    pending_rows = []  # first, so that `finally` does not add the batch again
                    self._add_row_batch(full_batch, layout)
        finally:
            self._add_row_batch(pending_rows, layout)

    def add_columns(self, row_numbers: NDArray[np.int64], columns: dict[int, Any], layout: Layout) -> None:
        """Adds a batch of rows. `columns` has an Arrow string array for each of `layout.required_positions`."""
        batch = _Batch(row_numbers, columns, layout)
        if len(row_numbers) and layout.review_positions:
            self._review_batches.append(batch)
        else:
            self._encode_batch(batch)

    def _add_row_batch(self, rows: list[tuple[int, Sequence[Any]]], layout: Layout) -> None:
        # Names must already be strings. Other fields, such as labels, are converted.
        name_positions = layout.positions[: len(self.schema)]
        fields_by_position = {
            position: [row[position] if position in name_positions else str(row[position]) for _, row in rows]
            for position in layout.required_positions
        }
        try:
            columns = {position: make_text_array(fields) for position, fields in fields_by_position.items()}
        except (TypeError, UnicodeEncodeError):
            for row_number, row in rows:
                if problem := self._describe_invalid_name([row[position] for position in name_positions]):
                    raise InputError(f"{self.location_prefix} {row_number}: {problem}") from None
            raise
        self.add_columns(np.array([row_number for row_number, _ in rows]), columns, layout)

    def _add_reviewed_rows(self) -> None:
        """Adds the rows of a removal file that its verdict columns select. Each header applies to the rows below it."""
        reviewed_batches = [
            self._parse_verdicts(_concatenate_batches(list(batches)))
            for _, batches in groupby(self._review_batches, lambda batch: id(batch.layout))
        ]
        row_number_by_kept_triple: dict[tuple[str, ...], int] = {}
        for reviewed in reviewed_batches:
            row_number_by_kept_triple.update(_iterate_triples(reviewed, Verdict.KEEP))

        for reviewed in reviewed_batches:
            for triple, row_number in _iterate_triples(reviewed, Verdict.REMOVE):
                if triple in row_number_by_kept_triple:
                    raise InputError(
                        f"{self.location_prefix} {row_number}: {format_truncated(triple)} is marked for removal here, "
                        f"but to be kept at {self.location_prefix} {row_number_by_kept_triple[triple]}; "
                        "delete one of the two rows"
                    )
            row_numbers, columns, layout = reviewed.batch
            is_removed = reviewed.verdicts == Verdict.REMOVE
            self._record_skipped_row_numbers(
                f"not marked for removal in {reviewed.column_description}", row_numbers[~is_removed]
            )
            indices = np.flatnonzero(is_removed)
            name_columns = {position: take_elements(columns[position], indices) for position in layout.positions}
            self._encode_batch(_Batch(row_numbers[indices], name_columns, layout))

    def _parse_verdicts(self, batch: _Batch) -> _ReviewedBatch:
        columns = [_encode_review_column(batch, position) for position in batch.layout.review_positions]
        try:
            verdicts, verdict_columns = select_removals(columns, len(batch.row_numbers), batch.layout.has_header)
        except UnclearRowError as error:
            raise InputError(f"{self.location_prefix} {batch.row_numbers[error.row_index]}: {error}") from None
        return _ReviewedBatch(batch, verdicts, " or ".join(column.format_name() for column in verdict_columns))

    def _encode_batch(self, batch: _Batch) -> None:
        """Skips the false rows of `batch`, moves its literals to `_values`, and encodes the names of the other rows."""
        row_numbers, columns, layout = batch
        if not len(row_numbers):
            return
        self._check_count(max(row_numbers[-1], self._encoder.name_count), row_numbers[-1])
        self._register_layout(layout, row_numbers[0])
        name_columns = [columns[position] for position in layout.positions]

        is_kept = np.ones(len(row_numbers), np.bool_)
        for filter_column in layout.filters:
            is_false = self._find_false_rows(filter_column, columns[filter_column.position], row_numbers)
            self._record_skipped_row_numbers("marked as false", row_numbers[is_false & is_kept])
            is_kept &= ~is_false

        if layout.entity_pattern or layout.literal_pattern:
            is_literal = _find_literal_tails(name_columns[2], layout) & is_kept
            if not self.keeps_values:
                self._record_skipped_row_numbers(LITERAL_TAIL_CAUSE, row_numbers[is_literal])
            elif is_literal.any():
                self._add_value_columns(name_columns, is_literal, layout)
            is_kept &= ~is_literal
        elif self.schema is VALUES:
            is_kept = match_prefix(name_columns[2], f"[{BLANKS}]*[^{BLANKS}]")  # the value is not blank
            self._add_value_columns(name_columns, is_kept, layout)
            del name_columns[2]  # the entity and the attribute are still encoded, so that they are validated

        if not is_kept.all():
            kept_indices = np.flatnonzero(is_kept)
            name_columns = [take_elements(column, kept_indices) for column in name_columns]
            row_numbers = row_numbers[kept_indices]
        if len(row_numbers):
            self._row_numbers.frombytes(row_numbers.astype(np.int32).tobytes())
            self._encoder.add_columns(_unescape_names(name_columns, layout))

    def _register_layout(self, layout: Layout, row_number: int) -> None:
        if self._layouts and layout is self._layouts[-1]:
            return
        if self._layouts and len(layout.positions) != len(self._layouts[0].positions):
            raise InputError(
                f"{self.location_prefix} {row_number}: one section of the file has a label column and another does "
                "not; add labels to every row, or to none"
            )
        self._layouts.append(layout)

    def _record_skipped_row_numbers(self, cause: str, row_numbers: NDArray[np.int64]) -> None:
        if len(row_numbers):
            self.record_skipped_rows(cause, row_numbers[0], len(row_numbers))

    def _add_value_columns(self, columns: list[Any], is_value: NDArray[np.bool_], layout: Layout) -> None:
        """Adds the rows of `columns` (entity, attribute and text) that `is_value` selects."""
        indices = np.flatnonzero(is_value)
        entities, attributes, texts = (take_elements(column, indices) for column in columns[:3])
        columns = [*_unescape_names([entities, attributes], layout), pc.utf8_trim(texts, BLANKS)]
        for entity, attribute, text in zip(*(column.to_pylist() for column in columns), strict=True):
            if layout.has_literal_syntax:
                self.add_value(entity, attribute, *parse_literal(text))
            else:
                self.add_value(entity, attribute, text)

    def _find_false_rows(
        self, filter_column: FilterColumn, fields: Any, row_numbers: NDArray[np.int64]
    ) -> NDArray[np.bool_]:
        """Returns a mask of the rows that `filter_column` rejects. Each distinct field is parsed once."""
        encoded = fields.dictionary_encode()
        codes = convert_to_numpy(encoded.indices)
        is_false_by_code = np.empty(len(encoded.dictionary), np.bool_)
        for code, field in enumerate(encoded.dictionary.to_pylist()):
            try:
                is_false_by_code[code] = filter_column.rejects_row(field)
            except InputError as error:
                raise InputError(f"{self.location_prefix} {row_numbers[np.argmax(codes == code)]}: {error}") from None
        return is_false_by_code[codes]

    def _check_count(self, count: int, row_number: int) -> None:
        if count > _MAX_COUNT:
            raise UnreadableFileError(
                f"{self.location_prefix} {row_number}: kgfast reads up to {_MAX_COUNT:,} rows and as many distinct "
                "names from one source; use a smaller one"
            )

    def _summarize_skipped_rows(self) -> str:
        return ", ".join(
            f"{count:,} {cause} ({'first at ' if count > 1 else ''}{self._unit} {first_row_number})"
            for cause, (first_row_number, count) in self._skipped_rows.items()
        )

    def _build_rows(self) -> Rows:
        """Returns the rows added so far, or raises `InputError` for the first one with an invalid name."""
        names, codes = self._encoder.finish_encoding()
        self._check_count(len(names), self._row_numbers[-1])
        suspect_names = names.filter(pc.match_substring_regex(names, _SUSPECT_NAME_PATTERN)).to_pylist()
        # Arrow's allocator retains freed memory. Releasing it around the conversion lowers the peak.
        pa.default_memory_pool().release_unused()
        names = names.to_pylist()
        pa.default_memory_pool().release_unused()
        if self.new_names:
            names = [self.new_names.get(name, name) for name in names]
        name_rows = NameRows(names, codes.reshape(len(self._row_numbers), -1))
        row_numbers = np.frombuffer(self._row_numbers, np.int32)
        rows = Rows(self.location_prefix, row_numbers, name_rows, self._layouts[0].has_header, self.delimiter)

        invalid_names = {name for name in suspect_names if self._describe_invalid_name([name])}
        unlabelled_rows = name_rows.select_columns(slice(len(self.schema)))
        if invalid_names and (first_invalid := unlabelled_rows.find_first_name(invalid_names.__contains__)):
            row_index, _ = first_invalid
            problem = self._describe_invalid_name(name_rows[row_index])
            raise InputError(f"{rows.format_location(row_index)}: {problem}") from None
        return rows

    def _describe_invalid_name(self, row: Sequence[Any]) -> str | None:
        """Returns the cause and remedy for the first field of `row` that is not a valid name, or None."""
        for name, column in zip(row, self.schema, strict=False):
            if not isinstance(name, str):
                return (
                    f"the {column} column contains {format_truncated(name)}, which is not a string. "
                    "Convert it with str; with pandas, read files with dtype=str and keep_default_na=False"
                )
            if not normalize_name(name):
                return f"the {column} column is empty; fill it in, or delete the row"
            if forbidden := re.search(FORBIDDEN_CHARACTER_PATTERN, name):
                return f"a name cannot hold {forbidden[0]!r}; remove that character from {format_truncated(name)}"
            if (self.schema is TRIPLES or self.schema is REMOVALS) and is_placeholder(name):
                return f"the {column} is ?, so this is a query and not a triple; delete the row, or pass it to predict"
        return None
