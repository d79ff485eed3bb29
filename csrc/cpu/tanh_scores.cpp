#include "core/tanh_scores.h"

#include "cpu/work_item.h"

namespace kgfast::KGFAST_ISA {

// A rational approximation on [-8, 8] with an error below 5e-7, in half the operations of an exponential. NaN
// propagates.
KGFAST_INLINE Vec compute_tanh(Vec x) {
  x = maximum(x > 8.0f ? splat(8.0f) : x, splat(-8.0f));
  const Vec square = x * x;
  const Vec numerator =
      (((1.52091069e-08f * square + 2.18796522e-05f) * square + 0.00357069517f) * square + 0.134437397f) * square +
      1.0f;
  const Vec denominator =
      (((8.51384925e-07f * square + 0.000340980972f) * square + 0.026161015f) * square + 0.467770696f) * square + 1.0f;
  return x * numerator / denominator;
}

// The rows and the weight that one edge's score depends on. kTyped is whether edges have relations.
template <bool kTyped>
struct EdgeOperands {
  const float* query;
  const float* key;
  const float* prefetch_key;
  const float* relation;
  float weight;

  KGFAST_ALWAYS_INLINE EdgeOperands(const TanhTerms& terms, int64_t target, int64_t edge)
      : query(terms.query + target * terms.width),
        key(terms.key + terms.by_target.neighbor[edge] * terms.width),
        prefetch_key(terms.key + terms.by_target.neighbor[get_prefetch_position(terms.by_target, edge)] * terms.width),
        relation(kTyped ? terms.relation + terms.by_target.extra[edge] * terms.width : nullptr),
        weight(kTyped ? terms.weight[edge] : 0.0f) {}

  template <class TileType>
  KGFAST_ALWAYS_INLINE Vec compute_activation(TileType tile, int k) const {
    const Vec sum = tile.load(query, k) + tile.load(key, k);
    return compute_tanh(kTyped ? sum + weight * tile.load(relation, k) : sum);
  }
};

// Like for_each_tile, over the channels [first, last), in tiles that leave registers free for the tanh.
template <class Body>
KGFAST_INLINE void for_each_channel_tile(int64_t first, int64_t last, Body body) {
  for (; first + kChannelsPerBlock <= last; first += kChannelsPerBlock)
    body(Tile<kChannelsPerBlock / kLanes, AllLanes>{first, {}});
  for (; first + kLanes <= last; first += kLanes) body(Tile<1, AllLanes>{first, {}});
  if (first < last) body(Tile<1, int>{first, static_cast<int>(last - first)});
}

template <bool kTyped>
static void compute_item_scores(const TanhScoresArgs& args, const WorkItem& item) {
  const TanhTerms terms = args.terms;
  for (int64_t edge = item.begin; edge < item.begin + item.edge_count; ++edge) {
    const EdgeOperands<kTyped> operands(terms, item.row, edge);
    Vec sum = {};
    for_each_channel_tile(0, terms.width, [&](auto tile) KGFAST_ALWAYS_INLINE {
      tile.prefetch(operands.prefetch_key);
      tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE {
        sum += tile.load(terms.attention, k) * operands.compute_activation(tile, k);
      });
    });
    args.scores[edge] = reduce_sum(sum)[0];
  }
}

void compute_tanh_scores(const TanhScoresArgs& args, const Context& context) {
  const EdgeOrder& order = args.terms.by_target;
  const auto compute_scores = args.terms.relation ? compute_item_scores<true> : compute_item_scores<false>;
  parallel_for_slices(context, order.edges + order.rows, 8 * args.terms.width, [&](int64_t low, int64_t high) {
    for_each_item_in_slice(order, low, high, [&](const WorkItem& item) { compute_scores(args, item); });
  });
}

// One pass over all edges computes every gradient for one block of channels, so each tanh is computed once and no two
// threads write the same element. One pass for each edge order, as in the other kernels, would compute it three times.
template <bool kTyped>
static void compute_channel_block_grads(const TanhGradsArgs& shared_args, int64_t channel_block) {
  const TanhGradsArgs args = shared_args;
  const TanhTerms& terms = args.terms;
  const EdgeOrder& order = terms.by_target;
  const int64_t width = terms.width;
  const int64_t first = channel_block * kChannelsPerBlock;
  for_each_channel_tile(first, minimum(first + kChannelsPerBlock, width), [&](auto tile) KGFAST_ALWAYS_INLINE {
    constexpr int kVectors = decltype(tile)::kVectors;
    const auto add_to_row = [&](float* row, float weight, const Vec* grad_input) KGFAST_ALWAYS_INLINE {
      Vec sums[kVectors];
      tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE { sums[k] = tile.load(row, k) + weight * grad_input[k]; });
      tile.store(row, sums);
    };
    Vec grad_attention[kVectors] = {};
    for (int64_t target = 0; target < order.rows; ++target) {
      Vec grad_query[kVectors] = {};
      Vec target_grad_attention[kVectors] = {};
      for (int64_t edge = order.ptr[target]; edge < order.ptr[target + 1]; ++edge) {
        const EdgeOperands<kTyped> operands(terms, target, edge);
        const float grad = args.grad[edge];
        tile.prefetch(operands.prefetch_key);
        tile.prefetch(args.grad_key + (operands.prefetch_key - terms.key));
        Vec grad_input[kVectors];
        Vec grad_weight = {};
        tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE {
          const Vec activation = operands.compute_activation(tile, k);
          grad_input[k] = grad * tile.load(terms.attention, k) * (1.0f - activation * activation);
          target_grad_attention[k] += grad * activation;
          grad_query[k] += grad_input[k];
          if constexpr (kTyped) grad_weight += grad_input[k] * tile.load(operands.relation, k);
        });
        add_to_row(args.grad_key + (operands.key - terms.key), 1.0f, grad_input);
        if constexpr (kTyped) {
          add_to_row(args.grad_relation + (operands.relation - terms.relation), operands.weight, grad_input);
          float& partial_sum = args.grad_weight[channel_block * order.edges + edge];
          partial_sum = (tile.column == first ? 0.0f : partial_sum) + reduce_sum(grad_weight)[0];
        }
      }
      tile.store(args.grad_query + target * width, grad_query);
      tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE { grad_attention[k] += target_grad_attention[k]; });
    }
    tile.store(args.grad_attention, grad_attention);
  });
}

void compute_tanh_grads(const TanhGradsArgs& args, const Context& context) {
  const auto body = args.terms.relation ? compute_channel_block_grads<true> : compute_channel_block_grads<false>;
  const int64_t cost = 8 * kChannelsPerBlock * args.terms.by_target.edges;
  parallel_for_slices(context, divide_up(args.terms.width, kChannelsPerBlock), cost, [&](int64_t first, int64_t last) {
    for (int64_t channel_block = first; channel_block < last; ++channel_block) body(args, channel_block);
  });
}

}  // namespace kgfast::KGFAST_ISA
