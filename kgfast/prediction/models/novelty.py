"""DAN's repeat penalty, which lowers the score of a candidate that is already a target of the query's relation.

Some relations rarely repeat a target: in a hierarchy, each child has one parent. Training cannot learn that the next
target is probably a new one, because every training target is already in the graph. The penalty is a Good-Turing
correction for this, and is applied only at inference.
"""

import torch
from torch import Tensor

from kgfast._index_ops import lookup_sorted
from kgfast.data.edges import Adjacency
from kgfast.prediction.embedding_model import GraphView
from kgfast.prediction.query_scoring import QueryNetwork, QueryScorer

# With a larger penalty, entities of the wrong type would outrank the penalised entities of the right type.
_MAX_PENALTY = 3.0


def compute_repeat_penalties(adjacency: Adjacency) -> Tensor:
    """Returns `[2 * num_relations]`: minus the log-probability that a directed relation's next target is a repeat.

    The probability of a new target is estimated as the fraction of triples whose target occurs exactly once.
    """
    num_directed = 2 * adjacency.num_relations
    singleton_counts = adjacency.degree.new_zeros(num_directed)
    for edges in adjacency.iterate_chunks():
        # Edges are sorted by entity and relation, so this counts each entity's edges of each relation.
        keys, edge_counts = (edges.row * num_directed + edges.relation).unique_consecutive(return_counts=True)
        singleton_relations = keys[edge_counts == 1] % num_directed
        # An entity with one edge of a relation is a target of the inverse once. `roll` swaps the two directions.
        singleton_counts += singleton_relations.bincount(minlength=num_directed).roll(adjacency.num_relations)
    triple_counts = adjacency.by_relation.ptr.diff().repeat(2)
    return (-torch.log1p(-singleton_counts / (triple_counts + 1))).float().clamp(max=_MAX_PENALTY)


class NoveltyScorer(QueryScorer):
    """Subtracts the repeat penalty from each candidate that is a target of the relation for another entity."""

    def __init__(self, network: QueryNetwork, view: GraphView) -> None:
        super().__init__(network, view)
        # By directed relation. Over all relations, it has at most one entry per edge.
        self._target_count_cache: dict[int, tuple[Tensor, Tensor]] = {}

    def _count_targets(self, relation: int) -> tuple[Tensor, Tensor]:
        """Returns the sorted int32 ids of the targets of the directed `relation`, and the triple count of each."""
        if relation not in self._target_count_cache:
            ptr, order = self.adjacency.by_relation
            is_inverse, base_relation = divmod(relation, self.adjacency.num_relations)
            begin, end = ptr[base_relation : base_relation + 2].tolist()
            triple_ids = order[begin:end]
            targets = self.adjacency.triples[:, 0 if is_inverse else 2].index_select(0, triple_ids)
            # Only triples that are visible to the target count, so a new one changes no score before a refresh.
            is_visible = triple_ids < self.view.cutoff.index_select(0, targets)
            self._target_count_cache[relation] = targets[is_visible].int().unique(return_counts=True)
        return self._target_count_cache[relation]

    def compute_scores(self, entity: Tensor, relation: Tensor) -> Tensor:
        scores = super().compute_scores(entity, relation)
        known = self.adjacency.get_target_edges(entity, relation)
        unpenalized_scores = scores[known.row, known.neighbor]
        is_single_use = torch.zeros_like(known.row, dtype=torch.bool)

        # Penalise all targets of the relation, for each run of consecutive queries that share it.
        first_row = 0
        for query_relation, row_count in torch.stack(relation.unique_consecutive(return_counts=True), 1).tolist():
            targets, triple_counts = self._count_targets(query_relation)
            if len(targets):
                penalty = self.view.penalties[query_relation].neg().expand(row_count, len(targets))
                scores[first_row : first_row + row_count].scatter_add_(1, targets.long().expand_as(penalty), penalty)
                index, is_present = lookup_sorted(targets, known.neighbor.int())
                is_single_use |= is_present & (relation[known.row] == query_relation) & (triple_counts[index] == 1)
            first_row += row_count

        # Undo the penalty of a known target whose only counted triple is the one with the query's own entity.
        is_exempt = is_single_use & (known.triple < self.view.cutoff[known.neighbor])
        known_scores = unpenalized_scores.where(is_exempt, scores[known.row, known.neighbor])
        return scores.index_put_((known.row, known.neighbor), known_scores)
