// Index operations and the optimizer step of a mini-batch, which need no SIMD and are compiled once. kgfast/_batches.py
// describes most of them, and has the reference implementations for other devices. Unlike the kernels, they check the
// range of every index that they dereference.
#pragma once

#include "core/types.h"

namespace kgfast::host {

struct SampleListsArgs {
  int64_t lists;
  int64_t selected_count;
  int64_t max_samples;
  const int32_t* ptr;            // [lists + 1]
  const int64_t* list_ids;       // [selected_count]
  const int64_t* random_values;  // [selected_count]
  int64_t* row;                  // [selected_count * max_samples]
  int64_t* item;                 // [selected_count * max_samples]
};

struct CompactIdsArgs {
  int64_t count;
  const int64_t* ids;      // [count]
  int64_t* unique_ids;     // [count]
  int64_t* inverse_index;  // [count]: the index of each id in `unique_ids`
};

struct SortByKeyArgs {
  int64_t count;
  int64_t groups;
  const int32_t* key;  // [count]
  int32_t* ptr;        // [groups + 1]
  int32_t* order;      // [count]
};

// The lists of Adjacency in kgfast/data/edges.py, which has the reference implementation.
struct ListEdgesArgs {
  int64_t count;
  int64_t entities;
  int64_t relations;
  const int64_t* triples;  // [count, 3]
  const int32_t* order;    // [count]: the triples by relation
  int32_t* ptr;            // [entities + 1]
  int32_t* columns;        // [2 * count, 3]
};

struct UpdateRowsArgs {
  int64_t table_rows;
  int64_t width;
  int64_t row_count;
  int64_t gradient_count;
  const int64_t* rows;    // [row_count], distinct
  const int32_t* ptr;     // [row_count + 1] into `order`
  const int32_t* order;   // [gradient_count]: each row's gradients
  const float* gradient;  // [gradient_count, width]
  float* table;           // [table_rows, width]
  float* moments;         // [table_rows, 2]: the decaying sums of a row's mean squared gradient, and of ones
  float learning_rate;
  float weight_decay_factor;
  float moment_decay;
  float epsilon;
};

// For each relation of each target, the maximum confidence of a rule whose head is that relation and whose body is
// another relation of the same target. kgfast/nn/logic_rules.py has the reference implementation.
struct MaxConfidenceArgs {
  int64_t count;
  int64_t rules;
  int64_t relations;
  const int64_t* target;    // [count], sorted
  const int64_t* relation;  // [count], distinct within a target
  const int64_t* key;       // [rules], sorted: head * relations + body
  const float* confidence;  // for each key
  float* max_confidence;    // [count]
};

// Each function returns the number of items that it wrote.
int64_t sample_lists(const SampleListsArgs&, const Context&);
int64_t compact_ids(const CompactIdsArgs&, const Context&);
int64_t sort_by_key(const SortByKeyArgs&, const Context&);
int64_t list_edges(const ListEdgesArgs&, const Context&);
int64_t update_rows(const UpdateRowsArgs&, const Context&);
int64_t find_max_confidence(const MaxConfidenceArgs&, const Context&);

}  // namespace kgfast::host
