// Weighted sums of gathered rows: out[row] = sum over the row's edges of weight * compose(table[neighbor], relation).
#pragma once

#include "core/edge_order.h"

namespace kgfast {

// kHouseholder is v - householder_scale * (v . r) r: a projection if the scale is 1, and a reflection if it is 2.
// The order is that of COMPOSITIONS in kgfast/ops/gather.py.
enum class Compose { kNone, kAdd, kMultiply, kHouseholder };

template <class Body>
static void dispatch_compose(Compose compose, Body body) {
  if (compose == Compose::kNone) return body(Constant<Compose::kNone>{});
  if (compose == Compose::kAdd) return body(Constant<Compose::kAdd>{});
  if (compose == Compose::kMultiply) return body(Constant<Compose::kMultiply>{});
  body(Constant<Compose::kHouseholder>{});
}

struct WeightedEdges {
  EdgeOrder order;
  DType dtype;  // of every `void` array in the structs below
  int64_t heads;
  int64_t width;
  Compose compose;
  float householder_scale;
  const float* relation;  // [relations, heads, width], null with Compose::kNone
  const float* weights;   // [edges, heads], in the order by target
  float* partials;        // scratch, [order.chunks, heads, width]
};

// Every composition is a symmetric map of v, up to kAdd's offset. So the backward pass is the same sum,
// taken over the order by source with the output's gradient as the table.
//
// The backward pass of a max reduction is that sum too, with each edge's gradient masked to the elements whose argmax
// is that edge. `argmax` is then GatherMaxArgs::argmax, and otherwise null.
struct GatherArgs {
  WeightedEdges edges;
  bool backward;
  const void* table;       // [neighbors, heads, width]
  void* out;               // [order.rows, heads, width]; null if the backward pass needs only `grad_weights`
  const void* row_values;  // backward: the values, [order.rows, heads, width]; null if `grad_weights` is null
  float* grad_weights;     // backward: the gradient of `weights`; may be null only without `argmax` or without edges
  const int32_t* argmax;
};

// The gradient of WeightedEdges::relation. `edges.order` is the order by relation.
struct RelationGradArgs {
  WeightedEdges edges;
  const void* grad;   // [targets, heads, width]
  const void* value;  // [sources, heads, width]
  float* out;         // [relations, heads, width]
  const int32_t* argmax;
};

}  // namespace kgfast
