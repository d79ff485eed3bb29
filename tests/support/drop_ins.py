"""Fixtures, example layers and comparisons for tests of the PyG drop-in layers."""

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg_nn

from kgfast.pyg import attention

ATTENTION_NAMES = ["GATConv", "GATv2Conv", "TransformerConv"]
LAYER_NAMES = [*ATTENTION_NAMES, "RGCNConv"]


@pytest.fixture
def fuse_small_graphs(monkeypatch):
    """Runs the kernels on graphs of any size. By default, graphs as small as a test's would run PyG's code."""
    monkeypatch.setattr(attention, "MIN_FUSED_MESSAGE_ELEMENTS", 0)


def flatten_tuples(value):
    """Returns the items of nested tuples that are not None."""
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in flatten_tuples(item)]
    return [] if value is None else [value]


def compute_results(layer, arguments, options=None):
    """Returns the layer's outputs, the gradients of its inputs and parameters, and the next random number."""
    torch.manual_seed(1)
    outputs = flatten_tuples(layer(*arguments, **options or {}))
    next_random_number = torch.rand(())  # equal only if two layers consumed the same random numbers
    outputs = [output if output.layout == torch.strided else output.to_dense() for output in outputs]

    generator = torch.Generator().manual_seed(2)
    differentiable_outputs = [output for output in outputs if output.requires_grad]
    loss = sum((out * torch.randn(out.shape, generator=generator).to(out)).sum() for out in differentiable_outputs)
    inputs = dict(enumerate(flatten_tuples(tuple(arguments)))) | dict(layer.named_parameters())
    leaves = {
        name: value
        for name, value in inputs.items()
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value) and value.requires_grad
    }
    grads = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True, materialize_grads=True)
    return {
        "outputs": [output.as_tensor() if isinstance(output, EdgeIndex) else output for output in outputs],
        "next random number": next_random_number,
        **{f"grad {name}": grad for name, grad in zip(leaves, grads, strict=True)},
    }


def assert_same(actual, expected, dtype=torch.float32):
    tolerance = 1e-10 if dtype == torch.float64 else 2e-4
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def randomize_biases(layer):
    """A new layer's biases are zero, which would hide a missing term."""
    with torch.no_grad():
        for parameter in layer.parameters():
            if not torch.nn.parameter.is_lazy(parameter) and parameter.dim() == 1:
                parameter.normal_()
    return layer


def make_example(name, module=pyg_nn, **options):
    """Returns a layer and its arguments, which do not depend on `module`. `name` is a class or its name in `module`."""
    torch.manual_seed(0)
    cls = getattr(module, name) if isinstance(name, str) else name
    is_typed = issubclass(cls, pyg_nn.RGCNConv)
    layer = randomize_biases(cls(4, 4, 3, **options) if is_typed else cls(4, 2, heads=2, **options))
    x = torch.randn(9, 4, requires_grad=True)
    edge_index = torch.randint(9, (2, 30))
    edge_type = torch.randint(3, (30,))
    return layer, (x, edge_index, edge_type) if is_typed else (x, edge_index)
