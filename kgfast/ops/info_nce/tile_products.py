"""The matrix products of a contrastive loss with shared keys, for a tile of its rows at a time."""

from typing import Any

import torch
from torch import Tensor

from kgfast import _budgets, _native

_EFFICIENT_TILE_ROWS = 512  # a product with this many rows is efficient at any width
_MAX_TILE_ROWS = 1 << 15  # so that the sum of a tile's column cannot overflow float16
_MAX_SPARSE_DENSITY = 0.5  # the sparse kernels have about two thirds of the dense throughput, and must pack operands
_MIN_SPARSE_WIDTH = 128  # with fewer channels, packing the tile costs more than skipping zeros saves


class TileProducts:
    """The products of `query` `[B, D]` and `keys` `[K, D]`, and their gradients.

    A tile is `[rows, K]`, padded to a multiple of `TILE_ALIGNMENT` columns.
    """

    def __init__(self, query: Tensor, keys: Tensor) -> None:
        self.dtype = _native.get_matmul_dtype(query)
        self._cast_query = _native.pad_for_tensor_cores(query.to(self.dtype))
        self._keys = _native.pad_for_tensor_cores(keys.to(self.dtype))
        self.query = query.float()

    def get_rows_per_tile(self) -> int:
        """Returns a multiple of 16. A tile fits the memory budget, or else is at most twice the size of the keys."""
        max_elements = _budgets.MAX_TILE_ELEMENTS * _budgets.get_device_scale(self.query.device)
        row_count = max(max_elements // max(len(self._keys), 1), self._get_min_efficient_rows())
        return min(max(row_count // 16 * 16, 16), _MAX_TILE_ROWS)

    def _get_min_efficient_rows(self) -> int:
        return min(2 * self.query.shape[1], _EFFICIENT_TILE_ROWS)

    def fill_tile(self, tile: Tensor, rows: slice) -> None:
        """Writes `query[rows] @ keys.T` to `tile`."""
        torch.mm(self._cast_query[rows], self._keys.T, out=tile[:, : len(self._keys)])

    def backpropagate_tile(
        self, tile: Tensor, rows: slice, scale: Tensor, grad_query: Tensor | None, grad_keys: Tensor | None
    ) -> None:
        """Writes `grad_query` `[rows, D]` and adds to `grad_keys`. `scale * tile` is the products' gradient."""
        tile = tile[:, : len(self._keys)]
        if grad_query is not None:
            torch.mul((tile @ self._keys)[:, : grad_query.shape[1]], scale, out=grad_query)
        if grad_keys is not None:
            add_product(grad_keys, tile.T, self.query[rows] * scale)


class _SparseTileProducts(TileProducts):
    """Skips the zeros of the query, and gives them a gradient of zero."""

    def _get_min_efficient_rows(self) -> int:
        return 2 * self.query.shape[1]  # each tile packs all the keys again

    def _get_operand_fields(self, rows: slice) -> dict[str, Any]:
        query = self.query[rows]
        return {"query": query, "keys": self._keys, "rows": len(query), "width": query.shape[1]}

    def fill_tile(self, tile: Tensor, rows: slice) -> None:
        _native.launch_kernel("sparse_logits", tile.device, {"tile": tile}, **self._get_operand_fields(rows))

    def backpropagate_tile(
        self, tile: Tensor, rows: slice, scale: Tensor, grad_query: Tensor | None, grad_keys: Tensor | None
    ) -> None:
        if grad_query is not None or grad_keys is not None:
            grads = {"grad_query": grad_query, "grad_keys": grad_keys}
            _native.launch_kernel(
                "sparse_grads", tile.device, grads, tile=tile, scale=scale, **self._get_operand_fields(rows)
            )


def create_tile_products(query: Tensor, keys: Tensor, may_skip_zeros: bool) -> TileProducts:
    """Chooses dense or sparse products. Sparse ones are never faster on a GPU, or in half precision."""
    is_float32_on_cpu = _native.can_run_simd_kernels(query) and _native.get_matmul_dtype(query) == torch.float32
    is_sparse_faster = (
        may_skip_zeros
        and is_float32_on_cpu
        and query.shape[1] >= _MIN_SPARSE_WIDTH
        and query.count_nonzero() <= _MAX_SPARSE_DENSITY * query.numel()
    )
    return _SparseTileProducts(query, keys) if is_sparse_faster else TileProducts(query, keys)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Computes `total += left @ right`, where only `left` may be in half precision."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
        return
    # Gradients often underflow in float16, so `right` is scaled to a maximum of 1 for the product.
    max_magnitude = right.abs().amax().clamp_min(torch.finfo(torch.float32).tiny)
    product = left @ _native.pad_for_tensor_cores((right / max_magnitude).to(left.dtype))
    total.addcmul_(product[:, : total.shape[1]], max_magnitude)
