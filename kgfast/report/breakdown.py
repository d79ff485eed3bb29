"""Results of ranking, classification or alignment in one form, aggregated by group, by degree and by relation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgfast.data import KnowledgeGraph

_MAX_VISIBLE_RELATIONS = 20  # the others are in a collapsed table
_MAX_RELATION_ROWS = 3000  # the others share one row


class MetricsRow(NamedTuple):
    item_count: int
    metrics: list[dict[str, Any]]  # the model's, and then each baseline's


class RelationRows(NamedTuple):
    """Rows by relation name, the most frequent first."""

    visible: dict[str, MetricsRow]
    collapsed: dict[str, MetricsRow]
    rarest: MetricsRow | None  # one row for all relations beyond `_MAX_RELATION_ROWS`
    unknown: MetricsRow | None
    relation_count: int  # of the relations that have at least one item


class ValidationSample(NamedTuple):
    """Describes the validation triples that were evaluated when no test data was given."""

    total_count: int | None  # the number of validation triples, if only a random sample of them was evaluated
    were_in_graph: bool  # some had been added to the graph after training, and were masked


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """The evaluated items, which are queries, labelled triples or pairs.

    An item can count towards several relations: item `link_item[i]` counts towards relation `link_relation[i]`.
    """

    task: Literal["ranking", "classification", "alignment"]
    summary: dict[str, Any]  # the counts and settings that the page states
    compute_metrics: Callable[[Tensor], list[dict[str, Any]]]  # from a mask of the items to `MetricsRow.metrics`
    group_masks: dict[str, Tensor]  # [items] each: "seen", "unseen" and any others
    degree: Tensor  # [items], -1 for an unknown entity
    link_item: Tensor  # [links]
    link_relation: Tensor  # [links], -1 for an unknown relation
    relation_names: list[str]
    validation: ValidationSample | None = None

    def aggregate_all(self) -> MetricsRow:
        return self._aggregate_items(torch.ones_like(self.degree, dtype=torch.bool))

    def aggregate_by_group(self) -> dict[str, MetricsRow]:
        return {name: self._aggregate_items(mask) for name, mask in self.group_masks.items() if mask.any()}

    def aggregate_by_degree(self) -> dict[tuple[int, int], MetricsRow]:
        """Returns a row for each non-empty range `(min_degree, max_degree)`: 0, 1, 2-3, 4-7 and so on, and last -1."""
        bit_count = int(self.degree.max()).bit_length()
        ranges = [(0, 0), *((2**exponent, 2 ** (exponent + 1) - 1) for exponent in range(bit_count)), (-1, -1)]
        masks = {(low, high): (self.degree >= low) & (self.degree <= high) for low, high in ranges}
        return {degree_range: self._aggregate_items(mask) for degree_range, mask in masks.items() if mask.any()}

    def aggregate_by_relation(self) -> RelationRows:
        is_unknown = self.link_relation < 0
        relations, link_counts = self.link_relation[~is_unknown].unique(return_counts=True)
        relations = relations[link_counts.argsort(descending=True, stable=True)]
        rows = [
            (self.relation_names[relation], self._aggregate_links(self.link_relation == relation))
            for relation in relations[:_MAX_RELATION_ROWS].tolist()
        ]
        rarest = relations[_MAX_RELATION_ROWS:]
        return RelationRows(
            visible=dict(rows[:_MAX_VISIBLE_RELATIONS]),
            collapsed=dict(rows[_MAX_VISIBLE_RELATIONS:]),
            rarest=self._aggregate_links(torch.isin(self.link_relation, rarest)) if len(rarest) else None,
            unknown=self._aggregate_links(is_unknown) if is_unknown.any() else None,
            relation_count=len(relations),
        )

    def _aggregate_links(self, link_mask: Tensor) -> MetricsRow:
        item_mask = torch.zeros_like(self.degree, dtype=torch.bool)
        item_mask[self.link_item[link_mask]] = True
        return self._aggregate_items(item_mask)

    def _aggregate_items(self, item_mask: Tensor) -> MetricsRow:
        return MetricsRow(int(item_mask.sum()), self.compute_metrics(item_mask))


def count_degrees(graph: KnowledgeGraph, entity_ids: Tensor) -> Tensor:
    """Returns the degree of each of `entity_ids`, in the same shape. The id -1, an unknown entity, gets -1."""
    degrees = graph.triples[:, ::2].flatten().bincount(minlength=len(graph.entities))
    return pad(degrees, (0, 1), value=-1)[entity_ids]
