"""Transition functions, which map a neighbour's embedding and its relation to a message."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from kgfast._checks import FLOAT_DTYPES, check_tensor
from kgfast._index_ops import expand_ptr
from kgfast.graph import Graph, as_sorted_by_target, replace_targets_with_relations
from kgfast.nn._edges import build_unchecked_graph
from kgfast.nn._messages import Messages
from kgfast.nn._outputs import merge_heads
from kgfast.ops.edge_scores import edge_scores
from kgfast.ops.neighbor_aggregate import neighbor_aggregate

TRANSITIONS = ("identity", "translation", "projection", "tanh", "relu")
_ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu}


def check_typed_graph(graph: Graph, num_relations: int | None = None) -> None:
    """Checks that `graph` is a `Graph` with edge types, and that it has at most `num_relations` of them."""
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a kgfast.Graph (see Graph.from_edge_index), not {type(graph).__name__}")
    if graph.by_relation is None:
        raise ValueError("graph must be built with edge_type")
    if num_relations is not None and graph.num_relations > num_relations:
        raise IndexError(f"graph has {graph.num_relations} edge types, but the layer has only {num_relations}")


def get_edge_targets(graph: Graph) -> Tensor:
    """Returns `[E]` int64: the target of each edge, with the edges sorted by target."""
    return expand_ptr(graph.by_target.ptr, graph.num_edges)


class Transition(nn.Module):
    """Computes a message from a neighbour's embedding `e` and its relation `r` (Neighbor-T, equations 1 to 5).

        identity     e
        translation  e - v_r
        projection   e - (w_r . e) w_r,  where w_r has length 1
        tanh         tanh(M_r e)
        relu         ReLU(M_r e)

    Args:
        channels: The width of the embeddings.
        num_relations: The number of edge types. An inverse relation counts as a separate type.
        kind: The name of one of the five functions above.
    """

    def __init__(self, channels: int, num_relations: int, kind: str = "projection") -> None:
        super().__init__()
        if kind not in TRANSITIONS:
            raise ValueError(f"transition must be one of {', '.join(TRANSITIONS)}, not {kind!r}")
        if channels < 1 or num_relations < 1:
            raise ValueError(f"channels and num_relations must be positive, not {channels, num_relations}")
        self.channels = channels
        self.num_relations = num_relations
        self.kind = kind
        if kind in _ACTIVATIONS:
            self.weight = nn.Parameter(torch.randn(num_relations, channels, channels) / channels**0.5)
        elif kind != "identity":
            self.weight = nn.Parameter(nn.init.xavier_normal_(torch.empty(num_relations, channels)))

    @property
    def has_matrices(self) -> bool:
        return self.kind in _ACTIVATIONS

    def forward(self, x: Tensor, graph: Graph) -> Messages:
        """Computes one message for each distinct (relation, source) pair. `x` is `[num_sources, channels]`."""
        self._check_inputs(x, graph)
        # Encode each edge as `relation * stride + source`. The distinct keys are the messages, sorted by relation.
        stride = max(len(x), 1)
        edges = graph.by_target
        keys, message_index = (edges.extra.long() * stride + edges.neighbor).unique(return_inverse=True)
        source = keys % stride
        relation = keys // stride
        if self.has_matrices:
            value = _ACTIVATIONS[self.kind](self._apply_matrices(x.index_select(0, source), relation))
        else:
            # In this graph each message is a target with one edge, so the kernel's sum is the transition itself.
            message_ids = torch.arange(len(keys), device=x.device)
            size = (len(x), len(keys))
            message_graph = build_unchecked_graph(source, message_ids, size, relation, self.num_relations)
            value = self._aggregate_fused(x, message_graph, "sum")
        return Messages.from_edges(value, message_index, get_edge_targets(graph), graph.num_targets)

    def aggregate_messages(self, x: Tensor, graph: Graph, reduce: str, weight: Tensor | None = None) -> Tensor:
        """Returns `self(x, graph).aggregate(weight, reduce)`. Without matrices, that is one kernel call."""
        if self.has_matrices:
            return self(x, graph).aggregate(weight, reduce)
        self._check_inputs(x, graph)
        if weight is None:
            return self._aggregate_fused(x, graph, reduce)
        return self._aggregate_fused(x, as_sorted_by_target(graph), reduce, weight[:, None].to(x.dtype))

    def compute_offsets(self, x: Tensor, graph: Graph) -> tuple[Tensor, Tensor] | None:
        """Expresses the message of edge `e` as `x[source[e]] + scale[e] * vectors[edge_type[e]]`.

        This does not apply to a transition that `has_matrices`.

        Returns:
            `vectors` `[num_relations, channels]` and `scale` `[E]`, sorted by target. None for the identity.
        """
        self._check_inputs(x, graph)
        if self.kind == "identity":
            return None
        vectors = self.weight[: graph.num_relations]
        if self.kind == "translation":
            return vectors, x.new_full((graph.num_edges,), -1)
        vectors = normalize(vectors)
        return vectors, -edge_scores(vectors[:, None], x[:, None], replace_targets_with_relations(graph))[:, 0]

    def _check_inputs(self, x: Tensor, graph: Graph) -> None:
        check_typed_graph(graph, self.num_relations)
        check_tensor("x", x, FLOAT_DTYPES, (graph.num_sources, self.channels), device=graph.device)

    def _aggregate_fused(self, x: Tensor, graph: Graph, reduce: str, weight: Tensor | None = None) -> Tensor:
        """Computes and reduces the messages in one kernel call. This does not apply if `has_matrices`."""
        aggregate = partial(neighbor_aggregate, x[:, None], graph, weight=weight, reduce=reduce)
        if self.kind == "identity":
            return merge_heads(aggregate())
        if self.kind == "translation":
            return merge_heads(aggregate(relation=(-self.weight)[:, None], compose="add"))
        return merge_heads(aggregate(relation=normalize(self.weight)[:, None], compose="project"))

    def _apply_matrices(self, embeddings: Tensor, relation: Tensor) -> Tensor:
        """Returns `weight[relation[i]] @ embeddings[i]` for each row. `relation` must be sorted."""
        if not len(embeddings):
            return embeddings
        distinct_relations, row_counts = relation.unique_consecutive(return_counts=True)
        groups = embeddings.split(row_counts.tolist())
        matrices = self.weight.index_select(0, distinct_relations).unbind()
        return torch.cat([group @ matrix.T for group, matrix in zip(groups, matrices, strict=True)])

    def extra_repr(self) -> str:
        return f"{self.channels}, {self.num_relations}, {self.kind!r}"
