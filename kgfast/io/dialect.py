"""Detects the delimiter of a text file, and splits its lines into fields with pyarrow's CSV parser."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv

from kgfast.errors import InputError
from kgfast.io.arrow_arrays import TEXT_TYPE, has_match, make_text_array
from kgfast.io.columns import VALUES, Schema
from kgfast.io.headers import has_all_headings
from kgfast.io.normalization import normalize_name

DELIMITER_NAMES = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
MAX_TITLE_LINES = 10


class Line(NamedTuple):
    """One parsed row. If a quoted field contains a line break, `number` and `text` are those of its first line."""

    number: int
    text: str
    fields: list[str]


class Dialect(NamedTuple):
    """Parses text that consists of complete lines, each ending in a line feed."""

    delimiter: str
    strips_quotes: bool = True

    def parse_columns(self, text: str, expected_width: int) -> list[Any] | None:
        """The fast path: returns one Arrow array per column, with one element per line.

        Returns None if a field spans several lines, or unless all lines have `expected_width` fields or all have as
        many as the first.
        """
        csv_text = self._convert_to_strict_csv(text)
        first_line_width = csv_text.count(self.delimiter, 0, csv_text.index("\n")) + 1
        for width in {expected_width, first_line_width}:
            with suppress(pa.ArrowInvalid):
                table = self._parse_table(csv_text, width)
                if '"' not in text or (len(table) == text.count("\n") and text.count('"') % 2 == 0):
                    return [
                        pa.concat_arrays(column.chunks) if column.num_chunks > 1 else column.chunk(0)
                        for column in table.columns
                    ]
        return None

    def parse_lines(self, text: str, first_line_number: int = 1) -> list[Line]:
        """The general path: returns the rows of `text`, which may differ in width."""
        # pyarrow parses one width at a time. Parsing with width 1 reports every wider row, along with its width.
        rows_by_width = defaultdict(list)

        def defer_row(row: Any) -> str:
            rows_by_width[row.actual_columns].append(row)
            return "skip"

        single_column = self._parse_table(self._convert_to_strict_csv(text), 1, defer_row).column(0)
        single_fields = iter(single_column.to_pylist())

        # Parse the rows of each width. pyarrow's row numbers start at 1, and count rows rather than lines.
        fields_by_row_number: dict[int, list[str]] = {}
        for width, rows in rows_by_width.items():
            columns = self._parse_table("".join(f"{row.text}\n" for row in rows), width).to_pydict().values()
            row_fields = map(list, zip(*columns, strict=True))
            fields_by_row_number.update(zip((row.number for row in rows), row_fields, strict=True))

        # Merge the rows back into file order. A row spans one more line for each line break in its fields.
        line_texts = text.split("\n")[:-1]
        lines: list[Line] = []
        line_index = 0
        while line_index < len(line_texts):
            fields = fields_by_row_number.get(len(lines) + 1) or [next(single_fields)]
            lines.append(Line(first_line_number + line_index, line_texts[line_index], fields))
            line_index += 1 + "".join(fields).count("\n")
        return lines

    def _convert_to_strict_csv(self, text: str) -> str:
        """Rewrites `text` so that pyarrow, for which any quote at the start of a field opens it, parses it correctly.

        Padding spaces are removed, `\\"` becomes `""`, and a field such as `"Quoted" name` is quoted as a whole.
        """
        if self.delimiter == " " and has_match(r"(?m)^ | $|  ", text):
            text = re.sub(r"(?m)^ +| +$| (?= )", "", text)
        may_have_padding = self.delimiter not in "\t " and " " in text
        if not self.strips_quotes or ('"' not in text and not may_have_padding):
            return text

        # Quoting is unusual with tabs, bars and spaces, so there a stray quote must not consume the following rows.
        quotable_character = {"\t": '[^"\t]', ",": '[^"]', ";": '[^"]'}.get(self.delimiter, '[^"\n]')
        boundary = f"{re.escape(self.delimiter)}\n"  # the characters that end a field
        quoted_field = f'"(?:{quotable_character}|"")*"'
        plain_field = f'[^ "{boundary}][^{boundary}]*'
        if has_match(f"^(?:(?:{quoted_field}|{plain_field})?[{boundary}])*$", text):
            return text

        def rewrite_field(field: re.Match[str]) -> str:
            if field["quoted"]:
                return field["quoted"]
            if field["escaped"]:
                return field["escaped"].replace('\\"', '""')
            name = field[0] if self.delimiter == "\t" else field[0].strip(" ")
            return '"{}"'.format(name.replace('"', '""')) if name.startswith('"') else name

        escaped_field = r'"(?:[^"\\\n]|\\.)*"'  # with backslash escapes, as R writes it
        start = f"(?<![^{boundary}]) *"
        end = f" *(?=[{boundary}])"
        any_field = f"{start}(?:(?P<quoted>{quoted_field}){end}|(?P<escaped>{escaped_field}){end}|[^{boundary}]+)"
        return re.sub(any_field, rewrite_field, text)

    def _parse_table(self, text: str, width: int, handle_invalid_row: Callable[[Any], str] | None = None) -> Any:
        column_names = list(map(str, range(width)))
        has_quotes = self.strips_quotes and '"' in text
        # Copy into memory that Arrow owns, because its reader thread may be the last to release the buffer.
        content = pa.concat_arrays([make_text_array([text])]).buffers()[2]
        return pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=content.size + 1, column_names=column_names),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char='"' if has_quotes else False,
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(column_names, TEXT_TYPE)),
        )


def strip_padding(fields: list[str], min_width: int = 0) -> list[str]:
    """Removes the trailing blank fields with which spreadsheets pad short rows, but keeps `min_width` fields."""
    width = len(fields)
    while width > min_width and not normalize_name(fields[width - 1]):
        width -= 1
    return fields if width == len(fields) else fields[:width]


def _split_rows(text: str, delimiter: str) -> list[list[str]]:
    return [strip_padding(line.fields) for line in Dialect(delimiter).parse_lines(text)]


def _find_header_width(rows: Iterable[list[str]], schema: Schema) -> int:
    """Returns the number of fields of the header, or 0 if the first rows have none."""
    return next((len(row) for row in islice(rows, MAX_TITLE_LINES + 1) if has_all_headings(row, schema)), 0)


def _is_plausible_split(rows: list[list[str]], schema: Schema) -> bool:
    """Whether the delimiter that produced `rows` reveals a header, or splits at least half of the lines."""
    return _find_header_width(rows, schema) > 0 or 2 * sum(len(row) > 1 for row in rows) >= len(rows)


def detect_delimiter(source: str, sample_lines: list[str], schema: Schema) -> str:
    """Returns a tab if that is plausible, and otherwise the delimiter that gives the most rows of a valid width."""
    text = "\n".join(sample_lines) + "\n"
    # A quoted value may span several lines, so only names can be split line by line.
    tab_rows = _split_rows(text, "\t") if schema is VALUES else [line.rstrip().split("\t") for line in sample_lines]
    if _is_plausible_split(tab_rows, schema):
        return "\t"

    rows_by_delimiter = {delimiter: _split_rows(text, delimiter) for delimiter in ",;| " if delimiter in text}
    # Names often contain spaces. So any plausible delimiter is preferred to them, even if it gives wrong widths.
    plausible_delimiters = [
        delimiter
        for delimiter, rows in rows_by_delimiter.items()
        if delimiter != " " and _is_plausible_split(rows, schema)
    ]
    valid_row_counts = {}
    for delimiter in plausible_delimiters or rows_by_delimiter:
        rows = rows_by_delimiter[delimiter]
        max_width = _find_header_width(rows, schema) or len(schema) + 1
        valid_row_counts[delimiter] = sum(len(schema) <= len(row) <= max_width for row in rows)
    if not valid_row_counts:
        return "\t"

    best_count = max(valid_row_counts.values())
    best_delimiters = [delimiter for delimiter, count in valid_row_counts.items() if count == best_count]
    if len(best_delimiters) > 1 and best_count and plausible_delimiters:
        alternatives = " or at ".join(DELIMITER_NAMES[delimiter] for delimiter in best_delimiters)
        raise InputError(
            f"{source}: the delimiter is ambiguous, because the lines can be split at {alternatives}; "
            "save the file with tabs between the columns"
        )
    return best_delimiters[0]
