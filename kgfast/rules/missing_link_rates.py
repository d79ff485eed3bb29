"""Estimates how many targets of a query `(entity, relation, ?)` are missing from the graph. Relations are directed.

The estimate is Robbins's empirical Bayes formula. Suppose that triples are missing at random, and that `N[k]` entities
have k targets under a relation. Then the missing targets of an entity with k targets are proportional to
`(k + 1) * N[k + 1] / N[k]`. For k = 0, the formula is applied within each group of entities that share another
relation, because that relation indicates their type: a person may lack a birthplace, but a city does not.

A *rate* is the expected number of missing targets if the graph lacked as many triples as it has.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from kgfast import _budgets
from kgfast._index_ops import compute_in_chunks, concat_ranges, split_by_cost
from kgfast.data.edges import Adjacency

_PSEUDO_COUNT = 4  # entities with the prior's rate that are added to each `N[k]`
_MIN_RATE = 1e-4


class MissingLinkRate(NamedTuple):
    """The missing-link estimates of Q queries. Each field is `[Q]`, on the CPU."""

    target_count: Tensor  # the number of targets that the query has in the graph
    degree: Tensor  # of the query's entity
    # The log rate for that number of targets. With no target, the mean over the groups that the entity is in.
    log_rate: Tensor
    max_log_rate: Tensor  # the maximum, over those groups, of the log rate of a first target
    # With no target, `log_rate` minus its typical value for entities that have one, and otherwise 0. It is very
    # negative for an entity of the wrong type.
    type_fit: Tensor


class _LogRates(NamedTuple):
    """The log rates for one query relation."""

    by_other_relation: Tensor  # [R, 1]: of an entity that has relation r, but no target
    by_target_count: Tensor  # of an entity with k targets; the entry for k = 0 is used for an entity with no edge
    typical: Tensor  # scalar: the mean of `by_other_relation` over the other relations of entities with a target


class MissingLinkEstimator:
    """Estimates missing-link rates in one graph. It counts each query relation when it is first used."""

    def __init__(self, adjacency: Adjacency) -> None:
        self._adjacency = adjacency
        self._num_directed_relations = 2 * adjacency.num_relations
        # A run is the list of one entity's edges under one relation, so an entity has a run for each of its relations.
        self._run_ptr, self._run_relation, self._run_length = adjacency.find_runs()
        self._entity_counts = self._count_runs_by_relation(self._run_relation)
        self._cached_log_rates: dict[int, _LogRates] = {}

    def estimate_rates(self, entity: Tensor, relation: Tensor) -> MissingLinkRate:
        """Returns the estimates of the queries `(entity[i], relation[i], ?)`."""
        order = relation.argsort(stable=True)
        query_relations, query_counts = relation.unique(return_counts=True)
        entity_groups = entity[order].split(query_counts.tolist())
        group_estimates = map(self.estimate_rates_for_relation, entity_groups, query_relations.tolist())
        # Concatenate each field over the groups, and restore the order of the queries.
        inverse_order = order.argsort()
        return MissingLinkRate(*(torch.cat(field)[inverse_order] for field in zip(*group_estimates, strict=True)))

    def estimate_rates_for_relation(self, entities: Tensor, query_relation: int) -> MissingLinkRate:
        """Returns the estimates of the queries `(entities[i], query_relation, ?)`."""
        log_rates = self._get_log_rates(query_relation)
        entities = entities.to(self._run_ptr.device)
        first_run, run_counts = self._find_run_ranges(entities)

        def estimate_chunk(chunk: slice) -> list[Tensor]:
            # List the runs of the chunk's entities. `row` is a run's entity, and `offsets` each entity's first run.
            row, run = concat_ranges(first_run[chunk], run_counts[chunk])
            offsets = run_counts[chunk].cumsum(0) - run_counts[chunk]
            relation = self._run_relation[run].long()
            # An entity's targets are its run under the query relation, if it has one.
            targets_in_run = (relation == query_relation) * self._run_length[run].long()
            target_counts = torch.zeros_like(offsets).index_add_(0, row, targets_in_run)

            mean_log_rate = embedding_bag(relation, log_rates.by_other_relation, offsets, mode="mean")[:, 0]
            max_log_rate = embedding_bag(relation, log_rates.by_other_relation, offsets, mode="max")[:, 0]
            has_only_other_relations = (target_counts == 0) & (run_counts[chunk] > 0)
            log_rate = mean_log_rate.where(has_only_other_relations, log_rates.by_target_count[target_counts])
            type_fit = (mean_log_rate - log_rates.typical) * has_only_other_relations
            return [target_counts, log_rate, max_log_rate, type_fit]

        target_counts, *estimates = compute_in_chunks(
            split_by_cost(run_counts + 1, _budgets.MAX_TILE_ELEMENTS), estimate_chunk
        )
        degree = self._adjacency.degree[entities]
        return MissingLinkRate(target_counts.cpu(), degree.cpu(), *(estimate.cpu().float() for estimate in estimates))

    def _get_log_rates(self, query_relation: int) -> _LogRates:
        """Returns the log rates of `query_relation`, from a cache of bounded size if possible."""
        if query_relation in self._cached_log_rates:
            return self._cached_log_rates[query_relation]
        log_rates = self._compute_log_rates(query_relation)
        if len(self._cached_log_rates) * self._num_directed_relations < _budgets.MAX_TILE_ELEMENTS:
            self._cached_log_rates[query_relation] = log_rates
        return log_rates

    def _compute_log_rates(self, query_relation: int) -> _LogRates:
        adjacency = self._adjacency
        # The sources of the relation's edges are the heads (column 0), or for an inverse the tails (column 2).
        ptr, order = adjacency.by_relation
        is_inverse, base_relation = divmod(query_relation, adjacency.num_relations)
        edge_sources = adjacency.triples[order[ptr[base_relation] : ptr[base_relation + 1]], 2 * is_inverse]
        sources, target_counts = edge_sources.unique(return_counts=True)
        has_one_target = target_counts == 1

        # k = 0. The rate is `N[1] / N[0]` among the entities with each relation, smoothed by the rate of all entities.
        # It is float64, so that sums over relations do not depend on the order in which those were added.
        shared_counts, one_target_counts = self._count_cooccurrences(sources, has_one_target)
        no_target_counts = self._entity_counts - shared_counts
        overall_rate = (has_one_target.sum() + 1).double() / adjacency.num_entities
        rate_by_relation = ((one_target_counts + overall_rate) / (no_target_counts + 1)).clamp_(min=_MIN_RATE)

        # k > 0. The prior's rate is k times the fraction of edges that are not the first of their source.
        histogram = pad(target_counts.bincount(), (0, 2))  # N[k]
        repeat_fraction = 1 - len(sources) / (len(edge_sources) + 1)
        k = torch.arange(len(histogram) - 1, device=sources.device)
        smoothed_numerator = (k + 1) * histogram[1:] + _PSEUDO_COUNT * repeat_fraction * k
        rate_by_count = smoothed_numerator / (histogram[:-1] + _PSEUDO_COUNT)

        # The mean over all other runs of the sources, and one pseudo-run with the overall rate.
        shared_counts[query_relation] = 0
        log_rate_sum = (shared_counts * rate_by_relation.clamp(max=1).log()).sum() + overall_rate.log()
        return _LogRates(
            by_other_relation=rate_by_relation.log()[:, None],
            by_target_count=rate_by_count.where(k > 0, overall_rate).log(),
            typical=log_rate_sum / (shared_counts.sum() + 1),
        )

    def _count_cooccurrences(self, entities: Tensor, is_in_subset: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `[R]` twice: how many of the distinct `entities` have each relation, and how many of a subset do."""
        first_run, run_counts = self._find_run_ranges(entities)
        counts = torch.zeros_like(self._entity_counts)
        subset_counts = torch.zeros_like(self._entity_counts)
        for chunk in split_by_cost(run_counts, _budgets.MAX_TILE_ELEMENTS):
            row, run = concat_ranges(first_run[chunk], run_counts[chunk])
            relation = self._run_relation[run]
            counts += self._count_runs_by_relation(relation)
            subset_counts += self._count_runs_by_relation(relation[is_in_subset[chunk][row]])
        return counts, subset_counts

    def _count_runs_by_relation(self, run_relation: Tensor) -> Tensor:
        return run_relation.bincount(minlength=self._num_directed_relations)

    def _find_run_ranges(self, entities: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the first run and the number of runs of each of `entities`."""
        first_run = self._run_ptr[entities]
        return first_run, self._run_ptr[entities + 1] - first_run
