import pytest
import torch

from kgfast.data.knowledge_graph import deduplicate_triples, is_among
from kgfast.data.splits import sample_holdout_mask


def convert_to_tuples(triples):
    return list(map(tuple, triples.tolist()))


@pytest.mark.parametrize("id_stride", [1, 2**24], ids=["small", "beyond 64 bits"])
@pytest.mark.parametrize("count", [0, 1, 300])
def test_deduplication_and_membership_match_python_sets(id_stride, count, monkeypatch):
    monkeypatch.setattr("kgfast._budgets.MAX_CHUNK_EDGES", 64)
    first = id_stride * torch.randint(6, (count, 3))
    second = id_stride * torch.randint(7, (200, 3))
    for triples in (first, first.int()):
        assert convert_to_tuples(deduplicate_triples(triples)) == sorted(set(convert_to_tuples(first)))
        assert deduplicate_triples(triples).dtype == torch.int64
    for triples, others in ((first, second), (second, first)):
        assert is_among(triples, others).tolist() == [
            row in set(convert_to_tuples(others)) for row in convert_to_tuples(triples)
        ]


@pytest.mark.parametrize("allowed_fraction", [None, 0.0, 0.5])
def test_holdout_takes_the_first_shuffled_triples_except_the_last_of_each_name(allowed_fraction):
    triples = torch.stack([torch.arange(200) % 50, torch.randint(3, (200,)), torch.randint(50, (200,))], 1)
    allowed = None if allowed_fraction is None else torch.rand(200) < allowed_fraction
    torch.manual_seed(1)
    order = torch.randperm(200).argsort().tolist()
    candidates = [index for index in order if allowed is None or allowed[index]]
    last_index_by_name = {}
    for index in candidates + [index for index in order if index not in candidates]:
        head, relation, tail = triples[index].tolist()
        last_index_by_name |= dict.fromkeys([head, tail, (relation,)], index)
    expected = [index for index in candidates if index not in last_index_by_name.values()][:80]
    torch.manual_seed(1)
    assert sample_holdout_mask(triples, 80, allowed).nonzero()[:, 0].tolist() == sorted(expected)
