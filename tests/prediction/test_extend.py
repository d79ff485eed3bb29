"""`extend`: adding triples and entities to a trained predictor or aligner."""

import json
import random
from itertools import pairwise

import pytest
import torch

import kgfast
from kgfast import InputError
from kgfast.experiments.datasets import PublicDataset, open_dataset_files
from kgfast.prediction import embedding_model
from support.alignment import SYNTHETIC_GRAPH_PAIR, collect_entity_names, get_trained_aligner
from support.prediction import (
    ECONOMY,
    RECIPES,
    get_briefly_trained_model,
    get_extended_dan,
    get_trained_dan,
    is_same_model,
)

FIRM, _, CITY = ECONOMY.train[0]
NEW_ENTITIES = sorted(collect_entity_names(ECONOMY.new_triples) - collect_entity_names(ECONOMY.train))
for_each_recipe = pytest.mark.parametrize("recipe", RECIPES)


@for_each_recipe
def test_trained_entities_keep_their_vectors_and_the_original_is_untouched(recipe):
    model = get_trained_dan(recipe)
    updated = get_extended_dan(recipe)
    assert updated.entities == [*model.entities, *NEW_ENTITIES] and updated.extension.entities == NEW_ENTITIES
    assert torch.equal(updated.embed(model.entities), model.embed())
    assert model.extension is None and NEW_ENTITIES[0] not in model.entities


@for_each_recipe
def test_a_new_entitys_vector_depends_on_its_neighbors_and_not_its_name(recipe):
    edges = [("a", CITY), ("z", CITY), ("m", ECONOMY.train[1][2])]
    a, z, m = (
        get_trained_dan(recipe).extend([(name, "has_office_in", city) for name, city in edges]).embed(["a", "z", "m"])
    )
    torch.testing.assert_close(a, z)
    assert not torch.allclose(a, m, atol=1e-3)


def extend_in_batches(model, triples, num_batches, seed):
    shuffled = random.Random(seed).sample(triples, len(triples))
    for index in range(num_batches):
        model = model.extend(shuffled[index::num_batches])
    return model


@pytest.mark.parametrize("model", ["auto", "dan", "paper", "lan", "neighbor-t", "mean", "lstm"])
def test_extending_in_batches_gives_the_vectors_and_scores_of_one_call(model):
    """The links among new entities make paths of several lengths, which later batches shorten."""
    base = get_trained_dan(model) if model == "paper" else get_briefly_trained_model(model)
    rng = random.Random(0)
    names = [f"link {number}" for number in range(40)]
    links = [(rng.choice(names), "buys_from", rng.choice(names + NEW_ENTITIES[:3])) for _ in range(70)]
    triples = [*ECONOMY.new_triples, *links, *((names[0], "buys_from", row[0]) for row in ECONOMY.train[::3])]
    in_one_call = base.extend(triples)
    queries = [(row[0], row[1], "?") for row in ECONOMY.test]
    for seed in (0, 1):
        batched = extend_in_batches(base, triples, 10, seed)
        assert torch.equal(batched.embed(base.entities), base.embed())
        torch.testing.assert_close(batched.embed(in_one_call.entities), in_one_call.embed(), atol=1e-4, rtol=1e-4)
        scores = [row.score for row in batched.predict(queries=queries, raw=True)]
        expected = [row.score for row in in_one_call.predict(queries=queries, raw=True)]
        assert scores == pytest.approx(expected, abs=1e-3)


def test_thirty_batches_of_umls_rank_as_one_call_does(real_data):
    with open_dataset_files(PublicDataset(("UMLS",), {"train": "train.txt"}, ""), real_data) as files:
        split = kgfast.split(files["train"], unseen=0.2)
    model = kgfast.fit(split.train, valid=split.valid, dim=32, epochs=3)
    one_call_mrr = extend_in_batches(model, split.new, 1, 0).evaluate(split.test)["unseen"]["mrr"]
    batched_mrr = extend_in_batches(model, split.new, 30, 0).evaluate(split.test)["unseen"]["mrr"]
    assert one_call_mrr > 0.4 and batched_mrr == pytest.approx(one_call_mrr, abs=0.001)


def test_extend_encodes_only_the_entities_that_it_affects(monkeypatch):
    chain = [("one", "based_in", CITY), ("two", "buys_from", "one"), ("three", "buys_from", "two")]
    model = get_extended_dan().extend(chain)
    encode = embedding_model._encode_entities
    encoded_names = []

    def record_and_encode(network, entity_ids, view):
        encoded_names.append({model.entities[index] for index in entity_ids})
        return encode(network, entity_ids, view)

    monkeypatch.setattr(embedding_model, "_encode_entities", record_and_encode)
    for row in (("three", "founded", "two"), ("one", "buys_from", FIRM), (ECONOMY.test[0][0], "founded", "one")):
        model.extend([row])
    assert encoded_names == [{"two", "three"}, {"one", "two", "three"}, {ECONOMY.test[0][0], "one"}]


@for_each_recipe
def test_a_refresh_does_not_depend_on_earlier_batches(recipe):
    first = ECONOMY.new_triples[::2]
    second = ECONOMY.new_triples[1::2]
    after_first = get_trained_dan(recipe).extend(first)
    after_second = after_first.extend(second)
    assert sorted(after_second.entities) == sorted(get_extended_dan(recipe).entities)
    in_one_call = get_trained_dan(recipe).extend(ECONOMY.new_triples, refresh=True)
    for refreshed in (after_second.extend(refresh=True), after_first.extend(second, refresh=True)):
        torch.testing.assert_close(refreshed.embed(in_one_call.entities), in_one_call.embed(), atol=1e-4, rtol=1e-4)


@for_each_recipe
def test_a_refresh_changes_exactly_the_entities_with_new_edges(recipe):
    model = get_trained_dan(recipe)
    changed = (model.extend(ECONOMY.new_triples, refresh=True).embed(model.entities) != model.embed()).any(1)
    assert {model.entities[index] for index in changed.nonzero()} == collect_entity_names(ECONOMY.new_triples) - set(
        NEW_ENTITIES
    )


@for_each_recipe
def test_a_chain_of_new_entities_propagates_its_start_to_its_end(recipe):
    def embed_chain_end(start):
        names = [start, "one", "two", "three"]
        updated = get_trained_dan(recipe).extend([(far, "buys_from", near) for near, far in pairwise(names)])
        assert updated.extension.unreachable == []
        return updated.embed("three")

    assert not torch.allclose(embed_chain_end(FIRM), embed_chain_end(ECONOMY.train[-1][0]), atol=1e-5)


@for_each_recipe
def test_a_long_chain_does_not_dominate_the_predictions(recipe):
    names = [FIRM, *(f"link {number}" for number in range(300))]
    updated = get_trained_dan(recipe).extend([(near, "buys_from", far) for near, far in pairwise(names)])
    queries = [(head, relation, "?") for head, relation, _ in ECONOMY.train[::10]]
    best = [row.tail for row in updated.predict(queries=queries, top=1, keep_known=True, raw=True)]
    assert sum(name.startswith("link ") for name in best) <= len(best) / 10


def test_an_empty_input_adds_nothing(tmp_path, caplog):
    (tmp_path / "today.csv").write_text("head,relation,tail\n")
    assert is_same_model(get_trained_dan().extend(tmp_path / "today.csv"), get_trained_dan())
    assert (
        get_trained_aligner().extend([]).match() == get_trained_aligner().match()
        and "has no rows, so nothing is added" in caplog.text
    )


@for_each_recipe
def test_new_entities_are_predicted_as_targets(recipe):
    result = get_extended_dan(recipe).evaluate(ECONOMY.test)["unseen_answer"]
    assert result["queries"] == len(ECONOMY.test)
    assert (
        result["mr"] < len(get_extended_dan(recipe).entities) / 5
        and result["mr"] < result["baselines"]["frequency"]["mr"]
    )


def test_unusable_triples_are_reported_and_stay_pending_until_they_are_reachable(tmp_path, caplog):
    rows = [("near", "based_in", CITY), ("near", "Based_in", CITY), ("lost", "sells", FIRM), ("x", "founded", "y")]
    updated = get_trained_dan().extend([*rows, ECONOMY.train[0]])
    assert updated.extension == kgfast.Extension(["near"], 1, 1, {"Based_in": 1, "sells": 1}, ["lost", "x", "y"])
    assert "triples, row 2: 'Based_in'; did you mean 'based_in'?" in caplog.text and "'lost', 'x', 'y'" in caplog.text
    for call in (lambda: updated.predict(head="x", relation="lives_in"), lambda: updated.embed(["x"])):
        with pytest.raises(InputError, match="'x' is not embedded yet"):
            call()

    updated.save(tmp_path)
    linked = kgfast.load(tmp_path).extend([("y", "based_in", CITY)])
    assert linked.extension == kgfast.Extension(["x", "y"], 2, 0, {"Based_in": 1, "sells": 1}, ["lost"])
    assert ("x", "founded", "y") in [reason[1:4] for reason in linked.explain(("x", "lives_in", CITY))]


@pytest.mark.parametrize("model", [get_trained_dan, get_trained_aligner])
def test_triples_of_an_untrained_relation_stay_pending_across_saves(model, tmp_path):
    rows = [(FIRM, "audits", CITY), ("newcomer", "audits", FIRM), (FIRM, "sues", "newcomer")]
    model().save(tmp_path)
    for batch in (rows[:2], [], rows[1:]):
        kgfast.load(tmp_path).extend(batch).save(tmp_path, overwrite=True)
    names = json.loads((tmp_path / "names-4.json").read_bytes())
    assert names["waiting" if model is get_trained_dan else "left.waiting"] == [
        name for row in sorted(rows) for name in row
    ]


def test_adding_the_same_triples_again_changes_nothing():
    again = get_extended_dan().extend(ECONOMY.new_triples)
    assert again.extension == kgfast.Extension([], 0, len(set(ECONOMY.new_triples)), {}, [])
    assert is_same_model(again, get_extended_dan())
    assert is_same_model(get_trained_dan().extend([("a", "unknown", "b")]), get_trained_dan())


def test_a_new_triple_between_old_entities_is_filtered_immediately():
    best = get_trained_dan().predict(head=FIRM, relation="buys_from")[0]
    assert best.tail not in [
        row.tail for row in get_trained_dan().extend([best[:3]]).predict(head=FIRM, relation="buys_from")
    ]


def test_a_name_with_a_stray_space_is_no_new_entity():
    assert get_trained_dan().extend([(f"{FIRM} ", "based_in", CITY)]).entities == get_trained_dan().entities


@pytest.mark.parametrize("model", [get_trained_dan, get_trained_aligner])
def test_extend_without_arguments_is_rejected(model):
    with pytest.raises(InputError, match="extend needs"):
        model().extend()


@pytest.fixture(scope="module")
def partial_aligner():
    """An aligner that has not seen a fifth of the test pairs, and the triples that bring them."""
    unseen = SYNTHETIC_GRAPH_PAIR.test[::5]
    hidden = {name for pair in unseen for name in pair}
    old = [
        [row for row in side if hidden.isdisjoint(row[::2])]
        for side in (SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right)
    ]
    new = [
        [row for row in side if not hidden.isdisjoint(row[::2])]
        for side in (SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right)
    ]
    known = [
        pair
        for pair in SYNTHETIC_GRAPH_PAIR.known
        if pair[0] in collect_entity_names(old[0]) and pair[1] in collect_entity_names(old[1])
    ]
    return kgfast.align(*old, known, dim=32, epochs=25), new, unseen


def test_an_aligner_matches_entities_that_it_was_not_trained_on(partial_aligner, tmp_path):
    aligner, (left, right), unseen = partial_aligner
    aligner.extend(left=left).save(tmp_path)
    updated = kgfast.load(tmp_path).extend(right=right)
    assert updated.extension["left"].triples == 0 and updated.extension["right"].triples == len(set(right))
    for side, names in aligner.entities.items():
        assert torch.equal(updated.embed(names, side=side), aligner.embed(side=side))
    assert updated.evaluate(unseen, candidates="unpaired")["hits@1"] > 0.7
    assert {pair[0] for pair in unseen} <= {match.left for match in updated.match()}
    assert aligner.extend(left[::-1], right).match() == aligner.extend(left, right).match()


def test_extending_an_aligner_in_batches_gives_the_vectors_of_one_call(partial_aligner):
    aligner, (left, right), _ = partial_aligner
    in_one_call = aligner.extend(left, right)
    batched = aligner
    for index in range(5):
        batched = batched.extend(left[index::5], right[index::5])
    for side, names in in_one_call.entities.items():
        torch.testing.assert_close(batched.embed(names, side=side), in_one_call.embed(side=side), atol=1e-4, rtol=1e-4)


def test_an_aligner_refreshes_old_entities_with_refresh(partial_aligner):
    aligner, (left, right), _ = partial_aligner
    refreshed = aligner.extend(left, right, refresh=True)
    assert not torch.equal(refreshed.embed(aligner.entities["left"]), aligner.embed())
    assert torch.equal(aligner.extend(left, right).extend(refresh=True).embed(), refreshed.embed())
    assert torch.equal(aligner.extend(refresh=True).embed(), aligner.embed())
