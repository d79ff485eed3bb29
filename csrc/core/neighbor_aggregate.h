// The permutation of edge weights, and the element-wise max reduction of gathered rows.
// gather.h has the sum and mean reductions, and the backward pass of the max reduction.
#pragma once

#include "core/gather.h"

namespace kgfast {

// Permutes weights from the input edge order to the order by target. With `backward`, applies the inverse permutation.
struct PermuteEdgeWeightsArgs {
  EdgeOrder by_target;
  int64_t heads;
  bool backward;
  bool mean;             // also divides by the target's number of edges
  const float* weights;  // [edges, heads]; null means all ones
  float* out;            // [edges, heads]
};

// Writes `scale` times the weight of one head of the edge at `position` in the order by target.
KGFAST_HOST_DEVICE void permute_weight(const PermuteEdgeWeightsArgs& args, int64_t position, int64_t head,
                                       float scale) {
  const int64_t sorted_offset = position * args.heads + head;
  const int64_t input_offset = args.by_target.edge[position] * args.heads + head;
  args.out[args.backward ? input_offset : sorted_offset] =
      args.weights ? scale * args.weights[args.backward ? sorted_offset : input_offset] : scale;
}

// The argmax of a row that has no edges.
constexpr int32_t kNoArgmax = -1;

// Over the order by target: out[row] = max over the row's edges of weight * compose(value[neighbor], relation).
struct GatherMaxArgs {
  WeightedEdges edges;
  const void* value;        // [sources, heads, width]
  void* out;                // [order.rows, heads, width]
  int32_t* argmax;          // like `out`: the position of the edge that gave each element
  int32_t* partial_argmax;  // scratch, like `edges.partials`
};

// Whether `candidate` replaces the running maximum: it is larger, or it is the first NaN. For floats and SIMD vectors.
template <class Floats>
KGFAST_HOST_DEVICE auto is_new_max(Floats candidate, Floats running_max) {
  return (running_max == running_max) & ((candidate <= running_max) == 0);
}

}  // namespace kgfast
