"""Label smoothing, which adds `label_smoothing * margin` to each row's loss.

A row's candidates are its positive and the negatives that it does not skip. Its margin is the positive's logit minus
the mean logit of the candidates. That is linear in the logits, so a row needs only one weighted sum of keys. Shared
negatives are summed once for all rows, and each row then cancels the few that it skips.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgfast._checks import check_count
from kgfast._index_ops import lookup_sorted
from kgfast._library import define_raw_op
from kgfast.ops.dispatch import restrict_to_first_order
from kgfast.ops.gather import WeightedScatter, sum_weighted_rows
from kgfast.ops.info_nce.inputs import LossInputs, backpropagate_rows


class PositiveMargin(torch.autograd.Function):
    """Takes the fields of `LossInputs` and a `NeedsGrad`. Returns the `[B]` margins."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, needs_grad = arguments
        margin, *unit_grads = _compute_margin(tensors)
        ctx.save_for_backward(*unit_grads, *tensors)
        ctx.needs_grad = needs_grad
        return margin

    @staticmethod
    @restrict_to_first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unit_grad_query, unit_grad_extra, *tensors = ctx.saved_tensors
        inputs = LossInputs(*tensors)
        saved = (inputs.query, inputs.temperature, unit_grad_query, unit_grad_extra)
        return *backpropagate_rows(ctx.needs_grad, grad, saved, lambda tables: _scatter_to_keys(tensors, tables)), None


class _MarginCoefficients(NamedTuple):
    """The margin as a linear function of the logits. With per-row negatives, the second term is absent.

    margin_b = sum_j weights_bj * logit_b(key_index_bj) - mean_weight_b * sum_c shared_counts_c * logit_b(c)
    """

    key_index: Tensor  # [B, J] keys: the row's own negatives, or else `skipped_keys`; then its positive
    weights: Tensor  # [B, J]
    mean_weight: Tensor  # [B]: 1 / the number of candidates, or 0 if the positive is the only one
    shared_counts: Tensor | None  # [N]: how often each key occurs as a shared negative
    skipped_keys: Tensor  # [B, S], ascending in each row


def _compute_coefficients(inputs: LossInputs) -> _MarginCoefficients:
    positive = inputs.positive
    negatives = inputs.negatives
    skipped_keys = _find_skipped_keys(inputs)
    # Negatives are counted in integers, which are exact in any order. A key whose bias is -inf counts as 0.
    key_mask = positive.new_ones(len(inputs.keys)) if inputs.bias is None else (inputs.bias != -torch.inf).long()

    # `index_counts[b, j]` is what `key_index[b, j]` adds to the number of negatives of row b.
    shared_counts = None
    if negatives is not None and negatives.dim() == 2:
        key_index = negatives
        _, is_skipped = lookup_sorted(skipped_keys, negatives)
        index_counts = key_mask[negatives].masked_fill_(is_skipped, 0)
        negative_count = index_counts.sum(1)
    else:
        shared_counts = key_mask
        if negatives is not None:
            shared_counts = torch.zeros_like(key_mask).index_add_(0, negatives, key_mask[negatives])
        # A skipped key cancels all its occurrences among the shared negatives, once even if the row lists it twice.
        key_index = skipped_keys
        is_first_occurrence = skipped_keys != pad(skipped_keys[:, :-1], (1, 0), value=-1)
        index_counts = -shared_counts[skipped_keys] * is_first_occurrence
        negative_count = shared_counts.sum() + index_counts.sum(1)

    # With n negatives, margin = (n * the positive's logit - the sum of their logits) / (n + 1).
    mean_weight = (negative_count + 1).float().reciprocal_().masked_fill_(negative_count == 0, 0)
    return _MarginCoefficients(
        key_index=torch.cat([key_index, positive[:, None]], 1),
        weights=torch.cat([-index_counts, negative_count[:, None]], 1) * mean_weight[:, None],
        mean_weight=mean_weight,
        shared_counts=None if shared_counts is None else shared_counts.float(),
        skipped_keys=skipped_keys,
    )


def _find_skipped_keys(inputs: LossInputs) -> Tensor:
    """Returns `[B, S]`, sorted, with duplicates: each row's positive, `exclude`, and keys with a -inf extra logit."""
    columns = [index[:, None] for index in (inputs.positive, inputs.exclude) if index is not None]
    if inputs.extra_keys is not None and inputs.extra_logits is not None:
        is_removed = inputs.extra_logits.isneginf()
        if not is_removed.is_cpu or is_removed.any():  # on a GPU, `any` would synchronize
            columns.append(torch.where(is_removed, inputs.extra_keys, inputs.positive[:, None]))
    return torch.cat(columns, 1).sort(1).values.contiguous()


def _compute_extra_weights(coefficients: _MarginCoefficients, extra_keys: Tensor) -> Tensor:
    """Returns `[B, M]`: the derivative of each row's margin by the logit of each of its `extra_keys`."""
    key_index, weights, mean_weight, shared_counts, skipped_keys = coefficients
    # `counts[b, m]` is how often `extra_keys[b, m]` occurs among the negatives that row b does not skip.
    if shared_counts is None:
        sorted_negatives = key_index[:, :-1].masked_fill(weights[:, :-1] == 0, -1).sort(1).values.contiguous()
        end = torch.searchsorted(sorted_negatives, extra_keys, right=True)
        counts = end - torch.searchsorted(sorted_negatives, extra_keys)
    else:
        _, is_skipped = lookup_sorted(skipped_keys, extra_keys)
        counts = shared_counts[extra_keys].masked_fill_(is_skipped, 0)
    is_positive = extra_keys == key_index[:, -1:]
    return torch.where(is_positive, weights[:, -1:], -counts * mean_weight[:, None])


def _sum_weighted_logits(weights: Tensor, logits: Tensor) -> Tensor:
    """Returns `(weights * logits).sum(-1)` without the logits that are -inf or have weight 0, which could give NaN."""
    return (weights * logits.masked_fill((weights == 0) | logits.isneginf(), 0)).sum(-1)


def _allocate_fake_outputs(tensors: list[Any]) -> list[Tensor]:
    inputs = LossInputs(*tensors)
    return [inputs.query.new_empty(shape) for shape in (inputs.positive.shape, inputs.query.shape, inputs.extra_shape)]


@define_raw_op("info_nce_margin(Tensor?[] tensors) -> Tensor[]", _allocate_fake_outputs)
def _compute_margin(tensors: list[Any]) -> list[Tensor]:
    """Returns each row's margin, and its gradients for the query and the extra logits."""
    inputs = LossInputs(*tensors)
    inputs.check_key_indices()
    query, keys, temperature, bias, extra_logits, _, negatives, _, extra_keys = inputs
    coefficients = _compute_coefficients(inputs)
    key_index, weights, mean_weight, shared_counts, _ = coefficients
    check_count("the number of extra_keys", key_index.numel())

    # The dot products' term is `query . grad_query`, where `grad_query` applies the coefficients to the keys.
    keys = keys.float()
    grad_query = sum_weighted_rows(keys, key_index, weights)
    if shared_counts is not None:
        with torch.autocast(query.device.type, enabled=False):
            if negatives is None:
                shared_key_sum = shared_counts @ keys
            else:
                shared_key_sum = (shared_counts[negatives] > 0).float() @ keys.index_select(0, negatives)
        grad_query.addcmul_(mean_weight[:, None], shared_key_sum, value=-1)
    grad_query /= temperature[:, None]
    margin = (query * grad_query).sum(1)

    # The terms of the bias and of the extra logits.
    if bias is not None:
        margin += _sum_weighted_logits(weights, bias[key_index])
        if shared_counts is not None:
            margin -= mean_weight * _sum_weighted_logits(shared_counts, bias)
    if extra_keys is None or extra_logits is None:
        return [margin, grad_query, query.new_empty(inputs.extra_shape)]
    grad_extra = _compute_extra_weights(coefficients, extra_keys.contiguous())
    return [margin + _sum_weighted_logits(grad_extra, extra_logits), grad_query, grad_extra]


def _allocate_fake_key_tables(tensors: list[Any], tables: list[Tensor]) -> list[Tensor]:
    key_count = LossInputs(*tensors).keys.shape[0]
    return [table.new_empty((key_count, table.shape[1])) for table in tables]


@define_raw_op("info_nce_margin_to_keys(Tensor?[] tensors, Tensor[] tables) -> Tensor[]", _allocate_fake_key_tables)
def _scatter_to_keys(tensors: list[Any], tables: list[Tensor]) -> list[Tensor]:
    """The `scatter_to_keys` of `backpropagate_rows`, for the margins."""
    inputs = LossInputs(*tensors)
    key_index, weights, mean_weight, shared_counts, _ = _compute_coefficients(inputs)
    scatter = WeightedScatter(key_index, len(inputs.keys))
    key_tables = [scatter(table, weights) for table in tables]
    if shared_counts is not None:
        for key_table, table in zip(key_tables, tables, strict=True):
            key_table.addcmul_(shared_counts[:, None], (mean_weight[:, None] * table).sum(0), value=-1)
    return key_tables
