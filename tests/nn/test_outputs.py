"""Every public layer and op returns base tensors, which support in-place ops, hooks and `detach_` as PyG's do."""

from functools import partial

import pytest
import torch
from nn.cases import LAYERS, make_adjacency, make_random_edges
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import kgfast
from kgfast import nn, pyg
from support.drop_ins import fuse_small_graphs  # noqa: F401
from support.op_inputs import make_attention_inputs, make_graph, make_loss_inputs, make_op_cases

pytestmark = [pytest.mark.filterwarnings("ignore:Sparse"), pytest.mark.usefixtures("fuse_small_graphs")]


def make_features(row_count=9):
    return torch.randn(row_count, 4, requires_grad=True)


def make_layer_call(name):
    make_layer, make_arguments = LAYERS[name]
    return partial(make_layer(), *make_arguments(9, 7, 30))


def make_attention_call(cls, options, return_weights=None):
    layer = cls(4, 3, heads=2, **options)
    return partial(layer, make_features(), make_random_edges(), return_attention_weights=return_weights)


def make_rgcn_call(**options):
    return partial(pyg.RGCNConv(4, 4, 3, **options), make_features(), make_random_edges(), torch.randint(3, (30,)))


def make_typed_call(function):
    graph = make_graph([0, 1, 2, 5])
    return partial(function, make_features(graph.num_sources), graph)


def make_op_call(op, arguments):
    for argument in arguments.values():
        if isinstance(argument, torch.Tensor) and argument.is_floating_point():
            argument.requires_grad_()
    return partial(op, **arguments)


def make_sparse_weights_call():
    layer = kgfast.DANLayer(4, 3)
    call = partial(layer, make_features(), make_adjacency(make_random_edges(), (9, 9)), return_attention_weights=True)
    return lambda: call()[1][1]


def make_pooling_call():
    graph = make_graph([0, 1, 2, 5])
    return partial(nn.RelationPooling(4), make_features(graph.num_targets), make_features(graph.num_sources), graph)


def make_masked_mean(x, graph):
    return nn.compute_neighbor_mean(x, graph, mask=torch.ones(graph.num_edges, 1))


CALLS = {name: partial(make_layer_call, name) for name in LAYERS}
for cls in (pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv, kgfast.DANLayer):
    without_addends = {"root_weight" if cls is pyg.TransformerConv else "bias": False}
    for options in ({}, {"concat": False}, {"aggr": "mean"}, without_addends):
        CALLS[f"{cls.__name__} {options}"] = partial(make_attention_call, cls, options)
    CALLS[f"{cls.__name__} max"] = partial(make_attention_call, cls, without_addends | {"aggr": "max"})
    CALLS[f"{cls.__name__} weights"] = partial(make_attention_call, cls, {}, True)
for transition in ("identity", "translation", "relu"):
    CALLS[f"Aggregator {transition}"] = lambda transition=transition: make_typed_call(
        kgfast.Aggregator(4, 3, transition, "max")
    )
for name in ("attention", "mean", "max", "dot", "gatv2", "softmax"):
    CALLS[f"op {name}"] = lambda name=name: make_op_call(*make_op_cases(degrees=[0, 1, 2, 5])[name])
for form in ("rows", "shared", "all"):
    for reduction in ("mean", "sum", "none"):
        CALLS[f"info_nce {form} {reduction}"] = lambda form=form, reduction=reduction: make_op_call(
            kgfast.info_nce, make_loss_inputs(form) | {"reduction": reduction}
        )
CALLS |= {
    "RGCNConv": make_rgcn_call,
    "RGCNConv without addends": partial(make_rgcn_call, root_weight=False, bias=False),
    "DANLayer sparse weights": make_sparse_weights_call,
    "DAN last": lambda: partial(kgfast.DAN(4, 0, output="last", norm=False), make_features(), make_random_edges()),
    "LAN tanh": lambda: make_typed_call(kgfast.LAN(4, kgfast.LogicRules(make_graph()), transition="tanh")),
    "NeighborT transformer": lambda: make_typed_call(LAYERS["NeighborT"][0]().eval().compute_transformer_term),
    "RelationPooling": make_pooling_call,
    "compute_neighbor_mean": partial(make_typed_call, nn.compute_neighbor_mean),
    "compute_neighbor_mean masked": partial(make_typed_call, make_masked_mean),
    "op attention weights": lambda: make_op_call(
        kgfast.neighbor_attention, make_attention_inputs() | {"return_weights": True}
    ),
    "op softmax 1-D": lambda: partial(
        kgfast.segment_softmax, torch.randn(3, requires_grad=True), torch.tensor([0, 2, 3])
    ),
}


@pytest.fixture(params=["native", "reference"])
def backend(request):
    with kgfast.use_backend(request.param):
        yield


def get_float_outputs(call):
    return [output for output in tree_leaves(call()) if output.is_floating_point()]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("name", CALLS)
def test_outputs_are_base_tensors(name):
    call = CALLS[name]()
    for output in get_float_outputs(call):
        assert output._base is None
        if output.requires_grad:
            gradients = []
            output.register_hook(gradients.append)
            output.mul_(3)
            # Stops at the output's original node, because a softmax cannot be differentiated after an in-place edit.
            original_node = torch.autograd.graph.GradientEdge(*output.grad_fn.next_functions[0])
            torch.autograd.grad(output.sum(), [original_node])
            assert_close(gradients, [torch.full_like(output, 3)])
        assert not output.detach_().requires_grad

    with torch.no_grad():
        outputs = get_float_outputs(call)
    for output in outputs:
        addend = torch.ones_like(output, requires_grad=True)
        output += addend
        assert_close(torch.autograd.grad(output.sum(), addend)[0], torch.ones_like(addend))


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("name", [name for name in CALLS if "Conv" in name or name.startswith(("DANLayer {", "Agg"))])
def test_clipping_hook_applies_before_in_place_relu(name):
    """The output shares memory with a kernel's result, so this also fails if a backward pass reads that result."""
    call = CALLS[name]()
    parameters = [*call.func.parameters(), *[x for x in call.args[:1] if x.requires_grad]]
    gradients = []
    for relu in (torch.relu, torch.relu_):
        output = get_float_outputs(call)[0]
        output.register_hook(lambda gradient: gradient.clamp(max=0.01))
        gradients.append(torch.autograd.grad(relu(output).sum(), parameters, materialize_grads=True))
    assert_close(*gradients)
