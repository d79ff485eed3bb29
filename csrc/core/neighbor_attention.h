// Attention weights, one scalar for each edge and head, and their gradients. gather.h has the weighted sum of the
// values.
#pragma once

#include "core/edge_order.h"
#include "core/hub_chunks.h"
#include "core/random.h"

namespace kgfast {

struct AttentionScores {
  EdgeOrder by_target;
  int64_t heads;
  const float* query;  // [targets, heads]
  const float* key;    // [sources, heads]
  const float* edge;   // [edges, heads] in the input edge order, or null
  float negative_slope;
  float* partials;  // CUDA: scratch of get_hub_partial_count() floats
};

// `softmax`, `weights` and `grad_weights` below are [edges, heads], in the order by target.
struct AttentionWeightsArgs {
  AttentionScores scores;
  const float* edge_bias;  // [edges, heads] in the input edge order, or null
  Dropout dropout;
  float* softmax;
  float* weights;  // the softmax after dropout; with no dropout, only scratch
};

struct AttentionScoreGradArgs {
  AttentionScores scores;
  EdgeOrder by_source;
  const float* softmax;
  const float* weights;  // the same array as `softmax` with no dropout
  float* grad_weights;   // in: the gradient of `weights`; then scratch
  float* grad_query;
  float* grad_key;         // or null
  float* grad_edge_score;  // or null
  float* grad_edge_bias;   // or null
};

// The offset, in an [edges, heads] array in the input edge order, of the edge at `position` in the order by target.
KGFAST_HOST_DEVICE int64_t get_input_offset(const AttentionScores& scores, int64_t position, int64_t head) {
  return scores.by_target.edge[position] * scores.heads + head;
}

// query[row] + key[source] + the edge's own score, before LeakyReLU, for the edge at `position` in the order by target.
KGFAST_HOST_DEVICE float compute_raw_score(const AttentionScores& scores, int64_t row, int64_t position, int64_t head) {
  const float sum =
      scores.query[row * scores.heads + head] + scores.key[scores.by_target.neighbor[position] * scores.heads + head];
  return scores.edge ? sum + scores.edge[get_input_offset(scores, position, head)] : sum;
}

// The derivative of LeakyReLU at `raw`. LeakyReLU(raw) is `raw` times this slope.
KGFAST_HOST_DEVICE float get_leaky_relu_slope(const AttentionScores& scores, float raw) {
#ifdef __CUDA_ARCH__
  return raw > 0.0f ? 1.0f : scores.negative_slope;
#else
  // A table lookup, because the conditional compiles to a branch, and the sign is unpredictable.
  const float slopes[2] = {scores.negative_slope, 1.0f};
  return slopes[raw > 0.0f];
#endif
}

KGFAST_HOST_DEVICE float compute_attention_logit(const AttentionWeightsArgs& args, int64_t row, int64_t position,
                                                 int64_t head) {
  const float raw = compute_raw_score(args.scores, row, position, head);
  const float logit = raw * get_leaky_relu_slope(args.scores, raw);
  return args.edge_bias ? logit + args.edge_bias[get_input_offset(args.scores, position, head)] : logit;
}

// Backpropagates one edge's gradient from its weight to its raw score, stores it in `grad_weights`, and returns it.
// `weighted_grad_sum` is the row's sum of weights * grad_weights.
KGFAST_HOST_DEVICE float store_score_grad(const AttentionScoreGradArgs& args, int64_t row, int64_t position,
                                          int64_t head, float weighted_grad_sum) {
  const AttentionScores& scores = args.scores;
  const int64_t offset = position * scores.heads + head;
  const float grad_logit = args.weights[offset] * args.grad_weights[offset] - args.softmax[offset] * weighted_grad_sum;
  const float grad_raw = grad_logit * get_leaky_relu_slope(scores, compute_raw_score(scores, row, position, head));
  if (args.grad_edge_bias) args.grad_edge_bias[get_input_offset(scores, position, head)] = grad_logit;
  if (args.grad_edge_score) args.grad_edge_score[get_input_offset(scores, position, head)] = grad_raw;
  args.grad_weights[offset] = grad_raw;
  return grad_raw;
}

}  // namespace kgfast
