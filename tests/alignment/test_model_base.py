"""Behavior that all alignment models share: block sampling, the keys of saved weights, and the training schedule."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kgfast
from kgfast import InputError
from kgfast.alignment.models import ALIGNMENT_RECIPES, base, sampling
from kgfast.data.synthetic import generate_graph_pair
from support.alignment import SYNTHETIC_GRAPH_PAIR, align_synthetic_graphs, build_graph_pair

GRAPHS = build_graph_pair(SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right)
RECIPES = ALIGNMENT_RECIPES | {
    "lag 2": replace(ALIGNMENT_RECIPES["default"], layers=3, value_lag=2),
    "only the mean": replace(ALIGNMENT_RECIPES["paper"], layers=1),
}


@pytest.fixture(params=RECIPES, scope="module")
def encoder_and_hops(request):
    torch.manual_seed(0)
    encoder = replace(RECIPES[request.param], dim=8).build_encoder(GRAPHS).eval().requires_grad_(False)
    return encoder, encoder.build_hops(GRAPHS, torch.arange(20)[:, None].repeat(1, 2))


def test_sampling_all_edges_matches_full_batch_output(encoder_and_hops):
    encoder, hops = encoder_and_hops
    target_ids = torch.tensor([250, 3, 77])
    source_ids, blocks = sampling.sample_blocks(hops, target_ids, 1000)
    outputs = encoder.apply_layers(encoder.entities[source_ids], blocks)
    actual = encoder.concatenate_outputs(outputs, torch.arange(3), torch.float32)
    torch.testing.assert_close(actual, encoder(hops, target_ids))


def test_chunked_embeddings_match_full_batch_embeddings(encoder_and_hops, monkeypatch):
    encoder, hops = encoder_and_hops
    expected = encoder.compute_embeddings(hops)
    monkeypatch.setattr("kgfast._budgets.MAX_CHUNK_EDGES", 400)
    monkeypatch.setattr("kgfast._budgets.MAX_CHUNK_ROWS", 150)
    monkeypatch.setattr(encoder, "forward", None)
    torch.testing.assert_close(encoder.compute_embeddings(hops), expected)


def test_block_lowers_fan_out_to_fit_edge_budget(encoder_and_hops, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_BLOCK_EDGES", 1000)
    _, hops = encoder_and_hops
    _, block = hops[0].sample_block(torch.arange(GRAPHS.num_entities), 64)
    assert 500 < block.graph.num_edges <= 1000 < hops[0].graph.num_edges


@pytest.mark.parametrize("recipe", ["default", "paper", "gat"])
def test_saved_run_has_tensor_names_of_format_1(recipe, tmp_path):
    align_synthetic_graphs(recipe=recipe, epochs=1).save(tmp_path)
    released_run = Path(__file__).parents[1] / "released" / "format-1" / f"aligner-{recipe}"
    expected_keys = load_file(released_run / "tensors-1.safetensors").keys()
    assert load_file(tmp_path / "tensors-1.safetensors").keys() == expected_keys


@pytest.fixture
def pairs_by_epoch(monkeypatch):
    """The set of pairs that each epoch trains on, in per-graph ids."""
    recorded = []
    original_method = base.AlignmentTask.sample_batches

    def record_batches(task):
        batches = original_method(task)
        pairs = torch.cat(batches) - task.graphs.to_joint_ids(0)
        recorded.append(set(map(tuple, pairs.tolist())))
        return batches

    monkeypatch.setattr(base.AlignmentTask, "sample_batches", record_batches)
    return recorded


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_validation_pairs_are_trained_on_only_in_final_epochs(pairs_by_epoch, recipe):
    history = align_synthetic_graphs(recipe=recipe, epochs=10, held_out=0.6).history
    num_validated = sum("valid_hits" in epoch for epoch in history)
    initial_pairs = pairs_by_epoch[0]
    final_pairs = pairs_by_epoch[-1]
    assert pairs_by_epoch == [initial_pairs] * num_validated + [final_pairs] * (10 - num_validated)
    assert 5 < num_validated < 10
    assert initial_pairs < final_pairs
    assert len(initial_pairs) + 30 <= len(final_pairs) == len(SYNTHETIC_GRAPH_PAIR.known)


def test_bootstrapping_adds_one_to_one_pairs(pairs_by_epoch):
    align_synthetic_graphs(epochs=9, bootstrap=True, held_out=0.6, dim=32)
    assert len(pairs_by_epoch) == 9
    assert pairs_by_epoch[0] == pairs_by_epoch[3]
    assert len(pairs_by_epoch[-1]) > 2 * len(pairs_by_epoch[0])
    assert all(len({pair[side] for pair in pairs}) == len(pairs) for pairs in pairs_by_epoch for side in (0, 1))


@pytest.mark.slow
def test_bootstrapping_improves_accuracy_with_few_pairs():
    dataset = generate_graph_pair(entities=600, overlap=0.7)

    def measure_hits(bootstrap):
        aligner = kgfast.align(dataset.left, dataset.right, dataset.known[:60], dim=32, epochs=30, bootstrap=bootstrap)
        return aligner.evaluate(dataset.test)["hits@1"]

    assert measure_hits(bootstrap=True) > measure_hits(bootstrap=False) + 0.05


def test_bootstrapping_handles_no_unpaired_entities():
    aligner = kgfast.align(
        [("a", "r", "b")], [("x", "r", "y")], [("a", "x"), ("b", "y")], dim=4, epochs=3, bootstrap=True
    )
    assert len(aligner.history) == 3


def test_bootstrapping_rejects_a_single_epoch():
    with pytest.raises(InputError, match="at least 2 epochs"):
        align_synthetic_graphs(epochs=1, bootstrap=True)
