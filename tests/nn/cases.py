"""Small graphs and comparisons that the layer tests share."""

import torch
from torch_geometric import EdgeIndex

import kgfast


def make_random_edges(num_sources=9, num_targets=9, num_edges=30):
    """Returns an unsorted `edge_index` with a self-loop and a duplicate. The last source and target are isolated."""
    edges = torch.stack([torch.randint(num_sources - 1, (num_edges,)), torch.randint(num_targets - 1, (num_edges,))])
    edges[:, 3] = 1
    edges[:, -1] = edges[:, 0]
    return edges


def make_distinct_edges(num_sources=9, num_targets=9):
    edges = make_random_edges(num_sources, num_targets).unique(dim=1)
    return edges[:, torch.randperm(edges.shape[1])]


def make_adjacency(edges, size, values=None):
    """Returns an uncoalesced COO matrix whose rows are targets."""
    values = torch.ones(edges.shape[1], device=edges.device) if values is None else values
    return torch.sparse_coo_tensor(edges.flip(0), values, (*size[::-1], *values.shape[1:]), check_invariants=True)


EDGE_FORMATS = {
    "int64": lambda edges, size: edges.clone(),
    "int32": lambda edges, size: edges.int(),
    "strided": lambda edges, size: edges.T.contiguous().T,
    "EdgeIndex": lambda edges, size: EdgeIndex(edges.clone(), sparse_size=size),
    "uncoalesced": make_adjacency,
    "coo": lambda edges, size: make_adjacency(edges, size).coalesce(),
    "csr": lambda edges, size: make_adjacency(edges, size).to_sparse_csr(),
    "csc": lambda edges, size: make_adjacency(edges, size).to_sparse_csc(),
    "Graph": kgfast.Graph.from_edge_index,
}


def _make_typed_graph(num_sources, num_targets, num_edges):
    edges = make_random_edges(num_sources, num_targets, num_edges)
    edge_type = torch.randint(3, (num_edges,))
    return kgfast.Graph.from_edge_index(edges, (num_sources, num_targets), edge_type, num_relations=3)


def _make_homogeneous_inputs(num_nodes, _, num_edges):
    return torch.randn(num_nodes, 4), make_random_edges(num_nodes, num_nodes, num_edges)


def _make_bipartite_inputs(num_sources, num_targets, num_edges):
    return (torch.randn(num_sources, 4), torch.randn(num_targets, 6)), make_random_edges(
        num_sources, num_targets, num_edges
    )


def _make_inputs_without_x_dst(num_sources, num_targets, num_edges):
    x = (torch.randn(num_sources, 4), None)
    return x, EdgeIndex(make_random_edges(num_sources, num_targets, num_edges), sparse_size=(num_sources, num_targets))


def _make_typed_inputs(num_sources, num_targets, num_edges):
    return torch.randn(num_sources, 4), _make_typed_graph(num_sources, num_targets, num_edges)


def _make_lan():
    return kgfast.LAN(4, kgfast.LogicRules(_make_typed_graph(9, 9, 30)), sampled_neighbors=3)


# name: (constructor, function from `(num_sources, num_targets, num_edges)` to the arguments of `forward`)
LAYERS = {
    "DANLayer": (lambda: kgfast.DANLayer(4, 3, heads=2, residual=True), _make_homogeneous_inputs),
    "DANLayer lazy pair": (
        lambda: kgfast.DANLayer(-1, 3, heads=2, concat=False, residual=True),
        _make_bipartite_inputs,
    ),
    "DANLayer sized by an EdgeIndex": (lambda: kgfast.DANLayer(4, 3), _make_inputs_without_x_dst),
    "DAN": (lambda: kgfast.DAN(4, 1, heads=2), _make_homogeneous_inputs),
    "AutoDistiller": (lambda: kgfast.AutoDistiller(4, 6, None), lambda n, *_: (torch.randn(n, 4), torch.randn(n, 6))),
    "Aggregator mean": (lambda: kgfast.Aggregator(4, 3), _make_typed_inputs),
    "Aggregator lstm": (lambda: kgfast.Aggregator(4, 3, "tanh", "lstm"), _make_typed_inputs),
    "LogicRules": (lambda: _make_lan().rules, lambda *sizes: (_make_typed_graph(*sizes), None)),
    "LAN": (_make_lan, lambda *sizes: (*_make_typed_inputs(*sizes), 1)),
    "NeighborT": (
        lambda: kgfast.NeighborT(_make_lan(), dropout=0.0),
        lambda *sizes: (*_make_typed_inputs(*sizes), torch.randint(3, sizes[1:2])),
    ),
}


def randomize_parameters(module):
    """Randomizes all parameters in place, so that no zero bias or unit scale can hide a missing term."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(std=0.5)
    return module


def compute_output_and_grads(out, inputs):
    """Returns `out`, followed by the gradients of a fixed, non-uniform weighted sum of it with respect to `inputs`."""
    grad_output = torch.arange(out.numel(), dtype=torch.float64).cos().view(out.shape).to(out)
    return [out, *torch.autograd.grad(out, list(inputs), grad_output, materialize_grads=True)]


def assert_near(actual, expected, tolerance):
    """Compares lists of tensors across dtypes and devices, relative to each expected tensor's largest entry."""
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        scale = max(1.0, expected_tensor.detach().abs().max().item())
        torch.testing.assert_close(actual_tensor.to(expected_tensor), expected_tensor, rtol=0, atol=tolerance * scale)
