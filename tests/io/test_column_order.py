"""Triples without a header are rejected if the relation is not the second column."""

import random

import pandas as pd
import pytest

from kgfast.data import KnowledgeGraph
from kgfast.data.insertion import insert_triples
from kgfast.errors import InputError
from kgfast.io import TRIPLES, read_rows
from support.alignment import write_rows


def sample_triples(heads, relations, tails, count):
    rng = random.Random(0)
    return [tuple(str(rng.choice(names)) for names in (heads, relations, tails)) for _ in range(count)]


def make_names(prefix, count):
    return [f"{prefix}_{index}" for index in range(count)]


GRAPHS = {
    "small": [("ann", "knows", "bob"), ("bob", "knows", "cy"), ("cy", "likes", "ann")],
    "more relations than entities": sample_triples(
        make_names("land", 14), make_names("tie", 55), make_names("land", 14), 500
    ),
    "sparse": sample_triples(make_names("page", 5000), make_names("link", 30), make_names("page", 5000), 400),
    "two entity types": sample_triples(make_names("user", 50), make_names("act", 3), make_names("film", 20), 200),
    "ids": sample_triples(range(135), range(46), range(135), 900),
    "sparse ids": sample_triples(range(5000), range(30), range(5000), 400),
}


def build_graph(source):
    return KnowledgeGraph.from_rows(read_rows(source, TRIPLES, "triples"))


@pytest.mark.parametrize("header", ["head tail relation", "relation head tail"])
@pytest.mark.parametrize("graph_name", GRAPHS)
def test_wrong_order_is_rejected_with_the_header_that_fixes_it(graph_name, header, tmp_path):
    order = [list(TRIPLES).index(column) for column in header.split()]
    graph = build_graph(GRAPHS[graph_name])
    rows = [[row[position] for position in order] for row in GRAPHS[graph_name]]
    text = f"{len(rows)}\n" + "".join(f"{' '.join(row)}\n" for row in rows)
    path = tmp_path / "train2id.txt"
    path.write_text(text)
    with pytest.raises(InputError, match=f"line 2: .* add this header line at the top: {header}$"):
        build_graph(path)
    for source in (rows, pd.DataFrame(rows)):
        with pytest.raises(InputError, match=f"columns are named {header.replace(' ', ', ')}$"):
            build_graph(source)
    path.write_text(f"{header}\n{text}")
    corrected = build_graph(path)
    assert corrected.lookup_names(corrected.triples) == graph.lookup_names(graph.triples)


@pytest.mark.parametrize("graph_name", GRAPHS)
def test_subsets_of_a_valid_graph_are_accepted(graph_name):
    graph = build_graph(GRAPHS[graph_name])
    for position, size in ((0, 1), (0, 25), (2, 3), (2, 25), (2, 60)):
        subset = sorted(GRAPHS[graph_name], key=lambda row: row[position])[:size]
        assert not insert_triples(graph, [], read_rows(subset, TRIPLES, "")).pending_triples


def test_triples_about_relations_are_accepted():
    schema = [("knows", "domain", "Person"), ("likes", "domain", "Person"), ("a", "knows", "b"), ("a", "likes", "c")]
    assert len(build_graph(schema).relations) == 3


def test_header_disables_the_order_check(tmp_path):
    rows = sample_triples(make_names("thing", 30), make_names("has", 30), ["yes", "no"], 200)
    assert len(build_graph(write_rows(tmp_path / "kg.tsv", [tuple(TRIPLES), *rows])).relations) == 30


def test_even_one_new_row_is_checked_against_the_trained_relations():
    with pytest.raises(InputError, match="the relations seem to be in column 3"):
        insert_triples(build_graph(GRAPHS["small"]), [], read_rows([("dee", "ann", "knows")], TRIPLES, "new"))
