"""Index operations of mini-batch training: native on a CPU (csrc/host/batches.cpp), and in torch on other devices."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from kgfast import _native
from kgfast._index_ops import select_evenly_spaced

_RMSPROP_EPSILON = 1e-8


def sample_lists(ptr: Tensor, list_ids: Tensor, max_samples: int) -> tuple[Tensor, Tensor]:
    """Samples up to `max_samples` items without replacement from each of the lists `list_ids` `[B]`.

    List i holds the items `ptr[i]` to `ptr[i + 1] - 1`, and `ptr` is int32. The sampling is systematic: items are
    evenly spaced from a start that torch's generator draws. So all items of a list are equally likely, and a range of
    adjacent items is sampled in proportion to its length.

    Returns:
        `(row, item)`: each sample's index into `list_ids`, ascending, and its item.
    """
    random_values = torch.randint(2**62, list_ids.shape, device=list_ids.device)
    if not _native.can_run_on_host(list_ids):
        begin = ptr[list_ids].long()
        length = ptr[list_ids + 1] - begin
        row, offset = select_evenly_spaced(length, max_samples, random_values % length.clamp(min=1))
        return row, begin[row] + offset
    row = list_ids.new_empty(len(list_ids) * max_samples)
    item = list_ids.new_empty(len(list_ids) * max_samples)
    sample_count = _native.run_on_host(
        "sample_lists",
        {"row": row, "item": item},
        ptr=ptr,
        list_ids=list_ids,
        random_values=random_values,
        max_samples=max_samples,
    )
    return row[:sample_count], item[:sample_count]


def sample_padded_lists(ptr: Tensor, list_ids: Tensor, max_samples: int) -> Tensor:
    """Returns the items of `sample_lists` as `[B, max_samples]`, padded with -1. It does not synchronize with a GPU."""
    random_values = torch.randint(2**62, (len(list_ids), 1), device=list_ids.device)
    begin = ptr[list_ids, None]  # [B, 1]
    length = ptr[list_ids + 1, None] - begin
    step = torch.arange(max_samples, device=list_ids.device)
    # Sample `step` of a list is at `step * length / sample_count`, shifted by a random phase.
    offset = (step * length + random_values % length.clamp(min=1)) // length.clamp(1, max_samples)
    return (begin + offset).masked_fill_(step >= length, -1)


def compact_ids(ids: Tensor, bound: int | None = None) -> tuple[Tensor, Tensor]:
    """Like `torch.unique(ids, return_inverse=True)` for `ids` `[N]`, but in the order of first occurrence.

    If all `ids` are in `[0, bound)`, passing `bound` avoids synchronizing with a GPU. There, `unique_ids` is then
    padded to `min(N, bound)` with ids from that range, which may be duplicates and to which no entry points.

    Returns:
        `(unique_ids, inverse_index)`, such that `unique_ids[inverse_index] == ids`.
    """
    if _native.can_run_on_host(ids):
        unique_ids = ids.new_empty(len(ids))
        inverse_index = ids.new_empty(len(ids))
        unique_count = _native.run_on_host(
            "compact_ids", {"unique_ids": unique_ids, "inverse_index": inverse_index}, ids=ids
        )
        return unique_ids[:unique_count], inverse_index

    # After a stable sort, the first of equal ids is their first occurrence.
    sorted_ids, order = ids.sort(stable=True)
    first_equal = torch.searchsorted(sorted_ids, sorted_ids)
    first_occurrence = torch.empty_like(order).index_copy_(0, order, order[first_equal])

    # An id's index in `unique_ids` is the number of first occurrences before its own.
    position = torch.arange(len(ids), device=ids.device)
    is_first = first_occurrence == position
    inverse_index = is_first.cumsum(0)[first_occurrence] - 1
    unique_count = int(is_first.sum()) if bound is None or ids.is_cpu else min(len(ids), bound)
    # Any entries of `position` that are not overwritten are the padding.
    return position[:unique_count].index_put_((inverse_index,), ids), inverse_index


class IndexGroups(NamedTuple):
    """The indices of the entries in group k are `order[ptr[k] : ptr[k + 1]]`, ascending. Both are int32."""

    ptr: Tensor
    order: Tensor


def sort_by_key(key: Tensor, group_count: int) -> IndexGroups:
    """Groups the indices of `key` `[N]` by its values, which are in `[0, group_count)`."""
    key = key.int()
    if not _native.can_run_on_host(key):
        sorted_key, order = key.sort(stable=True)
        group_ids = torch.arange(group_count + 1, dtype=torch.int32, device=key.device)
        return IndexGroups(torch.searchsorted(sorted_key, group_ids, out_int32=True), order.int())
    groups = IndexGroups(_native.allocate_tensor((group_count + 1,), key), _native.allocate_tensor((len(key),), key))
    _native.run_on_host("sort_by_key", dict(groups._asdict()), key=key)
    return groups


def group_by_id(ids: Tensor) -> tuple[Tensor, IndexGroups]:
    """Groups the indices of `ids` `[N]` by id. Returns each group's id, and the groups.

    On a GPU, counting the unique ids would synchronize. So there are N groups, and all but the last of those with
    the same id are empty.
    """
    if not _native.can_run_on_host(ids):
        sorted_ids, order = ids.sort(stable=True)
        first_equal = torch.searchsorted(sorted_ids, sorted_ids, out_int32=True)
        return sorted_ids, IndexGroups(pad(first_equal, (0, 1), value=len(ids)), order.int())
    unique_ids, inverse_index = compact_ids(ids)
    return unique_ids, sort_by_key(inverse_index, len(unique_ids))


class RowStep(NamedTuple):
    """The hyperparameters of one call of `update_rows`."""

    learning_rate: float  # the learning rate
    weight_decay_factor: float  # weight decay: a row is multiplied by this before its update is added
    moment_decay: float  # a row's moments are multiplied by this at each of its updates


def update_rows(
    table: Tensor, moments: Tensor, rows: Tensor, groups: IndexGroups, gradient: Tensor, step: RowStep
) -> None:
    """Applies one step of row-wise RMSprop in place. It skips a row whose gradient is zero.

    Args:
        table: `[N, D]`, the parameters.
        moments: `[N, 2]`, each row's exponentially decayed sums of its mean squared gradient and of 1. Their ratio is
            the bias-corrected second moment.
        rows: `[G]`, the row of `table` for each group.
        groups: The rows of `gradient` that sum to the gradient of each of `rows`. See `group_by_id`.
        gradient: `[M, D]`.
        step: The hyperparameters.
    """
    if _native.can_run_on_host(table):
        fields = {"rows": rows, "gradient": gradient, "width": table.shape[1], "epsilon": _RMSPROP_EPSILON}
        _native.run_on_host(
            "update_rows", {"table": table, "moments": moments}, **fields, **groups._asdict(), **step._asdict()
        )
        return
    # Unlike `index_add_`, this adds in a fixed order on a GPU too.
    row_gradient = embedding_bag(groups.order, gradient, groups.ptr, mode="sum", include_last_offset=True)
    mean_square = row_gradient.square().mean(1, keepdim=True)
    old_moments = moments[rows]
    new_moments = pad(mean_square, (0, 1), value=1).add_(old_moments, alpha=step.moment_decay)
    root_mean_square = (new_moments[:, :1] / new_moments[:, 1:]).sqrt()
    update = row_gradient.div_(root_mean_square + _RMSPROP_EPSILON).mul_(-step.learning_rate)
    update.add_(table[rows], alpha=step.weight_decay_factor - 1)
    # Selecting the rows that have a gradient would synchronize with the device, so the others add zero.
    has_gradient = mean_square != 0
    moments.index_add_(0, rows, (new_moments - old_moments) * has_gradient)
    table.index_add_(0, rows, update.mul_(has_gradient))
