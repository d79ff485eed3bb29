// A thread group processes one head of one work item, and keeps the item's row of `row_values` in registers.
#include "core/edge_scores.h"
#include "cuda/work_item.cuh"

namespace kgfast::cuda {

template <class T, bool kLeakyRelu, class TileType>
KGFAST_KERNEL(2)
void edge_scores_kernel(EdgeScoresArgs args, TileType first_tile) {
  constexpr int kBatchSize = TileType::kRowsInFlight;
  const EdgeEndpoints& endpoints = args.endpoints;
  const EdgeOrder& order = endpoints.edges.order;
  const WorkItemView work(endpoints.edges, first_tile.group);

  for (TileType tile = first_tile; tile.exists(); tile = tile.next()) {
    const Fragment row_values = tile.load(work.get_item_row<T>(endpoints.row_values));
    const Fragment attention = kLeakyRelu ? tile.load(work.get_row<float>(args.attention, 0, true)) : Fragment{};
    for (int first = 0; any_in_warp(work.has_edge(first)); first += kBatchSize) {
      int neighbors[kBatchSize];
      int edge_ids[kBatchSize];
      unroll_loop<kBatchSize>([&](int k) {
        neighbors[k] = work.load_edge_field(order.neighbor, first + k);
        edge_ids[k] = work.load_edge_field(order.edge, first + k);
      });
      decltype(tile.load_raw(Row<T>{})) rows[kBatchSize];
      unroll_loop<kBatchSize>([&](int k) {
        rows[k] = tile.load_raw(work.get_row<T>(endpoints.table, neighbors[k], work.has_edge(first + k)));
      });

      float scores[kBatchSize];
      unroll_loop<kBatchSize>([&](int k) {
        Fragment row = rows[k].to_fragment();
        if constexpr (kLeakyRelu)
          unroll_loop<kFragmentSize>([&](int column) {
            const float sum = row_values.values[column] + row.values[column];
            row.values[column] = sum > 0.0f ? sum : sum * endpoints.negative_slope;
          });
        scores[k] = row.dot(kLeakyRelu ? attention : row_values);
      });
      // Reduce the scores over the group, and add those of earlier tiles.
      tile.group.reduce_lanes(scores, Sum{});
      const auto get_weight_offset = [&](int k) {
        return int64_t{edge_ids[k]} * int(endpoints.edges.heads) + work.head;
      };
      const auto should_store = [&](int k) { return tile.group.thread_rank() == 0 && work.has_edge(first + k); };
      unroll_loop<kBatchSize>(
          [&](int k) { scores[k] += should_store(k) && tile.start > 0 ? args.scores[get_weight_offset(k)] : 0.0f; });
      unroll_loop<kBatchSize>([&](int k) {
        if (should_store(k)) args.scores[get_weight_offset(k)] = scores[k];
      });
    }
  }
}

template <class T, class TileType>
KGFAST_KERNEL(2)
void gather_slopes_kernel(GatherSlopesArgs args, TileType first_tile) {
  constexpr int kBatchSize = TileType::kRowsInFlight;
  const EdgeEndpoints& endpoints = args.endpoints;
  const WeightedEdges& edges = endpoints.edges;
  const WorkItemView work(edges, first_tile.group);

  for (TileType tile = first_tile; tile.exists(); tile = tile.next()) {
    const Fragment row_values = tile.load(work.get_item_row<T>(endpoints.row_values));
    Fragment sums = {};
    for (int first = 0; work.has_edge(first); first += kBatchSize) {
      int neighbors[kBatchSize];
      int edge_ids[kBatchSize];
      unroll_loop<kBatchSize>([&](int k) {
        neighbors[k] = work.load_edge_field(edges.order.neighbor, first + k);
        edge_ids[k] = work.load_edge_field(edges.order.edge, first + k);
      });
      decltype(tile.load_raw(Row<T>{})) rows[kBatchSize];
      float weights[kBatchSize];
      unroll_loop<kBatchSize>([&](int k) {
        const bool exists = work.has_edge(first + k);
        rows[k] = tile.load_raw(work.get_row<T>(endpoints.table, neighbors[k], exists));
        weights[k] = exists ? edges.weights[int64_t{edge_ids[k]} * int(edges.heads) + work.head] : 0.0f;
      });
      unroll_loop<kBatchSize>([&](int k) {
        const Fragment row = rows[k].to_fragment();
        const float negative_weight = weights[k] * endpoints.negative_slope;
        unroll_loop<kFragmentSize>([&](int column) {
          sums.values[column] += row_values.values[column] + row.values[column] > 0.0f ? weights[k] : negative_weight;
        });
      });
    }
    work.store_result(tile, args.out, edges.partials, sums);
  }
}

void compute_edge_scores(const EdgeScoresArgs& args, const Context& context) {
  const WeightedEdges& edges = args.endpoints.edges;
  dispatch_tile(edges.dtype, edges.width, [&](auto element, auto tile) {
    using T = decltype(element);
    using TileType = decltype(tile);
    tile.group = tile.group.scale_size(context.group_size_shift);
    const auto kernel = args.attention ? edge_scores_kernel<T, true, TileType> : edge_scores_kernel<T, false, TileType>;
    launch_kernel(context, get_work_item_grid(edges, tile, 0), kernel, args, tile);
  });
}

void gather_slopes(const GatherSlopesArgs& args, const Context& context) {
  const WeightedEdges& edges = args.endpoints.edges;
  dispatch_tile(edges.dtype, edges.width, [&](auto element, auto tile) {
    tile.group = tile.group.scale_size(context.group_size_shift);
    launch_kernel(context, get_work_item_grid(edges, tile, 0), gather_slopes_kernel<decltype(element), decltype(tile)>,
                  args, tile);
  });
  merge_hubs(edges, args.out, context);
}

}  // namespace kgfast::cuda
