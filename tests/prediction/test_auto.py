import dataclasses
import functools
import pickle

import pytest
import torch

import kgfast
from kgfast import InputError
from kgfast.prediction.models import auto
from support.paths import make_two_step_dataset
from support.prediction import (
    ECONOMY,
    FAST_SETTINGS,
    fit_economy,
    generate_labelled_triples,
    get_raw_score,
    is_same_model,
)
from support.resuming import interrupt_job, read_checksums

pytestmark = pytest.mark.usefixtures("few_steps")
FIRM, _, CITY = ECONOMY.train[0]
BASED_IN_TRIPLES = [row for row in ECONOMY.train if row[1] == "based_in"]
DISCONNECTED_TRIPLES = [("x", "founded", "y"), ("z", "founded", "y")]
NEW_RELATION_TRIPLES = [(firm, "taxed_in", city) for firm, _, city in BASED_IN_TRIPLES[1:]]


@functools.cache
def get_equally_mixed_model():
    model = fit_economy(model="auto")
    return dataclasses.replace(model, _model=dataclasses.replace(model._model, mix={"path_share": 0.5}))


def test_default_model_predicts_triples_implied_by_two_hop_rules():
    known, missing = make_two_step_dataset()
    model = kgfast.fit(known, **FAST_SETTINGS)
    assert model.model == "auto" and model.mix.keys() == {"path_share"}
    assert [row[:3] for row in model.predict(queries=[(*row[:2], "?") for row in missing], top=1)] == missing


def test_dan_component_equals_the_dan_model_and_the_mix_is_no_worse_than_either_component(monkeypatch):
    monkeypatch.setattr(auto, "_MIN_TUNING_QUERIES", 1)
    train, valid, *_ = kgfast.split(ECONOMY.train)
    mixed = kgfast.fit(train, "auto", valid=valid, **FAST_SETTINGS)
    dan = kgfast.fit(train, "dan", valid=valid, **FAST_SETTINGS)
    assert mixed.embed().equal(dan.embed()) and len(mixed.history) == 2 and dan.mix is None
    mixed_mrr = mixed.evaluate(valid)["mrr"]
    dan_mrr = dan.evaluate(valid)["mrr"]
    pretrained_mrr = kgfast.from_triples(train).evaluate(valid)["mrr"]
    assert [mixed_mrr, dan_mrr] == pytest.approx([mixed.mix["auto"], mixed.mix["dan"]], abs=1e-3)
    assert mixed.mix["auto"] >= mixed.mix["paths"] >= pretrained_mrr - 1e-3 and mixed_mrr >= dan_mrr


def test_paper_recipe_selects_the_dan_model():
    assert kgfast.fit(ECONOMY.train, recipe="paper", dim=4, epochs=1).model == "dan"


def test_new_relation_is_predicted_without_training(tmp_path, caplog):
    model = get_equally_mixed_model().calibrate([*generate_labelled_triples(BASED_IN_TRIPLES[:9])])
    model.extend([*NEW_RELATION_TRIPLES, (FIRM, "Based_in", FIRM)]).save(tmp_path)
    assert "New relations: 2, such as 'Based_in'; did you mean 'based_in'?" in caplog.text
    extended = kgfast.load(tmp_path)
    assert extended.relations == [*model.relations, "Based_in", "taxed_in"] and extended.embed().equal(model.embed())
    (best,) = extended.predict(FIRM, "taxed_in", top=1, explain=True)
    assert best.tail == CITY and best.because.startswith(f"{FIRM} -based_in-> {CITY}")
    assert extended.predict(relation="taxed_in", tail=CITY, top=1)[0].head == FIRM
    assert [row.label for row in extended.classify([(FIRM, "taxed_in", CITY), (FIRM, "taxed_in", FIRM)])] == [1, 0]
    heads = [
        {row.head for row in predictor.predict(relation="based_in", tail=CITY, keep_known=True, raw=True, top=2)}
        for predictor in (model, extended)
    ]
    assert heads[1] <= {firm for firm, _, city in BASED_IN_TRIPLES if city == CITY} >= heads[0]


def test_disconnected_entities_can_be_queried_and_are_embedded_once_connected(tmp_path, caplog):
    extended = get_equally_mixed_model().extend([*DISCONNECTED_TRIPLES, ("x", "lives_in", "there")])
    assert extended.extension == kgfast.Extension(["there", "x", "y", "z"], 3, 0, {}, [])
    assert (
        extended.predict("y", "based_in", top=1)[0].tail == extended.predict("z", "lives_in", top=1)[0].tail == "there"
    )
    assert not {"x", "y", "z", "there"} & {row.tail for row in extended.predict(FIRM, "buys_from")}
    with pytest.raises(InputError, match="'x' is not embedded yet"):
        extended.embed("x")
    assert not extended.embed()[-4:].any() and "The vectors of 4 such entities are zero" in caplog.text
    extended.save(tmp_path)
    link = ("y", "buys_from", FIRM)
    in_two_steps = kgfast.load(tmp_path).extend([link])
    in_one_step = get_equally_mixed_model().extend([*DISCONNECTED_TRIPLES, ("x", "lives_in", "there"), link])
    torch.testing.assert_close(in_two_steps.embed(), in_one_step.embed())
    assert in_two_steps.embed()[-4:].any(1).all()


def test_disconnected_triples_do_not_shift_classification_scores():
    model = get_equally_mixed_model().extend(ECONOMY.new_triples).calibrate([*generate_labelled_triples(ECONOMY.test)])
    disconnected_triples = [(f"x{index}", "likes", f"y{index}") for index in range(3000)]
    before = [row.score for row in model.classify(ECONOMY.test)]
    after = [row.score for row in model.extend(disconnected_triples).classify(ECONOMY.test)]
    assert abs(sum(after) - sum(before)) / len(before) < 0.4


@pytest.mark.parametrize("answer", ["tail", "head"])
def test_scores_and_attributions_are_the_mean_of_both_components(answer):
    new_triples = [*NEW_RELATION_TRIPLES[:9], *ECONOMY.new_triples]
    triple = ECONOMY.test[0]
    dan = fit_economy().extend(new_triples)
    paths = kgfast.from_triples(ECONOMY.train).extend(new_triples)
    mixed = get_equally_mixed_model().extend(new_triples)
    mean_score = (get_raw_score(dan, triple, answer) + get_raw_score(paths, triple, answer)) / 2
    assert get_raw_score(mixed, triple, answer) == pytest.approx(mean_score, abs=1e-4)
    mixed_weights, dan_weights, path_weights = (
        {row[1:4]: row.weight for row in model.explain(triple, answer=answer, top=999)} for model in (mixed, dan, paths)
    )
    assert mixed_weights.keys() == dan_weights.keys() | path_weights.keys()
    assert dan_weights.keys() & path_weights.keys()
    for edge, path_weight in path_weights.items():
        assert mixed_weights[edge] == pytest.approx((dan_weights.get(edge, 0) + path_weight) / 2, abs=1e-4)


def test_classification_model_is_accurate_and_picklable():
    model = fit_economy(model="auto", task="classification")
    assert model.mix["auto"] >= max(model.mix["dan"], model.mix["paths"])
    extended = model.extend(ECONOMY.new_triples)
    assert extended.evaluate([*generate_labelled_triples(ECONOMY.test)])["accuracy"] > 0.8
    assert is_same_model(pickle.loads(pickle.dumps(extended)), extended)


def test_resumed_run_fine_tunes_the_same_path_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(auto, "_MIN_TUNING_QUERIES", 1)
    job = functools.partial(fit_economy, model="auto", path_edges=32)
    job(out=tmp_path / "uninterrupted")
    interrupt_job(job, tmp_path / "resumed", after=1)
    job(out=tmp_path / "resumed", resume=True)
    assert read_checksums(tmp_path / "resumed") == read_checksums(tmp_path / "uninterrupted")
