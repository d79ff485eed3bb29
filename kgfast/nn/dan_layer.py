"""One layer of decentralized attention, with the interface of PyG's `GATConv`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from kgfast._checks import FLOAT_DTYPES, check_tensor, suppress_tracer_warnings
from kgfast._torch_compat import is_transformed
from kgfast.graph import Graph
from kgfast.nn._edges import (
    FILL_REDUCTIONS,
    EdgeInput,
    OptionalSize,
    add_loop_attributes,
    as_graph,
    check_size,
    count_edges,
    get_declared_size,
    get_stored_attributes,
    is_sparse,
)
from kgfast.nn._lazy import Projection, check_input, make_projection
from kgfast.nn._linear_maps import apply_linear_maps, can_fuse_input_gradient, is_unmodified
from kgfast.nn._message_passing import MessagePassing
from kgfast.nn._outputs import merge_heads
from kgfast.nn.pooling import compute_neighbor_mean
from kgfast.ops.neighbor_aggregate import neighbor_aggregate
from kgfast.ops.neighbor_attention import neighbor_attention

_FUSED_AGGREGATIONS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "max"}


class DANLayer(MessagePassing):
    """Decentralized attention (decentRL, equations 3 to 5), with the interface of PyG's `GATConv`.

        a_ij  = softmax_j(LeakyReLU(att_dst . W1 q_i + att_src . W2 x_j))
        out_i = sum_j a_ij W x_j

    Given `x = (x_src, x_dst)`, the paper's `(d[k-2], d[k-1])`, the query `q_i` is `x_dst[i]`. Given a single `x`, it is
    the mean of i's neighbours, so that `out[i]` does not depend on `x[i]` unless i has an edge to itself.
    `W`, `W1` and `W2` are `lin_src`, `lin_dst` and `lin_key`. Only `W` costs a full matrix product.

    With `bounded`, the scores are those of the authors' code. `W1` and `W2` have one row for each head, and the edge
    weights `w_ij` are small, so that attention stays close to a mean and cannot overfit a few known pairs.

        a_ij  = softmax_j(LeakyReLU(w_ij (tanh(W1 q_i + b1) + tanh(W2 x_j + b2))))

    Args:
        in_channels: The input width, or `(source, target)` widths. -1 infers it from the first input.
        out_channels: The width of each head.
        heads: The number of attention heads.
        concat: Concatenate the heads instead of averaging them.
        negative_slope: The negative slope of the LeakyReLU.
        dropout: The probability that an attention weight is zeroed in training.
        add_self_loops: Make each node its own neighbour (the paper's centRL). Unlike in `GATConv`, off by default.
        edge_dim: The width of `edge_attr`, which then contributes to the scores.
        fill_value: The added loops' `edge_attr`: a number, a tensor, or "mean", "add", "min", "max" or "mul".
        bias: Add a learned vector to the output.
        residual: Add a linear map of the query `q_i` to the output.
        bounded: Use the bounded scores. `dropout` then acts on their two terms, and `bias` is added to each `W x_j`.
        aggr: The reduction over j: "add", "mean" or "max". Any other PyG aggregation, by name or as a
            module, needs PyG and an `[E, heads * out_channels]` tensor.
        aggr_kwargs: Keyword arguments for the constructor of a PyG aggregation.
        flow: With `"target_to_source"`, messages go from row 1 of `edge_index` to row 0. They still carry `x_src`.
    """

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = False,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        residual: bool = False,
        *,
        bounded: bool = False,
        aggr: Any = "add",
        aggr_kwargs: dict[str, Any] | None = None,
        flow: str = "source_to_target",
    ) -> None:
        super().__init__()
        if heads < 1 or out_channels < 1:
            raise ValueError(f"heads and out_channels must be positive, not {heads} and {out_channels}")
        widths = in_channels if isinstance(in_channels, tuple | list) else (in_channels, in_channels)
        if len(widths) != 2 or not all(width > 0 or width == -1 for width in widths):
            raise ValueError(f"in_channels must be positive or -1, or a pair of such widths, not {in_channels}")
        if edge_dim is not None and edge_dim < 1 and edge_dim != -1:
            raise ValueError(f"edge_dim must be positive, -1 or None, not {edge_dim}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be between 0 and 1, not {dropout}")
        if isinstance(fill_value, str) and fill_value not in FILL_REDUCTIONS:
            raise ValueError(f"fill_value must be a number, a tensor or in {list(FILL_REDUCTIONS)}, not {fill_value!r}")
        if flow not in ("source_to_target", "target_to_source"):
            raise ValueError(f"flow must be 'source_to_target' or 'target_to_source', not {flow!r}")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.heads = heads
        self.concat = concat
        self.negative_slope = negative_slope
        self.dropout = dropout
        self.add_self_loops = add_self_loops
        self.edge_dim = edge_dim
        self.fill_value = fill_value
        self.residual = residual
        self.bounded = bounded
        self.aggr = aggr if isinstance(aggr, str) else str(aggr)
        self.flow = flow

        source_width, target_width = widths
        value_width = heads * out_channels
        key_width = heads if bounded else value_width
        output_width = value_width if concat else out_channels
        self.lin_src = make_projection(source_width, value_width, bias=bias and bounded)
        self.lin_key = make_projection(source_width, key_width, bias=bounded)
        self.lin_dst = make_projection(target_width, key_width, bias=bounded)
        self.lin_edge = None if edge_dim is None else make_projection(edge_dim, value_width)
        self.res = make_projection(target_width, output_width) if residual else None
        self.att_src = None if bounded else nn.Parameter(torch.empty(1, heads, out_channels))
        self.att_dst = None if bounded else nn.Parameter(torch.empty(1, heads, out_channels))
        self.att_edge = None if edge_dim is None else nn.Parameter(torch.empty(1, heads, out_channels))
        self.bias = nn.Parameter(torch.empty(output_width)) if bias and not bounded else None
        self.aggr_module = None if self.aggr in _FUSED_AGGREGATIONS else _resolve_pyg_aggregation(aggr, aggr_kwargs)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for module in (self.lin_src, self.lin_key, self.lin_dst, self.lin_edge, self.res, self.aggr_module):
            if module is not None:
                module.reset_parameters()
        glorot_bound = math.sqrt(6 / (self.heads + self.out_channels))
        for vector in (self.att_src, self.att_dst, self.att_edge):
            if vector is not None:
                nn.init.uniform_(vector, -glorot_bound, glorot_bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: EdgeInput,
        edge_attr: Tensor | None = None,
        size: OptionalSize | None = None,
        return_attention_weights: bool | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, tuple[Tensor, Tensor]]:
        """Runs the layer.

        Args:
            x: `[N, F]`, dense or sparse, or `(x_src, x_dst)`.
            edge_index: A `[2, E]` tensor in any order, PyG's `EdgeIndex`, a torch sparse matrix whose rows are
                targets, or a `kgfast.Graph`. A tensor is converted once, and again after it is edited.
            edge_attr: `[E, edge_dim]`, in the order of the edges. Default: the vectors in a sparse `edge_index`.
            size: `(sources, targets)`. Needed only if neither `x` nor `edge_index` gives the number of targets.
            return_attention_weights: Return `(out, (edge_index, weights))`, with `[E, heads]` weights.
            edge_weight: `[E]`, the `w_ij` of a `bounded` layer. Default: the reciprocal of the target's degree.

        Returns:
            `[targets, heads * out_channels]`, or `[targets, out_channels]` without `concat`.
        """
        x_src, x_dst = self._unpack_features(x)
        reverse = self.flow == "target_to_source"
        node_counts = _infer_node_counts(x_src, x_dst, edge_index, size, reverse)
        graph = as_graph(edge_index, node_counts, self.add_self_loops, reverse)
        mask = self.get_explainer_mask(graph)

        # One kernel computes the softmax and the sum, unless something needs the attention weights in between.
        # Returned weights do: a saliency map differentiates the output with respect to that tensor.
        is_fused = self.aggr in ("add", "sum") and self.aggr_module is None and not self._message_forward_hooks
        is_fused = is_fused and mask is None and not return_attention_weights
        projects_after_sum = is_fused and x_dst is not None and self._should_project_after_sum(x_src, x_dst)

        value, key_score, query_score, residual = self._compute_node_terms(x_src, x_dst, graph, mask)
        if value is None:
            value = x_src if projects_after_sum else self.lin_src(x_src)
        value = value.unflatten(1, (self.heads, -1))
        edge_score = self._score_edge_attributes(edge_attr, edge_index, node_counts, graph)
        if edge_weight is not None:
            check_edge_weight(edge_weight, graph, self.bounded and not self.add_self_loops)
        if self.bounded:
            # An edge weight scales both node terms, so they are passed as part of `edge_score`.
            bounded_score = self._compute_bounded_scores(query_score, key_score, graph, edge_weight)
            edge_score = bounded_score if edge_score is None else bounded_score + edge_score
            query_score = bounded_score.new_zeros(query_score.shape)
            key_score = bounded_score.new_zeros(key_score.shape)

        result = neighbor_attention(
            query_score,
            key_score,
            value if is_fused else value[:, :, :1],  # if not fused, only the weights are used
            graph,
            edge_score=edge_score,
            negative_slope=self.negative_slope,
            dropout=self.dropout if self.training and not self.bounded else 0.0,
            return_weights=not is_fused,
        )
        out = self._aggregate_messages(value, result[1], graph, mask) if isinstance(result, tuple) else result
        del value  # without gradients, this frees its memory for the steps below
        if projects_after_sum:
            out = self.lin_src(out)
        out = merge_heads(out if self.concat else out.mean(1, keepdim=True), residual, self.bias)
        if not return_attention_weights:
            return out

        weights = result[1]
        edges = graph.edge_index.flip(0) if reverse else graph.edge_index
        if is_sparse(edge_index):  # as in PyG, the edges are then returned as a sparse matrix of the weights
            matrix_shape = (*node_counts[::-1], self.heads)
            edges = torch.sparse_coo_tensor(edges.flip(0), weights, matrix_shape, check_invariants=False).coalesce()
            weights = edges.values().clone()  # `values` returns a view
        return out, (edges, weights)

    def _unpack_features(self, x: Tensor | tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor | None]:
        """Validates `x`, and returns `(x_src, x_dst)`. `x_dst` is None for a single tensor."""
        if isinstance(x, Tensor):
            check_input(self.lin_src, "x", x, sparse=True)
            check_input(self.lin_dst, "x", x, sparse=True)
            return x, None
        if not isinstance(x, tuple | list) or len(x) != 2:
            raise TypeError(f"x must be a tensor or a pair (x_src, x_dst), not this {type(x).__name__}")
        check_input(self.lin_src, "x[0]", x[0], sparse=True)
        if x[1] is not None:
            check_input(self.lin_dst, "x[1]", x[1], sparse=True)
        return x[0], x[1]

    def _compute_node_terms(
        self, x_src: Tensor, x_dst: Tensor | None, graph: Graph, mask: Tensor | None
    ) -> tuple[Tensor | None, Tensor, Tensor, Tensor | None]:
        """Returns `(value, key_score, query_score, residual)`.

        The scores are `[num_sources, heads]` and `[num_targets, heads]`. `value` is `lin_src(x_src)` if it was computed
        together with them, and otherwise None. `residual` is None if there is no residual term.
        """
        if x_dst is not None:
            key_score = self.lin_key(x_src, self.att_src)
            query_score = self.lin_dst(x_dst, self.att_dst)
            return None, key_score, query_score, None if self.res is None else self.res(x_dst)

        if not _accepts_width(self.lin_dst, x_src):
            # The neighbours' mean has the wrong width to replace `x_dst`. `GATConv` has no query in this case either.
            key_score = self.lin_key(x_src, self.att_src)
            return None, key_score, key_score.new_zeros(graph.num_targets, self.heads), None

        value = None
        if self.bounded:
            key_score = self.lin_key(x_src)
            query_score = self.lin_dst(x_src)
        else:  # one matrix product gives both scores
            key_weight = self.lin_key(x_src, self.att_src, fold_only=True)
            query_weight = self.lin_dst(x_src, self.att_dst, fold_only=True)
            score_weight = torch.cat([key_weight, query_weight])
            if can_fuse_input_gradient(x_src) and is_unmodified(self.lin_src, Projection):
                value, scores = apply_linear_maps(x_src, (self.lin_src.weight, self.lin_src.bias), (score_weight, None))
            else:
                scores = nn.functional.linear(x_src, score_weight)
            key_score = scores[:, : self.heads]
            query_score = scores[:, self.heads :]
        # The query is the neighbours' mean. It commutes with the linear maps, and a score has only one column per head.
        query_score = compute_neighbor_mean(query_score, graph, mask=mask)
        residual = None if self.res is None else compute_neighbor_mean(self.res(x_src), graph, mask=mask)
        return value, key_score, query_score, residual

    def _should_project_after_sum(self, x_src: Tensor, x_dst: Tensor) -> bool:
        """Returns whether to apply `lin_src` to the targets' sums instead of to the sources.

        That is equivalent with one head and no bias, and faster in a mini-batch, which has far fewer targets.
        """
        if torch.compiler.is_compiling() or is_transformed() or not is_unmodified(self.lin_src, Projection):
            return False  # a recorded program must not branch on sizes
        commutes = self.heads == 1 and self.lin_src.bias is None and x_src.layout == torch.strided
        return commutes and x_src.shape[1] <= self.out_channels and 2 * len(x_dst) <= len(x_src)

    def _aggregate_messages(self, value: Tensor, weights: Tensor, graph: Graph, mask: Tensor | None) -> Tensor:
        """Reduces `value` `[num_sources, H, C]` with the attention `weights` `[E, H]` to `[num_targets, H, C]`."""
        if self.aggr_module is None and not self._message_forward_hooks:
            weights = weights if mask is None else weights * mask
            return neighbor_aggregate(value, graph, weight=weights, reduce=_FUSED_AGGREGATIONS[self.aggr])

        # Message hooks and PyG's aggregations need the messages as a tensor.
        source, target = graph.edge_index.unbind()
        edge_values = value.index_select(0, source)
        messages = (weights[:, :, None] * edge_values).flatten(1)  # the hook of `to_hetero_with_bases` needs 2-D
        for hook in self._message_forward_hooks.values():
            hook_result = hook(self, ({"x_j": edge_values, "alpha": weights},), messages)
            if hook_result is not None:
                messages = hook_result
        messages = (messages if mask is None else messages * mask).view_as(edge_values)
        aggregation = _resolve_pyg_aggregation(self.aggr) if self.aggr_module is None else self.aggr_module
        # The aggregation may save its result for the backward pass, and `merge_heads` modifies its input in place.
        return aggregation(messages, target, dim_size=graph.num_targets, dim=0).clone()

    def _compute_bounded_scores(
        self, query_score: Tensor, key_score: Tensor, graph: Graph, edge_weight: Tensor | None
    ) -> Tensor:
        """Returns `[E, heads]`: `w_ij (tanh(query_score_i) + tanh(key_score_j))`, with dropout on both terms."""
        source, target = graph.edge_index.unbind()
        if edge_weight is None:
            edge_weight = graph.in_degree().to(key_score.dtype).reciprocal().index_select(0, target)
        query_term = nn.functional.dropout(query_score.tanh(), self.dropout, self.training).index_select(0, target)
        key_term = nn.functional.dropout(key_score.tanh(), self.dropout, self.training).index_select(0, source)
        return edge_weight[:, None] * (query_term + key_term)

    def _score_edge_attributes(
        self, edge_attr: Tensor | None, edges: EdgeInput, size: tuple[int, int], graph: Graph
    ) -> Tensor | None:
        """Returns the `[E, heads]` scores of `edge_attr` for the edges of `graph`, or None without attributes."""
        if self.lin_edge is None:
            return None
        edge_attr = get_stored_attributes(edges) if edge_attr is None else edge_attr
        if edge_attr is None:
            return None
        if isinstance(edge_attr, Tensor) and edge_attr.dim() == 1:
            edge_attr = edge_attr[:, None]
        check_input(self.lin_edge, "edge_attr", edge_attr, count_edges(edges))
        if self.add_self_loops:
            edge_attr = add_loop_attributes(edge_attr, edges, size, graph, self.fill_value)
        return self.lin_edge(edge_attr, self.att_edge)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, heads={self.heads})"


def check_edge_weight(edge_weight: Tensor, graph: Graph, is_supported: bool) -> None:
    """Checks that the layer supports `edge_weight`, and that it has one value for each edge of `graph`."""
    if not is_supported:
        raise ValueError(
            'edge_weight requires bounded=True (for DAN, variant="alignment") and add_self_loops=False; '
            "include any self-loops in edge_index"
        )
    check_tensor("edge_weight", edge_weight, FLOAT_DTYPES, (graph.num_edges,), device=graph.device)


def _infer_node_counts(
    x_src: Tensor, x_dst: Tensor | None, edges: EdgeInput, size: OptionalSize | None, reverse: bool
) -> tuple[int, int]:
    """Returns the node counts for rows 0 and 1 of `edges`, and checks that all arguments agree on them."""
    size = (None, None) if size is None else size
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise TypeError(f"size must be a pair (sources, targets), not {size!r}")
    declared_size = get_declared_size(edges)[::-1] if reverse else get_declared_size(edges)
    num_sources = x_src.shape[0]
    if x_dst is not None:
        num_targets = x_dst.shape[0]
    elif size[1] is not None:
        num_targets = size[1]
    else:
        num_targets = num_sources if declared_size[1] is None else declared_size[1]
    check_size("size", size, (num_sources, num_targets))
    check_size("edge_index", declared_size, (num_sources, num_targets))
    return (num_targets, num_sources) if reverse else (num_sources, num_targets)


@suppress_tracer_warnings
def _accepts_width(linear: nn.Linear, x: Tensor) -> bool:
    """Returns whether `linear` is uninitialized or has the input width of `x`."""
    # The compiler evaluates `in_features in (0, width)` for a symbolic width without comparing the values.
    return bool((linear.in_features or x.shape[1]) == x.shape[1])


def _resolve_pyg_aggregation(aggr: Any, aggr_kwargs: dict[str, Any] | None = None) -> Any:
    from torch_geometric.nn.resolver import aggregation_resolver

    return aggregation_resolver(aggr, **aggr_kwargs or {})
