"""Converts each form of `edge_index` that a layer accepts into a cached `Graph`."""

from typing import Any

import torch
from torch import Tensor

from kgfast._checks import INDEX_DTYPES, check_count, check_range, check_tensor, suppress_tracer_warnings
from kgfast._library import define_raw_op
from kgfast._torch_compat import (
    assert_size_condition,
    count_stored_entries,
    get_coo_indices,
    get_coo_values,
    is_traced,
    is_transformed,
)
from kgfast.graph import Graph, allocate_fake_edge_orders, build_trusted_graph, is_pyg_edge_index, unwrap_edge_index
from kgfast.nn._edge_cache import get_or_convert, is_capturing
from kgfast.nn.pooling import build_relation_incidence

EdgeInput = Tensor | Graph
OptionalSize = tuple[int | None, int | None]
# fill_value: (the `reduce` argument of `scatter_reduce`, its identity element)
FILL_REDUCTIONS = {
    "mean": ("sum", 0.0),
    "add": ("sum", 0.0),
    "sum": ("sum", 0.0),
    "min": ("amin", torch.inf),
    "max": ("amax", -torch.inf),
    "mul": ("prod", 1.0),
}


def is_sparse(edges: EdgeInput) -> bool:
    return isinstance(edges, Tensor) and edges.layout != torch.strided


def get_declared_size(edges: EdgeInput) -> OptionalSize:
    """Validates the format of `edges`, and returns its `(num_sources, num_targets)`, with None for an unknown count."""
    if isinstance(edges, Graph):
        return edges.size
    if not isinstance(edges, Tensor):
        raise TypeError(f"edge_index must be a tensor or a kgfast.Graph, not {type(edges).__name__}")
    if not is_sparse(edges):
        check_tensor("edge_index", unwrap_edge_index(edges), INDEX_DTYPES, (2, "E"))
        return edges.sparse_size() if is_pyg_edge_index(edges) else (None, None)  # type: ignore[attr-defined]
    if edges.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        raise TypeError(f"edge_index must be dense or in COO, CSR or CSC layout, not {edges.layout}")
    if edges.sparse_dim() != 2 or edges.dim() != 2 + edges.dense_dim():
        raise ValueError(f"edge_index must be one sparse matrix, not a sparse tensor of shape {list(edges.shape)}")
    return edges.shape[1], edges.shape[0]


@suppress_tracer_warnings
def check_size(name: str, declared_size: OptionalSize, size: tuple[int, int]) -> None:
    """Checks that the node counts that the argument `name` declares match `size`, which comes from `x`."""
    if any(declared is not None and declared != count for declared, count in zip(declared_size, size, strict=True)):
        raise ValueError(f"{name} has {tuple(declared_size)} sources and targets, but x has {size}")


def as_edge_index(edges: EdgeInput) -> Tensor:
    """Returns `edges` as a `[2, E]` tensor with the sources in row 0. A sparse matrix keeps its storage order."""
    if isinstance(edges, Graph):
        return edges.edge_index
    if edges.layout == torch.sparse_csr:
        return torch.stack(
            [edges.col_indices(), _decompress_indices(edges.crow_indices(), count_stored_entries(edges))]
        )
    if edges.layout == torch.sparse_csc:
        return torch.stack(
            [_decompress_indices(edges.ccol_indices(), count_stored_entries(edges)), edges.row_indices()]
        )
    return get_coo_indices(edges).flip(0) if edges.is_sparse else unwrap_edge_index(edges)


def _decompress_indices(ptr: Tensor, entry_count: int) -> Tensor:
    """Converts the offsets `ptr` of a compressed dimension into the index of each entry in that dimension."""
    return torch.repeat_interleave(ptr.diff(), output_size=entry_count)


def count_edges(edges: EdgeInput) -> int:
    if isinstance(edges, Graph):
        return edges.num_edges
    return count_stored_entries(edges) if is_sparse(edges) else unwrap_edge_index(edges).shape[1]


def get_stored_attributes(edges: EdgeInput) -> Tensor | None:
    """Returns the values of a sparse matrix that stores a vector for each edge, and None for other inputs."""
    if isinstance(edges, Graph) or not is_sparse(edges) or not edges.dense_dim():
        return None
    # `values` rejects an uncoalesced matrix, and `get_coo_values` would silently drop a gradient.
    return get_coo_values(edges) if edges.is_sparse and not edges.requires_grad else edges.values()


def as_graph(edges: EdgeInput, size: tuple[int, int], self_loops: bool, reverse: bool = False) -> Graph:
    """Returns the cached `Graph` of `edges`, whose node counts are `size`. `reverse` swaps sources and targets."""
    if isinstance(edges, Graph) and not self_loops and not reverse:
        return edges
    if torch.compiler.is_compiling() and not is_transformed():
        return Graph(_copy_cached_graph(_pack_edges(edges), *size, self_loops, reverse))
    return _get_cached_graph(edges, size, self_loops, reverse)


def as_incidence(edges: EdgeInput, edge_type: Tensor | None, num_nodes: int, num_relations: int) -> Graph:
    """Returns the cached `build_relation_incidence` of `edges`. `edge_type` defaults to that of a `Graph`."""
    if edge_type is not None:
        check_tensor("edge_type", edge_type, INDEX_DTYPES, (count_edges(edges),), device=edges.device)
    elif not isinstance(edges, Graph) or edges.by_relation is None:
        raise ValueError("edge_type is required if num_relations > 0, unless edge_index is a Graph with edge types")
    if torch.compiler.is_compiling() and not is_transformed():
        return Graph(_copy_cached_incidence(_pack_edges(edges), edge_type, num_nodes, num_relations))
    return _get_cached_incidence(edges, edge_type, num_nodes, num_relations)


def build_unchecked_graph(
    source: Tensor, target: Tensor, size: tuple[int, int], edge_type: Tensor | None = None, num_relations: int = 0
) -> Graph:
    """Builds a `Graph` from ids that are known to be in range, without synchronizing the host in eager mode."""
    if torch.compiler.is_compiling() or is_transformed():  # neither can trace the sort in `build_trusted_graph`
        edge_index = torch.stack([source.long(), target.long()])
        return Graph.from_edge_index(edge_index, size, edge_type, num_relations=num_relations)
    return build_trusted_graph(source, target, size, edge_type, num_relations)


def _build_checked_graph(edge_index: Tensor, size: tuple[int, int]) -> Graph:
    """Builds a `Graph` from a user's `edge_index`. During CUDA graph capture, the range checks run on the device."""
    if not is_capturing(edge_index.device):
        return Graph.from_edge_index(edge_index, size)
    source, target = edge_index.unbind()
    check_range("edge_index[0]", source, size[0])
    check_range("edge_index[1]", target, size[1])
    return build_unchecked_graph(source, target, size)


def _build_looped_graph(edge_index: Tensor, size: tuple[int, int]) -> Graph:
    """Builds a `Graph` with exactly one self-loop per node, after the other edges, as in PyG.

    One synchronization reads both the range of the ids and the number of edges that are not self-loops.
    """
    source, target = edge_index.unbind()
    is_kept = source != target
    loops = torch.arange(_count_self_loops(size), dtype=edge_index.dtype, device=edge_index.device).expand(2, -1)
    if is_transformed():  # a recorded program cannot read values
        check_range("edge_index", source[~is_kept], _count_self_loops(size))
        non_loop_edges = edge_index.index_select(1, is_kept.nonzero()[:, 0])
        return Graph.from_edge_index(torch.cat([non_loop_edges, loops], 1), size)

    if edge_index.shape[1]:
        statistics = torch.stack([*source.aminmax(), *target.aminmax(), is_kept.sum()])
        min_source, max_source, min_target, max_target, kept_count = statistics.tolist()
        if min(min_source, min_target) < 0 or max_source >= size[0] or max_target >= size[1]:
            Graph.from_edge_index(edge_index, size)  # raises the IndexError that names the id
        if kept_count < edge_index.shape[1]:
            edge_index = edge_index.index_select(1, is_kept.nonzero_static(size=kept_count)[:, 0])
    check_count("the number of edges and self-loops", edge_index.shape[1] + loops.shape[1])
    looped_source, looped_target = torch.cat([edge_index, loops], 1).unbind()
    return build_trusted_graph(looped_source, looped_target, size)


def _get_cached_graph(edges: EdgeInput, size: tuple[int, int], self_loops: bool, reverse: bool) -> Graph:
    def convert_edges() -> Graph:
        build_graph = _build_looped_graph if self_loops else _build_checked_graph
        if reverse:
            return build_graph(as_edge_index(edges).flip(0), (size[1], size[0]))
        return build_graph(as_edge_index(edges), size)

    return get_or_convert([edges], (size, self_loops, reverse), convert_edges, is_capturable=not self_loops)


def _get_cached_incidence(edges: EdgeInput, edge_type: Tensor | None, num_nodes: int, num_relations: int) -> Graph:
    def convert_edges() -> Graph:
        types = edges.edge_type if edge_type is None and isinstance(edges, Graph) else edge_type
        assert types is not None
        check_range("edge_type", types, num_relations, wait=True)
        return build_relation_incidence(as_edge_index(edges)[1], types, num_nodes, num_relations)

    inputs = [edges] if edge_type is None else [edges, edge_type]
    return get_or_convert(inputs, ("relations", num_nodes, num_relations), convert_edges)


def _count_self_loops(size: tuple[Any, Any]) -> int:
    """Returns `min(size)`. Python's `min` would record in a traced program which of the two counts is smaller."""
    return size[0] - (size[0] - size[1]).clamp(min=0) if is_traced() else torch.sym_min(*size)


def find_non_loop_edges(edge_index: Tensor, looped_graph: Graph) -> Tensor:
    """Returns the indices of the columns of `edge_index` that are not self-loops.

    `looped_graph` is the result of `as_graph` for `edge_index` with self-loops. It is the cache key, so a hit needs no
    second comparison of `edge_index`.
    """

    def find_indices() -> Tensor:
        source, target = unwrap_edge_index(edge_index).unbind()
        return (source != target).nonzero().squeeze(1)

    if torch.compiler.is_compiling():
        return find_indices()
    return get_or_convert([looped_graph], "non-loop edges", find_indices)


def add_loop_attributes(
    edge_attr: Tensor, edges: EdgeInput, size: tuple[int, int], looped_graph: Graph, fill_value: float | Tensor | str
) -> Tensor:
    """Returns `edge_attr` for `looped_graph`, which is `edges` with exactly one self-loop per node.

    `fill_value` gives the loops' attributes. A string names a reduction of `edge_attr` by row 1 of `edges`.
    """
    edge_index = as_edge_index(edges)
    non_loop_edges = find_non_loop_edges(edge_index, looped_graph)
    non_loop_attr = edge_attr.index_select(0, non_loop_edges)
    loop_count = _count_self_loops(size)
    if torch.compiler.is_compiling():  # the compiler cannot infer that `looped_graph` dropped the same edges
        assert_size_condition(non_loop_attr.shape[0] + loop_count == looped_graph.num_edges)
    if isinstance(fill_value, str):
        target = edge_index[1].index_select(0, non_loop_edges).long()
        loop_attr = _reduce_by_target(non_loop_attr, target, size[1], fill_value)[:loop_count]
    elif isinstance(fill_value, int | float):  # `as_tensor` would copy from the host, which synchronizes
        loop_attr = edge_attr.new_full((), fill_value)
    else:
        loop_attr = torch.as_tensor(fill_value, dtype=edge_attr.dtype, device=edge_attr.device)
    return torch.cat([non_loop_attr, loop_attr.expand(loop_count, edge_attr.shape[1])])


def _reduce_by_target(edge_attr: Tensor, target: Tensor, num_targets: int, fill_value: str) -> Tensor:
    """Reduces `edge_attr` `[E, D]` to `[num_targets, D]`. A target without edges gets 0, or 1 for "mul", as in PyG.

    This avoids `reduce="mean"` and `include_self=False`, which ONNX does not support.
    """
    reduce, identity = FILL_REDUCTIONS[fill_value]
    initial = edge_attr.new_full((num_targets, edge_attr.shape[1]), identity)
    result = initial.scatter_reduce(0, target[:, None].expand_as(edge_attr), edge_attr, reduce)
    degree = target.new_zeros(num_targets).scatter_add(0, target, torch.ones_like(target))[:, None]
    if fill_value == "mean":
        return result / degree.clamp(min=1)
    return result.masked_fill(degree == 0, 0) if fill_value in ("min", "max") else result


# Compiled code reads the cache through the two ops below. They return copies, because it may overwrite an op's outputs.


def _pack_edges(edges: EdgeInput) -> list[Tensor]:
    """Returns `edges` as a list of tensors, which an op can take as an argument."""
    return edges.get_tensors() if isinstance(edges, Graph) else [as_edge_index(edges)]


def _unpack_edges(tensors: list[Tensor]) -> EdgeInput:
    return tensors[0] if len(tensors) == 1 else Graph(tensors)


def _make_fake_tensors(like: Tensor, num_sources: int, num_targets: int, num_edges: int | None = None) -> list[Tensor]:
    """Returns empty tensors with the shapes of a `Graph`'s. `num_edges` is None if it depends on the data."""
    edge_index = like.new_empty((2, torch.library.get_ctx().new_dynamic_size() if num_edges is None else num_edges))
    return allocate_fake_edge_orders(edge_index, None, num_sources, num_targets, 0)


def _make_fake_graph(
    edges: list[Tensor], num_sources: int, num_targets: int, self_loops: bool, reverse: bool
) -> list[Tensor]:
    size = (num_targets, num_sources) if reverse else (num_sources, num_targets)
    return _make_fake_tensors(edges[0], *size, None if self_loops else count_edges(_unpack_edges(edges)))


def _make_fake_incidence(
    edges: list[Tensor], edge_type: Tensor | None, num_nodes: int, num_relations: int
) -> list[Tensor]:
    return _make_fake_tensors(edges[0], num_relations, num_nodes)


@define_raw_op(
    "cached_graph(Tensor[] edges, SymInt num_sources, SymInt num_targets, bool self_loops, bool reverse) -> Tensor[]",
    _make_fake_graph,
    syncs=True,
)
def _copy_cached_graph(
    edges: list[Tensor], num_sources: int, num_targets: int, self_loops: bool, reverse: bool
) -> list[Tensor]:
    graph = _get_cached_graph(_unpack_edges(edges), (num_sources, num_targets), self_loops, reverse)
    return [tensor.clone() for tensor in graph.get_tensors()]


@define_raw_op(
    "cached_incidence(Tensor[] edges, Tensor? edge_type, SymInt num_nodes, SymInt num_relations) -> Tensor[]",
    _make_fake_incidence,
    syncs=True,
)
def _copy_cached_incidence(
    edges: list[Tensor], edge_type: Tensor | None, num_nodes: int, num_relations: int
) -> list[Tensor]:
    graph = _get_cached_incidence(_unpack_edges(edges), edge_type, num_nodes, num_relations)
    return [tensor.clone() for tensor in graph.get_tensors()]
