"""A drop-in for PyG's relational graph convolution, `RGCNConv`."""

from typing import Any, NamedTuple

import torch
import torch_geometric
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import Adj, OptTensor

from kgfast._checks import INDEX_DTYPES
from kgfast.graph import Graph
from kgfast.nn._edge_cache import get_or_convert
from kgfast.nn._edges import (
    EdgeInput,
    as_edge_index,
    build_unchecked_graph,
    check_size,
    count_edges,
    get_declared_size,
    is_sparse,
)
from kgfast.nn._outputs import merge_heads
from kgfast.ops import neighbor_aggregate
from kgfast.pyg.drop_in import DropIn, as_pyg_edges, is_float_matrix

# PyG's generated `propagate` star-imports this module, where `is_sparse` would shadow PyG's function of that name.
__all__ = ["RGCNConv"]


class _RelationNodePairs(NamedTuple):
    """The P distinct (relation, node) pairs of the edges, sorted by relation. Each pair needs one matrix product.

    If the nodes are targets, `source_to_pair` aggregates the edges before the products. If they are sources,
    `pair_to_target` aggregates the edges after the products. The other graph has one edge per pair.

    Attributes:
        relation: `[P]`.
        node: `[P]`.
        pairs_per_relation: The number of pairs of each relation.
        source_to_pair: A graph from the source nodes to the pairs.
        pair_to_target: A graph from the pairs to the target nodes.
        relation_degree: `[E, 1]`, the number of edges with each edge's relation and target, which is the divisor of a
            mean. None if the nodes are targets, because `source_to_pair` then computes the mean.
    """

    relation: Tensor
    node: Tensor
    pairs_per_relation: list[int]
    source_to_pair: Graph
    pair_to_target: Graph
    relation_degree: Tensor | None


def _find_relation_node_pairs(
    edge_index: Tensor, edge_type: Tensor, size: tuple[int, int, int], group_by_source: bool
) -> _RelationNodePairs | None:
    """Groups the edges by (relation, source) or by (relation, target), whichever gives fewer pairs.

    Args:
        edge_index: `[2, E]`.
        edge_type: `[E]`.
        size: `(num_sources, num_targets, num_relations)`.
        group_by_source: Use the sources even if they give more pairs.

    Returns:
        The pairs, or None if an id is out of range.
    """
    source, target = edge_index.long()
    relation = edge_type.long()
    bounds = zip((source, target, relation), size, strict=True)
    if any(((ids < 0) | (ids >= count)).any() for ids, count in bounds):
        return None

    # Encode each pair as `relation * stride + node`. An inverse index maps each edge to its pair.
    num_sources, num_targets, num_relations = size
    stride = max(num_sources, num_targets, 1)
    source_keys, source_inverse = (relation * stride + source).unique(return_inverse=True)
    target_keys, target_inverse, degree = (relation * stride + target).unique(return_inverse=True, return_counts=True)
    group_by_source = group_by_source or len(source_keys) < len(target_keys)

    keys = source_keys if group_by_source else target_keys
    pair_relation = keys // stride
    pair_node = keys % stride
    num_pairs = len(keys)
    pair_ids = torch.arange(num_pairs, device=keys.device)
    pairs_per_relation = pair_relation.bincount(minlength=num_relations).tolist()
    if group_by_source:
        source_to_pair = build_unchecked_graph(pair_node, pair_ids, (num_sources, num_pairs))
        pair_to_target = build_unchecked_graph(source_inverse, target, (num_pairs, num_targets))
        relation_degree = degree[target_inverse, None]
    else:
        source_to_pair = build_unchecked_graph(source, target_inverse, (num_sources, num_pairs))
        pair_to_target = build_unchecked_graph(pair_ids, pair_node, (num_pairs, num_targets))
        relation_degree = None
    return _RelationNodePairs(
        pair_relation, pair_node, pairs_per_relation, source_to_pair, pair_to_target, relation_degree
    )


class RGCNConv(DropIn, pyg.RGCNConv):  # type: ignore[misc]
    """PyG's `RGCNConv`, on `neighbor_aggregate`. A relation's matrix multiplies only the nodes with that relation."""

    original = pyg.RGCNConv

    def __prepare_scriptable__(self) -> torch.nn.Module:
        layer = super().__prepare_scriptable__()
        # TorchScript needs this attribute to exist, and only PyG's `forward` creates it. Its value is never read.
        vars(layer).setdefault("_use_segment_matmul_heuristic_output", False)
        return layer

    def forward(
        self, x: OptTensor | tuple[OptTensor, Tensor], edge_index: Adj | Graph, edge_type: OptTensor = None
    ) -> Tensor:
        if edge_type is None and isinstance(edge_index, Graph) and not edge_index.is_typed:
            raise ValueError("edge_type is required, unless edge_index is a Graph that was built with edge_type")
        x_src, x_dst = x[:2] if isinstance(x, tuple) else (x, x)
        if x_src is None:
            x_src = torch.arange(self.in_channels_l, device=self.weight.device)
            x_dst = x_dst if isinstance(x, tuple) else x_src
        reduce = self._get_fused_reduction(edge_index)
        pairs = None
        if reduce is not None and self._supports_inputs(x_src, x_dst, edge_index, edge_type, reduce):
            assert x_dst is not None
            size = (x_src.shape[0], x_dst.shape[0], self.num_relations)
            pairs = _get_cached_pairs(edge_index, edge_type, size, not x_src.is_floating_point())
        if pairs is None or reduce is None or x_dst is None:
            return super().forward(x, as_pyg_edges(edge_index), _get_edge_type(edge_index, edge_type))

        messages = self._compute_messages(x_src, pairs, reduce)[:, None]
        weight = None
        if pairs.relation_degree is not None and reduce == "mean":
            weight = pairs.relation_degree.to(torch.promote_types(messages.dtype, torch.float32)).reciprocal()
        out = neighbor_aggregate(messages, pairs.pair_to_target, weight=weight)
        del messages
        out = out.to(torch.promote_types(out.dtype, torch.get_default_dtype()))  # PyG adds to zeros of that dtype
        root_term = None
        if self.root is not None:
            root_term = x_dst @ self.root if x_dst.is_floating_point() else self.root[x_dst]
        return merge_heads(out, root_term, self.bias)

    def _supports_inputs(self, x_src: Tensor, x_dst: Any, edges: EdgeInput, edge_type: Any, reduce: str) -> bool:
        """Returns whether the kernels give PyG's result for these inputs."""
        if is_sparse(edges) or is_sparse(x_src) or not isinstance(x_dst, Tensor):
            return False
        uses_graph_types = edge_type is None and isinstance(edges, Graph)
        if not uses_graph_types and not _is_index_vector(edge_type, count_edges(edges)):
            return False
        node_counts = (len(x_src), len(x_dst))
        if isinstance(edges, Graph):
            check_size("edge_index", edges.size, node_counts)
        elif any(size not in (None, count) for size, count in zip(get_declared_size(edges), node_counts, strict=True)):
            return False
        if not is_float_matrix(x_src) or not is_float_matrix(x_dst):  # featureless nodes are ids that index the weights
            return self.num_blocks is None and all(x.dim() == 1 and x.dtype in INDEX_DTYPES for x in (x_src, x_dst))
        # With pyg-lib, PyG may use `segment_matmul`, and its mean is then over all relations together.
        may_use_segment_matmul = (
            torch_geometric.typing.WITH_SEGMM and torch_geometric.backend.use_segment_matmul is not False
        )
        return not (may_use_segment_matmul and reduce == "mean" and self.num_bases is None and self.num_blocks is None)

    def _compute_messages(self, x: Tensor, pairs: _RelationNodePairs, reduce: str) -> Tensor:
        """Returns `[P, out_channels]`: the aggregated input of each pair, times the matrix of its relation."""
        matrices = self.weight
        if self.num_bases is not None:
            matrices = (self.comp @ matrices.flatten(1)).unflatten(1, matrices.shape[1:])
        if not x.is_floating_point():
            return matrices[pairs.relation, x[pairs.node]]
        pair_inputs = neighbor_aggregate(x[:, None], pairs.source_to_pair, reduce=reduce).squeeze(1)
        groups = pair_inputs.split(pairs.pairs_per_relation)
        multiply = torch.mm if self.num_blocks is None else _multiply_block_diagonal
        return torch.cat([multiply(group, matrix) for group, matrix in zip(groups, matrices.unbind(), strict=True)])


def _is_index_vector(tensor: Any, length: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in INDEX_DTYPES and tensor.shape == (length,)


def _get_edge_type(edges: EdgeInput, edge_type: OptTensor) -> OptTensor:
    """Returns `edge_type`, which defaults to the edge types of a `Graph`."""
    return edges.edge_type if edge_type is None and isinstance(edges, Graph) else edge_type


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _get_cached_pairs(
    edges: EdgeInput, edge_type: OptTensor, size: tuple[int, int, int], group_by_source: bool
) -> _RelationNodePairs | None:
    def find_pairs() -> _RelationNodePairs | None:
        return _find_relation_node_pairs(as_edge_index(edges), _get_edge_type(edges, edge_type), size, group_by_source)

    inputs = [edges] if edge_type is None else [edges, edge_type]
    return get_or_convert(inputs, ("pairs", size, group_by_source), find_pairs)


def _multiply_block_diagonal(rows: Tensor, blocks: Tensor) -> Tensor:
    """Multiplies `rows` `[N, B * I]` by the block-diagonal matrix with the `blocks` `[B, I, O]`."""
    return torch.einsum("nbi,bio->nbo", rows.unflatten(1, blocks.shape[:2]), blocks).flatten(1)
