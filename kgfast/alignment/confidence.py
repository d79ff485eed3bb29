"""The calibrated probability that two entities are the same, from the two graphs and the known pairs alone.

Embeddings are not used, because training moves a dangling entity as close to a wrong counterpart as it moves any other
entity to the right one. The features come from `evidence.py`, and cross-validation on the known pairs supplies labels.

Each fold *hides* some known pairs, so that their entities are unpaired and have a counterpart. It also deletes the
right entity of some others from the graph, which makes their left entities *dangling*. One model is fitted to predict:

- which candidates of the hidden and the dangling entities are correct;
- how often a hidden pair occurs among the candidates of really unpaired entities that have the same features. This
  gives the fraction of entities with a counterpart, and lowers the probability for types that no known pair has.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from kgfast._index_ops import lookup_values
from kgfast.alignment.evidence import IndexedGraph, compute_evidence
from kgfast.alignment.graph_pair import GraphPair
from kgfast.alignment.pair_keys import encode_pairs
from kgfast.data import KnowledgeGraph
from kgfast.train.minimize import minimize_loss

MIN_CALIBRATION_PAIRS = 300  # one-to-one known pairs, to calibrate without text

_NUM_FOLDS = 10
_TARGET_HIDDEN_PAIRS = 1500  # no more folds are run once this many pairs have been hidden
_MAX_SAMPLES_PER_FOLD = 100_000
_MAX_DEGREE_BUCKET = 4  # the buckets are degrees 1, 2 to 3, 4 to 7, 8 to 15, and 16 or more

_HIDDEN_DIM = 8
_LINEAR_L2_PENALTY = 0.5
_HIDDEN_LAYER_L2_PENALTY = 5
_COUNTERPART_L2_PENALTY = 0.1
_REWEIGHTING_ROUNDS = 3
_MAX_LBFGS_ITERATIONS = 40


class Confidence(NamedTuple):
    """The probability of each candidate pair and known pair. Any other pair has probability 0."""

    pairs: Tensor  # [P, 2], sorted
    probabilities: Tensor  # [P]
    bonuses: Tensor | None = None  # [P], from the text matcher: added to the cosine of the pair's embeddings

    def lookup_probabilities(self, pairs: Tensor) -> Tensor:
        return lookup_values(encode_pairs(self.pairs), self.probabilities, encode_pairs(pairs))

    def as_tensors(self) -> dict[str, Tensor]:
        """Returns the fields under their keys in a saved run."""
        tensors = {"pairs": self.pairs, "chances": self.probabilities}
        if self.bonuses is not None:
            tensors["scores"] = self.bonuses
        return tensors

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Confidence":
        return cls(tensors["pairs"], tensors["chances"], tensors.get("scores"))


class _Samples(NamedTuple):
    """Training data for the confidence model, with a row for each of `S` candidate pairs."""

    features: Tensor  # [S, F]
    degree_bucket: Tensor  # [S], by the left entity's degree
    is_correct: Tensor  # the candidate is a hidden pair
    is_hidden: Tensor  # its left entity is in a hidden pair
    is_dangling: Tensor  # its left entity's counterpart was deleted
    is_unlabeled: Tensor  # neither entity is in any known pair

    def count_in_bucket(self, mask: Tensor) -> Tensor:
        """Returns `[S]`: for each row, how many rows of its degree bucket are set in `mask`."""
        return self.degree_bucket.bincount(mask.float())[self.degree_bucket]


class _ConfidenceModel:
    """Maps features to logits: a logistic regression plus one hidden layer.

    The hidden layer's L2 penalty keeps it near zero unless there are many samples.
    """

    def __init__(self, features: Tensor, generator: torch.Generator) -> None:
        num_features = features.shape[1]
        std, self._mean = torch.std_mean(features, 0, correction=0)
        self._std = std.clamp(min=1e-3)
        self.bias = features.new_zeros(())
        self.linear_weight = features.new_zeros(num_features)
        # The last row is the hidden layer's bias.
        self.hidden_weight = 0.2 * torch.randn(num_features + 1, _HIDDEN_DIM, generator=generator, dtype=features.dtype)
        self.output_weight = 0.2 * torch.randn(_HIDDEN_DIM, generator=generator, dtype=features.dtype)

    def __call__(self, features: Tensor) -> Tensor:
        standardized = (features - self._mean) / self._std
        linear_logits = standardized @ self.linear_weight + self.bias
        activations = (standardized @ self.hidden_weight[:-1] + self.hidden_weight[-1]).tanh()
        return linear_logits + activations @ self.output_weight


def find_one_to_one_pairs(pairs: Tensor) -> Tensor:
    """Returns the indices of the `pairs` whose two entities are in no other pair."""
    left_ids, right_ids = pairs.T
    is_one_to_one = (left_ids.bincount()[left_ids] == 1) & (right_ids.bincount()[right_ids] == 1)
    return is_one_to_one.nonzero()[:, 0]


def fit_confidence(graphs: GraphPair, known_pairs: Tensor) -> Confidence:
    """Returns the probability of every candidate pair. `known_pairs` must have enough one-to-one pairs to calibrate."""
    left = _index_graph(graphs.left, graphs.left.triples)
    right = _index_graph(graphs.right, graphs.right.triples)
    candidates, features = compute_evidence(left, right, known_pairs)

    model = _cross_validate(left, graphs.right, known_pairs) if len(candidates) else None
    probabilities = features.new_zeros(len(candidates)) if model is None else model(features).sigmoid()

    pairs = torch.cat([known_pairs, candidates])
    probabilities = torch.cat([probabilities.new_ones(len(known_pairs)), probabilities])
    order = encode_pairs(pairs).argsort()
    return Confidence(pairs[order], probabilities[order])


def _index_graph(graph: KnowledgeGraph, triples: Tensor) -> IndexedGraph:
    return IndexedGraph(triples, len(graph.entities), len(graph.relations))


def _cross_validate(left: IndexedGraph, right: KnowledgeGraph, known_pairs: Tensor) -> _ConfidenceModel | None:
    """Returns a model fitted to the samples of several folds, or None if no hidden pair became a candidate."""
    generator = torch.Generator().manual_seed(0)
    usable_index = find_one_to_one_pairs(known_pairs)
    folds = usable_index[torch.randperm(len(usable_index), generator=generator)].tensor_split(_NUM_FOLDS)
    num_folds_to_run = min(math.ceil(_TARGET_HIDDEN_PAIRS / len(folds[0])), _NUM_FOLDS)
    fold_samples = [
        _sample_fold(left, right, known_pairs, folds[fold], folds[fold - 1], generator)
        for fold in range(num_folds_to_run)
    ]
    samples = _Samples(*map(torch.cat, zip(*fold_samples, strict=True)))
    if not samples.is_correct.any():
        return None
    num_unpaired = left.num_entities - len(known_pairs[:, 0].unique())
    hidden_per_unpaired = len(usable_index) / _NUM_FOLDS / num_unpaired
    return _fit_model(samples, hidden_per_unpaired, generator)


def _sample_fold(
    left: IndexedGraph,
    right: KnowledgeGraph,
    known_pairs: Tensor,
    hidden_index: Tensor,
    dangling_index: Tensor,
    generator: torch.Generator,
) -> _Samples:
    """Hides `known_pairs[hidden_index]`, deletes the right entities of `known_pairs[dangling_index]`, and returns the
    labeled candidates that the remaining pairs give.
    """
    hidden_pairs = known_pairs[hidden_index]
    dangling_ids, deleted_ids = known_pairs[dangling_index].T
    is_visible = torch.ones(len(known_pairs), dtype=torch.bool)
    is_visible[hidden_index] = False
    is_visible[dangling_index] = False

    has_deleted_endpoint = torch.isin(right.triples[:, ::2], deleted_ids).any(1)
    reduced_right = _index_graph(right, right.triples[~has_deleted_endpoint])
    candidates, features = compute_evidence(left, reduced_right, known_pairs[is_visible])

    is_hidden = torch.isin(candidates[:, 0], hidden_pairs[:, 0])
    is_dangling = torch.isin(candidates[:, 0], dangling_ids)
    samples = _Samples(
        features=features,
        degree_bucket=left.degree[candidates[:, 0]].round().log2().clamp(0, _MAX_DEGREE_BUCKET).long(),
        is_correct=torch.isin(encode_pairs(candidates), encode_pairs(hidden_pairs)),
        is_hidden=is_hidden,
        is_dangling=is_dangling,
        is_unlabeled=~(is_hidden | is_dangling | torch.isin(candidates[:, 1], hidden_pairs[:, 1])),
    )
    # Uniform subsampling preserves the proportions of hidden, dangling and unlabeled rows.
    subsample = torch.randperm(len(candidates), generator=generator)[:_MAX_SAMPLES_PER_FOLD]
    return _Samples(*(field[subsample] for field in samples))


def _fit_model(samples: _Samples, hidden_per_unpaired: float, generator: torch.Generator) -> _ConfidenceModel:
    """Fits the model together with `c`, the fraction of unpaired left entities that have a counterpart.

    `hidden_per_unpaired` is the number of pairs that a fold hides, divided by the number of unpaired left entities.
    So a fold has `hidden_per_unpaired / c` hidden pairs for each correct pair among the unlabeled candidates.
    """
    model = _ConfidenceModel(samples.features, generator)
    counterpart_logit = samples.features.new_zeros(())  # the logit of `c`
    parameters = [model.linear_weight, model.hidden_weight, model.output_weight, model.bias, counterpart_logit]
    penalties = [
        (_LINEAR_L2_PENALTY, model.linear_weight),
        (_HIDDEN_LAYER_L2_PENALTY, model.hidden_weight),
        (_HIDDEN_LAYER_L2_PENALTY, model.output_weight),
        (_COUNTERPART_L2_PENALTY, counterpart_logit),
    ]
    labels = samples.is_correct.float()
    is_correct_or_unlabeled = (samples.is_unlabeled | samples.is_correct).float()

    def compute_loss(sample_weights: Tensor) -> Tensor:
        logits = model(samples.features)
        # Positive-unlabeled term: among rows with equal features, the odds of a hidden pair against an unlabeled
        # candidate are P(correct) * hidden_per_unpaired / c.
        hidden_logits = logsigmoid(logits) + math.log(hidden_per_unpaired) - logsigmoid(counterpart_logit)
        loss = binary_cross_entropy_with_logits(hidden_logits, labels, is_correct_or_unlabeled, reduction="sum")
        # Supervised term: the candidates of hidden and dangling entities, whose labels are known.
        loss = loss + binary_cross_entropy_with_logits(logits, labels, sample_weights, reduction="sum")
        for coefficient, parameter in penalties:
            loss = loss + coefficient * parameter.square().sum()
        return loss

    unlabeled_count = samples.count_in_bucket(samples.is_unlabeled)
    hidden_count = samples.count_in_bucket(samples.is_hidden)
    dangling_count = samples.count_in_bucket(samples.is_dangling)
    for _ in range(_REWEIGHTING_ROUNDS):
        # Weight the dangling entities' rows so that the labeled rows have the same mix as the unlabeled ones: scaled
        # to the hidden pairs, whatever the hidden entities' rows do not account for must be dangling. This is done
        # per degree bucket, or high-degree dangling entities would represent the many real ones of degree 1.
        expected_dangling_count = unlabeled_count * hidden_per_unpaired / counterpart_logit.sigmoid() - hidden_count
        dangling_weight = (expected_dangling_count / dangling_count.clamp(min=1)).clamp(min=0)
        sample_weights = samples.is_hidden + samples.is_dangling * dangling_weight
        minimize_loss(partial(compute_loss, sample_weights), parameters, _MAX_LBFGS_ITERATIONS)
    return model
