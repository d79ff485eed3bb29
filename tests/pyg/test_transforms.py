"""The drop-in layers under `torch.func`, tracing, TorchScript and `torch.compile`."""

import inspect
import subprocess
import sys
import textwrap

import pytest
import torch
import torch_geometric

import kgfast
from kgfast import pyg as drop_ins
from support.drop_ins import LAYER_NAMES, assert_same, compute_results, make_example

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_second_derivatives_and_transforms_match(name):
    results = []
    for layer, (x, *edges) in (make_example(name), make_example(name, drop_ins)):
        (grad_x,) = torch.autograd.grad(layer(x, *edges).square().sum(), x, create_graph=True)
        second_derivatives = torch.autograd.grad(grad_x.square().sum(), list(layer.parameters()))
        results.append((second_derivatives, torch.func.jacrev(layer)(x, *edges)))
    assert_same(results[1], results[0])


class Wrapper(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edges):
        return self.layer(x, edges)


@pytest.mark.slow
def test_torchscript_compiles_a_model_with_a_drop_in():
    layer, arguments = make_example("TransformerConv", drop_ins)
    original, _ = make_example("TransformerConv")
    assert_same(torch.jit.script(Wrapper(layer))(*arguments), original(*arguments))


class InheritingConv(drop_ins.TransformerConv):
    pass


@pytest.mark.slow
def test_torchscript_compiles_a_subclass_of_a_drop_in():
    layer = InheritingConv(4, 3)
    arguments = (torch.randn(9, 4), torch.randint(9, (2, 30)))
    assert_same(torch.jit.script(Wrapper(layer))(*arguments), layer(*arguments))


@pytest.mark.slow
def test_torchscript_compiles_a_drop_in_and_then_pygs_layer(tmp_path):
    """Runs in a subprocess, because PyG generates each class's code once, for the first layer that needs it."""
    code = """
        import torch
        from torch_geometric import nn as pyg_nn
        from kgfast import pyg as drop_ins

        class Model(torch.nn.Module):
            def __init__(self, layer):
                super().__init__()
                self.layer = layer

            def forward(self, x, edge_index):
                return self.layer(x, edge_index)

        drop_ins.attention.MIN_FUSED_MESSAGE_ELEMENTS = 0
        x = torch.randn(9, 4)
        edge_index = torch.randint(9, (2, 30))
        for name in ("TransformerConv", "RGCNConv"):  # PyG 2.8 cannot script its own GATConv and GATv2Conv
            for module in (drop_ins, pyg_nn):
                is_typed = name == "RGCNConv"
                layer = getattr(module, name)(4, 4, 3)
                arguments = (x, edge_index, edge_index[0] % 3) if is_typed else (x, edge_index)
                expected = layer(*arguments)
                scripted = torch.jit.script(layer if is_typed else Model(layer))
                torch.testing.assert_close(scripted(*arguments), expected)
    """
    script = tmp_path / "script_layers.py"  # TorchScript reads the source from a file
    script.write_text(textwrap.dedent(code))
    subprocess.run([sys.executable, "-P", script], check=True)


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_generated_code_uses_no_function_of_kgfast(name):
    generated_module = sys.modules[make_example(name, drop_ins)[0].propagate.__module__]
    assert generated_module.is_sparse is torch_geometric.utils.is_sparse
    functions = [value for value in vars(generated_module).values() if inspect.isfunction(value)]
    assert not [function for function in functions if function.__module__ in ("kgfast.graph", "kgfast.nn._edges")]


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_a_trace_works_on_other_edges(name):
    layer, arguments = make_example(name, drop_ins)
    original, _ = make_example(name)
    flipped_arguments = (arguments[0], arguments[1].flip(0), *arguments[2:])
    assert_same(torch.jit.trace(layer, arguments, check_trace=False)(*flipped_arguments), original(*flipped_arguments))


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYER_NAMES)
def test_compiled_layers_run_the_kernels(name, native, fresh_compiler):
    options = {"edge_dim": 3} if name in ("GATConv", "TransformerConv") else {}
    layer, arguments = make_example(name, drop_ins, **options)
    original, _ = make_example(name, **options)
    arguments = (*arguments, torch.randn(30, 3)) if options else arguments
    layer, original, *arguments = (value.to(native.device) for value in (layer, original, *arguments))
    layer.compile(fullgraph=name != "RGCNConv", backend="aot_eager")
    assert_same(compute_results(layer, arguments), compute_results(original, arguments))


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYER_NAMES)
def test_compiled_layers_accept_a_graph(name, native, fresh_compiler):
    layer, (x, edge_index, *edge_type) = make_example(name, drop_ins)
    expected = layer(x, edge_index, *edge_type)
    layer.to(native.device).compile(fullgraph=name != "RGCNConv", backend="eager")
    graph = kgfast.Graph.from_edge_index(edge_index, 9, *edge_type).to(native.device)
    actual = layer(x.to(native.device), graph)
    assert actual._base is None
    assert_same(actual.cpu(), expected)
