"""Host synchronization in the drop-in layers, and capturing them in CUDA graphs."""

import subprocess
import sys
import textwrap

import pytest
import torch
from torch_geometric import nn as pyg_nn

import kgfast
from kgfast import pyg as drop_ins
from support import backends
from support.drop_ins import LAYER_NAMES, assert_same, make_example


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_cuda_step_syncs_only_to_validate_the_edge_cache(name, gpu):
    layer, arguments = make_example(name, drop_ins, **({} if name == "RGCNConv" else {"dropout": 0.5}))
    expected = layer.eval()(*arguments)
    arguments = [argument.detach().cuda() for argument in arguments]
    assert_same(layer.cuda()(*arguments).cpu(), expected)
    gpu.syncs.clear()
    layer.train()(*arguments).sum().backward()
    assert len(gpu.syncs) == len(arguments) - 1
    assert any(op_name.startswith("kgfast::") for op_name in gpu.launched_ops)


def capture_step(layer, get_arguments):
    """Returns a CUDA graph of a forward and backward pass, and the output and gradients that each replay writes."""
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(3):
            run_step(layer, get_arguments())
    torch.cuda.current_stream().wait_stream(side_stream)
    cuda_graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(cuda_graph):
        results = run_step(layer, get_arguments())
    return cuda_graph, results


def run_step(layer, arguments):
    output = layer(*arguments)
    gradients = torch.autograd.grad(output.square().sum(), [arguments[0], *layer.parameters()], materialize_grads=True)
    return [output.detach(), *gradients]


def make_cuda_example(name, module):
    layer, arguments = make_example(kgfast.DANLayer if name == "DANLayer" else name, module)
    x, *edges = (argument.detach().cuda() for argument in arguments)
    return layer.cuda(), [x.requires_grad_(), *edges]


@pytest.mark.parametrize("native", [backends.CUDA], indirect=True)
@pytest.mark.parametrize("uses_graph", [False, True], ids=["edge_index", "Graph"])
@pytest.mark.parametrize("name", [*LAYER_NAMES, "DANLayer"])
def test_cuda_graph_replay_matches_eager(name, uses_graph, native):
    layer, arguments = make_cuda_example(name, drop_ins)
    eager_layer, (_, *eager_edges) = make_cuda_example(name, pyg_nn)
    if uses_graph:
        arguments[1] = kgfast.Graph.from_edge_index(arguments[1], 9)
    cuda_graph, results = capture_step(layer, lambda: arguments)
    for _ in range(2):
        x = torch.randn_like(arguments[0]).requires_grad_()
        arguments[0].detach().copy_(x.detach())
        cuda_graph.replay()
        assert_same(results, run_step(eager_layer, [x, *eager_edges]))


@pytest.mark.parametrize("native", [backends.CUDA], indirect=True)
@pytest.mark.parametrize("name", ["TransformerConv", "DANLayer"])
def test_cuda_graph_replay_sorts_edges_that_were_computed_in_the_capture(name, native):
    layer, (x, edge_index) = make_cuda_example(name, drop_ins)
    eager_layer, _ = make_cuda_example(name, pyg_nn)
    cuda_graph, results = capture_step(layer, lambda: [x, edge_index.clone()])
    for _ in range(2):
        edge_index.random_(9)
        cuda_graph.replay()
        assert_same(results, run_step(eager_layer, [x.detach().requires_grad_(), edge_index]))


@pytest.mark.slow
@pytest.mark.parametrize("device", [backends.CUDA])
def test_cuda_graph_replay_on_changed_edges_fails(device):
    """Runs in a subprocess, because a device-side assertion invalidates the CUDA context."""
    code = f"""
        import torch
        from kgfast.pyg import GATConv

        layer = GATConv(4, 4).to("{device}").requires_grad_(False)
        x = torch.randn(9, 4, device="{device}")
        edge_index = torch.randint(9, (2, 30), device="{device}")
        layer(x, edge_index)
        cuda_graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(cuda_graph):
            layer(x, edge_index)
        for label in ("unchanged", "changed"):
            cuda_graph.replay()
            torch.cuda.synchronize()
            print("replayed", label, flush=True)
            edge_index.zero_()
    """
    process = subprocess.run([sys.executable, "-P", "-c", textwrap.dedent(code)], capture_output=True, text=True)
    assert "replayed unchanged" in process.stdout, process.stderr
    assert "replayed changed" not in process.stdout
    assert "device-side assert" in process.stderr
