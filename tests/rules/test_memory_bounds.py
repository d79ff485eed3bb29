"""`SparseSum`, and the memory bound that it gives to rule counting."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from kgfast._sparse_sum import SparseSum
from kgfast.data.edges import Adjacency
from kgfast.data.knowledge_graph import deduplicate_triples
from kgfast.rules.one_hop_rules import count_one_hop_rules, find_rule_indices
from kgfast.rules.relation_statistics import RelationStatistics

TRIPLE_COUNT = 2000


class LargestTensorRecorder(TorchFunctionMode):
    """Records the largest element count of any tensor that a torch function returns."""

    max_elements = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.max_elements = max(self.max_elements, result.numel())
        return result


@pytest.fixture
def small_budgets(monkeypatch):
    """Scales the constant terms of the memory bound down to the size of the test graphs."""
    monkeypatch.setattr("kgfast._budgets.MAX_CHUNK_EDGES", 1 << 12)
    monkeypatch.setattr("kgfast._sparse_sum._MIN_KEY_LIMIT", 1)


def create_random_triples(num_entities, num_relations):
    columns = [torch.randint(size, (TRIPLE_COUNT,)) for size in (num_entities, num_relations, num_entities)]
    return deduplicate_triples(torch.stack(columns, 1))


def create_star_triples(num_entities, num_relations):
    index = torch.arange(TRIPLE_COUNT)
    return torch.stack([torch.zeros_like(index), index % num_relations, 1 + index % (num_entities - 1)], 1)


@pytest.mark.parametrize("key_range", [50, 10**12])
@pytest.mark.parametrize("chunk_size", [1, 37, 1000])
def test_sums_are_bit_identical_for_any_chunk_size(key_range, chunk_size, monkeypatch):
    monkeypatch.setattr("kgfast._budgets.MAX_CHUNK_EDGES", 1)
    keys = torch.randint(key_range, (40,))[torch.randint(40, (1000,))]
    values = torch.randn(1000, 2)
    total = SparseSum(values[:0], 40, lambda keys, sums: keys)
    for key_chunk, value_chunk in zip(keys.split(chunk_size), values.split(chunk_size), strict=True):
        total.add(key_chunk, value_chunk)
    expected_keys, inverse_index = keys.unique(return_inverse=True)
    expected_sums = torch.zeros(len(expected_keys), 2).index_add_(0, inverse_index, values)
    actual_keys, actual_sums = total.reduce()
    assert torch.equal(actual_keys, expected_keys)
    assert torch.equal(actual_sums, expected_sums)


def test_a_full_sum_keeps_the_highest_priorities_and_then_the_smallest_keys():
    total = SparseSum(torch.empty(0), 3, lambda keys, sums: sums)
    total.add(torch.tensor([9, 7, 5, 3, 1, 9]), torch.tensor([2.0, 2.0, 2.0, 2.0, 1.0, 2.0]))
    assert [column.tolist() for column in total.reduce()] == [[3, 5, 9], [2.0, 2.0, 4.0]]


@pytest.mark.parametrize("count", [RelationStatistics, count_one_hop_rules])
@pytest.mark.parametrize(
    ("create_triples", "num_entities", "num_relations"),
    [
        (create_random_triples, 25, 10),
        (create_random_triples, 15, 1000),
        (create_star_triples, TRIPLE_COUNT + 1, 1000),
        (create_star_triples, 8, 1000),
    ],
)
def test_counting_allocates_no_tensor_beyond_a_multiple_of_the_triples(
    small_budgets, count, create_triples, num_entities, num_relations
):
    adjacency = Adjacency(create_triples(num_entities, num_relations), num_entities, num_relations)
    with LargestTensorRecorder() as recorder:
        count(adjacency)
    assert TRIPLE_COUNT <= recorder.max_elements <= 50 * TRIPLE_COUNT


def test_a_rule_that_always_holds_survives_eviction(small_budgets):
    noise = create_random_triples(15, 1000)
    # Relations 1000 and 1001 link the same 20 pairs of other entities.
    pairs = [(15 + index, relation, 35 + index) for index in range(20) for relation in (1000, 1001)]
    adjacency = Adjacency(torch.cat([noise, torch.tensor(pairs)]), 55, 1002)
    rule_head = torch.tensor([1000])
    rule_body = torch.tensor([1001])

    assert RelationStatistics(adjacency).rules.lookup_confidence(
        2004, rule_head, rule_body, 2004
    ).item() == pytest.approx(20 / 23)
    rules = count_one_hop_rules(adjacency)
    assert len(rules.key) == 8 * len(adjacency.triples)
    assert rules.support[find_rule_indices(rules.key, rule_head, rule_body, 1002)].item() == 20
