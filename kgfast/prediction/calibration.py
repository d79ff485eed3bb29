"""Calibration: converts raw scores, which compare only within a query, to the probability that a triple is true.

A model's softmax sums to 1 over a query's candidates, even if the query has no missing answer. So the calibrator also
takes the query's expected rate of missing answers, and the margin by which its top answers stand out. A logistic
regression weights these features. It is fitted to tell held-out triples from other top answers.

A graph does not show how incomplete it is. The probabilities assume that it lacks `MISSING_FRACTION` as many triples as
it has, and that those are distributed like the held-out triples.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from kgfast._torch_state import use_seed
from kgfast.data.edges import Adjacency, add_inverse_triples
from kgfast.data.knowledge_graph import is_among
from kgfast.prediction.answers import TopAnswers, find_top_answers, sample_within_budget
from kgfast.prediction.model import Scorer
from kgfast.rules.missing_link_rates import MissingLinkRate
from kgfast.train.minimize import minimize_loss

MISSING_FRACTION = 0.1
# The weights for the pretrained path model, from scripts/pretrain_paths.py. They are the prior of every other fit.
PRETRAINED_WEIGHTS = (1.06, 0.73, -0.21, 0.02, 0.51, 0.24, 0.29, 0.65, -0.36, 0.75, -0.22)

_ANSWERS_PER_QUERY = 16
_NUM_SAMPLED_EDGES = 2048  # their entities are the pool for the negative examples' queries

_L2_PENALTY = 1.0  # on the distance from the prior weights
_MAX_LBFGS_ITERATIONS = 200
_MIN_SCORE_WEIGHT = 0.05  # positive, so that calibration preserves the order of a query's answers
_SATURATION_EXPONENT = 3  # higher makes `convert_to_probability` level off at 1 more abruptly

_BIN_EDGES = (0.03, 0.1, 0.2, 0.4, 0.6, 0.8)
_MIN_TRIPLES_PER_BIN = 10


def _compute_features(top_answers: TopAnswers, missing: MissingLinkRate) -> Tensor:
    """Returns `[Q, K, 11]` float64 features of `K` answers to `Q` queries, in the order of `PRETRAINED_WEIGHTS`.

    The first is the answer's log probability under the model. The rest are the same for all answers to a query.
    """
    log_degree = missing.degree.log1p()
    has_no_answer = (missing.target_count == 0).float()
    query_features = [
        missing.log_rate,
        torch.ones_like(log_degree),
        log_degree,
        missing.target_count.log1p(),
        top_answers.margin / 10,
        top_answers.max_log_probability,
        # A query with no stored answer gets its own bias and further weights.
        has_no_answer,
        has_no_answer * missing.log_rate,
        has_no_answer * missing.max_log_rate,
        has_no_answer * log_degree,
    ]
    repeated_features = torch.stack(query_features, 1)[:, None].expand(*top_answers.scores.shape, -1)
    return torch.cat([top_answers.log_probabilities[..., None], repeated_features], 2).double()


class CalibrationExamples(NamedTuple):
    """Training data for the calibrator, with a row for each of `N` answers.

    The positives are held-out triples that rank among the top answers to their queries. The negatives are the top
    answers to sampled queries. Among rows with equal features, the ratio of positives to negatives estimates how often
    such an answer is a missing triple, up to the two sampling rates, for which `offset` corrects.
    """

    features: Tensor  # [N, 11]
    is_held_out: Tensor  # [N]
    offset: Tensor  # [N]: the log of the positives' sampling rate over that of the row's query

    @classmethod
    def from_held_out_triples(cls, scorer: Scorer, held_out: Tensor) -> "CalibrationExamples":
        """Builds the examples from `held_out` `[H, 3]`, `H >= 1`: true triples that `scorer` has never seen."""
        adjacency = scorer.adjacency
        with use_seed(0, torch.device("cpu")):
            sample = sample_within_budget(scorer, held_out)
            positive_edges = add_inverse_triples(
                sample.triples, adjacency.num_relations
            )  # [P, 3]: entity, relation, answer
            num_positive_queries = len(positive_edges)
            directed_relations = torch.cat([sample.relations, sample.relations + adjacency.num_relations])
            negative_queries, sampling_scale = _sample_queries(scorer, directed_relations, num_positive_queries)

        # Answer the positive and then the negative queries. Held-out triples outside the sample count as known.
        unsampled_triples = held_out[~is_among(held_out, sample.triples)].to(adjacency.degree.device)
        unsampled_edges = Adjacency(unsampled_triples, adjacency.num_entities, adjacency.num_relations)
        queries = torch.cat([positive_edges[:, :2], negative_queries])
        top_answers = find_top_answers(scorer, queries, _ANSWERS_PER_QUERY, [unsampled_edges])
        missing = scorer.missing_link_rates.estimate_rates(*queries.T)

        # Of a positive query's answers, keep the held-out one. Of a negative query's, keep all that are not held out.
        is_positive = top_answers.candidates[:num_positive_queries] == positive_edges[:, 2:]
        negative_answers = top_answers.candidates[num_positive_queries:]  # [P, K]
        repeated_queries = negative_queries.repeat_interleave(negative_answers.shape[1], 0)
        negative_edges = torch.cat([repeated_queries, negative_answers.reshape(-1, 1)], 1)  # [P * K, 3]
        is_negative = ~is_among(negative_edges, positive_edges).view_as(negative_answers)
        is_example = torch.cat([is_positive, is_negative]) & top_answers.scores.isfinite()  # [2 * P, K]

        query_index = is_example.nonzero()[:, 0]
        held_out_fraction = sample.unrestricted_count / len(adjacency.triples)
        return cls(
            features=_compute_features(top_answers, missing)[is_example],
            is_held_out=query_index < num_positive_queries,
            offset=math.log(held_out_fraction / sampling_scale) - missing.log_rate[query_index].double(),
        )


def _sample_queries(scorer: Scorer, relations: Tensor, count: int) -> tuple[Tensor, float]:
    """Samples `count` queries with replacement, in proportion to their rates of missing answers.

    Args:
        scorer: Supplies the graph and the rates.
        relations: `[R]` directed relations to which the queries are restricted.
        count: The number of queries.

    Returns:
        `[count, 2]` rows of entity and relation, and a scale: a query is drawn `scale * rate` times on average.
    """
    # Rates for all entities would be too slow, so draw a pool of E entities in proportion to their degrees.
    adjacency = scorer.adjacency
    edge_ids = torch.randint(len(adjacency), (_NUM_SAMPLED_EDGES,)).to(adjacency.degree.device)
    entities, draw_counts = adjacency.get_edges_by_id(edge_ids).row.cpu().unique(return_counts=True)

    # Weight the R * E queries, in relation-major order. Dividing by the degree cancels the bias of the pool.
    weights = []
    for relation in relations.tolist():
        missing = scorer.missing_link_rates.estimate_rates_for_relation(entities, relation)
        weights.append(missing.log_rate.exp() * draw_counts / missing.degree)
    cumulative_weights = torch.cat(weights).double().cumsum(0)
    total_weight = cumulative_weights[-1]

    # Systematic sampling: evenly spaced points along the cumulative weights, with one random shift.
    points = (torch.arange(count) + torch.rand(1)).double() / count * total_weight
    flat_index = torch.searchsorted(cumulative_weights, points)
    queries = torch.stack([entities[flat_index % len(entities)], relations[flat_index // len(entities)]], 1)

    # Scaled from the pool to all edges, the total weight estimates the sum of the rates of all queries.
    total_rate = float(total_weight * len(adjacency) / _NUM_SAMPLED_EDGES)
    return queries, count / total_rate


class ScoreCalibrator(NamedTuple):
    """A logistic regression on the features of `_compute_features`. Its field name is a key of saved runs."""

    weights: Tensor  # [11], float64, on the CPU

    @classmethod
    def load_pretrained(cls) -> "ScoreCalibrator":
        """Returns the calibrator of the pretrained path model."""
        return cls(torch.tensor(PRETRAINED_WEIGHTS, dtype=torch.float64))

    @classmethod
    def fit(cls, examples: CalibrationExamples, prior_weights: Tensor) -> "ScoreCalibrator":
        """Minimizes the logistic loss plus an L2 penalty towards `prior_weights`, which makes the minimum unique."""
        labels = examples.is_held_out.double()
        weights = prior_weights.clone()

        def compute_loss() -> Tensor:
            logits = examples.features @ weights + examples.offset
            penalty = _L2_PENALTY * (weights - prior_weights).square().sum()
            return binary_cross_entropy_with_logits(logits, labels, reduction="sum") + penalty

        minimize_loss(compute_loss, [weights], _MAX_LBFGS_ITERATIONS)
        return cls(torch.cat([weights[:1].clamp(min=_MIN_SCORE_WEIGHT), weights[1:]]))

    def compute_log_odds(self, top_answers: TopAnswers, missing: MissingLinkRate) -> Tensor:
        """Returns `[Q, K]`: the log of the expected number of missing triples per answer with the same features.

        It increases with the probability, which `convert_to_probability` computes from it.
        """
        return (_compute_features(top_answers, missing) * self.weights).sum(2) + math.log(MISSING_FRACTION)


def convert_to_probability(log_odds: Tensor) -> Tensor:
    """Converts `ScoreCalibrator.compute_log_odds` to probabilities, as a smooth `min(exp(log_odds), 1)`."""
    return (logsigmoid(_SATURATION_EXPONENT * log_odds) / _SATURATION_EXPONENT).exp()


def fit_calibrator(scorer: Scorer, held_out: Tensor) -> ScoreCalibrator:
    """Returns a calibrator fitted to `held_out`, true triples that `scorer` has never seen, or the pretrained one."""
    pretrained = ScoreCalibrator.load_pretrained()
    if not len(held_out):
        return pretrained
    return ScoreCalibrator.fit(CalibrationExamples.from_held_out_triples(scorer, held_out), pretrained.weights)


class ProbabilityBin(NamedTuple):
    """One point of a calibration curve: the answers whose probabilities are in one interval."""

    predicted_probability: float  # their mean
    observed_frequency: float  # of held-out triples among them, scaled to a held-out fraction of `MISSING_FRACTION`
    held_out_count: int


def compute_calibration_curve(calibrator: ScoreCalibrator, scorer: Scorer, held_out: Tensor) -> list[ProbabilityBin]:
    """Returns the calibration curve on `held_out`, without the bins of fewer than `_MIN_TRIPLES_PER_BIN` triples."""
    if len(held_out) < _MIN_TRIPLES_PER_BIN:
        return []
    features, is_held_out, offset = CalibrationExamples.from_held_out_triples(scorer, held_out)
    probabilities = convert_to_probability(features @ calibrator.weights + math.log(MISSING_FRACTION))
    bin_index = torch.bucketize(probabilities, torch.tensor(_BIN_EDGES))
    # Importance weights: how many answers each negative example represents, at the positives' sampling rate.
    answer_weights = offset.exp() * ~is_held_out

    bins = []
    for index in bin_index.unique():
        is_in_bin = bin_index == index
        held_out_count = int(is_held_out[is_in_bin].sum())
        answer_count = float(answer_weights[is_in_bin].sum())
        if held_out_count >= _MIN_TRIPLES_PER_BIN and answer_count:
            mean_probability = float((probabilities * answer_weights)[is_in_bin].sum()) / answer_count
            observed_frequency = min(MISSING_FRACTION * held_out_count / answer_count, 1.0)
            bins.append(ProbabilityBin(mean_probability, observed_frequency, held_out_count))
    return bins
