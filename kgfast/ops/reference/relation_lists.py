"""A graph's edges in the layout that the path kernels traverse. The C++ version is csrc/core/relation_lists.h."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kgfast._index_ops import compute_segment_cumsum, concat_ranges


class Queries(NamedTuple):
    """Q queries of the form `(entity, relation, ?)`."""

    entity: Tensor  # [Q]
    relation: Tensor  # [Q]
    masked_triples: Tensor  # [Q, 2]: the ids of triples that each query must not use; -1 masks nothing

    @classmethod
    def create_unmasked(cls, entity: Tensor, relation: Tensor) -> "Queries":
        """Creates queries that mask no triple."""
        return cls(entity, relation, entity.new_full((len(entity), 2), -1))


class TraversedEdges(NamedTuple):
    """A list of edges. `row` is the caller's label for the run from which each edge came."""

    row: Tensor
    run: Tensor
    edge: Tensor
    relation: Tensor
    neighbor: Tensor


class RelationLists(NamedTuple):
    """A two-level CSR layout: each entity has runs, and a run is its edges under one relation.

    Each edge must have an inverse edge. The tensors are int32.
    """

    relations: int  # the second half are the inverses of the first half
    max_run_length: int  # a longer run is followed only from the query entity
    ptr: Tensor  # [entities + 1] into the runs
    relation: Tensor  # [runs], ascending within an entity
    begin: Tensor  # [runs + 1] into the edges
    columns: Tensor  # [edges, 3]: relation, neighbour, triple
    expandable_degree: Tensor  # [entities]: the number of edges in the runs that do not exceed the maximum length

    @classmethod
    def from_runs(
        cls, run_key: Tensor, run_length: Tensor, columns: Tensor, shape: tuple[int, int], max_run_length: int
    ) -> "RelationLists":
        """`run_key` is each run's `entity * num_relations + relation`, sorted. `shape` is the count of both."""
        num_entities, num_relations = shape
        first_key = torch.arange(num_entities + 1, device=run_key.device) * num_relations
        ptr = torch.searchsorted(run_key, first_key, out_int32=True)
        begin = pad(run_length.cumsum(0, dtype=torch.int32), (1, 0))
        # Summing over each entity's runs is a difference of cumulative sums.
        expandable_length = run_length * (run_length <= max_run_length)
        expandable_degree = pad(expandable_length.cumsum(0, dtype=torch.int32), (1, 0))[ptr].diff()
        run_relation = (run_key % num_relations).int()
        return cls(num_relations, max_run_length, ptr, run_relation, begin, columns, expandable_degree)

    @property
    def num_entities(self) -> int:
        return len(self.expandable_degree)

    def invert_relation(self, relation: Tensor) -> Tensor:
        return (relation + self.relations // 2) % self.relations

    def get_run_length(self, run: Tensor) -> Tensor:
        """Returns the number of edges in each `run`."""
        return (self.begin[run + 1] - self.begin[run]).long()

    def find_run_entity(self, run: Tensor) -> Tensor:
        """Returns the entity to which each `run` belongs."""
        return torch.searchsorted(self.ptr, run.int(), right=True) - 1

    def list_runs(self, entity: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `(row, run)` for every run of each `entity`, where `row` is an index into `entity`."""
        return concat_ranges(self.ptr[entity].long(), (self.ptr[entity + 1] - self.ptr[entity]).long())

    def find_runs(self, entity: Tensor, relation: Tensor) -> tuple[Tensor, Tensor]:
        """Like `list_runs`, but keeps only the run of `entity[i]` under `relation[i]`, if it has one."""
        row, run = self.list_runs(entity)
        selected = (self.relation[run] == relation[row]).nonzero()[:, 0]
        return row[selected], run[selected]

    def traverse_runs(
        self, row: Tensor, run: Tensor, max_edges: Tensor | int, masked_triples: Tensor
    ) -> TraversedEdges:
        """Selects up to `max_edges` evenly spaced edges of each `run`, and then drops those of masked triples.

        `row` and `run` are `[R]`, `max_edges` is a number or `[R]`, and `masked_triples` is `[R, 2]`.
        """
        run_length = self.get_run_length(run)
        edge_count = run_length.clamp(max=max_edges)
        run_index, step = concat_ranges(torch.zeros_like(edge_count), edge_count)
        edge = self.begin[run][run_index] + step * run_length[run_index] // edge_count[run_index]
        relation, neighbor, triple = self.columns[edge].long().T
        unmasked = (triple[:, None] != masked_triples[run_index]).all(1).nonzero()[:, 0]
        run_index = run_index[unmasked]
        return TraversedEdges(row[run_index], run[run_index], edge[unmasked], relation[unmasked], neighbor[unmasked])

    def sample_query_edges(self, queries: Queries, max_edges: int) -> tuple[TraversedEdges, Tensor]:
        """Selects up to `max_edges` edges of each query entity, by subsampling its longest runs to one length.

        Returns:
            The edges, whose `row` is the query; and `[Q]`, their number before those of masked triples are dropped.
        """
        # Each run gives at least one edge, so only the first `max_edges` runs are used.
        query, run = self.list_runs(queries.entity)
        is_used = compute_segment_cumsum(query, torch.ones_like(query)) <= max_edges
        query = query[is_used]
        run = run[is_used]
        run_length = self.get_run_length(run)

        def count_edges(limit: Tensor) -> Tensor:
            return torch.zeros_like(limit).index_add_(0, query, run_length.minimum(limit[query]))

        # Binary search, one bit at a time, for each query's largest limit per run whose total is within `max_edges`.
        limit = torch.zeros_like(queries.entity)
        for bit in reversed(range(max_edges.bit_length())):
            limit += (count_edges(limit + (1 << bit)) <= max_edges) * (1 << bit)
        return self.traverse_runs(query, run, limit[query], queries.masked_triples[query]), count_edges(limit)
