"""Estimates embedding table rows for entities that were never trained, by ridge regression on their edges.

An entity's siblings under an edge `(relation, neighbor)` are the trained entities that have the same edge.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from kgfast import _budgets
from kgfast._batches import sort_by_key
from kgfast._index_ops import compute_segment_means, split_by_cost
from kgfast.data.edges import Adjacency

# The ridge penalty is a fraction of each feature's own sum of squares. It grows with features per training entity.
_MIN_RIDGE = 0.005
_RIDGE_PER_FEATURE = 0.1
_MAX_FITTED_ENTITIES = 1 << 17  # entities that the regression is fitted on
_MAX_SIBLINGS_PER_EDGE = 4
_MAX_WIDTH_WITH_SIBLINGS = 512  # the fit's memory grows with the square of the feature count
_FIT_COST_PER_ENTITY = 16  # in edges, for the memory of a chunk


class TrainingEdges(NamedTuple):
    """The edges that the table was trained on: those of the first `num_triples` triples of `adjacency`."""

    adjacency: Adjacency
    num_triples: int

    def compute_sibling_means(
        self, table: Tensor, relation: Tensor, neighbor: Tensor, excluded_entity: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Averages the rows of a few siblings for each of the `[E]` edges, leaving out its `excluded_entity`.

        Returns:
            The means `[E, width]`, and `[E, 1]` floats that are 1 if the edge has a sibling and otherwise 0.
        """
        # The siblings are the neighbor's own neighbors under the inverse relation.
        num_relations = self.adjacency.num_relations
        inverse_relation = (relation + num_relations) % (2 * num_relations)
        siblings = self.adjacency.subsample_target_edges(
            neighbor, inverse_relation, _MAX_SIBLINGS_PER_EDGE, self.num_triples
        )
        if excluded_entity is not None:
            siblings = siblings.select_edges(siblings.neighbor != excluded_entity[siblings.row])
        sibling_count = torch.zeros_like(neighbor).index_add_(0, siblings.row, torch.ones_like(siblings.row))
        has_siblings = (sibling_count > 0).to(table.dtype)[:, None]
        return compute_segment_means(table, siblings.neighbor, sibling_count), has_siblings


def count_features(width: int) -> int:
    """Returns the number of features that a new regression has for a table of this width."""
    return (6 if width <= _MAX_WIDTH_WITH_SIBLINGS else 4) * width + 2


class EmbeddingRegression(NamedTuple):
    """Predicts the row that training would give an entity from its edges. It is fitted on the trained entities.

        row = [m, s m, sum_r n_r / degree * t_r, sum_r log(1 + n_r) t_r, s, 1, p, s p] @ weight

    `s` is the log of the entity's degree, `m` the mean row of its neighbors, `n_r` the number of its edges under
    relation r, `t_r` is `relation_means[r]`, and `p` the mean row of its siblings. Siblings help because, once entity
    types outnumber the table's columns, no linear map leads from `m` to the row, but a sibling has the entity's type.
    """

    relation_means: Tensor  # [2 * relations, width]: the mean row of the entities that have the relation
    weight: Tensor  # [features, width]. The last 2 * width rows, for the sibling features, are optional.
    max_norm: Tensor  # the largest norm of a trained row

    @classmethod
    def fit(cls, table: Tensor, adjacency: Adjacency) -> "EmbeddingRegression":
        """Solves the weighted normal equations in float64, which are accumulated over chunks of entities."""
        num_entities, width = table.shape
        relation_means = _compute_relation_means(table, adjacency)
        training_edges = TrainingEdges(adjacency, len(adjacency.triples))
        if num_entities <= _MAX_FITTED_ENTITIES:
            sampled_entities = torch.arange(num_entities).to(table.device)
        else:
            sampled_entities = torch.randperm(num_entities)[:_MAX_FITTED_ENTITIES].to(table.device)

        num_features = count_features(width)
        gram = torch.zeros(num_features, num_features, dtype=torch.float64)
        moments = torch.zeros(num_features, width, dtype=torch.float64)
        num_examples = 0
        for chunk in split_by_cost(
            adjacency.degree[sampled_entities] + _FIT_COST_PER_ENTITY, _budgets.MAX_CHUNK_EDGES // 4
        ):
            entities = sampled_entities[chunk]
            # An entity's own row is the target, so it must not be a feature: neither by a self-loop nor as a sibling.
            edges = adjacency.get_incident_edges(entities)
            edges = edges.select_edges(edges.neighbor != entities[edges.row])
            index, degree = edges.row.unique_consecutive(return_counts=True)
            features = _compute_features(
                training_edges, table, relation_means, edges.relation, edges.neighbor, degree, entities[edges.row]
            )
            features = features[:, :num_features].cpu().double()
            # An example weighs the square root of its degree, since hubs are the target of more queries.
            weighted_features = (features * degree[:, None].cpu().sqrt()).T
            gram.addmm_(weighted_features, features)
            moments.addmm_(weighted_features, table[entities[index]].cpu().double())
            num_examples += len(index)

        ridge = max(_MIN_RIDGE, _RIDGE_PER_FEATURE * num_features / max(num_examples, 1))
        gram.diagonal().mul_(1 + ridge).add_(1e-6)
        weight = torch.linalg.solve(gram, moments).contiguous().to(table)
        return cls(relation_means, weight, table.norm(dim=1).max())

    def recompute_statistics(self, table: Tensor, adjacency: Adjacency) -> "EmbeddingRegression":
        """Returns a copy whose `relation_means` and `max_norm` are computed from `table`, with the same `weight`.

        Call it after deleting rows. A deleted row can be solved for from an old mean and the remaining rows.
        """
        return self._replace(relation_means=_compute_relation_means(table, adjacency), max_norm=table.norm(dim=1).max())

    @property
    def intercept(self) -> Tensor:
        """The `[1, width]` view of `weight` for the constant feature."""
        index = 4 * self.weight.shape[1] + 1
        return self.weight[index : index + 1]

    def estimate_rows(
        self, training_edges: TrainingEdges, table: Tensor, relation: Tensor, neighbor: Tensor, degree: Tensor
    ) -> Tensor:
        """Returns `[N, width]` rows. The `[E]` edges are grouped by entity, and `degree` `[N]` has the group sizes."""
        features = _compute_features(training_edges, table, self.relation_means, relation, neighbor, degree)
        return self._predict_rows(features)

    def estimate_leave_one_out(
        self, training_edges: TrainingEdges, table: Tensor, relation: Tensor, neighbor: Tensor
    ) -> Tensor:
        """Returns `[E, width]` for one entity with `[E]` edges: row i is its estimate without edge i.

        Each feature is a sum over edges, so leaving one out subtracts its term from the total.
        """
        remaining_degree = max(len(neighbor) - 1, 1)
        relation_means = self.relation_means[relation]
        neighbor_mean = _sum_other_rows(table[neighbor]) / remaining_degree
        relation_mean = _sum_other_rows(relation_means) / remaining_degree

        # The n edges of a relation contribute log(1 + n) together. Removing one lowers that by log(1 + 1 / n).
        relation_count = relation.bincount()[relation].to(relation_means.dtype)[:, None]
        relation_log_sum = (relation_count.log1p() / relation_count * relation_means).sum(0)
        relation_log_sum = relation_log_sum - (1 / relation_count).log1p() * relation_means

        sibling_means, has_siblings = training_edges.compute_sibling_means(table, relation, neighbor)
        num_edges_with_siblings = _sum_other_rows(has_siblings)
        sibling_mean = _sum_other_rows(sibling_means).div_(num_edges_with_siblings.clamp(min=1))
        sibling_mean.mul_(num_edges_with_siblings > 0)

        degree = torch.full_like(neighbor, remaining_degree)
        return self._predict_rows(_join_features(neighbor_mean, relation_mean, relation_log_sum, sibling_mean, degree))

    def _predict_rows(self, features: Tensor) -> Tensor:
        rows = features[:, : len(self.weight)] @ self.weight
        # Along a chain of new entities the regression gets its own output as input, so the norm must be bounded.
        return rows * (self.max_norm / rows.norm(dim=1, keepdim=True)).clamp(max=1)


def _sum_other_rows(rows: Tensor) -> Tensor:
    """Row i of the result is the sum of all rows except i."""
    return rows.sum(0) - rows


def _compute_relation_means(table: Tensor, adjacency: Adjacency) -> Tensor:
    """Returns `[2 * relations, width]`: for each relation and inverse, the mean row of the entities that have it."""
    num_directed_relations = 2 * adjacency.num_relations
    row_sum = table.new_zeros(num_directed_relations, table.shape[1])
    entity_count = table.new_zeros(num_directed_relations, 1)
    for edges in adjacency.iterate_chunks():
        # The distinct (entity, relation) pairs as sorted keys, without self-loops.
        pair_keys = edges.row * num_directed_relations + edges.relation
        pair_keys = pair_keys[edges.row != edges.neighbor].unique_consecutive()
        # Group the pairs by relation, and sum the entities' rows in each group.
        ptr, order = sort_by_key(pair_keys % num_directed_relations, num_directed_relations)
        row_sum += embedding_bag(pair_keys[order] // num_directed_relations, table, ptr[:-1].long(), mode="sum")
        entity_count += ptr.diff()[:, None]
    return row_sum / entity_count.clamp(min=1)


def _compute_features(
    training_edges: TrainingEdges,
    table: Tensor,
    relation_means: Tensor,
    relation: Tensor,
    neighbor: Tensor,
    degree: Tensor,
    excluded_sibling: Tensor | None = None,
) -> Tensor:
    """Returns the `[N, 6 * width + 2]` features of N entities, in the order that `EmbeddingRegression` lists.

    `relation`, `neighbor` and `excluded_sibling` are `[E]` and grouped by entity. `degree` `[N]` has the group sizes.
    """
    # Count the edges of each distinct (entity, relation) pair. Sorted keys keep each entity's pairs together.
    num_directed_relations = len(relation_means)
    edge_keys = torch.repeat_interleave(degree) * num_directed_relations + relation
    pair_keys, edge_count = edge_keys.unique(return_counts=True)
    pair_entity = pair_keys // num_directed_relations
    pair_relation = pair_keys % num_directed_relations
    first_keys = torch.arange(len(degree), device=pair_keys.device) * num_directed_relations
    offsets = torch.searchsorted(pair_keys, first_keys)

    def sum_relation_means(pair_weight: Tensor) -> Tensor:
        pair_weight = pair_weight.to(relation_means.dtype)
        return embedding_bag(pair_relation, relation_means, offsets, mode="sum", per_sample_weights=pair_weight)

    relation_mean = sum_relation_means(edge_count / degree[pair_entity])
    relation_log_sum = sum_relation_means(edge_count.log1p())

    # Average the sibling means over only those edges of an entity that have siblings.
    sibling_means, has_siblings = training_edges.compute_sibling_means(table, relation, neighbor, excluded_sibling)
    edge_ids = torch.arange(len(neighbor), device=neighbor.device)
    fraction_with_siblings = compute_segment_means(has_siblings, edge_ids, degree)
    sibling_mean = compute_segment_means(sibling_means, edge_ids, degree) / fraction_with_siblings.clamp(min=1e-12)

    return _join_features(
        compute_segment_means(table, neighbor, degree), relation_mean, relation_log_sum, sibling_mean, degree
    )


def _join_features(
    neighbor_mean: Tensor, relation_mean: Tensor, relation_log_sum: Tensor, sibling_mean: Tensor, degree: Tensor
) -> Tensor:
    log_degree = degree.to(relation_log_sum.dtype).log()[:, None]
    features = [
        neighbor_mean,
        log_degree * neighbor_mean,
        relation_mean,
        relation_log_sum,
        log_degree,
        torch.ones_like(log_degree),
        sibling_mean,
        log_degree * sibling_mean,
    ]
    return torch.cat(features, 1)
