"""`DANLayer` inside PyG's containers, transformers and explainers."""

import pickle
import subprocess
import sys

import pytest
import torch
from nn.cases import make_random_edges, randomize_parameters
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer, PGExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import (
    GAT,
    GATConv,
    HeteroConv,
    MessagePassing,
    Sequential,
    to_captum_model,
    to_hetero,
    to_hetero_with_bases,
)
from torch_geometric.utils import get_num_hops

from kgfast import DAN, DANLayer

CITES = ("paper", "cites", "paper")
WRITES = ("author", "writes", "paper")
INFORMS = ("paper", "informs", "author")


def make_hetero_graph():
    x = {"paper": torch.randn(9, 5), "author": torch.randn(7, 6)}
    return x, {CITES: make_random_edges(9, 9), WRITES: make_random_edges(7, 9), INFORMS: make_random_edges(9, 7)}


def apply_per_edge_type(convs, x, edges):
    papers = convs[CITES](x["paper"], edges[CITES]) + convs[WRITES]((x["author"], x["paper"]), edges[WRITES])
    return {"paper": papers, "author": convs[INFORMS]((x["paper"], x["author"]), edges[INFORMS])}


def test_sequential():
    first = DANLayer(-1, 4, heads=2)
    second = DANLayer(8, 3)
    x = torch.randn(9, 5)
    edges = make_random_edges()
    model = Sequential("x, edge_index", [(first, "x, edge_index -> x"), torch.nn.ELU(), (second, "x, edge_index -> x")])
    model.reset_parameters()
    assert torch.equal(model(x, edges), second(torch.nn.functional.elu(first(x, edges)), edges))


def test_batch_matches_its_separate_graphs():
    layer = DANLayer(5, 4, edge_dim=3, add_self_loops=True)
    graphs = [
        Data(torch.randn(num_nodes, 5), make_random_edges(num_nodes, num_nodes), torch.randn(30, 3))
        for num_nodes in (9, 4, 6)
    ]
    batch = Batch.from_data_list(graphs)
    expected = torch.cat([layer(graph.x, graph.edge_index, graph.edge_attr) for graph in graphs])
    assert_close(layer(batch.x, batch.edge_index, batch.edge_attr), expected)


def test_as_the_layer_of_pygs_gat_model():
    class Model(GAT):
        def init_conv(self, in_channels, out_channels, **options):
            return DANLayer(in_channels, out_channels, **options)

    model = Model(5, 4, 2, edge_dim=3)
    x = torch.randn(9, 5)
    edges = make_random_edges()
    edge_attr = torch.randn(30, 3)
    expected = model.convs[1](model.convs[0](x, edges, edge_attr).relu(), edges, edge_attr)
    assert torch.equal(model(x, edges, edge_attr=edge_attr), expected)


def test_hetero_conv():
    x, edges = make_hetero_graph()
    convs = {edge_type: DANLayer((-1, -1), 4) for edge_type in edges}
    assert_close(HeteroConv(convs)(x, edges), apply_per_edge_type(convs, x, edges))


def test_hetero_conv_rejects_self_loops_between_two_types():
    with pytest.raises(ValueError, match="add_self_loops"):
        HeteroConv({WRITES: DANLayer((-1, -1), 4, add_self_loops=True)})


class Model(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


class WithSecondBase(DANLayer, MessagePassing):
    pass


@pytest.mark.parametrize("cls", [DANLayer, WithSecondBase])
def test_to_hetero(cls):
    x, edges = make_hetero_graph()
    model = to_hetero(Model(cls((-1, -1), 4)), (list(x), list(edges)))
    convs = {edge_type: model.conv["__".join(edge_type)] for edge_type in edges}
    assert_close(model(x, edges), apply_per_edge_type(convs, x, edges))
    assert not torch.equal(convs[CITES].att_src, convs[INFORMS].att_src)


def test_to_hetero_with_bases_weighs_each_message_by_its_edge_type():
    x, edges = make_hetero_graph()
    x["author"] = x["author"][:, :5]
    model = to_hetero_with_bases(Model(DANLayer(5, 4, heads=2)), (list(x), list(edges)), num_bases=2)
    homogeneous_x = torch.cat(list(x.values()))
    offset = {"paper": 0, "author": 9}
    index = torch.cat([ids + torch.tensor([[offset[src]], [offset[dst]]]) for (src, _, dst), ids in edges.items()], 1)
    expected = torch.zeros(16, 8)
    for conv in model.conv.convs:
        basis_layer = DANLayer(5, 4, heads=2)
        basis_layer.load_state_dict(conv.state_dict(), strict=False)
        weights = basis_layer(homogeneous_x, index, return_attention_weights=True)[1][1]
        weights = weights * conv.edge_type_weight[0].repeat_interleave(30)[:, None]
        messages = weights[:, :, None] * basis_layer.lin_src(homogeneous_x)[index[0]].view(-1, 2, 4)
        expected = expected.index_add(0, index[1], messages.flatten(1)) + basis_layer.bias
    assert_close(torch.cat(list(model(x, edges).values())), expected)


def test_get_num_hops():
    assert get_num_hops(torch.nn.ModuleList([DANLayer(5, 4), GATConv(4, 4), DANLayer(4, 4)])) == 3
    assert get_num_hops(DAN(4, 2)) == 3  # the initial mean is also a hop


@pytest.mark.parametrize("options", [{}, {"add_self_loops": True}, {"aggr": "max"}, {"aggr": "min"}], ids=str)
def test_a_mask_acts_as_in_gatconv(native, options):
    gat_conv = randomize_parameters(GATConv((5, 5), 4, heads=2, **{"add_self_loops": False} | options)).to(
        native.device
    )
    dan_layer = DANLayer(5, 4, heads=2, **options).to(native.device)
    dan_layer.load_state_dict(gat_conv.state_dict() | {"lin_key.weight": gat_conv.lin_src.weight})
    x = torch.randn(9, 5, device=native.device)
    edges = make_random_edges().to(native.device)
    mask = torch.nn.Parameter(torch.randn(30, device=native.device))
    names = list(dan_layer.state_dict())
    results = []
    for layer in (dan_layer, gat_conv):
        set_masks(layer, mask, edges)
        out = layer((x, x), edges)
        clear_masks(layer)
        results.append((out, torch.autograd.grad(out.square().sum(), mask), layer((x, x), edges)))
    assert_close(*results)
    assert list(dan_layer.state_dict()) == names


@pytest.mark.parametrize(
    "make_layer",
    [lambda: DANLayer(4, 3, residual=True), lambda: DAN(4, 1), lambda: DAN(4, 1, variant="prediction")],
    ids=["DANLayer", "DAN", "DAN for prediction"],
)
def test_masked_edges_carry_no_information(make_layer):
    layer = randomize_parameters(make_layer())
    x = torch.randn(9, 4)
    edges = make_random_edges()
    masked_model = to_captum_model(Model(layer), mask_type="edge")
    assert_close(masked_model(torch.ones(1, 30), x, edges), layer(x, edges))
    assert_close(masked_model(torch.zeros(1, 30), x, edges), masked_model(torch.zeros(1, 30), torch.randn(9, 4), edges))


def make_explainer(algorithm, explanation_type="model"):
    """Explains two layers on the paths 0 -> 1 -> 2 and 3 -> 4 -> 2. The last edge, 2 -> 5, cannot affect node 2."""
    layers = [(randomize_parameters(DANLayer(4, 4, heads=2, concat=False)), "x, edge_index -> x") for _ in range(2)]
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(
        Sequential("x, edge_index", layers), algorithm, explanation_type, config, edge_mask_type="object"
    )
    return explainer, torch.randn(6, 4), torch.tensor([[0, 1, 3, 4, 2], [1, 2, 4, 2, 5]])


def test_gnn_explainer_selects_the_edges_in_the_receptive_field():
    explainer, x, edges = make_explainer(GNNExplainer(epochs=3))
    assert (explainer(x, edges, index=2).edge_mask > 0).tolist() == [True, True, True, True, False]


def test_pg_explainer_learns():
    explainer, x, edges = make_explainer(PGExplainer(epochs=2, edge_size=0.0, edge_ent=0.0), "phenomenon")
    target = torch.randn(6, 4)
    masks = []
    for _ in range(2):
        for epoch in range(2):
            explainer.algorithm.train(epoch, explainer.model, x, edges, target=target, index=2)
        masks.append(explainer(x, edges, target=target, index=2).edge_mask)
    assert (masks[0] > 0).tolist() == [True, True, True, True, False]
    assert not torch.equal(*masks)


def test_attention_explainer_gives_the_largest_weights():
    explainer, x, edges = make_explainer(AttentionExplainer())
    hidden, (_, first) = explainer.model[0](x, edges, return_attention_weights=True)
    second = explainer.model[1](hidden, edges, return_attention_weights=True)[1][1]
    assert_close(explainer(x, edges).edge_mask, torch.cat([first, second], 1).amax(1))


@pytest.mark.slow
def test_pickled_layer_loads_without_pyg_and_becomes_message_passing_after_its_import():
    program = """
import pickle, sys, torch, kgfast
loaded, inputs, out = pickle.load(sys.stdin.buffer)
model = torch.nn.ModuleList([loaded, kgfast.DANLayer(4, 4)])
assert torch.equal(loaded(*inputs), out) and len(list(model.modules())) > 3 and "torch_geometric" not in sys.modules
from torch_geometric.utils import get_num_hops
assert get_num_hops(model) == 2
"""
    layer = DANLayer(5, 4)
    inputs = (torch.randn(9, 5), make_random_edges())
    assert isinstance(layer, MessagePassing)
    subprocess.run([sys.executable, "-Pc", program], input=pickle.dumps((layer, inputs, layer(*inputs))), check=True)
