"""Reads a delimited text file, and separates its rows of data from titles, headers and comments."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from itertools import chain, islice
from typing import Any

import numpy as np

from kgfast.errors import InputError, UnreadableFileError
from kgfast.io.arrow_arrays import has_match
from kgfast.io.collector import RowCollector, TextBlock
from kgfast.io.columns import (
    PAIRS,
    REMOVALS,
    SAMPLE_ROWS,
    VALUES,
    Layout,
    detect_notation,
    format_header_advice,
    format_truncated,
    infer_layout,
    is_kgfast_header,
    is_triple_schema,
    make_field_count_error,
    match_schema,
)
from kgfast.io.dialect import DELIMITER_NAMES, MAX_TITLE_LINES, Dialect, Line, detect_delimiter, strip_padding
from kgfast.io.headers import MIN_EVIDENCE_ROWS, has_all_headings, is_header, is_partial_header, is_verdict_header
from kgfast.io.normalization import BLANKS, COMMENT_PATTERN, HEADING_PUNCTUATION, is_boolean, is_number, normalize_name
from kgfast.io.verdicts import is_verdict_heading

_DELIMITER_SAMPLE_LINES = 200
_PLACEHOLDER = re.compile(r'(^|[\s,;|])"?\?"?($|[\s,;|])')  # a query's `?`, next to any delimiter


def add_text_rows(blocks: Iterator[TextBlock], collector: RowCollector) -> None:
    """Detects the delimiter from the first lines of `blocks`, and adds all rows of data to `collector`."""
    blocks = _validate_blocks(blocks, collector)
    leading_text = ""
    data_lines: list[str] = []
    comment_lines: list[str] = []  # they may be rows too, and are used if there are no others
    for text, _ in blocks:
        leading_text += text
        for line in filter(normalize_name, text.split("\n")):
            (comment_lines if re.match(r"#\D", line) else data_lines).append(line)
        if len(data_lines) >= _DELIMITER_SAMPLE_LINES or len(comment_lines) > 100 * _DELIMITER_SAMPLE_LINES:
            break
    sample_lines = (data_lines or comment_lines)[:_DELIMITER_SAMPLE_LINES]
    if not sample_lines:
        return
    collector.delimiter = detect_delimiter(collector.source, sample_lines, collector.schema)
    reader = _TextReader(collector)
    for text, first_line_number in chain([(leading_text, 1)], blocks):
        reader.add_block(text, first_line_number)


def add_listed_names(is_csv: bool, blocks: Iterator[TextBlock], collector: RowCollector) -> None:
    """Adds one name per line. One column reveals no delimiter, so `is_csv` says whether trailing commas are padding."""
    dialect = Dialect("," if is_csv else "\t")

    def iterate_names() -> Iterator[tuple[int, list[str]]]:
        for text, first_line_number in _validate_blocks(blocks, collector):
            for line in dialect.parse_lines(text, first_line_number):
                fields = strip_padding(line.fields)
                if not fields or re.match(COMMENT_PATTERN, line.text):
                    continue
                if len(fields) == 1:
                    yield line.number, fields
                elif is_csv:  # an unquoted name with a comma
                    yield line.number, [line.text]
                else:
                    location = f"{collector.location_prefix} {line.number}"
                    raise make_field_count_error(location, "one name a line", fields, "Delete the other columns")

    collector.add_rows(iterate_names(), Layout(["name"], [0], True))


def _validate_blocks(blocks: Iterable[TextBlock], collector: RowCollector) -> Iterator[TextBlock]:
    """Yields `blocks`, each ending in a line feed. Rejects NUL, after which pyarrow may miss a delimiter."""
    for text, first_line_number in blocks:
        nul_index = text.find("\0")
        if nul_index >= 0:
            line_number = first_line_number + text.count("\n", 0, nul_index)
            raise UnreadableFileError(
                f"{collector.location_prefix} {line_number}: a name cannot hold '\\x00'. "
                "The file may be binary or UTF-16; save it as text in UTF-8"
            )
        yield text if text.endswith("\n") else f"{text}\n", first_line_number


class _TextReader:
    """Reads consecutive blocks of one file.

    Concatenated files have several headers. A header and the rows below it are a *section*, with its own `Layout`.
    """

    def __init__(self, collector: RowCollector) -> None:
        self._collector = collector
        self._schema = collector.schema
        self._delimiter = collector.delimiter
        self._header = Line(0, "", [])  # of the current section; it has no fields if there is none
        self._layout: Layout | None = None  # of the current section, once its first rows are known
        self._strips_quotes = True  # false if quotes mark literals
        self._is_in_preamble = True  # all lines so far may be titles
        self._relations: set[str] = set()  # of the rows so far
        self._has_heading_relation = False  # one of `_relations` is also a heading, such as `type`
        self._punctuation = HEADING_PUNCTUATION.replace(self._delimiter, "").encode()
        self._partial_header_pattern = self._build_header_pattern(2)
        self._full_header_pattern = self._build_header_pattern(len(self._schema))

    def add_block(self, text: str, first_line_number: int) -> None:
        if self._layout is not None and self._try_add_columns(text, first_line_number, self._layout):
            return
        lines = Dialect(self._delimiter).parse_lines(text, first_line_number)
        self._add_lines([line for line in lines if normalize_name("".join(line.fields))])

    def _build_header_pattern(self, heading_count: int) -> str:
        """Returns a pattern for lines that may have `heading_count` known headings, after `_strip_punctuation`.

        It is a fast pre-filter, which also matches some rows of data.
        """
        delimiter = re.escape(self._delimiter)
        value_patterns = VALUES.values() if self._schema is REMOVALS else ()
        known_words = "|".join(chain(*self._schema.values(), *value_patterns))
        heading = rf"({known_words})(string|int|long|\([^{delimiter}\n]*)?"  # with Neo4j's type or id space
        later_headings = rf"({delimiter}(.*{delimiter})?{heading}){{{heading_count - 1}}}"
        return rf"(?im)(^|{delimiter}){heading}{later_headings}($|{delimiter})|startid"

    def _strip_punctuation(self, text: str) -> str:
        return text.encode("ascii", "ignore").translate(None, self._punctuation).decode()

    def _try_add_columns(self, text: str, first_line_number: int, layout: Layout) -> bool:
        """The fast path, which creates no Python object per field. Fails unless every line is a row or empty."""
        if columns := self._parse_data_columns(text, layout):
            line_offsets = np.arange(len(columns[0]))
        elif "\n\n" in text and (columns := self._parse_data_columns(re.sub("(?m)^\n", "", text), layout)):
            line_offsets = np.flatnonzero(list(map(len, text.split("\n"))))
        else:
            return False
        self._collector.add_columns(first_line_number + line_offsets, columns, layout)
        return True

    def _parse_data_columns(self, text: str, layout: Layout) -> dict[int, Any] | None:
        """Returns an Arrow array for each position, or None if any line may be something other than a valid row."""
        if not text:
            return None
        columns = Dialect(self._delimiter, self._strips_quotes).parse_columns(text, len(layout.columns))
        if not columns or len(columns) <= max(layout.required_positions):
            return None
        may_have_comment = "#" in text and has_match(r'(?m)^[ "]*#\D', text)
        padding_columns = columns[len(layout.columns) :]
        if may_have_comment or any(any(column.unique().to_pylist()) for column in padding_columns):
            return None

        # A blank row or a header normally has a new value in the relation column, so most blocks need no search.
        new_relations = set(columns[layout.positions[1]].unique().to_pylist()) - self._relations
        if not all(map(normalize_name, new_relations)):
            return None
        if new_relations or self._has_heading_relation:
            header_pattern = self._partial_header_pattern if new_relations else self._full_header_pattern
            if has_match(header_pattern, self._strip_punctuation(text)):
                return None
        self._record_relations(new_relations)
        return dict(enumerate(columns))

    def _record_relations(self, relations: Set[str]) -> None:
        if "relation" in self._schema or self._schema is VALUES:
            self._has_heading_relation |= any(match_schema(list(relations - self._relations), self._schema))
            self._relations |= set(filter(normalize_name, relations))

    def _add_lines(self, lines: list[Line]) -> None:
        """The general path: classifies each of the non-blank `lines` as a header, a comment or a row."""
        header_candidates = {line.number: fields for line in lines if (fields := self._parse_header_candidate(line))}
        first_candidate_number = min(header_candidates, default=np.inf)

        # A line is isolated if it shares no field with another row, which suggests that it is not data. The known
        # relations are counted twice, because rows in earlier blocks share them.
        distinct_rows = {frozenset(line.fields) for line in lines if line.number not in header_candidates}
        row_counts = Counter(chain(*distinct_rows, self._relations, self._relations))
        # Isolation is evidence only among enough triples. With spaces, any three-word comment looks like a triple.
        hash_line_count = sum(line.text.startswith("#") for line in lines)
        min_row_count = 1 if self._delimiter == " " else max(MIN_EVIDENCE_ROWS, hash_line_count)
        has_enough_triples = "relation" in self._schema and len(lines) - hash_line_count >= min_row_count

        section_lines: list[Line] = []
        for index, line in enumerate(lines):
            fields = header_candidates.get(line.number) or strip_padding(line.fields)
            next_fields = lines[index + 1].fields if index + 1 < len(lines) else []
            is_isolated = all(row_counts[field] < 2 for field in fields if field)
            is_outlier = is_isolated and has_enough_triples

            is_new_header = False
            if line.number in header_candidates:
                # The line directly below a header is data, even the triple `subject predicate object`.
                if section_lines or self._layout or self._is_in_preamble:
                    is_new_header = is_header(fields, row_counts.keys(), self._schema, self._is_in_preamble)
            elif self._is_verdict_header(lines, index, fields, section_lines):
                is_new_header = True
                if not self._header.fields:
                    self._collector.record_skipped_rows(f"read as a header, {format_truncated(fields)}", line.number)
            elif self._skip_comment(line, fields, is_outlier):
                continue
            elif self._is_in_preamble and is_isolated and first_candidate_number > line.number + MAX_TITLE_LINES:
                is_new_header = is_partial_header(fields, next_fields, self._schema)
                if is_new_header:
                    self._collector.record_skipped_rows(f"read as a header, {format_truncated(fields)}", line.number)
            elif is_outlier and self._header.fields:
                is_new_header = is_partial_header(fields, next_fields, self._schema)

            if is_new_header or fields == self._header.fields:
                if not self._is_in_preamble:  # otherwise the lines above this header were titles
                    self._add_section_lines(section_lines)
                self._start_section(line._replace(fields=fields))
                section_lines = []
            elif line.number not in header_candidates or not line.text.startswith("#"):
                section_lines.append(line)
                if len(section_lines) > MAX_TITLE_LINES or self._has_row_width(fields):
                    self._is_in_preamble = False
        self._add_section_lines(section_lines)

    def _is_verdict_header(self, lines: list[Line], index: int, fields: list[str], section_lines: list[Line]) -> bool:
        """Whether `lines[index]`, split into `fields`, is a header that is recognised only by its last heading."""
        width = len(self._schema) + 1
        if len(fields) != width or not (is_triple_schema(self._schema) or self._schema is PAIRS):
            return False
        if self._header.fields:  # a concatenated file repeats the other headings
            is_repeated = fields[:-1] == self._header.fields[:-1] and not all(match_schema(fields, self._schema))
            return is_repeated and is_verdict_heading(fields[-1])
        if not self._is_in_preamble or not is_verdict_heading(fields[-1]):
            return False
        is_sentence = self._delimiter == " " and fields[0] == "#"
        if is_sentence or any(len(strip_padding(line.fields)) == width for line in section_lines):
            return False
        next_rows = [strip_padding(line.fields, width) for line in lines[index + 1 :]]
        return is_verdict_header(fields, next_rows, f"{self._collector.location_prefix} {lines[index].number}")

    def _has_row_width(self, fields: list[str]) -> bool:
        """Whether there is one field for each column of the schema, optionally followed by a label."""
        width = len(self._schema)
        return len(fields) == width or (len(fields) == width + 1 and is_boolean(fields[-1]))

    def _parse_header_candidate(self, line: Line) -> list[str] | None:
        """Returns the fields of `line` if it has a heading for every column. A header may start with `#`."""
        if not re.search(self._full_header_pattern, self._strip_punctuation(line.text)):
            return None
        fields = strip_padding(line.fields)
        if self._delimiter == " " and line.text.startswith("#"):
            fields = [field for field in fields if field != "#"]
            if len(fields) != len(self._schema):  # probably a sentence
                return None
        return fields if has_all_headings(fields, self._schema) else None

    def _skip_comment(self, line: Line, fields: list[str], is_outlier: bool) -> bool:
        """Returns whether `line` is a comment. One that could have been a row is recorded for the warning."""
        first_field = fields[0].lstrip(BLANKS)
        if not first_field.startswith("#"):
            return False
        min_width = len(self._schema)
        max_width = len(self._header.fields) or min_width + is_boolean(fields[-1])
        if self._schema is VALUES and len(fields) >= min_width and match_schema(self._header.fields, VALUES)[2] == [0]:
            return False  # the first column is the value, which may be any text

        if re.match(r"#\d", first_field):  # a name such as `#1`
            is_comment = len(fields) == 1
        elif not min_width <= len(fields) <= max_width:
            return True
        else:
            # `#tag` is a name if it is quoted or the row has a score. Every table that kgfast writes satisfies one.
            text = line.text.lstrip(BLANKS)
            has_score = any(map(is_number, fields[min_width:]))
            is_comment = bool(re.match(COMMENT_PATTERN, text)) or (is_outlier and text[0] == "#" and not has_score)
        if is_comment:
            self._collector.record_skipped_rows("read as a comment", line.number)
        return is_comment

    def _start_section(self, header: Line) -> None:
        if header.fields != self._header.fields:
            if not self._is_in_preamble:
                self._collector.record_skipped_rows("read as another header", header.number)
            self._header = header
            self._layout = None
        # A header in a comment may still be followed by titles and the actual header.
        self._is_in_preamble &= header.text.startswith("#")

    def _add_section_lines(self, lines: list[Line]) -> None:
        if not lines:
            return
        if self._layout is None:
            lines = self._skip_titles(lines)
            self._layout = self._infer_section_layout(lines[:SAMPLE_ROWS])
            self._is_in_preamble = False
        parsed_lines = lines if self._strips_quotes else _split_keeping_quotes(lines)
        self._collector.add_rows(self._validate_rows(parsed_lines, self._layout), self._layout)
        self._record_relations({line.fields[self._layout.positions[1]] for line in lines})

    def _skip_titles(self, lines: list[Line]) -> list[Line]:
        """Returns `lines` from the first row of data. With no header below it, a title must have no delimiter."""
        # A query that was written with the wrong delimiter must cause an error, so it counts as a row.
        is_row = (len(strip_padding(line.fields)) > 1 or _PLACEHOLDER.search(line.text) for line in lines)
        title_count = next((index for index, flag in enumerate(islice(is_row, MAX_TITLE_LINES + 1)) if flag), 0)
        first_line = lines[0]
        if title_count == 1 and first_line.text.strip().isdigit():  # OpenKE's files start with the row count
            return lines[1:]
        if title_count and not self._header.fields:
            cause = f"read as a title, {format_truncated(first_line.fields[0])}"
            self._collector.record_skipped_rows(cause, first_line.number, title_count)
            return lines[title_count:]
        return lines

    def _infer_section_layout(self, lines: list[Line]) -> Layout:
        """Infers the layout from the current header and the first `lines` below it. Also sets `_strips_quotes`."""
        headings = self._header.fields
        sample = [strip_padding(line.fields, len(headings)) for line in lines]
        if headings and all(len(row) == len(headings) + 1 and row[0].isdigit() for row in sample):
            headings = ["", *headings]  # R writes row numbers without a heading
        location = f"{self._collector.location_prefix} {self._header.number or lines[0].number}"
        layout = infer_layout(headings, sample, self._schema, location)

        # The notations in which quotes mark literals are all tab-separated, and are visible only with the quotes.
        quoted_sample = [line.fields for line in _split_keeping_quotes(lines)] if self._delimiter == "\t" else []
        self._strips_quotes = not detect_notation(layout, headings, quoted_sample, self._schema)
        if self._strips_quotes:
            detect_notation(layout, headings, sample, self._schema)

        is_fully_quoted = self._header.text == ",".join(f'"{heading}"' for heading in self._header.fields)
        layout.has_escaped_formulas = is_fully_quoted and is_kgfast_header(self._header.fields, self._schema)
        return layout

    def _validate_rows(self, lines: Iterable[Line], layout: Layout) -> Iterator[tuple[int, list[str]]]:
        """Yields each line's number and fields, padded to the layout's width.

        Below a header, a row may omit the columns after its last name.
        """
        width = len(layout.columns)
        min_width = max(layout.positions) + 1 if layout.has_header else width
        for line_number, text, fields in lines:
            if self._delimiter in ",;" and '"' in text and any(_has_unclosed_quote(field, text) for field in fields):
                raise InputError(
                    f"{self._collector.location_prefix} {line_number}: a quoted field has no closing quote; "
                    'add it, and write a quote inside a field as ""'
                )
            if len(fields) != width:
                fields = strip_padding(fields, min_width)
                # An editor may have stripped the tab before an empty value. A field may also be missing, so this warns.
                if self._schema is VALUES and max(layout.positions[:2]) < len(fields) < min_width:
                    self._collector.record_skipped_rows(f"with too few fields for {', '.join(VALUES)}", line_number)
                    continue
                if not min_width <= len(fields) <= width:
                    raise self._make_width_error(line_number, fields, layout)
                fields = fields + [""] * (width - len(fields))
            yield line_number, fields

    def _make_width_error(self, line_number: int, fields: list[str], layout: Layout) -> InputError:
        delimiters = DELIMITER_NAMES[self._delimiter]
        if len(fields) < len(layout.columns):
            advice = f"Add the missing field, and separate the fields of every line with {delimiters}"
        elif self._schema is VALUES:
            advice = "A value that contains the delimiter needs double quotes, and extra columns need a header"
        elif layout.has_header:
            advice = "Put double quotes around a name that contains the delimiter, or add a heading for each column"
        elif fields[-1] == ".":
            advice = "If this is N-Triples, change the file's extension to .nt"
        else:
            extra_headings = [f"note{index + 1}" for index in range(min(len(fields) - len(self._schema), 9))]
            advice = (
                "Put double quotes around a name that contains the delimiter. Extra columns need a header, with the "
                "heading label for one that marks rows as true or false. If they come last, "
                f"{format_header_advice([*self._schema, *extra_headings], self._delimiter)}"
            )
        expected = f"{len(layout.columns)} fields ({', '.join(layout.columns)[:200]}) separated by {delimiters}"
        return make_field_count_error(f"{self._collector.location_prefix} {line_number}", expected, fields, advice)


def _has_unclosed_quote(field: str, line_text: str) -> bool:
    return field.startswith('"') and field.count('"') == 1 and line_text.count('"') % 2 == 1 and "\n" not in field


def _split_keeping_quotes(lines: list[Line]) -> list[Line]:
    """Splits `lines` again at tabs, treating quotes as ordinary characters."""
    raw_lines = Dialect("\t", strips_quotes=False).parse_lines("".join(f"{line.text}\n" for line in lines))
    return [line._replace(fields=raw_line.fields) for line, raw_line in zip(lines, raw_lines, strict=True)]
