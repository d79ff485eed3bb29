"""Dictionary-encoded rows: their sequence interface, memory use and size limit."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from kgfast import _budgets
from kgfast.data import KnowledgeGraph
from kgfast.errors import InputError
from kgfast.io import TRIPLES, collector, read_rows

ROWS = [("a", "r", "b"), ("b", "a", "c"), ("c", "r", "d")]


def test_name_rows_behave_like_a_list(monkeypatch):
    monkeypatch.setattr(_budgets, "MAX_CHUNK_ROWS", 2)
    names = read_rows(ROWS, TRIPLES, "left").names
    assert list(names) == ROWS and names[-1] == ROWS[-1] and names[1:] == ROWS[1:] and names != ROWS[:2]
    assert names.append_rows([("e", "r", "a")]) == [*ROWS, ("e", "r", "a")]
    renamed = names.replace_names([{"a": "c"}, {"a": "s"}, {}])
    assert renamed == [("c", "r", "b"), ("b", "s", "c"), ("c", "r", "d")] and sorted(renamed.distinct_names) == [
        *"bcdrs"
    ]


def test_lookup_of_name_rows_equals_lookup_of_tuples():
    graph = KnowledgeGraph.from_rows(read_rows(ROWS[:1], TRIPLES, "left"))
    names = read_rows(ROWS, TRIPLES, "left").names
    assert graph.lookup_ids(names).tolist() == graph.lookup_ids(ROWS).tolist() == [[0, 0, 1], [1, -1, -1], [-1, 0, -1]]


def generate_triples(count):
    return ((f"e:{index % 97}", f"r:{index % 5}", f"e:{index % 89}") for index in range(count))


def write_text(path, line_format, count):
    path.write_text("".join(line_format.format(*row) for row in generate_triples(count)))
    return path


def write_parquet(path, count):
    pd.DataFrame(generate_triples(count), columns=list(TRIPLES)).to_parquet(path)
    return path


SOURCES = {
    "text": lambda directory, count: write_text(directory / "kg.tsv", "{}\t{}\t{}\n", count),
    "RDF": lambda directory, count: write_text(directory / "kg.nt", "<{}> <{}> <{}> .\n", count),
    "Parquet": lambda directory, count: write_parquet(directory / "kg.parquet", count),
    "DataFrame": lambda directory, count: pd.DataFrame(generate_triples(count), dtype=object),
    "iterator": lambda directory, count: generate_triples(count),
}


@pytest.mark.parametrize("source_type", SOURCES)
def test_rows_allocate_no_python_objects(source_type, tmp_path, monkeypatch):
    monkeypatch.setattr(_budgets, "MAX_TILE_ELEMENTS", 8192)
    monkeypatch.setattr(_budgets, "MAX_CHUNK_ROWS", 500)
    monkeypatch.setattr(_budgets, "MAX_CHUNK_EDGES", 500)

    def measure_peak_bytes(count):
        source = SOURCES[source_type](tmp_path, count)
        tracemalloc.start()
        try:
            rows = read_rows(source, TRIPLES, "left")
            read_peak = tracemalloc.get_traced_memory()[1]
            graph = KnowledgeGraph.from_rows(rows)
            graph_peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert graph.lookup_names(graph.triples) == sorted(generate_triples(count))
        return np.array([read_peak, graph_peak])

    read_rows(SOURCES[source_type](tmp_path, 30), TRIPLES, "left")  # triggers the lazy imports
    read_bytes_per_row, graph_bytes_per_row = (measure_peak_bytes(12_000) - measure_peak_bytes(2000)) / 10_000
    assert read_bytes_per_row < 40 and graph_bytes_per_row < 80  # a tuple for each row would add 72


@pytest.mark.parametrize("rows", [ROWS[:1] * 4, ROWS[:2]], ids=["rows", "names"])
def test_too_many_rows_or_names_are_rejected(rows, monkeypatch):
    monkeypatch.setattr(collector, "_MAX_COUNT", 3)
    with pytest.raises(InputError, match=f"left, row {len(rows)}: kgfast reads up to 3 rows"):
        read_rows(rows, TRIPLES, "left")
