"""A graph's statistics in canonical ids: those that it would have if all its triples had been read at once.

Sampling and tie-breaking depend on ids, and an extended graph numbers its additions last. With canonical ids, which
follow the sorted names, predictions do not depend on the order in which triples were added.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast.data.edges import Adjacency, Edges
from kgfast.data.knowledge_graph import KnowledgeGraph, Vocabulary, argsort_triples
from kgfast.rules.relation_statistics import RelationStatistics


class Permutation(NamedTuple):
    """The mapping between a graph's own ids and canonical ids."""

    graph_ids: Tensor  # the graph's id, indexed by canonical id
    canonical_ids: Tensor  # the canonical id, indexed by the graph's id

    @classmethod
    def from_order(cls, order: Tensor) -> "Permutation":
        """`order` lists the graph's ids in canonical order."""
        ranks = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=order.device))
        return cls(order, ranks)


class NameOrderedGraph:
    """A graph with its entities and relations numbered by name, and its triples sorted by those ids.

    Args:
        graph: The graph, on the CPU.
        adjacency: Its adjacency, on the device to use. It is shared if the graph's ids are already canonical.

    Attributes:
        entity: The permutation of the entities.
        relation: The permutation of the directed relations.
        counts: The statistics of the graph, in canonical ids.
    """

    def __init__(self, graph: KnowledgeGraph, adjacency: Adjacency) -> None:
        device = adjacency.degree.device
        entity_order = _argsort_names(graph.entities)
        relation_order = _argsort_names(graph.relations)
        has_canonical_ids = _is_sorted(entity_order) and _is_sorted(relation_order)

        triples = graph.triples
        if not has_canonical_ids:
            entity_ids = Permutation.from_order(entity_order).canonical_ids
            relation_ids = Permutation.from_order(relation_order).canonical_ids
            head, relation, tail = triples.T
            triples = torch.stack([entity_ids[head], relation_ids[relation], entity_ids[tail]], 1)
        triple_order = argsort_triples(triples)

        # This is None if entities, relations and triples are all in canonical order already.
        self._triple: Permutation | None = None
        if not (has_canonical_ids and _is_sorted(triple_order)):
            self._triple = Permutation.from_order(triple_order.to(device))
            adjacency = Adjacency(triples[triple_order].to(device), adjacency.num_entities, adjacency.num_relations)
        del triple_order  # counting has the highest peak of memory

        directed_relation_order = torch.cat([relation_order, relation_order + adjacency.num_relations])
        self.entity = Permutation.from_order(entity_order.to(device))
        self.relation = Permutation.from_order(directed_relation_order.to(device))
        self.statistics = RelationStatistics(adjacency)

    def compute_scores(
        self, score_queries: Callable[[Tensor, Tensor], Tensor], entity: Tensor, relation: Tensor
    ) -> Tensor:
        """Returns `[Q, num_entities]` scores of the queries `(entity, relation, ?)`, all in the graph's ids.

        `score_queries` computes the same in canonical ids.
        """
        scores = score_queries(self.entity.canonical_ids[entity], self.relation.canonical_ids[relation])
        return scores if self._triple is None else scores.index_select(1, self.entity.canonical_ids)

    def get_canonical_triple_index(self, triple_index: Tensor) -> Tensor:
        """Maps indices of the graph's triples to canonical indices."""
        return triple_index if self._triple is None else self._triple.canonical_ids[triple_index]

    def restore_graph_ids(self, edges: Edges) -> Edges:
        """Maps `edges` from canonical ids to the graph's ids. Their `row` must be an entity id."""
        if self._triple is None:
            return edges
        return Edges(
            row=self.entity.graph_ids[edges.row],
            relation=self.relation.graph_ids[edges.relation],
            neighbor=self.entity.graph_ids[edges.neighbor],
            triple=self._triple.graph_ids[edges.triple],
        )


def _argsort_names(vocabulary: Vocabulary) -> Tensor:
    """Returns the ids of `vocabulary`, sorted by name."""
    names = vocabulary.names
    return torch.tensor(sorted(range(len(names)), key=names.__getitem__))


def _is_sorted(values: Tensor) -> bool:
    return not (values.diff() < 0).any()
