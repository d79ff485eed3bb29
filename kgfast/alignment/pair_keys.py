"""Entity pairs encoded as single integers, so that they can be sorted, deduplicated and searched."""

import torch
from torch import Tensor

_KEY_BASE = 1 << 31  # greater than any entity id


def encode_pairs(pairs: Tensor) -> Tensor:
    """Returns a key for each row of `pairs` (`[P, 2]`). The keys sort by left id and then by right id."""
    return pairs[:, 0] * _KEY_BASE + pairs[:, 1]


def split_keys(keys: Tensor, base: int) -> tuple[Tensor, Tensor]:
    """Returns `(major, minor)` for keys of the form `major * base + minor`."""
    return keys // base, keys % base


def merge_pairs(*pair_lists: Tensor) -> Tensor:
    """Returns the sorted union of tensors of shape `[*, 2]`."""
    keys = encode_pairs(torch.cat(pair_lists)).unique()
    return torch.stack(split_keys(keys, _KEY_BASE), 1)


def count_common_pairs(pairs: Tensor, other_pairs: Tensor) -> int:
    """Returns the number of distinct pairs that are in both tensors."""
    return int(torch.isin(encode_pairs(pairs).unique(), encode_pairs(other_pairs)).sum())


def contains_either_entity(pairs: Tensor, left_ids: Tensor, right_ids: Tensor) -> Tensor:
    """Returns a mask of the `pairs` whose left entity is in `left_ids` or whose right entity is in `right_ids`."""
    return torch.isin(pairs[:, 0], left_ids) | torch.isin(pairs[:, 1], right_ids)
