"""`neighbor_attention`, compared with PyG's `softmax` followed by each baseline's weighted sum."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu
from torch_geometric.utils import softmax

import kgfast
from speed.baselines import WeightedSum, build_weighted_sums, compile_baseline, count_aggregation_bytes
from speed.graphs import Edges
from speed.harness import KGFAST, Case
from speed.shapes import Shape

BASE_SHAPE = Shape()
SWEPT_FIELDS = Shape._fields


def build_cases(shape: Shape, edges: Edges, include_slow: bool) -> Iterator[Case]:
    source, target = edges.index
    num_nodes = edges.num_nodes
    options = {"dtype": shape.torch_dtype, "device": edges.device, "requires_grad": True}
    query_score = torch.randn(num_nodes, shape.heads, **options)
    key_score = torch.randn(num_nodes, shape.heads, **options)
    value = torch.randn(num_nodes, shape.heads, shape.head_width, **options)
    graph = kgfast.Graph.from_edge_index(edges.index, num_nodes)

    def compute_attention(weighted_sum: WeightedSum, variant: str) -> Tensor:
        scores = leaky_relu(query_score.index_select(0, target) + key_score.index_select(0, source), 0.2)
        weights = softmax(scores, ptr=edges.ptr) if variant == "ptr" else softmax(scores, target, num_nodes=num_nodes)
        return weighted_sum(weights, value)

    implementations = {KGFAST: lambda: kgfast.neighbor_attention(query_score, key_score, value, graph)}
    weighted_sums = build_weighted_sums(edges, shape.heads, include_slow)
    for baseline, weighted_sum in weighted_sums.items():
        # The softmax variant hardly affects the baselines that allocate an [edges, width] tensor.
        variants = ("index",) if baseline in ("PyG", "eager torch") else ("index", "ptr")
        for variant in variants:
            implementations[f"{baseline}/{variant}"] = partial(compute_attention, weighted_sum, variant)
    if include_slow:
        implementations["torch.compile"] = compile_baseline(lambda: compute_attention(weighted_sums["PyG"], "index"))
    inputs = (query_score, key_score, value)
    yield Case("neighbor_attention", inputs, implementations, count_aggregation_bytes(edges, value))
