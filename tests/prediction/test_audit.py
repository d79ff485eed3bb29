"""Finding errors: `audit`, the type check of `classify`, and `similar`."""

import functools
import random

import pytest
import torch

import kgfast
from kgfast.prediction.models.paths import PathModel
from support.prediction import (
    ECONOMY,
    fit_economy,
    fit_with_full_epochs,
    generate_labelled_triples,
    get_briefly_trained_model,
)

CITIES = sorted({tail for _, relation, tail in ECONOMY.train if relation == "based_in"})
TRUE_TRIPLES = random.Random(0).sample([triple for triple in ECONOMY.train if triple[1] == "based_in"], 12)
# Maps each planted error to the firm's true city.
PLANTED_ERRORS = {(firm, relation, CITIES[CITIES.index(city) - 1]): city for firm, relation, city in TRUE_TRIPLES}
CORRUPTED_GRAPH = [*{*ECONOMY.train} - {*TRUE_TRIPLES}, *PLANTED_ERRORS]
FIRM = ECONOMY.train[0][0]


@functools.cache
def get_audit_rows():
    return kgfast.from_triples(CORRUPTED_GRAPH).audit(top=None)


def test_planted_errors_rank_early_and_are_replaced_by_the_true_tail():
    rows = get_audit_rows()
    assert sorted(row[:3] for row in rows) == sorted(CORRUPTED_GRAPH)
    assert [row.score for row in rows] == sorted(row.score for row in rows)
    rows = [row for row in rows if row.relation == "based_in"]  # other relations have random triples
    error_ranks = [rank for rank, row in enumerate(rows) if row[:3] in PLANTED_ERRORS]
    assert sum(error_ranks) / len(error_ranks) < 0.1 * len(rows)
    with_office_in_true_city = [
        row for row in rows if (row.head, "has_office_in", PLANTED_ERRORS.get(row[:3])) in CORRUPTED_GRAPH
    ]
    assert sum(bool(row.replacement) for row in with_office_in_true_city) > 5
    replaced = [row for row in rows if row[:3] in PLANTED_ERRORS and row.replacement]
    assert all((row.end, row.replacement) == ("tail", PLANTED_ERRORS[row[:3]]) for row in replaced)


def test_a_replacement_makes_a_new_triple_and_a_well_supported_one_has_none():
    for head, relation, tail, _, end, replacement in get_audit_rows():
        repaired_by_end = {"": None, "head": (replacement, relation, tail), "tail": (head, relation, replacement)}
        assert repaired_by_end[end] not in CORRUPTED_GRAPH
        assert bool(end) == bool(replacement)
    assert not any(row.end for row in get_audit_rows()[len(CORRUPTED_GRAPH) // 2 :])
    assert 0 < sum(bool(row.end) for row in get_audit_rows()) < 0.05 * len(CORRUPTED_GRAPH)


def create_people_graph():
    """Each of 120 people has a birthplace, whose country determines their language and citizenship."""
    rng = random.Random(0)
    triples = [(f"city {city}", "city_in", f"country {city % 4}") for city in range(12)]
    for person in range(120):
        city = rng.randrange(12)
        triples.append((f"person {person}", "born_in", f"city {city}"))
        triples.append((f"person {person}", "speaks", f"language {city % 4}"))
        triples.append((f"person {person}", "citizen_of", f"country {city % 4}"))
    return triples


def test_a_triple_without_evidence_ranks_in_the_middle_and_has_no_replacement():
    without_evidence = {
        ("city 0", "capital_of", "country 0"),
        ("river", "flows_through", "city 1"),
        ("person 1", "named_after", "person 7"),
        ("new person", "born_in", "new city"),
    }
    rows = kgfast.from_triples([*create_people_graph(), *without_evidence]).audit(top=None)
    for rank, row in enumerate(rows):
        if row[:3] in without_evidence:
            assert 0.45 < rank / len(rows) < 0.55
            assert not row.replacement


def test_a_replacement_is_not_an_entity_whose_own_triple_was_hidden_with_the_error():
    triples = create_people_graph()
    birthplaces = [triple for triple in triples if triple[1] == "born_in"]
    errors = [(head, relation, f"city {(int(tail.split()[1]) + 1) % 12}") for head, relation, tail in birthplaces[:8]]
    rows = kgfast.from_triples([*triples, *errors]).audit(top=None)
    assert {*errors} <= {row[:3] for row in rows[:20]}
    # Every person has a birthplace, so no other head is right.
    assert not [row for row in rows if row.relation == "born_in" and row.end == "head"]


@pytest.mark.parametrize("has_self_loop", [False, True])
def test_a_replacement_is_a_self_loop_only_if_the_relation_has_one(has_self_loop, monkeypatch):
    def prefer_query_entity(model, entity, relation):
        return 30.0 * torch.eye(model.adjacency.num_entities)[entity]

    monkeypatch.setattr(PathModel, "compute_scores", prefer_query_entity)
    triples = [(f"person {index}", "reports_to", f"manager {index % 3}") for index in range(30)]
    triples += [("owner", "reports_to", "owner")] * has_self_loop
    rows = kgfast.from_triples(triples).audit(top=None)
    assert any(row.replacement in (row.head, row.tail) for row in rows) == has_self_loop


def test_a_triple_is_not_flagged_for_being_the_only_one_of_its_entity():
    sole_triples = [(f"founder {index}", "lives_in", city) for index, city in enumerate(CITIES)]
    assert not {row[:3] for row in kgfast.from_triples([*CORRUPTED_GRAPH, *sole_triples]).audit(top=50)} & {
        *sole_triples
    }


def test_a_model_that_was_trained_on_the_errors_gives_the_same_audit():
    assert kgfast.fit(CORRUPTED_GRAPH, "dan", dim=8, epochs=2).audit(top=None) == get_audit_rows()


def test_scores_do_not_depend_on_the_order_of_insertion():
    rows = sorted(CORRUPTED_GRAPH, key=lambda triple: triple[1], reverse=True)
    extended = kgfast.from_triples(rows[:300]).extend(rows[300:])
    assert {row[:3]: row.score for row in extended.audit(top=None)} == pytest.approx(
        {row[:3]: row.score for row in get_audit_rows()}, abs=1e-4
    )


def test_the_explanation_is_of_the_replacement():
    rows = kgfast.from_triples(CORRUPTED_GRAPH).audit(top=120, explain=True)
    assert [row[:6] for row in rows] == get_audit_rows()[:120]
    assert {row.replacement in row.because for row in rows if row[:3] in PLANTED_ERRORS and row.replacement} == {True}
    assert not any(row.because for row in rows if not row.replacement)


@pytest.mark.parametrize("triples", [[("a", "r", "a")], [("a", "r", "b")], [("a", "r", "b"), ("b", "s", "a")]])
def test_audit_suggest_and_similar_work_on_the_smallest_graphs(triples):
    model = kgfast.from_triples(triples)
    assert sorted(row[:3] for row in model.audit(explain=True)) == triples
    assert all(row[:3] not in triples and 0 <= row.score <= 1 for row in model.suggest(explain=True))
    assert "a" not in [row.entity for row in model.similar("a")]


@pytest.mark.parametrize("model", ["dan", pytest.param("neighbor-t", marks=pytest.mark.slow)])
def test_an_entity_of_the_wrong_type_is_rejected(model):
    founders = {head for head, relation, _ in ECONOMY.train if relation == "founded"}
    sector = next(tail for _, relation, tail in ECONOMY.train if relation == "active_in")
    ill_typed = [*((name, "active_in", sector) for name in founders), *((FIRM, "based_in", name) for name in founders)]
    trained = fit_with_full_epochs(model=model, task="classification", epochs=8).extend(ECONOMY.new_triples)
    for classifier in (trained, trained.calibrate([*generate_labelled_triples(ECONOMY.test[:15])])):
        assert sum(row.label for row in classifier.classify(ill_typed)) <= 0.02 * len(ill_typed)
        assert classifier.evaluate([*generate_labelled_triples(ECONOMY.test[15:])])["accuracy"] > 0.65


def test_the_paper_recipes_have_no_type_threshold():
    examples = [*generate_labelled_triples(ECONOMY.train[:40])]
    for recipe, has_type_threshold in (("default", True), ("paper", False)):
        trained = fit_economy(recipe=recipe, task="classification")
        for classifier in (trained, trained.calibrate(examples)):
            assert (classifier._thresholds.least_fit is not None) == has_type_threshold


@pytest.mark.parametrize("model", ["dan", "auto", "paths", "lan"])
def test_a_duplicate_is_the_most_similar(model):
    duplicate_triples = [
        tuple("twin" if name == FIRM else name for name in row) for row in ECONOMY.train if FIRM in row
    ]
    predictor = get_briefly_trained_model(model).extend(duplicate_triples[1:])
    for name, expected in ((FIRM, "twin"), ("twin", FIRM)):
        rows = predictor.similar(name, top=4)
        assert rows[0].entity == expected
        assert [row.rank for row in rows] == [1, 2, 3, 4]
        assert 1 >= rows[0].score > rows[1].score >= rows[3].score


def test_an_entity_with_no_embedding_is_compared_by_its_neighbors():
    predictor = get_briefly_trained_model("auto").extend([("x", "new", "hub"), ("y", "new", "hub")])
    assert predictor.similar("x") == [("y", 1.0, 1)]
    assert not {"x", "y", "hub"} & {row.entity for row in predictor.similar(FIRM, top=10**6)}


def test_a_long_audit_logs_its_estimated_duration(monkeypatch, caplog):
    rows = [(f"e{index}", "next", f"e{index + 1}") for index in range(9)]
    monkeypatch.setattr("kgfast.prediction.audit._SCORES_PER_HOUR", 60)
    assert len(kgfast.from_triples(rows).audit()) == 9
    assert "roughly 3 hours" in caplog.text
