import torch
from torch import Tensor

from kgfast.graph import Graph
from kgfast.ops.reference.segment_softmax import promote_to_float32


def edge_scores(query: Tensor, key: Tensor, graph: Graph, *, attention: Tensor | None, negative_slope: float) -> Tensor:
    source, target = graph.edge_index.unbind()
    queries = promote_to_float32(query).index_select(0, target)
    keys = promote_to_float32(key).index_select(0, source)
    if attention is None:
        return (queries * keys).sum(2)
    return (torch.nn.functional.leaky_relu(queries + keys, negative_slope) * attention).sum(2)
