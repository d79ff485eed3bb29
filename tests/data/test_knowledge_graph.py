import pytest
import torch

from kgfast.alignment.graph_pair import SIDES, GraphPair
from kgfast.data import KnowledgeGraph, Vocabulary
from kgfast.data.insertion import insert_triples
from kgfast.io import PAIRS, TRIPLES, read_rows
from support.alignment import SYNTHETIC_GRAPH_PAIR, collect_entity_names


def build_graph(rows):
    return KnowledgeGraph.from_rows(read_rows(rows, TRIPLES, "left"))


def test_ids_encode_the_distinct_triples(caplog):
    graph = build_graph(SYNTHETIC_GRAPH_PAIR.left + SYNTHETIC_GRAPH_PAIR.left[:10])
    names = graph.entities.names
    relations = graph.relations.names
    named_triples = [(names[head], relations[relation], names[tail]) for head, relation, tail in graph.triples.tolist()]
    assert named_triples == sorted(set(SYNTHETIC_GRAPH_PAIR.left))
    assert not caplog.text


def test_names_that_look_like_numbers_or_missing_values_stay_distinct():
    assert build_graph([("NA", "r", "null"), ("007", "r", "7")]).entities.names == ["007", "7", "NA", "null"]


def test_visually_identical_names_are_merged(caplog):
    spellings = ["São Paulo", " São Paulo\xa0", "Sa\u0303o Paulo", "\ufeffSão\xa0Paulo\u200b"]
    graph = build_graph([(name, " in ", "Brazil") for name in spellings])
    assert graph.lookup_names(graph.triples) == [("São Paulo", "in", "Brazil")] and not caplog.text
    assert graph.entities.lookup_ids(spellings).tolist() == [1] * 4


def test_confusable_names_stay_distinct_with_a_warning(caplog):
    assert build_graph([("x2", "r", "y"), ("y", "r", "x²")]).entities.names == ["x2", "x²", "y"]
    assert r"row 2: 'x\xb2' and 'x2' look alike" in caplog.text


def test_unnormalized_saved_names_match_both_spellings():
    saved = Vocabulary(["a", "a ", " b", "Zu\u0308rich", '"c"', "<d>", "e"])
    assert saved.lookup_ids(saved.names).tolist() == list(range(7))
    assert saved.lookup_ids([" a", "b", "b ", "Zürich", "c", "d", "<e>", "f"]).tolist() == [0, 2, 2, 3, 4, 5, 6, -1]


def test_insertion_adds_no_second_spelling_of_an_unnormalized_name():
    graph = KnowledgeGraph(Vocabulary(["a", "a ", " b"]), Vocabulary(["r "]), torch.tensor([[0, 0, 2]]))
    rows = read_rows([("a ", "r", "b"), ("new ", "r", "a"), (" new", "r ", "a")], TRIPLES, "new")
    extended = insert_triples(graph, [("new\u200b", "r", "far ")], rows).graph
    assert extended.entities.names == ["a", "a ", " b", "far", "new"]
    assert extended.triples[1:].tolist() == [[1, 0, 2], [4, 0, 0], [4, 0, 3]]


def test_two_spellings_of_a_pair_are_one_pair():
    graphs = GraphPair(build_graph([("a", "r", "b")]), build_graph([("x", "r", "y")]))
    pairs, unknown = graphs.lookup_ids(read_rows([("b ", "y"), ("b", " y"), ("a", "x")], PAIRS, "pairs"), SIDES, None)
    assert pairs.tolist() == [[1, 1], [0, 0]] and not unknown


@pytest.mark.parametrize(
    ("unknown", "suggestion"),
    [
        ("Acme Crop", "; did you mean 'Acme Corp'?"),
        ("ACME CORP", "; did you mean 'Acme Corp'?"),
        ('"NA"', "; did you mean 'NA'?"),
        ("Zu\u0308rich", r"; did you mean 'Z\xfcrich' rather than 'Zu\u0308rich'?"),
        ("Berlin", ""),
    ],
)
def test_similar_name_is_suggested(unknown, suggestion):
    assert Vocabulary(["Acme Corp", "NA", "Zürich"]).format_suggestion(unknown) == suggestion


@pytest.mark.parametrize(
    ("names", "unknown", "suggestion"),
    [
        (["Acme Co", "Acme Corp", "Bolt"], "Acme Corp.", "'Acme Corp' or 'Acme Co'"),
        (["abcdefg", "abcdefgh", "abcdefghi", "abcdefghij"], "abcdefghijk", "'abcdefghij', 'abcdefghi' or 'abcdefgh'"),
        (["PARIS", "Paris"], "paris", "'PARIS' or 'Paris'"),
        (["A B", "a b", "a bc"], "a\xa0b", r"'a b' rather than 'a\xa0b'"),
        (["http://example.org/Paris", "http://example.org/Rome"], "Paris", "'http://example.org/Paris'"),
        (["http://a.org/o#Paris", "paris", "urn:x:Paris"], "Paris", "'paris', 'http://a.org/o#Paris' or 'urn:x:Paris'"),
        (["http://a.org/S%C3%A3o_Paulo/"], "São Paulo", "'http://a.org/S%C3%A3o_Paulo/'"),
        (["http://a.org/Alien:_Covenant"], "Alien: Covenant", "'http://a.org/Alien:_Covenant'"),
        (["http://a.org/Paris"], "<http://a.org/Paris>", "'http://a.org/Paris'"),
    ],
)
def test_several_names_and_iris_are_suggested(names, unknown, suggestion):
    assert Vocabulary(names).format_suggestion(unknown) == f"; did you mean {suggestion}?"


def test_synthetic_graphs_share_no_name_and_have_one_to_one_pairs():
    assert not collect_entity_names(SYNTHETIC_GRAPH_PAIR.left) & collect_entity_names(SYNTHETIC_GRAPH_PAIR.right)
    lefts, rights = zip(*SYNTHETIC_GRAPH_PAIR.known, *SYNTHETIC_GRAPH_PAIR.test, strict=True)
    assert len(set(lefts)) == len(set(rights)) == len(lefts)
    assert set(lefts) <= collect_entity_names(SYNTHETIC_GRAPH_PAIR.left) and set(rights) <= collect_entity_names(
        SYNTHETIC_GRAPH_PAIR.right
    )
