"""Triple classification: `calibrate`, `classify`, and training with `task="classification"`."""

import functools

import pytest

import kgfast
from kgfast import InputError
from kgfast.train.task import find_best_epoch
from support.prediction import (
    ECONOMY,
    FAST_SETTINGS,
    SLOW_TRANSLATION_MODELS,
    TRANSLATION_MODELS,
    fit_economy,
    fit_with_full_epochs,
    generate_labelled_triples,
    get_briefly_trained_model,
    get_trained_model,
)

FIRM, _, CITY = ECONOMY.train[0]
# True and false triples alternate in these two.
CALIBRATION = list(generate_labelled_triples(ECONOMY.test[:14]))
TEST = list(generate_labelled_triples(ECONOMY.test[14:]))
HELD_OUT = ECONOMY.train[::25]
TRAIN = [row for row in ECONOMY.train if row not in HELD_OUT]
pytestmark = pytest.mark.usefixtures("few_steps")
each_model = pytest.mark.parametrize("model", ["dan", *TRANSLATION_MODELS])


@functools.cache
def get_calibrated_model(model="dan"):
    return get_trained_model(model).extend(ECONOMY.new_triples).calibrate(CALIBRATION)


@pytest.mark.parametrize("model", ["dan", *SLOW_TRANSLATION_MODELS])
def test_new_entities_are_classified_and_evaluate_agrees(model):
    verdicts = get_calibrated_model(model).classify(row[:3] for row in TEST)
    assert verdicts.columns == ["head", "relation", "tail", "score", "label", "note"]
    assert [row[:3] for row in verdicts] == [row[:3] for row in TEST]
    assert all(row.label == (row.score >= 0) and row.note == "" for row in verdicts)

    result = get_calibrated_model(model).evaluate(TEST)
    label_pairs = [(row.label, int(example[3])) for row, example in zip(verdicts, TEST, strict=True)]
    true_positives = label_pairs.count((1, 1))
    false_positives = label_pairs.count((1, 0))
    assert result["accuracy"] == sum(predicted == expected for predicted, expected in label_pairs) / len(TEST) > 0.7
    assert result["precision"] == true_positives / (true_positives + false_positives)
    assert result["recall"] == true_positives / (len(TEST) / 2)
    assert result["majority"] == 0.5
    assert result["seen"] is None
    assert result["unseen"]["triples"] == len(TEST)


def test_results_do_not_depend_on_the_order_repetition_or_labels_of_the_rows():
    reordered = get_trained_model("dan").extend(ECONOMY.new_triples).calibrate(CALIBRATION[::-1] + CALIBRATION[:5])
    assert reordered.classify(TEST[::-1] * 2) == get_calibrated_model().classify(row[:3] for row in TEST)[::-1] * 2


@pytest.mark.parametrize("model", ["dan", "lan"])
def test_every_row_gets_a_label_and_an_unscorable_one_gets_a_note(model, caplog):
    predictor = (
        get_briefly_trained_model(model)
        .extend(ECONOMY.new_triples)
        .calibrate(CALIBRATION)
        .extend([("island", "buys_from", "reef")])
    )
    rows = [("nobody", "based_in", CITY), (FIRM, "sells", "reef"), TEST[0][:3], ("island", "buys_from", "reef")]
    verdicts = predictor.classify(rows)
    assert [row.note for row in verdicts] == [
        "guess: the head has no usable neighbour",
        "guess: the relation is unknown; the tail has no usable neighbour",
        "",
        "guess: the head has no usable neighbour; the tail has no usable neighbour",
    ]
    assert "3 of 4 rows hold an unknown name and are guessed to be false" in caplog.text
    assert predictor.classify(rows[:1]) == verdicts[:1]
    assert verdicts[0].score == 0
    assert predictor.evaluate([(*row, "1") for row in rows])["guessed"] == 3
    mostly_true = predictor.calibrate([*CALIBRATION[::2], CALIBRATION[1]])
    unknown = [*rows[:2], rows[3], (FIRM, "based_in", "nowhere"), (FIRM, "sells", CITY)]
    assert [row.label for row in mostly_true.classify(unknown)] == [0] * 5


def test_the_paper_recipe_cannot_score_an_entity_with_only_new_neighbors(caplog):
    chain = [("near", "buys_from", FIRM), ("far", "buys_from", "near")]
    predictor = fit_economy(model="lan", recipe="paper").extend([*ECONOMY.new_triples, *chain])
    predictor = predictor.calibrate([*CALIBRATION, ("far", "based_in", CITY, "1")])
    mostly_false = [*CALIBRATION[1::2], CALIBRATION[0]]
    mostly_true = [*CALIBRATION[::2], CALIBRATION[1]]
    for label, examples in ((0, mostly_false), (1, mostly_true)):
        assert predictor.calibrate(examples).classify([("far", "based_in", CITY)])[0].label == label
    assert "1 labelled triples have an entity with no usable neighbour" in caplog.text
    verdicts = predictor.classify((name, "based_in", CITY) for name in ("near", "far"))
    assert [bool(row.note) for row in verdicts] == [False, True]


def test_thresholds_are_preserved_by_save_and_extend(tmp_path):
    get_calibrated_model().save(tmp_path)
    assert kgfast.load(tmp_path).classify(TEST) == get_calibrated_model().classify(TEST)
    after_extend = get_calibrated_model().extend([("new", "based_in", CITY)]).classify(TEST)
    assert [row.label for row in after_extend] == [row.label for row in get_calibrated_model().classify(TEST)]


@each_model
def test_the_classification_task_keeps_the_most_accurate_epoch_and_its_thresholds(model):
    valid = list(generate_labelled_triples(HELD_OUT))
    predictor = kgfast.fit(TRAIN, model, task="classification", valid=valid, dim=8, epochs=4)
    assert predictor.evaluate(valid)["accuracy"] == pytest.approx(find_best_epoch(predictor.history)["valid_accuracy"])
    predicted = {row[:3] for row in predictor.predict(queries=[(*row[:2], "?") for row in valid], top=10**6)}
    assert [row[:3] in predicted for row in valid] == [row[3] == "0" for row in valid]


@pytest.mark.parametrize("model", ["dan", "lan"])
@pytest.mark.slow
def test_training_without_labels_generates_negative_examples(model):
    predictor = fit_with_full_epochs(model=model, task="classification", epochs=4)
    assert predictor.extend(ECONOMY.new_triples).evaluate(TEST)["accuracy"] > 0.7


def test_for_prediction_only_the_true_validation_triples_count():
    with_labels = kgfast.fit(TRAIN, valid=generate_labelled_triples(HELD_OUT), **FAST_SETTINGS)
    without_labels = kgfast.fit(TRAIN, valid=HELD_OUT, **FAST_SETTINGS)
    assert with_labels.history[-1]["valid_mrr"] == without_labels.history[-1]["valid_mrr"]


@pytest.mark.parametrize("model", ["dan", "lan"])
def test_calibration_hides_the_examples_that_are_in_the_graph(model):
    examples = list(generate_labelled_triples(HELD_OUT))
    without_examples = fit_with_full_epochs(TRAIN, model=model, **FAST_SETTINGS)
    with_examples = without_examples.extend(HELD_OUT, refresh=True)
    expected = without_examples.calibrate(examples)._thresholds.cut.tolist()
    actual = with_examples.calibrate(examples)._thresholds.cut.tolist()
    assert actual == pytest.approx(expected, abs=1e-4)

    # Calibrating on every triple of the graph takes several folds.
    classifier = with_examples.calibrate([*((*row, "1") for row in ECONOMY.train), *examples[1::2]])
    assert classifier.evaluate(examples)["recall"] > 0.9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: get_trained_model("dan").classify(TEST), "no thresholds yet"),
        (lambda: get_trained_model("dan").evaluate(TEST), "no thresholds yet"),
        (lambda: get_calibrated_model().calibrate(ECONOMY.test), "labelled, row 1: there is no label"),
        (
            lambda: get_calibrated_model().calibrate(CALIBRATION[::2]),
            "need both true and false triples, but of the 14 .* 14 are true",
        ),
        (lambda: get_calibrated_model().evaluate(TEST, candidates="trained"), "do not apply to labelled triples"),
        (lambda: fit_economy(task="ranking"), "task must be one of prediction, classification"),
        (lambda: fit_economy(task="classification", valid=HELD_OUT), "valid, row 1: there is no label"),
        (lambda: kgfast.fit(ECONOMY.train[:30], task="classification"), "too small to hold out triples"),
    ],
)
def test_bad_input_raises_an_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
