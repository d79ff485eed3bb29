#include "core/neighbor_attention.h"
#include "cuda/segments.cuh"

namespace kgfast::cuda {

KGFAST_KERNEL(4) void attention_weights_kernel(AttentionWeightsArgs args, SegmentPlan plan) {
  for_each_slice(plan, args.scores.by_target.ptr, [&](ThreadSlice& slice) {
    const auto get_offset = [&](int64_t position) { return position * args.scores.heads + slice.head; };
    // Computing a logit needs a gather, so the first pass caches it in `softmax` for the other two.
    compute_softmax(
        slice,
        [&](int64_t position) {
          const float logit = compute_attention_logit(args, slice.segment, position, slice.head);
          args.softmax[get_offset(position)] = logit;
          return logit;
        },
        [&](int64_t position) { return args.softmax[get_offset(position)]; },
        [&](int64_t position, float weight) {
          args.softmax[get_offset(position)] = weight;
          if (!args.dropout.seed) return;
          args.weights[get_offset(position)] =
              weight * get_dropout_factor(args.dropout, get_input_offset(args.scores, position, slice.head));
        });
  });
}

KGFAST_KERNEL(4) void query_grad_kernel(AttentionScoreGradArgs args, SegmentPlan plan) {
  const int64_t heads = args.scores.heads;
  for_each_slice(plan, args.scores.by_target.ptr, [&](ThreadSlice& slice) {
    const float weighted_grad_sum = slice.reduce_sum([&](int64_t position) {
      return args.weights[position * heads + slice.head] * args.grad_weights[position * heads + slice.head];
    });
    const float grad_sum = slice.reduce_sum([&](int64_t position) {
      return store_score_grad(args, slice.segment, position, slice.head, weighted_grad_sum);
    });
    if (slice.is_leader) args.grad_query[slice.segment * heads + slice.head] = grad_sum;
  });
}

KGFAST_KERNEL(4) void key_grad_kernel(AttentionScoreGradArgs args, SegmentPlan plan) {
  const int64_t heads = args.scores.heads;
  for_each_slice(plan, args.by_source.ptr, [&](ThreadSlice& slice) {
    const float grad_sum = slice.reduce_sum(
        [&](int64_t position) { return args.grad_weights[args.by_source.edge[position] * heads + slice.head]; });
    if (slice.is_leader) args.grad_key[slice.segment * heads + slice.head] = grad_sum;
  });
}

static SegmentPlan create_segment_plan(const EdgeOrder& order, const AttentionScores& scores, const Context& context) {
  return SegmentPlan(context, order.rows, order.edges, scores.heads, scores.partials);
}

void compute_attention_weights(const AttentionWeightsArgs& args, const Context& context) {
  const SegmentPlan plan = create_segment_plan(args.scores.by_target, args.scores, context);
  launch_stages<kSoftmaxReductions>(context, attention_weights_kernel, args, plan);
}

void compute_attention_score_grad(const AttentionScoreGradArgs& args, const Context& context) {
  launch_stages<2>(context, query_grad_kernel, args, create_segment_plan(args.scores.by_target, args.scores, context));
  if (!args.grad_key) return;
  launch_stages<1>(context, key_grad_kernel, args, create_segment_plan(args.by_source, args.scores, context));
}

}  // namespace kgfast::cuda
