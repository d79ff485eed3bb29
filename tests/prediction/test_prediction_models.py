import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from kgfast.data.edges import Adjacency
from kgfast.data.knowledge_graph import deduplicate_triples
from kgfast.data.splits import estimate_pair_masking_fraction
from kgfast.prediction.embedding_model import GraphView
from kgfast.prediction.evaluate import RankingValidation
from kgfast.prediction.inductive_embeddings import EmbeddingRegression, TrainingEdges
from kgfast.prediction.models.dan import DANRecipe, sample_visible_edges
from kgfast.prediction.models.decentrl import DecentRL, DecentRLRecipe
from kgfast.prediction.models.novelty import compute_repeat_penalties
from kgfast.prediction.query_scoring import DECODERS, QueryBatch, QueryScorer
from kgfast.train.tables import TableReader

NUM_ENTITIES = 12
NUM_RELATIONS = 3


@pytest.fixture
def triples():
    columns = [torch.randint(count, (70,)) for count in (NUM_ENTITIES, NUM_RELATIONS, NUM_ENTITIES)]
    return deduplicate_triples(torch.stack(columns, 1))


def test_complex_decoder_multiplies_complex_numbers():
    entity, relation = torch.randn(2, 5, 6)
    product = torch.complex(*entity.chunk(2, 1)) * torch.complex(*relation.chunk(2, 1))
    torch.testing.assert_close(DECODERS["complex"](entity, relation), torch.cat([product.real, product.imag], 1))


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("masks_pair", [True, False])
def test_dan_loss_equals_the_filtered_cross_entropy_without_the_query_edge(native, triples, copy, masks_pair):
    device = native.device
    triples = triples.to(device)
    adjacency = Adjacency(triples, NUM_ENTITIES, NUM_RELATIONS)
    network = DANRecipe(dim=8, copy=copy).build_network(adjacency).eval()
    for weight in network.copy.parameters() if copy else ():
        weight.data.normal_(std=0.3)
    network.to(device)
    tables = {name: table.normal_(std=0.3).to(device) for name, table in network.create_tables(NUM_ENTITIES).items()}
    query_edges = adjacency.get_edges_by_id(torch.arange(0, len(adjacency), 5, device=device))

    expected_losses = []
    for entity, relation, target, triple in zip(*(field[:, None] for field in query_edges), strict=True):
        has_same_endpoints = (triples[:, ::2].sort(1).values == torch.cat([entity, target]).sort().values).all(1)
        is_hidden = has_same_endpoints if masks_pair else torch.arange(len(triples), device=device) == triple
        visible = Adjacency(triples[~is_hidden], NUM_ENTITIES, NUM_RELATIONS)
        edges = visible.get_incident_edges(entity)
        scores = network.score_queries(tables, QueryBatch(entity, relation), edges, edges)
        filtered_scores = scores.index_fill(1, visible.get_target_edges(entity, relation).neighbor, -math.inf)
        expected_losses.append(cross_entropy(filtered_scores, target))

    is_pair_masked = torch.full_like(query_edges.row, masks_pair, dtype=torch.bool)
    edges = sample_visible_edges(adjacency, query_edges, 64, is_pair_masked)
    negatives = torch.randperm(NUM_ENTITIES, device=device)
    actual = network.compute_loss(TableReader(tables), query_edges, edges, negatives, 64)
    # The products are in bfloat16.
    assert actual.item() == pytest.approx(torch.stack(expected_losses).mean().item(), rel=0.01)


def test_dan_query_embedding_does_not_depend_on_the_own_embedding(triples):
    adjacency = Adjacency(triples[triples[:, 0] != triples[:, 2]], NUM_ENTITIES, NUM_RELATIONS)
    network = DANRecipe(dim=8, copy=False).build_network(adjacency)
    tables = network.create_tables(NUM_ENTITIES)
    tables["embedding"].requires_grad_()
    queries = QueryBatch(entity=torch.tensor([4]), relation=torch.tensor([4]))
    edges = adjacency.get_incident_edges(queries.entity)
    (gradient,) = torch.autograd.grad(network.encode_queries(tables, queries, edges).sum(), tables["embedding"])
    assert gradient.any(1).nonzero()[:, 0].tolist() == edges.neighbor.unique().tolist() and 4 not in edges.neighbor


def test_decentrl_encodes_a_batch_like_the_full_graph_and_trains_its_distiller(triples):
    adjacency = Adjacency(triples, NUM_ENTITIES, NUM_RELATIONS)
    network = DecentRL(NUM_RELATIONS, DecentRLRecipe(dim=8)).eval()
    tables = network.create_tables(NUM_ENTITIES)
    all_ids = torch.arange(NUM_ENTITIES)
    batch_ids = torch.tensor([7, 2, 7])
    all_vectors = network.encode_entities(tables, all_ids, adjacency.get_incident_edges(all_ids))
    torch.testing.assert_close(
        network.encode_entities(tables, batch_ids, adjacency.get_incident_edges(batch_ids)), all_vectors[batch_ids]
    )

    task = DecentRLRecipe(dim=8).build_task(
        adjacency, RankingValidation(triples, triples[:0], NUM_ENTITIES, NUM_RELATIONS, 0)
    )
    task.loss(torch.arange(len(adjacency))).backward()
    network = task.live.network
    assert all(weight.grad is not None for weight in network.parameters()) and network.distiller.lin.weight.grad.any()


@pytest.mark.parametrize("hub_count", [3, 200])
def test_regression_recovers_a_new_embedding_even_with_more_clusters_than_channels(hub_count):
    """The leaves of a hub have the same embedding, which is independent of the hub's."""
    hubs = torch.arange(hub_count)
    hub_of_leaf = hubs.repeat(30)
    leaves = hub_count + torch.arange(len(hub_of_leaf))
    triples = torch.stack([leaves, torch.zeros_like(leaves), hub_of_leaf], 1)
    hub_embeddings, leaf_embeddings = torch.randn(2, hub_count, 4)
    table = torch.cat([hub_embeddings, leaf_embeddings[hub_of_leaf]])
    adjacency = Adjacency(triples, len(table), 1)
    regression = EmbeddingRegression.fit(table, adjacency)
    estimates = regression.estimate_rows(
        TrainingEdges(adjacency, len(triples)), table, 0 * hubs, hubs, torch.ones_like(hubs)
    )
    assert (estimates - leaf_embeddings).norm() < 0.1 * leaf_embeddings.norm()


def test_sibling_lookup_subsamples_the_targets_among_the_first_triples():
    triples = torch.stack([torch.randint(5, (300,)), torch.randint(2, (300,)), torch.randint(60, (300,))], 1)
    adjacency = Adjacency(triples, 61, 2)
    entity, relation = torch.cartesian_prod(torch.arange(61), torch.arange(4)).T
    all_edges = adjacency.get_target_edges(entity, relation)
    expected = all_edges.select_edges(all_edges.triple < 200)
    assert all(map(torch.equal, adjacency.subsample_target_edges(entity, relation, 300, 200), expected))
    subsample = adjacency.subsample_target_edges(entity, relation, 4, 200)
    assert subsample.row.bincount().equal(expected.row.bincount().clamp(max=4)) and (subsample.triple < 200).all()


def test_repeat_penalty_applies_only_to_targets_of_other_entities():
    # Entities 0 and 1 are parents. Each child has one parent, but a parent has several children.
    adjacency = Adjacency(torch.tensor([[0, 0, 2], [0, 0, 3], [1, 0, 4], [1, 0, 5]]), 7, 1)
    penalties = compute_repeat_penalties(adjacency)
    assert penalties.tolist() == pytest.approx([math.log(5), 0])
    network = DANRecipe(dim=4, copy=False).build_network(adjacency).eval()

    def compute_score_changes(view, entity, relation):
        return network.build_scorer(view).compute_scores(entity, relation) - QueryScorer(network, view).compute_scores(
            entity, relation
        )

    view = GraphView(network.create_tables(7), adjacency, torch.full((7,), 4), 7, penalties)
    changes = compute_score_changes(view, torch.tensor([0]), torch.tensor([0]))
    assert (changes[0] / -math.log(5)).tolist() == pytest.approx([0, 0, 0, 0, 1, 1, 0], abs=1e-5)
    view = view._replace(cutoff=torch.tensor([4, 4, 4, 4, 4, 3, 4]))  # entity 5's triple is not visible to it
    changes = compute_score_changes(view, torch.tensor([0, 2, 1]), torch.tensor([0, 1, 0]))
    assert (changes < -1).nonzero().tolist() == [[0, 4], [2, 2], [2, 3]]


@pytest.mark.parametrize(
    ("validation_triples", "expected_fraction"),
    [([[4, 0, 5]], 1), ([[1, 2, 0]], 0), ([[0, 2, 1]] + [[4, 0, 5]] * 3, 0.5)],
)
def test_pair_masking_matches_the_rate_of_linked_endpoints_in_validation(validation_triples, expected_fraction):
    triples = torch.tensor([[0, 0, 1], [1, 1, 0], [2, 0, 3], [3, 0, 4]])
    assert (
        estimate_pair_masking_fraction(Adjacency(triples, 6, 3), torch.tensor(validation_triples)) == expected_fraction
    )
