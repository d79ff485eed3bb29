"""Launches the kernels that gather weighted rows, which the graph ops and parts of the loss use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kgfast import _native
from kgfast._checks import FLOAT_DTYPES, check_count, check_tensor, get_compatible_dtypes, suppress_tracer_warnings
from kgfast.graph import EdgeOrder, Graph, group_edges

# Maps `compose` to its value of Compose in csrc/core/gather.h, and to the k in the Householder map `v - k (v . r) r`.
COMPOSITIONS = {None: (0, 0.0), "add": (1, 0.0), "multiply": (2, 0.0), "project": (3, 1.0), "reflect": (3, 2.0)}


def get_weighted_edge_fields(
    order: EdgeOrder, table: Tensor, weights: Tensor, relation: Tensor | None, compose: str | None
) -> dict[str, Any]:
    """Returns the fields of WeightedEdges in csrc/core/gather.h, for gathering rows of `table` `[N, H, C]`."""
    _, head_count, width = table.shape
    compose_code, householder_scale = COMPOSITIONS[compose]
    return {
        "order": order,
        "heads": head_count,
        "width": width,
        "compose": compose_code,
        "householder_scale": householder_scale,
        "relation": relation,
        "relations": 0 if relation is None else relation.shape[0],
        "weights": weights,
        # This is sized for the maximum number of chunks and mostly unused, so huge pages would waste memory.
        "partials": table.new_empty((order.chunk_row.shape[0], head_count, width), dtype=torch.float32),
    }


def gather_sum(
    by_target: EdgeOrder,
    value: Tensor,
    weights: Tensor,
    relation: Tensor | None,
    compose: str | None,
    *,
    is_input_order: bool = False,
) -> Tensor:
    """Returns `[targets, H, C]`: each target's sum of `weights * compose(value[source], relation[type])`.

    `weights` `[E, H]` is in the order by target, or with `is_input_order` in the input order. That requires `compose`
    to be None.
    """
    out = _native.allocate_tensor((by_target.ptr.shape[0] - 1, *value.shape[1:]), value)
    fields = get_weighted_edge_fields(by_target, value, weights, relation, compose)
    # The backward kernel is the same sum, except that it reads each weight at `order.edge`.
    _native.launch_kernel(
        "gather", value.device, {"out": out}, backward=is_input_order, table=value, neighbors=value.shape[0], **fields
    )
    return out


def gather_max(
    by_target: EdgeOrder, value: Tensor, weights: Tensor, relation: Tensor | None, compose: str | None
) -> tuple[Tensor, Tensor]:
    """Like `gather_sum`, but returns the elementwise maximum, and its argmax as an edge's position in `by_target`."""
    shape = (by_target.ptr.shape[0] - 1, *value.shape[1:])
    out = _native.allocate_tensor(shape, value)
    argmax = _native.allocate_tensor(shape, value, torch.int32)
    fields = get_weighted_edge_fields(by_target, value, weights, relation, compose)
    outputs: dict[str, Tensor | None] = {
        "out": out,
        "argmax": argmax,
        "partial_argmax": argmax.new_empty(fields["partials"].shape),
    }
    _native.launch_kernel("gather_max", value.device, outputs, value=value, sources=value.shape[0], **fields)
    return out, argmax


def compute_gather_grads(
    by_source: EdgeOrder,
    grad: Tensor,
    weights: Tensor,
    relation: Tensor | None = None,
    compose: str | None = None,
    value: Tensor | None = None,
    needs_value_grad: bool = True,
    argmax: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the gradients of `gather_sum` for its values if `needs_value_grad`, and its weights if `value` is set.

    With `argmax`, which requires `value`, they are the gradients of `gather_max`.
    """
    value_shape = (by_source.ptr.shape[0] - 1, *grad.shape[1:])
    grad_value = _native.allocate_tensor(value_shape, grad) if needs_value_grad else None
    grad_weights = None if value is None else _native.allocate_tensor(weights.shape, weights)
    if needs_value_grad or value is not None:
        outputs = {"out": grad_value, "grad_weights": grad_weights}
        fields = get_weighted_edge_fields(by_source, grad, weights, relation, compose)
        _native.launch_kernel(
            "gather",
            grad.device,
            outputs,
            backward=True,
            table=grad,
            neighbors=grad.shape[0],
            row_values=value,
            argmax=argmax,
            **fields,
        )
    return grad_value, grad_weights


def compute_relation_grad(
    by_relation: EdgeOrder,
    grad: Tensor,
    value: Tensor,
    weights: Tensor,
    relation: Tensor,
    compose: str | None,
    argmax: Tensor | None = None,
) -> Tensor:
    """Returns the gradient of `gather_sum` for `relation`, or with `argmax` that of `gather_max`."""
    out = _native.allocate_tensor(relation.shape, relation)
    fields = get_weighted_edge_fields(by_relation, value, weights, relation, compose)
    _native.launch_kernel(
        "relation_grad",
        grad.device,
        {"out": out},
        grad=grad,
        value=value,
        argmax=argmax,
        targets=grad.shape[0],
        sources=value.shape[0],
        **fields,
    )
    return out


def _get_row_indices(index: Tensor) -> Tensor:
    """Returns `[B * K]`: the row of each entry of `index` `[B, K]`."""
    return torch.arange(len(index), dtype=torch.int32, device=index.device)[:, None].expand_as(index).flatten()


def sum_weighted_rows(table: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Returns `(weights[..., None] * table[index]).sum(1)` for `index` `[B, K]`, with no `[B, K, D]` tensor."""
    order = group_edges(_get_row_indices(index), len(index), index.flatten())
    return gather_sum(order, table[:, None], weights.reshape(-1, 1), None, None)[:, 0]


class WeightedScatter:
    """Computes `out[index[b, k]] += weights[b, k] * table[b]` from zeros, for any number of tables.

    It sorts `index` `[B, K]` once. Unlike `index_add_` it uses no atomics, so it is deterministic on CUDA too.
    """

    def __init__(self, index: Tensor, row_count: int) -> None:
        self._order = group_edges(index.flatten(), row_count, _get_row_indices(index))

    def __call__(self, table: Tensor, weights: Tensor) -> Tensor:
        """`table` is `[B, D]` and `weights` is `[B, K]`. Returns `[row_count, D]`."""
        return gather_sum(self._order, table[:, None], weights.reshape(-1, 1), None, None, is_input_order=True)[:, 0]


@suppress_tracer_warnings
def check_gather_arguments(
    value: Tensor,
    graph: Graph,
    relation: Tensor | None,
    compose: str | None,
    name: str = "value",
    **per_edge: Tensor | None,
) -> Sequence[torch.dtype]:
    """Checks the arguments that the graph ops share, and returns the dtypes that any other tensor may have.

    `name` is the op's name for `value`, and `per_edge` holds its optional `[E, H]` arguments.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a kgfast.Graph (see Graph.from_edge_index), not {type(graph).__name__}")
    check_tensor(name, value, FLOAT_DTYPES, (graph.num_sources, "H", "C"))
    _, head_count, width = value.shape
    device = value.device
    dtypes = get_compatible_dtypes(value)
    if graph.device != device:
        raise ValueError(f"graph is on {graph.device}, but {name} is on {device}")
    if head_count == 0 or width == 0:
        raise ValueError(f"{name} must have at least one head and one channel, not shape {list(value.shape)}")
    check_count(f"heads times channels of {name}", head_count * width)
    for argument_name, tensor in per_edge.items():
        if tensor is not None:
            check_tensor(argument_name, tensor, dtypes, (graph.num_edges, head_count), device=device)
    if compose not in COMPOSITIONS:
        raise ValueError(f"compose must be 'add', 'multiply', 'project' or 'reflect', not {compose!r}")
    if (relation is None) != (compose is None):
        raise ValueError("relation and compose must be passed together")
    if relation is not None:
        check_tensor("relation", relation, dtypes, ("R", head_count, width), device=device)
        if not graph.is_typed:
            raise ValueError("relation requires a graph that was built with edge_type")
        if relation.shape[0] < graph.num_relations:
            raise IndexError(
                f"relation has {relation.shape[0]} rows, but the graph has {graph.num_relations} edge types"
            )
    return dtypes


def prepare_relation(relation: Tensor | None, graph: Graph) -> Tensor | None:
    """Returns `relation` as the kernels take it: in float32, with exactly one row for each edge type of `graph`."""
    if relation is None:
        return None
    return (relation[: graph.num_relations] if relation.shape[0] > graph.num_relations else relation).float()
