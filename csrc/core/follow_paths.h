// All layers of the path model for one query: pruning the frontier, expanding it, and message passing.
// kgfast/ops/reference/follow_paths.py has the equations.
#pragma once

#include <string.h>

#include "core/rule_evidence.h"

#ifdef __CUDACC__
#define KGFAST_ON_DEVICE static __device__ __forceinline__
#else
#define KGFAST_ON_DEVICE static inline
#endif

namespace kgfast {

constexpr int kPathWidth = 32;
constexpr int kEntityFeatureCount = 8;

// Each array has a last dimension of kPathWidth after the shape in its comment.
struct PathWeights {
  int64_t layers;
  const float* input_projection;      // [kEntityFeatureCount + kEvidenceFeatureCount]
  const float* prior;                 // []
  const float* gate;                  // []
  const float* out;                   // []
  const float* hidden;                // [kPathWidth]
  const float* mix;                   // [layers, 2 * kPathWidth]
  const float* bias;                  // [layers]
  const float* norm_scale;            // [layers]
  const float* norm_shift;            // [layers]
  const float* length_normalization;  // [layers]: 0 leaves a message unchanged, and 1 divides it by sqrt(run length)
};

// The lists in a worker's scratch. A node is an entity that has received a message, or the query entity. A target is a
// node that receives a message in the current layer.
enum PathIntList {
  kSlotEntity,     // slot -> entity
  kSlotNode,       // slot -> node, or -1
  kNodeSlot,       // node -> slot
  kNodeDegree,     // node -> RelationLists::expandable_degree
  kNodeTarget,     // node -> target, or -1
  kMessageSource,  // message -> node
  kMessageTarget,  // message -> target
  kTargetNode,     // target -> node
  kIntListCount
};
enum PathFloatList { kNodePrior, kNodeGate, kNodeDegreePenalty, kFloatListCount };

struct FollowPathsArgs {
  RelationLists lists;
  Queries queries;
  Workers workers;
  PathWeights weights;
  const int64_t* query_relation_index;  // [queries]: the index into the first dimension of the next three arrays
  const float* entity_features;         // [query relations, entities, kEntityFeatureCount]
  const float* relation_vectors;        // [query relations, relations, layers, kPathWidth]
  const float* biases;  // [query relations, 2, kPathWidth]: of the initial state, and of the last hidden layer

  // The outputs of the same names in RuleEvidenceArgs.
  int64_t evidence_capacity;
  const int32_t* evidence_count;
  const int32_t* evidence_entity;
  const float* evidence_values;

  int64_t max_edges;     // in one layer
  int64_t max_nodes;     // in all layers together
  int64_t list_stride;   // at least the number of slots, and at least `max_edges`
  int32_t* int_scratch;  // [workers, kIntListCount * list_stride + 4]
  float* float_scratch;  // [workers, kFloatListCount, max_nodes]
  float* row_scratch;    // [workers, max_nodes + 2 * max_edges, kPathWidth]
  int64_t* heap;         // [workers, max_edges + 1]
  int32_t* steps;        // [queries, layers, max_edges, 2]: the run and the edge of each message, padded with -1
  float* scores;         // [queries, entities]; written only for nodes and for entities that have evidence
};

// Grows like sqrt(evidence) near 0, and saturates at sqrt(32).
KGFAST_HOST_DEVICE float compress_evidence(float evidence) { return sqrtf(evidence / (1.0f + evidence * (1.0f / 32))); }

// Returns a key that sorts by `priority`. Of two equal priorities, the lower `entity` has the larger key.
KGFAST_HOST_DEVICE int64_t pack_heap_key(float priority, int32_t entity) {
  int32_t bits;
  memcpy(&bits, &priority, sizeof bits);
  // Inverting the magnitude bits of a negative float makes integer order match floating-point order.
  return int64_t{bits < 0 ? bits ^ INT32_MAX : bits} * (int64_t{1} << 32) + (INT32_MAX - entity);
}

KGFAST_HOST_DEVICE int32_t unpack_entity(int64_t key) { return INT32_MAX - static_cast<int32_t>(key & INT32_MAX); }

// Inserts `key` into a binary min-heap, starting from the free leaf at `index`.
KGFAST_HOST_DEVICE void sift_up(int64_t* heap, int32_t index, int64_t key) {
  for (; index > 0 && heap[(index - 1) / 2] > key; index = (index - 1) / 2) heap[index] = heap[(index - 1) / 2];
  heap[index] = key;
}

// Removes the smallest key from a min-heap of `new_size + 1` keys.
KGFAST_HOST_DEVICE void pop_min(int64_t* heap, int32_t new_size) {
  // Promote the smaller child at each level, and then insert the last key at the leaf that this frees.
  int32_t index = 0;
  for (int32_t child; (child = 2 * index + 1) < new_size; index = child) {
    child += child + 1 < new_size && heap[child + 1] < heap[child];
    heap[index] = heap[child];
  }
  sift_up(heap, index, heap[new_size]);
}

// Writes row `query` of `args.steps` and `args.scores`, with the scratch rows of `worker`.
//
// `Executor` is the threads that process one query: one thread on a CPU, and a warp on a GPU. Its type `Row` has
// kPathWidth floats, of which each thread loads and stores only its own channels. Only the leader traverses the graph.
template <class Executor>
KGFAST_ON_DEVICE void follow_query_paths(const FollowPathsArgs& args, int64_t query, int64_t worker) {
  using Row = typename Executor::Row;
  constexpr int64_t kWidth = kPathWidth;
  const RelationLists lists = args.lists;
  const PathWeights weights = args.weights;
  const int64_t relation_index = args.query_relation_index[query];
  const int64_t max_edges = args.max_edges;
  const MaskedTriples masked = args.queries.masked_triples[query];
  const int32_t query_entity = static_cast<int32_t>(args.queries.entity[query]);
  const int32_t evidence_count = args.evidence_count[query];
  const float* entity_features = args.entity_features + relation_index * lists.entities * kEntityFeatureCount;
  const float* biases = args.biases + relation_index * 2 * kWidth;
  const float* evidence = args.evidence_values + query * args.evidence_capacity * kEvidenceFeatureCount;

  // This worker's scratch.
  int32_t* int_scratch = args.int_scratch + worker * (kIntListCount * args.list_stride + 4);
  const auto get_list = [&](PathIntList list) { return int_scratch + list * args.list_stride; };
  int32_t* slot_entity = get_list(kSlotEntity);
  int32_t* slot_node = get_list(kSlotNode);
  int32_t* node_slot = get_list(kNodeSlot);
  int32_t* node_degree = get_list(kNodeDegree);
  int32_t* node_target = get_list(kNodeTarget);
  int32_t* target_node = get_list(kTargetNode);
  int32_t* message_source = get_list(kMessageSource);
  int32_t* message_target = get_list(kMessageTarget);
  int32_t* broadcast_counts = get_list(kIntListCount);  // from the leader to the other threads
  float* float_scratch = args.float_scratch + worker * kFloatListCount * args.max_nodes;
  float* prior = float_scratch + kNodePrior * args.max_nodes;
  float* gate = float_scratch + kNodeGate * args.max_nodes;
  float* degree_penalty = float_scratch + kNodeDegreePenalty * args.max_nodes;
  float* states = args.row_scratch + worker * (args.max_nodes + 2 * max_edges) * kWidth;  // [nodes, kWidth]
  float* message_sums = states + args.max_nodes * kWidth;                                 // [targets, kWidth]
  float* updates = message_sums + max_edges * kWidth;                                     // [targets, kWidth]
  int64_t* heap = args.heap + worker * (max_edges + 1);

  SlotMap slots = {};
  int32_t node_count = 0;
  int32_t initialized_count = 0;
  int32_t message_count = 0;
  int32_t target_count = 0;
  const auto get_slot = [&](int32_t entity) {
    return find_or_insert_slot(slots, entity, [&](int32_t new_slot) { slot_node[new_slot] = -1; });
  };
  const auto find_or_add_node = [&](int32_t entity) {
    const int32_t slot = get_slot(entity);
    if (slot_node[slot] < 0) {
      node_slot[node_count] = slot;
      node_target[node_count] = -1;
      node_degree[node_count] = lists.expandable_degree[entity];
      degree_penalty[node_count] = 0.25f * logf(static_cast<float>(lists.expandable_degree[entity]));
      slot_node[slot] = node_count++;
    }
    return slot_node[slot];
  };
  const auto compute_initial_state = [&](int32_t slot) {
    Row state = Executor::load(biases) +
                Executor::template multiply_matrix<kEntityFeatureCount>(
                    entity_features + int64_t{slot_entity[slot]} * kEntityFeatureCount, weights.input_projection);
    if (slot < evidence_count)
      state = state + Executor::template multiply_compressed<kEvidenceFeatureCount>(
                          evidence + int64_t{slot} * kEvidenceFeatureCount,
                          weights.input_projection + kEntityFeatureCount * kWidth);
    return Executor::relu(state);
  };

  // The entities that have evidence get the first slots, so a slot is also an index into `evidence`. Node 0 is the
  // query entity.
  Executor::sync();  // other threads may still be reading the previous query's scratch
  if (Executor::is_leader()) {
    slots = create_slot_map(args.workers, worker, slot_entity);
    for (int32_t slot = 0; slot < evidence_count; ++slot)
      get_slot(args.evidence_entity[query * args.evidence_capacity + slot]);
    find_or_add_node(query_entity);
  }

  for (int64_t layer = 0; layer < weights.layers; ++layer) {
    // 1. List this layer's messages, grouped by source node and then by run.
    int32_t* steps = args.steps + (query * weights.layers + layer) * max_edges * 2;
    if (Executor::is_leader()) {
      target_count = 0;
      message_count = 0;
      const auto expand_run = [&](int32_t node, int32_t run, int64_t max_run_edges) {
        for_each_edge(lists, run, max_run_edges, masked, [&](int32_t edge, int32_t neighbor) {
          const int32_t neighbor_node = find_or_add_node(neighbor);
          if (node_target[neighbor_node] < 0) {
            node_target[neighbor_node] = target_count;
            target_node[target_count++] = neighbor_node;
          }
          steps[2 * message_count] = run;
          steps[2 * message_count + 1] = edge;
          message_source[message_count] = node;
          message_target[message_count++] = node_target[neighbor_node];
        });
      };
      if (layer == 0) {
        const EdgeSample sample = plan_edge_sample(lists, query_entity, max_edges);
        for (int32_t run = sample.run_begin; run < sample.run_end; ++run) expand_run(0, run, sample.max_edges_per_run);
      } else {
        // The min-heap holds the nodes of highest priority whose degrees sum to at most `max_edges`. A node with a
        // lower key than an evicted node is never inserted.
        int32_t heap_size = 0;
        int64_t degree_sum = 0;
        int64_t evicted_key = INT64_MIN;
        for (int32_t node = 0; node < node_count; ++node) {
          const int64_t key = pack_heap_key(gate[node] - degree_penalty[node], slot_entity[node_slot[node]]);
          if (key < evicted_key || node_degree[node] == 0 || 2 * node_degree[node] > max_edges) continue;
          sift_up(heap, heap_size++, key);
          degree_sum += node_degree[node];
          while (degree_sum > max_edges) {
            evicted_key = heap[0];
            degree_sum -= lists.expandable_degree[unpack_entity(evicted_key)];
            pop_min(heap, --heap_size);
          }
        }
        for (int32_t index = 0; index < heap_size; ++index) {
          const int32_t entity = unpack_entity(heap[index]);
          const int32_t node = find_or_add_node(entity);
          for (int32_t run = lists.ptr[entity]; run < lists.ptr[entity + 1]; ++run)
            if (get_run_length(lists, run) <= lists.max_run_length) expand_run(node, run, lists.max_run_length);
        }
      }
      for (int32_t target = 0; target < target_count; ++target) node_target[target_node[target]] = -1;
      for (int64_t index = 2 * message_count; index < 2 * max_edges; ++index) steps[index] = -1;
      broadcast_counts[0] = node_count;
      broadcast_counts[1] = message_count;
      broadcast_counts[2] = target_count;
    }
    Executor::sync();
    node_count = broadcast_counts[0];
    message_count = broadcast_counts[1];
    target_count = broadcast_counts[2];

    // 2. Initialize the new nodes. All but node 0 are targets, so step 5 computes their gates.
    for (; initialized_count < node_count; ++initialized_count) {
      const Row state = compute_initial_state(node_slot[initialized_count]);
      Executor::store(states + initialized_count * kWidth, state);
      Executor::store_scalar(prior + initialized_count, Executor::reduce_sum(state * Executor::load(weights.prior)));
      if (initialized_count == 0)
        Executor::store_scalar(gate, Executor::reduce_sum(state * Executor::load(weights.gate)));
    }
    Executor::sync();

    // 3. Sum each target's messages. All edges of a run carry the same message.
    const int64_t layer_offset = layer * kWidth;
    const float* relation_vectors =
        args.relation_vectors + relation_index * lists.relations * weights.layers * kWidth + layer_offset;
    for (int32_t target = 0; target < target_count; ++target) Executor::store(message_sums + target * kWidth, Row{});
    for (int32_t index = 0; index < message_count;) {
      const int32_t node = message_source[index];
      const Row gated_state = Executor::load(states + node * kWidth) * (1.0f / (1.0f + expf(-2.0f - gate[node])));
      while (index < message_count && message_source[index] == node) {
        const int32_t run = steps[2 * index];
        Row message = gated_state * Executor::load(relation_vectors + lists.relation[run] * weights.layers * kWidth);
        const float length_correction = 1.0f / sqrtf(static_cast<float>(get_run_length(lists, run))) - 1.0f;
        message = message + message * Executor::load(weights.length_normalization + layer_offset) * length_correction;
        for (; index < message_count && steps[2 * index] == run; ++index)
          Executor::store(message_sums + message_target[index] * kWidth,
                          Executor::load(message_sums + message_target[index] * kWidth) + message);
      }
    }
    Executor::sync();

    // 4. Apply the linear layer to the concatenation of each target's state and message sum.
    const float* mix = weights.mix + 2 * kWidth * layer_offset;
    for (int32_t target = 0; target < target_count; ++target)
      Executor::store(
          updates + target * kWidth,
          Executor::template multiply_matrix<kPathWidth>(states + target_node[target] * kWidth, mix) +
              Executor::template multiply_matrix<kPathWidth>(message_sums + target * kWidth, mix + kWidth * kWidth) +
              Executor::load(weights.bias + layer_offset));
    Executor::sync();

    // 5. Apply layer normalization and ReLU, add the result to the state, and recompute the gate.
    for (int32_t target = 0; target < target_count; ++target) {
      Row update = Executor::load(updates + target * kWidth);
      update = update + Executor::reduce_sum(update) * (-1.0f / kWidth);
      update = update * (1.0f / sqrtf(Executor::reduce_sum(update * update) * (1.0f / kWidth) + 1e-5f));
      update = update * Executor::load(weights.norm_scale + layer_offset) +
               Executor::load(weights.norm_shift + layer_offset);
      const Row state = Executor::load(states + target_node[target] * kWidth) + Executor::relu(update);
      Executor::store(states + target_node[target] * kWidth, state);
      Executor::store_scalar(gate + target_node[target], Executor::reduce_sum(state * Executor::load(weights.gate)));
    }
    Executor::sync();
  }

  // An entity that has evidence but is not a node scores its prior. A node adds the output of an MLP on its final
  // state.
  float* scores = args.scores + query * lists.entities;
  for (int32_t slot = 0; slot < evidence_count; ++slot)
    if (slot_node[slot] < 0)
      Executor::store_scalar(scores + slot_entity[slot],
                             Executor::reduce_sum(compute_initial_state(slot) * Executor::load(weights.prior)));
  for (int32_t node = 0; node < node_count; ++node) {
    const Row hidden = Executor::template multiply_matrix<kPathWidth>(states + node * kWidth, weights.hidden) +
                       Executor::load(biases + kWidth);
    Executor::store_scalar(scores + slot_entity[node_slot[node]],
                           prior[node] + Executor::reduce_sum(Executor::relu(hidden) * Executor::load(weights.out)));
  }
}

}  // namespace kgfast
