"""`DANLayer`, compared with PyG's `GATConv`."""

from collections.abc import Iterator

import torch
from torch_geometric.nn import GATConv

import kgfast
from kgfast._native import get_matmul_dtype
from speed.baselines import compile_baseline
from speed.graphs import Edges
from speed.harness import KGFAST, Case
from speed.shapes import Shape

BASE_SHAPE = Shape(width=256)
SWEPT_FIELDS = ("width", "heads", "dtype", "threads")


def build_cases(shape: Shape, edges: Edges, include_slow: bool) -> Iterator[Case]:
    """Both layers are timed on one tensor `x` and a plain `edge_index` tensor.

    Their outputs are compared with `(x, x)` as the input of `DANLayer`, which then does less work and equals `GATConv`.
    """
    dtype = shape.torch_dtype
    if get_matmul_dtype(edges.ptr.new_empty(0, dtype=dtype)) != dtype:
        return  # this processor emulates matrix products in `dtype`, which would dominate both times
    layer_arguments = (shape.width, shape.head_width, shape.heads)
    layer = kgfast.DANLayer(*layer_arguments, add_self_loops=False).to(edges.device, dtype)
    baseline = GATConv(*layer_arguments, add_self_loops=False).to(edges.device, dtype)
    # GATConv has one projection matrix where DANLayer has three.
    state = baseline.state_dict()
    projection = state.pop("lin.weight")
    layer.load_state_dict(state | {f"lin_{role}.weight": projection for role in ("src", "key", "dst")})
    x = torch.randn(edges.num_nodes, shape.width, dtype=dtype, device=edges.device, requires_grad=True)

    implementations = {KGFAST: lambda: layer(x, edges.index), "PyG": lambda: baseline(x, edges.index)}
    if include_slow:
        implementations["torch.compile"] = compile_baseline(implementations["PyG"])
    yield Case(
        "DANLayer",
        (x,),
        implementations,
        weights=[*layer.parameters(), *baseline.parameters()],
        compute_expected=lambda: layer((x, x), edges.index),
        profile_matmuls=True,
    )
