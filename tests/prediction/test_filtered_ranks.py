"""Filtered ranks, and the baselines that are reported with them."""

import pytest
import torch

from kgfast.data.edges import Adjacency, add_inverse_triples
from kgfast.data.knowledge_graph import deduplicate_triples
from kgfast.prediction.evaluate import Baselines, compute_filtered_ranks, summarize_ranks

NUM_ENTITIES = 30
NUM_RELATIONS = 3


def generate_triples(count):
    columns = [torch.randint(size, (count,)) for size in (NUM_ENTITIES, NUM_RELATIONS, NUM_ENTITIES)]
    triples = deduplicate_triples(torch.stack(columns, 1))
    return triples[torch.randperm(len(triples))]


@pytest.mark.parametrize("num_distinct_scores", [1, 4, 1000])
@pytest.mark.parametrize("tile_size", [1, 1 << 22])
def test_metrics_match_pykeen_on_scores_with_ties(num_distinct_scores, tile_size, monkeypatch, tmp_path):
    monkeypatch.setenv("PYSTOW_HOME", str(tmp_path))  # importing PyKEEN creates directories there
    from pykeen.evaluation import RankBasedEvaluator

    monkeypatch.setattr("kgfast._budgets.MAX_TILE_ELEMENTS", tile_size)
    triples = generate_triples(500)
    test_triples = triples[:120]
    train_triples = triples[120:]
    scores = torch.randint(num_distinct_scores, (NUM_ENTITIES, 2 * NUM_RELATIONS, NUM_ENTITIES)).float()

    class FixedScoreModel(torch.nn.Module):
        num_entities = NUM_ENTITIES
        device = torch.device("cpu")

        def predict(self, hrt_batch, target, **_):
            head, relation, tail = hrt_batch.T
            return scores[head, relation] if target == "tail" else scores[tail, relation + NUM_RELATIONS]

    expected = RankBasedEvaluator().evaluate(
        FixedScoreModel(), test_triples, batch_size=32, additional_filter_triples=train_triples, use_tqdm=False
    )
    known = Adjacency(triples, NUM_ENTITIES, NUM_RELATIONS)
    test_edges = add_inverse_triples(test_triples, NUM_RELATIONS)
    (ranks,) = compute_filtered_ranks(
        lambda entity, relation: [scores[entity, relation]], test_edges, known, NUM_ENTITIES
    )
    actual = summarize_ranks(ranks, NUM_ENTITIES)
    assert actual == pytest.approx({name: expected.get_metric(f"both.realistic.{name}") for name in actual}, rel=1e-6)


def test_the_tile_size_is_bounded_for_any_number_of_queries():
    num_entities = 100_000
    queries_per_tile = []

    def compute_scores(entity, relation):
        queries_per_tile.append(len(entity))
        return [torch.zeros(len(entity), num_entities)]

    triples = torch.stack([torch.arange(300), torch.zeros(300, dtype=torch.int64), torch.arange(300) + 1], 1)
    (ranks,) = compute_filtered_ranks(compute_scores, triples, Adjacency(triples, num_entities, 1), num_entities)
    assert max(queries_per_tile) * num_entities < 5e6
    assert ranks.tolist() == [(num_entities + 1) / 2] * 300


@pytest.mark.parametrize("column", [0, 1, 2])
def test_a_nan_raises_even_where_it_would_be_filtered(column):
    triples = torch.tensor([[0, 0, 1], [0, 0, 2]])
    scores = torch.zeros(1, 3)
    scores[0, column] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        compute_filtered_ranks(lambda *_: [scores], triples[:1], Adjacency(triples, 3, 1), 3)


def compare_all_pairs(values):
    return [[first > second for first in values] for second in values]


def test_the_baselines_order_candidates_as_their_definitions_do():
    triples = generate_triples(900)
    edges = {tuple(edge) for edge in add_inverse_triples(triples, NUM_RELATIONS).tolist()}
    baselines = Baselines(Adjacency(triples, NUM_ENTITIES, NUM_RELATIONS))

    def compute_confidence(rule_body, rule_head):
        body_pairs = [(head, tail) for head, relation, tail in edges if relation == rule_body]
        return sum((head, rule_head, tail) in edges for head, tail in body_pairs) / len(body_pairs)

    for entity, relation in ((0, 0), (5, 2), (9, 4)):
        frequencies = [sum(edge[1:] == (relation, tail) for edge in edges) for tail in range(NUM_ENTITIES)]
        confidences = {
            body: compute_confidence(body, relation) for body in range(2 * NUM_RELATIONS) if body != relation
        }
        max_confidences = [
            max((confidences[body] for body in confidences if (entity, body, tail) in edges), default=0)
            for tail in range(NUM_ENTITIES)
        ]
        assert any(max_confidences)

        query = (torch.tensor([entity]), torch.tensor([relation]))
        assert baselines.score_by_frequency(*query)[0].tolist() == frequencies
        expected_sort_keys = list(zip(max_confidences, frequencies, strict=True))
        assert compare_all_pairs(baselines.score_by_one_hop_rules(*query)[0].tolist()) == compare_all_pairs(
            expected_sort_keys
        )
