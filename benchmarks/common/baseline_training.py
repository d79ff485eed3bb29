"""Evaluates and stops the training of another library's model."""

from collections.abc import Callable

import torch
from torch import Tensor

from kgfast.data.edges import Adjacency, add_inverse_triples
from kgfast.prediction.evaluate import compute_filtered_ranks

# Maps `entity` [queries] and `relation` [queries] to scores [queries, entities]. The inverse of relation r is
# r + num_relations, as in kgfast.
ScoreFunction = Callable[[Tensor, Tensor], Tensor]


class StopTraining(Exception):
    """Raised by a callback to end PyKEEN's training loop, which has no public method for that."""


@torch.no_grad()
def compute_filtered_mrr(compute_scores: ScoreFunction, triples: Tensor, known: Adjacency) -> float:
    """Ranks both endpoints of `triples`, filtered by `known`.

    It uses kgfast's ranking code, which the tests compare with PyKEEN's evaluator.
    """
    edges = add_inverse_triples(triples, known.num_relations)
    (ranks,) = compute_filtered_ranks(
        lambda entity, relation: [compute_scores(entity, relation)], edges, known, known.num_entities
    )
    return float(ranks.reciprocal().mean())
