"""Hooks, patches and explainers have the same effect on the drop-in layers as on PyG's."""

import functools

import pytest
import torch
from torch_geometric import nn as pyg_nn
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import get_num_hops

import kgfast
from kgfast import pyg as drop_ins
from support.drop_ins import ATTENTION_NAMES, LAYER_NAMES, assert_same, compute_results, make_example

pytestmark = pytest.mark.filterwarnings("ignore:.*torch-scatter")


@pytest.mark.parametrize("name", LAYER_NAMES)
@pytest.mark.parametrize("step", ["propagate", "message", "aggregate"])
def test_hook_runs_until_it_is_removed(name, step, pyg_forward_calls):
    layer, arguments = make_example(name, drop_ins)
    original, _ = make_example(name)
    handles = [getattr(conv, f"register_{step}_forward_hook")(lambda _, __, out: 3 * out) for conv in (layer, original)]
    assert_same(compute_results(layer, arguments), compute_results(original, arguments))
    handles[0].remove()
    pyg_forward_calls.clear()
    layer(*arguments)
    assert not pyg_forward_calls


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_global_forward_hooks_see_the_same_modules_as_in_pyg(name, pyg_forward_calls):
    def record_and_double(module, _, output):
        module_names.append(type(module).__name__)
        return 2 * output

    results = []
    for layer, arguments in (make_example(name), make_example(name, drop_ins)):
        module_names = []
        with torch.nn.modules.module.register_module_forward_hook(record_and_double):
            results.append((compute_results(layer, arguments), module_names))
    assert results[1][1] == results[0][1]
    assert_same(results[1][0], results[0][0])
    pyg_forward_calls.clear()
    layer(*arguments)
    assert not pyg_forward_calls


@pytest.mark.parametrize("name", ATTENTION_NAMES)
@pytest.mark.parametrize("uses_hook", [True, False], ids=["hook", "forward"])
def test_hooks_and_patches_on_linear_layers_apply(name, uses_hook):
    layer, arguments = make_example(name, drop_ins, edge_dim=3)
    original, _ = make_example(name, edge_dim=3)
    for child in (*layer.children(), *original.children()):
        if not isinstance(child, pyg_nn.Linear):
            continue
        if uses_hook:
            child.register_forward_hook(lambda _, __, out: out.tanh())
        else:
            child.forward = lambda x, forward=child.forward: forward(x).tanh()
    arguments = (*arguments, torch.randn(30, 3))
    assert_same(compute_results(layer, arguments), compute_results(original, arguments))


@pytest.mark.parametrize("name", ATTENTION_NAMES)
@pytest.mark.parametrize("algorithm", [lambda: GNNExplainer(epochs=3), AttentionExplainer], ids=["masks", "attention"])
@pytest.mark.parametrize("switched", [False, True], ids=["built", "switched"])
def test_explainers_find_the_same_edges(name, algorithm, switched):
    masks = []
    for layer, arguments in (make_example(name), make_example(name, pyg_nn if switched else drop_ins)):
        model = pyg_nn.Sequential("x, edge_index", [(layer, "x, edge_index -> x")])
        model = kgfast.accelerate(model) if masks and switched else model
        config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
        explainer = Explainer(model, algorithm(), "model", config, edge_mask_type="object")
        torch.manual_seed(1)
        masks.append(explainer(arguments[0].detach(), arguments[1], index=0).edge_mask)
        assert get_num_hops(model) == 1
    assert masks[0].any()
    assert_same(masks[1], masks[0])


@pytest.mark.parametrize("name", ATTENTION_NAMES)
def test_edge_masks_apply_after_accelerating_an_explained_layer(name):
    original, arguments = make_example(name)
    make_example(name, drop_ins)  # PyG generates the drop-in's `propagate` for its first instance
    layer, _ = make_example(name)
    set_masks(layer, torch.ones(30), arguments[1])
    clear_masks(layer)
    kgfast.accelerate(layer)
    edge_mask = torch.rand(30)
    for masked_layer in (original, layer):
        set_masks(masked_layer, edge_mask, arguments[1])
    assert_same(layer(*arguments), original(*arguments))


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_patch_of_the_pyg_class_applies(name, monkeypatch):
    layer, arguments = make_example(name, drop_ins)
    original, _ = make_example(name)
    unpatched = original(*arguments)
    message = getattr(pyg_nn, name).message
    doubled = functools.wraps(message)(lambda *args, **kwargs: 2 * message(*args, **kwargs))
    monkeypatch.setattr(getattr(pyg_nn, name), "message", doubled)
    assert_same(layer(*arguments), original(*arguments))
    assert not torch.allclose(layer(*arguments), unpatched)
