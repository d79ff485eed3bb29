"""Sums values by integer key over a stream of chunks, in bounded memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from kgfast import _budgets

_MIN_KEY_LIMIT = 1 << 21
_KEYS_PER_TRIPLE = 8


def get_key_limit(num_triples: int) -> int:
    """Returns how many rules, or pairs of relations, are stored for a graph with `num_triples` triples."""
    return max(_MIN_KEY_LIMIT, _KEYS_PER_TRIPLE * num_triples)


class SparseSum:
    """Accumulates `sums[key] += value`, and stores at most `max_keys` sums.

    With at most `max_keys` distinct keys, the result is exact. On a CPU, each key's values are then added in the order
    of arrival, so the result does not depend on how the stream is divided into chunks. With more keys, those of lowest
    priority are evicted. An evicted key restarts from zero, so its sum is a lower bound.

    Args:
        empty_values: A tensor of shape `[0, ...]` with the dtype, device and trailing dimensions of the values.
        max_keys: The maximum number of keys in the result.
        get_priority: Maps keys `[n]` and their sums `[n, ...]` to priorities `[n]`. Ties keep the smaller key.
    """

    def __init__(self, empty_values: Tensor, max_keys: int, get_priority: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._max_keys = max_keys
        self._get_priority = get_priority
        # The first chunk holds the sums so far. The others are buffered input.
        self._key_chunks = [empty_values.new_empty(0, dtype=torch.int64)]
        self._value_chunks = [empty_values]
        self._buffered_count = 0

    def add(self, keys: Tensor, values: Tensor) -> None:
        """Adds `values` `[n, ...]` to the sums of `keys` `[n]`, which are not negative and may repeat."""
        self._key_chunks.append(keys)
        self._value_chunks.append(values)
        self._buffered_count += len(keys)
        # A reduction sorts the stored keys again, so it is deferred until the buffer is at least as long as they are.
        if self._buffered_count >= max(len(self._key_chunks[0]), _budgets.MAX_CHUNK_EDGES):
            self.reduce()

    def reduce(self) -> tuple[Tensor, Tensor]:
        """Merges the buffered input, and returns the sorted distinct keys `[k]` and their sums `[k, ...]`."""
        if len(self._key_chunks) > 1:
            keys = torch.cat(self._key_chunks)
            values = torch.cat(self._value_chunks)
            self._key_chunks.clear()
            self._value_chunks.clear()
            keys, inverse_index = _find_unique_keys(keys)
            values = values.new_zeros(len(keys), *values.shape[1:]).index_add_(0, inverse_index, values)
            del inverse_index
            if len(keys) > self._max_keys:
                chunks = zip(keys.split(_budgets.MAX_CHUNK_EDGES), values.split(_budgets.MAX_CHUNK_EDGES), strict=True)
                priorities = torch.cat([self._get_priority(*chunk) for chunk in chunks])
                is_kept = _select_largest(priorities, self._max_keys)
                keys = keys[is_kept]
                values = values[is_kept]
            self._key_chunks.append(keys)
            self._value_chunks.append(values)
            self._buffered_count = 0
        return self._key_chunks[0], self._value_chunks[0]


def _find_unique_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `keys.unique(return_inverse=True)`, by direct addressing instead of a sort if the keys are dense."""
    key_range = int(keys.max()) + 1 if len(keys) else 0
    if key_range >= 2 * len(keys):
        return keys.unique(return_inverse=True)
    is_present = keys.new_zeros(key_range, dtype=torch.bool).index_fill_(0, keys, True)
    return is_present.nonzero()[:, 0], is_present.cumsum(0).sub_(1).index_select(0, keys)


def _select_largest(priorities: Tensor, count: int) -> Tensor:
    """Returns a mask of the `count` largest `priorities`. Among equal ones, it selects the first."""
    threshold = priorities.topk(count, sorted=False).values.min()
    is_above = priorities > threshold
    is_tied = priorities == threshold
    return is_above | (is_tied & (is_tied.cumsum(0) <= count - is_above.sum()))
