from collections import Counter, defaultdict

import pytest
import torch

from kgfast.data.edges import add_inverse_triples
from kgfast.ops import reference
from kgfast.ops.reference.relation_lists import Queries
from kgfast.ops.reference.rule_evidence import NUM_EVIDENCE_FEATURES, Evidence, EvidenceLimits, PathRules
from kgfast.ops.rule_evidence import compute_rule_evidence
from support.paths import NUM_ENTITIES, make_queries, make_skewed_statistics, move_fields

LOW_LIMITS = EvidenceLimits(
    max_one_step_edges=9, max_first_step_edges=5, max_second_step_edges=11, max_siblings=12, max_sibling_answers=2
)


def to_dense(evidence: Evidence):
    """Returns `[queries, entities, features]`."""
    flat_index = torch.arange(len(evidence.evidence_count) * NUM_ENTITIES, device=evidence.evidence_count.device)
    return evidence.lookup_features(flat_index, NUM_ENTITIES).view(-1, NUM_ENTITIES, NUM_EVIDENCE_FEATURES).cpu()


@pytest.mark.parametrize(
    ("limits", "max_run_length"), [(EvidenceLimits(), 128), (LOW_LIMITS, 3), (EvidenceLimits(1, 1, 1, 1, 1), 1)]
)
def test_matches_reference(kernels, limits, max_run_length):
    statistics = make_skewed_statistics(kernels.device)
    lists = statistics.lists._replace(max_run_length=max_run_length)
    queries = make_queries(statistics, 24)
    actual = compute_rule_evidence(lists, statistics.rules, queries, limits)
    expected = reference.compute_rule_evidence(lists, statistics.rules, queries, limits)
    assert kernels.launched_kernels == ["rule_evidence"] and actual.evidence_count.equal(expected.evidence_count)
    torch.testing.assert_close(to_dense(actual), to_dense(expected))


def test_no_rules_and_no_queries(kernels):
    statistics = make_skewed_statistics(kernels.device)
    queries = make_queries(statistics, 5)
    no_rules = PathRules(*(field[:0] for field in statistics.rules))
    no_queries = Queries(*(field[:0] for field in queries))
    assert not to_dense(compute_rule_evidence(statistics.lists, no_rules, queries))[..., 1:5].any()
    assert not len(compute_rule_evidence(statistics.lists, statistics.rules, no_queries).evidence_count)


def compute_expected_features(statistics, query_entity, query_relation, masked_triples):
    """Returns `[entities, features]` for one query, from the definition and with no limits."""
    adjacency = statistics.adjacency
    num_relations = statistics.num_directed_relations
    confidence_by_key = defaultdict(float, zip(*(field.tolist() for field in statistics.rules), strict=True))
    is_unmasked = [index not in masked_triples for index in range(len(adjacency.triples))]
    neighbors = defaultdict(list)
    for head, relation, tail in add_inverse_triples(adjacency.triples[is_unmasked], num_relations // 2).tolist():
        neighbors[head, relation].append(tail)

    def list_edges(entity):
        return [(relation, tail) for relation in range(num_relations) for tail in neighbors[entity, relation]]

    def has_answer(entity):
        return adjacency.get_target_edges(torch.tensor([entity]), torch.tensor([query_relation])).row.numel() > 0

    features = torch.zeros(NUM_ENTITIES, NUM_EVIDENCE_FEATURES, dtype=torch.float64)
    features[query_entity, 0] = 1
    for first_relation, neighbor in list_edges(query_entity):
        base_key = (query_relation * num_relations + first_relation) * (num_relations + 1)
        features[neighbor, 1] = max(features[neighbor, 1], confidence_by_key[base_key + num_relations])

        for second_relation, candidate in list_edges(neighbor):
            if candidate != query_entity:
                confidence = confidence_by_key[base_key + second_relation]
                features[candidate, 2] = max(features[candidate, 2], confidence)
                features[candidate, 3:5] += torch.tensor([confidence, confidence**0.5])

        inverse_relation = (first_relation + num_relations // 2) % num_relations
        siblings = [entity for entity in neighbors[neighbor, inverse_relation] if entity != query_entity]
        voters = [sibling for sibling in siblings if has_answer(sibling)]
        votes = Counter(answer for voter in voters for answer in neighbors[voter, query_relation])
        for candidate, vote_count in votes.items():
            confidence = vote_count / (len(voters) + 2)
            features[candidate, 5] = max(features[candidate, 5], confidence)
            features[candidate, 6:] += torch.tensor([confidence / adjacency.degree[query_entity], confidence**2])
    return features


def test_reference_follows_the_definition():
    statistics = make_skewed_statistics()
    queries = make_queries(statistics, 12)
    rules = move_fields(statistics.rules, "cpu", torch.float64)
    actual = to_dense(reference.compute_rule_evidence(statistics.lists, rules, queries, EvidenceLimits()))
    assert (actual.amax((0, 1)) > 0).all()
    degree = statistics.adjacency.degree
    for row, query in enumerate(zip(*(field.tolist() for field in queries), strict=True)):
        expected = compute_expected_features(statistics, *query)
        # The siblings' features are exact only if the limit cannot subsample them.
        if degree[queries.entity[row]] * degree.max() <= EvidenceLimits().max_siblings:
            torch.testing.assert_close(actual[row], expected, atol=1e-6, rtol=1e-6)
        torch.testing.assert_close(actual[row, :, :5], expected[:, :5], atol=1e-6, rtol=1e-6)
