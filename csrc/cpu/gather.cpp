#include "core/gather.h"

#include "cpu/gather_heads.h"
#include "cpu/gather_plain.h"
#include "cpu/work_item.h"

namespace kgfast::KGFAST_ISA {

// One head of the table that `order.neighbor` indexes. With kArgmaxMasked, an edge's row is zero in the columns whose
// argmax is another edge.
template <class T, bool kArgmaxMasked>
struct NeighborRows {
  const EdgeOrder& order;
  HeadRows<T> rows;
  HeadRows<int32_t> argmax_rows;

  NeighborRows(const WeightedEdges& edges, const void* table, const int32_t* argmax, int64_t head)
      : order(edges.order), rows(edges, table, head), argmax_rows(edges, argmax, head) {}

  KGFAST_ALWAYS_INLINE auto get_row(int64_t position) const {
    const int32_t neighbor = order.neighbor[position];
    if constexpr (kArgmaxMasked) {
      return ArgmaxMaskedRow<T>{rows[neighbor], argmax_rows[neighbor], order.edge[position]};
    } else {
      return rows[neighbor];
    }
  }
};

// With kWeightGrad, it also computes each weight's gradient, table[neighbor] . compose(row_values[row], relation),
// while the neighbour's row is in registers.
template <class T, Compose kCompose, bool kWeightGrad, bool kArgmaxMasked = false>
static void gather_item(const GatherArgs& args, const WorkItem& item, int64_t head) {
  const WeightedEdges& edges = args.edges;
  const EdgeOrder& order = edges.order;
  const NeighborRows<T, kArgmaxMasked> table(edges, args.table, args.argmax, head);
  const HeadRows<float> relations(edges, edges.relation, head);
  const T* row_values = kWeightGrad ? HeadRows<T>(edges, args.row_values, head)[item.row] : nullptr;
  const bool backward = kWeightGrad || args.backward;
  const auto get_weight_offset = [&](int64_t position) {
    return (backward ? order.edge[position] : position) * edges.heads + head;
  };
  const auto get_relation = [&](int64_t position) {
    return kCompose == Compose::kNone ? nullptr : relations[order.extra[position]];
  };

  // Rows are short, so the end of each loop over their edges is mispredicted. Only kHouseholder has a separate loop.
  float relation_scales[kChunkEdges];  // compose(row) = row + relation_scale * relation
  if constexpr (kCompose == Compose::kHouseholder)
    for (int index = 0; index < item.edge_count; ++index) {
      const int64_t position = item.begin + index;
      relation_scales[index] =
          -edges.householder_scale * dot(table.get_row(position), get_relation(position), edges.width,
                                         table.get_row(get_prefetch_position(order, position)));
    }

  Vec weight_grads[kWeightGrad ? kChunkEdges : 1];
  sum_item_edges(edges, item, head, static_cast<T*>(args.out),
                 [&](auto tile, int index, Vec* sums) KGFAST_ALWAYS_INLINE {
                   const int64_t position = item.begin + index;
                   const int64_t prefetch_position = get_prefetch_position(order, position);
                   const auto row = table.get_row(position);
                   const float* relation = get_relation(position);
                   const float weight = edges.weights[get_weight_offset(position)];
                   if (kCompose != Compose::kHouseholder) tile.prefetch(table.get_row(prefetch_position));
                   if (backward) __builtin_prefetch(edges.weights + get_weight_offset(prefetch_position));
                   if (kWeightGrad) __builtin_prefetch(args.grad_weights + get_weight_offset(prefetch_position), 1);
                   if (kWeightGrad && index == 0) tile.prefetch(row_values + edges.heads * edges.width);
                   Vec products[2] = {};
                   tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE {
                     Vec message = tile.load(row, k);
                     Vec dot_operand = kWeightGrad ? tile.load(row_values, k) : Vec{};
                     if constexpr (kCompose == Compose::kAdd)
                       (backward ? dot_operand : message) += tile.load(relation, k);
                     if constexpr (kCompose == Compose::kMultiply) message *= tile.load(relation, k);
                     if constexpr (kCompose == Compose::kHouseholder)
                       message += relation_scales[index] * tile.load(relation, k);
                     sums[k] += weight * message;
                     products[k % 2] += message * dot_operand;
                   });
                   // Accumulate the weight's gradient over the tiles, and store it after the last one.
                   if constexpr (kWeightGrad) {
                     weight_grads[index] = (tile.column ? weight_grads[index] : Vec{}) + (products[0] + products[1]);
                     if (tile.column + tile.kVectors * kLanes >= edges.width)
                       args.grad_weights[get_weight_offset(position)] = reduce_sum(weight_grads[index])[0];
                   }
                 });
}

// `item.row` is a relation. Its gradient is the sum over its edges of weight times: grad for kAdd, grad * value for
// kMultiply, and -householder_scale * ((value . relation) grad + (grad . relation) value) for kHouseholder.
template <class T, Compose kCompose, bool kArgmaxMasked>
static void compute_item_relation_grad(const RelationGradArgs& args, const WorkItem& item, int64_t head) {
  const WeightedEdges& edges = args.edges;
  const EdgeOrder& order = edges.order;
  const NeighborRows<T, kArgmaxMasked> grads(edges, args.grad, args.argmax, head);
  const HeadRows<T> values(edges, args.value, head);
  const float* relation = HeadRows<float>(edges, edges.relation, head)[item.row];
  float grad_scales[kChunkEdges];
  float value_scales[kChunkEdges];

  for (int index = 0; index < item.edge_count; ++index) {
    const int64_t position = item.begin + index;
    const int64_t prefetch_position = get_prefetch_position(order, position);
    grad_scales[index] = value_scales[index] = edges.weights[order.edge[position] * edges.heads + head];
    if constexpr (kCompose == Compose::kHouseholder) {
      grad_scales[index] *= -edges.householder_scale * dot(values[order.extra[position]], relation, edges.width,
                                                           values[order.extra[prefetch_position]]);
      value_scales[index] *= -edges.householder_scale *
                             dot(grads.get_row(position), relation, edges.width, grads.get_row(prefetch_position));
    }
  }

  sum_item_edges(edges, item, head, args.out, [&](auto tile, int index, Vec* sums) KGFAST_ALWAYS_INLINE {
    const int64_t position = item.begin + index;
    const int64_t prefetch_position = get_prefetch_position(order, position);
    if (kCompose != Compose::kHouseholder) tile.prefetch(grads.get_row(prefetch_position));
    if (kCompose == Compose::kMultiply) tile.prefetch(values[order.extra[prefetch_position]]);
    const auto grad = grads.get_row(position);
    const T* value = values[order.extra[position]];
    tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE {
      Vec term = tile.load(grad, k);
      if constexpr (kCompose == Compose::kMultiply) term *= tile.load(value, k);
      if constexpr (kCompose == Compose::kHouseholder) sums[k] += value_scales[index] * tile.load(value, k);
      sums[k] += grad_scales[index] * term;
    });
  });
}

void gather(const GatherArgs& args, const Context& context) {
  dispatch_element_type(args.edges.dtype, [&](auto element) {
    using T = decltype(element);
    dispatch_compose(args.edges.compose, [&](auto compose) {
      constexpr Compose kCompose = decltype(compose)::value;
      if (args.grad_weights && args.argmax)
        return for_each_item_and_head(args, context, gather_item<T, kCompose, true, true>);
      if constexpr (kCompose == Compose::kNone) {
        const auto plain_gather =
            args.grad_weights ? select_plain_gather<T, true>(args.edges) : select_plain_gather<T, false>(args.edges);
        if (plain_gather) return plain_gather(args, context);
      }
      if constexpr (kLanes >= 8) {
        if (get_log2_head_vectors(args.edges) >= 0)
          return for_each_item(
              args, context,
              args.grad_weights ? gather_narrow_heads<T, kCompose, true> : gather_narrow_heads<T, kCompose, false>);
      }
      for_each_item_and_head(args, context,
                             args.grad_weights ? gather_item<T, kCompose, true> : gather_item<T, kCompose, false>);
    });
    if (args.out) merge_hubs(args.edges, static_cast<T*>(args.out), context);
  });
}

void compute_relation_grad(const RelationGradArgs& args, const Context& context) {
  dispatch_element_type(args.edges.dtype, [&](auto element) {
    using T = decltype(element);
    dispatch_compose(args.edges.compose, [&](auto compose) {
      constexpr Compose kCompose = decltype(compose)::value;
      if constexpr (kCompose != Compose::kNone && kLanes >= 8) {
        if (!args.argmax && get_log2_head_vectors(args.edges) >= 0)
          return for_each_item(args, context, compute_narrow_relation_grad<T, kCompose>);
      }
      if constexpr (kCompose != Compose::kNone)
        for_each_item_and_head(args, context,
                               args.argmax ? compute_item_relation_grad<T, kCompose, true>
                                           : compute_item_relation_grad<T, kCompose, false>);
    });
  });
  merge_hubs(args.edges, args.out, context);
}

}  // namespace kgfast::KGFAST_ISA
