"""The losses, batches and training stages of LAN, Neighbor-T, MEAN and LSTM."""

import dataclasses
import math

import pytest
import torch

from kgfast.data.edges import Adjacency, Edges
from kgfast.data.knowledge_graph import deduplicate_triples
from kgfast.prediction.evaluate import RankingValidation
from kgfast.prediction.models import translation_batches
from kgfast.prediction.models.lan import LANRecipe, MeanRecipe
from kgfast.prediction.models.neighbor_t import NeighborTRecipe, compute_masked_entity_loss
from kgfast.prediction.models.translation import compute_margin_loss
from kgfast.prediction.models.translation_batches import QueryGroups, sample_neighborhoods
from kgfast.train.loop import train_task
from kgfast.train.tables import TableReader

pytestmark = pytest.mark.usefixtures("few_steps")
NUM_ENTITIES = 40
NUM_RELATIONS = 3


@pytest.fixture
def triples():
    columns = [torch.randint(count, (300,)) for count in (NUM_ENTITIES, NUM_RELATIONS, NUM_ENTITIES)]
    return deduplicate_triples(torch.stack(columns, 1))


def build_task(recipe, triples, validation_count=0):
    training_triples = triples[validation_count:]
    validation = RankingValidation(
        training_triples, triples[:validation_count], NUM_ENTITIES, NUM_RELATIONS, validation_count
    )
    return recipe.build_task(Adjacency(training_triples, NUM_ENTITIES, NUM_RELATIONS), validation)


@pytest.mark.parametrize(("hardness", "nearest_weight"), [(0.0, 0.5), (math.log(3), 0.9)])
def test_margin_loss_follows_equations_15_and_16(hardness, nearest_weight):
    """In the graph 0 -> 1, 2 -> 3, an entity is aggregated to its neighbour's embedding. The query is (0, r, ?)."""
    adjacency = Adjacency(torch.tensor([[0, 0, 1], [2, 0, 3]]), 4, 1)
    recipe = MeanRecipe(dim=2, transition="identity", hide_edge=False, margin=1.5, hardness=hardness)
    network = recipe.build_network(adjacency)
    unit_x, unit_y = torch.eye(2)
    network.translations.data = 7 * unit_y[None]
    reader = TableReader({"embedding": torch.stack([2 * unit_x, 3 * unit_x, unit_y, -unit_x])})
    # In both terms of the loss, the head and the target are at x, so the target's distance is |x + y - x| = 1.
    # Entities 2 and 3 are at y and -x in some order, at the distances 1 and 3 from x + y.
    # The third negative is the target, and is ignored.
    zero = torch.tensor([0])
    query_edges = Edges(row=zero, relation=zero, neighbor=torch.tensor([1]), triple=zero)
    batch = QueryGroups(query_edges, group=zero, index_in_group=zero, negatives=torch.tensor([[2, 3, 1]]))
    expected = 2 * (nearest_weight * (1.5 + 1 - 1) + (1 - nearest_weight) * max(1.5 + 1 - 3, 0))
    actual = compute_margin_loss(network, network.aggregator, reader, batch, adjacency, recipe)
    assert actual.item() == pytest.approx(expected)


def test_masked_entity_loss_follows_equations_17_and_18(native):
    reader = TableReader({"embedding": torch.eye(2, device=native.device)})
    predictions = torch.tensor([[2.0, 0.0]], device=native.device)
    targets = torch.tensor([0], device=native.device)
    actual = compute_masked_entity_loss(predictions, reader, targets, NeighborTRecipe(label_smoothing=0.2))
    probability = math.exp(2) / (math.exp(2) + 1)
    assert actual.item() == pytest.approx(-0.9 * math.log(probability) - 0.1 * math.log(1 - probability), abs=1e-3)


@pytest.mark.parametrize(("corrupt", "is_inverse"), [("tail", {False}), ("head", {True}), ("either", {False, True})])
def test_epoch_has_one_query_per_triple_in_groups_of_one_relation(triples, corrupt, is_inverse):
    task = build_task(LANRecipe(dim=4, corrupt=corrupt, anneal=False, batch_size=100), triples)
    batches = [task.sample_groups(batch) for batch in task.sample_batches()]
    assert len(batches) == task.steps_per_epoch
    assert sorted(torch.cat([batch.query_edges.triple for batch in batches]).tolist()) == list(range(len(triples)))
    assert set(torch.cat([batch.query_edges.relation >= NUM_RELATIONS for batch in batches]).tolist()) == is_inverse
    for query_edges, group, _, negatives in batches:
        assert task.adjacency.has_edges(*query_edges[:3]).all()
        assert len((group * 2 * NUM_RELATIONS + query_edges.relation).unique()) == len(negatives) < len(group)


@pytest.mark.parametrize("hide_edge", [True, False])
def test_query_edge_is_hidden_from_both_endpoints(triples, hide_edge):
    task = build_task(LANRecipe(dim=4, hide_edge=hide_edge), triples)
    query_edges = task.sample_groups(next(task.sample_batches())).query_edges
    _, _, edges, inverse_index = sample_neighborhoods(
        task.live.network, task.adjacency, query_edges, max_edges=32, hide_edge=hide_edge
    )
    is_query_edge = (edges.row == inverse_index[:, None]) & (edges.triple == query_edges.triple.repeat(2)[:, None])
    assert is_query_edge.any(1).tolist() == [not hide_edge] * 2 * len(query_edges.row)


def test_deduplicating_repeated_entities_does_not_change_the_loss(triples, monkeypatch):
    recipe = LANRecipe(dim=4, hide_edge=False, neighbors=1000, anneal=False)
    task = build_task(recipe, triples)
    network = task.live.network
    batch = task.sample_groups(next(task.sample_batches()))
    neighborhoods = sample_neighborhoods(network, task.adjacency, batch.query_edges, max_edges=1000, hide_edge=False)
    assert len(neighborhoods.entity) <= 2 * NUM_RELATIONS * NUM_ENTITIES < len(neighborhoods.inverse_index)
    actual = compute_margin_loss(network, network.aggregator, task.reader, batch, task.adjacency, recipe)
    monkeypatch.setattr(translation_batches, "compact_ids", lambda keys: (keys, torch.arange(len(keys))))
    expected = compute_margin_loss(network, network.aggregator, task.reader, batch, task.adjacency, recipe)
    torch.testing.assert_close(actual, expected)


def test_each_stage_trains_its_own_weights(triples):
    recipe = NeighborTRecipe(dim=8, max_epochs=2, masked_epochs=2, joint_epochs=1, validate_every=1, weight_decay=0.1)
    task = build_task(recipe, triples, validation_count=20)
    states = []
    compute_metrics = task.compute_validation_metrics

    def record_state_and_validate():
        states.append({name: weight.clone() for name, weight in task.average.named_parameters()})
        # The first epoch gets the best metric, so stage 2 must restore its weights.
        return compute_metrics() | ({"valid_mrr": 1.0} if len(states) == 1 else {})

    task.compute_validation_metrics = record_state_and_validate
    history = train_task(task, False)

    def find_changed_weights(before, after):
        return {name for name, weight in states[after].items() if not torch.equal(weight, states[before][name])}

    transformer_weights = {name for name in states[0] if "transformer" in name}
    assert find_changed_weights(0, 1) == states[0].keys() - transformer_weights
    assert "tables.embedding" in find_changed_weights(0, 1)
    assert find_changed_weights(0, 3) == transformer_weights
    assert find_changed_weights(3, 4) == states[0].keys()
    assert 0 <= history[3]["masked_accuracy"] <= 1 and "valid_mrr" not in history[3]


def test_neighbor_t_equals_lan_in_stage_1(triples):
    lan_settings = dataclasses.asdict(LANRecipe(dim=8, max_epochs=1))
    task = build_task(NeighborTRecipe(**lan_settings), triples)
    task.begin_epoch(1)
    network = task.live.network
    embeddings = task.live.tables["embedding"]
    graph = network.build_graph(
        NUM_ENTITIES, task.adjacency.get_incident_edges(torch.arange(NUM_ENTITIES)), NUM_ENTITIES
    )
    assert torch.equal(network.aggregator(embeddings, graph, 1), network.aggregator.lan(embeddings, graph, 1))
