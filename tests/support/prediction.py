"""A small synthetic dataset and models trained on it, shared by the prediction and command-line tests."""

import functools
import random

import pytest

import kgfast
from kgfast.data.synthetic import generate_economy
from support.prediction_schedules import set_min_steps_per_epoch

ECONOMY = generate_economy(firms=150)
FAST_SETTINGS = {"dim": 8, "epochs": 2}
RECIPES = ("default", "paper")


def _merge_options(defaults, overrides):
    """Returns the options of `kgfast.fit`. The default model is `dan`, and the model `paths` takes no `dim`."""
    options = {"model": "dan"} | defaults | overrides
    return options | {"dim": None} if options["model"] == "paths" else options


def fit_economy(**options):
    return kgfast.fit(ECONOMY.train, **_merge_options(FAST_SETTINGS, options))


def fit_with_full_epochs(triples=ECONOMY.train, **options):
    """Trains with epochs of the default length, even under the fixture `few_steps`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        set_min_steps_per_epoch(monkeypatch, None)
        return kgfast.fit(triples, **_merge_options({"dim": 32}, options))


def compute_margin_over_frequency(model):
    """Returns the MRR on new entities, minus that of the frequency baseline."""
    result = model.extend(ECONOMY.new_triples).evaluate(ECONOMY.test, candidates="trained")
    return result["mrr"] - result["baselines"]["frequency"]["mrr"]


def get_trained_dan(recipe="default"):
    """Returns a cached `dan` model that is trained long enough to beat the frequency baseline."""
    return _train_dan(recipe)  # a cache on this function would have two entries for the default recipe


@functools.cache
def _train_dan(recipe):
    settings = {"default": {"epochs": 12}, "paper": {"epochs": 30, "learning_rate": 0.03, "batch_size": 512}}
    return fit_with_full_epochs(recipe=recipe, **settings[recipe])


@functools.cache
def get_extended_dan(recipe="default"):
    return get_trained_dan(recipe).extend(ECONOMY.new_triples)


def get_raw_score(model, triple, answer="tail"):
    query_entity = {"head": triple[0]} if answer == "tail" else {"tail": triple[2]}
    rows = model.predict(**query_entity, relation=triple[1], top=10**6, keep_known=True, raw=True)
    return next(row.score for row in rows if row[:3] == tuple(triple))


def is_same_model(first, second):
    """Returns whether two predictors have bitwise equal embeddings and predictions."""
    queries = [(name, relation, "?") for name in first.entities[::20] for relation in first.relations]
    return (
        first.entities == second.entities
        and (first.model == "paths" or first.embed().equal(second.embed()))
        and first.predict(queries=queries) == second.predict(queries=queries)
    )


TRANSLATION_MODELS = ("lan", "neighbor-t", "mean", "lstm")
SLOW_TRANSLATION_MODELS = [pytest.param(model, marks=pytest.mark.slow) for model in TRANSLATION_MODELS]


@functools.cache
def get_trained_model(model):
    """Returns a cached model that is trained long enough to classify triples."""
    return get_trained_dan() if model == "dan" else fit_with_full_epochs(model=model, epochs=8)


@functools.cache
def get_briefly_trained_model(model):
    """Returns a cached model for tests that do not depend on its accuracy."""
    return get_trained_dan() if model == "dan" else fit_economy(model=model, dim=16, epochs=3)


def generate_labelled_triples(true_triples):
    """Yields each triple with the label "1", and a false triple with a tail of the same type with the label "0"."""
    known_triples = {*ECONOMY.train, *ECONOMY.new_triples, *ECONOMY.test}
    generator = random.Random(0)
    for head, relation, tail in true_triples:
        relation_tails = {triple[2] for triple in ECONOMY.train if triple[1] == relation}
        false_tails = sorted(name for name in relation_tails if (head, relation, name) not in known_triples)
        yield head, relation, tail, "1"
        yield head, relation, generator.choice(false_tails), "0"
