#pragma once

#include "core/hub_chunks.h"

namespace kgfast {

struct SegmentSoftmaxArgs {
  DType dtype;
  int64_t segments;
  int64_t edges;
  int64_t heads;
  const int64_t* ptr;  // [segments + 1]
  const void* input;   // [edges, heads]: the scores, or in the backward pass their softmax
  const void* grad;    // [edges, heads] in the backward pass, else null
  void* out;           // [edges, heads]
  float* partials;     // CUDA: scratch of get_hub_partial_count() floats
};

}  // namespace kgfast
