"""Filtered ranks from scores, and ranking metrics from ranks."""

from collections.abc import Iterator

import torch
from torch import Tensor

_MAX_EXACT_FLOAT32_INTEGER = 1 << 24
# A score matrix in blocks of consecutive rows: each item is a slice of rows, and their scores for all candidates.
ScoreTiles = Iterator[tuple[slice, Tensor]]


def compute_ranks(targets: Tensor, tiles: ScoreTiles) -> Tensor:
    """Returns the filtered rank of each target among the candidates in its row of a score matrix.

    Rank 1 is the highest score, and tied candidates get the mean of their ranks. The other targets in the same row
    are excluded from the candidates.

    Args:
        targets: `[T, 2]` on the CPU: the row (query) and column (candidate) of each target.
        tiles: The score matrix. The targets' scores are overwritten.

    Returns:
        `[T]` float64 ranks, on the CPU.
    """
    ranks = torch.empty(len(targets), dtype=torch.float64)
    for tile_rows, scores in tiles:
        if scores.amax().isnan():
            raise FloatingPointError("a score is NaN, so it cannot be ranked")
        num_rows, num_candidates = scores.shape

        # Select the targets in this tile, and make their row indices relative to it.
        is_in_tile = (targets[:, 0] >= tile_rows.start) & (targets[:, 0] < tile_rows.stop)
        target_index = is_in_tile.nonzero()[:, 0]
        row = (targets[target_index, 0] - tile_rows.start).to(scores.device)
        column = targets[target_index, 1].to(scores.device)

        # Read the targets' scores, and then mask them so that no target outranks another.
        target_scores = scores[row, column][:, None]
        scores[row, column] = -torch.inf

        # Each target needs a copy of its row. Chunks of `num_rows` targets keep the copies no larger than the tile.
        for start in range(0, len(target_index), num_rows):
            chunk = slice(start, start + num_rows)
            # `[chunk size, num_candidates]`: 1 if the candidate outscores the target, 0 for a tie, and -1 otherwise.
            # Summing signs is several times faster than counting booleans.
            signs = scores.index_select(0, row[chunk]).sub_(target_scores[chunk]).sign_()
            # Sum in blocks of columns that are short enough for a float32 sum to be exact.
            sign_sum = sum(block.sum(1).cpu().double() for block in signs.split(_MAX_EXACT_FLOAT32_INTEGER, 1))
            # Each candidate adds `(1 + sign) / 2` to the rank: 1 if higher, 1/2 if tied, and 0 if lower.
            ranks[target_index[chunk]] = 1 + (num_candidates + sign_sum) / 2
    return ranks


def compute_rank_metrics(ranks: Tensor, num_unscored: int, cutoffs: tuple[int, ...] = (1, 10)) -> dict[str, float]:
    """Returns Hits@k for each k in `cutoffs`, and the mean reciprocal rank.

    `num_unscored` is the number of additional queries that have no rank. Each contributes 0 to every metric.
    """
    num_queries = len(ranks) + num_unscored
    metrics = {f"hits@{k}": int((ranks <= k).sum()) / num_queries for k in cutoffs}
    metrics["mrr"] = float(ranks.reciprocal().sum()) / num_queries
    return metrics
