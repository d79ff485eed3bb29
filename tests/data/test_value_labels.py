import dataclasses
import itertools
import random

import pytest

from kgfast.data.values import Values

RDFS = "http://www.w3.org/2000/01/rdf-schema#"
ROWS = [("P106", "label", "occupation"), ("Q1", "alias", "a"), ("Q1", "alias", "b"), ("Q1", "label", "Old")]


def test_order_and_duplicates_have_no_effect():
    values = Values(random.Random(0).sample(ROWS * 3, 12))
    assert (values.rows, len(values)) == (ROWS, 4)
    assert values == Values(map(list, ROWS)) != Values(ROWS[1:])
    assert values and not Values()
    with pytest.raises(dataclasses.FrozenInstanceError):
        values.rows = []


def test_new_values_replace_those_of_their_entity_and_attribute():
    old = Values(ROWS)
    new = [("Q1", "alias", "c"), ("Q1", "alias", "d"), ("Q2", "label", "Two")]
    for replacements in itertools.permutations([*new, new[0]]):
        assert old.replace_values(iter(replacements)).rows == sorted([ROWS[0], ROWS[3], *new])
    assert old.replace_values([]) == Values().replace_values(ROWS) == old == Values(ROWS)


def test_a_label_can_be_corrected():
    old = Values([*ROWS, ("Q2", f"{RDFS}label@en", "Old"), ("Q3", f"{RDFS}label", "Old")])
    assert old.find_labelled_names("Old") == ["Q1", "Q2", "Q3"]
    new = old.replace_values((name, "label", "Young") for name in old.find_labelled_names("Old"))
    assert new.labels == {"P106": "occupation", "Q1": "Young", "Q2": "Young", "Q3": "Young"}
    assert "Q1" not in new.find_labelled_names("Old")


def test_remove_rows_matches_a_line_break_by_a_space():
    values = Values([("Q1", "address", "1 High St\nLeeds"), ("Q1", "label", "One"), ("Q2", "label", "One")])
    rows = {("Q1", "address", "1 High St Leeds"), ("Q1", "label", "One")}
    remaining, matched_rows = values.remove_rows([*rows, ("Q2", "label", "one")])
    assert remaining.rows == [("Q2", "label", "One")]
    assert matched_rows == rows


@pytest.mark.parametrize(
    "attribute",
    ["label", "NAME", "RDFS:Label", "foaf:name", "https://schema.org/name", "skos:prefLabel", f"<{RDFS}label>@de"],
)
def test_label_attributes_are_recognized(attribute):
    assert Values([("Q1", attribute, "One")]).labels == {"Q1": "One"}


@pytest.mark.parametrize("attribute", ["surname", "given_name", "skos:altLabel", "http://a.org/name/of", "labels"])
def test_other_attributes_are_not_labels(attribute):
    values = Values([("Q1", attribute, "One")])
    assert (values.labels, values.find_labelled_names("One")) == ({}, [])


def test_preferred_label_is_chosen():
    best_first = [("label", "y"), ("label", "z"), ("label@en-GB", "x"), ("name", "w"), ("name@en", "v")]
    best_first += [("label@fr", "t"), ("label@de", "u"), ("name@de", "s")]
    for index, (_, label) in enumerate(best_first):
        rows = [("Q1", *row) for row in best_first[index:]]
        assert Values(rows).labels == Values(rows[::-1]).labels == {"Q1": label}


def test_control_characters_are_removed_from_labels():
    values = Values([("Q1", "label", " a\r\nb\tc\x1b[2J\n"), ("Q2", "label", "\x07")])
    assert values.labels == {"Q1": "a b c [2J"}
    assert values.find_labelled_names("a b c [2J") == ["Q1"]


def test_label_lookup_prefers_the_exact_case():
    rows = [("Q3", "label", "Turkey"), ("Q2", "name", "Turkey"), ("Q3", "name", "Turkey"), ("Q1", "label", "turkey")]
    values = Values([*rows, ("Q3", "label@de", "Türkei")])
    assert values.find_labelled_names("Turkey") == ["Q2", "Q3"]
    assert values.find_labelled_names("turkey") == ["Q1"]
    assert values.find_labelled_names("TURKEY") == ["Q1", "Q2", "Q3"]
    assert values.find_labelled_names(" tu\u0308rkei") == ["Q3"]
    assert values.find_labelled_names("Turk") == []
