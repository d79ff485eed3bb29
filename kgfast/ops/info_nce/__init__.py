"""The contrastive loss. Each of its three parts has a module, with its own raw ops and backward pass.

- `per_row_negatives`: one kernel reads each key once, for the loss and the gradient together.
- `shared_negatives`, also for all keys: the logits are a matrix product, computed for a tile of rows at a time.
- `smoothing`: label smoothing adds a multiple of the positive's margin over the row's mean logit to either loss.
"""

from typing import Any

import torch
from torch import Tensor

from kgfast._checks import is_autocast_enabled
from kgfast._library import alias_tensors
from kgfast.ops import reference
from kgfast.ops.dispatch import dispatch_op
from kgfast.ops.info_nce.checks import check_extra_entries, check_options, check_temperature, check_tensors
from kgfast.ops.info_nce.inputs import LossInputs, NeedsGrad
from kgfast.ops.info_nce.per_row_negatives import PerRowNegativesLoss
from kgfast.ops.info_nce.shared_negatives import SharedNegativesLoss
from kgfast.ops.info_nce.smoothing import PositiveMargin


def info_nce(
    query: Tensor,
    keys: Tensor,
    positive: Tensor,
    negatives: Tensor | None = None,
    *,
    temperature: float | Tensor = 1.0,
    bias: Tensor | None = None,
    exclude: Tensor | None = None,
    extra_keys: Tensor | None = None,
    extra_logits: Tensor | None = None,
    decoupled: bool = False,
    label_smoothing: float = 0.0,
    sparse_query: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """Cross-entropy of each row's positive key against its negatives, with no `[B, K, D]` or `[B, N]` tensor.

        logit_bc = query_b . keys_c / temperature_b + bias_c + sum_(m: extra_keys_bm = c) extra_logits_bm
        loss_b   = log(exp(logit_b,positive) + sum_negatives exp(logit_bc)) - logit_b,positive

    A negative that equals its row's positive is skipped. Gradients are computed together with the loss, so call
    this under `torch.no_grad()` if no backward pass will follow. With shared or all keys, `reduction="none"` computes
    the logits twice.

    Args:
        query: `[B, D]`.
        keys: `[N, D]`. The call is cheaper if they require no gradient.
        positive: `[B]` indices into `keys`.
        negatives: `[B, K]` indices for each row, `[K]` indices that all rows share, or None for every key.
        temperature: A positive number, or a tensor `[]` or `[B]`, which may require a gradient.
        bias: `[N]`.
        exclude: `[B]`, the index of one more key that each row skips, such as the query's own.
        extra_keys: `[B, M]` indices of keys whose logits get an extra term, in that row only. The terms of a repeated
            key are summed. A term for a key that is neither the positive nor a negative has no effect. They cost each
            row O(M) on a CPU and O(M * M) on CUDA, or O(K * M) with per-row negatives.
        extra_logits: `[B, M]`, the extra terms. 0 is padding, and `-inf` removes a negative from its row. Padding still
            gets the gradient of its key's logit, and `-inf` on the positive makes the loss non-finite.
        decoupled: Leave the positive out of the denominator. A row that is left with no negative adds zero.
        label_smoothing: As in `torch.nn.functional.cross_entropy`, over the row's positive and the negatives that are
            not skipped. A negative whose bias or extra logit is `-inf` gets a target probability of 0. Incompatible
            with `decoupled`. A non-finite key can make a row's loss NaN even if the row skips it.
        sparse_query: The query's zeros need no gradient, as after dropout or a ReLU, and get none. If they are most of
            a wide query, a CPU then skips them in its products with shared keys.
        reduction: `"mean"`, `"sum"` or `"none"`.

    Returns:
        The loss, in float32 (float64 for float64 inputs).
    """
    check_tensors(query, keys, positive, negatives, bias, exclude)
    check_extra_entries(query, extra_keys, extra_logits)
    check_temperature(query, temperature)
    check_options(reduction, label_smoothing, decoupled)
    row_count = query.shape[0]
    loss_dtype = torch.promote_types(query.dtype, torch.float32)
    if sparse_query:
        query = query * (query != 0)  # which masks the gradient on every code path
    if isinstance(temperature, Tensor):
        temperature = temperature.to(query.device, loss_dtype).expand(row_count)
    else:
        temperature = query.new_full((row_count,), temperature, dtype=loss_dtype)
    logit_terms = [None if term is None else term.to(loss_dtype) for term in (bias, extra_logits)]
    indices = [None if index is None else index.long() for index in (positive, negatives, exclude, extra_keys)]

    def reduce_loss(loss: Tensor) -> Tensor:
        if reduction == "none":
            return loss
        return loss.sum() / row_count if reduction == "mean" else loss.sum()

    # Both of these take the fields of `LossInputs`.
    def run_reference(*tensors: Any) -> Tensor:
        inputs = LossInputs(*tensors)
        inputs.check_key_indices()
        return reduce_loss(reference.info_nce(**inputs._asdict(), decoupled=decoupled, label_smoothing=label_smoothing))

    def run_kernels(query: Tensor, *other_tensors: Any) -> Tensor:
        other_tensors = alias_tensors(*other_tensors)
        float_tensors = (query, *other_tensors[:4])
        needs_grad = NeedsGrad(*[_needs_gradient(tensor) for tensor in float_tensors])
        if negatives is not None and negatives.dim() == 2:
            loss = PerRowNegativesLoss.apply(query.float(), *other_tensors, needs_grad, bool(decoupled))
        else:
            cast_query = query.to(torch.get_autocast_dtype(query.device.type)) if is_autocast_enabled(query) else query
            options = [bool(decoupled), bool(sparse_query)]
            loss = SharedNegativesLoss.apply(cast_query, *other_tensors, needs_grad, options, reduction != "none")
        if label_smoothing > 0:
            margin = PositiveMargin.apply(query.float(), *other_tensors, needs_grad)
            loss = loss + label_smoothing * (margin if loss.dim() else margin.sum())
        return reduce_loss(loss)

    return dispatch_op(run_kernels, run_reference, query, keys, temperature, *logit_terms, *indices)


def _needs_gradient(tensor: Tensor | None) -> bool:
    return torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
