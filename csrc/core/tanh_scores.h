// LAN's attention scores, on a CPU: attention . tanh(query[target] + key[source] + weight * relation[type]).
#pragma once

#include "core/edge_order.h"

namespace kgfast {

struct TanhTerms {
  EdgeOrder by_target;  // arrays for the edges follow this order
  int64_t sources;
  int64_t relations;
  int64_t width;
  const float* query;      // [targets, width]
  const float* key;        // [sources, width]
  const float* attention;  // [width]
  const float* relation;   // [relations, width], or null
  const float* weight;     // [edges]; null if `relation` is null
};

struct TanhScoresArgs {
  TanhTerms terms;
  float* scores;  // [edges]
};

// Each gradient has its term's shape. The kernel accumulates into `grad_key` and `grad_relation`.
struct TanhGradsArgs {
  TanhTerms terms;
  const float* grad;  // [edges]
  float* grad_query;
  float* grad_key;
  float* grad_attention;
  float* grad_relation;
  float* grad_weight;  // [channel blocks, edges]: one partial sum for each block of kChannelsPerBlock channels
};

constexpr int kChannelsPerBlock = 32;

}  // namespace kgfast
