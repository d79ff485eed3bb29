"""The training details that reproducing decentRL's published metrics depends on."""

import math

import pytest
import torch

from kgfast.data.edges import Adjacency
from kgfast.prediction.evaluate import RankingValidation
from kgfast.prediction.models.decentrl import DecentRLRecipe, LogUniformSampler
from kgfast.train.loop import train_task

NUM_ENTITIES = 200


def build_task(triples, validation_count=0, **settings):
    training_triples = triples[validation_count:]
    validation = RankingValidation(training_triples, triples[:validation_count], NUM_ENTITIES, 2, validation_count)
    return DecentRLRecipe(log_uniform=True, **settings).build_task(
        Adjacency(training_triples, NUM_ENTITIES, 2), validation
    )


def generate_tree():
    """Returns an 8-ary tree with a triple in each direction, as in WN18, so a held-out one follows from its inverse."""
    child = torch.randperm(NUM_ENTITIES - 1) + 1
    child_to_parent = torch.stack([child, 0 * child, (child - 1) // 8], 1)
    return torch.cat([child_to_parent, child_to_parent.flip(1) + torch.tensor([0, 1, 0])])


def test_score_change_per_step_is_bounded_by_sharpness_learning_rate_and_key_width():
    """The bound is `sharpness * learning_rate * sqrt(key width)`, so the authors' settings need thousands of steps."""
    task = build_task(generate_tree(), dim=32, dropout=0.0, sharpness=3.0, learning_rate=0.001, epochs=1)
    initial_keys = task.live.tables["key"].detach().clone()
    train_task(task, False)
    assert task.steps_per_epoch == 1
    assert (task.live.tables["key"] - initial_keys).norm(dim=1).max().item() == pytest.approx(0.001 * 8, rel=0.01)
    assert task.live.network.apply_decoder(torch.randn(1, 64), torch.tensor([0])).norm().item() == pytest.approx(3)


def test_inverse_relations_are_learned_with_a_higher_learning_rate_and_sharpness():
    def compute_final_mrr(**settings):
        task = build_task(generate_tree(), 20, dim=16, dropout=0.1, epochs=40, **settings)
        return train_task(task, False)[-1]["valid_mrr"]

    assert compute_final_mrr(learning_rate=0.001, sharpness=1.0) < 0.4
    assert compute_final_mrr(learning_rate=0.03, sharpness=6.0) > 0.9


def test_neighbors_dominate_the_own_embedding_at_initialization():
    """Leaves with the same parent are therefore more similar than leaves that only have the same relations."""
    task = build_task(generate_tree(), dim=64)
    leaves = torch.arange(33, 193)
    vectors = task.best.network.encode_entities(
        dict(task.best.tables), leaves, task.adjacency.get_incident_edges(leaves)
    )
    assert vectors[:, :64].square().sum(1).max() < 0.02
    by_parent = vectors.view(20, 8, -1)
    sibling_similarity = (by_parent * by_parent.roll(1, 1)).sum(2).mean()
    non_sibling_similarity = (by_parent * by_parent.roll(1, 0)).sum(2).mean()
    assert sibling_similarity > non_sibling_similarity + 0.2


def test_probabilities_are_log_uniform_in_rank_and_averaged_over_ties():
    degree = torch.tensor([1, 9, 5, 5, 3, 0])
    by_rank = [math.log((rank + 2) / (rank + 1)) / math.log(7) for rank in range(6)]
    tied = (by_rank[1] + by_rank[2]) / 2
    expected = [by_rank[4], by_rank[0], tied, tied, by_rank[3], by_rank[5]]
    assert LogUniformSampler(degree, 1).log_probability.exp().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("count", [1, 12, 30, 1000])
def test_negatives_are_distinct_and_match_their_inclusion_probabilities(count):
    sampler = LogUniformSampler((torch.rand(30) ** -2).long(), count)
    samples = torch.stack([sampler.sample_entities() for _ in range(1500)])
    assert samples.shape[1] == min(count, 30) and (samples.sort().values.diff() > 0).all()
    frequencies = samples.flatten().bincount(minlength=30) / 1500
    assert frequencies.tolist() == pytest.approx(sampler.log_probability.exp().tolist(), abs=0.04)


@pytest.mark.parametrize("mini_batch", [False, True])
def test_log_uniform_negatives_do_not_bias_the_scores_of_hubs(mini_batch):
    """With zero keys, the optimal biases are the targets' log frequencies, where the mean gradient must be zero."""
    task = build_task(generate_tree(), dim=2, negatives=20, distiller_weight=0.0, mini_batch=mini_batch)
    degree = task.adjacency.degree
    tables = task.live.tables
    tables["key"].data.zero_()
    tables["bias"].data.copy_(degree.log()[:, None])
    sparse_gradient = torch.zeros(NUM_ENTITIES)
    for _ in range(200):
        task.loss(*task.sample_batches()).backward()
        if mini_batch:
            rows, row_copies = task.sparse_tables._row_copies
            sparse_gradient.index_add_(0, rows, row_copies["bias"].grad[:, 0])
    gradient = sparse_gradient if mini_batch else tables["bias"].grad[:, 0]
    assert abs(gradient[degree > 2].sum() / 200) < 0.03


def test_entities_with_adjacent_ids_can_be_sampled_together():
    task = build_task(generate_tree(), dim=2, negatives=20)
    adjacent_pair_count = 0
    for _ in range(100):
        task.sample_batches()
        negatives = task._sampler.sample_entities()
        leaves = negatives[task.adjacency.degree[negatives] == 2]
        adjacent_pair_count += int((leaves.sort().values.diff() == 1).sum())
    assert adjacent_pair_count > 10  # it would be 0 if the sampler did not shuffle the entities
