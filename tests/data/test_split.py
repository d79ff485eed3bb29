import pytest

import kgfast
from kgfast import InputError
from support.alignment import collect_entity_names
from support.prediction import ECONOMY, fit_with_full_epochs

TRIPLES = set(ECONOMY.train)


@pytest.mark.parametrize("seed", range(4))
def test_the_tables_partition_the_graph_and_training_has_no_unseen_entity(seed):
    tables = kgfast.split(ECONOMY.train, unseen=0.2, test=0.3, seed=seed)
    train, valid, new, test = tables
    assert sorted(row for table in tables for row in table) == sorted(TRIPLES)
    unseen = collect_entity_names(TRIPLES) - collect_entity_names(train)
    assert 0.2 <= len(unseen) / len(collect_entity_names(TRIPLES)) + 0.002 < 0.3
    assert unseen.isdisjoint(collect_entity_names(valid))
    assert all(not unseen.isdisjoint(row[::2]) for row in (*new, *test))
    assert collect_entity_names(test) <= collect_entity_names(train) | collect_entity_names(new)
    assert len(test) == round(0.3 * (len(new) + len(test)))


def test_the_split_depends_on_the_seed_but_not_on_row_order():
    assert kgfast.split(ECONOMY.train[::-1] * 2) == kgfast.split(ECONOMY.train) != kgfast.split(ECONOMY.train, seed=1)


def test_a_classification_split_has_a_negative_triple_for_each_positive():
    train, valid, _, test = kgfast.split(ECONOMY.train, task="classification")
    assert all(row.label == (row[:3] in TRIPLES) for row in (*valid, *test))
    assert 0.45 < sum(row.label for row in test) / len(test) < 0.55
    assert collect_entity_names(row[:3] for row in valid) <= collect_entity_names(train)
    assert not any(collect_entity_names(train) >= {row.head, row.tail} for row in test)


@pytest.mark.parametrize("task", ["prediction", "classification"])
@pytest.mark.slow
def test_saved_files_work_end_to_end_and_are_not_overwritten_by_default(tmp_path, task):
    kgfast.split(ECONOMY.train, task=task).save(tmp_path)
    model = fit_with_full_epochs(tmp_path / "train.tsv", task=task, valid=tmp_path / "valid.tsv", epochs=3)
    result = model.extend(tmp_path / "new.tsv").evaluate(tmp_path / "test.tsv")
    unseen_metrics = result["unseen"]
    if task == "prediction":
        assert unseen_metrics["mrr"] > unseen_metrics["baselines"]["frequency"]["mrr"] + 0.1
    else:
        assert unseen_metrics["accuracy"] > unseen_metrics["majority"] + 0.1
    assert result["seen"] is None
    with pytest.raises(InputError, match=r"train\.tsv exists"):
        kgfast.split(ECONOMY.train).save(tmp_path)


@pytest.mark.parametrize(
    ("triples", "options", "message"),
    [
        (ECONOMY.train, {"unseen": 10}, "unseen must be above 0 and below 1"),
        (ECONOMY.train, {"unseen": 0.999}, "no training triples remain"),
        (ECONOMY.train[:40], {}, "too small or too sparse"),
    ],
)
def test_invalid_input_raises_an_input_error(triples, options, message):
    with pytest.raises(InputError, match=message):
        kgfast.split(triples, **options)
