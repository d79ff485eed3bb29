"""decentRL's alignment model against dense matrices, and its graphs against the counts of the authors' data."""

import pytest
import torch
from torch.nn.functional import leaky_relu, normalize
from torch.testing import assert_close

import kgfast
from kgfast import InputError
from kgfast.alignment.models import decentrl
from kgfast.alignment.models.decentrl import (
    SELF_LOOP_WEIGHTS,
    DecentRecipe,
    build_normalized_graph,
    compute_contrastive_loss,
    find_two_hop_endpoints,
    mirror_triples,
)
from kgfast.data import KnowledgeGraph
from kgfast.data.synthetic import generate_graph_pair
from kgfast.experiments.datasets import read_dbp15k
from support.alignment import SYNTHETIC_GRAPH_PAIR, align_synthetic_graphs, build_graph_pair, lookup_pair_ids

DATASET = generate_graph_pair(entities=12, relations=6)
GRAPHS = build_graph_pair(DATASET.left, DATASET.right)
KNOWN_PAIRS = lookup_pair_ids(GRAPHS, DATASET.known + DATASET.test[:3])


def build_dense_adjacency(endpoints, self_loops):
    adjacency = torch.zeros(GRAPHS.num_entities, GRAPHS.num_entities)
    adjacency[endpoints[:, 0], endpoints[:, 1]] = 1
    adjacency[endpoints[:, 1], endpoints[:, 0]] = 1
    adjacency += SELF_LOOP_WEIGHTS[self_loops] * torch.eye(GRAPHS.num_entities)
    if self_loops == "none":
        adjacency.fill_diagonal_(0)
    scale = adjacency.sum(1).clamp_min(1e-20).rsqrt()
    return scale[:, None] * adjacency * scale


def apply_attention(scores, values, adjacency):
    logits = leaky_relu(adjacency * scores, 0.2) - 1e9 * (adjacency == 0)
    return (logits.softmax(1) * (adjacency > 0)) @ values


def apply_tanh_attention(layer, query, key, adjacency):
    scores = layer.lin_dst(query).tanh() + layer.lin_key(key).tanh().T
    return apply_attention(scores, layer.lin_src(key), adjacency)


def compute_reference_output(encoder, recipe):
    dan = encoder.dan
    triples = GRAPHS.concatenate_triples()
    triples = torch.cat([triples, mirror_triples(triples, GRAPHS.to_joint_ids(KNOWN_PAIRS), GRAPHS.num_entities)])
    left_paths = find_two_hop_endpoints(GRAPHS.left)
    right_paths = find_two_hop_endpoints(GRAPHS.right) + len(GRAPHS.left.entities)
    one_hop = build_dense_adjacency(triples[:, ::2], recipe.self_loops)
    two_hop = build_dense_adjacency(torch.cat([left_paths, right_paths]), recipe.self_loops)

    is_head = torch.zeros(GRAPHS.num_entities, GRAPHS.num_relations, dtype=torch.bool)
    is_head[triples[:, 0], triples[:, 1]] = True
    incidence = is_head / is_head.sum(1, keepdim=True).clamp_min(1)

    def apply_layer(layer, key, query, adjacency):
        key = dan.key_norms[layer](key)
        if query is None:
            x = apply_attention(2, dan.lin_mean(key), adjacency)
        else:
            x = apply_tanh_attention(dan.layers[layer - 1], dan.query_norms[layer - 1](query), key, adjacency)
        x = dan.result_norms[layer](x)
        summary = dan.poolings[layer]
        pooled = apply_tanh_attention(summary.pooling, x.detach(), summary.relation_norm(dan.relations), incidence)
        return x + 0.6 * summary.out(pooled)

    e = encoder.entities
    g0 = dan.norms[1](apply_layer(0, e, None, one_hop))
    g1 = dan.norms[2](2 * g0 + apply_layer(1, e, g0, two_hop))
    g2 = dan.norms[3](g0 + g1 + apply_layer(2, g0, g1, one_hop))
    g3 = dan.norms[4](g0 + g2 + apply_layer(3, g1, g2, two_hop))
    return normalize(torch.cat([normalize(output) for output in (g0, g1, g2, g3, e)], 1))


@pytest.mark.parametrize("self_loops", SELF_LOOP_WEIGHTS)
def test_encoder_matches_dense_reference(native, self_loops):
    recipe = DecentRecipe(dim=6, self_loops=self_loops)
    encoder = recipe.build_encoder(GRAPHS).eval()
    for parameter in encoder.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    expected = compute_reference_output(encoder, recipe)
    output_grad = torch.randn_like(expected)
    expected = [expected, *torch.autograd.grad(expected, encoder.parameters(), output_grad)]
    actual = encoder.to(native.device)(encoder.build_hops(GRAPHS, KNOWN_PAIRS))
    actual = [actual, *torch.autograd.grad(actual, encoder.parameters(), output_grad.to(native.device))]
    assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize(
    ("settings", "uses_own_embedding"),
    [({}, False), ({"self_loops": "faint"}, True), ({"own_embedding": True}, True)],
    ids=["as in the paper", "self-loops", "own embedding"],
)
def test_output_depends_on_own_embedding_only_if_enabled(settings, uses_own_embedding):
    paper_settings = {"dim": 6, "layers": 2, "self_loops": "none", "own_embedding": False}
    encoder = DecentRecipe(**paper_settings | settings).build_encoder(GRAPHS).eval()
    output = encoder(encoder.build_hops(GRAPHS, KNOWN_PAIRS))[3]
    (grad,) = torch.autograd.grad(output, encoder.entities, torch.randn_like(output))
    assert grad.any()
    assert bool(grad[3].any()) == uses_own_embedding


def test_contrastive_loss_matches_reference():
    positives = normalize(torch.randn(2, 5, 3), dim=-1)
    negatives = normalize(torch.randn(2, 3, 2, 3), dim=-1)
    distances = [
        (left - right).square().sum() for group in negatives.unbind(1) for left in group[0] for right in group[1]
    ]
    expected = torch.dist(*positives) ** 2 + 0.1 * sum(max(0, 1.5 - distance) for distance in distances)
    assert_close(compute_contrastive_loss(positives, negatives), expected / 5)


def test_task_trains_public_layers_with_selected_distiller():
    task = DecentRecipe(dim=6, distiller="infonce").build_task(GRAPHS, KNOWN_PAIRS, torch.device("cpu"))
    assert type(task.encoder.dan) is kgfast.DAN
    assert type(task.distiller) is kgfast.AutoDistiller
    assert task.distiller.objective == "infonce"
    task.begin_epoch(1)
    task.loss(task.sample_batches()[0]).backward()
    optimized = {weight for group in task.optimizer.param_groups for weight in group["params"]}
    assert optimized == {*task.module.parameters()} >= {*task.distiller.parameters(), task.module.bias}
    assert all(weight.grad is not None for weight in optimized)


def test_zh_en_graphs_have_published_edge_counts(real_data):
    split = read_dbp15k(real_data)
    graphs = build_graph_pair(split.left, split.right)
    triples = graphs.concatenate_triples()
    known_pairs = graphs.to_joint_ids(lookup_pair_ids(graphs, split.known))
    mirrored_triples = mirror_triples(triples, known_pairs, graphs.num_entities)
    assert len(mirrored_triples) == 6220

    # The authors then drop the entities that are in no pair. kgfast does not, because that uses the test pairs.
    paired_ids = graphs.to_joint_ids(lookup_pair_ids(graphs, split.known + split.test))
    kept_triples = triples[torch.isin(triples[:, ::2], paired_ids).all(1)]
    offset = len(graphs.left.entities)
    is_left = kept_triples[:, 0] < offset
    right_triples = kept_triples[~is_left] - torch.tensor([offset, len(graphs.left.relations), offset])
    left = KnowledgeGraph(graphs.left.entities, graphs.left.relations, kept_triples[is_left])
    right = KnowledgeGraph(graphs.right.entities, graphs.right.relations, right_triples)

    def count_edges(endpoints):
        graph, _ = build_normalized_graph(endpoints, graphs.num_entities, "none", "cpu")
        return graph.num_edges

    assert count_edges(torch.cat([kept_triples, mirrored_triples])[:, ::2]) == 236_660
    assert count_edges(torch.cat([find_two_hop_endpoints(left), find_two_hop_endpoints(right) + offset])) == 875_706


def test_too_many_two_hop_paths_are_rejected(monkeypatch):
    monkeypatch.setattr(decentrl, "_MAX_TWO_HOP_PATHS", 10)
    with pytest.raises(InputError, match="set two_hop to false"):
        align_synthetic_graphs(recipe="paper")
    assert align_synthetic_graphs(recipe="paper", two_hop=False).match()


@pytest.mark.parametrize("recipe", ["paper", "gat"])
def test_recipe_trains_saves_and_extends(native, recipe, tmp_path):
    aligner = align_synthetic_graphs(recipe=recipe, dim=64, epochs=30, device=native.device, out=tmp_path)
    assert aligner.evaluate(SYNTHETIC_GRAPH_PAIR.test)["hits@1"] > 10 / len(SYNTHETIC_GRAPH_PAIR.test)
    assert "attention_weights" in native.launched_kernels
    loaded = kgfast.load(tmp_path, device=native.device)
    assert (loaded.recipe_name, loaded.recipe) == (recipe, aligner.recipe)
    assert_close(loaded.extend(refresh=True).embed(), aligner.embed())
    extended = loaded.extend([("new", *SYNTHETIC_GRAPH_PAIR.left[0][1:])])
    assert torch.equal(extended.embed()[:-1], aligner.embed())
    assert extended.embed("new").norm() == pytest.approx(1)
