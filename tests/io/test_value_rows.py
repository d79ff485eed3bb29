"""Files of values, and the literals that are kept from files of triples."""

import csv
import gzip
import io
import json

import pandas as pd
import pytest

from kgfast import _budgets
from kgfast.data import KnowledgeGraph
from kgfast.data.values import read_values
from kgfast.errors import InputError, NoRowsError
from kgfast.io import TRIPLES, read_rows

EX = "http://example.org/"
HEADER = ("entity", "attribute", "value")
TEXTS = [
    *["Douglas Adams", "007", "1,5", "2020-01-02", "a, b; c|d", 'a 12" disc', '"Hi" there', '"quoted"', "'Tis", "# 1"],
    *[
        "?",
        "true",
        "0",
        "NA",
        "<b>",
        '"x"@en',
        "^1850-01-01",
        "C:\\new",
        "value",
        "two\n\n# lines",
        "long " * 9999 + ".",
    ],
]
ROWS = [(f"Q{index // 2}", ("label", "note")[index % 2], text) for index, text in enumerate(TEXTS)]


def format_csv(rows, delimiter="\t"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="values.tsv"):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return tmp_path / name

    return write_text


FILE_VARIANTS = {
    "no header": ROWS,
    "header": [HEADER, *ROWS],
    "capitals": [("Entity", "ATTRIBUTE", "Value"), *ROWS],
    "another order": [("value", "checked", "id", "property"), *((v, len(v) % 2, e, a) for e, a, v in ROWS)],
    "title": [("Our products, 2024",), (), HEADER, *ROWS],
    "empty rows and values": [("Q0", "age", ""), *ROWS[:3], (), ("", "", ""), ("Q0", "age", " "), *ROWS[3:]],
    "padding": [(*row, "") for row in ROWS],
}


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_any_text_round_trips_in_every_file_variant(write_file, variant, delimiter, caplog):
    text = format_csv(FILE_VARIANTS[variant], delimiter)
    assert read_values(write_file(text)) == ROWS
    assert read_values(write_file("\ufeff" + text.replace("\n", "\r\n"), "values.csv.gz")) == ROWS
    assert not caplog.text


def test_later_blocks_are_read_like_the_first(write_file, monkeypatch):
    monkeypatch.setattr(_budgets, "MAX_TILE_ELEMENTS", 256)
    rows = [*ROWS[:-1], ("Q0", "age", "")] * 30
    assert read_values(write_file(format_csv(rows))) == ROWS[:-1] * 30


@pytest.mark.parametrize("row", [("Q1", "label", "Object"), ("Q1", "text", "a\nb\nc\nd"), ("Q1", "open", "true")])
def test_single_row_is_not_a_header(write_file, row):
    assert read_values(write_file(format_csv([row]))) == [row]


def test_column_order_is_not_checked(write_file):
    rows = [(f"e{index}", f"e{index + 1}", "yes") for index in range(50)]
    assert read_values(write_file(format_csv(rows))) == rows


def test_tables_and_python_rows_are_read(tmp_path):
    rows = [*ROWS, ("Q0", "note", "a\tb")]
    frame = pd.DataFrame(rows, columns=HEADER)
    frame[list(HEADER[::-1])].to_parquet(tmp_path / "values.parquet")
    for source in (iter(rows), frame, pd.DataFrame(rows), tmp_path / "values.parquet"):
        assert read_values(source) == rows


def test_numbers_become_text_and_missing_values_are_skipped(tmp_path):
    frame = pd.DataFrame({"entity": ["a", "b", None], "attribute": "year", "value": [1999, 0.5, None]})
    frame.to_parquet(tmp_path / "values.parquet")
    expected = [("a", "year", "1999"), ("b", "year", "0.5")]
    assert read_values(frame) == read_values(tmp_path / "values.parquet") == expected
    fields = [None, pd.NA, pd.NaT, float("nan"), "", 0, "1.0", "None"]
    assert [text for *_, text in read_values([("a", "b", field) for field in fields])] == ["0", "1.0", "None"]


@pytest.mark.parametrize("name", [" Sa\u0303o\xa0Paulo\u200b ", f"<{EX}a>"])
def test_names_are_spelled_as_in_a_graph(write_file, name):
    graph = KnowledgeGraph.from_rows(read_rows(write_file(f"{name}\t<{EX}p>\t{name}\n"), TRIPLES, "triples"))
    assert read_values(write_file(f"{name}\t<{EX}p>\t<x>\n")) == [
        (*graph.entities.names, *graph.relations.names, "<x>")
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Q1,label,a\nQ2,label,Adams, Douglas\n", "line 2: .* needs double quotes"),
        ("Q1;authors;a, b, c\n", "at commas or at semicolons"),
        ("id,name,description\nQ1,a,b\n", "a column for each attribute"),
        ("id\tlabel\nQ1\ta\n", "a column for each attribute"),
        ("Q1\tOne\nQ2\tTwo\n", "no values other than 2 with too few fields for entity, attribute, value"),
        ("Q1\tlabel\ta\n\tlabel\tb\n", "line 2: the entity column is empty"),
        ("Q1\t\ta\n", "line 1: the attribute column is empty"),
        ("entity\tattribute\tvalue\nQ1\tlabel\t\n", "has no values$"),
    ],
)
def test_invalid_files_are_rejected_with_their_cause(write_file, text, cause):
    with pytest.raises(InputError, match=cause):
        read_values(write_file(text))


def test_short_row_is_skipped_with_a_warning(write_file, caplog):
    assert read_values(write_file("Q1\tlabel\tOne\nQ2\tlabel Two\n")) == [("Q1", "label", "One")]
    assert "1 with too few fields for entity, attribute, value (line 2)" in caplog.text


def read_with_values(path, caplog):
    """Reads `path` with `keeps_values`, and asserts that this changes only the values and the warning."""
    plain = read_rows(path, TRIPLES, "triples")
    assert not plain.values and "whose tail is a value" in caplog.text
    caplog.clear()
    rows = read_rows(path, TRIPLES, "triples", keeps_values=True)
    assert rows.names == plain.names and rows.numbers.tolist() == plain.numbers.tolist()
    assert "whose tail is a value" not in caplog.text
    return rows


def test_rdf_literals_become_values(write_file, caplog):
    text = f'@prefix : <{EX}> .\n:a :says "x \\"y\\"\\n"@en-GB, 07, "" ; :at [ :zip "1"^^:code ] .'
    path = write_file(text, "kg.ttl")
    rows = read_with_values(path, caplog)
    [(_, _, blank_node)] = rows.names
    expected = [(blank_node, f"{EX}zip", "1"), (f"{EX}a", f"{EX}says", "07"), (f"{EX}a", f"{EX}says@en-gb", 'x "y"\n')]
    assert sorted(rows.values) == sorted(read_values(path)) == expected
    assert not caplog.text


def test_rdf_with_only_values_or_only_triples(write_file, caplog):
    path = write_file(json.dumps({"@id": f"{EX}a", f"{EX}size": 7, "undefined": 8}), "kg.jsonld")
    with pytest.raises(NoRowsError):
        read_rows(path, TRIPLES, "triples")
    rows = read_rows(path, TRIPLES, "triples", keeps_values=True)
    assert (len(rows), rows.values) == (0, [(f"{EX}a", f"{EX}size", "7")])
    assert "1 whose key the context does not define" in caplog.text
    with pytest.raises(NoRowsError, match="has no values"):
        read_values(write_file(f"<{EX}a> <{EX}p> <{EX}b> .", "kg.nt"))


@pytest.mark.parametrize(
    ("header", "start", "tail"),
    [("node1\tlabel\tnode2\n", "Q1\tP1", "Q2"), ("?s\t?p\t?o\n", "<Q1>\t<P1>", "<Q2>"), ("", "<Q1>\t<P1>", "<Q2>")],
)
def test_kgtk_and_sparql_literals_are_parsed(write_file, header, start, tail, caplog):
    fields = [r'"say \"h\u00ed\"\n"', "'Alt'@de", '"1.50"^^<decimal>', '"<Q2>"', "12", "^1850-01-01/9", '""']
    text = header + "".join(f"{start}\t{field}\n" for field in fields)
    expected = [("Q1", "P1", 'say "hí"\n'), ("Q1", "P1@de", "Alt")]
    expected += [("Q1", "P1", value) for value in ("1.50", "<Q2>", "12", "1850-01-01")]
    assert read_values(write_file(text)) == expected
    assert read_with_values(write_file(f"{text}{start}\t{tail}\n"), caplog).values == expected


def test_sparql_csv_keeps_quotes_and_skips_false_rows(write_file, caplog):
    rows = [(f"{EX}a", f"{EX}p", *rest) for rest in [(f"{EX}b", 1), ("'Alt'", 1), ("wrong", 0)]]
    path = write_file(format_csv([("s", "p", "o", "valid"), *rows], ","), "kg.csv")
    assert read_with_values(path, caplog).values == [rows[1][:3]]
