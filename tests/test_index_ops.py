import pytest
import torch

from kgfast._index_ops import lookup_sorted, lookup_values


@pytest.mark.parametrize("key_count", [0, 1, 2, 30])
def test_lookup_sorted_finds_the_first_equal_key(key_count):
    sorted_keys = torch.randint(-10, 10, (key_count,)).sort().values
    search_keys = torch.arange(-12, 12)  # beyond both ends
    index, is_present = lookup_sorted(sorted_keys, search_keys)
    keys = sorted_keys.tolist()
    assert is_present.tolist() == [key in keys for key in search_keys.tolist()]
    assert index[is_present].tolist() == [keys.index(key) for key in search_keys[is_present].tolist()]
    assert ((index >= 0) & (index < max(key_count, 1))).all()


def test_lookup_sorted_searches_each_row_separately():
    sorted_keys = torch.tensor([[1, 3, 3], [0, 2, 7]])
    index, is_present = lookup_sorted(sorted_keys, torch.tensor([[3, 2, 7, 1], [3, 2, 7, 8]]))
    assert is_present.tolist() == [[True, False, False, True], [False, True, True, False]]
    assert index[is_present].tolist() == [1, 0, 1, 2]
    assert index.max() == 2


def test_lookup_sorted_in_empty_rows():
    index, is_present = lookup_sorted(torch.empty(2, 0, dtype=torch.int64), torch.tensor([[0], [1]]))
    assert index.tolist() == [[0], [0]] and is_present.tolist() == [[False], [False]]


@pytest.mark.filterwarnings("error")
def test_lookup_sorted_keeps_the_shape_of_non_contiguous_search_keys():
    _, is_present = lookup_sorted(torch.tensor([1, 2**40]), torch.tensor([[1, 0, 2], [2**40 + 1, 2**40, 1]]).T)
    assert is_present.tolist() == [[True, False], [False, True], [False, True]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.float64])
def test_lookup_values_gives_zero_for_an_absent_key(dtype):
    sorted_keys = torch.tensor([2, 5, 9])
    values = torch.tensor([20, -50, 90], dtype=dtype)
    search_keys = torch.tensor([[9, 1, 5], [10, 2, 3]])
    expected = torch.tensor([[90, 0, -50], [0, 20, 0]], dtype=dtype)
    torch.testing.assert_close(lookup_values(sorted_keys, values, search_keys), expected)
    torch.testing.assert_close(lookup_values(sorted_keys[:0], values[:0], search_keys), torch.zeros_like(expected))


def test_lookup_values_does_not_leak_a_non_finite_value_to_an_absent_key():
    values = torch.tensor([torch.inf, torch.nan])
    assert lookup_values(torch.tensor([2, 5]), values, torch.tensor([1, 2, 4, 6])).tolist() == [0, torch.inf, 0, 0]
