import pytest
import torch

from kgfast._cooccurrence import CooccurrenceCounter


def count_cooccurrences(membership, max_keys):
    """Counts a `[groups, relations]` matrix of zeros and ones, in two calls."""
    counter = CooccurrenceCounter(membership.sum(0), max_keys)
    for groups in membership.chunk(2):
        counter.add_groups(*groups.nonzero().T.contiguous())
    return counter.reduce_counts()


@pytest.mark.parametrize("chunk_size", [1, 1000])
def test_counts_match_a_dense_product(chunk_size, monkeypatch):
    monkeypatch.setattr("kgfast._budgets.MAX_CHUNK_EDGES", chunk_size)
    membership = (torch.rand(12, 7) < 0.3).long()
    expected = (membership.T @ membership).fill_diagonal_(0).flatten()
    keys, counts = count_cooccurrences(membership, max_keys=49)
    assert torch.equal(keys, expected.nonzero()[:, 0])
    assert torch.equal(counts, expected[keys])


def test_the_most_confident_pair_survives_eviction():
    # Relation 1 implies relation 0 in both of its groups, but 0 implies 1 in only two of four.
    membership = torch.tensor([[1, 1], [1, 1], [1, 0], [1, 0]])
    keys, counts = count_cooccurrences(membership, max_keys=1)
    assert keys.tolist() == [0 * 2 + 1]
    assert counts.tolist() == [2]
