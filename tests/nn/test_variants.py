"""The options that the authors' code needs, against dense matrices."""

import copy
from pathlib import Path

import pytest
import torch
from nn.cases import assert_near, compute_output_and_grads, make_distinct_edges, randomize_parameters
from safetensors.torch import load_file
from torch.nn.functional import cosine_similarity, cross_entropy, leaky_relu
from torch.testing import assert_close

import kgfast
from kgfast import DAN, AutoDistiller, DANLayer, Graph
from kgfast.nn import build_relation_incidence

VARIANTS = ["text", "alignment", "prediction"]


def to_dense(edges, values, size=(9, 9)):
    return values.new_zeros(size).index_put((edges[1], edges[0]), values)


def attend_densely(scores, is_edge, values):
    return ((leaky_relu(scores, 0.2) - 1e9 * ~is_edge).softmax(1) * is_edge) @ values


@pytest.mark.parametrize("is_weighted", [True, False])
def test_bounded_layer(native, is_weighted):
    layer = randomize_parameters(DANLayer((5, 4), 3, heads=2, bounded=True))
    edges = make_distinct_edges()
    edges = edges[:, edges[1] != 2]
    x = torch.randn(9, 5, requires_grad=True)
    query = torch.randn(9, 4)
    weight = torch.rand(edges.shape[1]) + 0.1
    matrix = to_dense(edges, weight if is_weighted else 1 / edges[1].bincount()[edges[1]])
    heads = zip(layer.lin_dst(query).tanh().T, layer.lin_key(x).tanh().T, layer.lin_src(x).chunk(2, 1), strict=True)
    out = torch.cat([attend_densely(matrix * (q[:, None] + k), matrix > 0, value) for q, k, value in heads], 1)
    expected = compute_output_and_grads(out, [x, *layer.parameters()])

    layer, query, edges, weight = (argument.to(native.device) for argument in (layer, query, edges, weight))
    out = layer((x.to(native.device), query), edges, edge_weight=weight if is_weighted else None)
    assert_near(compute_output_and_grads(out, [x, *layer.parameters()]), expected, 1e-4)
    assert not out[2].any()


def test_dropout_leaves_bounded_weights_summing_to_one():
    layer = DANLayer(-1, 3, dropout=0.5, bounded=True)
    x = torch.randn(9, 5)
    edges = make_distinct_edges()
    weights = [layer.train(mode)(x, edges, return_attention_weights=True)[1][1][:, 0] for mode in (True, False)]
    assert not torch.equal(*weights)
    assert_close(to_dense(edges, weights[0]).sum(1), to_dense(edges, weights[1]).sum(1))


def test_prediction_variant():
    dan = randomize_parameters(
        DAN(6, 1, num_relations=4, combine="multiply", output="last", norm=False, variant="prediction")
    )
    x = torch.randn(9, 6, requires_grad=True)
    edges = make_distinct_edges()
    edge_type = torch.randint(4, edges.shape[1:])
    is_edge = to_dense(edges, edge_type >= 0)
    has_relation = to_dense([edge_type, edges[1]], edge_type >= 0, (9, 4))

    def gate_by_relations(k, result):
        result = dan.result_norms[k](result)
        summary = dan.poolings[k]
        pooling = summary.pooling
        relations = summary.relation_norm(dan.relations)
        scores = pooling.query(result.detach()) + pooling.key(relations).T
        return result * summary.out(attend_densely(scores, has_relation, pooling.value(relations)))

    key = dan.norms[0](x)
    g0 = gate_by_relations(0, dan.lin_mean(attend_densely(torch.zeros(9, 9), is_edge, key)))
    g1 = 2 * g0 + gate_by_relations(1, dan.layers[0]((key, dan.query_norms[0](g0)), edges))
    assert_near(
        *(compute_output_and_grads(out, [x, *dan.parameters()]) for out in (dan(x, edges, edge_type), g1)), 1e-4
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_step_on_a_subset_of_targets_matches_the_full_graph(variant):
    dan = randomize_parameters(DAN(6, 2, num_relations=4, variant=variant))
    x = torch.randn(9, 6)
    edges = make_distinct_edges()
    edge_type = torch.randint(4, edges.shape[1:])
    is_kept = edges[1] < 3
    weight = torch.rand(len(edge_type)) if variant == "alignment" else None
    g = dict(enumerate([dan.start(x), *dan.layer_outputs(x, edges, edge_type, edge_weight=weight)], -1))
    graphs = (
        Graph.from_edge_index(edges[:, is_kept], (9, 3)),
        build_relation_incidence(edges[1, is_kept], edge_type[is_kept], 3, 4),
    )
    for k in range(3):
        assert_close(dan.step(k, g.get, *graphs, edge_weight=weight if weight is None else weight[is_kept]), g[k][:3])


@pytest.mark.parametrize("objective", ["auto", "infonce", "l2"])
def test_the_authors_distiller_and_its_ablations(objective):
    distiller = randomize_parameters(AutoDistiller(6, 4, None, nonlinear=True, objective=objective))
    inputs = outputs, embeddings, bias = [torch.randn(shape, requires_grad=True) for shape in ((5, 6), (9, 4), 9)]
    students = distiller.norm(distiller.lin(outputs).relu())
    index = torch.tensor([8, 0, 3, 3, 5])
    expected = {
        "auto": cross_entropy(students @ embeddings.detach().T + bias, index),
        "infonce": cross_entropy(students @ embeddings.T + bias, index),
        "l2": 1 - cosine_similarity(students, embeddings[index]).mean(),
    }[objective]
    losses = distiller(outputs, embeddings, index, bias=bias), expected
    assert_close(*((loss, torch.autograd.grad(loss, inputs, allow_unused=True)) for loss in losses))


def test_reset_parameters_changes_every_parameter():
    dans = (DAN(4, num_relations=3, variant=variant) for variant in VARIANTS[1:])
    for original in map(randomize_parameters, (*dans, AutoDistiller(4, 4, nonlinear=True))):
        module = copy.deepcopy(original)
        module.reset_parameters()
        assert not any(map(torch.equal, module.parameters(), original.parameters()))


def test_errors_name_the_argument():
    x = torch.ones(2, 4)
    graph = Graph.from_edge_index(torch.tensor([[0, 1], [1, 0]]))
    weight = torch.ones(2)
    for name, call in (
        ("variant", lambda: DAN(4, variant="code")),
        ("objective", lambda: AutoDistiller(4, 4, objective="l1")),
        ("edge_weight", lambda: DANLayer(4, 4)(x, graph, edge_weight=weight)),
        ("edge_weight", lambda: DANLayer(4, 4, add_self_loops=True, bounded=True)(x, graph, edge_weight=weight)),
        ("edge_weight", lambda: DAN(4)(x, graph, edge_weight=weight)),
        ("edge_weight", lambda: DAN(4, variant="alignment")(x, graph, edge_weight=weight[:1])),
        ("incidence", lambda: DAN(4, num_relations=3).step(0, lambda _: x, graph)),
        ("k", lambda: DAN(4).step(-1, lambda _: x, graph)),
    ):
        with pytest.raises((ValueError, IndexError), match=f"^{name} "):
            call()


def test_paper_predictor_is_a_dan_saved_with_the_keys_of_format_1(tmp_path):
    triples = [(f"e{i}", f"r{i % 2}", f"e{(3 * i + 1) % 20}") for i in range(20)]
    predictor = kgfast.fit(triples, recipe="paper", dim=4, epochs=1, out=tmp_path)
    assert type(predictor._model.network.dan) is DAN
    released = Path(__file__).parents[1] / "released" / "format-1" / "dan-paper"
    saved_keys, released_keys = (
        load_file(directory / "tensors-1.safetensors").keys() for directory in (tmp_path, released)
    )
    new_in_format_2 = {"chances.weights", "learned", "removed.digests", "removed.triples"}
    classification_keys = {"thresholds.cut", "thresholds.guess"}  # the released run was also calibrated
    assert saved_keys - new_in_format_2 == released_keys - classification_keys
