"""`segment_softmax`, compared with PyG's `softmax`."""

from collections.abc import Iterator

import torch
from torch_geometric.utils import softmax

import kgfast
from speed.baselines import compile_baseline
from speed.graphs import Edges
from speed.harness import KGFAST, Case
from speed.shapes import Shape

BASE_SHAPE = Shape()
SWEPT_FIELDS = ("graph", "heads", "dtype", "threads")


def build_cases(shape: Shape, edges: Edges, include_slow: bool) -> Iterator[Case]:
    scores = torch.randn(len(edges), shape.heads, dtype=shape.torch_dtype, device=edges.device, requires_grad=True)
    implementations = {
        KGFAST: lambda: kgfast.segment_softmax(scores, edges.ptr),
        "PyG with ptr": lambda: softmax(scores, ptr=edges.ptr),
        "PyG with index": lambda: softmax(scores, edges.index[1], num_nodes=edges.num_nodes),
    }
    if include_slow:
        implementations["torch.compile"] = compile_baseline(implementations["PyG with index"])
    forward_bytes = 2 * scores.nbytes + edges.ptr.nbytes
    backward_bytes = forward_bytes + scores.nbytes  # it reads both the output and its gradient
    yield Case("segment_softmax", (scores,), implementations, (forward_bytes, forward_bytes + backward_bytes))
