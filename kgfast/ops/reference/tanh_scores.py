from torch import Tensor

from kgfast._index_ops import expand_ptr
from kgfast.graph import Graph
from kgfast.ops.reference.segment_softmax import promote_to_float32


def compute_tanh_scores(
    query: Tensor, key: Tensor, attention: Tensor, graph: Graph, relation: Tensor | None, weight: Tensor | None
) -> Tensor:
    edges = graph.by_target
    target = expand_ptr(edges.ptr, graph.num_edges)
    hidden = promote_to_float32(key).index_select(0, edges.neighbor) + query.index_select(0, target)
    if relation is not None and weight is not None:
        hidden = hidden + weight[:, None] * relation.index_select(0, edges.extra)
    return (hidden.tanh() * attention).sum(1)
