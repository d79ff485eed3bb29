#include "core/edge_scores.h"

#include "cpu/work_item.h"

namespace kgfast::KGFAST_ISA {

template <class T, bool kLeakyRelu>
static void compute_item_scores(const EdgeScoresArgs& args, const WorkItem& item) {
  const WeightedEdges edges = args.endpoints.edges;
  const EdgeOrder& order = edges.order;
  const HeadRows<T> table(edges, args.endpoints.table, 0);
  const T* row_values = HeadRows<T>(edges, args.endpoints.row_values, 0)[item.row];
  const float* attention = args.attention;
  const float slope = args.endpoints.negative_slope;

  for (int64_t position = item.begin; position < item.begin + item.edge_count; ++position) {
    const int64_t prefetch_position = get_prefetch_position(order, position);
    const T* row = table[order.neighbor[position]];
    const T* prefetch_row = table[order.neighbor[prefetch_position]];
    float* scores = args.scores + order.edge[position] * edges.heads;
    __builtin_prefetch(args.scores + order.edge[prefetch_position] * edges.heads, 1);
    int64_t head_offset = 0;
    for (int64_t head = 0; head < edges.heads; ++head, head_offset += edges.width) {
      Vec sums[2] = {};
      for_each_tile(edges.width, [&](auto tile) KGFAST_ALWAYS_INLINE {
        tile.prefetch(prefetch_row + head_offset);
        tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE {
          const Vec row_vector = tile.load(row_values + head_offset, k);
          const Vec neighbor_vector = tile.load(row + head_offset, k);
          const Vec sum = row_vector + neighbor_vector;
          if constexpr (kLeakyRelu) {
            sums[k % 2] += tile.load(attention + head_offset, k) * (sum > 0.0f ? sum : sum * slope);
          } else {
            sums[k % 2] += row_vector * neighbor_vector;
          }
        });
      });
      scores[head] = reduce_sum(sums[0] + sums[1])[0];
    }
  }
}

template <class T>
static void gather_item_slopes(const GatherSlopesArgs& args, const WorkItem& item) {
  const WeightedEdges edges = args.endpoints.edges;
  const EdgeOrder& order = edges.order;
  const float slope = args.endpoints.negative_slope;
  for (int64_t head = 0; head < edges.heads; ++head) {
    const HeadRows<T> table(edges, args.endpoints.table, head);
    const T* row_values = HeadRows<T>(edges, args.endpoints.row_values, head)[item.row];
    sum_item_edges(edges, item, head, args.out, [&](auto tile, int index, Vec* sums) KGFAST_ALWAYS_INLINE {
      const int64_t position = item.begin + index;
      const int64_t prefetch_position = get_prefetch_position(order, position);
      const T* row = table[order.neighbor[position]];
      const Vec weight = splat(edges.weights[order.edge[position] * edges.heads + head]);
      const Vec negative_weight = weight * slope;
      tile.prefetch(table[order.neighbor[prefetch_position]]);
      __builtin_prefetch(edges.weights + order.edge[prefetch_position] * edges.heads + head);
      tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE {
        sums[k] += tile.load(row_values, k) + tile.load(row, k) > 0.0f ? weight : negative_weight;
      });
    });
  }
}

template <class Args>
static void for_each_endpoint_item(const Args& args, const Context& context,
                                   void (*body)(const Args&, const WorkItem&)) {
  for_each_item(args.endpoints, context, [&](const EdgeEndpoints&, const WorkItem& item) { body(args, item); });
}

void compute_edge_scores(const EdgeScoresArgs& args, const Context& context) {
  dispatch_element_type(args.endpoints.edges.dtype, [&](auto element) {
    using T = decltype(element);
    for_each_endpoint_item(args, context,
                           args.attention ? compute_item_scores<T, true> : compute_item_scores<T, false>);
  });
}

void gather_slopes(const GatherSlopesArgs& args, const Context& context) {
  dispatch_element_type(args.endpoints.edges.dtype, [&](auto element) {
    for_each_endpoint_item(args, context, gather_item_slopes<decltype(element)>);
  });
  merge_hubs(args.endpoints.edges, args.out, context);
}

}  // namespace kgfast::KGFAST_ISA
