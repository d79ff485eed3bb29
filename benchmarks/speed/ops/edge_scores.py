"""`edge_scores` as a dot product and as GATv2's additive score, compared with PyG and `torch.sparse`."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

import kgfast
from speed.baselines import build_multi_head_csr, compile_baseline
from speed.graphs import Edges
from speed.harness import KGFAST, Case
from speed.shapes import Shape

BASE_SHAPE = Shape()
SWEPT_FIELDS = ("heads",)


def build_cases(shape: Shape, edges: Edges, include_slow: bool) -> Iterator[Case]:
    source, target = edges.index
    num_heads = shape.heads
    options = {"dtype": shape.torch_dtype, "device": edges.device, "requires_grad": True}
    query = torch.randn(edges.num_nodes, num_heads, shape.head_width, **options)
    key = torch.randn(edges.num_nodes, num_heads, shape.head_width, **options)
    attention = torch.randn(num_heads, shape.head_width, **options)
    graph = kgfast.Graph.from_edge_index(edges.index, edges.num_nodes)
    ptr, column = build_multi_head_csr(edges, num_heads)
    pattern_size = (num_heads * edges.num_nodes, num_heads * edges.num_nodes)
    pattern = torch.sparse_csr_tensor(ptr, column, query.new_zeros(len(column)), pattern_size, check_invariants=False)

    def score_with_sampled_addmm() -> Tensor:
        # The rows of `pattern` are ordered by (head, node), and its columns by (node, head).
        products = torch.sparse.sampled_addmm(pattern, query.transpose(0, 1).flatten(0, 1), key.flatten(0, 1).T, beta=0)
        return products.values().view(num_heads, -1).T

    def score_as_gatv2() -> Tensor:
        return (leaky_relu(query.index_select(0, target) + key.index_select(0, source), 0.2) * attention).sum(2)

    dot_implementations = {
        KGFAST: lambda: kgfast.edge_scores(query, key, graph),
        "PyG": lambda: (query.index_select(0, target) * key.index_select(0, source)).sum(2),
        "torch.sparse/sampled_addmm": score_with_sampled_addmm,
    }
    gatv2_implementations = {
        KGFAST: lambda: kgfast.edge_scores(query, key, graph, attention=attention),
        "PyG": score_as_gatv2,
    }
    # Forward accesses a key, two int32 indices and the float32 scores per edge, and a query per node.
    forward_bytes = len(edges) * (key[0].nbytes + 8 + 4 * num_heads) + query.nbytes
    backward_bytes = 2 * forward_bytes  # once for the queries' gradient and once for the keys'
    for name, implementations, inputs in (
        ("dot", dot_implementations, (query, key)),
        ("GATv2", gatv2_implementations, (query, key, attention)),
    ):
        if include_slow:
            implementations["torch.compile"] = compile_baseline(implementations["PyG"])
        yield Case(f"edge_scores, {name}", inputs, implementations, (forward_bytes, forward_bytes + backward_bytes))
