"""Caches what the layers derive from an `edge_index`, such as its sorted `Graph`, for the lifetime of that tensor.

Each lookup compares the tensor with a snapshot of its indices. torch's version counter would be cheaper, but it misses
writes through NumPy, DLPack or `.data`, and writes by compiled code.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from kgfast._torch_compat import (
    assert_on_device,
    get_coo_indices,
    is_selective_checkpointing,
    is_transformed,
    suspend_selective_checkpointing,
)
from kgfast.graph import Graph, unwrap_edge_index

_Result = TypeVar("_Result")
_CACHE = WeakIdKeyDictionary()
_STALE_REPLAY_MESSAGE = "kgfast: edge_index or edge_type changed after the layer was captured in this CUDA graph"


@dataclass
class _CacheEntry:
    """The results derived from one input while its indices equal `snapshot`.

    Attributes:
        snapshot: Copies of the input's index tensors. Empty for a `Graph`, which is immutable.
        results: The results for which this is the last input, by key.
        children: The entries of the next input, for results that depend on several.
        is_captured: Whether a CUDA graph holds pointers to `snapshot` and to the results.
        retained: Captured entries that this one replaced. A replay still reads them, so they must stay allocated.
    """

    snapshot: list[Tensor]
    results: dict[Hashable, Any] = field(default_factory=dict)
    children: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    is_captured: bool = False
    retained: list["_CacheEntry"] = field(default_factory=list)


def is_capturing(device: torch.device) -> bool:
    """Returns whether work on `device` is being captured in a CUDA graph, which forbids host synchronization."""
    return device.type == "cuda" and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def get_or_convert(
    inputs: Sequence[Tensor | Graph], key: Hashable, convert: Callable[[], _Result], *, is_capturable: bool = False
) -> _Result:
    """Returns `convert()`, cached under `key` while all `inputs` are alive and unchanged.

    Comparing a CUDA tensor with its snapshot synchronizes the host. During CUDA graph capture the comparison is a
    device-side assertion instead, which every replay repeats.

    Args:
        inputs: The index tensors and graphs that the result depends on, all on one device.
        key: Every other value that the result depends on.
        convert: Computes the result, which must not reference `inputs`.
        is_capturable: Whether `convert` avoids synchronization during capture. If so, a cache miss captures the
            conversion itself. Otherwise a miss during capture raises `RuntimeError`.
    """
    if is_transformed():  # a recorded program must read its inputs, and a transform's tensors must not outlive it
        return convert()
    if is_selective_checkpointing():
        # Recomputation must dispatch the same ops as the forward pass, but it hits where the forward pass missed.
        with suspend_selective_checkpointing():
            return get_or_convert(inputs, key, convert, is_capturable=is_capturable)
    if is_capturing(inputs[0].device):
        return _get_value_during_capture(inputs, key, convert, is_capturable)
    entries = _CACHE
    for edges in inputs:
        entry = _refresh_entry(entries, edges)
        entries = entry.children
    if key not in entry.results:
        with torch.inference_mode(False):  # a later training step could not save inference tensors
            entry.results[key] = convert()
    return entry.results[key]


def _get_cache_owner(edges: Tensor | Graph) -> Tensor:
    """Returns the tensor that keys the entry. Compiled code passes a `Graph` as a list of tensors, so one is used."""
    return edges.by_target.ptr if isinstance(edges, Graph) else edges


def _get_index_tensors(edges: Tensor | Graph) -> list[Tensor]:
    """Returns the mutable tensors that define `edges`."""
    if isinstance(edges, Graph):
        return []
    layout = edges.layout
    if layout == torch.strided:
        return [unwrap_edge_index(edges)]
    if layout == torch.sparse_csr:
        return [edges.crow_indices(), edges.col_indices()]
    if layout == torch.sparse_csc:
        return [edges.ccol_indices(), edges.row_indices()]
    return [get_coo_indices(edges)]


def _refresh_entry(entries: WeakIdKeyDictionary, edges: Tensor | Graph) -> _CacheEntry:
    """Returns the entry of `edges`, after replacing it with an empty one if it is missing or stale."""
    owner = _get_cache_owner(edges)
    indices = _get_index_tensors(edges)
    previous: _CacheEntry | None = entries.get(owner)
    if previous is not None and all(map(torch.equal, indices, previous.snapshot)):
        return previous
    entry = _CacheEntry([index.clone() for index in indices])
    if previous is not None:
        entry.retained = [previous] if previous.is_captured else previous.retained
    entries[owner] = entry
    return entry


def _get_value_during_capture(
    inputs: Sequence[Tensor | Graph], key: Hashable, convert: Callable[[], _Result], is_capturable: bool
) -> _Result:
    """Looks `inputs` up without synchronizing. Stores no result: captured tensors have no values until a replay."""
    matches = _find_entries(inputs)
    if not matches or key not in matches[-1].results:
        if is_capturable:
            return convert()
        raise RuntimeError(
            "edge_index cannot be converted during CUDA graph capture, because self-loops and relations make the "
            "shapes depend on its values; before the capture, call the layer once with the same edge_index and "
            "edge_type tensors"
        )
    for edges, entry in zip(inputs, matches, strict=True):
        entry.is_captured = True
        for index, snapshot in zip(_get_index_tensors(edges), entry.snapshot, strict=True):
            assert_on_device((index == snapshot).all(), _STALE_REPLAY_MESSAGE)
    return matches[-1].results[key]


def _find_entries(inputs: Sequence[Tensor | Graph]) -> list[_CacheEntry]:
    """Returns the entry of each input, or an empty list if one is missing or was resized. Compares no values."""
    matches = []
    entries = _CACHE
    for edges in inputs:
        entry: _CacheEntry | None = entries.get(_get_cache_owner(edges))
        shapes = [index.shape for index in _get_index_tensors(edges)]
        if entry is None or shapes != [snapshot.shape for snapshot in entry.snapshot]:
            return []
        matches.append(entry)
        entries = entry.children
    return matches
