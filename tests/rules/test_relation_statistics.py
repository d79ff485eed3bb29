"""The mined rules and the path model's features."""

from collections import Counter
from itertools import product

import pytest
import torch

from kgfast.data.edges import Adjacency, add_inverse_triples
from kgfast.data.knowledge_graph import deduplicate_triples
from kgfast.rules.features import NUM_RELATION_FEATURES
from kgfast.rules.relation_statistics import RelationStatistics
from support.paths import NUM_ENTITIES, NUM_RELATIONS, make_skewed_statistics


def list_directed_edges(adjacency):
    return [tuple(edge) for edge in add_inverse_triples(adjacency.triples, adjacency.num_relations).tolist()]


@pytest.mark.parametrize("chunk_size", [5, 1 << 22])
def test_rules_of_a_small_graph_are_exact(chunk_size, monkeypatch):
    monkeypatch.setattr("kgfast._budgets.MAX_TILE_ELEMENTS", chunk_size)
    monkeypatch.setattr("kgfast._budgets.MAX_CHUNK_EDGES", chunk_size)
    statistics = make_skewed_statistics("cpu", 120)
    edges = list_directed_edges(statistics.adjacency)
    num_directed = statistics.num_directed_relations

    # A path is (source, first relation, second relation, target, whether it is simple).
    paths = [(source, first, num_directed, target, True) for source, first, target in edges]
    for (source, first, middle), (second_source, second, target) in product(edges, edges):
        is_backtracking = (target, second) == (source, (first + num_directed // 2) % num_directed)
        if middle == second_source and not is_backtracking:
            paths.append((source, first, second, target, len({source, middle, target}) == 3))

    body_counts = Counter()
    supports = Counter()
    for (source, first, second, target, is_simple), rule_head in product(paths, range(num_directed)):
        body_counts[rule_head, first, second] += 1
        is_tautology = (first, second) == (rule_head, num_directed)
        if is_simple and not is_tautology and (source, rule_head, target) in edges:
            supports[rule_head, first, second] += 1

    expected = {rule: support / (body_counts[rule] + 3) for rule, support in supports.items()}
    confidences = statistics.rules.lookup_confidence(num_directed, *torch.tensor(list(expected)).T)
    assert len(statistics.rules.key) == len(expected) > 50
    assert confidences.tolist() == pytest.approx(list(expected.values()))


def test_sampled_confidence_is_close_to_the_true_confidence(monkeypatch):
    # Relation 0 links 6000 firms to 300 cities, and 1 the cities to 20 countries. Relation 2 links 70% of the firms to
    # their city's country, and the others to entity 6320.
    firm = torch.arange(6000)
    city_of_firm = 6000 + torch.randint(300, (6000,))
    country_of_city = 6300 + torch.arange(300) % 20
    country_of_firm = country_of_city[city_of_firm - 6000].where(torch.rand(6000) < 0.7, 6320)
    endpoints = [(firm, city_of_firm), (6000 + torch.arange(300), country_of_city), (firm, country_of_firm)]
    triples = [
        torch.stack([head, torch.full_like(head, relation), tail], 1) for relation, (head, tail) in enumerate(endpoints)
    ]
    monkeypatch.setattr("kgfast.rules.marginals._SAMPLE_SIZE", 1)
    rules = RelationStatistics(Adjacency(deduplicate_triples(torch.cat(triples)), 6321, 3)).rules
    rule_and_inverse = torch.tensor([[2, 0, 1], [5, 4, 3]])
    assert rules.lookup_confidence(6, *rule_and_inverse.T).tolist() == pytest.approx([0.7, 0.7], abs=0.07)


def test_features_are_bounded_and_independent_of_the_ids():
    statistics = make_skewed_statistics("cpu", 120)
    entity_ids = torch.randperm(NUM_ENTITIES)
    relation_ids = torch.randperm(NUM_RELATIONS + 1)
    directed_ids = torch.cat([relation_ids, relation_ids + NUM_RELATIONS + 1])
    head, relation, tail = statistics.adjacency.triples.T
    permuted_triples = deduplicate_triples(torch.stack([entity_ids[head], relation_ids[relation], entity_ids[tail]], 1))
    permuted = RelationStatistics(Adjacency(permuted_triples, NUM_ENTITIES, NUM_RELATIONS + 1))

    all_relations = torch.arange(statistics.num_directed_relations)
    relation_features = statistics.features.compute_relation_features(all_relations)
    entity_features = statistics.features.compute_entity_features(all_relations)
    assert relation_features.shape[2] == NUM_RELATION_FEATURES
    assert 0 <= relation_features.min() <= relation_features.max() <= 1.25
    permuted_relation_features = permuted.features.compute_relation_features(directed_ids)
    torch.testing.assert_close(permuted_relation_features[:, directed_ids], relation_features)
    torch.testing.assert_close(permuted.features.compute_entity_features(directed_ids)[:, entity_ids], entity_features)

    # The first feature is the square root of the fraction of the query relation's heads that the other relation has.
    query_heads = set(head[relation == 0].tolist())
    other_heads = set(head[relation == 1].tolist())
    assert relation_features[0, 1, 0] ** 2 == pytest.approx(len(query_heads & other_heads) / len(query_heads))


def test_a_relation_of_a_hub_is_paired_with_a_bounded_number_of_others():
    relation = torch.arange(4000)
    star = torch.stack([torch.zeros_like(relation), relation, relation + 1], 1)
    statistics = RelationStatistics(Adjacency(star, 4001, 4000))
    head_overlaps = statistics.features.compute_relation_features(torch.tensor([7]))[0, :4000, 0]
    assert head_overlaps[7] == 1
    assert 200 < head_overlaps.count_nonzero() <= 1024
