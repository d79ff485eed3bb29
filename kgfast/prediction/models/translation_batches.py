"""Training batches of the translation models.

An epoch has one query for each triple, for its head or its tail. A query is encoded as the integer
`2 * triple_id + predicts_head`. Queries are batched in *groups* with one directed relation: a negative's point depends
on the relation, so the queries of a group can share their negatives.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast._batches import compact_ids, sort_by_key
from kgfast._index_ops import concat_ranges
from kgfast.data.edges import Adjacency, Edges
from kgfast.nn import Aggregator
from kgfast.prediction.models.translation_network import TranslationNetwork

_HEAD_PROBABILITIES = {"tail": 0.0, "either": 0.5, "head": 1.0}  # by the setting `corrupt`
_MIN_GROUPS_PER_BATCH = 8  # so that a small batch still has several relations


class QueryGroups(NamedTuple):
    """A batch of `B` queries in `G` groups."""

    query_edges: Edges  # each is the query `(row, relation, ?)` with the target `neighbor`
    group: Tensor  # [B], ascending from 0
    index_in_group: Tensor  # [B]
    negatives: Tensor  # [G, K] entity ids


class Neighborhoods(NamedTuple):
    """The input of the aggregator: rows of an entity, the relation that it is aggregated for, and its edges."""

    entity: Tensor
    query_relation: Tensor
    edges: Edges
    inverse_index: Tensor  # the row of each requested entity; several may share one


def sample_directions(count: int, corrupt: str, device: torch.device) -> Tensor:
    """Returns whether each of `count` queries predicts the head. It draws on the CPU, so all workers agree."""
    return (torch.rand(count) < _HEAD_PROBABILITIES[corrupt]).to(device)


def build_query_edges(adjacency: Adjacency, triple_ids: Tensor, predicts_head: Tensor) -> Edges:
    """Returns each triple as an edge from the query entity to the target."""
    head, relation, tail = adjacency.triples[triple_ids].T
    directed_relation = relation + predicts_head * adjacency.num_relations
    return Edges(tail.where(predicts_head, head), directed_relation, head.where(predicts_head, tail), triple_ids)


def sample_group_batches(adjacency: Adjacency, batch_count: int, max_group_size: int, corrupt: str) -> Iterator[Tensor]:
    """Yields one epoch's batches. Each is `[groups, group_size]` encoded queries, with short groups padded by -1."""
    device = adjacency.triples.device
    # Shuffle the queries, and then sort them by directed relation. `ptr` delimits each relation's queries.
    triple_ids = torch.randperm(len(adjacency.triples), dtype=torch.int32).to(device)
    predicts_head = sample_directions(len(triple_ids), corrupt, device)
    directed_relation = adjacency.triples[triple_ids, 1] + predicts_head * adjacency.num_relations
    ptr, order = sort_by_key(directed_relation, 2 * adjacency.num_relations)
    queries = (2 * triple_ids + predicts_head)[order]
    del triple_ids, predicts_head, directed_relation, order  # a generator would hold them for the whole epoch

    # Cut each relation's queries into groups. The last group of a relation may be short.
    group_size = min(max_group_size, max(len(queries) // batch_count // _MIN_GROUPS_PER_BATCH, 1))
    group_counts = (ptr.diff().long() + group_size - 1) // group_size
    group_relation, index_in_relation = concat_ranges(torch.zeros_like(ptr[1:]), group_counts)
    group_start = ptr[group_relation] + group_size * index_in_relation
    relation_end = ptr[group_relation + 1]

    offsets = torch.arange(group_size, device=device)
    for groups in torch.randperm(len(group_start)).to(device).tensor_split(batch_count):
        index = group_start[groups, None] + offsets
        is_valid = index < relation_end[groups, None]
        yield queries[index.clamp(max=len(queries) - 1)].where(is_valid, -1).long()


def sample_query_groups(adjacency: Adjacency, batch: Tensor, negative_count: int) -> QueryGroups:
    """Decodes a batch of `sample_group_batches`, and samples `negative_count` uniform negatives for each group."""
    group, index_in_group = (batch >= 0).nonzero().T
    queries = batch[group, index_in_group]
    negatives = torch.randint(adjacency.num_entities, (len(batch), negative_count), device=batch.device)
    return QueryGroups(build_query_edges(adjacency, queries // 2, queries % 2 == 1), group, index_in_group, negatives)


def sample_neighborhoods(
    network: TranslationNetwork,
    adjacency: Adjacency,
    query_edges: Edges,
    negatives: tuple[Tensor, Tensor] | None = None,
    *,
    max_edges: int,
    hide_edge: bool,
) -> Neighborhoods:
    """Samples up to `max_edges` edges for the query entities, then the targets, and then the negatives.

    `negatives` is entity ids and the relation that each is aggregated for. With `hide_edge`, neither endpoint of a
    query sees the query's own triple.
    """
    entities = [query_edges.row, query_edges.neighbor]
    relations = [query_edges.relation, network.invert_relations(query_edges.relation)]
    hidden_triples = [query_edges.triple, query_edges.triple]
    if negatives is not None:
        negative_ids, negative_relation = negatives
        entities.append(negative_ids)
        relations.append(negative_relation)
        hidden_triples.append(torch.full_like(negative_ids, -1))
    entity = torch.cat(entities)
    query_relation = torch.cat(relations)

    if hide_edge:
        hidden_triple = torch.cat(hidden_triples)
        edges = adjacency.sample_edges(entity, max_edges, lambda edges: edges.triple != hidden_triple[edges.row])
        return Neighborhoods(entity, query_relation, edges, torch.arange(len(entity), device=entity.device))

    # With no edge hidden, each distinct (relation, entity) is aggregated once, which saves most for hubs.
    if isinstance(network.aggregator, Aggregator):  # it ignores the query relation
        query_relation = torch.zeros_like(query_relation)
    pair_keys, inverse_index = compact_ids(query_relation * adjacency.num_entities + entity)
    entity = pair_keys % adjacency.num_entities
    return Neighborhoods(
        entity, pair_keys // adjacency.num_entities, adjacency.sample_edges(entity, max_edges), inverse_index
    )
