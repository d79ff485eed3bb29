"""The default alignment model, compared with a reference that computes one entity at a time."""

import math

import pytest
import torch
from torch.nn.functional import leaky_relu, normalize
from torch.testing import assert_close

import kgfast
from kgfast.alignment.graph_pair import GraphPair
from kgfast.alignment.models.reflection import (
    ReflectionEncoder,
    ReflectionRecipe,
    RelationalHop,
    compute_alignment_loss,
    generate_signatures,
    propagate_signatures,
)
from kgfast.data import KnowledgeGraph, Vocabulary
from kgfast.data.synthetic import generate_graph_pair
from support.alignment import SYNTHETIC_GRAPH_PAIR, get_trained_aligner

NUM_ENTITIES = 9
NUM_RELATIONS = 3
DIM = 6
# Entities 0 and 1 are linked three times, 2 has a loop, and 3 has no triple.
TRIPLES = torch.tensor([[0, 0, 1], [0, 1, 1], [1, 0, 0], [0, 0, 2], [2, 1, 2]])


def test_hop_has_edges_in_both_directions_and_no_loops():
    hop = RelationalHop.from_triples(TRIPLES, 4, 2)
    edges = torch.cat([hop.graph.edge_index, hop.edge_type[None]]).T.tolist()
    forward = [[1, 0, 0], [1, 0, 1], [0, 1, 0], [2, 0, 0]]
    inverse = [[0, 1, 2], [0, 1, 3], [1, 0, 2], [0, 2, 2]]
    assert sorted(edges) == sorted(forward + inverse)
    assert torch.equal(hop.graph.edge_type, hop.edge_type)
    assert hop.graph.size == (4, 4)


def test_parallel_edges_have_the_weight_of_one_neighbor():
    hop = RelationalHop.from_triples(TRIPLES, 4, 2)
    edge_weight = hop.log_edge_weight.exp()[:, 0]
    adjacency = torch.zeros(4, 4).index_put_(tuple(hop.graph.edge_index), edge_weight, accumulate=True)
    assert_close(adjacency, torch.tensor([[0.0, 1, 1, 0], [1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]]))


def test_incidence_lists_each_relation_once():
    relation, entity = RelationalHop.from_triples(TRIPLES, 4, 2).incidence.edge_index
    assert [sorted(relation[entity == entity_id].tolist()) for entity_id in range(4)] == [
        [0, 1, 2],
        [0, 2, 3],
        [1, 2, 3],
        [],
    ]


def sample_triples():
    """Returns a graph that has parallel edges and no self-loop."""
    head = torch.arange(NUM_ENTITIES).repeat(4)
    tail = (head + torch.randint(1, 4, head.shape)) % NUM_ENTITIES
    return torch.stack([head, torch.randint(NUM_RELATIONS, head.shape), tail], 1).unique(dim=0)


def build_random_encoder(layers, heads, value_lag):
    encoder = ReflectionEncoder(
        NUM_ENTITIES, NUM_RELATIONS, ReflectionRecipe(dim=DIM, layers=layers, heads=heads, value_lag=value_lag)
    )
    for parameter in encoder.parameters():
        torch.nn.init.normal_(parameter)
    return encoder


def build_hops(encoder, triples):
    graph = KnowledgeGraph(
        Vocabulary([*map(str, range(NUM_ENTITIES))]), Vocabulary([*map(str, range(NUM_RELATIONS))]), triples
    )
    return encoder.build_hops(GraphPair(graph, KnowledgeGraph(Vocabulary([]), Vocabulary([]), triples[:0])), None)


def compute_reference_output(encoder, heads, triples):
    edges = [[] for _ in range(NUM_ENTITIES)]
    for head, relation, tail in triples.tolist():
        edges[head].append((tail, relation))
        edges[tail].append((head, relation + NUM_RELATIONS))

    def average_rows(table, column):
        """`column` is 0 to average over each entity's distinct neighbors, and 1 over its distinct relations."""
        means = [table[sorted({edge[column] for edge in entity_edges})].mean(0) for entity_edges in edges]
        return torch.stack(means).tanh()

    def apply_attention(attention, values, query, entity_edges):
        neighbors, relations = torch.tensor(entity_edges).T
        value = values[neighbors]
        normals = [normalize(chunk) for chunk in encoder.relations[relations].chunk(heads, 1)]
        head_outputs = []
        for (a1, a2, a3), head_value, normal in zip(attention.unbind(1), value.chunk(heads, 1), normals, strict=True):
            weight = leaky_relu(query @ a1 + value @ a2 + torch.cat(normals, 1) @ a3, 0.2).exp()
            weight = weight / torch.bincount(neighbors)[neighbors]
            reflected = head_value - 2 * (head_value * normal).sum(1, keepdim=True) * normal
            head_outputs.append(weight @ reflected / weight.sum())
        return torch.cat(head_outputs).tanh()

    components = []
    for layers, outputs in (
        (encoder.entity_layers, [encoder.entities, average_rows(encoder.entities, 0)]),
        (encoder.relation_layers, [average_rows(encoder.relations, 1)] * 2),
    ):
        for layer in layers:
            values = outputs[-encoder.value_lag]
            rows = [
                apply_attention(layer.attention, values, query, entity_edges)
                for query, entity_edges in zip(outputs[-1], edges, strict=True)
            ]
            outputs.append(torch.stack(rows))
        components += outputs[1:]
    return torch.cat(components, 1)


# Four heads do not divide DIM, so three are used.
@pytest.mark.parametrize(("heads", "value_lag"), [(1, 1), (2, 2), (4, 1)])
def test_encoder_matches_reference(native, heads, value_lag):
    encoder = build_random_encoder(2, heads, value_lag)
    triples = sample_triples()
    rows = torch.tensor([7, 0, 3])
    expected = compute_reference_output(encoder, min(heads, 3), triples)[rows]
    output_grad = torch.randn_like(expected)
    expected = [expected, *torch.autograd.grad(expected, encoder.parameters(), output_grad)]

    actual = encoder.to(native.device)(build_hops(encoder, triples), rows.to(native.device))
    actual = [actual, *torch.autograd.grad(actual, encoder.parameters(), output_grad.to(native.device))]
    assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_device=False)


def test_output_does_not_depend_directly_on_own_embedding():
    encoder = build_random_encoder(1, heads=2, value_lag=2)
    layer_hops = build_hops(encoder, torch.cat([sample_triples(), torch.tensor([[4, 0, 4]])]))
    (grad,) = torch.autograd.grad(encoder(layer_hops)[4].sum(), encoder.entities)
    assert grad.any()
    assert not grad[4].any()


def test_loss_matches_reference(native):
    vectors = torch.randn(20, DIM, dtype=torch.float64, requires_grad=True)
    query_index = torch.tensor([0, 1, 5, 6])
    positive_index = torch.tensor([5, 6, 0, 1])
    negative_index = torch.arange(1, 20, 2)  # includes some rows' own query or positive
    losses = []
    for query, positive in zip(query_index, positive_index, strict=True):
        distances = (vectors - vectors[query]).square().sum(1)
        logits = -distances * 3 / distances[negative_index].detach().std(correction=0)
        valid_negatives = negative_index[(negative_index != query) & (negative_index != positive)]
        losses.append(logits[valid_negatives].logsumexp(0) - logits[positive])
    expected = torch.stack(losses).mean()

    indices = (index.to(native.device) for index in (query_index, positive_index, negative_index))
    actual = compute_alignment_loss(vectors.to(native.device, torch.float32), *indices, sharpness=3)
    assert_close(actual.item(), expected.item(), rtol=1e-5, atol=1e-5)
    assert_close(*(torch.autograd.grad(loss, vectors) for loss in (actual, expected)), rtol=1e-4, atol=1e-5)


def test_anchors_get_nearly_orthogonal_signatures():
    state = torch.get_rng_state()
    signatures = generate_signatures(torch.tensor([[0, 3], [1, 4]]), 5, 4096).float()
    expected = torch.diag(torch.tensor([1.0, 1, 0, 1, 1]))
    expected[[0, 3, 1, 4], [3, 0, 4, 1]] = 1
    assert_close(signatures @ signatures.T / 4096, expected, atol=0.06, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_propagation_sums_neighbor_signatures_by_idf(native):
    triples = torch.tensor([[0, 0, 1], [0, 1, 1], [0, 0, 2], [0, 0, 0]], device=native.device)
    one_hot_signatures = torch.eye(4, dtype=torch.int8, device=native.device)
    actual = propagate_signatures(one_hot_signatures, RelationalHop.from_triples(triples, 4, 2))
    idf = [math.log1p(4 / degree) for degree in (3, 2, 1)]
    expected = torch.tensor([[0, idf[1], idf[2], 0], [idf[0], 0, 0, 0], [idf[0], 0, 0, 0], [0, 0, 0, 0]])
    assert_close(actual.cpu(), expected)
    assert native.launched_kernels


@pytest.mark.slow
def test_label_propagation_improves_accuracy_with_few_pairs():
    dataset = generate_graph_pair(entities=600, overlap=0.8)
    baseline, with_signatures = (
        kgfast.align(dataset.left, dataset.right, dataset.known[:90], dim=32, epochs=20, label_rounds=rounds)
        for rounds in (0, 2)
    )
    assert with_signatures.embed().shape[1] == baseline.embed().shape[1] + 512
    assert with_signatures.evaluate(dataset.test)["hits@1"] > baseline.evaluate(dataset.test)["hits@1"] + 0.05


def test_saved_signatures_propagate_to_new_entities(tmp_path):
    get_trained_aligner().save(tmp_path)
    loaded = kgfast.load(tmp_path)
    assert_close(loaded.extend(refresh=True).embed(side="right"), get_trained_aligner().embed(side="right"))
    left, right = SYNTHETIC_GRAPH_PAIR.known[0]
    extended = loaded.extend(
        [("new left", SYNTHETIC_GRAPH_PAIR.left[0][1], left)], [("new right", SYNTHETIC_GRAPH_PAIR.right[0][1], right)]
    )
    left_features = extended.embed("new left")[-512:]
    right_features = extended.embed("new right", side="right")[-512:]
    assert left_features.all()
    assert_close(left_features, right_features)
