"""Adjacency lists of a knowledge graph.

A triple `(head, r, tail)` is stored as two directed edges: one from the head under relation `r`, and one from the tail
under the inverse relation `r + num_relations`. The *targets* of a query `(entity, relation, ?)` are the neighbors of
that entity under that directed relation.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast import _budgets, _native
from kgfast._batches import sample_lists, sample_padded_lists, sort_by_key
from kgfast._index_ops import concat_ranges, lookup_sorted, select_evenly_spaced, split_by_cost
from kgfast.errors import InputError

_MAX_TRIPLES = 2**30 - 1  # edge ids are int32
_MIN_QUERIES_PER_TILE = 16  # with fewer, a product with a large embedding table is bound by memory bandwidth
# The memory that encoding takes, in units of one score.
_SCORES_PER_EDGE = 32
_SCORES_PER_QUERY = 2048


def add_inverse_triples(triples: Tensor, num_relations: int) -> Tensor:
    """Returns `[2 * T, 3]`: `triples` `[T, 3]`, and then their inverses `(tail, relation + num_relations, head)`."""
    head, relation, tail = triples.T
    return torch.cat([triples, torch.stack([tail, relation + num_relations, head], 1)])


def compute_hop_counts(triples: Tensor, num_old_entities: int, num_entities: int) -> Tensor:
    """Returns `[num_entities - num_old_entities]`: each new entity's hops to the nearest old one, or 0 if unreachable.

    The old entities are those with ids below `num_old_entities`. The direction of `triples` `[T, 3]` is ignored.
    """
    # After this shift, old entities are negative and new ones are indices into the result.
    lower, higher = torch.aminmax(triples[:, ::2] - num_old_entities, dim=1)
    links_new_entities = lower >= 0
    neighbors = defaultdict(list)
    for first, second in zip(lower[links_new_entities].tolist(), higher[links_new_entities].tolist(), strict=True):
        neighbors[first].append(second)
        neighbors[second].append(first)

    # Breadth-first search from the new entities that have an old neighbor. The queue grows during the loop.
    queue = higher[(lower < 0) & (higher >= 0)].unique().tolist()
    hop_counts = dict.fromkeys(queue, 1)
    for entity in queue:
        for neighbor in neighbors[entity]:
            if neighbor not in hop_counts:
                hop_counts[neighbor] = hop_counts[entity] + 1
                queue.append(neighbor)
    new_entities = range(num_entities - num_old_entities)
    return torch.tensor([hop_counts.get(entity, 0) for entity in new_entities], dtype=torch.int64)


class Edges(NamedTuple):
    """The edges that leave a list of entities, grouped by `row`. Each field is `[E]` int64."""

    row: Tensor  # the index of the edge's source in that list
    relation: Tensor  # directed
    neighbor: Tensor
    triple: Tensor  # the index of the triple that the edge comes from

    def select_edges(self, mask: Tensor) -> "Edges":
        """Returns the edges where `mask` `[E]` is true."""
        return self._gather_edges(mask.nonzero()[:, 0])

    def mask_scores(self, scores: Tensor) -> None:
        """Sets each edge's entry `[row, neighbor]` of `scores` to minus infinity."""
        # Assigning a Python float would copy it to a GPU, which synchronizes.
        scores[self.row, self.neighbor] = scores.new_full((), -torch.inf)

    def sort_by_name(self, entity_names: Sequence[str], num_trained_entities: int) -> "Edges":
        """Sorts the edges of each row and relation: first the trained neighbors by name, then the added ones by name.

        The order is then independent of the order in which entities were added.
        """
        # Trained entities have ids in name order. An added one gets `num_trained_entities + the rank of its name`.
        sort_key = self.neighbor.clone()
        is_added = self.neighbor >= num_trained_entities
        added_entities, inverse_index = sort_key[is_added].unique(return_inverse=True)
        added_names = [entity_names[entity] for entity in added_entities.tolist()]
        name_order = sort_key.new_tensor(sorted(range(len(added_names)), key=added_names.__getitem__))
        sort_key[is_added] = num_trained_entities + name_order.argsort()[inverse_index]

        # Offset each run of equal row and relation beyond the previous one, so that the runs keep their order.
        starts_run = (self.row.diff() != 0) | (self.relation.diff() != 0)
        sort_key[1:] += starts_run.cumsum(0) * len(entity_names)
        return self._gather_edges(sort_key.argsort())

    def subsample_edges(self, row_count: int, max_edges: int) -> "Edges":
        """Returns up to `max_edges` evenly spaced edges of each row. It is deterministic."""
        degree = self.row.bincount(minlength=row_count)
        row_start = degree.cumsum(0) - degree
        row, offset = select_evenly_spaced(degree, max_edges, torch.zeros_like(degree))
        return self._gather_edges(row_start[row] + offset)

    def _gather_edges(self, index: Tensor) -> "Edges":
        return Edges(*(field.index_select(0, index) for field in self))


class Adjacency:
    """Every entity's edges in compressed sparse row form, in 28 bytes per triple.

    An entity's edges are sorted by directed relation, and then by triple index. An edge's id is its row in `columns`.

    Attributes:
        triples: `[T, 3]` head, relation and tail ids.
        entities: The number of entities.
        relations: The number of relations, without their inverses.
        by_relation: `(ptr, order)`, where `order[ptr[r] : ptr[r + 1]]` are the indices of the triples of relation r.
        columns: `[2 * T, 3]` int32, each edge's directed relation, neighbor and triple index. They are adjacent in
            memory, so that reading an edge costs one cache miss.
        degree: `[num_entities]`, the number of edges that leave each entity.
    """

    def __init__(self, triples: Tensor, num_entities: int, num_relations: int) -> None:
        if len(triples) > _MAX_TRIPLES:
            raise InputError(f"the graph has {len(triples):,} triples; the limit is {_MAX_TRIPLES:,}")
        self.triples = triples
        self.num_entities = num_entities
        self.num_relations = num_relations
        self.by_relation = sort_by_key(triples[:, 1], num_relations)
        self.columns = _native.allocate_tensor((2 * len(triples), 3), self.by_relation.order)
        # `[num_entities + 1]`: entity e has the edge ids from `_ptr[e]` to `_ptr[e + 1] - 1`.
        self._ptr = self._fill_columns_native() if _native.can_run_on_host(triples) else self._fill_columns_reference()
        self.degree = self._ptr.diff().long()

    def _fill_columns_native(self) -> Tensor:
        """Fills `columns` with the host kernel, and returns the row pointers."""
        ptr = self.columns.new_empty(self.num_entities + 1)
        outputs: dict[str, Tensor | None] = {"ptr": ptr, "columns": self.columns}
        order = self.by_relation.order
        _native.run_on_host("list_edges", outputs, triples=self.triples, relations=self.num_relations, order=order)
        return ptr

    def _fill_columns_reference(self) -> Tensor:
        """Fills `columns` with torch ops, and returns the row pointers."""
        num_triples = len(self.triples)
        triple_order = self.by_relation.order
        # List the source of every edge: the T heads in relation order, and then the T tails. That list is sorted by
        # directed relation, so a stable sort by source gives the final order.
        endpoints = self.triples[:, ::2].int().index_select(0, triple_order)
        ptr, edge_order = sort_by_key(endpoints.T.flatten(), self.num_entities)

        chunks = zip(
            self.columns.split(_budgets.MAX_CHUNK_EDGES), edge_order.split(_budgets.MAX_CHUNK_EDGES), strict=True
        )
        for output, list_index in chunks:
            is_inverse = list_index >= num_triples
            triple_index = triple_order.index_select(0, list_index.where(~is_inverse, list_index - num_triples))
            head, relation, tail = self.triples.index_select(0, triple_index).T
            output[:, 0] = relation + self.num_relations * is_inverse
            output[:, 1] = head.where(is_inverse, tail)
            output[:, 2] = triple_index
        return ptr

    def __len__(self) -> int:
        """Returns the number of edges, which is twice the number of triples."""
        return len(self.columns)

    def count_edges_by_relation(self) -> Tensor:
        """Returns `[2 * num_relations]` int64: the number of edges of each directed relation."""
        return self.by_relation.ptr.diff().long().repeat(2)

    def get_edges_by_id(self, edge_ids: Tensor) -> Edges:
        """Returns the edges with `edge_ids`. Their `row` is the source entity's id."""
        source = torch.searchsorted(self._ptr, edge_ids.int(), right=True) - 1
        return self._gather_edges(source, edge_ids)

    def iterate_chunks(self) -> Iterator[Edges]:
        """Yields all edges in bounded chunks that never split an entity's edges. `row` is the source entity's id."""
        for chunk in split_by_cost(self.degree + 1, _budgets.MAX_CHUNK_EDGES):
            columns = self.columns[int(self._ptr[chunk.start]) : int(self._ptr[chunk.stop])]
            source = torch.repeat_interleave(self.degree[chunk]) + chunk.start
            yield Edges(source, *_split_columns(columns))

    def find_runs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Finds the runs. A *run* is the list of one entity's edges under one directed relation.

        Returns:
            `(run_ptr, run_relation, run_length)`. Entity e has the runs from `run_ptr[e]` to `run_ptr[e + 1] - 1`.
            The other two are `[runs]` int32.
        """
        relation = self.columns[:, 0]
        # A run starts where the relation changes and at each entity's first edge. The last pointer ends the last run.
        is_boundary = torch.zeros(len(self) + 1, dtype=torch.bool, device=self._ptr.device)
        torch.ne(relation[1:], relation[:-1], out=is_boundary[1:-1])
        is_boundary.index_fill_(0, self._ptr.long(), True)
        boundaries = is_boundary.nonzero()[:, 0].int()
        run_ptr = torch.searchsorted(boundaries, self._ptr)
        return run_ptr, relation.index_select(0, boundaries[:-1]), boundaries.diff()

    def get_incident_edges(self, entities: Tensor) -> Edges:
        """Returns all edges of each of `entities`."""
        return self._gather_edges(*concat_ranges(self._ptr[entities], self.degree[entities]))

    def subsample_edges(self, entities: Tensor, max_edges: int) -> Edges:
        """Returns up to `max_edges` evenly spaced edges of each of `entities`. It is deterministic."""
        degree = self.degree[entities]
        row, offset = select_evenly_spaced(degree, max_edges, degree // 2)
        return self._gather_edges(row, self._ptr[entities][row] + offset)

    def sample_edges(self, entities: Tensor, max_edges: int, is_kept: Callable[[Edges], Tensor] | None = None) -> Edges:
        """Samples up to `max_edges` edges of each of `entities`, without replacement.

        The sample is spread evenly along each entity's list, so its relations are represented in proportion.
        `is_kept` maps the sampled edges to a mask of those to return.
        """
        if is_kept is None or entities.is_cpu:
            edges = self._gather_edges(*sample_lists(self._ptr, entities, max_edges))
            return edges if is_kept is None else edges.select_edges(is_kept(edges))
        # On a GPU, sample `max_edges` ids for every entity, padded with -1. One mask then removes both the padding and
        # the rejected edges, so there is only one synchronization.
        edge_ids = sample_padded_lists(self._ptr, entities, max_edges).flatten()
        row = torch.arange(len(edge_ids), device=edge_ids.device) // max_edges
        edges = self._gather_edges(row, edge_ids.clamp(min=0))
        return edges.select_edges(is_kept(edges) & (edge_ids >= 0))

    def get_target_edges(self, entities: Tensor, relations: Tensor) -> Edges:
        """Returns the edges to the targets of each query `(entities[i], relations[i], ?)`."""
        row, edge_ids = concat_ranges(self._ptr[entities], self.degree[entities])
        matching = (self.columns[edge_ids, 0] == relations[row]).nonzero()[:, 0]
        return self._gather_edges(row[matching], edge_ids[matching])

    def subsample_target_edges(self, entities: Tensor, relations: Tensor, max_edges: int, num_triples: int) -> Edges:
        """Returns up to `max_edges` evenly spaced edges to the targets of each query `(entities[i], relations[i], ?)`.

        Only the first `num_triples` triples are used. The time per query is logarithmic in the entity's degree.
        """
        # An entity's edges are sorted by `(relation, triple index)`, so those of a query are the range from
        # `(relation, 0)` up to `(relation, num_triples)`. Both bounds of all Q queries are found by 2 * Q parallel
        # binary searches.
        search_relation = relations.repeat(2)
        search_triple = torch.cat([torch.zeros_like(entities), torch.full_like(entities, num_triples)])
        low = self._ptr[entities].long().repeat(2)
        high = self._ptr[entities + 1].long().repeat(2)
        for _ in range(int(self.degree.max()).bit_length()):
            middle = (low + high) // 2
            relation, _, triple = self.columns.index_select(0, middle.clamp(max=len(self) - 1)).T
            is_before = (relation < search_relation) | ((relation == search_relation) & (triple < search_triple))
            is_before &= low < high  # a finished search does not move
            low = torch.where(is_before, middle + 1, low)
            high = torch.where(is_before, high, middle)
        start, stop = low.view(2, len(entities))
        edge_counts = stop - start
        row, offset = select_evenly_spaced(edge_counts, max_edges, edge_counts // 2)
        return self._gather_edges(row, start[row] + offset)

    def has_edges(self, entity: Tensor, relation: Tensor, neighbor: Tensor) -> Tensor:
        """Returns whether each `(entity, relation, neighbor)` is an edge. The three tensors broadcast."""
        _, is_present = lookup_sorted(self._sorted_edge_keys, self._encode_edges(entity, relation, neighbor))
        return is_present

    def _encode_edges(self, entity: Tensor, relation: Tensor, neighbor: Tensor) -> Tensor:
        """Returns one int64 key for each edge."""
        return (entity * (2 * self.num_relations) + relation) * self.num_entities + neighbor

    @cached_property
    def _sorted_edge_keys(self) -> Tensor:
        if self.num_entities**2 * self.num_relations >= 2**62:
            raise InputError(
                "models lan, neighbor-t, mean and lstm require num_entities**2 * num_relations < 2**62, but "
                f'num_entities={self.num_entities:,} and num_relations={self.num_relations:,}; use model="dan"'
            )
        # The chunks are in entity order, so sorting each one sorts them all.
        key_chunks = (self._encode_edges(edges.row, edges.relation, edges.neighbor) for edges in self.iterate_chunks())
        return torch.cat([keys.sort().values for keys in key_chunks])

    def split_into_query_tiles(self, query_entities: Tensor) -> Iterator[slice]:
        """Splits the queries about `query_entities` into consecutive tiles whose scores and edges fit a budget."""
        cost = self.num_entities + _SCORES_PER_QUERY + _SCORES_PER_EDGE * self.degree[query_entities]
        budget = _budgets.MAX_TILE_ELEMENTS * _budgets.get_device_scale(query_entities.device)
        return split_by_cost(cost, max(budget, _MIN_QUERIES_PER_TILE * self.num_entities))

    def _gather_edges(self, row: Tensor, edge_ids: Tensor) -> Edges:
        return Edges(row, *_split_columns(self.columns.index_select(0, edge_ids)))


def _split_columns(columns: Tensor) -> tuple[Tensor, ...]:
    """Returns the three columns of `columns` `[E, 3]` as contiguous int64 tensors."""
    return columns.T.to(torch.int64, memory_format=torch.contiguous_format).unbind()


def build_incident_adjacency(
    entities: Tensor, triple_tensors: Iterable[Tensor], num_entities: int, num_relations: int
) -> Adjacency:
    """Returns the adjacency, on the device of `entities`, of the triples that have an endpoint among `entities`.

    Each of `triple_tensors` is `[T, 3]`. The result has all their edges that leave `entities`, which is enough to
    filter the known targets of queries about those entities.
    """
    device = entities.device
    is_selected = torch.zeros(num_entities, dtype=torch.bool, device=device).index_fill_(0, entities, True)
    incident_triples = []
    for triples in triple_tensors:
        for chunk in triples.split(_budgets.MAX_CHUNK_EDGES):
            chunk = chunk.to(device)
            is_incident = is_selected.index_select(0, chunk[:, 0]) | is_selected.index_select(0, chunk[:, 2])
            incident_triples.append(chunk[is_incident])
    return Adjacency(torch.cat(incident_triples), num_entities, num_relations)


def count_targets(adjacency: Adjacency, relation: Tensor) -> Tensor:
    """Returns `[Q, num_entities]` float32: how many edges of each directed `relation` `[Q]` enter each entity."""
    distinct_relations, inverse_index = relation.unique(return_inverse=True)
    is_forward = distinct_relations < adjacency.num_relations
    base_relation = distinct_relations % adjacency.num_relations

    # List the triples of each distinct relation. `row` is the index of a triple's relation in `distinct_relations`.
    ptr, order = adjacency.by_relation
    row, order_index = concat_ranges(ptr[base_relation], (ptr[base_relation + 1] - ptr[base_relation]).long())
    # The target is the tail (column 2) under a forward relation, and the head (column 0) under an inverse one.
    target = adjacency.triples[order[order_index], 2 * is_forward[row]]

    counts = torch.zeros(len(distinct_relations), adjacency.num_entities, dtype=torch.float32, device=relation.device)
    counts.view(-1).index_add_(0, row * adjacency.num_entities + target, counts.new_ones(len(row)))
    return counts[inverse_index]
