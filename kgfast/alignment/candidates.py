"""Candidate generation for graphs that are too large to score every pair, and the decoders on those candidates.

The IVF index finds the nearest embeddings if they form clusters, and misses many if they do not. So the mutual best
pairs that it finds are used as anchors, and the pairs that are adjacent to the same anchors become candidates too.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.alignment.ivf_index import find_nearest_pairs
from kgfast.alignment.pair_keys import split_keys
from kgfast.graph import build_trusted_graph
from kgfast.ops.edge_scores import edge_scores

_EXPANSION_ROUNDS = 2


class CandidateSet(NamedTuple):
    """A sparse score matrix in COO format, with `C` entries.

    A method's `group` argument is `row` to work on each row, or `column` to work on each column.
    """

    row: Tensor
    column: Tensor
    score: Tensor

    def select_top_entries(self, group: Tensor, top: int) -> Tensor:
        """Returns `[groups, k]`: the indices of each group's highest-scoring entries, best first.

        `k` is `top`, or the size of the smallest group if that is less.
        """
        # Two stable sorts order the entries by group, and by descending score within a group.
        order = self.score.argsort(descending=True, stable=True)
        order = order[group[order].argsort(stable=True)]
        group_sizes = group.bincount()
        group_starts = group_sizes.cumsum(0) - group_sizes
        offsets = torch.arange(min(top, int(group_sizes.min())))
        return order[group_starts[:, None] + offsets]

    def compute_max_scores(self, group: Tensor) -> Tensor:
        """Returns `[groups]`: each group's highest score."""
        max_scores = self.score.new_full((int(group.max()) + 1,), -torch.inf)
        return max_scores.scatter_reduce_(0, group, self.score, "amax")

    def compute_csls_scores(self, num_neighbors: int) -> Tensor:
        """Returns `[C]`: twice the score, minus the means of its row's and its column's `num_neighbors` best scores."""
        row_means = self.score[self.select_top_entries(self.row, num_neighbors)].mean(1)
        column_means = self.score[self.select_top_entries(self.column, num_neighbors)].mean(1)
        return 2 * self.score - column_means[self.column] - row_means[self.row]

    def compute_sinkhorn_scores(self, temperature: float, iterations: int) -> Tensor:
        """Returns `[C]` log-probabilities of a soft one-to-one matching.

        A dustbin column absorbs the rows in excess of the columns, or a dustbin row the excess columns.
        """
        num_rows = int(self.row.max()) + 1
        num_columns = int(self.column.max()) + 1
        excess_rows = max(num_rows - num_columns, 0)
        excess_columns = max(num_columns - num_rows, 0)

        kernel = (self.score.double() / temperature).exp()
        column_scale = kernel.new_ones(num_columns)
        dustbin_scale = kernel.new_tensor(excess_rows)
        for _ in range(iterations + 1):
            # Normalize each row, including its entry in the dustbin column, to sum to 1.
            scaled_kernel = kernel * column_scale[self.column]
            row_sums = self.row.bincount(scaled_kernel) + dustbin_scale
            probabilities = scaled_kernel / row_sums[self.row]
            # Rescale each column to sum to 1, and the dustbin column to sum to `excess_rows`.
            dustbin_row = excess_columns * column_scale / column_scale.sum()
            column_scale = column_scale / (self.column.bincount(probabilities) + dustbin_row)
            dustbin_scale = excess_rows / row_sums.reciprocal().sum()
        return probabilities.log().float()


def build_candidate_set(
    left: Tensor, right: Tensor, top: int, bonus: CandidateSet, expand_candidates: Callable[[Tensor], Tensor] | None
) -> CandidateSet:
    """Selects candidate pairs, and scores each by its exact cosine plus its bonus.

    Args:
        left: `[rows, dim]` unit vectors.
        right: `[columns, dim]` unit vectors.
        top: The minimum number of candidates for each row and each column, if the other side has that many vectors.
        bonus: Pairs that are always candidates, and the amount to add to the cosine of each.
        expand_candidates: Maps `[*, 2]` probable `(row, column)` pairs to further candidates.
    """
    num_columns = len(right)
    bonus_keys = bonus.row * num_columns + bonus.column

    def score_pairs(pairs: Tensor) -> CandidateSet:
        keys = torch.cat([pairs[:, 0] * num_columns + pairs[:, 1], bonus_keys]).unique()
        row, column = split_keys(keys, num_columns)
        # With an edge for each pair, the fused kernel computes the dot products without gathering the vectors.
        graph = build_trusted_graph(column, row, (num_columns, len(left)))
        scores = edge_scores(left[:, None], right[:, None], graph)[:, 0]
        scores.index_add_(0, torch.searchsorted(keys, bonus_keys), bonus.score)
        return CandidateSet(row, column, scores)

    candidates = score_pairs(find_nearest_pairs(left, right, top))
    if expand_candidates is None:
        return candidates
    for _ in range(_EXPANSION_ROUNDS):
        row, column, score = candidates
        is_row_best = score == candidates.compute_max_scores(row)[row]
        is_column_best = score == candidates.compute_max_scores(column)[column]
        pairs = torch.stack([row, column], 1)
        candidates = score_pairs(torch.cat([pairs, expand_candidates(pairs[is_row_best & is_column_best])]))
    return candidates
