"""Opens a source of triples, values, pairs or names, and dispatches it to the reader of its format."""

import io
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kgfast import _budgets
from kgfast.errors import InputError, UnreadableFileError
from kgfast.io import matches
from kgfast.io.columns import NAMES, PAIRS, TRIPLES, Schema
from kgfast.io.names import Rows

__all__ = ["PAIRS", "TRIPLES", "Rows", "Source", "read_lines", "read_names", "read_rows"]
Source = str | os.PathLike[str] | Iterable[Any]
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_MAX_LINES_PER_FIELD = 1000
# Formats that would be misread as delimited text, or fail with a misleading message, and the advice for each.
_UNSUPPORTED_FORMATS = {
    ".n3 .trix .hdt .owx .ofn .omn .obo": "save it as .nt, .ttl or .tsv",
    ".xml": "if it is RDF/XML, end its name in .rdf",
    ".xlsx .xlsm .xlsb .xls .ods .numbers": "save the sheet as CSV in UTF-8",
    ".json": "if it is JSON-LD, end its name in .jsonld, or else save it as .tsv, .csv or .parquet",
    ".jsonl .ndjson .npy .npz .feather .arrow .pkl .graphml .gexf .gml": "save it as .tsv, .csv or .parquet",
    ".zip .tar .tgz .xz .7z": "unpack it first",
}


def read_rows(source: Source, schema: Schema, role: str, keeps_values: bool = False) -> Rows:
    """Reads a file, a DataFrame, an rdflib graph or an iterable of rows.

    Rows that are marked as false are omitted, except that `LABELLED` keeps a label column, as a fourth name.

    Args:
        source: The data, or its path.
        schema: The expected columns.
        role: The name of the argument, for errors about data that is not in a file.
        keeps_values: Return rows whose tail is a literal in `Rows.values`, instead of omitting them. The source may
            then have no other rows.
    """
    # Imported here, so that a job that reads no rows does not pay for importing pyarrow.
    from kgfast.io import frames, rdf, rdflib_graphs, text
    from kgfast.io.collector import RowCollector

    make_collector = partial(RowCollector, schema=schema, keeps_values=keeps_values)
    if rdflib_graphs.is_rdflib_graph(source):
        result = make_collector(role, "row").collect_rows(partial(rdflib_graphs.add_graph_rows, source))
        return matches.restore_names(result, {}) if schema is PAIRS else result
    if not isinstance(source, str | os.PathLike):
        return make_collector(role, "row").collect_rows(partial(frames.add_python_rows, source))
    path = Path(source)
    suffix = Path(path.stem if path.suffix.lower() in _CODECS else path).suffix.lower()
    for suffixes, advice in _UNSUPPORTED_FORMATS.items():
        if suffix in suffixes.split():
            raise InputError(f"{source}: kgfast does not read {suffix} files; {advice}")
    if suffix == ".parquet":
        with _open_decompressed(path) as file:
            content = file if file.seekable() else io.BytesIO(file.read())
            return make_collector(str(source), "row").collect_rows(partial(frames.add_parquet_rows, content))
    rows = make_collector(str(source), "line")
    with closing(_read_blocks(path)) as blocks:
        try:
            if suffix in rdf.FORMATS_BY_SUFFIX:
                result = rows.collect_rows(partial(rdf.add_rdf_rows, suffix, blocks))
                return matches.restore_names(result, {}) if schema is PAIRS else result
            if schema is NAMES:
                return rows.collect_rows(partial(text.add_listed_names, suffix == ".csv", blocks))
            prefixes: dict[str, str] = {}
            lines = matches.extract_prefixes(blocks, prefixes, rows.source) if schema is PAIRS else blocks
            result = rows.collect_rows(partial(text.add_text_rows, lines))
            return matches.restore_names(result, prefixes) if prefixes else result
        except InputError:
            deque(blocks, maxlen=0)  # if the rest of the file is unreadable, that error is the cause and is raised
            raise


def read_names(source: Source, role: str) -> Rows:
    """Reads a file with one name per line, a Parquet file with one column, or an iterable of names."""
    return read_rows(source, NAMES, role)


def read_lines(path: Path) -> list[str]:
    return [line for text, _ in _read_blocks(path) for line in io.StringIO(text)]


@contextmanager
def _open_decompressed(path: Path) -> Iterator[Any]:
    # Python opens the file: pyarrow cannot open a pipe, and may interpret a name as the URI of a remote store.
    with path.open("rb") as file:
        codec = _CODECS.get(path.suffix.lower())
        if codec is None:
            yield file
            return
        import pyarrow

        try:
            yield pyarrow.CompressedInputStream(file, codec)
        except OSError as error:
            raise UnreadableFileError(f"{path} is not a whole {codec} file: {error}") from None


def _read_blocks(path: Path) -> Generator[tuple[str, int], None, None]:
    """Yields blocks of complete lines, each with its first line number. Lines end in LF and have no byte-order mark."""
    # Invalid UTF-8 is decoded to surrogates and detected below, because a strict decoder does not report the line.
    with _open_decompressed(path) as raw, io.TextIOWrapper(raw, "utf-8", "surrogateescape") as file:
        line_number = 1
        # The first block is small, as it is always read line by line.
        while block := _read_next_block(file, _budgets.MAX_TILE_ELEMENTS // (64 if line_number == 1 else 1)):
            try:
                data = np.frombuffer(block.encode(), np.uint8)
            except UnicodeEncodeError as error:
                deque(file, maxlen=0)  # a corrupt compressed file is detected only at its end
                line_number += block.count("\n", 0, error.start)
                message = f"{path}, line {line_number}: this is not UTF-8 text; save the file as text in UTF-8"
                raise UnreadableFileError(message) from None
            # Concatenating files leaves byte-order marks on later lines too.
            yield block.removeprefix("\ufeff").replace("\n\ufeff", "\n"), line_number
            line_number += int(np.count_nonzero(data == ord("\n")))  # five times as fast as str.count


def _read_next_block(file: io.TextIOWrapper, size: int) -> str:
    """Reads about `size` characters of complete lines, and continues while a quote is open, to split no field."""
    chunks = [file.read(size) + file.readline()]
    quote_count = chunks[0].count('"') if '"' in chunks[0] else 0
    while quote_count % 2 and len(chunks) < _MAX_LINES_PER_FIELD and (line := file.readline()):
        chunks.append(line)
        quote_count += line.count('"')
    return "".join(chunks)
