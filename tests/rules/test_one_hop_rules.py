from collections import Counter
from itertools import product

import pytest
import torch

from kgfast import InputError
from kgfast.data.edges import Adjacency, add_inverse_triples
from kgfast.rules.one_hop_rules import count_one_hop_rules, find_rule_indices


@pytest.mark.parametrize("chunk_size", [7, 1 << 22])
def test_counts_match_the_definition(chunk_size, monkeypatch):
    monkeypatch.setattr("kgfast._budgets.MAX_CHUNK_EDGES", chunk_size)
    triples = torch.stack([torch.randint(size, (70,)) for size in (7, 3, 7)], 1).unique(dim=0)
    edges = {tuple(edge) for edge in add_inverse_triples(triples, 3).tolist()}
    supports = Counter(
        rule_head * 6 + rule_body
        for (source, rule_body, target), rule_head in product(edges, range(6))
        if rule_head != rule_body and (source, rule_head, target) in edges
    )
    body_counts = Counter(relation for _, relation, _ in edges)
    expected = [[key, support, body_counts[key % 6]] for key, support in sorted(supports.items())]
    assert torch.stack(count_one_hop_rules(Adjacency(triples, 7, 3)), 1).tolist() == expected


@pytest.mark.parametrize(("keys", "expected_index"), [([1, 4], [0, 2, 1, 2]), ([], [0, 0, 0, 0])])
def test_an_absent_rule_has_the_index_after_the_last(keys, expected_index):
    rule_head = torch.tensor([0, 0, 1, 3])
    rule_body = torch.tensor([1, 2, 0, 2])
    assert find_rule_indices(torch.tensor(keys, dtype=torch.int64), rule_head, rule_body, 2).tolist() == expected_index


def test_too_many_parallel_triples_are_rejected_before_counting():
    triples = torch.tensor([[0, relation, 1] for relation in range(20_000)])
    with pytest.raises(InputError, match="two entities are linked by 20,000 relations"):
        count_one_hop_rules(Adjacency(triples, 2, 20_000))
