"""Index arithmetic on segments of different lengths, and lookups in sorted keys."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


def concat_ranges(start: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Concatenates `range(start[i], start[i] + length[i])` for each i. Both arguments are `[S]`.

    Returns:
        `(segment, elements)`, both `[length.sum()]`. `segment` is the i of each element. For example, `start=[5, 2]`
        and `length=[2, 3]` give `[0, 0, 1, 1, 1]` and `[5, 6, 2, 3, 4]`.
    """
    output_end = length.cumsum(0)
    # Without `output_size`, `repeat_interleave` would synchronize with a GPU twice.
    segment = torch.repeat_interleave(length, output_size=int(output_end[-1]) if len(output_end) else 0)
    # Within a segment, each element differs from its position in the output by the same offset.
    offset = start - (output_end - length)
    return segment, torch.arange(len(segment), device=start.device) + offset[segment]


def expand_ptr(ptr: Tensor, item_count: int) -> Tensor:
    """Returns the segment of each item, `[item_count]`, where segment i holds the items `ptr[i]` to `ptr[i + 1] - 1`.

    This avoids `repeat_interleave`, which `vmap` cannot batch, and whose output length a trace would make constant.
    """
    # An item's segment is the number of segments that end at or before it.
    segment_end = ptr[1:].long()
    end_counts = segment_end.new_zeros(item_count + 1).scatter_add(0, segment_end, torch.ones_like(segment_end))
    return end_counts.cumsum(0)[:-1]


def select_evenly_spaced(length: Tensor, max_count: int, phase: Tensor) -> tuple[Tensor, Tensor]:
    """Selects up to `max_count` evenly spaced items from each segment.

    Args:
        length: `[S]`, the length of each segment.
        max_count: A segment that is no longer than this is selected entirely.
        phase: `[S]`, each from 0 to below its `length`. It shifts the selected offsets by less than their spacing.

    Returns:
        `(segment, offset)`: each selected item's segment, ascending, and its offset within that segment.
    """
    count = length.clamp(max=max_count)
    segment, step = concat_ranges(torch.zeros_like(count), count)
    return segment, (step * length[segment] + phase[segment]) // count[segment]


def join_sorted_keys(
    sorted_keys: Tensor, search_keys: Tensor, max_matches: int | None = None, span: int = 1
) -> tuple[Tensor, Tensor]:
    """Joins `search_keys` `[M]` with the ascending `sorted_keys` `[N]`, either of which may repeat a key.

    A search key k matches the sorted keys from k to `k + span - 1`, or only the first `max_matches` of those.

    Returns:
        `(search_index, sorted_index)`: for each matching pair, its indices into `search_keys` and `sorted_keys`.
    """
    begin = torch.searchsorted(sorted_keys, search_keys.contiguous())
    end = torch.searchsorted(sorted_keys, search_keys + span)
    match_count = end - begin
    if max_matches is not None:
        match_count.clamp_(max=max_matches)
    return concat_ranges(begin, match_count)


def rank_within_group(group: Tensor) -> Tensor:
    """Returns, for each entry of `group` `[N]`, the number of earlier entries with the same value."""
    sorted_group, order = group.sort(stable=True)
    group_begin = torch.searchsorted(sorted_group, sorted_group)
    sorted_rank = torch.arange(len(order), device=order.device) - group_begin
    return torch.empty_like(order).index_put_((order,), sorted_rank)


def compute_segment_cumsum(segment: Tensor, values: Tensor) -> Tensor:
    """Returns the inclusive cumulative sum of `values` `[N]` within each segment. `segment` `[N]` must be sorted."""
    inclusive_sum = values.cumsum(0)
    segment_begin = torch.searchsorted(segment, segment)
    return inclusive_sum - (inclusive_sum - values)[segment_begin]


def split_by_cost(cost: Tensor, budget: int) -> Iterator[slice]:
    """Splits `range(len(cost))` into consecutive chunks. Without its last item, each costs less than `budget`."""
    preceding_cost = cost.cumsum(0) - cost
    _, chunk_lengths = torch.unique_consecutive((preceding_cost // budget).cpu(), return_counts=True)
    start = 0
    for length in chunk_lengths.tolist():
        yield slice(start, start + length)
        start += length


def compute_in_chunks(chunks: Iterable[slice], compute: Callable[[slice], list[Tensor]]) -> list[Tensor]:
    """Concatenates each of the tensors that `compute` returns for consecutive `chunks` of rows.

    It copies them into preallocated outputs, since `torch.cat` would hold every row twice.
    """
    chunks = list(chunks)
    outputs: list[Tensor] = []
    for chunk in chunks:
        results = compute(chunk)
        if not outputs:
            outputs = [result.new_empty(chunks[-1].stop, *result.shape[1:]) for result in results]
        for output, result in zip(outputs, results, strict=True):
            output[chunk] = result
    return outputs


def take_first_rows(rows: Tensor, count: int) -> Tensor:
    """Returns `rows[:count]`, or `rows` itself if that is all of them, since a slice copies its gradient."""
    return rows if rows.shape[0] == count else rows[:count]


def compute_segment_means(table: Tensor, index: Tensor, length: Tensor) -> Tensor:
    """Returns `[S, D]`: the mean of `table[index]` over consecutive segments of `index` with `length` `[S]` entries."""
    return embedding_bag(index.contiguous(), table, length.cumsum(0) - length, mode="mean")


def lookup_sorted(sorted_keys: Tensor, search_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Finds each of `search_keys` in the ascending `sorted_keys`, without synchronizing with the device.

    `sorted_keys` is `[N]`, or `[B, N]` for `search_keys` `[B, M]`. It may be empty.

    Returns:
        `(index, is_present)`, both of the shape of `search_keys`. `index` is that of the first equal key, and is
        below `max(N, 1)` even for a key that is absent.
    """
    key_count = sorted_keys.shape[-1]
    index = torch.searchsorted(sorted_keys, search_keys.contiguous()).clamp_(max=max(key_count - 1, 0))
    if key_count == 0:
        return index, torch.zeros_like(index, dtype=torch.bool)
    keys_at_index = sorted_keys[index] if sorted_keys.dim() == 1 else sorted_keys.gather(-1, index)
    return index, keys_at_index == search_keys


def lookup_values(sorted_keys: Tensor, values: Tensor, search_keys: Tensor) -> Tensor:
    """Returns the entry of `values` `[N]` for each of `search_keys` in `sorted_keys` `[N]`, or 0 if it is absent."""
    index, is_present = lookup_sorted(sorted_keys, search_keys)
    return values[index].masked_fill(~is_present, 0) if len(values) else values.new_zeros(search_keys.shape)
