"""The attention layers of `kgfast.pyg`, compared with PyG's layers of the same names."""

from collections.abc import Iterator

import torch
import torch_geometric
from torch import Tensor

from kgfast import pyg
from speed.baselines import compile_baseline
from speed.graphs import Edges
from speed.harness import KGFAST, Case
from speed.shapes import Shape

BASE_SHAPE = Shape(width=256, heads=8)
SWEPT_FIELDS = ()


def build_layer_case(
    name: str, layer_arguments: tuple[int, ...], shape: Shape, edges: Edges, *edge_inputs: Tensor, include_slow: bool
) -> Case:
    """Compares the two layers called `name`, with equal weights and PyG's default options.

    Both are constructed from `layer_arguments`, and called with `x`, a plain `edge_index` tensor and `edge_inputs`.
    """
    layer = getattr(pyg, name)(*layer_arguments).to(edges.device, shape.torch_dtype)
    baseline = getattr(torch_geometric.nn, name)(*layer_arguments).to(edges.device, shape.torch_dtype)
    layer.load_state_dict(baseline.state_dict())
    x = torch.randn(edges.num_nodes, shape.width, dtype=shape.torch_dtype, device=edges.device, requires_grad=True)

    implementations = {
        KGFAST: lambda: layer(x, edges.index, *edge_inputs),
        "PyG": lambda: baseline(x, edges.index, *edge_inputs),
    }
    if include_slow:
        implementations["torch.compile"] = compile_baseline(implementations["PyG"])
    weights = [*layer.parameters(), *baseline.parameters()]
    return Case(name, (x,), implementations, weights=weights, profile_matmuls=True)


def build_cases(shape: Shape, edges: Edges, include_slow: bool) -> Iterator[Case]:
    layer_arguments = (shape.width, shape.head_width, shape.heads)
    for name in ("GATConv", "GATv2Conv", "TransformerConv"):
        yield build_layer_case(name, layer_arguments, shape, edges, include_slow=include_slow)
