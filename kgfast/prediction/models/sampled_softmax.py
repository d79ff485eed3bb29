"""DAN's loss for mini-batches: a sampled softmax with the log-Q correction.

A uniform sample from millions of entities would rarely contain the hard negatives, which are hubs and the query
entity's neighbours. So half of the negatives are sampled by degree, and each query's neighbours are always
candidates. The log of a sampled entity's expected count in the sample is subtracted from its logit, which gives the
loss the same optimum as the full softmax.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from kgfast import _native
from kgfast.data.edges import Adjacency
from kgfast.ops.info_nce import info_nce
from kgfast.train.tables import Tables


class NegativeSample(NamedTuple):
    """`K` negatives that the `B` queries of a batch share."""

    ids: Tensor  # [K], with repeats
    log_expected_counts: Tensor  # [K + B]: of each negative and then of each query's target, in a sample of size K

    @property
    def negative_log_counts(self) -> Tensor:
        return self.log_expected_counts[: len(self.ids)]

    @property
    def target_log_counts(self) -> Tensor:
        return self.log_expected_counts[len(self.ids) :]


def sample_negatives(adjacency: Adjacency, count: int, targets: Tensor) -> NegativeSample:
    """Samples `count` entities with replacement: half in proportion to their degree, and half uniformly."""
    by_degree_count = count // 2
    uniform_count = count - by_degree_count
    edge_ids = torch.randint(len(adjacency), (by_degree_count,), device=targets.device)
    uniform_ids = torch.randint(adjacency.num_entities, (uniform_count,), device=targets.device)
    ids = torch.cat([adjacency.get_edges_by_id(edge_ids).neighbor, uniform_ids])
    degree = adjacency.degree[torch.cat([ids, targets])].float()
    expected_counts = degree * (by_degree_count / len(adjacency)) + uniform_count / adjacency.num_entities
    return NegativeSample(ids, expected_counts.log())


def compute_sampled_softmax_loss(
    query_embeddings: Tensor,
    tables: Tables,
    targets: Tensor,
    negatives: NegativeSample,
    neighbor_candidates: Tensor,
    neighbor_logits: Tensor,
) -> Tensor:
    """Returns the mean cross-entropy of each target among its neighbour candidates and the shared negatives.

    `info_nce` takes either per-row or shared negatives, so the loss is split in two. With `T` the exponential of the
    target's logit, and `N` and `S` the sums of exponentials over the other neighbours and the other sampled entities:

        -log(T / (T + N + S)) = log(1 + N / T) - log((T + N) / (T + N + S))

    Args:
        query_embeddings: `[B, dim]`.
        tables: "embedding" `[rows, dim]` and "bias" `[rows, 1]`. All ids below are rows of these.
        targets: `[B]` ids.
        negatives: The shared negatives.
        neighbor_candidates: `[B, M]` ids, padded with -1. A row may repeat an id or contain its target.
        neighbor_logits: `[B, M]`, added to the logits of `neighbor_candidates`.
    """
    keys = tables["embedding"]
    bias = tables["bias"][:, 0]
    target_column = targets[:, None]
    is_target = neighbor_candidates == target_column
    is_negative = ~is_target & (neighbor_candidates >= 0)
    # `info_nce` skips a negative that equals the row's target, so the target serves as padding.
    neighbor_candidates = neighbor_candidates.where(is_negative, target_column)
    # A target that is a neighbour is a candidate with probability 1, so it needs no correction.
    target_correction = negatives.target_log_counts * ~is_target.any(1)

    # The first term, log(1 + N / T). A repeated neighbour counts once, but all its `neighbor_logits` are added.
    distinct_neighbors = neighbor_candidates.sort(1).values
    is_repeat = distinct_neighbors[:, 1:] == distinct_neighbors[:, :-1]
    distinct_neighbors[:, 1:] = torch.where(is_repeat, target_column, distinct_neighbors[:, 1:])
    log_odds = info_nce(
        query_embeddings,
        keys,
        targets,
        distinct_neighbors,
        bias=bias,
        extra_keys=neighbor_candidates,
        extra_logits=neighbor_logits,
        decoupled=True,
        reduction="none",
    )
    # `log_odds` is log(N / T) before the correction, or exactly 0 for a row without negatives, where N = 0.
    neighbor_loss = softplus((log_odds + target_correction).where(log_odds != 0, -math.inf))

    # The second term. `target_offset` turns the target's logit into log(T + N): it adds the target's own
    # `neighbor_logits`, replaces the correction in the bias by `target_correction`, and adds log(1 + N / T).
    target_logit = neighbor_logits.where(is_target, 0).sum(1)
    target_offset = target_logit + negatives.target_log_counts - target_correction + neighbor_loss
    corrected_ids = torch.cat([negatives.ids, targets])
    correction = torch.zeros_like(bias).index_put_((corrected_ids,), negatives.log_expected_counts)
    # A sampled entity that is a neighbour is already in N, so it is removed from S.
    exclusion_logits = torch.where(is_negative, -math.inf, 0.0)
    return neighbor_loss.mean() + info_nce(
        query_embeddings.to(_native.get_loss_dtype(query_embeddings.device)),
        keys,
        targets,
        negatives.ids,
        bias=bias - correction,
        extra_keys=torch.cat([neighbor_candidates, target_column], 1),
        extra_logits=torch.cat([exclusion_logits, target_offset[:, None]], 1),
    )
