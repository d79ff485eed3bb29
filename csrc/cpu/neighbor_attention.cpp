#include "core/neighbor_attention.h"

#include "cpu/parallel.h"
#include "cpu/softmax.h"

namespace kgfast::KGFAST_ISA {

// The number of edges between the prefetch of a neighbour's scores and their use.
constexpr int64_t kScorePrefetchDistance = 24;

template <int kCount>
struct FloatVector {
  typedef float Type __attribute__((vector_size(sizeof(float) * kCount)));
};

template <>
struct FloatVector<1> {
  using Type = float;
};

// kCount adjacent heads of a [rows, heads] array, from `first_head` on, which are processed as one vector.
template <int kCount>
struct HeadGroup {
  static constexpr int kHeads = kCount;
  using Floats = typename FloatVector<kCount>::Type;
  int64_t heads;
  int64_t first_head;

  KGFAST_ALWAYS_INLINE Floats load(const float* array, int64_t row) const {
    return load_raw<Floats>(array + row * heads + first_head);
  }
  KGFAST_ALWAYS_INLINE void store(float* array, int64_t row, Floats floats) const {
    __builtin_memcpy(array + row * heads + first_head, &floats, sizeof floats);
  }

  KGFAST_ALWAYS_INLINE Floats compute_raw_scores(const AttentionScores& scores, int64_t row, int64_t position) const {
    const EdgeOrder& order = scores.by_target;
    if (kCount > 1)
      __builtin_prefetch(scores.key +
                         order.neighbor[minimum(position + kScorePrefetchDistance, order.edges - 1)] * heads);
    const Floats sum = load(scores.query, row) + load(scores.key, order.neighbor[position]);
    return scores.edge ? sum + load(scores.edge, order.edge[position]) : sum;
  }

  KGFAST_INLINE Floats get_slopes(const AttentionScores& scores, Floats raw) {
    if constexpr (kCount == 1) {
      return get_leaky_relu_slope(scores, raw);
    } else {
      return raw > 0.0f ? 1.0f - Floats{} : scores.negative_slope - Floats{};
    }
  }
};

// Calls body(group, row, begin, end). Callers capture their arguments by value, so that stores cannot alias them.
template <class Body>
KGFAST_INLINE void for_each_row_and_group(const int32_t* ptr, int64_t first, int64_t last, int64_t heads, Body body) {
  const auto visit_rows = [&](auto group) KGFAST_ALWAYS_INLINE {
    for (int64_t row = first; row < last; ++row)
      for (group.first_head = 0; group.first_head < group.heads; group.first_head += group.kHeads)
        body(group, row, int64_t{ptr[row]}, int64_t{ptr[row + 1]});
  };
  if (heads == 1)
    return visit_rows(HeadGroup<1>{1, 0});  // with a constant, the loop over heads and its strides fold away
  if (heads % 8 == 0) return visit_rows(HeadGroup<8>{heads, 0});
  if (heads % 4 == 0) return visit_rows(HeadGroup<4>{heads, 0});
  visit_rows(HeadGroup<1>{heads, 0});
}

// Writes `softmax` and `weights` for rows [first, last), a block from for_each_block. The logits of a row that is
// larger than a block are kept in `weights`.
static void compute_block_weights(const AttentionWeightsArgs& args, int64_t first, int64_t last) {
  const int32_t* ptr = args.scores.by_target.ptr;
  const int64_t heads = args.scores.heads;
  const int64_t block_begin = ptr[first];
  const int64_t block_end = ptr[last];
  float stack_logits[kBlockElements];
  float* logits =
      (block_end - block_begin) * heads <= kBlockElements ? stack_logits : args.weights + block_begin * heads;
  for_each_row_and_group(
      ptr, first, last, heads, [=](auto group, int64_t row, int64_t begin, int64_t end) KGFAST_ALWAYS_INLINE {
        for (int64_t position = begin; position < end; ++position) {
          const auto raw = group.compute_raw_scores(args.scores, row, position);
          const auto logit = raw * group.get_slopes(args.scores, raw);
          group.store(
              logits, position - block_begin,
              args.edge_bias ? logit + group.load(args.edge_bias, args.scores.by_target.edge[position]) : logit);
        }
      });
  compute_block_softmax(logits, args.softmax + block_begin * heads, ptr, first, last, heads);
  const Dropout dropout = args.dropout;  // a copy that stores cannot alias
  if (!dropout.seed) return;
  for (int64_t position = block_begin; position < block_end; ++position)
    for (int64_t head = 0; head < heads; ++head)
      args.weights[position * heads + head] =
          args.softmax[position * heads + head] *
          get_dropout_factor(dropout, get_input_offset(args.scores, position, head));
}

void compute_attention_weights(const AttentionWeightsArgs& args, const Context& context) {
  const int32_t* ptr = args.scores.by_target.ptr;
  const int64_t heads = args.scores.heads;
  parallel_for_rows(context, ptr, args.scores.by_target.rows, 8 * heads, [&](int64_t first, int64_t last) {
    for_each_block(ptr, first, last, heads, [&](int64_t low, int64_t high) { compute_block_weights(args, low, high); });
  });
}

void compute_attention_score_grad(const AttentionScoreGradArgs& args, const Context& context) {
  const EdgeOrder targets = args.scores.by_target;
  const EdgeOrder sources = args.by_source;
  const int64_t heads = args.scores.heads;
  parallel_for_rows(context, targets.ptr, targets.rows, 8 * heads, [&](int64_t first, int64_t last) {
    for_each_row_and_group(
        targets.ptr, first, last, heads, [=](auto group, int64_t row, int64_t begin, int64_t end) KGFAST_ALWAYS_INLINE {
          const auto get_weighted_grad = [&](int64_t position) KGFAST_ALWAYS_INLINE {
            return group.load(args.weights, position) * group.load(args.grad_weights, position);
          };
          const auto weighted_grad_sum = sum_terms(begin, end, get_weighted_grad);
          const auto grad_sum = sum_terms(begin, end, [&](int64_t position) KGFAST_ALWAYS_INLINE {
            const auto grad_logit =
                get_weighted_grad(position) - group.load(args.softmax, position) * weighted_grad_sum;
            const auto grad_raw =
                grad_logit * group.get_slopes(args.scores, group.compute_raw_scores(args.scores, row, position));
            if (args.grad_edge_bias) group.store(args.grad_edge_bias, targets.edge[position], grad_logit);
            if (args.grad_edge_score) group.store(args.grad_edge_score, targets.edge[position], grad_raw);
            group.store(args.grad_weights, position, grad_raw);
            return grad_raw;
          });
          group.store(args.grad_query, row, grad_sum);
        });
  });
  if (!args.grad_key) return;
  parallel_for_rows(context, sources.ptr, sources.rows, 4 * heads, [&](int64_t first, int64_t last) {
    for_each_row_and_group(
        sources.ptr, first, last, heads, [=](auto group, int64_t row, int64_t begin, int64_t end) KGFAST_ALWAYS_INLINE {
          const auto grad_sum = sum_terms(begin, end, [&](int64_t position) KGFAST_ALWAYS_INLINE {
            if (group.kHeads > 1)
              __builtin_prefetch(args.grad_weights +
                                 sources.edge[minimum(position + kScorePrefetchDistance, sources.edges - 1)] *
                                     group.heads);
            return group.load(args.grad_weights, sources.edge[position]);
          });
          group.store(args.grad_key, row, grad_sum);
        });
  });
}

}  // namespace kgfast::KGFAST_ISA
