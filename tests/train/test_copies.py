"""A model can be pickled and deep-copied after any method call, including those that fill its caches."""

import copy
import pickle

import pytest

import kgfast
from support.alignment import SYNTHETIC_GRAPH_PAIR, align_synthetic_graphs
from support.prediction import ECONOMY, RECIPES, TRANSLATION_MODELS, fit_economy, generate_labelled_triples

TRIPLE = ECONOMY.train[0]


def assert_copies_give_same_results(model, calls):
    for call in calls:
        expected = call(model)
        assert call(pickle.loads(pickle.dumps(model))) == expected
        assert call(copy.deepcopy(model)) == expected


@pytest.mark.usefixtures("few_steps")
@pytest.mark.parametrize(
    ("model_name", "recipe"), [("dan", "paper"), *((name, "default") for name in ("dan", *TRANSLATION_MODELS))]
)
def test_a_predictor_can_be_pickled_and_copied(model_name, recipe, tmp_path):
    examples = list(generate_labelled_triples(ECONOMY.train[:10]))
    predictor = fit_economy(model=model_name, recipe=recipe, epochs=1).calibrate(examples)
    predictor.save(tmp_path / "run")
    calls = [
        lambda model: model.embed().tolist(),
        lambda model: model.predict(*TRIPLE[:2]),
        lambda model: model.explain(TRIPLE),
        lambda model: model.classify(examples),
        lambda model: model.evaluate(ECONOMY.train[:2]),
        lambda model: model.extend(ECONOMY.new_triples).embed().tolist(),
    ]
    assert_copies_give_same_results(kgfast.load(tmp_path / "run"), calls)
    predictor.report(tmp_path / "report.html", ECONOMY.train[:2])
    for model in (predictor, predictor.extend(ECONOMY.new_triples)):
        assert_copies_give_same_results(model, calls[1:2])


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_aligner_can_be_pickled_and_copied(recipe, tmp_path):
    aligner = align_synthetic_graphs(recipe=recipe, out=tmp_path / "run")
    new_triples = [("new", *SYNTHETIC_GRAPH_PAIR.left[0][1:])]
    calls = [
        lambda model: model.embed().tolist(),
        lambda model: model.match(),
        lambda model: model.explain(SYNTHETIC_GRAPH_PAIR.test[0]),
        lambda model: model.evaluate(SYNTHETIC_GRAPH_PAIR.test),
        lambda model: model.extend(new_triples).embed().tolist(),
    ]
    assert_copies_give_same_results(kgfast.load(tmp_path / "run"), calls)
    aligner.report(tmp_path / "report.html", SYNTHETIC_GRAPH_PAIR.test)
    for model in (aligner, aligner.extend(new_triples)):
        assert_copies_give_same_results(model, calls[1:2])
