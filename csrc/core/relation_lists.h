// A graph's edges in the layout that the path kernels traverse. The torch version is in
// kgfast/ops/reference/relation_lists.py.
//
// Every backend compiles this code. All functions are static non-members, so that the linker cannot substitute one
// instruction set's copy for another's.
#pragma once

#include <math.h>

#include "core/types.h"

namespace kgfast {

// A run is one entity's edges under one relation. An entity's runs are sorted by relation.
struct RelationLists {
  int64_t entities;
  int64_t relations;                 // the second half are the inverses of the first half
  int64_t max_run_length;            // a longer run is followed only from the query entity
  const int32_t* ptr;                // [entities + 1] into the runs
  const int32_t* relation;           // [runs]
  const int32_t* begin;              // [runs + 1] into the edges
  const int32_t* columns;            // [edges, 3]: relation, neighbour, triple
  const int32_t* expandable_degree;  // [entities]: the number of edges in runs of at most `max_run_length`
};

// The ids of two triples that a query must not use. -1 masks nothing.
struct MaskedTriples {
  int64_t first;
  int64_t second;
};

// Queries of the form (entity, relation, ?).
struct Queries {
  int64_t count;
  const int64_t* entity;                // [count]
  const int64_t* relation;              // [count]
  const MaskedTriples* masked_triples;  // [count]
};

// A worker processes one query at a time, and has its own row of each scratch array.
struct Workers {
  int64_t count;
  int64_t table_size;  // a power of two, greater than the number of entities that a query can visit
  int32_t* table;      // [count, table_size]: the hash table of each worker's SlotMap
};

KGFAST_HOST_DEVICE int32_t get_run_length(const RelationLists& lists, int32_t run) {
  return lists.begin[run + 1] - lists.begin[run];
}

// A branchless std::lower_bound: the index of the first of `count` sorted keys that is at least `search_key`.
template <class Key>
KGFAST_HOST_DEVICE int64_t lower_bound(const Key* keys, int64_t count, int64_t search_key) {
  int64_t first = 0;
  for (; count > 1; count -= count / 2) first += keys[first + count / 2 - 1] < search_key ? count / 2 : 0;
  return first + (count && keys[first] < search_key);
}

// Returns the index of the run of `entity` under `relation`, or -1 if it has no such edge.
KGFAST_HOST_DEVICE int32_t find_run(const RelationLists& lists, int64_t entity, int64_t relation) {
  const int32_t begin = lists.ptr[entity];
  const int32_t end = lists.ptr[entity + 1];
  const int32_t run = begin + static_cast<int32_t>(lower_bound(lists.relation + begin, end - begin, relation));
  return run < end && lists.relation[run] == relation ? run : -1;
}

// Calls body(edge, neighbor) on up to `max_edges` evenly spaced edges of `run`, and skips those of masked triples.
template <class Body>
KGFAST_HOST_DEVICE void for_each_edge(const RelationLists& lists, int32_t run, int64_t max_edges, MaskedTriples masked,
                                      Body body) {
  const int64_t begin = lists.begin[run];
  const int64_t length = get_run_length(lists, run);
  const int64_t count = minimum(length, max_edges);
  for (int64_t index = 0; index < count; ++index) {
    const int64_t edge = begin + (count == length ? index : index * length / count);
    const int32_t triple = lists.columns[3 * edge + 2];
    if (triple != masked.first && triple != masked.second)
      body(static_cast<int32_t>(edge), lists.columns[3 * edge + 1]);
  }
}

// A subset of one entity's edges: up to `max_edges_per_run` from each run in [run_begin, run_end).
struct EdgeSample {
  int32_t run_begin;
  int32_t run_end;
  int64_t max_edges_per_run;
  int64_t edge_count;
};

// Selects up to `max_edges` edges of `entity`. Only the longest runs are subsampled, and all to the same length.
KGFAST_HOST_DEVICE EdgeSample plan_edge_sample(const RelationLists& lists, int64_t entity, int64_t max_edges) {
  // Start with one edge from each of the first `max_edges` runs.
  const int32_t run_begin = lists.ptr[entity];
  const int32_t run_end = static_cast<int32_t>(minimum<int64_t>(lists.ptr[entity + 1], run_begin + max_edges));
  EdgeSample sample = {run_begin, run_end, 1, run_end - run_begin};
  // Binary search for the largest limit per run whose total is at most `max_edges`.
  for (int64_t high = max_edges; sample.max_edges_per_run < high;) {
    const int64_t middle = (sample.max_edges_per_run + high + 1) / 2;
    int64_t edge_count = 0;
    for (int32_t run = run_begin; run < run_end; ++run)
      edge_count += minimum<int64_t>(get_run_length(lists, run), middle);
    if (edge_count > max_edges) {
      high = middle - 1;
    } else {
      sample.max_edges_per_run = middle;
      sample.edge_count = edge_count;
    }
  }
  return sample;
}

// Maps the entities that one query visits to consecutive indices (slots), so that its memory is independent of the
// graph's size.
struct SlotMap {
  int32_t* table;   // a hash table with linear probing; each bucket is a slot, or -1
  uint32_t mask;    // the table's size - 1
  int32_t* entity;  // of each slot
  int32_t count;    // of slots in use
};

// Clears the hash table of `worker`, and returns an empty map that stores each slot's entity in `slot_entity`.
KGFAST_HOST_DEVICE SlotMap create_slot_map(const Workers& workers, int64_t worker, int32_t* slot_entity) {
  const int64_t table_size = workers.table_size;
  int32_t* table = workers.table + worker * table_size;
  for (int64_t bucket = 0; bucket < table_size; ++bucket) table[bucket] = -1;
  return {table, static_cast<uint32_t>(workers.table_size - 1), slot_entity, 0};
}

// Returns the slot of `entity`. If it has none, assigns the next free slot and calls on_insert(slot).
template <class OnInsert>
KGFAST_HOST_DEVICE int32_t find_or_insert_slot(SlotMap& slots, int32_t entity, OnInsert on_insert) {
  // An odd multiplier permutes the buckets, so there are no collisions in a graph that is smaller than the table.
  uint32_t bucket = static_cast<uint32_t>(entity) * 2654435761u & slots.mask;
  for (; slots.table[bucket] >= 0; bucket = (bucket + 1) & slots.mask)
    if (slots.entity[slots.table[bucket]] == entity) return slots.table[bucket];
  const int32_t slot = slots.count;
  slots.table[bucket] = slot;
  slots.entity[slot] = entity;
  on_insert(slots.count);
  return slots.count++;
}

}  // namespace kgfast
