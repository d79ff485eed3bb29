"""Calibrated probabilities, which compare across queries, and the suggestions that are ranked by them."""

import functools
import random
from pathlib import Path

import pytest
import torch

import kgfast
from kgfast.data.edges import Adjacency
from kgfast.data.synthetic import generate_economy
from kgfast.prediction import suggest
from kgfast.prediction.calibration import CalibrationExamples, ScoreCalibrator
from kgfast.rules.missing_link_rates import MissingLinkEstimator
from support.prediction import ECONOMY, fit_with_full_epochs, get_briefly_trained_model, get_trained_dan

ALL_TRIPLES = sorted({*generate_economy(firms=500).train})
MISSING = set(random.Random(0).sample(ALL_TRIPLES, len(ALL_TRIPLES) // 11))  # one for every ten that are left
KNOWN = [triple for triple in ALL_TRIPLES if triple not in MISSING]
FIRM, _, CITY = ECONOMY.train[0]


@functools.cache
def get_predictor(model):
    return kgfast.from_triples(KNOWN) if model == "untrained" else fit_with_full_epochs(KNOWN, model=model, epochs=12)


def predict_all_tails(model, relations=None, **options):
    queries = [(head, relation, "?") for head in model.entities for relation in relations or model.relations]
    return sorted(model.predict(queries=queries, **options), key=lambda row: -row.score)


def compute_precision(rows):
    return sum(row[:3] in MISSING for row in rows) / len(rows)


@pytest.mark.parametrize("model", ["dan", "untrained"])
def test_the_mean_probability_of_suggestions_is_close_to_their_precision(model):
    rows = get_predictor(model).suggest(top=1000)
    for rank_range in (rows[:100], rows[100:]):
        assert compute_precision(rank_range) == pytest.approx(
            sum(row.score for row in rank_range) / len(rank_range), rel=0.4
        )
    assert (
        compute_precision(rows[:100])
        > compute_precision(predict_all_tails(get_predictor(model), top=1, raw=True)[:100]) + 0.2
    )


@pytest.mark.parametrize("model", ["dan", "untrained"])
def test_an_answered_or_ill_typed_query_gets_low_probabilities(model):
    firm_with_city = next(head for head, relation, _ in KNOWN if relation == "based_in")
    founder = next(head for head, relation, _ in KNOWN if relation == "founded")
    for head in (firm_with_city, founder):
        assert get_predictor(model).predict(head, "based_in")[0].score < 0.05


@pytest.mark.parametrize("model", ["dan", "auto", "lan"])
@pytest.mark.parametrize("keep_known", [False, True])
def test_calibration_preserves_the_order_of_a_querys_answers(model, keep_known):
    predict = functools.partial(
        get_briefly_trained_model(model).predict, FIRM, "buys_from", top=10**6, keep_known=keep_known
    )
    rows = predict()
    raw_scores = {row.tail: row.score for row in predict(raw=True)}
    sort_keys = [(row[:3] in ECONOMY.train, raw_scores[row.tail]) for row in rows]
    assert len(sort_keys) == len(raw_scores)
    assert sort_keys == sorted(sort_keys, reverse=True)
    scores = [row.score for row in rows]
    assert scores == sorted(scores, reverse=True)
    assert 0 <= scores[-1] < scores[0] <= 1


def test_no_option_changes_an_answers_probability(tmp_path, caplog):
    probabilities = {row.tail: row.score for row in get_trained_dan().predict(FIRM, "buys_from", top=10**6)}
    candidates = list(probabilities)[5:50:20]
    (tmp_path / "names.txt").write_text("\n".join(["nobody", *candidates]))
    restricted_rows = get_trained_dan().predict(FIRM, "buys_from", candidates=tmp_path / "names.txt")
    assert [row.tail for row in restricted_rows] == candidates
    assert "1 of 4 candidates are unknown" in caplog.text
    for row in (*restricted_rows, *get_trained_dan().predict(FIRM, "buys_from", keep_known=True)):
        if row.tail in probabilities:
            assert row.score == pytest.approx(probabilities[row.tail])
        else:
            assert row[:3] in ECONOMY.train
    with pytest.raises(kgfast.InputError, match="No candidate is known"):
        get_trained_dan().predict(FIRM, "buys_from", candidates=["nobody"])


@pytest.mark.parametrize("example_count", [0, 1, 2000])
@pytest.mark.parametrize("is_separable", [False, True])
def test_the_calibrator_fit_converges_and_is_deterministic(example_count, is_separable):
    prior_weights = ScoreCalibrator.load_pretrained().weights
    # Like the real features, these have different scales and are not centered.
    features = (torch.randn(example_count, len(prior_weights)).double() - 1) * torch.linspace(
        4, 0.1, len(prior_weights)
    )
    label_noise = 0 if is_separable else 5 * torch.randn(example_count)
    labels = features[:, 0] + label_noise > 0
    examples = CalibrationExamples(features, labels, offset=torch.randn(example_count).double())
    with torch.no_grad():
        weights = ScoreCalibrator.fit(examples, prior_weights).weights

    # The gradient of the logistic loss plus the squared distance from the prior is zero at the minimum.
    residuals = (features @ weights + examples.offset).sigmoid() - labels.double()
    gradient = features.T @ residuals + 2 * (weights - prior_weights)
    assert gradient.abs().max() < 0.01
    assert not weights.requires_grad
    assert weights.equal(ScoreCalibrator.fit(examples, prior_weights).weights)
    assert prior_weights.equal(ScoreCalibrator.load_pretrained().weights)


def test_a_known_triple_has_probability_1():
    assert get_briefly_trained_model("paths").predict(FIRM, "based_in", keep_known=True)[0][2:4] == (CITY, 1)


def test_a_run_of_format_1_keeps_its_scores_and_still_suggests(tmp_path):
    released = kgfast.load(Path(__file__).parents[1] / "released" / "format-1" / "dan-default")
    released.extend(refresh=True).save(tmp_path / "run")
    for model in (released, kgfast.load(tmp_path / "run")):
        assert model.predict("e1", "r1") == model.predict("e1", "r1", raw=True)
        assert all(0 < row.score < 1 for row in model.suggest(top=5))


@pytest.mark.parametrize("model", ["dan", "paths", "mean"])
@pytest.mark.parametrize("relation", [None, "buys_from"])
def test_suggestions_are_the_best_of_all_predictions(model, relation):
    suggestions = get_briefly_trained_model(model).suggest(relation, top=60)
    expected = predict_all_tails(get_briefly_trained_model(model), relation and [relation], top=60)[:60]
    assert suggestions.columns == ["head", "relation", "tail", "score"]
    assert [row.score for row in suggestions] == pytest.approx([row.score for row in expected], rel=1e-4)
    assert len({row[:3] for row in suggestions} - {*ECONOMY.train}) == 60


def test_one_query_may_give_more_suggestions_than_its_initial_answers(monkeypatch):
    expected = get_trained_dan().suggest("buys_from", top=300)
    monkeypatch.setattr(suggest, "_INITIAL_ANSWERS_PER_QUERY", 1)
    assert {row[:3] for row in get_trained_dan().suggest("buys_from", top=300)} == {row[:3] for row in expected}


def test_a_tenth_of_the_queries_gives_nearly_the_same_suggestions(monkeypatch):
    model = get_predictor("dan")
    expected = {row[:3] for row in model.suggest(top=100)}
    monkeypatch.setattr(suggest, "_MIN_QUERIES", 1)
    monkeypatch.setattr(suggest, "_MAX_QUERIES", len(model.entities) * len(model.relations) // 10)
    assert len(expected & {row[:3] for row in model.suggest(top=100)}) >= 95


def test_suggestions_take_candidates_and_give_explanations():
    suggestions = get_trained_dan().suggest(top=5, candidates=[CITY], explain=True)
    assert {row.tail for row in suggestions} == {CITY}
    assert len(suggestions) == 5
    assert (
        suggestions[0].because
        == get_trained_dan().predict(*suggestions[0][:2], candidates=[CITY], explain=True)[0].because
        != ""
    )


def test_missing_link_rates_sum_to_the_edge_count_and_distinguish_entity_types():
    """Firms 0 to 39 have one city, or two from 30 on. Firms 0 to 59 have a sector. The rest are not firms."""
    first_cities = [(firm, 0, 60 + firm % 5) for firm in range(40)]
    second_cities = [(firm, 0, 66) for firm in range(30, 40)]
    sectors = [(firm, 1, 65) for firm in range(60)]
    triples = torch.tensor([*first_cities, *second_cities, *sectors])
    missing = MissingLinkEstimator(Adjacency(triples, 67, 2)).estimate_rates_for_relation(torch.arange(67), 0)
    assert missing.target_count.tolist() == [1] * 30 + [2] * 10 + [0] * 27
    assert float(missing.log_rate.exp().sum()) == pytest.approx(50, rel=0.1)
    assert missing.type_fit[:40].eq(0).all()
    assert (missing.type_fit[40:60] > -0.5).all()
    assert (missing.type_fit[60:] < -1).all()
