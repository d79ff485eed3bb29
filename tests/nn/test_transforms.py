"""The layers under torch.func, second derivatives, tracing and export."""

import copy

import pytest
import torch
from nn.cases import assert_near, compute_output_and_grads, make_random_edges, randomize_parameters
from torch import func, nn
from torch.testing import assert_close

import kgfast
from kgfast import DAN, DANLayer, Graph
from support import exporters

LAYER_FACTORIES = {
    "plain": lambda: DANLayer(4, 3, heads=2, residual=True),
    "loops": lambda: DANLayer(4, 3, heads=2, concat=False, add_self_loops=True, flow="target_to_source"),
    "bounded": lambda: DANLayer(4, 3, bounded=True, aggr="max"),
    "DAN": lambda: DAN(4, 1),
}
parametrize_layer = pytest.mark.parametrize("name", LAYER_FACTORIES)


def make_case(name, device):
    return (
        randomize_parameters(LAYER_FACTORIES[name]()).to(device),
        torch.randn(9, 4, device=device),
        make_random_edges().to(device),
    )


@parametrize_layer
def test_per_sample_gradients(native, name):
    layer, x, edges = make_case(name, native.device)
    batch = torch.stack([x, x.flip(0)])
    parameters = dict(layer.named_parameters())

    def compute_loss(parameters, x):
        return func.functional_call(layer, parameters, (x, edges)).sin().sum()

    actual = func.vmap(func.grad(compute_loss), (None, 0))(parameters, batch)
    # This runs the kernels, so it also checks that the transform left no unusable graph in the cache.
    for index, sample in enumerate(batch):
        expected = torch.autograd.grad(compute_loss(parameters, sample), list(parameters.values()))
        assert_near([grad[index] for grad in actual.values()], expected, 1e-5)


@parametrize_layer
def test_vmap_over_a_stack_of_models(native, name):
    layer, x, edges = make_case(name, native.device)
    other_layer, _, _ = make_case(name, native.device)
    stacked_state = func.stack_module_state([layer, other_layer])
    meta_layer = copy.deepcopy(layer).to("meta")
    actual = func.vmap(lambda state: func.functional_call(meta_layer, state, (x, edges)))(stacked_state)
    assert_near(actual, [layer(x, edges), other_layer(x, edges)], 1e-5)


def test_vmap_over_graphs(native):
    layer, x, edges = make_case("plain", native.device)
    batch = torch.stack([edges, edges.flip(0)])
    assert_close(func.vmap(layer, (None, 0))(x, batch), torch.stack([layer(x, edge_index) for edge_index in batch]))


@parametrize_layer
def test_second_derivatives(native, name):
    layer, x, edges = make_case(name, native.device)
    direction = torch.randn_like(x)
    actual = torch.autograd.functional.vhp(lambda x: layer(x, edges).sin().sum(), x, direction)[1]
    hessian = func.hessian(lambda x: layer(x, edges).sin().sum())(x)
    assert_near([actual], [torch.tensordot(hessian, direction)], 1e-4)


def test_batched_gradients_after_an_ordinary_forward_pass(native):
    layer, x, edges = make_case("plain", native.device)
    for function in (lambda x: layer(x, edges), lambda x: layer(x, edges, return_attention_weights=True)[1][1]):
        assert_close(torch.autograd.functional.jacobian(function, x, vectorize=True), func.jacrev(function)(x))


class Layers(nn.Module):
    """Each way of building a graph, for homogeneous and for bipartite inputs."""

    def __init__(self):
        super().__init__()
        self.first = DANLayer(4, 3, heads=2, residual=True)
        self.second = DANLayer((6, 4), 3, heads=2, concat=False, add_self_loops=True, edge_dim=2)
        self.third = DANLayer((3, 6), 3, bounded=True, aggr="mean", flow="target_to_source")

    def forward(self, x, x_dst, edges, bipartite_edges, edge_attr):
        hidden = self.first(x, edges)
        return self.third((self.second((hidden, x_dst), bipartite_edges, edge_attr), hidden), bipartite_edges)

    @staticmethod
    def make_inputs(num_nodes, num_targets, num_edges):
        edges = torch.randint(num_nodes - 1, (2, num_edges + 3))
        bipartite_edges = torch.stack(
            [torch.randint(num_nodes, (num_edges,)), torch.randint(num_targets, (num_edges,))]
        )
        return torch.randn(num_nodes, 4), torch.randn(num_targets, 4), edges, bipartite_edges, torch.randn(num_edges, 2)


class Ops(nn.Module):
    def __init__(self):
        super().__init__()
        self.relation = nn.Parameter(torch.empty(3, 2, 4))

    def forward(self, value, edges, edge_type, ptr):
        graph = Graph.from_edge_index(edges, value.shape[0], edge_type, num_relations=3)
        score = value.sum(2)
        options = {"relation": self.relation, "compose": "reflect", "return_weights": True}
        out, weights = kgfast.neighbor_attention(score, score, value, graph, **options)
        out = (out + kgfast.neighbor_aggregate(value, graph, weight=weights, reduce="max")).flatten(1)
        row_ids = torch.arange(out.shape[0])
        extra = {"extra_keys": torch.stack([row_ids // 2, row_ids // 3], 1), "extra_logits": score}
        loss = kgfast.info_nce(out, out, row_ids.flip(0), edges[0], label_smoothing=0.1, reduction="none", **extra)
        return kgfast.segment_softmax(out, ptr) + loss[:, None]

    @staticmethod
    def make_inputs(num_nodes, num_segments, num_edges):
        ptr = torch.linspace(0, num_nodes, num_segments + 1).long()
        return (
            torch.randn(num_nodes, 2, 4),
            torch.randint(num_nodes - 1, (2, num_edges)),
            torch.randint(3, (num_edges,)),
            ptr,
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("model_class", [Layers, Ops])
@pytest.mark.parametrize(
    "record", [exporters.trace_module, exporters.export_module, exporters.export_onnx, exporters.export_onnx_by_tracing]
)
def test_recorded_program_accepts_other_graphs(model_class, record):
    model = randomize_parameters(model_class()).eval()
    example = model_class.make_inputs(9, 7, 30)
    model(*example)  # so that there is a cached graph, which must not be recorded
    program = record(model, example)
    for sizes in ((17, 23, 200), (6, 3, 1), (5, 5, 0)):
        inputs = model_class.make_inputs(*sizes)
        assert_near([program(*inputs)], [model(*inputs)], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("fill_value", ["max", "mul", 0.5])
def test_tracing_onnx_exporter_accepts_an_unwrapped_layer(fill_value):
    """That exporter passes every default by position."""
    layer = DANLayer(4, 3, add_self_loops=True, edge_dim=2, fill_value=fill_value).eval()
    example, other_inputs = (
        (torch.randn(n, 4), make_random_edges(n, n, 3 * n), torch.randn(3 * n, 2)) for n in (9, 14)
    )
    assert_close(exporters.export_onnx_by_tracing(layer, example)(*other_inputs), layer(*other_inputs))


@pytest.mark.slow
@pytest.mark.parametrize("record", [exporters.trace_module, exporters.export_module])
def test_a_model_that_holds_its_graph_is_recorded_and_still_trains(record):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = randomize_parameters(DANLayer(4, 3))
            self.graph = Graph.from_edge_index(make_random_edges(), 9)

        def forward(self, x):
            return self.layer(x, self.graph)

    model = Model()
    x = torch.randn(9, 4, requires_grad=True)
    program = record(model, (torch.randn(9, 4),))
    assert_close(compute_output_and_grads(program(x), [x]), compute_output_and_grads(model(x), [x]))
