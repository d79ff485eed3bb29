"""Sparse feature matrices with a row for each entity or text, and similarity search between their rows."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from sparse_dot_topn import sp_matmul_topn
from torch import Tensor

from kgfast import _budgets
from kgfast._index_ops import split_by_cost

CsrMatrix = Any  # a `scipy.sparse.csr_matrix` of float32; SciPy has no type annotations


def build_csr_matrix(row: Any, column: Any, values: Any, shape: tuple[int, int]) -> CsrMatrix:
    """Builds a matrix from array-like coordinates and values. Entries with equal coordinates are summed."""
    coordinates = (np.asarray(row, np.int64), np.asarray(column, np.int64))
    matrix = scipy.sparse.csr_matrix((np.asarray(values, np.float32), coordinates), shape)
    matrix.eliminate_zeros()
    return matrix


def count_row_entries(matrix: CsrMatrix) -> Tensor:
    return torch.from_numpy(np.diff(matrix.indptr))


def scale_rows(matrix: CsrMatrix, factors: Any) -> CsrMatrix:
    """Returns a copy with row `i` multiplied by `factors[i]`."""
    result = matrix.copy()
    result.data *= np.repeat(np.asarray(factors, np.float32), np.diff(matrix.indptr))
    result.eliminate_zeros()
    return result


def normalize_rows(matrix: CsrMatrix, smoothing: float = 1e-12) -> CsrMatrix:
    """Divides each row by `sqrt(squared norm + smoothing)`, so a row with a small norm stays shorter than 1."""
    squared_norms = _sum_rows(matrix.multiply(matrix))
    return scale_rows(matrix, (squared_norms + smoothing) ** -0.5)


def _sum_rows(matrix: CsrMatrix) -> Any:
    return np.asarray(matrix.sum(1)).ravel()


def compute_dot_products(left: CsrMatrix, right: CsrMatrix, pairs: Tensor) -> Tensor:
    """Returns `[len(pairs)]`: the dot product of `left[i]` and `right[j]` for each pair `(i, j)`."""
    # Indexing copies the rows, so chunks are limited by the number of entries in those.
    entry_counts = 1 + count_row_entries(left)[pairs[:, 0]] + count_row_entries(right)[pairs[:, 1]]
    products = [np.zeros(0)]
    for chunk in split_by_cost(entry_counts, _budgets.MAX_TILE_ELEMENTS):
        left_index, right_index = pairs[chunk].numpy().T
        products.append(_sum_rows(left[left_index].multiply(right[right_index])))
    return torch.from_numpy(np.concatenate(products)).float()


def find_similar_rows(left: CsrMatrix, right: CsrMatrix, top: int, max_products_per_row: int) -> Tensor:
    """Pairs each row of `left` and `right` with the `top` rows of the other that have the highest dot products.

    Only the rarest columns are used: as many as need `max_products_per_row` multiplications per row on average.
    Returns `[P, 2]` rows of `(left index, right index)`. A pair that is found from both sides occurs twice.
    """
    # A column costs one multiplication for each pair of a left and a right row that both have it.
    num_columns = left.shape[1]
    column_costs = np.bincount(left.indices, minlength=num_columns) * np.bincount(right.indices, minlength=num_columns)

    # Find the cost at which the cheapest columns exceed the budget. Columns of equal cost are kept or dropped together.
    budget = max_products_per_row * (left.shape[0] + right.shape[0])
    sorted_costs = np.sort(column_costs)
    costs_over_budget = sorted_costs[sorted_costs.cumsum() > budget]
    cost_limit = costs_over_budget[0] if len(costs_over_budget) else np.inf
    kept_columns = np.flatnonzero((column_costs > 0) & (column_costs < cost_limit))
    if not len(kept_columns):
        return torch.empty(0, 2, dtype=torch.int64)

    left = left[:, kept_columns]
    right = right[:, kept_columns]
    left_to_right = sp_matmul_topn(left, right.T.tocsr(), top).tocoo()
    right_to_left = sp_matmul_topn(right, left.T.tocsr(), top).tocoo()
    left_index = np.append(left_to_right.row, right_to_left.col)
    right_index = np.append(left_to_right.col, right_to_left.row)
    return torch.from_numpy(np.stack([left_index, right_index], 1)).long()
