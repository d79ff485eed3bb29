"""Removes triples from a graph, and maps the ids of one graph to those of another."""

from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.data.edges import compute_hop_counts
from kgfast.data.knowledge_graph import KnowledgeGraph, Vocabulary, is_among
from kgfast.errors import InputError

NamedTriple = tuple[str, ...]


class IdMapping(NamedTuple):
    """For each id of a source graph, the id in a target graph, or -1 if the target lacks that name."""

    entities: Tensor
    relations: Tensor

    @classmethod
    def from_graphs(cls, source: KnowledgeGraph, target: KnowledgeGraph) -> "IdMapping":
        return cls(_map_ids(source.entities, target.entities), _map_ids(source.relations, target.relations))

    def __call__(self, triples: Tensor) -> Tensor:
        """Returns `[T, 3]` `triples` in the target's ids. An id of -1 stays -1."""
        head, relation, tail = triples.T
        mapped = torch.stack([self.entities[head], self.relations[relation], self.entities[tail]], 1)
        return mapped.where(triples >= 0, -1)


def _map_ids(source: Vocabulary, target: Vocabulary) -> Tensor:
    return torch.tensor([target.ids_by_name.get(name, -1) for name in source.names])


def drop_unknown_rows(triples: Tensor) -> Tensor:
    """Returns the rows of `triples` that have no id of -1."""
    return triples[(triples >= 0).all(1)]


class RemovalResult(NamedTuple):
    graph: KnowledgeGraph  # the remaining entities and triples in their old order, and all relations
    unreachable_triples: list[NamedTriple]  # dropped because they lost their path to a trained entity
    is_entity_kept: Tensor  # a mask over the old graph's entities
    is_triple_kept: Tensor  # a mask over the old graph's triples
    id_mapping: IdMapping  # from the old graph to `graph`


def delete_triples(
    graph: KnowledgeGraph, triples_to_remove: Tensor, trained_count: int, keeps_unreachable: bool
) -> RemovalResult:
    """Returns `graph` without `triples_to_remove`, and without the entities that then have no triple.

    Args:
        graph: The graph, which is not modified.
        triples_to_remove: `[R, 3]` ids. Those that are not in `graph` are ignored.
        trained_count: The entities with a smaller id were trained.
        keeps_unreachable: Keep the triples of entities that no longer have a path to a trained entity.
    """
    triples = graph.triples
    entity_count = len(graph.entities)
    is_kept = ~is_among(triples, triples_to_remove)
    is_unreachable = torch.zeros_like(is_kept)
    if not keeps_unreachable:
        has_new_entity = (triples[:, ::2] >= trained_count).any(1)
        is_new_entity_reachable = compute_hop_counts(triples[is_kept & has_new_entity], trained_count, entity_count) > 0
        is_entity_reachable = torch.cat([is_new_entity_reachable.new_ones(trained_count), is_new_entity_reachable])
        # A triple connects its endpoints, so it is enough to test the head.
        is_unreachable = is_kept & ~is_entity_reachable[triples[:, 0]]
        is_kept &= ~is_unreachable

    is_entity_used = torch.zeros(entity_count, dtype=torch.bool).index_fill_(0, triples[is_kept, ::2].flatten(), True)
    if not is_entity_used[:trained_count].any():
        raise InputError(
            "these removals would remove every entity that the model was built with; "
            "train a new model on the remaining triples instead"
        )

    # The remaining entities get consecutive ids, in their old order.
    entity_ids = torch.where(is_entity_used, is_entity_used.cumsum(0) - 1, -1)
    mapping = IdMapping(entity_ids, torch.arange(len(graph.relations)))
    entities = Vocabulary(compress(graph.entities.names, is_entity_used.tolist()))
    new_graph = KnowledgeGraph(entities, graph.relations, mapping(triples[is_kept]))
    return RemovalResult(new_graph, [*graph.lookup_names(triples[is_unreachable])], is_entity_used, is_kept, mapping)
