"""Reads sources that are already split into fields: Parquet files, DataFrames and Python iterables of rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgfast import _budgets
from kgfast.errors import InputError, UnreadableFileError
from kgfast.io.arrow_arrays import TEXT_TYPE, make_text_array
from kgfast.io.collector import RowCollector
from kgfast.io.columns import (
    SAMPLE_ROWS,
    VALUES,
    Layout,
    count_name_columns,
    describe_columns,
    infer_layout,
    infer_table_layout,
    is_triple_schema,
    make_field_count_error,
)
from kgfast.io.normalization import convert_to_text
from kgfast.io.rdf import Statement, route_statement
from kgfast.io.rdflib_graphs import get_literal, is_rdflib_entity

_STRING_TYPES = ("string", "large_string", "string_view", "null")


def add_python_rows(source: Any, rows: RowCollector) -> None:
    """Adds the rows of a pandas or Polars DataFrame, or of any iterable of rows."""
    column_names = list(map(str, getattr(source, "columns", ())))
    index_names: list[str] = []
    if hasattr(source, "itertuples"):  # pandas
        index_names, source = _iterate_pandas_rows(source)
        column_names += index_names
    elif hasattr(source, "iter_rows"):  # Polars
        source = source.iter_rows()
    if not isinstance(source, Iterable):
        raise TypeError(f"{rows.source} must be a path, rows of names or a DataFrame, not {type(source).__name__}")
    remaining_rows: Iterator[Sequence[Any]] = map(_get_fields, source)
    first_rows = list(islice(remaining_rows, SAMPLE_ROWS))
    if not first_rows:
        return
    sample = [list(map(str, row)) for row in first_rows]
    column_names = column_names or list(getattr(first_rows[0], "_fields", ()))  # named tuples, as in a slice of a Table
    all_rows: Iterable[Sequence[Any]] = chain(first_rows, remaining_rows)
    if column_names:
        layout, table_indices = infer_table_layout(column_names, sample, rows.schema, rows.source, index_names)
        if len(table_indices) < len(column_names):
            all_rows = ([row[index] for index in table_indices] for row in all_rows)
    else:
        layout = infer_layout([], sample, rows.schema, rows.source)
    rows.add_rows(_enumerate_rows(all_rows, layout, rows), layout)


def _iterate_pandas_rows(frame: Any) -> tuple[list[str], Iterator[tuple[Any, ...]]]:
    """Returns the names of the index levels that are read as columns, and the rows with those fields appended."""
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns = [frame.iloc[:, position] for position in range(len(frame.columns))]
    columns += [frame.index.get_level_values(name) for name in index_names]
    return list(map(str, index_names)), zip(*columns, strict=True)


def _get_fields(row: Any) -> Sequence[Any]:
    # Tuples and lists are tested first, because `isinstance` is slow for abstract types.
    if isinstance(row, (tuple, list)):
        return row
    return tuple(row) if isinstance(row, Iterable) and not isinstance(row, str | bytes | Mapping | Set) else (row,)


def _enumerate_rows(
    source_rows: Iterable[Sequence[Any]], layout: Layout, rows: RowCollector
) -> Iterator[tuple[int, Sequence[Any]]]:
    """Yields each row with its number, starting from 1. Rows with a missing value or an rdflib literal are not rows."""
    has_object_column = is_triple_schema(rows.schema) or rows.schema is VALUES
    for row_number, row in enumerate(source_rows, 1):
        if len(row) != len(layout.columns):
            raise make_field_count_error(f"{rows.location_prefix} {row_number}", describe_columns(layout.columns), row)
        may_be_rdflib_term = has_object_column and type(row[layout.positions[2]]) is not str
        statement = _convert_rdflib_row(row_number, row, layout) if may_be_rdflib_term else None
        if statement is not None and not route_statement(statement, rows):
            continue
        if rows.schema is not VALUES:
            yield row_number, row
            continue
        value_index = layout.positions[2]
        if text := convert_to_text(row[value_index]):
            yield row_number, [*row[:value_index], text, *row[value_index + 1 :]]


def _convert_rdflib_row(row_number: int, row: Sequence[Any], layout: Layout) -> Statement | None:
    """Returns the statement in a row of rdflib terms, or None if the row is to be read as plain names."""
    subject, predicate, rdf_object = (row[index] for index in layout.positions[:3])
    literal = get_literal(rdf_object)
    if literal is None and not is_rdflib_entity(rdf_object):
        return None
    # A query that selects labels has a literal as its subject too. Those labels are the names.
    if get_literal(subject) is not None or not isinstance(subject, str) or not isinstance(predicate, str):
        return None
    # The collector decides whether to omit such a row.
    if layout.review_positions or any(column.rejects_row(str(row[column.position])) for column in layout.filters):
        return None
    return Statement(row_number, (str(subject), str(predicate), str(rdf_object)), literal is None, literal)


def add_parquet_rows(content: BinaryIO, rows: RowCollector) -> None:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(content, pre_buffer=False)
        if file.metadata.num_rows:
            _add_parquet_batches(file, rows)
    except (InputError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError, StopIteration) as error:
        raise UnreadableFileError(f"{rows.source} cannot be read as Parquet: {' '.join(str(error).split())}") from None


def _add_parquet_batches(file: Any, rows: RowCollector) -> None:
    arrow_schema = file.schema_arrow
    first_batch = next(file.iter_batches(SAMPLE_ROWS, use_threads=False))
    sample = list(zip(*(_cast_to_string(column).to_pylist() for column in first_batch.columns), strict=True))
    index_columns = (arrow_schema.pandas_metadata or {}).get("index_columns", [])
    layout, file_indices = infer_table_layout(arrow_schema.names, sample, rows.schema, rows.source, index_columns)
    needed_indices = [file_indices[index] for index in layout.required_positions]
    for field in map(arrow_schema.field, needed_indices[: count_name_columns(rows.schema)]):
        # Other types have no unique string form: the float 7.0 may stand for "7", "7.0" or "007".
        value_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if str(value_type) not in _STRING_TYPES and not pa.types.is_integer(value_type):
            raise InputError(f"{rows.source}: the column {field.name!r} holds {field.type} values; save names as text")

    # pyarrow reads a subset of the columns only by name, so with duplicate names all columns are read.
    has_unique_names = len(set(arrow_schema.names)) == len(arrow_schema)
    needed_names = [arrow_schema.names[index] for index in needed_indices] if has_unique_names else None
    row_count = 0
    for batch in file.iter_batches(_budgets.MAX_CHUNK_EDGES, columns=needed_names, use_threads=False):
        string_columns = map(_cast_to_string, batch.select(needed_names or needed_indices).columns)
        row_numbers = row_count + 1 + np.arange(len(batch))
        rows.add_columns(row_numbers, dict(zip(layout.required_positions, string_columns, strict=True)), layout)
        row_count += len(batch)


def _cast_to_string(column: Any) -> Any:
    """An integer becomes its decimal digits. Null and NaN become the empty string."""
    column.validate(full=True)
    if pa.types.is_floating(column.type):
        column = pc.replace_substring_regex(column.cast(TEXT_TYPE), "^-?nan$", "")
    try:
        return column.cast(TEXT_TYPE).fill_null(make_text_array([""])[0])
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # such as lists and bytes
        return make_text_array("" if value is None else str(value) for value in column.to_pylist())
