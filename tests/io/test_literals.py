"""Literals in the tables that KGTK and SPARQL write are not entities."""

import pandas as pd
import pytest

from kgfast.errors import InputError
from kgfast.io import PAIRS, TRIPLES, read_rows
from support.alignment import write_rows

EDGES = [("Q1", "P1", "Q2"), ("Q2", "label", "Q3")]
IRIS = [tuple(f"http://example.org/{name}" for name in row) for row in EDGES]
KGTK_VALUES = [
    *['"Old Town"', '"Q2"', r'"say \"hi\""', "'Old Town'@en", "'x'@zh-classical", "^1850-01-01T00:00:00Z/9"],
    *["12", "-1.5e3", ".5", "+12.5[12,13]Q11573", "10m/s2", "0x1F", "@43.26/10.92", "True", "False"],
]
RDF_VALUES = ['"Old Town"', '"<Q2>"', '""', '"x"@en', '"12.5"^^<decimal>', "'x'", "12", "-1.5E3", "true", ""]


def read_tsv(tmp_path, rows, schema=TRIPLES):
    return read_rows(write_rows(tmp_path / "kg.tsv", rows), schema, "triples").names


def add_brackets(rows):
    return [tuple(f"<{name}>" for name in row) for row in rows]


def test_kgtk_literals_are_skipped(tmp_path, caplog):
    rows = [("e", *row) for row in (*EDGES, *(("Q1", "P2", value) for value in KGTK_VALUES))]
    header = ("id", "node1", "label", "node2")
    assert read_tsv(tmp_path, [header, *rows]) == EDGES
    [warning] = caplog.messages
    assert f"{len(KGTK_VALUES)} whose tail is a value rather than an entity (first at line 4)" in warning
    assert read_rows(pd.DataFrame(rows, columns=header), TRIPLES, "triples").names == EDGES


@pytest.mark.parametrize("header", [[("?s", "?p", "?o")], [("?town", "?how", "?what")], [tuple(TRIPLES)], []])
def test_sparql_tsv_literals_are_skipped(tmp_path, header):
    values = [("<Q1>", "<P2>", value) for value in RDF_VALUES]
    assert read_tsv(tmp_path, [*header, *add_brackets(IRIS), ("_:b0", "<P1>", "_:b1"), *values]) == [
        *IRIS,
        ("_:b0", "P1", "_:b1"),
    ]


@pytest.mark.parametrize("header", ["s p o", "town how what"])
def test_sparql_csv_literals_are_skipped(tmp_path, header):
    rows = [
        *IRIS,
        *(
            (*IRIS[0][:2], value)
            for value in ["Old Town", "12.5", "2020-01-01T00:00:00Z", "two\nlines", "", "note: this"]
        ),
    ]
    pd.DataFrame(rows, columns=header.split()).to_csv(tmp_path / "kg.csv", index=False)
    assert read_rows(tmp_path / "kg.csv", TRIPLES, "triples").names == IRIS


def test_tagged_literal_after_the_sample_is_skipped(tmp_path):
    assert set(read_tsv(tmp_path, [*EDGES * 600, ("Q1", "P2", '"x"@en')])) == set(EDGES)


def test_query_among_iris_is_rejected(tmp_path):
    with pytest.raises(InputError, match="line 3: the tail is"):
        read_tsv(tmp_path, [*IRIS, (*IRIS[0][:2], "?")])


def test_sparql_pairs_lose_their_brackets(tmp_path):
    assert read_tsv(tmp_path, [("?a", "?b"), *add_brackets([IRIS[0][::2]])], PAIRS) == [IRIS[0][::2]]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        (("node1", "label", "node2"), [("1", "road", "2"), ("2", "road", "3")]),
        (("node1", "label", "node2"), [("a", "wrote", "1984_(novel)"), ("a", "follows", "@ann")]),
        (("subject", "predicate", "object"), [("a", "born", "1850"), ("a", "is", "@ann"), ("a", "likes", "'Tis")]),
        (("s", "p", "o"), [("<unk>", "follows", "the")]),
        (tuple(TRIPLES), [(*IRIS[0][:2], "red"), (*IRIS[1][:2], "7")]),
    ],
)
def test_literal_like_fields_are_names_in_other_notations(tmp_path, header, rows):
    assert read_tsv(tmp_path, [header, *rows]) == rows
