"""Candidate generation for large graphs, forced on small ones and compared with exact search."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

import kgfast
from kgfast.alignment import ivf_index
from kgfast.alignment.decoders import (
    MATCH_DECODERS,
    CosineMatrix,
    ScoreBonus,
    find_best_matches,
    find_mutual_best_pairs,
)
from kgfast.alignment.matching import ONE_TO_ONE_CANDIDATES
from kgfast.data.synthetic import generate_graph_pair
from support.alignment import FAST_SETTINGS, SYNTHETIC_GRAPH_PAIR, build_cosines


@pytest.fixture
def force_index(monkeypatch):
    """A function that makes every later search use the IVF index, and fails the test if a tile is computed."""

    def apply_patches(list_size=8):
        monkeypatch.setattr(ivf_index, "_MAX_EXACT_PAIRS_PER_ENTITY", 0)
        monkeypatch.setattr(ivf_index, "_MIN_LIST_SIZE", list_size)
        monkeypatch.setattr(CosineMatrix, "__iter__", lambda _: pytest.fail("every pair was compared"))

    return apply_patches


def sample_noisy_copies(num_rows, num_columns):
    """Returns two noisy copies of clustered points, in which equal row indices are counterparts."""
    num_points = max(num_rows, num_columns)
    points = torch.randn(40, 32)[torch.randint(40, (num_points,))] + torch.randn(num_points, 32)
    return [(points + 0.6 * torch.randn_like(points))[:count] for count in (num_rows, num_columns)]


@pytest.mark.parametrize("decoder", MATCH_DECODERS)
@pytest.mark.parametrize("shape", [(1500, 1500), (1000, 1500), (1500, 1000)], ids=str)
def test_candidate_set_approximates_exact_search(force_index, decoder, shape):
    cosines = build_cosines(*sample_noisy_copies(*shape))
    has_counterpart = slice(min(shape))
    expected_scores, expected_columns = find_best_matches(cosines, decoder, 1)
    force_index()
    scores, columns = find_best_matches(cosines, decoder, 1)
    assert (columns == expected_columns)[has_counterpart].float().mean() > 0.99
    assert (scores - expected_scores)[has_counterpart].abs().mean() < 0.005


def test_mutual_best_pairs_approximate_exact_search_and_exclude_ties(force_index):
    left, right = sample_noisy_copies(1500, 1500)
    left[1] = left[0]
    right[3] = right[2]
    exact = {*map(tuple, find_mutual_best_pairs(build_cosines(left, right), "csls").tolist())}
    force_index()
    approximate = {*map(tuple, find_mutual_best_pairs(build_cosines(left, right), "csls").tolist())}
    assert len(approximate ^ exact) < 0.01 * len(exact)
    assert not approximate & {(0, 0), (1, 0), (2, 2), (2, 3)}


@pytest.mark.parametrize(("columns", "top"), [(900, 50), (5, 50), (1, 1)])
def test_every_row_gets_top_distinct_candidates(force_index, columns, top):
    force_index()
    left, right = sample_noisy_copies(300, columns)
    scores, column_index = find_best_matches(build_cosines(left, right), "nearest", top)
    assert column_index.shape == (300, min(top, columns))
    assert (column_index.sort().values.diff() > 0).all()
    assert (scores.diff() <= 0).all()
    torch.testing.assert_close(scores, (normalize(left) @ normalize(right).T).gather(1, column_index))


@pytest.mark.parametrize("decoder", MATCH_DECODERS)
def test_bonus_pairs_are_candidates(force_index, decoder):
    force_index()
    counterpart = torch.randperm(600)
    zeros = torch.zeros(600, 1)
    cosines = build_cosines(zeros, zeros, bonus=ScoreBonus(torch.arange(600), counterpart, torch.ones(600)))
    assert torch.equal(find_best_matches(cosines, decoder, 1)[1][:, 0], counterpart)


@pytest.mark.parametrize("make_keys", [torch.randn, torch.ones], ids=["random", "identical"])
def test_inverted_lists_partition_keys_with_bounded_size(force_index, make_keys):
    force_index(list_size=16)
    inverted_lists = ivf_index._build_inverted_lists(normalize(make_keys(2000, 4)))
    assert torch.equal(torch.cat(inverted_lists).sort().values, torch.arange(2000))
    assert all(0 < len(inverted_list) <= 4 * 16 for inverted_list in inverted_lists)


def test_result_ignores_query_order_and_preserves_random_state(force_index):
    force_index()
    left, right = torch.randn(2, 1500, 64)  # unclustered, so that a different index would give different matches
    state = torch.get_rng_state()
    ids = torch.arange(1500)
    reversed_ids = ids.flip(0)
    scores, columns = find_best_matches(CosineMatrix(left, ids, right, ids), "csls", 3)
    reversed_scores, reversed_columns = find_best_matches(CosineMatrix(left, reversed_ids, right, ids), "csls", 3)
    assert torch.equal(scores[reversed_ids], reversed_scores)
    assert torch.equal(columns[reversed_ids], reversed_columns)
    assert torch.equal(state, torch.get_rng_state())


def test_few_queries_use_exact_search():
    assert not ivf_index.is_index_faster(1000, 10**7, ONE_TO_ONE_CANDIDATES)
    assert not ivf_index.is_index_faster(20_000, 20_000, 16)
    assert ivf_index.is_index_faster(21_000, 21_000, 16)


def test_label_propagation_works_with_candidate_sets(force_index):
    """These embeddings form no clusters, so without neighbor expansion the index would lose a tenth of the hits."""
    dataset = generate_graph_pair(entities=1000, relations=10, overlap=0.9)

    def measure_hits(**settings):
        matches = kgfast.align(
            dataset.left, dataset.right, dataset.known, text=False, **FAST_SETTINGS, **settings
        ).match(raw=True)
        return len({row[:2] for row in matches} & {*dataset.test}) / len(dataset.test)

    exact = measure_hits()
    force_index()
    assert measure_hits() > exact - 0.01
    assert exact > measure_hits(label_rounds=0) + 0.1


def test_user_embeddings_are_searched_by_the_index(force_index, tmp_path):
    force_index(list_size=2)
    left_names, right_names = zip(*SYNTHETIC_GRAPH_PAIR.known, *SYNTHETIC_GRAPH_PAIR.test, strict=True)
    vectors = np.random.default_rng(0).normal(size=(len(left_names), 64))
    sides = np.repeat(["left", "right"], len(left_names))
    np.savez(
        tmp_path / "embeddings.npz", names=left_names + right_names, sides=sides, vectors=np.vstack([vectors, vectors])
    )
    aligner = kgfast.align(
        SYNTHETIC_GRAPH_PAIR.left, SYNTHETIC_GRAPH_PAIR.right, text_model=tmp_path / "embeddings.npz", **FAST_SETTINGS
    )
    assert {row[:2] for row in aligner.match()} >= {*zip(left_names, right_names, strict=True)}
