import pytest
import torch

from kgfast.data.ranks import compute_rank_metrics, compute_ranks


def rank_targets(scores, targets, tile_rows=100):
    scores = torch.as_tensor(scores, dtype=torch.float32).clone()
    row_slices = [slice(start, start + tile_rows) for start in range(0, len(scores), tile_rows)]
    tiles = ((rows, scores[rows]) for rows in row_slices)
    return compute_ranks(torch.tensor(targets), tiles).tolist()


def test_tied_candidates_get_their_mean_rank():
    assert rank_targets([[3, 2, 1, 0], [5, 2, 2, 0], [1, 1, 1, 1]], [(0, 0), (1, 2), (2, 0)]) == [1, 2.5, 2.5]


def test_other_targets_in_the_same_row_are_filtered_out():
    assert rank_targets([[9, 8, 7, 6]], [(0, 0), (0, 1), (0, 3)]) == [1, 1, 2]


@pytest.mark.parametrize("tile_rows", [1, 3, 100])
def test_ranks_agree_with_sorting(tile_rows):
    scores = torch.randint(5, (20, 15)).tolist()
    targets = [divmod(flat_index, 15) for flat_index in torch.randperm(300)[:40].tolist()]
    expected = []
    for row, column in targets:
        target_score = scores[row][column]
        negative_scores = [score for candidate, score in enumerate(scores[row]) if (row, candidate) not in targets]
        sorted_scores = sorted([target_score, *negative_scores], reverse=True)
        tied_ranks = [rank for rank, score in enumerate(sorted_scores, 1) if score == target_score]
        expected.append(sum(tied_ranks) / len(tied_ranks))
    assert rank_targets(scores, targets, tile_rows) == expected


@pytest.mark.parametrize("column", [0, 1])
def test_a_nan_score_raises(column):
    with pytest.raises(FloatingPointError, match="NaN"):
        rank_targets([[torch.nan, 1]], [(0, column)])


def test_unscored_rows_count_as_misses():
    metrics = compute_rank_metrics(torch.tensor([1, 1.5, 10, 20]), num_unscored=1)
    assert metrics == pytest.approx({"hits@1": 1 / 5, "hits@10": 3 / 5, "mrr": (1 + 2 / 3 + 0.1 + 0.05) / 5})


def test_infinite_scores_tie_and_long_rows_are_counted_in_blocks(monkeypatch):
    monkeypatch.setattr("kgfast.data.ranks._MAX_EXACT_FLOAT32_INTEGER", 2)
    assert rank_targets([[torch.inf, 3e38, -3e38, 0, torch.inf]] * 2, [(0, 0), (1, 2)]) == [1.5, 5]
