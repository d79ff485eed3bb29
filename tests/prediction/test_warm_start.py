"""`fit(start=...)`: training on from an earlier run."""

import pickle

import pytest
import torch

import kgfast
from kgfast.data.knowledge_graph import is_among
from support.alignment import get_trained_aligner
from support.prediction import ECONOMY, fit_economy, get_briefly_trained_model, get_trained_dan, is_same_model

FIRM, _, CITY = ECONOMY.train[0]
FIRM_TRIPLES = sorted({row for row in ECONOMY.train if FIRM in row})
NEW_FIRM = ECONOMY.test[0][0]
MODEL_NAMES = ["dan", "auto", "paths", "lan"]


def collect_triples(model):
    return set(model._graph.lookup_names(model._graph.triples))


@pytest.mark.usefixtures("few_steps")
def test_triples_that_were_added_between_trained_entities_are_new_to_a_warm_start():
    old = fit_economy(model="auto", epochs=5)
    added = [(head, "new", tail) for head, _, tail in ECONOMY.train]
    warm_started = kgfast.fit(start=old.extend(added))
    assert (
        len(warm_started.history) == 3
        and (warm_started._metadata.validation.triples[:, 1] == warm_started.relations.index("new")).any()
    )


def test_a_warm_start_still_validates_once_the_held_out_triples_are_gone(caplog):
    held_out = get_trained_dan()._graph.lookup_names(get_trained_dan()._metadata.validation.triples)
    warm_started = kgfast.fit(start=get_trained_dan().extend(remove=held_out[10:]), epochs=1)
    assert "valid_mrr" in warm_started.history[0] and "inflates the validation metric" in caplog.text


@pytest.mark.usefixtures("few_steps")
def test_a_warm_start_keeps_the_settings_of_mini_batches_and_a_resume_the_values(tmp_path):
    options = {"mini_batch": True, "neighbors": 5, "out": tmp_path}
    old = fit_economy(values=[(CITY, "label", "Home")], **options)
    assert kgfast.fit(start=old).recipe == old.recipe
    assert fit_economy(resume=True, **options).labels == kgfast.load(tmp_path).labels == {CITY: "Home"}


@pytest.mark.parametrize(
    ("model", "recipe"), [*((model, "default") for model in (*MODEL_NAMES, "neighbor-t")), ("dan", "paper")]
)
@pytest.mark.usefixtures("few_steps")
def test_a_warm_start_has_the_runs_graph_settings_and_values(model, recipe, tmp_path, caplog):
    old = fit_economy(model=model, recipe=recipe, epochs=5, values=[(CITY, "label", "Home")])
    pending = (FIRM, "audited_by", "someone")
    added = ("a", "founded", NEW_FIRM)
    old.extend([*ECONOMY.new_triples, pending], remove=FIRM_TRIPLES).save(tmp_path)
    new = kgfast.fit([*ECONOMY.train, added], start=tmp_path, out=tmp_path, overwrite=True)
    assert collect_triples(new) == {*ECONOMY.train, *ECONOMY.new_triples, pending, added} - {*FIRM_TRIPLES}
    assert f"the run removed them: {len(FIRM_TRIPLES)}" in caplog.text and new.entities == sorted(new.entities)
    assert (new.model, new.recipe, new.labels, len(new.history)) == (model, old.recipe, {CITY: "Home"}, 1)
    assert is_same_model(kgfast.load(tmp_path), pickle.loads(pickle.dumps(new)))


@pytest.mark.parametrize("model", ["dan", "lan"])
def test_a_warm_start_begins_with_the_old_weights_under_their_new_ids(model):
    """The new names sort first, so that every id changes."""
    old = get_briefly_trained_model(model)
    queries = [(FIRM, relation, "?") for relation in ("buys_from", "active_in")]
    new = kgfast.fit([("0", "0", "1")], start=old, epochs=1, learning_rate=1e-9)
    old_names = [row for row in new.entities if row not in "01"]
    torch.testing.assert_close(new.embed(old_names), old.embed(), atol=1e-4, rtol=0)
    before = old.predict(queries=queries, candidates=old_names, raw=True)
    after = new.predict(queries=queries, candidates=old_names, raw=True)
    assert [row.score for row in after] == pytest.approx([row.score for row in before], abs=0.01)


def test_a_warm_start_validates_on_nothing_that_the_old_weights_learned():
    new = kgfast.fit(ECONOMY.new_triples, start=get_trained_dan(), epochs=1)
    held_out = new._metadata.validation.triples
    old_held_out = get_trained_dan()._graph.lookup_names(get_trained_dan()._metadata.validation.triples)
    assert len(held_out) > 20 and is_among(held_out, new._graph.lookup_ids([*old_held_out, *ECONOMY.new_triples])).all()
    with_valid = fit_economy(valid=[(FIRM, "based_in", FIRM)])
    assert kgfast.fit(start=with_valid)._metadata.validation.triples.equal(with_valid._metadata.validation.triples)


def test_a_fifth_of_the_epochs_is_as_good_as_training_from_scratch():
    all_triples = [*ECONOMY.train, *ECONOMY.new_triples]
    warm_started = kgfast.fit(ECONOMY.new_triples, start=get_trained_dan())
    long_mrr = kgfast.fit(all_triples, "dan", dim=32, epochs=12).evaluate(ECONOMY.test)["mrr"]
    short_mrr = kgfast.fit(all_triples, "dan", dim=32, epochs=3).evaluate(ECONOMY.test)["mrr"]
    mrr = warm_started.evaluate(ECONOMY.test)["mrr"]
    assert len(warm_started.history) == 3 and mrr > long_mrr - 0.03 and mrr > short_mrr


@pytest.mark.parametrize("options", [{"dim": 16}, {"model": "lan"}, {"recipe": "paper"}])
def test_a_run_of_another_shape_is_rejected(options):
    with pytest.raises(kgfast.InputError, match="has another model, recipe or width"):
        kgfast.fit(start=get_trained_dan(), **options)


def test_dan_can_become_auto_and_triples_or_start_is_required():
    assert kgfast.fit(start=get_trained_dan(), model="auto", epochs=1).recipe.dim == get_trained_dan().recipe.dim
    with pytest.raises(kgfast.InputError, match="needs triples, or an earlier run"):
        kgfast.fit()


def test_a_warm_start_from_an_aligner_is_rejected(tmp_path):
    get_trained_aligner().save(tmp_path)
    for start in (get_trained_aligner(), tmp_path):
        with pytest.raises(kgfast.InputError, match="can start only from a run of `kgfast train`"):
            kgfast.fit(start=start)
