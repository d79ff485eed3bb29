// One score for each edge and head, from the feature rows of the edge's two endpoints.
#pragma once

#include "core/gather.h"

namespace kgfast {

// `edges.weights` and `scores` are [edges, heads], indexed by `edges.order.edge`.
struct EdgeEndpoints {
  WeightedEdges edges;
  const void* row_values;  // [order.rows, heads, width]
  const void* table;       // [neighbors, heads, width]
  float negative_slope;
};

// row_values[row] . table[neighbor], or with `attention`, GATv2's score:
// attention . LeakyReLU(row_values[row] + table[neighbor]).
struct EdgeScoresArgs {
  EdgeEndpoints endpoints;
  const float* attention;  // [heads, width], or null
  float* scores;
};

// out[row] = sum over the row's edges of weight * LeakyReLU'(row_values[row] + table[neighbor]). Every gradient of
// GATv2's score follows from this sum over the orders by target and by source. The gradients of a dot product need only
// `gather`.
struct GatherSlopesArgs {
  EdgeEndpoints endpoints;
  float* out;  // [order.rows, heads, width]
};

}  // namespace kgfast
