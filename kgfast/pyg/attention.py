"""Drop-ins for PyG's `GATConv`, `GATv2Conv` and `TransformerConv`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, PairTensor, Size
from torch_geometric.utils import add_self_loops, remove_self_loops

from kgfast._torch_compat import assert_size_condition, is_transformed, is_view
from kgfast.graph import Graph
from kgfast.nn._edge_cache import get_or_convert
from kgfast.nn._edges import (
    EdgeInput,
    as_edge_index,
    as_graph,
    build_unchecked_graph,
    check_size,
    count_edges,
    find_non_loop_edges,
    get_declared_size,
    is_sparse,
)
from kgfast.nn._linear_maps import apply_linear_maps, can_fuse_input_gradient, is_unmodified
from kgfast.nn._outputs import merge_heads
from kgfast.ops import edge_scores, neighbor_aggregate, neighbor_attention
from kgfast.pyg.drop_in import DropIn, as_pyg_edges, is_float_matrix

# PyG's generated `propagate` star-imports this module, where `is_sparse` would shadow PyG's function of that name.
__all__ = ["GATConv", "GATv2Conv", "TransformerConv"]

# On a CPU, with fewer elements than this in PyG's `[E, H, C]` messages, the kernels' fixed cost exceeds their gain.
MIN_FUSED_MESSAGE_ELEMENTS = 2**14


def _is_foldable(linear: Any) -> bool:
    """Returns whether `linear` only multiplies by its weight, which can then be folded into another product."""
    return is_unmodified(linear, pyg.Linear) and linear.bias is None


def _make_projector(x: Any, *linears: Any) -> Callable[[Any, Tensor], Tensor]:
    """Returns a function `project(linear, features)` that is equivalent to `linear(features)`.

    If `x` is a single tensor, the caller must project it exactly once with each of `linears`. The projections may then
    be computed here, in one autograd node.
    """
    can_fuse = isinstance(x, Tensor) and can_fuse_input_gradient(x) and len(set(linears)) == len(linears)
    can_fuse = can_fuse and all(is_unmodified(lin, pyg.Linear) and not hasattr(lin, "_hook") for lin in linears)
    if not can_fuse:
        return lambda linear, features: linear(features)
    outputs = apply_linear_maps(x, *((linear.weight, linear.bias) for linear in linears))
    output_by_linear = dict(zip(linears, outputs, strict=True))
    return lambda linear, _: output_by_linear.pop(linear)


def _unpack_features(x: Any) -> tuple[Any, Any]:
    """Returns `(x_src, x_dst)`, or `(None, None)` if `x` is neither a tensor nor a pair."""
    if isinstance(x, Tensor):
        return x, x
    return (x[0], x[1]) if isinstance(x, tuple | list) and len(x) == 2 else (None, None)


def _has_row_per_edge(edge_attr: Any, edges: Any, allowed_ndims: tuple[int, ...]) -> bool:
    """Returns whether `edge_attr` is dense, with one row per edge. PyG also accepts shapes that it can broadcast."""
    if not isinstance(edge_attr, Tensor) or is_sparse(edge_attr):
        return False
    if not isinstance(edges, Graph) and (not isinstance(edges, Tensor) or is_sparse(edges) or edges.dim() != 2):
        return False
    return edge_attr.dim() in allowed_ndims and edge_attr.numel() > 0 and edge_attr.shape[0] == count_edges(edges)


def _infer_node_counts(x: Any, edges: EdgeInput, size: Size) -> tuple[int, int] | None:
    """Returns `(num_sources, num_targets)`, or None if `x`, `edges` and `size` are for PyG to interpret or reject."""
    x_src, x_dst = _unpack_features(x)
    if not is_float_matrix(x_src) or not (x_dst is None or is_float_matrix(x_dst)):
        return None
    if size is not None and (len(size) != 2 or not all(isinstance(count, int | torch.SymInt) for count in size)):
        return None
    num_sources = x_src.shape[0]
    if x_dst is not None:
        node_counts = (num_sources, x_dst.shape[0])
    else:
        node_counts = (num_sources, size[1] if size else num_sources)
    if size is not None and (size[0], size[1]) != node_counts:
        return None
    if isinstance(edges, Graph):
        check_size("edge_index", edges.size, node_counts)
    elif type(edges) is not Tensor or is_sparse(edges):  # these carry a size, which PyG may prefer
        size_pairs = zip(get_declared_size(edges), node_counts, strict=True)
        if any(declared is not None and declared != count for declared, count in size_pairs):
            return None
        if x_dst is None and type(edges) is not Tensor:
            return None
    return node_counts


def _is_pyg_faster(edges: EdgeInput, message_width: int) -> bool:
    """Returns whether `edges` is a small eager CPU input. int32 is excluded, as PyG's gradients are wrong for it."""
    if type(edges) is not Tensor or not edges.is_cpu or edges.dtype != torch.int64 or is_sparse(edges):
        return False
    return not torch.compiler.is_compiling() and edges.shape[1] * message_width < MIN_FUSED_MESSAGE_ELEMENTS


def _copy_output_if_view(result: Any) -> Any:
    """Copies the output in the `result` of PyG's `forward` if it is a view, as it is without a bias or a residual."""
    if isinstance(result, tuple):
        return _copy_output_if_view(result[0]), *result[1:]
    needs_copy = not torch.compiler.is_compiling() and not is_transformed() and is_view(result)
    return result.clone() if needs_copy else result


class _Attention(DropIn):
    """The steps that the three attention layers have in common."""

    def _get_graph(self, x: Any, edges: Any, returns_weights: Any, size: Size = None) -> Graph | None:
        """Returns `edges` as a `Graph` with any self-loops, or None if the call must run PyG's code."""
        if self._get_fused_reduction(edges) is None or not 0 <= self.dropout <= 1:
            return None
        if _is_pyg_faster(edges, self.heads * self.out_channels):
            return None
        is_csr = is_sparse(edges)
        # PyG reorders a matrix's entries, and the returned weights and the dropout mask follow that order.
        if is_csr and (returns_weights or (self.training and self.dropout > 0) or edges.dense_dim() > 0):
            return None
        node_counts = _infer_node_counts(x, edges, size)
        if node_counts is None:
            return None
        has_self_loops = getattr(self, "add_self_loops", False)
        if has_self_loops and is_csr:  # PyG also merges duplicate entries here
            matrix = get_or_convert([edges], "loops", lambda: add_self_loops(remove_self_loops(edges.detach())[0])[0])
            return as_graph(matrix, node_counts, False)
        return as_graph(edges, node_counts, has_self_loops)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.view(x.shape[0], self.heads, self.out_channels)

    def _get_edge_weight_matrices(self, edge_attr: Tensor) -> Tensor:
        """Returns the weight of `lin_edge` as `[H, C, edge_dim]`, after initializing it if it is lazy."""
        if hasattr(self.lin_edge, "_hook"):  # PyG's lazy initializer
            self.lin_edge(edge_attr[:0])
        return self.lin_edge.weight.unflatten(0, (self.heads, self.out_channels))

    def _add_loop_edges(self, edges: EdgeInput, edge_attr: OptTensor, graph: Graph) -> tuple[Tensor, OptTensor]:
        """Returns `edge_index` and `edge_attr` in the edge order of `graph`, which is `edges` with any self-loops."""
        edge_index = as_pyg_edges(edges)
        if not self.add_self_loops:
            return edge_index, edge_attr
        non_loop_edges = find_non_loop_edges(edge_index, graph)
        # int64, because torch 2.13 computes a wrong gradient for a scatter with an int32 index.
        edge_index = edge_index.long().index_select(1, non_loop_edges)
        if edge_attr is not None:
            edge_attr = edge_attr.index_select(0, non_loop_edges)
        edge_index, edge_attr = add_self_loops(edge_index, edge_attr, self.fill_value, min(graph.size))
        if edge_attr is not None and torch.compiler.is_compiling():
            assert_size_condition(edge_attr.shape[0] == graph.num_edges)  # the compiler cannot infer this
        return edge_index, edge_attr

    def _apply_attention(
        self, value: Tensor, graph: Graph, scores: dict[str, Any], weights_dtype: torch.dtype | None
    ) -> tuple[Tensor, OptTensor, OptTensor]:
        """Computes the softmax of the scores over each target's edges, and the weighted sum of `value`.

        Dropout consumes the same random numbers as in PyG, so a seed gives the same training run.

        Args:
            value: `[num_sources, H, C]`.
            graph: The edges.
            scores: Keyword arguments for `neighbor_attention`. `query_score` and `key_score` default to zeros.
            weights_dtype: The dtype of the attention weights to return, or None if the caller does not need them.

        Returns:
            The `[num_targets, H, C]` output, and the `[E, H]` weights before and after dropout, or None for both.
        """
        uses_dropout = self.training and self.dropout > 0
        if "query_score" not in scores:
            scores["query_score"] = value.new_zeros(graph.num_targets, self.heads)
        if "key_score" not in scores:
            scores["key_score"] = value.new_zeros(graph.num_sources, self.heads)
        if weights_dtype is None:
            dropout: Tensor | float = 0.0
            if uses_dropout:  # a factor for each attention weight
                dropout = functional.dropout(value.new_ones(graph.num_edges, self.heads), self.dropout)
            return neighbor_attention(**scores, value=value, graph=graph, dropout=dropout), None, None

        # The sum is a separate op here, so that a saliency map can differentiate it by the returned weights.
        score_dtype = torch.promote_types(value.dtype, torch.float32)
        scores = {name: score.to(score_dtype) if isinstance(score, Tensor) else score for name, score in scores.items()}
        dummy_value = value.new_zeros(graph.num_sources, self.heads, 1, dtype=score_dtype)
        weights = neighbor_attention(**scores, value=dummy_value, graph=graph, return_weights=True)[1].to(weights_dtype)
        dropped_weights = functional.dropout(weights, self.dropout) if uses_dropout else weights
        return neighbor_aggregate(value, graph, weight=dropped_weights), weights, dropped_weights

    def _combine_heads(self, out: Tensor, graph: Graph, *addends: OptTensor) -> Tensor:
        """Concatenates or averages the heads of `out` `[N, H, C]`, and adds the `addends` that are not None."""
        if type(self.aggr_module) is pyg.MeanAggregation:
            out = out / graph.in_degree().clamp(min=1)[:, None, None]
        return merge_heads(out if self.concat else out.mean(1, keepdim=True), *addends)


def _compute_head_scores(x: Tensor, *attention_vectors: Tensor) -> tuple[Tensor, ...]:
    """Computes `(x * vector).sum(2)` for each of the V `attention_vectors` `[1, H, C]`, in one matrix product.

    Returns:
        `x` `[N, H, C]`, followed by V scores `[N, H]`. If the caller continues with the returned `x`, all gradients of
        `x` accumulate in one buffer.
    """
    # `weight` is `[V * H, H * C]`. Row h of each vector's block holds `vector[0, h]` in head h's columns, and zeros.
    head_mask = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)[:, :, None]
    weight = torch.cat([head_mask * vector for vector in attention_vectors]).flatten(1).to(x.dtype)
    flat_x, scores = apply_linear_maps(x.flatten(1), (None, None), (weight, None))
    return flat_x.view(x.shape), *scores.split(x.shape[1], 1)


def _promote_dtype(out: Tensor, attention: Tensor) -> Tensor:
    """Casts `out` to PyG's dtype, which under autocast results from its product with the `attention` vector."""
    return out.to(torch.promote_types(out.dtype, attention.dtype))


class GATConv(_Attention, pyg.GATConv):  # type: ignore[misc]
    """PyG's `GATConv`, on `neighbor_attention`."""

    original = pyg.GATConv

    def forward(
        self,
        x: Tensor | OptPairTensor,
        edge_index: Adj | Graph,
        edge_attr: OptTensor = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if size is None and isinstance(edge_index, Graph) and _unpack_features(x)[1] is None:
            size = edge_index.size
        is_supported = edge_attr is None or _has_row_per_edge(edge_attr, edge_index, (1, 2))
        graph = self._get_graph(x, edge_index, return_attention_weights, size) if is_supported else None
        if graph is None:
            return _copy_output_if_view(
                super().forward(x, as_pyg_edges(edge_index), edge_attr, size, return_attention_weights)
            )

        x_src, x_dst = _unpack_features(x)
        residual = None if self.res is None or x_dst is None else self.res(x_dst)
        lin_src, lin_dst = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)
        value = self._split_heads(lin_src(x_src))
        scores: dict[str, Any] = {"negative_slope": self.negative_slope}
        if isinstance(x, Tensor) and self.lin is not None:
            value, scores["key_score"], scores["query_score"] = _compute_head_scores(value, self.att_src, self.att_dst)
        else:
            value, scores["key_score"] = _compute_head_scores(value, self.att_src)
            if x_dst is not None:
                _, scores["query_score"] = _compute_head_scores(self._split_heads(lin_dst(x_dst)), self.att_dst)

        edge_attr = None if self.lin_edge is None else edge_attr
        if edge_attr is not None or return_attention_weights:
            edge_index, edge_attr = self._add_loop_edges(edge_index, edge_attr, graph)
        if edge_attr is not None:
            scores["edge_score"] = self._score_edge_attributes(edge_attr)

        weights_dtype = self.att_src.dtype if return_attention_weights else None
        out, _, weights = self._apply_attention(value, graph, scores, weights_dtype)
        out = self._combine_heads(_promote_dtype(out, self.att_src), graph, residual, self.bias)
        return (out, (edge_index, weights)) if return_attention_weights else out

    def _score_edge_attributes(self, edge_attr: Tensor) -> Tensor:
        """Returns `[E, H]`: the dot product of `att_edge` with each head of `lin_edge(edge_attr)`."""
        edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
        if not _is_foldable(self.lin_edge):
            return _compute_head_scores(self._split_heads(self.lin_edge(edge_attr)), self.att_edge)[1]
        folded_weight = (self.att_edge[0, :, :, None] * self._get_edge_weight_matrices(edge_attr)).sum(1)
        return functional.linear(edge_attr, folded_weight)


class GATv2Conv(_Attention, pyg.GATv2Conv):  # type: ignore[misc]
    """PyG's `GATv2Conv`, on `edge_scores` and `neighbor_attention`."""

    original = pyg.GATv2Conv

    def forward(
        self,
        x: Tensor | PairTensor,
        edge_index: Adj | Graph,
        edge_attr: OptTensor = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        x_src, x_dst = _unpack_features(x)
        # `edge_attr` is added before the LeakyReLU, so it needs an `[E, H, C]` tensor and gains nothing from fusion.
        is_supported = x_dst is not None and edge_attr is None
        graph = self._get_graph(x, edge_index, return_attention_weights) if is_supported else None
        if graph is None:
            return _copy_output_if_view(
                super().forward(x, as_pyg_edges(edge_index), edge_attr, return_attention_weights)
            )

        residual = None if self.res is None else self.res(x_dst)
        project = _make_projector(x, self.lin_l, self.lin_r)
        value = self._split_heads(project(self.lin_l, x_src))
        query = value if self.share_weights and isinstance(x, Tensor) else self._split_heads(project(self.lin_r, x_dst))
        logits = edge_scores(query, value, graph, attention=self.att[0], negative_slope=self.negative_slope)
        del query
        weights_dtype = self.att.dtype if return_attention_weights else None
        out, _, weights = self._apply_attention(value, graph, {"edge_bias": logits}, weights_dtype)
        out = self._combine_heads(_promote_dtype(out, self.att), graph, residual, self.bias)
        if not return_attention_weights:
            return out
        return (out, (self._add_loop_edges(edge_index, None, graph)[0], weights))


class TransformerConv(_Attention, pyg.TransformerConv):  # type: ignore[misc]
    """PyG's `TransformerConv`, on `edge_scores` and `neighbor_attention`."""

    original = pyg.TransformerConv

    def forward(
        self,
        x: Tensor | PairTensor,
        edge_index: Adj | Graph,
        edge_attr: OptTensor = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        returns_weights = isinstance(return_attention_weights, bool)  # PyG returns them for False too
        x_src, x_dst = _unpack_features(x)
        is_supported = x_dst is not None and self._supports_edge_attr(edge_attr, edge_index)
        graph = self._get_graph(x, edge_index, returns_weights) if is_supported else None
        if graph is None:
            return _copy_output_if_view(
                super().forward(x, as_pyg_edges(edge_index), edge_attr, return_attention_weights)
            )

        skip_linears = [self.lin_skip] if self.root_weight else []
        project = _make_projector(x, self.lin_query, self.lin_key, self.lin_value, *skip_linears)
        query = self._split_heads(project(self.lin_query, x_dst))
        logits = edge_scores(query, self._split_heads(project(self.lin_key, x_src)), graph)
        value = self._split_heads(project(self.lin_value, x_src))
        if edge_attr is not None:
            # PyG adds `W e` to the key and the value of an edge with attributes `e`. To avoid that `[E, H, C]` tensor,
            # W is applied to the targets: `q . W e = (W^T q) . e` here, and `sum(a W e) = W sum(a e)` below.
            edge_matrices = self._get_edge_weight_matrices(edge_attr)
            edge_graph = _get_edge_to_target_graph(edge_index, graph)
            edge_features = edge_attr.to(query.dtype)[:, None]  # `[E, 1, edge_dim]`, shared by all heads
            head_queries = torch.einsum("nhc,hcd->hnd", query, edge_matrices)
            logits = logits + torch.cat(
                [edge_scores(head_query[:, None], edge_features, edge_graph) for head_query in head_queries], 1
            )
        del query
        logits = logits / math.sqrt(self.out_channels)

        weights_dtype = value.dtype if returns_weights or edge_attr is not None else None
        out, weights, dropped_weights = self._apply_attention(value, graph, {"edge_bias": logits}, weights_dtype)
        if edge_attr is not None and dropped_weights is not None:
            head_sums = [
                neighbor_aggregate(edge_features, edge_graph, weight=head_weights)
                for head_weights in dropped_weights.split(1, 1)
            ]
            out = out + torch.einsum("nhd,hcd->nhc", torch.cat(head_sums, 1), edge_matrices)
        del value, logits  # without gradients, this frees their memory for the steps below

        skip = project(self.lin_skip, x_dst) if self.root_weight else None
        out = self._combine_heads(out, graph, skip if self.lin_beta is None else None)
        if skip is not None and self.lin_beta is not None:
            gate = self.lin_beta(torch.cat([out, skip, out - skip], 1)).sigmoid()
            out = gate * skip + (1 - gate) * out
        return (out, (as_pyg_edges(edge_index), weights)) if returns_weights else out

    def _supports_edge_attr(self, edge_attr: OptTensor, edges: Adj | Graph) -> bool:
        """Returns whether the fused path supports `edge_attr`: it is absent, or `lin_edge` can be folded."""
        if edge_attr is None or self.lin_edge is None:
            return edge_attr is None and self.lin_edge is None
        return _has_row_per_edge(edge_attr, edges, (2,)) and is_float_matrix(edge_attr) and _is_foldable(self.lin_edge)


def _get_edge_to_target_graph(edges: EdgeInput, graph: Graph) -> Graph:
    """Returns a graph in which source `e` is edge `e` of `edges` and points to its target. `graph` is the cache key."""

    def build_edge_graph() -> Graph:
        edge_ids = torch.arange(graph.num_edges, device=graph.device)
        return build_unchecked_graph(edge_ids, as_edge_index(edges)[1], (graph.num_edges, graph.num_targets))

    if torch.compiler.is_compiling():
        return build_edge_graph()
    return get_or_convert([graph], "edges to targets", build_edge_graph, is_capturable=True)
