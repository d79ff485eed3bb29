from collections import Counter

import pytest
import torch

from kgfast import InputError, _native
from kgfast._index_ops import split_by_cost
from kgfast.data.edges import Adjacency, add_inverse_triples, compute_hop_counts, count_targets
from kgfast.data.knowledge_graph import deduplicate_triples, is_among
from kgfast.data.splits import split_validation_triples


def create_random_triples(max_triples, num_entities, num_relations):
    columns = [torch.randint(size, (max_triples,)) for size in (num_entities, num_relations, num_entities)]
    return deduplicate_triples(torch.stack(columns, 1))


def list_rows(tensor):
    return [tuple(row) for row in tensor.tolist()]


def list_edges(edges):
    """Returns a tuple (row, relation, neighbor, triple) for each edge."""
    return list_rows(torch.stack(edges, 1))


def test_deduplication_and_membership_match_python_sets():
    triples = torch.randint(4, (40, 3))
    other_triples = torch.randint(6, (90, 3))
    assert list_rows(deduplicate_triples(triples)) == sorted(set(list_rows(triples)))
    assert is_among(triples, other_triples).tolist() == [row in list_rows(other_triples) for row in list_rows(triples)]


def test_incident_edges_and_target_edges_match_a_linear_scan():
    triples = create_random_triples(60, 12, 3)
    adjacency = Adjacency(triples, 13, 3)
    query_entity = torch.tensor([4, 12, 4, 0])
    query_relation = torch.tensor([1, 0, 5, 3])
    expected_edges = sorted(
        (row, relation, neighbor, index % len(triples))
        for row, entity in enumerate(query_entity)
        for index, (source, relation, neighbor) in enumerate(list_rows(add_inverse_triples(triples, 3)))
        if source == entity
    )
    assert sorted(list_edges(adjacency.get_incident_edges(query_entity))) == expected_edges
    expected_target_edges = [edge for edge in expected_edges if edge[1] == query_relation[edge[0]]]
    assert expected_target_edges
    assert sorted(list_edges(adjacency.get_target_edges(query_entity, query_relation))) == expected_target_edges


def test_sampling_is_uniform_and_without_replacement():
    star = torch.tensor([[0, leaf % 2, leaf] for leaf in range(1, 11)])
    sample = Adjacency(star, 12, 2).sample_edges(torch.tensor([0] * 2000 + [3, 11]), 4)
    assert sample.row.bincount().tolist() == [4] * 2000 + [1]
    assert len(set(zip(sample.row.tolist(), sample.neighbor.tolist(), strict=True))) == len(sample.row)
    assert (sample.neighbor.bincount()[1:] / 2000).tolist() == pytest.approx([0.4] * 10, abs=0.04)


def test_all_accessors_agree_on_the_edges(monkeypatch):
    monkeypatch.setattr("kgfast._budgets.MAX_CHUNK_EDGES", 16)
    triples = create_random_triples(60, 12, 3)[torch.randperm(50)]
    adjacency = Adjacency(triples, 14, 3)
    edges = list_edges(adjacency.get_incident_edges(torch.arange(14)))
    sort_keys = [(entity, relation, triple) for entity, relation, _, triple in edges]
    assert sort_keys == sorted(sort_keys)
    assert list_edges(adjacency.get_edges_by_id(torch.arange(100))) == edges
    assert [edge for chunk in adjacency.iterate_chunks() for edge in list_edges(chunk)] == edges

    edge_counts = Counter(relation for _, relation, _, _ in edges)
    assert adjacency.count_edges_by_relation().tolist() == [edge_counts[relation] for relation in range(6)]

    query_relations = [5, 0, 5]
    target_counts = Counter((relation, neighbor) for _, relation, neighbor, _ in edges)
    expected = [[target_counts[relation, target] for target in range(14)] for relation in query_relations]
    assert count_targets(adjacency, torch.tensor(query_relations)).tolist() == expected

    run_ptr, run_relation, run_length = adjacency.find_runs()
    runs = zip(torch.repeat_interleave(run_ptr.diff()).tolist(), run_relation.tolist(), strict=True)
    assert dict(zip(runs, run_length.tolist(), strict=True)) == Counter(edge[:2] for edge in edges)


def test_native_adjacency_matches_the_reference():
    triples = torch.randint(5000, (70_000, 3)) % torch.tensor([5000, 7, 5000])
    assert _native.can_run_on_host(triples)
    native = Adjacency(triples, 5003, 8)
    with _native.use_backend("reference"):
        reference = Adjacency(triples, 5003, 8)
    assert native.columns.equal(reference.columns)
    assert native.degree.equal(reference.degree)
    with pytest.raises(IndexError, match="entities must be below 4000"):
        Adjacency(triples, 4000, 8)


def test_hop_counts_from_the_old_entities():
    triples = torch.tensor([[0, 0, 2], [3, 0, 2], [4, 0, 3], [4, 0, 1], [5, 0, 6], [7, 0, 7], [8, 0, 3], [0, 0, 1]])
    assert compute_hop_counts(triples, 2, 10).tolist() == [1, 2, 1, 0, 0, 0, 3, 0]


def test_chunks_cover_the_list_within_their_budget():
    cost = torch.randint(1, 30, (200,))
    chunks = list(split_by_cost(cost, 20))
    assert [index for chunk in chunks for index in range(200)[chunk]] == list(range(200))
    assert all(cost[chunk][:-1].sum() < 20 for chunk in chunks)


def test_edge_keys_that_would_overflow_are_rejected():
    adjacency = Adjacency(torch.tensor([[0, 0, 0]]), 1, 4)
    adjacency.num_entities = 2**30  # a real graph of this size would not fit in a test
    zero = torch.tensor([0])
    with pytest.raises(InputError, match=r"< 2\*\*62, but num_entities=1,073,741,824 and num_relations=4"):
        adjacency.has_edges(zero, zero, zero)


def test_holding_out_leaves_a_training_triple_for_every_entity_and_relation():
    triples = create_random_triples(2000, 1500, 600)
    training, held_out = split_validation_triples(triples, 80)
    assert len(held_out) == 80
    assert sorted(list_rows(training) + list_rows(held_out)) == list_rows(triples)
    for columns in ([0, 2], [1]):
        assert torch.equal(training[:, columns].unique(), triples[:, columns].unique())
    assert len(split_validation_triples(triples[:100], 80)[1]) == 0
