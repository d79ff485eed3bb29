"""Result tables and their file formats."""

import copy
import csv
import os
import re
import zipfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, TextIO, TypeVar, get_type_hints

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from kgfast import _budgets
from kgfast.errors import InputError, log
from kgfast.io import matches
from kgfast.io.atomic import check_output_path, write_atomically
from kgfast.io.normalization import BLANKS, COMMENT_PATTERN, FORMULA_PATTERN

Arrays = dict[str, list[str] | NDArray[Any]]
Row = TypeVar("Row", bound=tuple[Any, ...])

# These formats assert that two entities are the same, so by default they get only matches with this probability.
IDENTITY_MIN_SCORE = 0.9
_IDENTITY_SUFFIXES = (".nt", ".sssom.tsv")
# A string array that exceeds both limits is mostly padding, and is too large to load.
_MAX_PADDED_BYTES = 2 << 30
_MAX_PADDING_RATIO = 16
_BYTES_PER_CHARACTER = 4  # NumPy stores strings as UTF-32
# Characters that a terminal interprets: control codes and bidirectional formatting characters.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Table(list[Row], Generic[Row]):
    """A list of named tuples that can be saved to a file. `pandas.DataFrame(table)` converts it.

    Attributes:
        min_score: For matches, the `min_score` that they were selected with, or None.
        has_raw_scores: For matches, whether the scores are the decoder's raw scores instead of probabilities.
    """

    min_score: float | None = None
    has_raw_scores = False

    def __init__(self, row_type: type[Row], rows: Iterable[Row] = ()) -> None:
        super().__init__(rows)
        self._column_types: dict[str, type] = get_type_hints(row_type)

    @property
    def columns(self) -> list[str]:
        return list(self._column_types)

    def with_columns(self, **new_columns: Iterable[str]) -> "Table[Any]":
        """Returns a copy with additional string columns."""
        row_type = _make_row_type((*self._column_types.items(), *((name, str) for name in new_columns)))
        rows = (row_type(*row, *new_fields) for row, *new_fields in zip(self, *new_columns.values(), strict=True))
        table = Table(row_type, rows)
        table.min_score = self.min_score
        table.has_raw_scores = self.has_raw_scores
        return table

    def write_tsv(self, file: TextIO) -> None:
        """Writes a header and the rows. If `file` is a terminal, control characters are escaped."""
        escape = escape_control_characters if file.isatty() else str
        file.write("\t".join(self.columns) + "\n")
        # A first field that looks like a comment is quoted. With no score column, that includes `#tag`.
        comment_pattern = r"#(\D|$)" if self.columns == ["head", "relation", "tail"] else COMMENT_PATTERN
        quote_patterns = [re.compile(f'"|{comment_pattern}'), *[re.compile('"')] * (len(self.columns) - 1)]
        for row in self:
            file.write(escape("\t".join(map(_format_tsv_field, row, quote_patterns))) + "\n")

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Saves the table as `.tsv`, `.csv` (for spreadsheets), `.npz` or `.parquet`, by the suffix of `path`.

        Matches can also be saved as `.nt` (`owl:sameAs`) or `.sssom.tsv`. These formats assert identity, so unless the
        matches were selected with a `min_score`, only those that score 0.9 or more are written.

        Args:
            path: The file to write.
            overwrite: Replace the file if it exists.
        """
        path = Path(path)
        is_match_table = {"left", "right", "score"} <= {*self.columns} <= {"left", "right", *matches.SSSOM_SLOTS}
        write = get_table_writer(path, overwrite, is_match_table)
        selected = select_rows_to_save(self, path)
        with write_atomically(path, overwrite=overwrite) as staged_path:
            write(selected, staged_path)
        if len(selected) < len(self):
            log.warning("%s: %s", path, describe_omitted_matches(len(self) - len(selected)))

    def _as_strings(self) -> matches.Columns:
        return {name: [_format_field(row[index]) for row in self] for index, name in enumerate(self.columns)}

    def _as_arrays(self) -> Arrays:
        arrays: Arrays = {}
        for index, (name, column_type) in enumerate(self._column_types.items()):
            values = [row[index] for row in self]
            arrays[name] = values if column_type is str else np.array(values, column_type)
        return arrays


def select_rows_to_save(table: Table[Any], path: Path) -> Table[Any]:
    """Returns the rows that belong in `path`: all, unless its format asserts identity and no `min_score` was chosen."""
    suffix = _get_suffix(path)
    if suffix not in _IDENTITY_SUFFIXES or table.min_score is not None:
        return table
    if table.has_raw_scores:
        raise InputError(
            f"cannot write {path}: {suffix} asserts that entities are the same, and these scores are the decoder's raw "
            "scores, not probabilities. Choose a threshold with --raw --min-score (raw=True, min_score), "
            "or write a .tsv to review"
        )
    selected = copy.copy(table)
    selected[:] = (row for row in table if np.float32(row.score) >= np.float32(IDENTITY_MIN_SCORE))
    selected.min_score = IDENTITY_MIN_SCORE
    return selected


def describe_omitted_matches(omitted_count: int) -> str:
    return (
        f"omitted {omitted_count:,} matches that score below {IDENTITY_MIN_SCORE}; "
        "set another threshold with --min-score (min_score)"
    )


@cache
def _make_row_type(columns: tuple[tuple[str, type], ...]) -> Any:
    class ExtendedRow(NamedTuple("Row", columns)):  # type: ignore[misc]
        __slots__ = ()

        def __reduce__(self) -> tuple[Any, ...]:
            """pickle cannot import a class that was created at run time, so it calls `_make_row`."""
            return _make_row, (columns, tuple(self))

    ExtendedRow.__name__ = "Row"
    return ExtendedRow


def _make_row(columns: tuple[tuple[str, type], ...], fields: tuple[Any, ...]) -> Any:
    return _make_row_type(columns)(*fields)


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def _format_field(value: Any) -> str:
    # A float gets the fewest digits that parse to the same float32.
    return str(np.float32(value)) if isinstance(value, float) else str(value)


def _format_tsv_field(value: Any, quote_pattern: re.Pattern[str]) -> str:
    if isinstance(value, str) and quote_pattern.match(value.lstrip(BLANKS)):
        return matches.quote_field(value)
    return _format_field(value)


def _format_csv_field(value: Any) -> str:
    """A leading apostrophe stops a spreadsheet from evaluating a name as a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(FORMULA_PATTERN, value) else _format_field(value)


def _write_tsv(table: Table[Any], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        table.write_tsv(file)


def _write_csv(table: Table[Any], path: Path) -> None:
    # Excel reads UTF-8 only after a byte-order mark. Quoting keeps a semicolon in a name from starting a new field.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerows(map(_format_csv_field, row) for row in (table.columns, *table))


def write_npz(arrays: Arrays, path: Path) -> None:
    """Writes one array for each column.

    NumPy pads every string to the length of the longest. String columns are therefore converted in chunks and
    compressed, so that the padding takes neither memory nor disk space.
    """
    with path.open("wb") as file, zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        for name, values in arrays.items():
            archive.compression = zipfile.ZIP_DEFLATED if isinstance(values, list) else zipfile.ZIP_STORED
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if not isinstance(values, list):
                    npy.write_array(member, values, allow_pickle=False)
                    continue
                dtype = _choose_string_dtype(name, values)
                header = {"descr": dtype.str, "fortran_order": False, "shape": (len(values),)}
                npy.write_array_header_1_0(member, header)
                chunk_size = max(_budgets.MAX_TILE_ELEMENTS // dtype.itemsize, 1)
                for start in range(0, len(values), chunk_size):
                    member.write(np.array(values[start : start + chunk_size], dtype).tobytes())


def _choose_string_dtype(column_name: str, strings: list[str]) -> np.dtype[np.str_]:
    max_length = max(max(map(len, strings), default=0), 1)
    padded_bytes = _BYTES_PER_CHARACTER * max_length * len(strings)
    unpadded_bytes = _BYTES_PER_CHARACTER * sum(map(len, strings))
    if padded_bytes > max(_MAX_PADDED_BYTES, _MAX_PADDING_RATIO * unpadded_bytes):
        raise InputError(
            f"a .npz pads every string in column {column_name!r} to {max_length:,} characters, and would need "
            f"{padded_bytes / 2**30:,.1f} GiB to load; write a .parquet instead"
        )
    return np.dtype(f"U{max_length}")


def write_parquet(arrays: Arrays, path: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    def convert_column(values: list[str] | NDArray[Any]) -> Any:
        if isinstance(values, list):
            return pyarrow.array(values, pyarrow.string())
        return values if values.ndim == 1 else pyarrow.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])

    pyarrow.parquet.write_table(pyarrow.table({name: convert_column(values) for name, values in arrays.items()}), path)


_TABLE_SUFFIXES = ".tsv, .csv, .npz or .parquet"
_WRITERS: dict[str, Callable[[Table[Any], Path], object]] = {
    ".tsv": _write_tsv,
    ".txt": _write_tsv,
    "": _write_tsv,
    ".csv": _write_csv,
    ".npz": lambda table, path: write_npz(table._as_arrays(), path),
    ".parquet": lambda table, path: write_parquet(table._as_arrays(), path),
    ".nt": lambda table, path: path.write_bytes(matches.serialize_same_as(table._as_strings())),
    ".sssom.tsv": lambda table, path: path.write_bytes(matches.serialize_sssom(table._as_strings())),
}


def _get_suffix(path: Path) -> str:
    return ".sssom.tsv" if path.name.lower().endswith(".sssom.tsv") else path.suffix.lower()


def get_table_writer(path: Path, overwrite: bool, is_match_table: bool = True) -> Callable[[Table[Any], Path], object]:
    """Returns the function that writes the format of `path`. Raises `InputError` if a table cannot be saved there."""
    suffix = _get_suffix(path)
    if suffix not in _WRITERS and not path.is_dir():
        raise InputError(
            f"cannot write {path}: the name must end in {_TABLE_SUFFIXES}, or for matches .nt or .sssom.tsv"
        )
    if suffix in _IDENTITY_SUFFIXES and not is_match_table:
        raise InputError(
            f"cannot write {path}: {suffix} is only for matches (left, right, score); use {_TABLE_SUFFIXES}"
        )
    check_output_path(path, overwrite)
    return _WRITERS[suffix]
