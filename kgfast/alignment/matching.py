"""Selecting matches from a decoder's scores, and comparing them with test pairs."""

from typing import NamedTuple

import torch
from torch import Tensor

from kgfast._index_ops import rank_within_group
from kgfast.alignment.confidence import Confidence
from kgfast.alignment.decoders import CosineMatrix, find_best_matches
from kgfast.alignment.pair_keys import contains_either_entity, count_common_pairs

ONE_TO_ONE_CANDIDATES = 16  # a left entity stays unmatched if this many of its best candidates go to other entities


class Matches(NamedTuple):
    pairs: Tensor  # [M, 2]
    scores: Tensor  # [M]

    def filter_by_score(self, min_score: float | None) -> "Matches":
        """Compares in float32, so that a `min_score` copied from a result table keeps the row that it came from."""
        if min_score is None:
            return self
        is_kept = self.scores >= min_score
        return Matches(self.pairs[is_kept], self.scores[is_kept])

    def sort_by_query(self, query_ids: Tensor, top: int) -> "Matches":
        """Returns the first `top` matches of each left entity, in the order of the distinct `query_ids`."""
        # Find the position in `query_ids` of each match's left entity.
        sorted_ids, position = query_ids.sort()
        query_index = position[torch.searchsorted(sorted_ids, self.pairs[:, 0].contiguous())]
        # A stable sort keeps each entity's best match first.
        query_index, order = query_index.sort(stable=True)
        kept_index = order[rank_within_group(query_index) < top]
        return Matches(self.pairs[kept_index], self.scores[kept_index])


def assign_greedily(scores: Tensor, column_index: Tensor) -> Tensor:
    """Selects entries in descending order of score, skipping those whose row or column is already assigned.

    Both arguments are `[rows, k]`: the score and the column of each row's candidates. Returns a mask of that shape.
    """
    candidates_per_row = scores.shape[1]
    order = scores.flatten().argsort(descending=True, stable=True)
    flat_index_by_row: dict[int, int] = {}
    assigned_columns = set()
    for flat_index, column in zip(order.tolist(), column_index.flatten()[order].tolist(), strict=True):
        row = flat_index // candidates_per_row
        if row not in flat_index_by_row and column not in assigned_columns:
            flat_index_by_row[row] = flat_index
            assigned_columns.add(column)
    is_selected = torch.zeros(scores.numel(), dtype=torch.bool)
    is_selected[list(flat_index_by_row.values())] = True
    return is_selected.view_as(scores)


def select_matches(
    cosines: CosineMatrix, decoder: str, top: int, one_to_one: bool, confidence: Confidence | None
) -> Matches:
    """Returns each row's matches, best first, scored by `confidence`, or by the decoder if that is None."""
    scores, column_index = find_best_matches(cosines, decoder, ONE_TO_ONE_CANDIDATES if one_to_one else top)
    is_kept = assign_greedily(scores, column_index) if one_to_one else torch.ones_like(column_index, dtype=torch.bool)
    left_ids = cosines.rows.repeat_interleave(is_kept.sum(1))
    right_ids = cosines.columns[column_index[is_kept]]
    pairs = torch.stack([left_ids, right_ids], 1)
    if confidence is None:
        return Matches(pairs, scores[is_kept])
    matches_per_row = 1 if one_to_one else column_index.shape[1]
    probabilities = confidence.lookup_probabilities(pairs).view(-1, matches_per_row)
    # The decoder decides the order, so a candidate's probability is capped by those that rank before it.
    return Matches(pairs, probabilities.cummin(1).values.flatten())


def compute_match_metrics(matched_pairs: Tensor, test_pairs: Tensor, num_unscored: int) -> dict[str, float | None]:
    """Returns precision, recall and F1. The `num_unscored` test pairs with an unknown entity count as misses.

    `precision` counts every match outside `test_pairs` as wrong. `judged_precision` ignores the matches that have
    neither entity in `test_pairs`.
    """
    num_matched = len(matched_pairs)
    num_correct = count_common_pairs(matched_pairs, test_pairs)
    num_expected = len(test_pairs) + num_unscored
    num_judged = int(contains_either_entity(matched_pairs, *test_pairs.T).sum())
    return {
        "matched": num_matched,
        "precision": num_correct / num_matched if num_matched else None,
        "judged_precision": num_correct / num_judged if num_judged else None,
        "recall": num_correct / num_expected,
        "f1": 2 * num_correct / (num_matched + num_expected),
    }
