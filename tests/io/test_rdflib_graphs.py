"""An rdflib graph is read as its Turtle file is."""

import pandas as pd
import pytest
import rdflib
from rdflib import RDFS, Literal, URIRef

import kgfast
from kgfast.io import LABELLED, PAIRS, TRIPLES, VALUES, read_names, read_rows
from support.prediction import is_same_model

EX = "http://example.org/"
PREFIXES = f"@prefix : <{EX}> . @prefix rdfs: <{RDFS}> . @prefix owl: <{rdflib.OWL}> .\n"
TURTLE = PREFIXES + "".join(
    f":e{index} :next :e{(index + 1) % 30} ; :group :g{index % 3} ; :size {index} ;\n"
    f'  rdfs:label "Entity {index}"@en-GB, "Entité {index}"@fr ; :page "{EX}e0" ; :note """two\nlines""", "" .\n'
    for index in range(30)
)
BLANK_NODES = PREFIXES + ':a :r [ :name "Ann" ; :r [ :r :c ] ], [ :name "Bob" ; :r [ :r :c ] ], ( :c :d ) .'


def parse_turtle(text):
    return rdflib.Graph().parse(data=text, format="turtle")


@pytest.fixture
def turtle_file(tmp_path):
    (tmp_path / "kg.ttl").write_text(TURTLE, encoding="utf-8")
    return tmp_path / "kg.ttl"


def make_dataset(graph):
    """Spreads the triples over the default graph and two overlapping named graphs."""
    dataset = rdflib.Dataset()
    for index, triple in enumerate(sorted(graph)):
        for part in [dataset] if index % 2 else [dataset.graph(URIRef(f"{EX}{name}")) for name in "ab"]:
            part.add(triple)
    return dataset


SOURCES = {
    "graph": lambda graph: graph,
    "dataset": make_dataset,
    "list of triples": sorted,
    "iterator of triples": lambda graph: graph.triples((None, None, None)),
    "query result": lambda graph: graph.query("SELECT ?s ?p ?o WHERE { ?s ?p ?o }"),
    "data frame": lambda graph: pd.DataFrame(sorted(graph), columns=["head", "relation", "tail"], dtype=object),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning:rdflib")
@pytest.mark.parametrize("source_name", SOURCES)
@pytest.mark.parametrize(
    ("schema", "keeps_values"), [(TRIPLES, True), (TRIPLES, False), (LABELLED, False), (VALUES, False)]
)
def test_triples_and_values_are_those_of_the_file(turtle_file, source_name, schema, keeps_values):
    actual = read_rows(SOURCES[source_name](parse_turtle(TURTLE)), schema, "triples", keeps_values)
    expected = read_rows(turtle_file, schema, "triples", keeps_values)
    assert sorted(actual.names) == sorted(expected.names)
    assert sorted(actual.values) == sorted(expected.values)


@pytest.mark.usefixtures("few_steps")
def test_the_model_is_that_of_the_file(turtle_file):
    actual, expected = (kgfast.fit(source, "dan", dim=4, epochs=1) for source in (parse_turtle(TURTLE), turtle_file))
    assert is_same_model(actual, expected)
    assert len(actual.entities) == 33
    assert actual.labels == expected.labels and actual.labels[f"{EX}e7"] == "Entity 7"
    assert actual.predict(URIRef(f"{EX}e1"), URIRef(f"{EX}group")) == expected.predict(f"{EX}e1", f"{EX}group")
    extended = actual.extend(parse_turtle(PREFIXES + ':new :next :e1 ; rdfs:label "New" .'))
    assert extended.extension.entities == [f"{EX}new"] and extended.labels[f"{EX}new"] == "New"


def test_pairs_are_the_identity_statements():
    graph = parse_turtle(PREFIXES + ':a owl:sameAs :x, <urn:kgfast:right:b%20c> ; :knows :y ; rdfs:label "A" .')
    assert read_rows(graph, PAIRS, "pairs").names == [(f"{EX}a", f"{EX}x"), (f"{EX}a", "b c")]
    with pytest.raises(kgfast.InputError, match="only as triples or pairs"):
        read_names(graph, "candidates")


def test_blank_nodes_have_repeatable_names_that_no_other_graph_shares():
    def read_blank_nodes(text):
        # Parsing N-Triples gives every blank node a new random id.
        graph = rdflib.Graph().parse(data=parse_turtle(text).serialize(format="nt"), format="nt")
        rows = read_rows(graph, TRIPLES, "triples", keeps_values=True)
        return list(rows.names), rows.values, {name for row in rows.names for name in row if name.startswith("_:")}

    triples, values, blank_nodes = read_blank_nodes(BLANK_NODES)
    assert len(blank_nodes) == 6 and {entity for entity, _, _ in values} < blank_nodes
    for _ in range(5):
        assert read_blank_nodes(BLANK_NODES) == (triples, values, blank_nodes)
    assert not blank_nodes & read_blank_nodes(BLANK_NODES.replace("Ann", "Eve"))[2]


def test_a_literal_in_a_false_row_is_no_value():
    rows = [(URIRef(f"{EX}a"), RDFS.label, Literal(text), label) for text, label in (("A", "true"), ("B", "false"))]
    assert read_rows(rows, TRIPLES, "triples", keeps_values=True).values == [(f"{EX}a", str(RDFS.label), "A")]


def test_rows_of_labels_are_names():
    rows = [(Literal("Acme"), Literal("based in"), Literal("Paris"))]
    assert read_rows(rows, TRIPLES, "triples").names == [("Acme", "based in", "Paris")]
