import random
import re

import pytest
import torch

import kgfast
from kgfast.data.edges import Adjacency, add_inverse_triples
from kgfast.experiments.datasets import GRAIL, read_split
from kgfast.ops.reference.relation_lists import Queries
from kgfast.prediction.models.path_episode import Episode
from kgfast.prediction.models.path_network import PRETRAINED_WEIGHTS_PATH, PathNetwork
from kgfast.prediction.models.path_scorer import PathScorer
from kgfast.rules.relation_statistics import RelationStatistics
from support.paths import NUM_ENTITIES, make_queries, make_skewed_statistics, make_two_step_dataset
from support.prediction import ECONOMY, get_raw_score, is_same_model
from support.resuming import interrupt_job, read_checksums

KNOWN, MISSING = make_two_step_dataset()
QUERIES = [(head, relation, "?") for head, relation, _ in MISSING]


def test_the_pretrained_model_predicts_what_follows_from_two_triples(native):
    predictions = kgfast.from_triples(KNOWN, device=native.device).predict(queries=QUERIES, top=1, explain=True)
    assert [row[:3] for row in predictions] == MISSING
    assert {"rule_evidence", "follow_paths"} <= set(native.launched_kernels)
    for row in predictions:
        first, second = ("office", "in") if row.relation == "based_in" else ("works_for", "office")
        assert re.match(rf"{row.head} -{first}-> \w+ \d+ -{second}-> {row.tail} \(\+\d", row.because)
    assert PRETRAINED_WEIGHTS_PATH.stat().st_size < 500_000


def test_the_pretrained_model_beats_every_baseline_on_a_public_graph(real_data):
    split = read_split(GRAIL, real_data, "fb237_v4")
    metrics = kgfast.from_triples(split.train).evaluate(split.valid[:500])
    assert metrics["mrr"] > max(baseline["mrr"] for baseline in metrics["baselines"].values()) + 0.02


def test_the_rules_baseline_follows_two_hops_and_the_one_hop_baseline_cannot():
    baselines = kgfast.from_triples(KNOWN[::2]).extend(KNOWN[1::2]).evaluate(MISSING)["baselines"]
    assert baselines["rules"]["mrr"] > 0.95
    assert baselines["one_hop"]["mrr"] < 0.3


def test_predictions_do_not_depend_on_the_order_of_insertion(tmp_path):
    shuffled = random.Random(0).sample(KNOWN, len(KNOWN))
    reference = kgfast.from_triples(KNOWN)
    extended = kgfast.from_triples(shuffled[:1])
    for start in range(1, 5):
        extended.extend(shuffled[start::4]).save(tmp_path, overwrite=True)
        extended = kgfast.load(tmp_path)
    assert extended.entities != reference.entities
    assert sorted(extended.relations) == reference.relations

    def predict_probabilities(model):
        return {row[:3]: row.score for row in model.predict(queries=QUERIES, top=1000)}

    def predict_raw_scores(model):
        return sorted(row[:4] for row in model.predict(queries=QUERIES, top=1000, keep_known=True, raw=True))

    assert predict_probabilities(extended) == pytest.approx(predict_probabilities(reference), rel=1e-5)
    assert predict_raw_scores(extended) == predict_raw_scores(reference)
    assert extended.explain(MISSING[0], top=1, paths=True) == reference.explain(MISSING[0], top=1, paths=True)


@pytest.mark.parametrize("answer", ["tail", "head"])
def test_a_path_starts_at_the_head_and_its_weight_approximates_the_effect_of_removal(answer):
    triple = next(row for row in MISSING if row[1] == "based_in")
    firm, _, country = triple
    office_triple = next(row for row in KNOWN if row[:2] == (firm, "office"))
    city = office_triple[2]
    model = kgfast.from_triples(KNOWN)

    best_path, second_path, *_ = model.explain(triple, answer=answer, paths=True)
    assert best_path.path == f"{firm} -office-> {city} -in-> {country}"
    assert best_path.weight > second_path.weight
    weights = {row[1:4]: row.weight for row in model.explain(triple, answer=answer)}
    assert best_path.weight == min(weights[office_triple], weights[city, "in", country])

    replacement = (firm, "office", "a far place")
    changed_model = kgfast.from_triples([replacement if row == office_triple else row for row in KNOWN])
    score_decrease = get_raw_score(model, triple, answer) - get_raw_score(changed_model, triple, answer)
    assert weights[office_triple] == pytest.approx(score_decrease, rel=0.35)


def test_a_known_triple_is_explained_as_if_it_were_missing():
    path_if_missing = kgfast.from_triples(KNOWN).explain(MISSING[0], paths=True)[0]
    path_if_known = kgfast.from_triples(KNOWN + MISSING).explain(MISSING[0], paths=True)[0]
    assert path_if_known.path == path_if_missing.path
    assert path_if_known.weight == pytest.approx(path_if_missing.weight, rel=0.35)


def test_known_targets_rank_first_and_are_classified_as_true():
    model = kgfast.from_triples(KNOWN)
    head, relation, tail = KNOWN[-1]
    assert model.predict(head, relation, keep_known=True)[0].tail == tail
    assert tail not in [row.tail for row in model.predict(head, relation, top=1000)]
    positives = [(*triple, "1") for triple in MISSING]
    negatives = [(*triple[:2], "firm 0", "0") for triple in MISSING]
    calibrated = model.calibrate(positives + negatives)
    assert all(row.label for row in calibrated.classify(KNOWN))


def test_the_work_per_query_does_not_grow_with_the_graph(native):
    network = PathNetwork.load_weights(None, native.device)
    query = Queries.create_unmasked(*torch.tensor([[1], [0]]).to(native.device))

    def count_visited_entries(num_entities):
        triples = torch.randint(num_entities, (5 * num_entities, 3)) % torch.tensor([num_entities, 4, num_entities])
        statistics = RelationStatistics(Adjacency(triples.unique(dim=0).to(native.device), num_entities, 4))
        (search,) = PathScorer(network, statistics, 64).run_searches(query)
        return int(search.evidence.evidence_count + (search.steps[..., 0] >= 0).sum())

    small_graph_count = count_visited_entries(2_000)
    assert 200 < count_visited_entries(20_000) < 1.5 * small_graph_count


def test_recomputed_scores_match_the_kernel(native):
    statistics = make_skewed_statistics(native.device)
    scorer = PathScorer(PathNetwork().to(native.device), statistics, 24)
    (search,) = scorer.run_searches(make_queries(statistics, 9))
    for flat_index in torch.randperm(9 * NUM_ENTITIES).to(native.device).tensor_split([1, 12]):
        expected = search.scores.flatten()[flat_index]
        torch.testing.assert_close(scorer.recompute_scores(search, flat_index), expected, atol=1e-4, rtol=1e-4)


def test_sampled_negatives_give_the_gradient_of_the_full_softmax(monkeypatch):
    monkeypatch.setattr("kgfast.prediction.models.path_episode._NUM_NEGATIVES", 4000)
    network = PathNetwork()
    full_adjacency = make_skewed_statistics().adjacency
    episode = Episode(network, full_adjacency, 6, 32)
    batch = episode.shuffle_examples()
    entity, relation, target = batch.T
    assert not episode.scorer.adjacency.has_edges(entity, relation, target).any()
    assert full_adjacency.has_edges(entity, relation, target).all()

    (search,) = episode.scorer.run_searches(Queries.create_unmasked(entity, relation))
    scores = episode.scorer.recompute_scores(search, torch.arange(search.scores.numel())).view_as(search.scores)
    candidates = torch.arange(NUM_ENTITIES)
    is_true = full_adjacency.has_edges(entity[:, None], relation[:, None], candidates)
    is_other_target = is_true & (candidates != target[:, None])
    exact_loss = torch.nn.functional.cross_entropy(scores.masked_fill(is_other_target, -torch.inf), target)
    sampled_loss = episode.loss(batch)

    def compute_gradient(loss):
        return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(network.parameters()))])

    exact_gradient = compute_gradient(exact_loss)
    assert sampled_loss.item() == pytest.approx(exact_loss.item(), rel=1e-4)
    assert (compute_gradient(sampled_loss) - exact_gradient).norm() < 0.01 * exact_gradient.norm()


def test_an_episode_can_drop_queries_whose_endpoints_another_triple_links():
    chain = torch.tensor([[entity, 0, entity + 1] for entity in range(200)])
    parallel_triples = chain[:100] + torch.tensor([0, 1, 0])
    triples = torch.cat([chain, parallel_triples]).unique(dim=0)
    for drop_fraction in (0.0, 1.0):
        episode = Episode(PathNetwork(), Adjacency(triples, 201, 2), 40, 32, drop_fraction)
        linked_pairs = {
            (head, tail) for head, _, tail in add_inverse_triples(episode.scorer.adjacency.triples, 2).tolist()
        }
        has_linked_query = any((head, tail) in linked_pairs for head, _, tail in episode.shuffle_examples().tolist())
        assert has_linked_query == (drop_fraction == 0)


def test_fine_tuning_starts_from_the_pretrained_weights_and_is_never_worse_on_validation():
    train, valid, *_ = kgfast.split(ECONOMY.train)
    pretrained_mrr = kgfast.from_triples(train).evaluate(valid)["mrr"]
    diverged = kgfast.fit(train, "paths", valid=valid, epochs=2, learning_rate=30.0)
    first_mrr, second_mrr = (epoch["valid_mrr"] for epoch in diverged.history)
    assert first_mrr == pytest.approx(pretrained_mrr)
    assert second_mrr < first_mrr
    assert diverged.evaluate(valid)["mrr"] == pytest.approx(pretrained_mrr)


def test_a_single_epoch_updates_the_weights():
    tuned = kgfast.fit(KNOWN, "paths", epochs=1)
    pretrained = kgfast.fit(KNOWN, "paths")
    assert is_same_model(pretrained, kgfast.from_triples(KNOWN))
    assert not is_same_model(tuned, pretrained)


@pytest.mark.slow
def test_training_learns_from_random_weights(monkeypatch):
    monkeypatch.setattr(PathNetwork, "load_weights", lambda *_: PathNetwork().requires_grad_(False))
    history = kgfast.fit(ECONOMY.train, "paths", epochs=10, learning_rate=0.02, path_edges=64).history
    assert history[-1]["valid_mrr"] > history[0]["valid_mrr"] + 0.2


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    def fit_model(**options):
        return kgfast.fit(KNOWN, "paths", epochs=3, path_edges=32, **options)

    fit_model(out=tmp_path / "uninterrupted")
    interrupt_job(fit_model, tmp_path / "resumed", after=1)
    fit_model(out=tmp_path / "resumed", resume=True)
    assert read_checksums(tmp_path / "resumed") == read_checksums(tmp_path / "uninterrupted")
