"""The equations of the path model. kgfast/ops/follow_paths.py describes the arguments of its search."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from kgfast import _budgets
from kgfast._index_ops import compute_segment_cumsum
from kgfast.ops.reference.relation_lists import Queries, RelationLists, TraversedEdges
from kgfast.ops.reference.rule_evidence import Evidence

# kPathWidth and kEntityFeatureCount in csrc/core/follow_paths.h.
PATH_WIDTH = 32
NUM_ENTITY_FEATURES = 8


class RelationInputs(NamedTuple):
    """The inputs that depend only on a query's relation, for G such relations."""

    entity_features: Tensor  # [G, entities, entity features]
    relation_vectors: Tensor  # [G, relations, layers, width]: a message is multiplied by that of its edge's relation
    biases: Tensor  # [G, 2, width]: of the initial state, and of the last hidden layer


class PathWeights(NamedTuple):
    """The path model's weights. Each has a last dimension of `width` after the shape in its comment."""

    start: Tensor  # [entity features + evidence features]: the projection to the initial state
    prior: Tensor  # []: scores an initial state
    gate: Tensor  # []: scales an entity's messages, and ranks it for expansion
    out: Tensor  # []: scores the hidden layer
    hidden: Tensor  # [width]: from the final state to the hidden layer
    mix: Tensor  # [layers, 2 * width]: from a state and its summed messages to its update
    bias: Tensor  # [layers]
    norm_scale: Tensor  # [layers]
    norm_shift: Tensor  # [layers]
    sharing: Tensor  # [layers]: 0 leaves a message unchanged, and 1 divides it by sqrt(the length of its run)

    def compute_initial_states(self, entity_features: Tensor, evidence: Tensor, bias: Tensor) -> Tensor:
        """Returns the `[N, width]` states before any message, from N rows of each argument."""
        compressed_evidence = (evidence / (1 + evidence / 32)).sqrt()
        return torch.addmm(bias, torch.cat([entity_features, compressed_evidence], 1), self.start).relu()

    def compute_prior_scores(self, relation_inputs: RelationInputs) -> Tensor:
        """Returns `[G, entities]`: the scores of entities that have no evidence and that no path reaches."""
        entity_features = relation_inputs.entity_features
        scores = entity_features.new_empty(entity_features.shape[:2])
        chunk_size = _budgets.MAX_CHUNK_ROWS * _budgets.get_device_scale(scores.device)
        for row, features, bias in zip(scores, entity_features, relation_inputs.biases[:, 0], strict=True):
            for score_chunk, feature_chunk in zip(row.split(chunk_size), features.split(chunk_size), strict=True):
                states = torch.addmm(bias, feature_chunk, self.start[:NUM_ENTITY_FEATURES]).relu_()
                torch.mv(states, self.prior, out=score_chunk)
        return scores

    def pass_messages(
        self, layer: int, state: Tensor, endpoints: tuple[Tensor, Tensor], relation_vector: Tensor, run_length: Tensor
    ) -> Tensor:
        """Returns `state` `[N, width]` after one layer of M messages.

        `endpoints` holds their `[M]` source and target rows in `state`. `relation_vector` `[M, width]` and `run_length`
        `[M]` describe their edges.
        """
        source, target = endpoints
        unique_target, target_index = target.unique(return_inverse=True)
        source_state = state.index_select(0, source)
        gated_state = source_state * (source_state @ self.gate + 2).sigmoid()[:, None]
        length_scale = 1 + (run_length.to(state.dtype).rsqrt() - 1)[:, None] * self.sharing[layer]
        message = gated_state * relation_vector * length_scale
        message_sum = state.new_zeros(len(unique_target), PATH_WIDTH).index_add(0, target_index, message)
        # Only the entities that receive a message get a residual update.
        update_input = torch.cat([state.index_select(0, unique_target), message_sum], 1)
        update = torch.addmm(self.bias[layer], update_input, self.mix[layer])
        update = layer_norm(update, (PATH_WIDTH,), self.norm_scale[layer], self.norm_shift[layer])
        return state.index_add(0, unique_target, update.relu())

    def compute_path_scores(self, state: Tensor, bias: Tensor) -> Tensor:
        """Returns `[N]`: what the final `state` `[N, width]` of each reached entity adds to its score."""
        return torch.addmm(bias, state, self.hidden).relu() @ self.out


def follow_paths(
    lists: RelationLists,
    queries: Queries,
    evidence: Evidence,
    query_relation_index: Tensor,
    relation_inputs: RelationInputs,
    weights: PathWeights,
    max_edges: int,
    scores: Tensor,
) -> Tensor:
    """Runs all queries together. A pair (query, entity) is identified by its flat index into `scores`."""
    num_entities = lists.num_entities
    query_count = len(query_relation_index)
    layer_count = len(weights.mix)
    device = scores.device
    flat_scores = scores.view(-1)

    def compute_initial_states(flat_index: Tensor, features: Tensor) -> Tensor:
        relation_index = query_relation_index[flat_index // num_entities]
        entity_features = relation_inputs.entity_features[relation_index, flat_index % num_entities]
        return weights.compute_initial_states(entity_features, features, relation_inputs.biases[relation_index, 0])

    # Score the pairs that have evidence. `feature_row` is -1 for the others, which selects a last row of zeros.
    candidate_index, evidence_row = evidence.list_candidates(num_entities)
    candidate_features = evidence.evidence_values.flatten(0, 1)[evidence_row]
    flat_scores[candidate_index] = compute_initial_states(candidate_index, candidate_features) @ weights.prior
    features = torch.cat([candidate_features, candidate_features.new_zeros(1, candidate_features.shape[1])])
    feature_row = torch.full_like(flat_scores, -1, dtype=torch.int64)
    feature_row[candidate_index] = torch.arange(len(candidate_index), device=device)

    # A node is a pair that has been reached. Each has a row in `node_flat_index` and in `state`.
    node_of_pair = torch.full_like(flat_scores, -1, dtype=torch.int64)
    node_flat_index = candidate_index[:0]
    state = scores.new_zeros(0, PATH_WIDTH)
    query_flat_index = torch.arange(query_count, device=device) * num_entities + queries.entity
    steps = lists.ptr.new_full((query_count, layer_count, max_edges, 2), -1)
    for layer in range(layer_count):
        # Select this layer's edges. Their `row` is the query.
        if layer == 0:
            edges, _ = lists.sample_query_edges(queries, max_edges)
        else:
            frontier = _select_frontier(lists, node_flat_index, state @ weights.gate, max_edges)
            edges = _expand_frontier(lists, queries, frontier)
        source = edges.row * num_entities + lists.find_run_entity(edges.run)
        target = edges.row * num_entities + edges.neighbor

        # Add a node for each target that has none, and in the first layer for each query entity.
        reached = target[node_of_pair[target] < 0]
        new_pairs = (torch.cat([query_flat_index, reached]) if layer == 0 else reached).unique()
        node_of_pair[new_pairs] = torch.arange(len(state), len(state) + len(new_pairs), device=device)
        node_flat_index = torch.cat([node_flat_index, new_pairs])
        state = torch.cat([state, compute_initial_states(new_pairs, features[feature_row[new_pairs]])])

        # Pass a message along each edge, and record the edge.
        relation_vector = relation_inputs.relation_vectors[query_relation_index[edges.row], edges.relation, layer]
        endpoints = (node_of_pair[source], node_of_pair[target])
        state = weights.pass_messages(layer, state, endpoints, relation_vector, lists.get_run_length(edges.run))
        rank_in_query = compute_segment_cumsum(edges.row, torch.ones_like(edges.row)) - 1
        steps[edges.row, layer, rank_in_query] = torch.stack([edges.run, edges.edge], 1).int()

    output_bias = relation_inputs.biases[query_relation_index[node_flat_index // num_entities], 1]
    flat_scores[node_flat_index] += weights.compute_path_scores(state, output_bias)
    return steps


def _select_frontier(lists: RelationLists, flat_index: Tensor, gate: Tensor, max_edges: int) -> Tensor:
    """Returns the `flat_index` of each query's nodes with the highest priority, while their edges fit in `max_edges`.

    The result is sorted by query. Of two equal priorities, the lower entity comes first.
    """
    query = flat_index // lists.num_entities
    degree = lists.expandable_degree[flat_index % lists.num_entities].long()
    priority = gate - 0.25 * degree.to(gate.dtype).log()
    order = ((degree > 0) & (2 * degree <= max_edges)).nonzero()[:, 0]
    # A lexicographic sort: stable sorts from the least significant key to the most.
    for key in (flat_index, -priority, query):
        order = order[key[order].argsort(stable=True)]
    return flat_index[order[compute_segment_cumsum(query[order], degree[order]) <= max_edges]]


def _expand_frontier(lists: RelationLists, queries: Queries, frontier: Tensor) -> TraversedEdges:
    """Returns the edges of the pairs in `frontier`, without those in runs that are too long."""
    frontier_index, run = lists.list_runs(frontier % lists.num_entities)
    is_expandable = lists.get_run_length(run) <= lists.max_run_length
    query = frontier[frontier_index[is_expandable]] // lists.num_entities
    return lists.traverse_runs(query, run[is_expandable], lists.max_run_length, queries.masked_triples[query])
