"""`kgfast.accelerate`, and subclasses of PyG's layers and of the drop-ins."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch_geometric import nn as pyg_nn

import kgfast
from kgfast import pyg as drop_ins
from support.drop_ins import LAYER_NAMES, assert_same, compute_results, make_example

pytestmark = pytest.mark.filterwarnings("ignore:.*torch-scatter")


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_accelerate_switches_a_layer_and_keeps_its_parameters(name, native, pyg_forward_calls):
    layer, arguments = make_example(name)
    expected = compute_results(layer, arguments)
    parameters = list(layer.parameters())
    model = torch.nn.ModuleList([layer])
    assert kgfast.accelerate(kgfast.accelerate(model)) is model
    assert model[0] is layer
    assert type(layer) is getattr(drop_ins, name)
    assert all(after is before for after, before in zip(layer.parameters(), parameters, strict=True))
    pyg_forward_calls.clear()
    arguments = [argument.to(native.device) for argument in arguments]
    for layer_copy in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(layer_copy.to(native.device)(*arguments).cpu(), expected["outputs"][0])
    assert not pyg_forward_calls


def test_pykeen_resolver_finds_no_duplicate_layer_names():
    """PyKEEN builds this resolver at import time."""
    layers = pytest.importorskip("class_resolver").ClassResolver.from_subclasses(pyg_nn.MessagePassing, suffix="Conv")
    assert layers.lookup("rgcn") is pyg_nn.RGCNConv


class ExtraMethod(pyg_nn.GATConv):
    def describe(self):
        return "mine"


class CustomMessage(pyg_nn.GATConv):
    def message(self, x_j, alpha):
        return alpha.unsqueeze(-1) * x_j.sin()


class CustomForward(pyg_nn.GATConv):
    def forward(self, x, edge_index):
        return 2 * super().forward(x, edge_index)


class CustomPropagate(pyg_nn.GATConv):
    def propagate(self, *arguments, **options):
        return 2 * pyg_nn.MessagePassing.propagate(self, *arguments, **options)


def test_accelerate_switches_a_subclass_with_default_message_passing(pyg_forward_calls):
    layer, arguments = make_example(ExtraMethod)
    expected = compute_results(layer, arguments)
    kgfast.accelerate(layer)
    pyg_forward_calls.clear()
    for layer_copy in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(layer_copy, ExtraMethod)
        assert layer_copy.describe() == "mine"
        assert_same(compute_results(layer_copy, arguments), expected)
    assert not pyg_forward_calls


@pytest.mark.parametrize("cls", [CustomMessage, CustomForward, CustomPropagate, pyg_nn.FastRGCNConv])
def test_accelerate_skips_a_subclass_with_custom_message_passing(cls):
    assert type(kgfast.accelerate(make_example(cls)[0])) is cls


def test_accelerate_rejects_a_non_module():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        kgfast.accelerate([make_example("GATConv")[0]])


@pytest.mark.parametrize("pyg_subclass", [CustomMessage, CustomPropagate])
def test_subclass_of_a_drop_in_runs_its_overrides(pyg_subclass):
    steps = {name: vars(pyg_subclass)[name] for name in ("message", "propagate") if name in vars(pyg_subclass)}
    if pyg_subclass is CustomMessage:
        del steps["propagate"]  # which PyG may have generated
    cls = type(f"Our{pyg_subclass.__name__}", (drop_ins.GATConv,), steps | {"__module__": __name__})
    assert_same(compute_results(*make_example(cls)), compute_results(*make_example(pyg_subclass)))


def test_pyg_model_matches_after_to_hetero(pyg_forward_calls):
    x = {"a": torch.randn(7, 4), "b": torch.randn(5, 3)}
    edges = {("a", "to", "b"): torch.randint(5, (2, 20)), ("b", "from", "a"): torch.randint(5, (2, 20))}
    results = []
    for accelerate_order in (None, "before", "after"):
        torch.manual_seed(0)
        model = pyg_nn.GAT((-1, -1), 8, 2, heads=2, v2=True, add_self_loops=False, dropout=0.3)
        model = pyg_nn.to_hetero(
            kgfast.accelerate(model) if accelerate_order == "before" else model, (list(x), list(edges))
        )
        pyg_forward_calls.clear()
        results.append((kgfast.accelerate(model) if accelerate_order == "after" else model)(x, edges))
        assert bool(pyg_forward_calls) == (accelerate_order is None)
        assert_same(results[-1], results[0])


def test_accelerate_accepts_a_subclass_without_a_source_file(pyg_forward_calls):
    layer, arguments = make_example(type("Typed", (pyg_nn.GATConv,), {"__module__": "builtins"}))
    assert_same(copy.deepcopy(kgfast.accelerate(layer))(*arguments), make_example("GATConv")[0](*arguments))
    assert len(pyg_forward_calls) == 1


@pytest.mark.slow
def test_kgfast_does_not_import_pyg():
    code = "import sys, kgfast, torch; kgfast.accelerate(torch.nn.ReLU()); assert 'torch_geometric' not in sys.modules"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
