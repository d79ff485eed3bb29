"""`Predictor`: `predict`, `embed`, `explain` and `evaluate`."""

import pickle

import pytest
import torch

from kgfast import InputError
from kgfast.prediction import embedding_model
from kgfast.prediction.models import dan_network
from support.alignment import write_rows
from support.prediction import ECONOMY, RECIPES, fit_economy, get_extended_dan, get_raw_score, get_trained_dan

FIRM, _, CITY = ECONOMY.train[0]


def test_predict_ranks_tails_or_heads_best_first():
    tails = get_trained_dan().predict(head=FIRM, relation="buys_from", top=5)
    assert tails.columns == ["head", "relation", "tail", "score", "rank"]
    assert [(row.head, row.relation, row.rank) for row in tails] == [(FIRM, "buys_from", rank) for rank in range(1, 6)]
    assert [row.score for row in tails] == sorted((row.score for row in tails), reverse=True)
    heads = get_trained_dan().predict(tail=CITY, relation="has_office_in", top=3)
    assert all(row.tail == CITY and row.head.endswith(" Ltd") for row in heads)


def test_known_triples_are_left_out_without_keep_known():
    query = {"tail": CITY, "relation": "based_in", "top": 10**6}
    with_known = {row[:3] for row in get_trained_dan().predict(**query, keep_known=True)}
    without_known = {row[:3] for row in get_trained_dan().predict(**query, keep_known=False)}
    assert with_known - without_known == {row for row in ECONOMY.train if row[1:] == ("based_in", CITY)}
    assert len(with_known) == len(get_trained_dan().entities)
    assert get_trained_dan().predict(head=FIRM, relation="based_in", top=1, keep_known=True, raw=True)[0].tail == CITY


def test_a_prediction_encodes_only_the_query_entity(monkeypatch):
    sizes = []
    build = dan_network.build_trusted_graph
    model = get_trained_dan()
    monkeypatch.setattr(
        dan_network, "build_trusted_graph", lambda source, *rest: sizes.append(len(source)) or build(source, *rest)
    )
    model.predict(head=FIRM, relation="buys_from")
    assert max(sizes) == sum(FIRM in row for row in set(ECONOMY.train))


def test_queries_keep_their_order_and_one_unknown_name_does_not_stop_them(tmp_path, caplog):
    rows = [("?", "based_in", CITY), (FIRM[:-1], "based_in", "?"), (FIRM, "buys_from", "? "), ("?", "based_in", CITY)]
    predictions = get_trained_dan().predict(queries=write_rows(tmp_path / "q.tsv", rows), top=2)
    heads = get_trained_dan().predict(tail=CITY, relation="based_in", top=2)
    tails = get_trained_dan().predict(FIRM, "buys_from", top=2)
    assert [row[:3] for row in predictions] == [row[:3] for row in (*heads, *tails, *heads)]
    assert "1 of 4 rows hold an unknown name" in caplog.text and "q.tsv, line 2" in caplog.text
    assert f"did you mean {FIRM!r}" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": FIRM.lower(), "relation": "based_in"}, f"no entity .*did you mean '{FIRM}'"),
        ({"head": FIRM, "relation": "basedin"}, "no relation 'basedin'; did you mean 'based_in'"),
        ({"head": 7, "relation": "based_in"}, "names are text"),
        ({"head": FIRM}, "predict needs"),
        ({"head": FIRM, "relation": "based_in", "tail": CITY}, "predict needs"),
        ({"head": FIRM, "queries": [(FIRM, "based_in", "?")]}, "predict needs"),
        ({"head": FIRM, "relation": "based_in", "top": 0}, "top must be"),
        ({"queries": [(FIRM, "based_in", CITY)]}, "queries, row 1: a query has . for either"),
        ({"queries": [(FIRM, "based_in", "?"), (FIRM, "?", "?")]}, "queries, row 2: a query has . for either"),
        ({"queries": [("nobody", "based_in", "?")]}, "1 of 1 rows hold an unknown name"),
    ],
)
def test_invalid_queries_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        get_trained_dan().predict(**options)


def test_embed_returns_copies_in_the_order_of_the_names():
    model = get_trained_dan()
    vectors = model.embed([CITY, FIRM, CITY])
    assert vectors.shape == (3, 32) and vectors.dtype == torch.float32 and not vectors.requires_grad
    assert torch.equal(vectors[1], model.embed(FIRM))
    assert torch.equal(vectors[0], model.embed()[model.entities.index(CITY)])
    model.embed().zero_()
    assert torch.equal(model.embed([CITY, FIRM, CITY]), vectors) and model.embed([]).shape == (0, 32)
    with pytest.raises(InputError, match="did you mean"):
        model.embed([CITY + "s"])


@pytest.mark.parametrize("answer", ["tail", "head"])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow
def test_removing_the_top_neighbor_changes_the_score_more_than_removing_another(recipe, answer):
    """The others are all tried, as a random one would make the test flaky."""
    top_drops = []
    other_drops = []
    for triple in ECONOMY.test[:16:2]:
        # Only the new firm's own triples can be withheld from `extend`.
        attributions = get_extended_dan(recipe).explain(triple, answer=answer, top=999)
        attributions = [row for row in attributions if row[1:4] in ECONOMY.new_triples]
        assert [row.weight for row in attributions] == sorted((row.weight for row in attributions), reverse=True)
        assert all({row.head, row.tail} & set(triple) and row.neighbor in (row.head, row.tail) for row in attributions)
        full_score = get_raw_score(get_extended_dan(recipe), triple, answer)
        reduced_inputs = [
            [row for row in ECONOMY.new_triples if row != attribution[1:4]] for attribution in attributions
        ]
        top, *others = (
            full_score - get_raw_score(get_trained_dan(recipe).extend(rows), triple, answer) for rows in reduced_inputs
        )
        top_drops.append(top)
        other_drops.append(sum(map(abs, others)) / len(others))
    assert sum(top_drops) > 2 * sum(other_drops) > 0
    assert sum(top > other for top, other in zip(top_drops, other_drops, strict=True)) >= 7


def test_a_weight_equals_the_score_drop_without_its_triple():
    edges = [("new", "has_office_in", CITY), ("new", "buys_from", FIRM), (ECONOMY.train[-1][0], "buys_from", "new")]
    updated = get_trained_dan().extend(edges)
    for triple, answer in ((("new", "based_in", CITY), "tail"), (("new", "active_in", ECONOMY.train[1][2]), "head")):
        weights = {row[1:4]: row.weight for row in updated.explain(triple, answer=answer, top=999)}
        for edge in edges:
            without = get_trained_dan().extend([other for other in edges if other != edge])
            assert weights[edge] == pytest.approx(
                get_raw_score(updated, triple, answer) - get_raw_score(without, triple, answer), abs=1e-3
            )


def test_a_triple_has_one_attribution_even_as_a_self_loop_or_an_edge_of_both_endpoints():
    edges = [("new", "buys_from", "new"), ("new", "buys_from", FIRM), ("new", "has_office_in", CITY)]
    updated = get_trained_dan().extend(edges)
    for answer in (CITY, "new"):
        assert sorted(row[1:4] for row in updated.explain(("new", "based_in", answer))) == sorted(edges)
    triple = ("new", "based_in", CITY)
    (weight,) = (row.weight for row in updated.explain(triple) if row.neighbor == "new")
    assert weight == pytest.approx(
        get_raw_score(updated, triple) - get_raw_score(get_trained_dan().extend(edges[1:]), triple), abs=1e-3
    )


def test_for_a_hub_the_most_salient_edges_are_tried(monkeypatch):
    triple = (ECONOMY.train[-1][0], "active_in", ECONOMY.train[1][2])
    exact = get_trained_dan().explain(triple, answer="head", top=999)
    monkeypatch.setattr(embedding_model.EmbeddingNetwork, "explanation_edge_budget", 64)
    monkeypatch.setattr(embedding_model, "_MIN_TRIED_EDGES", 12)
    with torch.inference_mode():
        approximate = get_trained_dan().explain(triple, answer="head", top=999)
    assert len(approximate) <= 13 < len(exact)
    assert approximate[0][:4] in [row[:4] for row in exact[:3]]


def test_predict_can_add_explanations():
    firm = ECONOMY.test[0][0]
    (row,) = get_extended_dan().predict(head=firm, relation="based_in", top=1, explain=True)
    assert row[:5] == get_extended_dan().predict(head=firm, relation="based_in", top=1)[0]
    attribution = get_extended_dan().explain(row[:3])[0]
    assert row.because.startswith(
        f"{attribution.head} {attribution.relation} {attribution.tail} ({attribution.weight:+.2f})"
    )


def test_evaluate_agrees_with_predict_and_splits_by_seen_and_unseen(caplog):
    unseen = ECONOMY.test[:6]
    seen = [(FIRM, "has_office_in", ECONOMY.test[0][2]), (FIRM, "buys_from", FIRM)]
    test = [*unseen, *seen, ("nobody", "based_in", CITY), unseen[0]]
    result = get_extended_dan().evaluate(test)

    def compute_rank(triple, query):
        rows = [row[:3] for row in get_extended_dan().predict(**query, relation=triple[1], top=10**6)]
        return [row for row in rows if row == triple or row not in test].index(triple) + 1

    tails = [compute_rank(row, {"head": row[0]}) for row in (*unseen, *seen)]
    heads = [compute_rank(row, {"tail": row[2]}) for row in (*unseen, *seen)]
    assert (result["triples"], result["queries"], result["unscored"]) == (9, 18, 2)
    assert "count as misses" in caplog.text
    assert result["mrr"] == pytest.approx(sum(1 / rank for rank in tails + heads) / 18)
    assert result["mr"] == pytest.approx((sum(tails + heads) + 2 * result["candidates"]) / 18)
    assert result["hits@3"] == pytest.approx(sum(rank <= 3 for rank in tails + heads) / 18)
    assert result["seen"]["mr"] == pytest.approx(sum(tails[6:] + heads[6:]) / 4)
    assert result["unseen"]["queries"] == 14
    assert result["unseen_question"]["mrr"] == pytest.approx(sum(1 / rank for rank in tails[:6]) / 7)
    assert result["unseen_answer"]["mrr"] == pytest.approx(sum(1 / rank for rank in heads[:6]) / 7)


def test_evaluate_among_trained_entities_and_with_more_known_triples():
    result = get_extended_dan().evaluate(ECONOMY.test, candidates="trained")
    assert (result["queries"], result["candidates"]) == (len(ECONOMY.test), len(get_trained_dan().entities))
    assert result["seen"] is None and result["unseen_answer"] is None
    top_rows = get_extended_dan().predict(head=FIRM, relation="buys_from", top=3)
    filtered = get_extended_dan().evaluate([top_rows[2][:3]], known=[row[:3] for row in top_rows[:2]])
    plain = get_extended_dan().evaluate([top_rows[2][:3]])
    assert plain["mr"] - filtered["mr"] == pytest.approx(1)


def test_evaluating_on_known_triples_warns(caplog):
    get_trained_dan().evaluate(ECONOMY.train[:3])
    assert "3 of the 3 test triples are in the model's graph" in caplog.text


def test_a_nan_score_raises():
    updated = get_trained_dan().extend(ECONOMY.new_triples)
    updated._model.table[3] = torch.nan
    for job in (lambda: updated.evaluate(ECONOMY.test), lambda: updated.predict(head=FIRM, relation="based_in")):
        with pytest.raises(FloatingPointError, match="NaN"):
            job()


def test_binary_search_of_names_and_blockwise_top_k_give_the_same_predictions(monkeypatch):
    queries = [(row[0], row[1], "?") for row in ECONOMY.test]
    base = get_trained_dan("default")
    expected = base.extend(ECONOMY.new_triples).predict(queries=queries, top=3)
    monkeypatch.setattr("kgfast.data.knowledge_graph._MAX_HASHED_NAMES", 0)
    monkeypatch.setattr("kgfast.prediction.answers._BLOCK_SIZE", 4)
    updated = pickle.loads(pickle.dumps(base)).extend(ECONOMY.new_triples)
    assert not isinstance(updated._graph.entities.ids_by_name, dict) and len(updated.entities) // 4 >= 16 * 3
    entity_ids = [updated._graph.entities.get(name) for name in [*updated.entities, "", "~"]]
    assert entity_ids == [*range(len(updated.entities)), -1, -1]
    assert updated.predict(queries=queries, top=3) == expected
    monkeypatch.setattr("kgfast.prediction.query_scoring._NUM_KEY_BLOCKS", 7)
    single_query_rows = updated.predict(*queries[0][:2], top=3)
    assert [row.tail for row in single_query_rows] == [row.tail for row in expected[:3]]
    assert [row.score for row in single_query_rows] == pytest.approx([row.score for row in expected[:3]], rel=1e-4)


@pytest.mark.parametrize("top", [3, 10**6])
def test_stored_triples_score_1_and_rank_first(top):
    model = fit_economy(epochs=1, learning_rate=1e-9)  # its raw scores put stored triples anywhere
    stored_heads = {head for head, relation, tail in ECONOMY.train if (relation, tail) == ("based_in", CITY)}
    rows = model.predict(relation="based_in", tail=CITY, top=top, keep_known=True)
    stored_rows = rows[: len(stored_heads)]
    assert len(stored_heads) > 3
    assert all(row.head in stored_heads and row.score == 1 for row in stored_rows)
    assert rows[len(stored_heads) :] == [
        row._replace(rank=row.rank + len(stored_heads))
        for row in model.predict(relation="based_in", tail=CITY, top=top)[: max(top - len(stored_heads), 0)]
    ]
