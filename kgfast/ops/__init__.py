"""The differentiable ops. Each checks its arguments, then runs a native kernel or its reference implementation."""

from kgfast.ops.edge_scores import edge_scores
from kgfast.ops.info_nce import info_nce
from kgfast.ops.neighbor_aggregate import neighbor_aggregate
from kgfast.ops.neighbor_attention import neighbor_attention
from kgfast.ops.segment_softmax import segment_softmax

__all__ = ["edge_scores", "info_nce", "neighbor_aggregate", "neighbor_attention", "segment_softmax"]
