import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from kgfast.ops.reference.segment_softmax import promote_to_float32

_SOFTPLUS_THRESHOLD = 40  # above this, softplus equals its argument even in float64


def _sum_extra_logits(extra_keys: Tensor, extra_logits: Tensor, search_keys: Tensor) -> Tensor:
    """Returns `[B, K]`: each row's sum of the `extra_logits` `[B, M]` whose key is `search_keys[b, k]`.

    This avoids `searchsorted`, which ONNX lacks.
    """
    # Replace each key by its dense rank within its row, so that equal keys share one of M + K + 1 buckets.
    sorted_keys, order = torch.cat([extra_keys, search_keys], 1).sort(1)
    is_new_key = sorted_keys != pad(sorted_keys, (1, 0))[:, :-1]
    rank = order.scatter(1, order, is_new_key.long().cumsum(1))
    extra_rank = rank[:, : extra_keys.shape[1]]
    search_rank = rank[:, extra_keys.shape[1] :]
    bucket_sums = extra_logits.new_zeros(rank.shape[0], rank.shape[1] + 1).scatter_add(1, extra_rank, extra_logits)
    return bucket_sums.gather(1, search_rank)


def info_nce(
    query: Tensor,
    keys: Tensor,
    positive: Tensor,
    negatives: Tensor | None,
    *,
    temperature: Tensor,
    bias: Tensor | None,
    exclude: Tensor | None,
    extra_keys: Tensor | None,
    extra_logits: Tensor | None,
    decoupled: bool,
    label_smoothing: float,
) -> Tensor:
    """Returns each row's loss."""
    query = promote_to_float32(query)
    keys = promote_to_float32(keys)
    uses_all_keys = negatives is None
    if negatives is None:
        negatives = torch.arange(keys.shape[0], device=keys.device)
        dots = query @ keys.T
    elif negatives.dim() == 1:
        dots = query @ keys.index_select(0, negatives).T
    else:
        dots = (keys.index_select(0, negatives.flatten()).unflatten(0, negatives.shape) @ query[..., None])[..., 0]
    logits = dots / temperature[:, None]
    positive_logit = (query * keys.index_select(0, positive)).sum(1) / temperature
    if bias is not None:
        logits = logits + bias[negatives]
        positive_logit = positive_logit + bias[positive]
    if extra_keys is not None and extra_logits is not None:
        if uses_all_keys:
            logits = logits.scatter_add(1, extra_keys, extra_logits)
        else:
            logits = logits + _sum_extra_logits(extra_keys, extra_logits, negatives.expand(logits.shape))
        positive_logit = positive_logit + _sum_extra_logits(extra_keys, extra_logits, positive[:, None])[:, 0]

    exclude = positive if exclude is None else exclude
    logits = logits.masked_fill((negatives == positive[:, None]) | (negatives == exclude[:, None]), -torch.inf)
    is_negative = logits != -torch.inf
    has_no_negative = ~is_negative.any(1)
    logits = logits.masked_fill(has_no_negative[:, None], 0)
    # `log_odds` is logsumexp(logits) - positive_logit. Without the shift, rounding would give tied logits of a large
    # magnitude a wrong gradient.
    shift = logits.detach().logsumexp(1)
    log_odds = (shift - positive_logit) + (logits - shift[:, None]).logsumexp(1)
    if decoupled:
        return log_odds.masked_fill(has_no_negative, 0)
    loss = torch.where(has_no_negative, 0 * positive_logit, softplus(log_odds, threshold=_SOFTPLUS_THRESHOLD))
    if label_smoothing > 0:
        # The loss with a negative as the label is the positive's loss plus the positive's margin over that negative.
        margins = torch.where(is_negative, positive_logit[:, None] - logits, 0)
        loss = loss + label_smoothing * margins.sum(1) / (is_negative.sum(1) + 1)
    return loss
