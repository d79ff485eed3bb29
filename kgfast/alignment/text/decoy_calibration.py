"""Calibrated probabilities for the text propagation's pairs, without labels.

No pair is known to be wrong, so two kinds of *decoy* show what the best candidate of a dangling entity looks like:

- the best remaining candidate of a matched entity, after its match is deleted;
- the best candidate of an entity when the other graph's words are shuffled.

A pair's probability is high if its features are more frequent among the real best candidates than among either kind.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid, softplus

from kgfast.alignment.text.propagation import ScoredPairs, TextPropagation, TextVectors, match_by_text
from kgfast.train.minimize import minimize_loss

_DELETED_FRACTION = 0.25  # of the matches, on each side in each trial
_TARGET_DECOY_COUNT = 2000
_MAX_DELETION_TRIALS = 8
_MAX_SAMPLES = 50_000  # of real candidates, and of each kind of decoy

_COSINE_SCALE = 5
_MARGIN_SCALE = 20
# For the features: constant, log-odds, text cosine, neighbor cosine, left margin, right margin.
_PRIOR_WEIGHTS = (-1.0, 1.5, 0.1, 0.1, 0.1, 0.1)
_MAX_LOG_WEIGHT = 3
_WEIGHT_L2_PENALTY = 0.3  # on the distance from `_PRIOR_WEIGHTS`
_WRONG_LOGIT_L2_PENALTY = 0.1
_WRONG_PSEUDO_COUNT = 3.0  # favors a high fraction of wrong matches when the decoys do not determine it
_MAX_LBFGS_ITERATIONS = 60


def calibrate_probabilities(propagation: TextPropagation, shuffled_vectors: TextVectors) -> Tensor:
    """Returns the probability of each pair in `propagation.result`. `shuffled_vectors` are of the shuffled texts."""
    candidates = propagation.result
    if not len(candidates.pairs):
        return candidates.log_odds
    generator = torch.Generator().manual_seed(0)

    def subsample_rows(rows: Tensor) -> Tensor:
        return rows[torch.randperm(len(rows), generator=generator)[:_MAX_SAMPLES]]

    features = _compute_features(candidates)
    deletion_decoys = _generate_deletion_decoys(propagation, generator)
    shuffle_decoys = _compute_best_features(match_by_text(shuffled_vectors, propagation.known_pairs))
    real_features = subsample_rows(features[_mask_best_candidates(candidates)])

    # A pair gets the lowest of up to three estimates. The first makes equally good competitors divide the probability,
    # however unlike the decoys they are. It raises only positive log-odds, by at most 1.
    logits = [candidates.log_odds + candidates.log_odds.clamp(0, 1)]
    for decoy_features in (subsample_rows(deletion_decoys), subsample_rows(shuffle_decoys)):
        if len(decoy_features):
            logits.append(features @ _fit_weights(real_features, decoy_features))
    return torch.stack(logits).amin(0).sigmoid()


def _generate_deletion_decoys(propagation: TextPropagation, generator: torch.Generator) -> Tensor:
    """Returns `[decoys, 6]`: the features of left entities' best candidates after their matches are deleted."""
    matched_pairs = propagation.result.pairs[propagation.result.log_odds > 0]
    num_deleted = math.ceil(_DELETED_FRACTION * len(matched_pairs))
    num_trials = min(math.ceil(_TARGET_DECOY_COUNT / num_deleted), _MAX_DELETION_TRIALS) if num_deleted else 0
    decoys = [torch.zeros(0, len(_PRIOR_WEIGHTS))]
    for _ in range(num_trials):
        shuffled_pairs = matched_pairs[torch.randperm(len(matched_pairs), generator=generator)]
        dangling_ids, deleted_right_ids = shuffled_pairs[:num_deleted].T
        # Deleting the left entities of other matches frees right entities that the dangling ones can wrongly match.
        deleted_left_ids = shuffled_pairs[num_deleted : 2 * num_deleted, 0]
        candidates = propagation.rerun_without_entities(deleted_left_ids, deleted_right_ids)
        decoys.append(_compute_best_features(candidates, dangling_ids))
    return torch.cat(decoys)


def _compute_best_features(candidates: ScoredPairs, left_ids: Tensor | None = None) -> Tensor:
    """Returns the features of the best candidates of `left_ids`, or of every left entity."""
    if not len(candidates.pairs):
        return torch.zeros(0, len(_PRIOR_WEIGHTS))
    is_selected = _mask_best_candidates(candidates)
    if left_ids is not None:
        is_selected &= torch.isin(candidates.pairs[:, 0], left_ids)
    return _compute_features(candidates)[is_selected]


def _mask_best_candidates(candidates: ScoredPairs) -> Tensor:
    """Returns a mask of the pairs that have the highest log-odds of their left entity."""
    left_ids = candidates.pairs[:, 0]
    max_log_odds = candidates.log_odds.new_full((int(left_ids.max()) + 1,), -math.inf)
    max_log_odds.scatter_reduce_(0, left_ids, candidates.log_odds, "amax")
    return candidates.log_odds == max_log_odds[left_ids]


def _compute_features(candidates: ScoredPairs) -> Tensor:
    """Returns `[P, 6]`, with the columns in the order of `_PRIOR_WEIGHTS`."""
    columns = [torch.ones_like(candidates.log_odds), candidates.log_odds.asinh()]
    columns.extend(_COSINE_SCALE * candidates.cosines.T)
    for entity_ids in candidates.pairs.T:
        columns.append((_MARGIN_SCALE * _compute_margins(entity_ids, candidates.scores)).asinh())
    return torch.stack(columns, 1)


def _compute_margins(entity_ids: Tensor, scores: Tensor) -> Tensor:
    """Returns `[P]`: `scores[i]` minus the highest score of the other pairs of `entity_ids[i]`, or minus 0."""
    zeros = scores.new_zeros(int(entity_ids.max()) + 1)
    best_scores = zeros.scatter_reduce(0, entity_ids, scores, "amax")[entity_ids]
    runner_up_scores = zeros.scatter_reduce(0, entity_ids, scores * (scores < best_scores), "amax")[entity_ids]
    # Only a pair that is the unique best is compared with the runner-up. A tie has a margin of 0.
    is_best = scores == best_scores
    is_unique_best = is_best & (entity_ids.bincount(is_best.float())[entity_ids] == 1)
    return scores - torch.where(is_unique_best, runner_up_scores, best_scores)


def _fit_weights(real_features: Tensor, decoy_features: Tensor) -> Tensor:
    """Returns `[6]` weights, such that `features @ weights` is the log-odds that a pair is correct.

    A fraction `w` of the real candidates are wrong, and are distributed like the decoys. So at any features, the ratio
    of the real density to the decoy density is `w * (1 + odds of being correct)`. Classifying real candidates against
    decoys with that ratio fits both `w` and the weights.
    """
    features = torch.cat([real_features, decoy_features])
    is_real = (torch.arange(len(features)) < len(real_features)).float()
    log_class_ratio = math.log(len(real_features) / len(decoy_features))
    prior_weights = torch.tensor(_PRIOR_WEIGHTS)

    # All weights but the constant's are stored as logarithms, so that more evidence never lowers a probability.
    raw_weights = torch.cat([prior_weights[:1], prior_weights[1:].log()])
    wrong_logit = torch.zeros(())  # the logit of `w`

    def compute_weights() -> Tensor:
        return torch.cat([raw_weights[:1], raw_weights[1:].clamp(max=_MAX_LOG_WEIGHT).exp()])

    def compute_loss() -> Tensor:
        real_logits = log_class_ratio + logsigmoid(wrong_logit) + softplus(features @ compute_weights())
        return (
            binary_cross_entropy_with_logits(real_logits, is_real, reduction="sum")
            + _WEIGHT_L2_PENALTY * (compute_weights() - prior_weights).square().sum()
            + _WRONG_LOGIT_L2_PENALTY * wrong_logit.square()
            - _WRONG_PSEUDO_COUNT * logsigmoid(wrong_logit)
        )

    minimize_loss(compute_loss, [raw_weights, wrong_logit], _MAX_LBFGS_ITERATIONS)
    return compute_weights()
