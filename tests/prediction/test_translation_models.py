"""End-to-end behaviour that is specific to LAN, Neighbor-T, MEAN and LSTM."""

import pytest
import torch

import kgfast
from kgfast import InputError
from kgfast.nn import LAN, neighbor_t
from kgfast.prediction import embedding_model
from kgfast.prediction.models import lan, translation
from kgfast.prediction.models.translation_network import TranslationNetwork
from kgfast.train.task import find_best_epoch
from support.prediction import (
    ECONOMY,
    FAST_SETTINGS,
    TRANSLATION_MODELS,
    fit_economy,
    get_briefly_trained_model,
    get_raw_score,
)

FIRM, _, CITY = ECONOMY.train[0]
pytestmark = pytest.mark.usefixtures("few_steps")
for_each_model = pytest.mark.parametrize("model", TRANSLATION_MODELS)


@for_each_model
def test_head_and_tail_queries_give_a_triple_the_same_score(model):
    triple = (FIRM, "buys_from", ECONOMY.train[-1][0])
    assert get_raw_score(get_briefly_trained_model(model), triple) == pytest.approx(
        get_raw_score(get_briefly_trained_model(model), triple, "head"), abs=1e-4
    )


@for_each_model
def test_attribution_equals_the_score_decrease_without_the_edge(model):
    edges = [("new", "has_office_in", CITY), ("new", "buys_from", FIRM), (ECONOMY.train[-1][0], "buys_from", "new")]
    triple = ("new", "active_in", ECONOMY.train[1][2])
    extended = get_briefly_trained_model(model).extend(edges)
    for answer in ("tail", "head"):
        weights = {row[1:4]: row.weight for row in extended.explain(triple, answer=answer, top=999)}
        assert ECONOMY.train[1] in weights  # the tail's edges count too
        for edge in edges:
            without_edge = get_briefly_trained_model(model).extend([other for other in edges if other != edge])
            assert weights[edge] == pytest.approx(
                get_raw_score(extended, triple) - get_raw_score(without_edge, triple), abs=1e-3
            )


@for_each_model
def test_explanation_of_a_hub_covers_a_subset_of_its_edges(model, monkeypatch):
    triple = (FIRM, "active_in", ECONOMY.train[1][2])
    exact = get_briefly_trained_model(model).explain(triple, top=999)
    monkeypatch.setattr(TranslationNetwork, "explanation_edge_budget", 64)
    monkeypatch.setattr(embedding_model, "_MIN_TRIED_EDGES", 12)
    assert {row[:4] for row in get_briefly_trained_model(model).explain(triple, top=999)} < {row[:4] for row in exact}


def test_ranking_runs_the_transformer_once_and_encodes_candidates_once_for_each_relation(monkeypatch):
    extended = get_briefly_trained_model("neighbor-t").extend(ECONOMY.new_triples)
    is_full_graph_by_call = []
    candidate_relations = []
    prepare = neighbor_t.NeighborT.prepare

    def record_prepare(layer, embeddings, graph):
        encode = prepare(layer, embeddings, graph)
        is_full_graph = graph.num_targets == len(extended.entities)
        is_full_graph_by_call.append(is_full_graph)

        def record_encode(relation):
            if is_full_graph:
                candidate_relations.append(relation)
            return encode(relation)

        return record_encode

    monkeypatch.setattr(neighbor_t.NeighborT, "prepare", record_prepare)
    monkeypatch.setattr("kgfast._budgets.MAX_TILE_ELEMENTS", 1 << 15)
    queries = [(head, relation, "?") for head, relation, _ in ECONOMY.test]
    assert [row[:2] for row in extended.predict(queries=queries, top=1)] == [query[:2] for query in queries]
    assert sum(is_full_graph_by_call) == 1 and len(is_full_graph_by_call) > 3
    assert len(candidate_relations) == 2


def test_rules_are_counted_only_on_the_training_triples():
    # A founder has `buys_from` only in the validation triples, and `has_office_in` only in the added ones.
    founder = next(head for head, relation, _ in ECONOMY.train if relation == "founded")
    model = kgfast.fit(ECONOMY.train, "lan", valid=[(founder, "buys_from", FIRM)], **FAST_SETTINGS)
    extended = model.extend([(founder, "has_office_in", CITY)], refresh=True)
    aggregator = extended._model.network.aggregator
    rule_body = torch.tensor(extended.relations.index("founded"))
    rule_heads = torch.tensor([extended.relations.index(name) for name in ("buys_from", "has_office_in", "lives_in")])
    assert isinstance(aggregator, LAN)
    assert aggregator.rules.get_confidence(rule_body, rule_heads).tolist() == [0, 0, 1]


def test_paper_recipe_ignores_neighbors_that_are_new_entities():
    chain = [("near", "buys_from", FIRM), ("far", "buys_from", "near")]
    assert fit_economy(model="lan").extend(chain).embed("far").any()
    extended = fit_economy(model="lan", recipe="paper").extend(chain)
    assert extended.embed("near").any() and not extended.embed("far").any()
    assert {row.neighbor for row in extended.explain(("far", "buys_from", "near"))} == {FIRM}


@pytest.mark.parametrize(("epochs", "stages"), [(1, [3]), (2, [1, 3]), (3, [1, 2, 3]), (6, [1, 1, 1, 2, 3, 3])])
def test_epochs_are_divided_among_the_stages_and_the_best_epoch_is_in_the_last(epochs, stages):
    model = fit_economy(model="neighbor-t", epochs=epochs, max_epochs=3, masked_epochs=1, joint_epochs=2, anneal=False)
    assert [epoch["stage"] for epoch in model.history] == stages and find_best_epoch(model.history)["stage"] == 3


def test_transitions_and_poolings_are_settings():
    aggregator = fit_economy(model="mean", transition="relu", pooling="max")._model.network.aggregator
    assert (aggregator.transition.kind, aggregator.pooling) == ("relu", "max")
    with pytest.raises(InputError, match="there is no setting 'decoder'"):
        fit_economy(model="lan", decoder="transe")


def test_entity_without_usable_neighbors_is_ranked_last_and_warns_when_queried(caplog):
    firm = ECONOMY.train[0][0]
    extended = fit_economy(model="lan", reach=False).extend([("near", "buys_from", firm), ("far", "founded", "near")])
    assert extended.predict(tail=firm, relation="founded", top=10**6)[-1].head == "far" and "guesses" not in caplog.text
    extended.predict(head="far", relation="lives_in")
    assert "1 queries have an entity with no usable neighbor" in caplog.text


def test_a_misspelt_key_in_a_preset_is_an_error(monkeypatch):
    monkeypatch.setitem(translation._PAPER_SETTINGS, "margn", 1.0)
    with pytest.raises(TypeError, match="margn"):
        lan.MeanRecipe.build_presets("prediction")
