"""Removing triples and values from a run."""

import pytest
import torch

import kgfast
from support.prediction import (
    ECONOMY,
    generate_labelled_triples,
    get_briefly_trained_model,
    get_trained_dan,
    is_same_model,
)

FIRM, _, CITY = HOME = ECONOMY.train[0]
FIRM_TRIPLES = sorted({row for row in ECONOMY.train if FIRM in row})
NEW_FIRM = ECONOMY.test[0][0]
MODEL_NAMES = ["dan", "auto", "paths", "lan"]


def collect_triples(model):
    return set(model._graph.lookup_names(model._graph.triples))


def render_all_outputs(model):
    queries = []
    for name in model.entities[::40]:
        for relation in model.relations:
            queries += [(name, relation, "?"), ("?", relation, name)]
    tables = model.predict(queries=queries, top=10**6, keep_known=True), model.similar(CITY, top=10**6)
    explained = model.predict(tail=CITY, relation="based_in", top=3, explain=True), model.suggest(top=3, explain=True)
    return repr([tables, explained])


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_an_entity_is_deleted_with_its_last_triple_and_leaves_no_trace_in_the_files(model, tmp_path):
    before = get_briefly_trained_model(model).extend(ECONOMY.new_triples, values=[(FIRM, "label", "Secret")])
    assert FIRM in before.extend(remove=FIRM_TRIPLES[1:]).entities
    after = before.extend(remove=[*FIRM_TRIPLES, (FIRM, "label", "Secret")])
    assert (after.extension.removed, after.extension.removed_entities) == (len(FIRM_TRIPLES) + 1, [FIRM])
    assert collect_triples(after) == collect_triples(before) - {*FIRM_TRIPLES} and FIRM in before.entities
    after.save(tmp_path)
    assert is_same_model(kgfast.load(tmp_path), after) and FIRM not in render_all_outputs(after)
    assert not any(word.encode() in path.read_bytes() for path in tmp_path.iterdir() for word in (FIRM, "Secret"))
    after.report(tmp_path / "page.html")


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_a_removed_triple_is_not_predicted_until_it_is_added_again(model, tmp_path):
    get_briefly_trained_model(model).calibrate([*generate_labelled_triples(ECONOMY.train[:40])]).extend(
        remove=[HOME]
    ).save(tmp_path)
    updated = kgfast.load(tmp_path).extend(ECONOMY.new_triples)
    options = {"relation": "based_in", "top": 10**6, "keep_known": True}
    predictions = [*updated.predict(FIRM, **options), *updated.predict(tail=CITY, **options)]
    assert HOME not in [row[:3] for row in (*predictions, *updated.suggest("based_in", top=10**4, candidates=[CITY]))]
    assert HOME not in [row[1:4] for row in updated.explain((FIRM, "has_office_in", CITY), top=10**6)]
    assert updated.classify([HOME])[0][3:] == (0, 0, "it was removed")
    assert HOME in [row[:3] for row in updated.extend([HOME]).predict(FIRM, **options)]


@pytest.mark.parametrize("model", ["dan", "auto", "lan"])
def test_adding_and_removing_equals_never_adding(model):
    extra = [row for row in ECONOMY.new_triples if NEW_FIRM in row][:-1]
    removed = get_briefly_trained_model(model).extend(ECONOMY.new_triples).extend(remove=extra)
    never_added = get_briefly_trained_model(model).extend([row for row in ECONOMY.new_triples if row not in extra])
    assert sorted(removed.entities) == sorted(never_added.entities)
    torch.testing.assert_close(removed.embed(never_added.entities), never_added.embed())


@pytest.mark.parametrize("model", ["dan", "paths"])
def test_a_removed_triple_stays_out_when_an_entity_with_values_comes_back(model):
    home = ("x", "based_in", CITY)
    office = ("x", "has_office_in", CITY)
    without_triples = (
        get_briefly_trained_model(model).extend([home], values=[("x", "label", "X")]).extend(remove=[home])
    )
    for restored in (without_triples.extend([office]), kgfast.fit([office], start=without_triples, epochs=1)):
        assert CITY not in [row.tail for row in restored.predict("x", "based_in", top=10**6)]
        assert (
            restored.calibrate([*generate_labelled_triples(ECONOMY.train[:40])]).evaluate([(*home, "0")])["accuracy"]
            == 1
        )


def test_values_outlive_the_last_triple_of_their_entity(tmp_path):
    model = get_trained_dan().extend(values=[(FIRM, "label", "Acme"), (FIRM, "staff", "12")])
    model.extend(remove=FIRM_TRIPLES).save(tmp_path)
    loaded = kgfast.load(tmp_path)
    assert FIRM not in loaded.entities
    for without_triples in (loaded, kgfast.fit(start=loaded, epochs=1)):
        restored = without_triples.extend([HOME])
        assert restored._metadata.values == model._metadata.values
        assert restored.similar("Acme") == restored.similar(FIRM)


def test_a_row_that_is_a_triple_and_a_value_removes_both():
    model = get_trained_dan().extend(values=[HOME]).extend(remove=[HOME])
    assert HOME not in collect_triples(model)
    assert not model._metadata.values
    assert (model.extension.removed, model.extension.removed_values, model.extension.absent) == (2, 1, 0)


def test_a_literal_removes_only_the_value(tmp_path):
    (tmp_path / "literal.nt").write_text('<x:a> <x:r> "x:b" .\n<x:a> <x:r> "absent" .\n')
    model = kgfast.from_triples([("x:a", "x:r", "x:b")], values=[("x:a", "x:r", "x:b")])
    model = model.extend(remove=tmp_path / "literal.nt")
    assert collect_triples(model) == {("x:a", "x:r", "x:b")}
    assert (model.extension.removed, model.extension.removed_values, model.extension.absent) == (1, 1, 1)


def test_removed_triples_that_are_added_back_are_counted():
    restored = get_trained_dan().extend(remove=FIRM_TRIPLES[:2]).extend([*ECONOMY.train, ("x", "based_in", CITY)])
    assert (restored.extension.restored, restored.extension.triples) == (2, 3)
    assert restored.extend(ECONOMY.train).extension.restored == 0


def test_only_the_endpoints_of_a_removed_triple_get_new_vectors():
    updated = get_trained_dan().extend(remove=[HOME])
    is_changed = (updated.embed() != get_trained_dan().embed()).any(1)
    assert {name for name, flag in zip(updated.entities, is_changed, strict=True) if flag} == {FIRM, CITY}


def test_a_corrected_entity_stays_trained_and_a_disconnected_one_becomes_pending():
    corrected = get_trained_dan().extend([(FIRM, "lives_in", CITY)], remove=FIRM_TRIPLES)
    assert corrected.entities == get_trained_dan().entities and not corrected.extension.removed_entities
    link = ("x", "buys_from", FIRM)
    distant = ("y", "founded", "x")
    disconnected = get_trained_dan().extend([link, distant]).extend(remove=[link])
    assert disconnected.entities == get_trained_dan().entities and disconnected.extension.unreachable == ["x", "y"]
    assert disconnected.extend([link]).extension.entities == ["x", "y"]
    assert disconnected.extend(remove=[distant]).extend([link]).extension.entities == ["x"]


def test_a_trained_entity_may_lose_all_its_training_triples():
    link = (FIRM, "founded", CITY)
    model = get_trained_dan().extend([link], remove=ECONOMY.train)
    assert sorted(model.entities) == sorted([FIRM, CITY])
    assert model.extend([("x", "based_in", CITY)]).embed().isfinite().all()


def test_a_relation_may_lose_all_its_triples():
    for model in MODEL_NAMES:
        updated = get_briefly_trained_model(model).extend(
            remove=[row for row in ECONOMY.train if row[1] == "active_in"]
        )
        assert "active_in" not in {row.relation for row in updated.suggest(top=1000)} and not updated.suggest(
            "active_in"
        )


def test_a_validation_triple_can_be_removed():
    model = kgfast.fit(ECONOMY.train[1:], "dan", valid=[HOME], dim=8, epochs=1).extend(remove=[HOME])
    assert model.extension.removed == 1 and not len(model._metadata.true_validation_triples)
    assert not len(model._metadata.validation.labels)


def test_invalid_removals_are_rejected_or_reported(caplog):
    with pytest.raises(kgfast.InputError, match=r"row 1: .* is both added and removed"):
        get_trained_dan().extend([HOME], remove=[HOME])
    with pytest.raises(kgfast.InputError, match="would remove every entity"):
        get_trained_dan().extend(remove=ECONOMY.train)
    updated = get_trained_dan().extend(remove=[("nobody", "based_in", CITY), HOME[::-1]])
    assert updated.extension.absent == 2 and "not there: 2, such as remove, row 1" in caplog.text
    assert is_same_model(updated, get_trained_dan())
