#include "core/neighbor_aggregate.h"
#include "core/softmax_state.h"
#include "cuda/segments.cuh"
#include "cuda/work_item.cuh"

namespace kgfast::cuda {

KGFAST_KERNEL(4) void permute_edge_weights_kernel(PermuteEdgeWeightsArgs args, SegmentPlan plan) {
  const int32_t* ptr = args.by_target.ptr;
  for_each_slice(plan, ptr, [&](const ThreadSlice& slice) {
    if (slice.begin >= slice.end) return;
    const float scale = args.mean ? 1.0f / float(ptr[slice.segment + 1] - ptr[slice.segment]) : 1.0f;
    slice.for_each_position([&](int64_t position) { permute_weight(args, position, slice.head, scale); });
  });
}

void permute_edge_weights(const PermuteEdgeWeightsArgs& args, const Context& context) {
  const SegmentPlan plan(context, args.by_target.rows, args.by_target.edges, args.heads, nullptr);
  launch_stages<0>(context, permute_edge_weights_kernel, args, plan);
}

// A thread group computes the maxima of one head of one work item. A second kernel merges each hub's chunks, in order.
template <class T, Compose kCompose, class TileType>
KGFAST_KERNEL(2)
void gather_max_kernel(GatherMaxArgs args, TileType first_tile) {
  constexpr bool kComposed = kCompose != Compose::kNone;
  constexpr int kBatchSize = TileType::kRowsInFlight / (kComposed ? 2 : 1);
  const WeightedEdges& edges = args.edges;
  const EdgeOrder& order = edges.order;
  const WorkItemView work(edges, first_tile.group);
  const Projections<TileType> projections(first_tile, work, 0);
  if constexpr (kCompose == Compose::kHouseholder)
    projections.precompute(
        [&](int index) { return work.get_row<T>(args.value, work.load_edge_field(order.neighbor, index), true); },
        [&](int index) { return work.get_row<float>(edges.relation, work.load_edge_field(order.extra, index), true); });

  for (TileType tile = first_tile; tile.exists(); tile = tile.next()) {
    // In a column where every message is -inf, the argmax is the first edge.
    Fragment running_max;
    IndexFragment argmax;
    unroll_loop<kFragmentSize>([&](int column) {
      running_max.values[column] = work.has_edge(0) ? kMinusInfinity : 0.0f;
      argmax.values[column] = work.has_edge(0) ? work.get_position(0) : kNoArgmax;
    });
    for (int first = 0; any_in_warp(work.has_edge(first)); first += kBatchSize) {
      int sources[kBatchSize];
      int types[kBatchSize];
      unroll_loop<kBatchSize>([&](int k) {
        sources[k] = work.load_edge_field(order.neighbor, first + k);
        types[k] = kComposed ? work.load_edge_field(order.extra, first + k) : 0;
      });
      decltype(tile.load_raw(Row<T>{})) rows[kBatchSize];
      Fragment relations[kBatchSize];
      float weights[kBatchSize];
      float relation_dots[kBatchSize] = {};
      unroll_loop<kBatchSize>([&](int k) {
        const bool exists = work.has_edge(first + k);
        rows[k] = tile.load_raw(work.get_row<T>(args.value, sources[k], exists));
        if constexpr (kComposed) relations[k] = tile.load(work.get_row<float>(edges.relation, types[k], exists));
        weights[k] = edges.weights[int64_t{work.get_position(first + k)} * int(edges.heads) + work.head];
      });

      if constexpr (kCompose == Compose::kHouseholder)
        projections.get_dots(relation_dots, first, [&](int k) { return rows[k].to_fragment().dot(relations[k]); });
      unroll_loop<kBatchSize>([&](int k) {
        Fragment message = rows[k].to_fragment();
        if (kCompose == Compose::kAdd) message.add(1.0f, relations[k]);
        if (kCompose == Compose::kMultiply) message.multiply(relations[k]);
        if (kCompose == Compose::kHouseholder) message.add(-edges.householder_scale * relation_dots[k], relations[k]);
        message.scale(weights[k]);
        unroll_loop<kFragmentSize>([&](int column) {
          if (!work.has_edge(first + k) || !is_new_max(message.values[column], running_max.values[column])) return;
          running_max.values[column] = message.values[column];
          argmax.values[column] = work.get_position(first + k);
        });
      });
    }
    work.store_result(tile, static_cast<T*>(args.out), edges.partials, running_max);
    work.store_result(tile, args.argmax, args.partial_argmax, argmax);
  }
}

// A grid-stride loop over the elements of `partials`, [chunks, heads * width]. The thread at an element of a hub's
// first chunk reduces that column over the hub's chunks.
template <class T>
KGFAST_KERNEL(4)
void merge_hub_maxima_kernel(GatherMaxArgs args, T* out) {
  const EdgeOrder& order = args.edges.order;
  const int64_t stride = args.edges.heads * args.edges.width;
  const int64_t grid_stride = get_block_count() * kBlockSize;
  for (int64_t offset = get_global_thread_index(); offset < order.chunks * stride; offset += grid_stride) {
    const int64_t chunk = offset / stride;
    if (is_padding(order, chunk)) return;
    const int chunk_count = count_hub_chunks(order, chunk);
    if (chunk_count == 0) continue;
    float running_max = kMinusInfinity;
    int max_index = 0;
    for (int index = 0; index < chunk_count; ++index) {
      const float candidate = args.edges.partials[offset + index * stride];
      if (is_new_max(candidate, running_max)) {
        running_max = candidate;
        max_index = index;
      }
    }
    const int64_t out_offset = order.chunk_row[chunk] * stride + offset % stride;
    store_element(out + out_offset, running_max);
    args.argmax[out_offset] = args.partial_argmax[offset + max_index * stride];
  }
}

void gather_max(const GatherMaxArgs& args, const Context& context) {
  const WeightedEdges& edges = args.edges;
  dispatch_tile(edges.dtype, edges.width, [&](auto element, auto tile) {
    using T = decltype(element);
    using TileType = decltype(tile);
    dispatch_compose(edges.compose, [&](auto compose) {
      launch_kernel(context, get_work_item_grid(edges, tile, 1),
                    gather_max_kernel<T, decltype(compose)::value, TileType>, args, tile);
    });
    const int64_t thread_count = minimum(edges.order.chunks * edges.heads * edges.width, kMaxMergeBlocks * kBlockSize);
    launch_kernel(context, {thread_count}, merge_hub_maxima_kernel<T>, args, static_cast<T*>(args.out));
  });
}

}  // namespace kgfast::cuda
