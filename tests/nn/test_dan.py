"""`DAN` and `AutoDistiller` as torch modules. test_decentrl_equations.py checks their arithmetic."""

import copy
import pickle

import pytest
import torch
from nn.cases import (
    EDGE_FORMATS,
    assert_near,
    compute_output_and_grads,
    make_distinct_edges,
    make_random_edges,
    randomize_parameters,
)
from torch.testing import assert_close

from kgfast import DAN, AutoDistiller, Graph


def make_inputs(device="cpu"):
    return torch.randn(9, 16).to(device), make_random_edges().to(device), torch.randint(3, (30,)).to(device)


@pytest.mark.parametrize("edge_format", EDGE_FORMATS)
def test_edge_type_follows_the_edge_order_of_each_format(native, edge_format):
    model = DAN(16, 2, num_relations=3).to(native.device)
    x = torch.randn(9, 16, device=native.device)
    edges = make_distinct_edges().to(native.device)
    if edge_format in ("coo", "csr", "csc"):
        major, minor = edges if edge_format == "csc" else edges.flip(0)
        edges = edges[:, (major * 9 + minor).argsort()]
    edge_type = torch.randint(3, edges.shape[1:], device=native.device)
    expected = model(x, Graph.from_edge_index(edges, 9, edge_type))
    assert_close(model(x, EDGE_FORMATS[edge_format](edges, (9, 9)), edge_type.int()), expected)


def test_edge_type_overrides_the_types_of_a_graph():
    model = DAN(16, num_relations=3)
    x, edges, edge_type = make_inputs()
    graph = Graph.from_edge_index(edges, 9, edge_type.flip(0))
    assert not torch.equal(model(x, graph), model(x, edges, edge_type))
    assert torch.equal(model(x, graph, edge_type), model(x, edges, edge_type))


def test_no_edges_give_identical_rows(native):
    model = randomize_parameters(DAN(16, num_relations=3)).to(native.device)
    x, edges, edge_type = make_inputs(native.device)
    out, gradient = compute_output_and_grads(model(x.requires_grad_(), edges[:, :0], edge_type[:0]), [x])
    assert_close(out, out[:1].expand(9, 48))
    assert not gradient.any()


@pytest.mark.parametrize(("num_layers", "is_independent"), [(1, True), (2, False)])
def test_output_depends_on_own_embedding_from_the_second_layer_on(num_layers, is_independent):
    model = DAN(16, num_layers)
    x = torch.randn(3, 16)
    edges = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    changed_x = torch.cat([torch.randn(1, 16), x[1:]])
    assert torch.equal(model(x, edges)[0], model(changed_x, edges)[0]) == is_independent


def test_dropout_applies_only_in_training(native):
    model = DAN(16, num_relations=3, dropout=0.5).to(native.device)
    inputs = make_inputs(native.device)
    without_dropout = DAN(16, num_relations=3).to(native.device)
    without_dropout.load_state_dict(model.state_dict())
    assert not torch.equal(model(*inputs), without_dropout(*inputs))
    assert torch.equal(model.eval()(*inputs), without_dropout(*inputs))


@pytest.mark.parametrize("mode", ["autocast", "bfloat16"])
def test_half_precision(native, mode):
    modules = torch.nn.ModuleList([DAN(16, 2, num_relations=3), AutoDistiller(32, 16, None)]).to(native.device)
    x, edges, edge_type = make_inputs(native.device)

    def compute_results(x, autocast=False):
        with torch.autocast(native.device.type, torch.bfloat16, enabled=autocast):
            out = modules[0](x.requires_grad_(), edges, edge_type)
            loss = modules[1](out, x)
        return [out, *compute_output_and_grads(loss, [x])]

    expected = compute_results(x.clone())
    if mode == "bfloat16":
        modules = modules.bfloat16()
        x = x.bfloat16()
    assert_near(compute_results(x, mode == "autocast"), expected, 0.05)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_of_the_model_and_of_its_graph(duplicate):
    model = DAN(16, num_relations=3)
    x, edges, edge_type = make_inputs()
    graph = Graph.from_edge_index(edges, 9, edge_type)
    out = model(x, graph)
    with torch.inference_mode():
        assert torch.equal(duplicate(model)(x, duplicate(graph)), out)


@pytest.mark.parametrize(
    "make_module", [lambda: DAN(4, num_relations=3), lambda: DAN(4, norm=False), lambda: AutoDistiller(4, 4)]
)
def test_reset_parameters_changes_every_parameter(make_module):
    original = randomize_parameters(make_module())
    module = copy.deepcopy(original)
    module.reset_parameters()
    assert not any(map(torch.equal, module.parameters(), original.parameters()))


def test_distillation_trains_outputs_to_identify_their_entities(native):
    model = DAN(16, 2).to(native.device)
    distiller = AutoDistiller(32, 16, num_negatives=16).to(native.device)
    embeddings = torch.randn(40, 16, device=native.device, requires_grad=True)
    edges = torch.randint(40, (2, 300), device=native.device)
    optimizer = torch.optim.Adam([embeddings, *model.parameters(), *distiller.parameters()], lr=0.02)
    for _ in range(60):
        optimizer.zero_grad()
        distiller(model(embeddings, edges), embeddings).backward()
        optimizer.step()
    predictions = (distiller.lin(model(embeddings, edges)) @ embeddings.T).argmax(1).cpu()
    assert (predictions == torch.arange(40)).float().mean() > 0.9


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("channels", 0),
        ("num_layers", 0),
        ("heads", 3),
        ("num_relations", -1),
        ("combine", "concat"),
        ("output", "sum"),
        ("value_lag", 3),
        ("dropout", -0.1),
    ],
)
def test_bad_settings_of_dan(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        DAN(**{"channels": 4, name: value})


@pytest.mark.parametrize("add_self_loops", [False, True])
@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "x", torch.ones(9, 5)),
        (TypeError, "x", torch.ones(9, 4, dtype=torch.float64)),
        (TypeError, "edge_index", None),
        (ValueError, "edge_index", Graph.from_edge_index(torch.tensor([[0, 1], [1, 2]]))),
        (ValueError, "edge_type", None),
        (ValueError, "edge_type", torch.tensor([0, 1, 2])),
        (TypeError, "edge_type", torch.ones(2)),
        (IndexError, "edge_type", torch.tensor([0, 3])),
        (IndexError, "edge_type", torch.tensor([0, -1])),
    ],
)
def test_bad_inputs_of_dan(error, name, value, add_self_loops):
    valid_arguments = {
        "x": torch.ones(9, 4),
        "edge_index": torch.tensor([[0, 1], [1, 2]]),
        "edge_type": torch.tensor([0, 1]),
    }
    with pytest.raises(error, match=f"^{name}"):
        DAN(4, num_relations=3, add_self_loops=add_self_loops)(**{**valid_arguments, name: value})


@pytest.mark.parametrize("name", ["output_channels", "embedding_channels", "num_negatives"])
def test_bad_settings_of_auto_distiller(name):
    with pytest.raises(ValueError, match=name):
        AutoDistiller(**{"output_channels": 6, "embedding_channels": 4, name: 0})


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "outputs", torch.ones(2, 4)),
        (ValueError, "embeddings", torch.ones(9, 6)),
        (TypeError, "embeddings", torch.nn.Embedding(9, 4)),
        (ValueError, "index", None),
        (ValueError, "index", torch.tensor([0])),
        (IndexError, "index", torch.tensor([0, 9])),
        (IndexError, "negatives", torch.tensor([9])),
    ],
)
def test_bad_inputs_of_auto_distiller(error, name, value):
    valid_arguments = {"outputs": torch.ones(2, 6), "embeddings": torch.ones(9, 4), "index": torch.tensor([0, 1])}
    with pytest.raises(error, match=f"^{name}"):
        AutoDistiller(6, 4)(**{**valid_arguments, name: value})
