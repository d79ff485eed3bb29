"""`fit`: validation, early stopping, determinism and invalid options."""

import random

import pytest
import torch

import kgfast
from kgfast import InputError
from kgfast.train.task import find_best_epoch
from support.alignment import write_rows
from support.prediction import (
    ECONOMY,
    FAST_SETTINGS,
    compute_margin_over_frequency,
    fit_economy,
    fit_with_full_epochs,
    is_same_model,
)

pytestmark = pytest.mark.usefixtures("few_steps")


def test_with_no_settings_it_holds_out_triples_stops_early_and_keeps_them_as_known():
    model = kgfast.fit(ECONOMY.train, dim=8, max_epochs=500, patience=2, learning_rate=0.2)
    assert len(model.history) == find_best_epoch(model.history)["epoch"] + 2 < 500
    queries = [(head, relation, "?") for head, relation, _ in ECONOMY.train]
    assert not {row[:3] for row in model.predict(queries=queries, top=3)} & set(ECONOMY.train)


def test_the_best_epoch_is_the_one_kept(tmp_path):
    held_out = ECONOMY.train[::25]
    model = kgfast.fit(
        [row for row in ECONOMY.train if row not in held_out],
        "dan",
        valid=held_out,
        dim=8,
        max_epochs=300,
        patience=2,
        learning_rate=0.2,
    )
    scores = [epoch["valid_mrr"] for epoch in model.history]
    assert scores[-1] < max(scores)
    assert model.evaluate(held_out)["mrr"] == pytest.approx(max(scores), abs=1e-6)


def test_epochs_disables_early_stopping():
    assert len(fit_economy(epochs=6, patience=1, learning_rate=1e-9).history) == 6


def test_form_order_and_repetition_of_the_rows_change_nothing(tmp_path):
    pandas = pytest.importorskip("pandas")
    shuffled = random.Random(0).sample(ECONOMY.train * 2, 2 * len(ECONOMY.train))
    frame = pandas.DataFrame(shuffled, columns=["Subject", "Predicate", "Object"])[["Object", "Subject", "Predicate"]]
    frame.to_parquet(tmp_path / "kg.parquet")
    expected = fit_economy(model="auto")
    for source in (write_rows(tmp_path / "kg.tsv", shuffled), frame, tmp_path / "kg.parquet"):
        assert is_same_model(kgfast.fit(source, **FAST_SETTINGS), expected)
    assert not is_same_model(fit_economy(seed=1), expected)


def test_the_callers_modes_and_random_state_are_neither_used_nor_changed():
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        model = fit_economy().extend(ECONOMY.new_triples)
        attributions = model.explain(ECONOMY.test[0])
    assert torch.equal(torch.get_rng_state(), before)
    expected = fit_economy().extend(ECONOMY.new_triples)
    assert is_same_model(model, expected) and attributions == expected.explain(ECONOMY.test[0])


def test_a_model_learns_with_fewer_negatives_than_entities():
    with_few_negatives = fit_with_full_epochs(epochs=2, negatives=16)
    with_many_negatives = fit_with_full_epochs(epochs=2, negatives=4096)
    assert (
        with_few_negatives.history[-1]["loss"] < with_many_negatives.history[-1]["loss"] - 1
        and compute_margin_over_frequency(with_few_negatives) > 0.15
    )


def test_unknown_and_trained_validation_rows_are_reported_and_left_out(caplog):
    held_out = ECONOMY.train[::25]
    train = [row for row in ECONOMY.train if row not in held_out]
    model = kgfast.fit(train, valid=[*held_out, ("nobody", "founded", held_out[0][0]), train[0]], **FAST_SETTINGS)
    assert "rows hold an unknown name and are left out" in caplog.text and "are training triples" in caplog.text
    assert is_same_model(model, kgfast.fit(train, valid=held_out, **FAST_SETTINGS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "gat"}, "model must be one of auto, dan, paths, lan, neighbor-t, mean, lstm"),
        ({"decoder": "conve"}, "decoder must be one of transe, distmult, complex"),
        ({"recipe": "best"}, "recipe must be 'default' or 'paper'"),
        ({"recipe": "paper", "copy": False}, "there is no setting 'copy'"),
        ({"model": "lan", "attention_dims": 8}, "there is no setting 'attention_dims'"),
        ({"lerning_rate": None}, "there is no setting 'lerning_rate'"),
        ({"copy": "no"}, "copy must be true or false"),
        ({"dim": 7}, "dim must be even for the complex decoder"),
        ({"dim": 10**8}, "this job needs about .* lower dim"),
        ({"seed": -1}, "seed must be"),
        ({"resume": True}, "resume needs out"),
        ({"valid": ECONOMY.train}, "every validation triple is a training triple"),
        ({"valid": [("x", "y", "z")]}, "valid, row 1: the model has no entity 'x'"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        fit_economy(**options)
