"""The path model's training examples and loss.

A rule that was counted from a triple would predict that triple too well. So an *episode* holds some triples out of a
graph, counts the statistics of the remainder, and trains on queries about the held-out triples.
"""

import math

import torch
from torch import Tensor

from kgfast._index_ops import rank_within_group
from kgfast.data.edges import Adjacency, add_inverse_triples
from kgfast.data.splits import sample_holdout_mask
from kgfast.ops.reference.relation_lists import Queries
from kgfast.prediction.models.path_network import PathNetwork
from kgfast.prediction.models.path_scorer import PathScorer, SearchResult
from kgfast.rules.relation_statistics import RelationStatistics

_MAX_HELD_OUT_FRACTION = 1 / 7  # so that the remaining graph resembles the full one
_NUM_NEGATIVES = 16  # for each query
# Each distinct relation in a batch costs a pass over all entities, so queries are shuffled in groups of one relation.
_QUERIES_PER_GROUP = 4
_MIN_EXPONENT = -80  # `exp` of less would approach float32's subnormal range


class Episode:
    """Queries about held-out triples, and a scorer on the remaining graph.

    Args:
        network: The weights to train.
        adjacency: The full graph.
        max_held_out: The maximum number of triples to hold out. Each gives two queries.
        max_edges: The maximum number of edges that each layer follows for a query.
        parallel_drop_fraction: The probability of not querying a held-out triple that is parallel to a remaining one,
            that is, has the same two endpoints.
    """

    def __init__(
        self,
        network: PathNetwork,
        adjacency: Adjacency,
        max_held_out: int,
        max_edges: int,
        parallel_drop_fraction: float = 0.0,
    ) -> None:
        triples = adjacency.triples
        held_out_count = min(max_held_out, math.ceil(_MAX_HELD_OUT_FRACTION * len(triples)))
        is_held_out = sample_holdout_mask(triples.cpu(), held_out_count).to(triples.device)
        held_out = triples[is_held_out]
        remaining = triples[~is_held_out]
        statistics = RelationStatistics(Adjacency(remaining, adjacency.num_entities, adjacency.num_relations))
        self.scorer = PathScorer(network, statistics, max_edges)
        self._held_out_adjacency = Adjacency(held_out, adjacency.num_entities, adjacency.num_relations)

        if parallel_drop_fraction:
            held_out_keys = _encode_endpoint_pairs(held_out, adjacency.num_entities)
            is_parallel = torch.isin(held_out_keys, _encode_endpoint_pairs(remaining, adjacency.num_entities))
            is_drawn = (torch.rand(len(held_out)) < parallel_drop_fraction).to(held_out.device)
            held_out = held_out[~(is_parallel & is_drawn)]
        self._examples = add_inverse_triples(held_out, adjacency.num_relations).cpu()

    def __len__(self) -> int:
        return len(self._examples)

    def shuffle_examples(self) -> Tensor:
        """Returns all examples, `[len(self), 3]` rows of entity, relation and target, in a new random order."""
        examples = self._examples[torch.randperm(len(self))]
        # Divide each relation's examples into groups, and number the groups from 0.
        relation = examples[:, 1]
        group_keys = relation * len(self) + rank_within_group(relation) // _QUERIES_PER_GROUP
        _, group = group_keys.unique(return_inverse=True)
        # Sort by a random rank of each group.
        order = torch.randperm(len(self))[group].argsort(stable=True)
        return examples[order].to(self._held_out_adjacency.triples.device)

    def loss(self, batch: Tensor) -> Tensor:
        """Returns the mean softmax cross-entropy of `batch`, `[B, 3]` rows of entity, relation and target."""
        searches = self.scorer.run_searches(Queries.create_unmasked(batch[:, 0], batch[:, 1]))
        return torch.cat([self._compute_losses(search, batch[search.query_index, 2:]) for search in searches]).mean()

    def _compute_losses(self, search: SearchResult, target: Tensor) -> Tensor:
        """Returns the loss `[Q, 1]` of each query's `target` `[Q, 1]`. It overwrites `search.scores`.

        The negatives are all entities that are not true targets. The value of the loss is exact. Its gradient is

            P(any negative) * (the expected gradient of a negative's score - the gradient of the target's score)

        under the softmax, so a few negatives that are sampled from the softmax estimate it without bias.
        """
        scores = search.scores
        query_count, num_entities = scores.shape
        target_scores = scores.gather(1, target)
        for adjacency in (self.scorer.adjacency, self._held_out_adjacency):
            adjacency.get_target_edges(search.queries.entity, search.queries.relation).mask_scores(scores)

        # The unnormalized softmax: the cumulative mass of the negatives `[Q, N]`, and three masses `[Q, 1]`.
        max_scores = scores.amax(1, keepdim=True).maximum(target_scores)
        cumulative_mass = scores.sub_(max_scores).clamp_(min=_MIN_EXPONENT).exp_().cumsum(1)
        negative_mass = cumulative_mass[:, -1:]
        target_mass = (target_scores - max_scores).exp()
        total_mass = negative_mass + target_mass

        # Systematic sampling: evenly spaced quantiles with one random offset for each query.
        quantiles = (torch.arange(_NUM_NEGATIVES) + torch.rand(query_count, 1)).to(scores.device) / _NUM_NEGATIVES
        negatives = torch.searchsorted(cumulative_mass, quantiles * negative_mass).clamp_(max=num_entities - 1)

        # `[Q, 1 + _NUM_NEGATIVES]`: the scores of the target and of the negatives, with gradients.
        row_offsets = num_entities * torch.arange(query_count, device=scores.device)[:, None]
        flat_index = torch.cat([target, negatives], 1) + row_offsets
        sampled_scores = self.scorer.recompute_scores(search, flat_index.flatten()).view_as(flat_index)

        # Adding and subtracting `surrogate` leaves the value, and gives the loss its gradient.
        surrogate = (sampled_scores[:, 1:].mean(1, keepdim=True) - sampled_scores[:, :1]) * negative_mass / total_mass
        return total_mass.log() + max_scores - target_scores + surrogate - surrogate.detach()


def _encode_endpoint_pairs(triples: Tensor, num_entities: int) -> Tensor:
    """Returns `[T]`: a key for the unordered pair of endpoints of each of `triples` `[T, 3]`."""
    lower_id, higher_id = triples[:, ::2].aminmax(dim=1)
    return lower_id * num_entities + higher_id
