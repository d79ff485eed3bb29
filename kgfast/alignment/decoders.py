"""Decoders, which turn the cosines between two graphs' embeddings into matching scores.

The cosine matrix is computed one *tile* of consecutive rows at a time, and is never held whole. For large graphs, the
best matches come from a sparse candidate set instead, and only ranking reads every tile.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgfast import _budgets, _native
from kgfast._index_ops import join_sorted_keys
from kgfast.alignment.candidates import CandidateSet, build_candidate_set
from kgfast.alignment.ivf_index import is_index_faster
from kgfast.data.ranks import ScoreTiles, compute_ranks

_MIN_TILE_ROWS = 256  # with fewer, the matrix product is memory-bound
_MIN_CANDIDATES = 16  # per row and per column of a candidate set
_MIN_SINKHORN_CANDIDATES = 32

_SINKHORN_TEMPERATURE = 0.02
_SINKHORN_ITERATIONS = 15
_SINKHORN_ENTRIES_PER_ROW = 128  # kept exactly between passes over the tiles
_MIN_COLUMN_SUM = math.exp(-80)  # keeps its logarithm finite in float32

# Maps the rows' entity ids, the columns' entity ids and probable `(row, column)` pairs to further such pairs.
CandidateExpander = Callable[[Tensor, Tensor, Tensor], Tensor]


class ScoreBonus(NamedTuple):
    """Amounts to add to the cosines of some entity pairs, sorted by `left_ids`."""

    left_ids: Tensor
    right_ids: Tensor
    amounts: Tensor


def gather_normalized_rows(embeddings: Tensor, ids: Tensor) -> Tensor:
    """Returns `embeddings[ids]` with each row scaled to length 1. A zero row stays zero."""
    selected = embeddings.index_select(0, ids.to(embeddings.device))
    norms = selected.norm(dim=1, keepdim=True)
    if not norms.isfinite().all():
        raise FloatingPointError("the embeddings contain NaN or infinity, so candidates cannot be ranked")
    return selected.div_(norms.clamp_min_(1e-12))


class CosineMatrix:
    """The cosine matrix between `left[rows]` and `right[columns]`.

    Iterating yields `(row slice, tile)`. Every pass recomputes the tiles, so the caller may overwrite them.

    Args:
        left: The left graph's embeddings.
        rows: The left entity id of each row.
        right: The right graph's embeddings.
        columns: The right entity id of each column. It must be sorted if there is a `bonus`.
        csls_neighbors: The number of nearest neighbors that CSLS averages.
        dtype: The dtype of the matrix products. Tiles always have the embeddings' dtype.
        bonus: Added to the cosines.
        expand_candidates: Adds pairs to a candidate set.
    """

    def __init__(
        self,
        left: Tensor,
        rows: Tensor,
        right: Tensor,
        columns: Tensor,
        csls_neighbors: int = 10,
        dtype: torch.dtype | None = None,
        bonus: ScoreBonus | None = None,
        expand_candidates: CandidateExpander | None = None,
    ) -> None:
        self.rows = rows
        self.columns = columns
        self.csls_neighbors = csls_neighbors
        self.device = left.device
        self._left = left
        self._right = right
        self._dtype = dtype
        self._bonus = bonus
        self._expand_candidates = expand_candidates

    def __iter__(self) -> ScoreTiles:
        right = self._transposed_right
        max_tile_elements = _budgets.MAX_TILE_ELEMENTS * _budgets.get_device_scale(self.device)
        tile_rows = max(max_tile_elements // len(self.columns), _MIN_TILE_ROWS)
        for start in range(0, len(self.rows), tile_rows):
            row_slice = slice(start, start + tile_rows)
            left = _native.pad_for_tensor_cores(
                gather_normalized_rows(self._left, self.rows[row_slice]).to(right.dtype)
            )
            tile = torch.mm(left, right, out=_native.allocate_tensor((len(left), right.shape[1]), left))
            tile = tile[:, : len(self.columns)].to(self._left.dtype)  # without the padding columns
            if self._bonus is not None:
                row, column, amount = (field.to(self.device) for field in self._select_bonus(self.rows[row_slice]))
                tile.index_put_((row, column), amount, accumulate=True)
            yield row_slice, tile

    @cached_property
    def _transposed_right(self) -> Tensor:
        """`[dim, columns]`, with both dimensions padded to the alignment that tensor cores need."""
        right = _native.pad_for_tensor_cores(gather_normalized_rows(self._right, self.columns).to(self._dtype))
        return _native.pad_for_tensor_cores(right.T)

    def _select_bonus(self, left_ids: Tensor) -> CandidateSet:
        """Returns the bonus entries of these left entities. Rows index `left_ids`, and columns index `self.columns`."""
        if self._bonus is None:
            return CandidateSet(left_ids[:0], left_ids[:0], torch.zeros(0))
        row, bonus_index = join_sorted_keys(self._bonus.left_ids, left_ids)
        # Drop the entries whose right entity is not a column.
        kept_index, column = join_sorted_keys(self.columns, self._bonus.right_ids[bonus_index])
        return CandidateSet(row[kept_index], column, self._bonus.amounts[bonus_index[kept_index]])

    def generate_candidates(self, top: int) -> CandidateSet | None:
        """Returns at least `top` candidates for each row, or None if tiles are fast enough, as they are on a GPU."""
        top = max(top, self.csls_neighbors, _MIN_CANDIDATES)
        if self.device.type != "cpu" or not is_index_faster(len(self.rows), len(self.columns), top):
            return None
        sorted_ids, original_row = self.rows.sort()  # so that the order of the queries cannot change the index
        left = gather_normalized_rows(self._left, sorted_ids)
        right = gather_normalized_rows(self._right, self.columns)
        expand_candidates = None
        if self._expand_candidates is not None:
            expand_candidates = partial(self._expand_candidates, sorted_ids, self.columns)
        candidates = build_candidate_set(left, right, top, self._select_bonus(sorted_ids), expand_candidates)
        return candidates._replace(row=original_row[candidates.row])

    @cached_property
    def top_cosines(self) -> tuple[Tensor, Tensor]:
        """`[rows, k]` and `[columns, k]`: the `csls_neighbors` highest cosines of each row and of each column."""
        count_per_row = min(self.csls_neighbors, len(self.columns))
        count_per_column = min(self.csls_neighbors, len(self.rows))
        row_top = []
        column_top = self._left.new_full((len(self.columns), count_per_column), -torch.inf)
        for _, tile in self:
            row_top.append(tile.topk(count_per_row).values)
            # Merge only the columns where this tile beats the lowest value kept. After a few tiles, those are rare.
            improved = (tile.amax(0) > column_top[:, -1]).nonzero()[:, 0]
            merged = torch.cat([column_top[improved], tile.index_select(1, improved).T], 1)
            column_top[improved] = merged.topk(count_per_column).values
        return torch.cat(row_top), column_top


def _decode_csls(cosines: CosineMatrix) -> ScoreTiles:
    """Yields CSLS scores: twice the cosine, minus each entity's mean cosine with its nearest neighbors.

    CSLS (cross-domain similarity local scaling) penalizes hubs, which are close to many entities.
    """
    row_top, column_top = cosines.top_cosines
    row_means = row_top.mean(1)
    column_means = column_top.mean(1)
    for row_slice, tile in cosines:
        yield row_slice, tile.mul_(2).sub_(column_means).sub_(row_means[row_slice, None])


def _decode_sinkhorn(cosines: CosineMatrix) -> ScoreTiles:
    """Yields the log-probabilities of a soft one-to-one matching.

    The matching is `softmax(cosines / temperature + potentials)` along each row, with a potential for each column.
    Every iteration adjusts the potentials so that the column sums approach their targets. A row sums to 1 minus its
    probability of being dangling.

    To read the tiles three times instead of once per iteration, the iterations after the first use a summary: each
    row's largest entries exactly, and the other entries as one *residual* sum for each row and each column.
    """
    num_rows = len(cosines.rows)
    num_columns = len(cosines.columns)

    # A dustbin column absorbs the rows in excess of the columns, or a dustbin row the excess columns. Its cosines are
    # 0. Without it, the smaller side would be spread evenly over the larger one.
    excess_rows = max(num_rows - num_columns, 0)
    excess_columns = max(num_columns - num_rows, 0)
    dustbin_marginal = [excess_rows] if excess_rows else []
    target_marginals = torch.tensor([1] * num_columns + dustbin_marginal, dtype=torch.float32, device=cosines.device)

    def iterate_log_probabilities(potentials: Tensor) -> ScoreTiles:
        for row_slice, tile in cosines:
            padded = pad(tile, (0, 1)) if excess_rows else tile
            yield row_slice, torch.add(potentials, padded, alpha=1 / _SINKHORN_TEMPERATURE).log_softmax(1)

    def update_potentials(potentials: Tensor, column_sums: Tensor) -> Tensor:
        dustbin_row = excess_columns * potentials.softmax(0)
        column_sums = (column_sums + dustbin_row).clamp_min(_MIN_COLUMN_SUM)
        return potentials + target_marginals.log() - column_sums.log()

    # Pass 1: one exact iteration.
    column_sums = torch.zeros_like(target_marginals)
    for _, tile in iterate_log_probabilities(target_marginals.log()):
        column_sums += tile.exp_().sum(0)
    base_potentials = update_potentials(target_marginals.log(), column_sums)

    # Pass 2: summarize each tile as `[rows, k + 1]` logits, of which the last is the residual, and `[rows, k]` columns.
    summaries = []
    column_residuals = torch.zeros_like(target_marginals)
    for _, tile in iterate_log_probabilities(base_potentials):
        top_logits, top_columns = tile.topk(min(_SINKHORN_ENTRIES_PER_ROW, len(target_marginals)), sorted=False)
        residuals = tile.scatter_(1, top_columns, -torch.inf).exp_()
        logits = torch.cat([top_logits, residuals.sum(1, keepdim=True).log()], 1)
        summaries.append((logits, top_columns))
        column_residuals += residuals.sum(0)

    # The remaining iterations. A column's residual scales with its potential, and a row's residual logit is constant.
    potentials = base_potentials
    for _ in range(_SINKHORN_ITERATIONS - 1):
        shift = potentials - base_potentials
        column_sums = (column_residuals.log() + shift).exp()
        for logits, top_columns in summaries:
            probabilities = (logits + pad(shift[top_columns], (0, 1))).softmax(1)[:, :-1]
            column_sums.index_add_(0, top_columns.flatten(), probabilities.flatten())
        potentials = update_potentials(potentials, column_sums)

    # Pass 3: the result, without the dustbin column.
    for row_slice, tile in iterate_log_probabilities(potentials):
        yield row_slice, tile[:, :num_columns]


# Each decoder yields tiles of scores, in which a higher score ranks first. The caller may overwrite them.
MATCH_DECODERS: dict[str, Callable[[CosineMatrix], ScoreTiles]] = {
    "nearest": iter,
    "csls": _decode_csls,
    "sinkhorn": _decode_sinkhorn,
}


def _decode_candidates(cosines: CosineMatrix, decoder: str, top: int) -> CandidateSet | None:
    """Returns a candidate set with the decoder's scores, or None if the tiles are to be used."""
    candidates = cosines.generate_candidates(max(top, _MIN_SINKHORN_CANDIDATES) if decoder == "sinkhorn" else top)
    if candidates is None or decoder == "nearest":
        return candidates
    if decoder == "csls":
        return candidates._replace(score=candidates.compute_csls_scores(cosines.csls_neighbors))
    return candidates._replace(score=candidates.compute_sinkhorn_scores(_SINKHORN_TEMPERATURE, _SINKHORN_ITERATIONS))


def _select_top_scores(cosines: CosineMatrix, decoder: str, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns, on the CPU, each row's `top` scores (best first), their column indices, and each column's maximum."""
    candidates = _decode_candidates(cosines, decoder, top)
    if candidates is not None:
        entries = candidates.select_top_entries(candidates.row, top)
        return candidates.score[entries], candidates.column[entries], candidates.compute_max_scores(candidates.column)

    tile_results = []
    column_max = torch.full((len(cosines.columns),), -torch.inf, device=cosines.device)
    for _, tile in MATCH_DECODERS[decoder](cosines):
        tile_results.append(tile.topk(min(top, tile.shape[1])))
        column_max = torch.maximum(column_max, tile.amax(0))
    scores, column_index = map(torch.cat, zip(*tile_results, strict=True))
    return scores.cpu(), column_index.cpu(), column_max.cpu()


def find_best_matches(cosines: CosineMatrix, decoder: str, top: int) -> tuple[Tensor, Tensor]:
    """Returns each row's `top` scores, best first, and their column indices, on the CPU.

    Sinkhorn's scores are returned as probabilities.
    """
    scores, column_index, _ = _select_top_scores(cosines, decoder, top)
    if decoder == "sinkhorn":
        scores = scores.exp()
    return scores, column_index


def find_mutual_best_pairs(cosines: CosineMatrix, decoder: str) -> Tensor:
    """Returns `[P, 2]` entity ids: the pairs whose score is the unique maximum of both its row and its column."""
    scores, column_index, column_max = _select_top_scores(cosines, decoder, 2)
    best_column = column_index[:, 0]
    is_mutual = scores[:, 0] == column_max[best_column]
    is_unique_in_row = (scores[:, 1:] < scores[:, :1]).all(1)
    is_unique_in_column = best_column[is_mutual].bincount(minlength=len(column_max))[best_column] == 1
    pairs = torch.stack([cosines.rows, cosines.columns[best_column]], 1)
    return pairs[is_mutual & is_unique_in_row & is_unique_in_column]


def rank_pairs(cosines: CosineMatrix, pairs: Tensor, decoder: str) -> Tensor:
    """Returns the rank of each pair in its row. The rows and columns must be sorted, and include the pair's ids."""
    left_ids, right_ids = pairs.T.contiguous()
    row = torch.searchsorted(cosines.rows, left_ids)
    column = torch.searchsorted(cosines.columns, right_ids)
    return compute_ranks(torch.stack([row, column], 1), MATCH_DECODERS[decoder](cosines))
