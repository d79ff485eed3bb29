"""A graph whose edges are checked and sorted once, for any number of kernel calls."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast import _native
from kgfast._batches import sort_by_key
from kgfast._checks import INDEX_DTYPES, check_count, check_ranges, check_tensor
from kgfast._index_ops import expand_ptr
from kgfast._library import define_raw_op
from kgfast._native import CHUNK_EDGES
from kgfast._torch_compat import is_traced, is_transformed


class EdgeOrder(NamedTuple):
    """Edges grouped by the row that a kernel writes, all int32. csrc/core/edge_order.h describes the fields."""

    ptr: Tensor
    neighbor: Tensor
    extra: Tensor
    edge: Tensor
    chunk_row: Tensor
    chunk_begin: Tensor


def _get_max_chunk_count(edge_count: int) -> int:
    """Returns the length to which chunk lists are padded, so that it does not depend on values on the device."""
    return 2 * edge_count // (CHUNK_EDGES + 1)


def _get_field_lengths(row_count: int, edge_count: int, has_extra: bool) -> tuple[int, ...]:
    """Returns the length of each field of an `EdgeOrder`."""
    chunk_count = _get_max_chunk_count(edge_count)
    return row_count + 1, edge_count, edge_count if has_extra else 0, edge_count, chunk_count, chunk_count


def _sort_edges_in_torch(row: Tensor, row_count: int, neighbor: Tensor, extra: Tensor | None) -> EdgeOrder:
    """The reference implementation of the `sort_edges` kernel."""
    ptr, edge = sort_by_key(row, row_count)

    # first_chunk[r] is the number of chunks in the rows before r. Only hubs have chunks.
    degree = ptr.diff()
    chunk_counts = (degree + (CHUNK_EDGES - 1)) // CHUNK_EDGES * (degree > CHUNK_EDGES)
    first_chunk = torch.nn.functional.pad(chunk_counts.cumsum(0), (1, 0))

    # Chunks past the last hub's fall in row `row_count`, which marks padding.
    chunk = torch.arange(_get_max_chunk_count(len(row)), device=row.device)
    chunk_row = torch.searchsorted(first_chunk[1:], chunk, right=True)
    chunk_begin = ptr[chunk_row].add(chunk - first_chunk[chunk_row], alpha=CHUNK_EDGES).clamp(max=len(row))

    sorted_extra = row.new_empty(0) if extra is None else extra.index_select(0, edge)
    fields = (ptr, neighbor.index_select(0, edge), sorted_extra, edge, chunk_row, chunk_begin)
    return EdgeOrder(*(field.int() for field in fields))


def _sort_edges(row: Tensor, row_count: int, neighbor: Tensor, extra: Tensor | None) -> tuple[EdgeOrder, Tensor]:
    """Returns the result of `group_edges`, and `row` in that order."""
    if not _native.can_sort_edges(row):
        order = _sort_edges_in_torch(row, row_count, neighbor, extra)
        return order, row.index_select(0, order.edge)
    edge_count = row.shape[0]
    lengths = _get_field_lengths(row_count, edge_count, extra is not None)
    order = EdgeOrder._make([_native.allocate_tensor((length,), row, torch.int32) for length in lengths])
    sorted_row = _native.allocate_tensor((edge_count,), row, torch.int32)
    outputs = order._asdict() | {"sorted_row": sorted_row, "scratch": _native.allocate_sort_scratch(row, row_count)}
    _native.launch_kernel("sort_edges", row.device, outputs, input_row=row, input_neighbor=neighbor, input_extra=extra)
    return order, sorted_row


def group_edges(row: Tensor, row_count: int, neighbor: Tensor, extra: Tensor | None = None) -> EdgeOrder:
    """Sorts edges stably by `row`, and splits the hubs into chunks. All arguments are `[E]` int32 or int64."""
    return _sort_edges(row, row_count, neighbor, extra)[0]


def allocate_fake_edge_orders(
    edge_index: Tensor, edge_type: Tensor | None, num_sources: int, num_targets: int, num_relations: int
) -> list[Tensor]:
    """Returns uninitialized tensors with the shapes of those in the `Graph` for these arguments."""
    is_typed = edge_type is not None
    row_counts = (num_targets, num_sources, num_relations) if is_typed else (num_targets, num_sources)
    return [
        edge_index.new_empty(length, dtype=torch.int32)
        for row_count in row_counts
        for length in _get_field_lengths(row_count, edge_index.shape[1], is_typed)
    ]


@define_raw_op(
    "edge_orders(Tensor edge_index, Tensor? edge_type, SymInt num_sources, SymInt num_targets, SymInt num_relations)"
    " -> Tensor[]",
    allocate_fake_edge_orders,
    syncs=True,
)
def _check_and_sort_edges(
    edge_index: Tensor, edge_type: Tensor | None, num_sources: int, num_targets: int, num_relations: int
) -> list[Tensor]:
    source, target = edge_index.unbind()
    bounds = {"edge_index[0]": (source, num_sources), "edge_index[1]": (target, num_targets)}
    if edge_type is not None:
        bounds["edge_type"] = (edge_type, num_relations)
    check_ranges(bounds)
    return _build_edge_orders(source, target, (num_sources, num_targets), edge_type, num_relations)


def _build_edge_orders(
    source: Tensor, target: Tensor, size: tuple[int, int], edge_type: Tensor | None, num_relations: int
) -> list[Tensor]:
    """Returns the fields of the orders by target, by source and, given `edge_type`, by relation."""
    num_sources, num_targets = size
    # The other orders are sorted from this one, so that their `edge` is a position in it.
    by_target, target = _sort_edges(target, num_targets, source, edge_type)
    source = by_target.neighbor
    if edge_type is None:
        return [*by_target, *group_edges(source, num_sources, target)]
    relation = by_target.extra
    return [
        *by_target,
        *group_edges(source, num_sources, target, relation),
        *group_edges(relation, num_relations, target, source),
    ]


def build_trusted_graph(
    source: Tensor, target: Tensor, size: tuple[int, int], edge_type: Tensor | None = None, num_relations: int = 0
) -> "Graph":
    """Builds a graph from indices that are known to be in range. Checking them would synchronize with a GPU."""
    return Graph(_build_edge_orders(source, target, size, edge_type, num_relations))


def replace_sources_with_relations(graph: "Graph") -> "Graph":
    """Returns an untyped graph with an edge `relation -> target` for each edge of `graph`, without sorting."""
    assert graph.by_relation is not None
    no_extra = graph.by_target.extra[:0]
    by_target = graph.by_target._replace(neighbor=graph.by_target.extra, extra=no_extra)
    by_source = graph.by_relation._replace(extra=no_extra)
    return Graph([*by_target, *by_source])


def as_sorted_by_target(graph: "Graph") -> "Graph":
    """Returns the same graph, as if its `edge_index` had been sorted by target."""
    edge = torch.arange(graph.num_edges, dtype=torch.int32, device=graph.device)
    return Graph([*graph.by_target._replace(edge=edge), *graph.get_tensors()[len(EdgeOrder._fields) :]])


def replace_targets_with_relations(graph: "Graph") -> "Graph":
    """Returns an untyped graph with an edge `source -> relation` for each edge of `graph`, without sorting.

    The result's input order, which per-edge arguments follow, is the order of `graph.by_target`.
    """
    assert graph.by_relation is not None
    no_extra = graph.by_source.extra[:0]
    by_target = graph.by_relation._replace(neighbor=graph.by_relation.extra, extra=no_extra)
    # `by_source.edge` must hold positions in the new order by target. `by_target.edge` maps those to the old
    # positions, so invert that permutation.
    position = torch.arange(graph.num_edges, dtype=torch.int32, device=graph.device)
    new_position = torch.empty_like(position).index_copy_(0, by_target.edge.long(), position)
    edge = new_position.index_select(0, graph.by_source.edge)
    by_source = graph.by_source._replace(neighbor=graph.by_source.extra, extra=no_extra, edge=edge)
    return Graph([*by_target, *by_source])


def is_pyg_edge_index(edge_index: Tensor) -> bool:
    """Inspects the class, because under `torch.compile`, `hasattr` on a tensor misses the methods of its subclass."""
    return hasattr(type(edge_index), "as_tensor") and hasattr(type(edge_index), "sparse_size")


def unwrap_edge_index(edge_index: Tensor) -> Tensor:
    """Returns the tensor inside PyG's `EdgeIndex`, which has no storage of its own, and any other tensor as it is."""
    return edge_index.as_tensor() if is_pyg_edge_index(edge_index) else edge_index  # type: ignore[attr-defined]


def _as_integer(count: int) -> int:
    """Like `operator.index`, but keeps the symbolic sizes of compiled code, and the tensor sizes of a trace."""
    return count if isinstance(count, int | torch.SymInt) or is_traced() else operator.index(count)


def _infer_count(index: Tensor) -> int:
    """Returns the largest entry of `index` plus one, or 0 if it is empty."""
    if is_traced():
        return torch.nn.functional.pad(index.flatten() + 1, (0, 1)).max()  # type: ignore[return-value]
    return max(int(index.max()) + 1, 0) if index.numel() else 0


class Graph:
    """Directed edges from `num_sources` nodes to `num_targets` nodes, optionally typed by relation.

    Build one with `Graph.from_edge_index`. It keeps its own copy of the edges and never changes.
    """

    def __init__(self, orders: Sequence[Tensor]) -> None:
        field_count = len(EdgeOrder._fields)
        self.by_target = EdgeOrder(*orders[:field_count])
        self.by_source = EdgeOrder(*orders[field_count : 2 * field_count])
        self.by_relation = EdgeOrder(*orders[2 * field_count :]) if len(orders) > 2 * field_count else None

    @classmethod
    def from_edge_index(
        cls,
        edge_index: Tensor,
        size: int | tuple[int, int] | None = None,
        edge_type: Tensor | None = None,
        *,
        num_relations: int | None = None,
    ) -> "Graph":
        """Checks and sorts a list of edges.

        Args:
            edge_index: `[2, E]` integers in any order. Row 0 has the sources and row 1 the targets. Duplicates are
                separate edges.
            size: `(num_sources, num_targets)`, or one number for both. Default: the largest index plus one.
            edge_type: `[E]` relation ids, for ops that compose a neighbour with its relation.
            num_relations: Default: the largest edge type plus one.
        """
        edge_index = unwrap_edge_index(edge_index)
        check_tensor("edge_index", edge_index, INDEX_DTYPES, (2, "E"))
        check_count("the number of edges in edge_index", edge_index.shape[1])
        if edge_type is not None:
            check_tensor("edge_type", edge_type, INDEX_DTYPES, (edge_index.shape[1],), device=edge_index.device)
        if num_relations is None:
            num_relations = 0 if edge_type is None else _infer_count(edge_type)
        check_count("the number of relations in edge_type", num_relations)
        if size is None:
            size = _infer_count(edge_index)
        try:
            num_sources, num_targets = map(_as_integer, size if isinstance(size, tuple | list) else (size, size))
        except (TypeError, ValueError):
            raise TypeError(f"size must be an integer or a pair of integers, not {size!r}") from None
        check_count("size[0]", num_sources)
        check_count("size[1]", num_targets)
        if is_transformed():
            return _UnsortedGraph(edge_index, edge_type, (num_sources, num_targets), num_relations)
        return cls(_check_and_sort_edges(edge_index, edge_type, num_sources, num_targets, num_relations))

    @property
    def num_sources(self) -> int:
        return self.by_source.ptr.shape[0] - 1

    @property
    def num_targets(self) -> int:
        return self.by_target.ptr.shape[0] - 1

    @property
    def num_edges(self) -> int:
        return self.by_target.edge.shape[0]

    @property
    def num_relations(self) -> int:
        return 0 if self.by_relation is None else self.by_relation.ptr.shape[0] - 1

    @property
    def is_typed(self) -> bool:
        return self.by_relation is not None

    @property
    def size(self) -> tuple[int, int]:
        return self.num_sources, self.num_targets

    @property
    def device(self) -> torch.device:
        return self.by_target.ptr.device

    @property
    def edge_index(self) -> Tensor:
        """`[2, E]` int64, in the input order."""
        target = expand_ptr(self.by_target.ptr, self.num_edges)
        source = self.by_target.neighbor.long()
        return torch.stack([self.restore_input_order(source), self.restore_input_order(target)])

    def in_degree(self) -> Tensor:
        """Returns `[num_targets]`: the number of edges into each target."""
        return self.by_target.ptr[1:] - self.by_target.ptr[:-1]

    @property
    def edge_type(self) -> Tensor | None:
        """`[E]` int64, in the input order."""
        return None if self.by_relation is None else self.restore_input_order(self.by_target.extra).long()

    def restore_input_order(self, per_edge: Tensor) -> Tensor:
        """Permutes `per_edge` `[E, ...]` from the order by target into the input order, that of `edge_index`."""
        return torch.empty_like(per_edge).index_copy_(0, self.by_target.edge.long(), per_edge)

    def get_tensors(self) -> list[Tensor]:
        """Returns the tensors from which `Graph(...)` rebuilds this graph."""
        return [*self.by_target, *self.by_source, *(() if self.by_relation is None else self.by_relation)]

    def to(self, device: torch.device | str) -> "Graph":
        return Graph([tensor.to(device) for tensor in self.get_tensors()])

    def __repr__(self) -> str:
        return (
            f"Graph(size={self.size}, edges={self.num_edges}, relations={self.num_relations}, device='{self.device}')"
        )


class _UnsortedGraph(Graph):
    """The graph that is built while torch transforms or records the code.

    The reference implementations need no sorted edges, so a recorded program stays valid for other edges.
    """

    # These plain attributes override the properties of `Graph`.
    num_sources = num_targets = num_edges = num_relations = 0
    is_typed = False
    device = torch.device("cpu")
    edge_index = torch.empty(2, 0)
    edge_type: Tensor | None = None

    def __init__(self, edge_index: Tensor, edge_type: Tensor | None, size: tuple[int, int], num_relations: int) -> None:
        self.edge_index = edge_index.long().clone()
        self.device = edge_index.device
        self.num_edges = edge_index.shape[1]
        self.num_sources, self.num_targets = size
        if edge_type is not None:
            self.edge_type = edge_type.long().clone()
            self.is_typed = True
            self.num_relations = num_relations

    def in_degree(self) -> Tensor:
        target = self.edge_index[1]
        return target.new_zeros(self.num_targets).scatter_add(0, target, torch.ones_like(target))

    def __getattr__(self, name: str) -> EdgeOrder | None:
        """Sorts the edges on first use, for a model that keeps the graph and later runs the kernels on it."""
        if name not in ("by_target", "by_source", "by_relation"):
            raise AttributeError(name)
        counts = map(int, (*self.size, self.num_relations))
        sorted_graph = Graph(_check_and_sort_edges(self.edge_index, self.edge_type, *counts))
        if not is_transformed():  # a transform's tensors are invalid after it ends
            vars(self).update(vars(sorted_graph))
        return getattr(sorted_graph, name)
