"""Baseline implementations of a weighted sum over each node's neighbours.

Their index tensors are built before the timing starts, as kgfast's `Graph` is.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch_geometric.utils import scatter

from speed.graphs import Edges

# Maps `weight` [edges, heads] and `value` [nodes, heads, head_width] to [nodes, heads, head_width].
WeightedSum = Callable[[Tensor, Tensor], Tensor]


class _CSRMatrix(torch.autograd.Function):
    """Builds a CSR matrix that is differentiable in `values`. The backward of torch's constructor makes it dense."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, ptr: Tensor, column: Tensor, size: tuple[int, int]) -> Tensor:
        return torch.sparse_csr_tensor(ptr, column, values, size, check_invariants=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad.values(), None, None, None


def build_multi_head_csr(edges: Edges, num_heads: int) -> tuple[Tensor, Tensor]:
    """Returns the structure of a CSR matrix that has one copy of the graph per head.

    Row `head * num_nodes + target` has an entry in column `source * num_heads + head` for each edge. The columns thus
    index a `[nodes, heads, head_width]` tensor whose first two dimensions are flattened.

    Returns:
        `ptr` of shape `[heads * nodes + 1]`, and `column` of shape `[heads * edges]`.
    """
    head = torch.arange(num_heads, device=edges.device)[:, None]
    # The entries of each head start `len(edges)` after those of the previous head.
    row_starts = (edges.ptr[:-1] + len(edges) * head).flatten()
    num_entries = edges.ptr[-1:] * num_heads
    column = (edges.index[0] * num_heads + head).flatten()
    return torch.cat([row_starts, num_entries]), column


def build_weighted_sums(edges: Edges, num_heads: int, include_slow: bool) -> dict[str, WeightedSum]:
    """Returns the weighted sum of each baseline, by name. `include_slow` adds `index_add_`."""
    source, target = edges.index
    num_nodes = edges.num_nodes
    ptr, column = build_multi_head_csr(edges, num_heads)
    matrix_size = (num_heads * num_nodes, num_heads * num_nodes)

    def sum_with_scatter(weight: Tensor, value: Tensor) -> Tensor:
        return scatter(weight[..., None] * value.index_select(0, source), target, dim=0, dim_size=num_nodes)

    def sum_with_index_add(weight: Tensor, value: Tensor) -> Tensor:
        return torch.zeros_like(value).index_add_(0, target, weight[..., None] * value.index_select(0, source))

    def sum_with_embedding_bag(weight: Tensor, value: Tensor) -> Tensor:
        output = embedding_bag(
            column,
            value.flatten(0, 1),
            ptr,
            mode="sum",
            per_sample_weights=weight.T.flatten(),
            include_last_offset=True,
        )
        return output.unflatten(0, (num_heads, -1)).transpose(0, 1)

    def sum_with_sparse_mm(weight: Tensor, value: Tensor) -> Tensor:
        matrix = _CSRMatrix.apply(weight.T.flatten(), ptr, column, matrix_size)
        output = torch.sparse.mm(matrix, value.flatten(0, 1), "sum")
        return output.unflatten(0, (num_heads, -1)).transpose(0, 1)

    sums = {"PyG": sum_with_scatter, "embedding_bag": sum_with_embedding_bag, "torch.sparse": sum_with_sparse_mm}
    if include_slow:
        sums["eager torch"] = sum_with_index_add
    return sums


def count_aggregation_bytes(edges: Edges, value: Tensor) -> tuple[int, int]:
    """Returns the minimum memory traffic of a weighted sum: of forward, and of forward plus backward."""
    # Read a row and an int32 index per edge, and write a row per node.
    forward_bytes = len(edges) * (value[0].nbytes + 4) + value.nbytes
    # The same along the reversed edges, and read each node's own row.
    backward_bytes = forward_bytes + value.nbytes
    return forward_bytes, forward_bytes + backward_bytes


def compile_baseline(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    return torch.compile(function, dynamic=False)
