"""Delta saves: a large run that has only grown is saved as its difference from a base, its last full save.

A name delta has the names to append to each list. A tensor delta has, for each tensor `KEY`, either the whole tensor,
or the sorted ids of its changed and appended rows under `@KEY` and those rows under `KEY`.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from kgfast import _budgets
from kgfast.storage.copy_on_write import copy_with_rows

Names = dict[str, list[str]]
Tensors = dict[str, Tensor]

PADDING_KEY = "spare"
_ROW_IDS_PREFIX = "@"
_MAX_DELTA_FRACTION = 1 / 16  # of the base's bytes, since every save and load repeats all changes since the base


def compute_tensor_delta(base: Tensors, current: Tensors) -> Tensors | None:
    """Returns None if the delta is too large, or if the base would keep a row, triple or pair that was removed."""
    if base.keys() - current.keys():
        return None
    delta = {}
    remaining_bytes = _MAX_DELTA_FRACTION * sum(tensor.nbytes for tensor in base.values())
    for key, tensor in current.items():
        base_tensor = base.get(key)
        if base_tensor is None or base_tensor.dim() == 0:
            delta[key] = tensor
            continue
        has_same_row_type = base_tensor.dtype == tensor.dtype and base_tensor.shape[1:] == tensor.shape[1:]
        if not has_same_row_type or len(tensor) < len(base_tensor):
            return None

        changed_ids = _find_changed_rows(base_tensor, tensor[: len(base_tensor)])
        holds_id_tuples = base_tensor.dim() > 1 and not base_tensor.is_floating_point()  # triples or pairs
        if holds_id_tuples and len(changed_ids):
            return None
        row_ids = torch.cat([changed_ids, torch.arange(len(base_tensor), len(tensor))])
        remaining_bytes -= len(row_ids) * tensor[:1].nbytes
        if remaining_bytes < 0:
            return None
        delta[_ROW_IDS_PREFIX + key] = row_ids
        delta[key] = tensor[row_ids]
    return delta


def _find_changed_rows(old: Tensor, new: Tensor) -> Tensor:
    """Returns the sorted ids of the rows whose bits differ between two contiguous tensors of one shape and dtype."""
    if not old.numel():
        return torch.empty(0, dtype=torch.int64)
    old_bits = _view_as_unsigned(old)
    new_bits = _view_as_unsigned(new)
    rows_per_chunk = max(_budgets.MAX_CHUNK_EDGES // old_bits.shape[1], 1)

    def compare_chunk(start: int) -> np.ndarray:
        chunk = slice(start, start + rows_per_chunk)
        is_different = old_bits[chunk] != new_bits[chunk]
        # Most chunks are equal, and reducing a whole array is much faster than reducing each row.
        return start + np.flatnonzero(is_different.any(1) if is_different.any() else [])

    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        changed_ids = list(executor.map(compare_chunk, range(0, len(old), rows_per_chunk)))
    return torch.from_numpy(np.concatenate(changed_ids))


def _view_as_unsigned(tensor: Tensor) -> np.ndarray:
    """Returns `[rows, elements]` unsigned integers of the same width, so that NaN equals NaN and -0.0 is not 0.0."""
    return tensor.view(len(tensor), -1).view(torch.uint8).numpy().view(f"u{tensor.itemsize}")


def get_row_ids(delta: Tensors, key: str) -> Tensor | None:
    """Returns the ids of the rows in `delta[key]`, or None if that is a whole tensor."""
    return delta.get(_ROW_IDS_PREFIX + key)


def apply_tensor_delta(base: Tensors, delta: Tensors) -> Tensors:
    """Returns the tensors that `delta` was computed from. `base` is not modified."""
    tensors = {}
    for key, rows in delta.items():
        if key.startswith(_ROW_IDS_PREFIX):
            continue
        row_ids = get_row_ids(delta, key)
        if row_ids is None:
            tensors[key] = rows
        elif len(row_ids) == 0:
            tensors[key] = base[key]
        else:
            num_rows = max(len(base[key]), int(row_ids[-1]) + 1)
            tensors[key] = copy_with_rows(base[key], num_rows, row_ids)
            tensors[key][row_ids] = rows
    return tensors


def add_padding(tensors: Tensors) -> Tensors:
    """Adds a uint8 tensor, which safetensors writes last, so that a mapping of any other tensor can grow over it."""
    num_bytes = int(_MAX_DELTA_FRACTION * max(tensor.nbytes for tensor in tensors.values()))
    return tensors | {PADDING_KEY: torch.zeros(num_bytes, dtype=torch.uint8)}


def compute_name_delta(base: Names, current: Names) -> Names | None:
    """Returns the names that were appended to each list, or None if a list has changed in any other way.

    A list of values is a set of `(entity, attribute, value)` rows, so its order does not matter.
    """
    delta = {}
    for key in current | base:
        base_names = base.get(key, [])
        names = current.get(key, [])
        if names[: len(base_names)] == base_names:
            delta[key] = names[len(base_names) :]
            continue
        if not key.endswith("values"):
            return None
        base_rows = _collect_value_rows(base_names)
        rows = _collect_value_rows(names)
        if not base_rows <= rows:
            return None
        delta[key] = list(chain.from_iterable(sorted(rows - base_rows)))
    return delta


def _collect_value_rows(fields: list[str]) -> set[tuple[str, ...]]:
    return set(zip(fields[::3], fields[1::3], fields[2::3], strict=True))


def apply_name_delta(base: Names, delta: Names) -> Names:
    return {key: base.get(key, []) + appended_names for key, appended_names in delta.items()}
