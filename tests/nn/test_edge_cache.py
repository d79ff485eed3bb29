"""The edge cache under activation checkpointing and CUDA graph capture."""

import gc
import weakref
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from nn.cases import EDGE_FORMATS, make_distinct_edges, make_random_edges, randomize_parameters
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import kgfast
from kgfast import pyg
from kgfast.nn._edges import as_graph
from support.drop_ins import fuse_small_graphs  # noqa: F401

pytestmark = pytest.mark.usefixtures("fuse_small_graphs")

# name: (constructor, the arguments after `x` and `edge_index`)
CASES = {
    "GATConv": (partial(pyg.GATConv, 4, 2, heads=2), ()),
    "GATConv edge_attr": (partial(pyg.GATConv, 4, 2, heads=2, edge_dim=3), ("edge_attr",)),
    "GATv2Conv": (partial(pyg.GATv2Conv, 4, 2, heads=2), ()),
    "TransformerConv": (partial(pyg.TransformerConv, 4, 2, heads=2), ()),
    "TransformerConv edge_attr": (partial(pyg.TransformerConv, 4, 2, heads=2, edge_dim=3), ("edge_attr",)),
    "RGCNConv": (partial(pyg.RGCNConv, 4, 4, 3), ("edge_type",)),
    "DANLayer": (partial(kgfast.DANLayer, 4, 2, heads=2), ()),
    "DANLayer loops": (partial(kgfast.DANLayer, 4, 4, add_self_loops=True, edge_dim=3), ("edge_attr",)),
    "DANLayer fill": (partial(kgfast.DANLayer, 4, 4, add_self_loops=True, edge_dim=3, fill_value=0.5), ("edge_attr",)),
    "DAN": (partial(kgfast.DAN, 4, 1, num_relations=3), ("edge_type",)),
}
# These build a graph whose shapes do not depend on the values in `edge_index`.
STATIC_SHAPE_CASES = ["TransformerConv", "TransformerConv edge_attr", "DANLayer"]


def should_save_result(context, op, *args, **kwargs):
    """Saves all but in-place ops and the buffers that they write, which torch cannot restore, as in PyG's scatter."""
    return not (op._schema.is_mutable or "empty" in op.name() or "zeros" in op.name())


POLICIES = {"save matmuls": [torch.ops.aten.mm.default, torch.ops.aten.addmm.default], "save all": should_save_result}


def make_case(name, device="cpu"):
    """Returns a layer and its arguments, with an `edge_index` that is not cached yet."""
    make_layer, argument_names = CASES[name]
    edge_inputs = {"edge_attr": torch.randn(30, 3), "edge_type": torch.randint(3, (30,))}
    arguments = [torch.randn(9, 4), make_random_edges(), *(edge_inputs[key] for key in argument_names)]
    arguments = [argument.to(device) for argument in arguments]
    arguments[0].requires_grad_()
    return randomize_parameters(make_layer()).to(device), arguments


def run_step(layer, arguments, forward=None):
    output = (forward or layer)(*arguments)
    inputs = [arguments[0], *layer.parameters()]
    return [output, *torch.autograd.grad(output.sin().sum(), inputs, materialize_grads=True)]


def checkpoint_selectively(layer, policy):
    make_contexts = partial(create_selective_checkpoint_contexts, POLICIES[policy])
    return partial(checkpoint, layer, use_reentrant=False, context_fn=make_contexts)


@contextmanager
def forbid_syncs_as_in_capture(gpu):
    """Reports capture on the simulated GPU, where the ops still run at once, and asserts that none synchronizes."""
    gpu.syncs.clear()
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
        yield
    assert gpu.syncs == []


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", CASES)
def test_selective_checkpointing_with_new_edges(native, name, policy):
    layer, arguments = make_case(name, native.device)
    actual = run_step(layer, arguments, checkpoint_selectively(layer, policy))
    assert_close(actual, run_step(layer, arguments))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("edge_format", ["EdgeIndex", "csr", "Graph"])
@pytest.mark.parametrize("name", ["GATConv", "DANLayer"])
def test_selective_checkpointing_with_other_edge_formats(name, edge_format):
    layer, (x, _) = make_case(name)
    arguments = [x, EDGE_FORMATS[edge_format](make_distinct_edges(), (9, 9))]
    actual = run_step(layer, arguments, checkpoint_selectively(layer, "save matmuls"))
    assert_close(actual, run_step(layer, arguments))


def test_selective_checkpointing_converts_edges_once(conversions):
    layer, arguments = make_case("GATConv")
    run_step(layer, arguments, checkpoint_selectively(layer, "save matmuls"))
    assert len(conversions) == 1


@pytest.mark.parametrize("name", CASES)
def test_capture_of_cached_edges_does_not_sync(gpu, name):
    layer, arguments = make_case(name, "cuda")
    expected = run_step(layer, arguments)
    with forbid_syncs_as_in_capture(gpu):
        actual = run_step(layer, arguments)
    assert_close(actual, expected)


@pytest.mark.parametrize(("name", "edited_argument"), [(name, 1) for name in CASES] + [("RGCNConv", 2), ("DAN", 2)])
def test_capture_asserts_on_the_device_that_edges_are_unchanged(gpu, name, edited_argument):
    layer, arguments = make_case(name, "cuda")
    layer(*arguments)
    arguments[edited_argument].data.zero_()
    with forbid_syncs_as_in_capture(gpu), pytest.raises(RuntimeError, match="changed after the layer was captured"):
        layer(*arguments)


@pytest.mark.parametrize("name", STATIC_SHAPE_CASES)
def test_capture_of_new_edges_includes_the_conversion(gpu, name):
    layer, arguments = make_case(name, "cuda")
    with forbid_syncs_as_in_capture(gpu):
        actual = run_step(layer, arguments)
        arguments[1].copy_(arguments[1].flip(0))
        actual_flipped = run_step(layer, arguments)
        with pytest.raises(RuntimeError, match=r"edge_index.* out of range"):
            layer(arguments[0], arguments[1] + 9, *arguments[2:])
    assert_close(actual_flipped, run_step(layer, arguments))
    assert_close(actual, run_step(layer, [arguments[0], arguments[1].flip(0), *arguments[2:]]))


@pytest.mark.parametrize("name", [name for name in CASES if name not in STATIC_SHAPE_CASES])
def test_capture_of_new_edges_with_dynamic_shapes_asks_for_a_warm_up(gpu, name):
    layer, arguments = make_case(name, "cuda")
    with forbid_syncs_as_in_capture(gpu), pytest.raises(RuntimeError, match="call the layer once with the same"):
        layer(*arguments)


def test_captured_graph_stays_allocated_until_edge_index_is_freed(gpu):
    edge_index = make_random_edges().cuda()
    graph_reference = weakref.ref(as_graph(edge_index, (9, 9), False))
    with forbid_syncs_as_in_capture(gpu):
        as_graph(edge_index, (9, 9), False)
    for node in (0, 1):
        as_graph(edge_index.fill_(node), (9, 9), False)
    assert graph_reference() is not None
    del edge_index
    gc.collect()
    assert graph_reference() is None


@pytest.mark.parametrize("name", CASES)
def test_graph_input_does_not_sync_after_the_first_call(gpu, name):
    layer, arguments = make_case(name, "cuda")
    expected = run_step(layer, arguments)
    edge_type = arguments.pop() if CASES[name][1] == ("edge_type",) else None
    arguments[1] = kgfast.Graph.from_edge_index(arguments[1], 9, edge_type)
    layer(*arguments)
    gpu.syncs.clear()
    actual = run_step(layer, arguments)
    assert gpu.syncs == []
    assert_close(actual, expected)
