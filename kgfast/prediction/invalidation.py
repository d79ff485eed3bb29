"""Finds the entities whose table rows and vectors are out of date after triples are added to a graph.

Entities with ids below `num_trained` are trained, and the others were added later. There are two dependencies:

- An added entity's table row is estimated from its neighbors that are fewer hops from a trained entity.
- An entity's vector is encoded from the table rows of its neighbors, in the triples with ids below its `cutoff`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.data.edges import Adjacency


class StaleEntities(NamedTuple):
    """Entity ids without duplicates."""

    rows: Tensor  # those whose table row must be estimated again, in order of hops
    vectors: Tensor  # those that must be encoded again, sorted. They include `rows`.


def find_unread_edges(
    triples: Tensor, first_triple: int, cutoff: Tensor, num_trained: int, refresh: bool
) -> tuple[Tensor, Tensor]:
    """Finds the edges that require an entity to be encoded again. Each triple gives an edge to each of its endpoints.

    Args:
        triples: `[T, 3]`, in order of arrival.
        first_triple: The id of the first triple that can give such an edge.
        cutoff: `[N]`: each entity has read its edges in this many of the first triples. With 0, it has no vector.
        num_trained: The number of trained entities.
        refresh: Whether trained entities that have a vector read their new edges too.

    Returns:
        `(entity, neighbor)`, both `[E]`.
    """
    endpoints = triples[first_triple:, ::2]  # [T', 2]: head and tail
    triple_ids = torch.arange(first_triple, len(triples), device=cutoff.device)
    endpoint_cutoff = cutoff[endpoints]
    is_unread = triple_ids[:, None] >= endpoint_cutoff
    is_added = endpoints >= num_trained
    if refresh:
        # A refresh estimates every added entity's row again, which also outdates the vectors of its neighbors.
        has_added_neighbor = is_added.flip(1)
        is_selected = is_unread | has_added_neighbor
    else:
        is_selected = is_unread & (is_added | (endpoint_cutoff == 0))
    index, side = is_selected.nonzero().T  # side is 0 for the head and 1 for the tail
    return endpoints[index, side], endpoints[index, 1 - side]


def find_stale_entities(hops: Tensor, entity: Tensor, neighbor: Tensor, added_adjacency: Adjacency) -> StaleEntities:
    """Follows the effects of new edges, and lowers `hops` in place where they give a shorter path.

    Args:
        hops: `[N]`: each entity's distance to a trained one.
        entity: `[E]`, from `find_unread_edges`.
        neighbor: Likewise.
        added_adjacency: The triples whose endpoints are both added entities.
    """
    stale_rows = _propagate_hops(hops, entity, neighbor, added_adjacency)
    # An added entity reads all its edges, so its vector depends on the row of each neighbor.
    dependents = added_adjacency.get_incident_edges(stale_rows).neighbor
    return StaleEntities(stale_rows, torch.cat([entity, stale_rows, dependents]).unique())


def _propagate_hops(hops: Tensor, entity: Tensor, neighbor: Tensor, added_adjacency: Adjacency) -> Tensor:
    """A breadth-first search from the new edges, which updates `hops` and returns the entities with stale rows.

    A row is stale if the entity has a new edge to a neighbor with fewer hops, or such a neighbor with a stale row.
    """
    has_closer_neighbor = hops[neighbor] < hops[entity]
    entity = entity[has_closer_neighbor]
    hops.scatter_reduce_(0, entity, hops[neighbor[has_closer_neighbor]] + 1, "amin")

    queue = entity.unique()
    levels = [entity[:0]]
    while len(queue):
        # The queued entities with the fewest hops have their final distance.
        level_hops = hops[queue].min()
        is_in_level = hops[queue] == level_hops
        level = queue[is_in_level]
        levels.append(level)
        # Their neighbors that are farther out depend on them, and are now exactly one hop farther.
        dependents = added_adjacency.get_incident_edges(level).neighbor
        dependents = dependents[hops[dependents] > level_hops]
        hops[dependents] = level_hops + 1
        queue = torch.cat([queue[~is_in_level], dependents]).unique()
    return torch.cat(levels)
