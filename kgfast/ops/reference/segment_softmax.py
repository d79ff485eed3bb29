import torch
from torch import Tensor

from kgfast._index_ops import expand_ptr


def promote_to_float32(tensor: Tensor) -> Tensor:
    """Converts half precision to float32, in which the kernels accumulate. Float64 is unchanged."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _broadcast_index(segment: Tensor, rows: Tensor) -> Tensor:
    return segment[(..., *[None] * (rows.dim() - 1))].expand_as(rows)


def scatter_sum(rows: Tensor, segment: Tensor, segment_count: int) -> Tensor:
    """Sums the `rows` `[E, ...]` of each `segment` `[E]`. ONNX export mistranslates `index_add` with duplicates."""
    return rows.new_zeros(segment_count, *rows.shape[1:]).scatter_add(0, _broadcast_index(segment, rows), rows)


def scatter_max(rows: Tensor, segment: Tensor, segment_count: int, initial: float = -torch.inf) -> Tensor:
    """Returns the maximum of `initial` and of the `rows` `[E, ...]` of each `segment` `[E]`."""
    initial_rows = rows.new_full((segment_count, *rows.shape[1:]), initial)
    return initial_rows.scatter_reduce(0, _broadcast_index(segment, rows), rows, "amax")


def scatter_softmax(scores: Tensor, segment: Tensor, segment_count: int) -> Tensor:
    """Returns the softmax of `scores` `[E, H]` over each `segment` `[E]`, or zeros if they are all -inf."""
    max_score = scatter_max(scores.detach(), segment, segment_count)
    exponentials = (scores - max_score.masked_fill(max_score == -torch.inf, 0).index_select(0, segment)).exp()
    total = scatter_sum(exponentials, segment, segment_count)
    return exponentials / total.masked_fill(total == 0, 1).index_select(0, segment)


def segment_softmax(scores: Tensor, ptr: Tensor) -> Tensor:
    segment = expand_ptr(ptr, scores.shape[0])
    return scatter_softmax(promote_to_float32(scores), segment, ptr.shape[0] - 1).to(scores.dtype)
