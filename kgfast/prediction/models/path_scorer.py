"""Scores queries with the path model's kernels, and recomputes a few of those scores with gradients.

In shapes, Q is the number of queries, N the number of entities, R the number of directed relations, and G the number
of distinct query relations in a chunk. A *flat index* `query * N + entity` addresses an entry of `[Q, N]` scores.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kgfast import _budgets
from kgfast.ops.follow_paths import follow_paths
from kgfast.ops.reference.follow_paths import NUM_ENTITY_FEATURES, PATH_WIDTH, RelationInputs
from kgfast.ops.reference.relation_lists import Queries
from kgfast.ops.reference.rule_evidence import NUM_EVIDENCE_FEATURES, Evidence
from kgfast.ops.rule_evidence import compute_rule_evidence, get_evidence_capacity
from kgfast.prediction.model import Scorer
from kgfast.prediction.models.path_network import NUM_LAYERS, PathNetwork
from kgfast.rules.relation_statistics import RelationStatistics

_COST_PER_QUERY = 25_000  # in dot products


class SearchResult(NamedTuple):
    """The inputs and outputs of the kernels for one chunk of queries."""

    query_index: Tensor  # [Q]: each query's index among those of all chunks
    queries: Queries
    relation_index: Tensor  # [Q]: each query's row in the next three fields
    relation_features: Tensor  # [G, R, features]
    query_relation_features: Tensor  # [G, features]: the entry of `relation_features` for the query relation itself
    entity_features: Tensor  # [G, N, features]
    evidence: Evidence
    scores: Tensor  # [Q, N]
    steps: Tensor  # [Q, NUM_LAYERS, max_edges, 2]: the run and the id of each edge that was followed, padded with -1


class _Messages(NamedTuple):
    """The M messages of one layer. Each field is `[M]`."""

    source: Tensor  # a flat index
    target: Tensor  # a flat index
    feature_index: Tensor  # the edge relation's row in `relation_features.flatten(0, 1)`
    run_length: Tensor  # the number of edges with the same source and relation


class PathScorer(Scorer):
    """Applies `network` to the graph of `statistics`. Each layer follows up to `max_edges` edges for a query."""

    def __init__(self, network: PathNetwork, statistics: RelationStatistics, max_edges: int) -> None:
        self.adjacency = statistics.adjacency
        self._network = network
        self._statistics = statistics
        self._max_edges = max_edges

    def run_searches(self, queries: Queries) -> Iterator[SearchResult]:
        """Runs the kernels, without gradients, on chunks of `queries` that take a bounded amount of memory."""
        statistics = self._statistics
        network = self._network
        weights = network.weights
        num_entities = self.adjacency.num_entities

        # The budget, and the memory per query relation and per query, are in tensor elements.
        budget = 2 * _budgets.MAX_TILE_ELEMENTS * _budgets.get_device_scale(queries.entity.device)
        relation_size = (
            4 * NUM_ENTITY_FEATURES * num_entities + 2 * NUM_LAYERS * PATH_WIDTH * statistics.num_directed_relations
        )
        query_size = (
            num_entities
            + (NUM_EVIDENCE_FEATURES + 1) * get_evidence_capacity(num_entities)
            + 2 * NUM_LAYERS * self._max_edges
        )

        for relations in queries.relation.unique().split(max(budget // relation_size, 1)):
            # Compute once what all queries with the same relation have in common.
            with torch.no_grad():
                relation_features = statistics.features.compute_relation_features(relations)
                query_features = relation_features[torch.arange(len(relations), device=relations.device), relations]
                entity_features = statistics.features.compute_entity_features(relations)
                relation_vectors = network.compute_relation_vectors(relation_features)
                relation_inputs = RelationInputs(
                    entity_features, relation_vectors, network.compute_query_biases(query_features)
                )
                prior_scores = weights.compute_prior_scores(relation_inputs)

            matching_queries = torch.isin(queries.relation, relations).nonzero()[:, 0]
            for query_index in matching_queries.split(max(budget // query_size, 1)):
                chunk = Queries(*(field[query_index] for field in queries))
                relation_index = torch.searchsorted(relations, chunk.relation)
                evidence = compute_rule_evidence(statistics.lists, statistics.rules, chunk)
                # The kernel updates these scores in place.
                scores = prior_scores.index_select(0, relation_index)
                steps = follow_paths(
                    statistics.lists, chunk, evidence, relation_index, relation_inputs, weights, self._max_edges, scores
                )
                yield SearchResult(
                    query_index=query_index,
                    queries=chunk,
                    relation_index=relation_index,
                    relation_features=relation_features,
                    query_relation_features=query_features,
                    entity_features=entity_features,
                    evidence=evidence,
                    scores=scores,
                    steps=steps,
                )

    def compute_scores(self, entity: Tensor, relation: Tensor) -> Tensor:
        scores = torch.empty(len(entity), self.adjacency.num_entities, device=entity.device)
        for search in self.run_searches(Queries.create_unmasked(entity, relation)):
            scores[search.query_index] = search.scores
        # Training never scores a target that is in the graph, so its score means nothing. It is true, so it gets 1
        # more than the best other candidate, or 1 if there is no other.
        known = self.adjacency.get_target_edges(entity, relation)
        scores[known.row, known.neighbor] = scores.new_full((), torch.finfo(scores.dtype).min)
        best_scores = scores.amax(1)
        known_scores = best_scores.where(best_scores > -1e30, 0) + 1
        return scores.index_put_((known.row, known.neighbor), known_scores[known.row])

    def estimate_cost(self, triples: Tensor, is_ranked: bool) -> Tensor:
        return super().estimate_cost(triples, is_ranked) + 2 * _COST_PER_QUERY

    def recompute_scores(self, search: SearchResult, flat_index: Tensor) -> Tensor:
        """Returns `search.scores.flatten()[flat_index]` with gradients, from only the messages that affect those.

        A *node* is a (query, entity) pair whose state is needed.
        """
        network = self._network
        weights = network.weights
        num_entities = self.adjacency.num_entities
        nodes, layers = self._trace_messages(search, flat_index)

        # The first state of each node, `[nodes, WIDTH]`.
        relation_index = search.relation_index[nodes // num_entities]
        input_bias, output_bias = network.compute_query_biases(search.query_relation_features).unbind(1)
        entity_features = search.entity_features[relation_index, nodes % num_entities]
        evidence = search.evidence.lookup_features(nodes, num_entities)
        first_state = weights.compute_initial_states(
            entity_features, evidence, input_bias.index_select(0, relation_index)
        )

        # Encode each distinct (query relation, edge relation) pair once, and find the pair of each message.
        feature_index = torch.cat([messages.feature_index for messages in layers])
        distinct_index, vector_index = feature_index.unique(return_inverse=True)
        vectors = network.compute_relation_vectors(search.relation_features.flatten(0, 1)[distinct_index]).unbind(1)
        vector_index_by_layer = vector_index.split([len(messages.source) for messages in layers])

        state = first_state
        for layer, messages in enumerate(layers):
            endpoints = (torch.searchsorted(nodes, messages.source), torch.searchsorted(nodes, messages.target))
            message_vectors = vectors[layer].index_select(0, vector_index_by_layer[layer])
            state = weights.pass_messages(layer, state, endpoints, message_vectors, messages.run_length)

        # Every entity has a prior score. The query entity, and those that received a message, add a second term.
        output_node = torch.searchsorted(nodes, flat_index)
        node_bias = output_bias.index_select(0, relation_index[output_node])
        path_scores = weights.compute_path_scores(state.index_select(0, output_node), node_bias)
        query_entity_index = self._get_row_offsets(search) + search.queries.entity
        is_reached = torch.isin(flat_index, torch.cat([query_entity_index, *(messages.target for messages in layers)]))
        return first_state.index_select(0, output_node) @ weights.prior + path_scores * is_reached

    def _trace_messages(self, search: SearchResult, flat_index: Tensor) -> tuple[Tensor, list[_Messages]]:
        """Walks `search.steps` from the last layer to the first, and keeps those that affect the scores `flat_index`.

        Returns:
            The sorted flat indices of the states that those scores depend on, and each layer's messages to them.
        """
        lists = self._statistics.lists
        row_offsets = self._get_row_offsets(search)
        is_needed = torch.zeros_like(search.scores, dtype=torch.bool).view(-1).index_fill_(0, flat_index, True)
        layers = []
        for layer_steps in reversed(search.steps.unbind(1)):
            # Both are `[Q, max_edges]`. A padding edge reads some neighbor, which the mask then discards.
            run, edge_id = layer_steps.unbind(2)
            target = row_offsets[:, None] + lists.columns[:, 1][edge_id]
            query, step = (is_needed[target] & (edge_id >= 0)).nonzero().T
            run = run[query, step]
            # The source of a needed message is needed in all earlier layers.
            source = row_offsets[query] + lists.find_run_entity(run)
            is_needed[source] = True
            feature_index = search.relation_index[query] * lists.relations + lists.relation[run]
            layers.append(_Messages(source, target[query, step], feature_index, lists.get_run_length(run)))
        return is_needed.nonzero()[:, 0], layers[::-1]

    def _get_row_offsets(self, search: SearchResult) -> Tensor:
        """Returns `[Q]`: the flat index of each query's entity 0."""
        return torch.arange(len(search.scores), device=search.scores.device) * self.adjacency.num_entities
