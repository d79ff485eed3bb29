"""Approximate nearest-neighbor search with an inverted file (IVF) index.

k-means partitions the keys into *inverted lists*, and a query probes only the lists with the nearest centroids.
All queries that probe one list are scored against it in one matrix product.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from kgfast import _budgets, _native
from kgfast._index_ops import compute_segment_means

_MAX_EXACT_PAIRS_PER_ENTITY = (
    10_000  # exact search is used up to this many pairs per entity, which is 20,000 entities per side
)
_MIN_LIST_SIZE = 128  # lower limit on the target number of keys per inverted list
_MAX_LIST_SIZE_RATIO = 4  # a list is split if it exceeds this multiple of the target
_NUM_PROBES = 32
_KMEANS_ITERATIONS = 4
_KMEANS_SAMPLES_PER_LIST = 32
_MIN_CHUNK_ROWS = 64


def is_index_faster(num_queries: int, num_keys: int, top: int) -> bool:
    """Returns whether an index is expected to find `top` neighbors faster than exact search."""
    return num_queries * num_keys > _MAX_EXACT_PAIRS_PER_ENTITY * (num_queries + num_keys) * max(top / _NUM_PROBES, 1)


def _search_exact(queries: Tensor, keys: Tensor, top: int) -> Tensor:
    """Returns `[len(queries), min(top, len(keys))]`: the indices of the keys with the highest dot products."""
    chunks = queries.split(max(_budgets.MAX_TILE_ELEMENTS // len(keys), _MIN_CHUNK_ROWS))
    return torch.cat([(chunk @ keys.T).topk(min(top, len(keys))).indices for chunk in chunks])


def _compute_centroids(keys: Tensor, inverted_lists: list[Tensor]) -> Tensor:
    list_sizes = torch.tensor([len(inverted_list) for inverted_list in inverted_lists])
    return normalize(compute_segment_means(keys, torch.cat(inverted_lists), list_sizes))


def _assign_to_lists(keys: Tensor, centroids: Tensor) -> list[Tensor]:
    """Returns the indices of the `keys` that are nearest to each centroid, omitting empty lists."""
    assignment = _search_exact(keys, centroids, 1)[:, 0]
    inverted_lists = assignment.argsort(stable=True).split(assignment.bincount().tolist())
    return [inverted_list for inverted_list in inverted_lists if len(inverted_list)]


def _build_inverted_lists(keys: Tensor) -> list[Tensor]:
    """Partitions the indices of `keys` into non-empty lists of bounded size."""
    # Lists grow with the square root of the key count, or selecting lists would cost more than scanning them.
    target_size = max(_MIN_LIST_SIZE, math.isqrt(len(keys)) // 4)
    num_lists = math.ceil(len(keys) / target_size)

    # Run k-means on a random sample, whose first rows are the initial centroids.
    permutation = torch.randperm(len(keys), generator=torch.Generator().manual_seed(0))
    sample = keys[permutation[: _KMEANS_SAMPLES_PER_LIST * num_lists]]
    sample_lists = list(torch.arange(num_lists).split(1))
    for _ in range(_KMEANS_ITERATIONS):
        sample_lists = _assign_to_lists(sample, _compute_centroids(sample, sample_lists))

    # Near-identical keys all get one centroid. Splitting their list bounds the work per query.
    max_size = _MAX_LIST_SIZE_RATIO * target_size
    inverted_lists: list[Tensor] = []
    for inverted_list in _assign_to_lists(keys, _compute_centroids(sample, sample_lists)):
        inverted_lists += inverted_list.tensor_split(math.ceil(len(inverted_list) / max_size))
    return inverted_lists


def _search_index(queries: Tensor, keys: Tensor, top: int) -> Tensor:
    """Approximates `_search_exact`."""
    top = min(top, len(keys))
    inverted_lists = _build_inverted_lists(keys)
    # [queries, probes]. No list is empty, so `top` probes always give `top` keys.
    probes = _search_exact(queries, _compute_centroids(keys, inverted_lists), max(_NUM_PROBES, top))

    # Each query's results so far, in descending order of score.
    best_scores = queries.new_full((len(queries), top), -torch.inf)
    best_keys = torch.zeros(len(queries), top, dtype=torch.int64)

    def scan_list(inverted_list: Tensor, query_index: Tensor) -> None:
        scores = queries.index_select(0, query_index) @ keys.index_select(0, inverted_list).T
        # Only the queries for which the list beats their worst result need a merge.
        improved = (scores.amax(1) > best_scores[query_index, -1]).nonzero()[:, 0]
        query_index = query_index[improved]
        best_scores[query_index], column = torch.cat([best_scores[query_index], scores[improved]], 1).topk(top)
        # Columns below `top` are previous results, and the others are positions in the list, offset by `top`.
        # Multiplying by the mask keeps both lookups in bounds.
        is_new = column >= top
        previous_keys = best_keys[query_index].gather(1, column * ~is_new)
        new_keys = inverted_list[(column - top) * is_new]
        best_keys[query_index] = torch.where(is_new, new_keys, previous_keys)

    # Scan every query's nearest list first. Most other lists then improve nothing, and skip the merge.
    for stage_probes in (probes[:, :1], probes[:, 1:]):
        # Invert the table of lists by query into the queries of each list.
        list_index = stage_probes.flatten()
        query_counts = list_index.bincount(minlength=len(inverted_lists)).tolist()
        queries_by_list = (list_index.argsort() // stage_probes.shape[1]).split(query_counts)
        for inverted_list, query_index in zip(inverted_lists, queries_by_list, strict=True):
            for chunk in query_index.split(_budgets.MAX_CHUNK_ROWS):
                scan_list(inverted_list, chunk)
    return best_keys


def _flatten_results(key_index: Tensor) -> Tensor:
    """Converts `[queries, top]` key indices to `[queries * top, 2]` rows of `(query index, key index)`."""
    query_index = torch.arange(len(key_index))[:, None].expand_as(key_index)
    return torch.stack([query_index, key_index], 2).flatten(0, 1)


def find_nearest_pairs(left: Tensor, right: Tensor, top: int) -> Tensor:
    """Pairs each unit vector of `left` and `right` with its `top` nearest vectors on the other side.

    Returns `[P, 2]` rows of `(left index, right index)`. A pair that is found from both sides occurs twice.
    """
    search = _search_exact
    if is_index_faster(len(left), len(right), top):
        search = _search_index
        dtype = torch.bfloat16 if _native.has_bfloat16_products(left.device) else left.dtype
        left = left.to(dtype)
        right = right.to(dtype)
    left_to_right = _flatten_results(search(left, right, top))
    right_to_left = _flatten_results(search(right, left, top))
    return torch.cat([left_to_right, right_to_left.flip(1)])
