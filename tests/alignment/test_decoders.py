import numpy as np
import pytest
import torch

from kgfast.alignment import decoders
from kgfast.alignment.decoders import MATCH_DECODERS, find_best_matches, find_mutual_best_pairs
from kgfast.alignment.matching import assign_greedily
from support.alignment import build_cosines


def compute_dense_cosines(left, right):
    left, right = (vectors.double().numpy() for vectors in (left, right))
    return left @ right.T / np.outer(np.linalg.norm(left, axis=1), np.linalg.norm(right, axis=1))


def compute_dense_csls(left, right):
    cosines = compute_dense_cosines(left, right)
    return 2 * cosines - np.sort(cosines, 1)[:, -10:].mean(1)[:, None] - np.sort(cosines, 0)[-10:].mean(0)


def compute_dense_sinkhorn(left, right):
    """Runs standard Sinkhorn scaling on a matrix that is padded to a square with cosines of zero."""
    size = max(len(left), len(right))
    plan = np.ones((size, size))
    plan[: len(left), : len(right)] = np.exp(compute_dense_cosines(left, right) / 0.02)
    for _ in range(15):
        plan /= plan.sum(1, keepdims=True)
        plan /= plan.sum(0)
    return (plan / plan.sum(1, keepdims=True))[: len(left), : len(right)]


REFERENCE_DECODERS = {"nearest": compute_dense_cosines, "csls": compute_dense_csls, "sinkhorn": compute_dense_sinkhorn}


def sample_vectors(rows, columns):
    """Returns vectors with a nonzero mean, like trained embeddings."""
    return torch.randn(rows, 12) + 0.5, torch.randn(columns, 12) + 0.5


@pytest.fixture(params=["one tile", "tiles"])
def tiling(request, monkeypatch):
    if request.param != "one tile":
        monkeypatch.setattr("kgfast._budgets.MAX_TILE_ELEMENTS", 1)
        monkeypatch.setattr(decoders, "_MIN_TILE_ROWS", 7)
    return request.param


@pytest.mark.parametrize("decoder", MATCH_DECODERS)
@pytest.mark.parametrize("shape", [(40, 40), (23, 50), (50, 23), (1, 30), (30, 1), (1, 1)], ids=str)
def test_scores_match_dense_reference(decoder, shape, tiling):
    left, right = sample_vectors(*shape)
    scores = torch.full(shape, torch.nan)
    tile_count = 0
    for rows, tile in MATCH_DECODERS[decoder](build_cosines(left, right)):
        scores[rows] = tile.exp() if decoder == "sinkhorn" else tile
        tile_count += 1
        tile.fill_(torch.nan)  # callers may overwrite a tile
    assert tile_count == (1 if tiling == "one tile" else -(-shape[0] // 7))
    np.testing.assert_allclose(scores, REFERENCE_DECODERS[decoder](left, right), atol=1e-4)


@pytest.mark.parametrize("decoder", MATCH_DECODERS)
@pytest.mark.parametrize("top", [1, 3, 1000])
def test_best_matches_are_sorted_by_score(decoder, top, tiling):
    left, right = sample_vectors(30, 20)
    dense = REFERENCE_DECODERS[decoder](left, right)
    scores, column_index = find_best_matches(build_cosines(left, right), decoder, top)
    np.testing.assert_allclose(scores, -np.sort(-dense)[:, :top], atol=1e-4)
    np.testing.assert_allclose(scores, np.take_along_axis(dense, column_index.numpy(), 1), atol=1e-4)


def test_sinkhorn_gives_dangling_entities_low_scores():
    left = torch.randn(100, 32) + 0.5
    scores, column_index = find_best_matches(build_cosines(left, left[:10] + 0.3 * torch.randn(10, 32)), "sinkhorn", 1)
    assert column_index[:10, 0].tolist() == list(range(10))
    assert scores[:10].min() > 0.9
    assert scores[10:].max() < 0.5


@pytest.mark.parametrize("decoder", MATCH_DECODERS)
def test_zero_vectors_get_finite_scores(decoder):
    assert find_best_matches(build_cosines(torch.zeros(3, 4), torch.zeros(5, 4)), decoder, 5)[0].isfinite().all()


@pytest.mark.parametrize("decoder", MATCH_DECODERS)
@pytest.mark.parametrize(("side", "value"), [(0, torch.nan), (1, torch.nan), (1, torch.inf)])
def test_non_finite_vectors_raise(decoder, side, value):
    sides = sample_vectors(4, 5)
    sides[side][2, 3] = value
    with pytest.raises(FloatingPointError, match="NaN"):
        find_best_matches(build_cosines(*sides), decoder, 1)


@pytest.mark.parametrize("shape", [(600, 600), (450, 600), (600, 450)], ids=str)
def test_truncated_sinkhorn_approximates_dense_reference(shape, monkeypatch):
    monkeypatch.setattr(decoders, "_SINKHORN_ENTRIES_PER_ROW", 32)
    shared = torch.randn(600, 24) + 0.5
    left, right = ((shared + 0.8 * torch.randn_like(shared))[:count] for count in shape)
    dense = compute_dense_sinkhorn(left, right)
    scores, column_index = find_best_matches(build_cosines(left, right), "sinkhorn", 1)
    assert (column_index[:, 0].numpy() == dense.argmax(1)).mean() > 0.99
    assert np.abs(scores[:, 0].numpy() - dense.max(1)).mean() < 0.005


@pytest.mark.parametrize("decoder", MATCH_DECODERS)
def test_decoders_do_not_allocate_the_full_matrix(decoder, monkeypatch):
    monkeypatch.setattr("kgfast._budgets.MAX_TILE_ELEMENTS", 1)
    monkeypatch.setattr(decoders, "_MIN_TILE_ROWS", 32)
    monkeypatch.setattr(decoders, "_SINKHORN_ENTRIES_PER_ROW", 16)
    cosines = build_cosines(*sample_vectors(1500, 1500))
    with torch.profiler.profile(profile_memory=True) as profile:
        find_best_matches(cosines, decoder, 1)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    allocated_bytes = np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    assert 4 * 32 * 1500 <= allocated_bytes.max() < 4 * 1500 * 1500 / 4


def test_mutual_best_pairs_match_dense_reference(tiling):
    left, right = sample_vectors(40, 30)
    dense = compute_dense_csls(left, right)
    expected = [[row, column] for row, column in enumerate(dense.argmax(1)) if dense[:, column].argmax() == row]
    assert len(expected) > 10
    assert find_mutual_best_pairs(build_cosines(left, right), "csls").tolist() == expected


def test_tied_pairs_are_not_mutual_best():
    axes = torch.eye(3)
    assert find_mutual_best_pairs(build_cosines(axes[[0, 0, 1, 2]], axes[[0, 1, 1, 2]]), "nearest").tolist() == [[3, 3]]


def test_greedy_assignment_falls_back_to_the_next_candidate():
    scores = torch.tensor([[0.8, 0.5], [0.9, 0.7], [0.6, 0.4]])
    column_index = torch.tensor([[0, 1], [0, 2], [0, 1]])
    assert assign_greedily(scores, column_index).tolist() == [[False, True], [True, False], [False, False]]
