// The most common gather: no composition, and rows of whole tiles. The tile's shape is a compile-time constant, so the
// loop over rows contains only the sum.
#pragma once

#include "cpu/work_item.h"

namespace kgfast::KGFAST_ISA {

// Sums the tile that starts `head_column` columns into `head`. It holds kHeads whole heads, or a part of one.
template <class T, bool kWeightGrad, int kVectors, int kHeads>
KGFAST_INLINE void gather_tile(const GatherArgs& args, const WorkItem& item, int64_t head, int64_t head_column,
                               bool use_streaming) {
  constexpr int kVectorsPerHead = kVectors / kHeads;
  // In edges. A narrow tile takes less time per edge, so it needs more edges to cover the same memory latency.
  constexpr int64_t kTilePrefetchDistance = kVectors * kLanes * sizeof(T) <= 2 * kCacheLineBytes ? 32 : 16;
  const WeightedEdges& edges = args.edges;
  const EdgeOrder& order = edges.order;
  const int64_t heads = edges.heads;
  const int64_t stride = heads * edges.width;
  const int64_t column = head * edges.width + head_column;
  const Tile<kVectors, AllLanes> tile{0, {}};
  const T* table = tile.get_start(static_cast<const T*>(args.table) + column);
  const T* row_values = kWeightGrad ? static_cast<const T*>(args.row_values) + item.row * stride + column : nullptr;
  const float* weights = edges.weights + head;
  const bool backward = kWeightGrad || args.backward;
  if (kWeightGrad) tile.prefetch(row_values + 2 * stride);

  Vec sums[kVectors] = {};
  for (int64_t position = item.begin; position < item.begin + item.edge_count; ++position) {
    const int64_t prefetch_position = minimum(position + kTilePrefetchDistance, order.edges - 1);
    const int64_t weight_offset = (backward ? order.edge[position] : position) * heads;
    const T* row = table + order.neighbor[position] * stride;
    tile.template prefetch<2>(table + order.neighbor[prefetch_position] * stride);
    if (backward) __builtin_prefetch(weights + order.edge[prefetch_position] * heads);
    if (kWeightGrad) __builtin_prefetch(args.grad_weights + head + order.edge[prefetch_position] * heads, 1);
    Vec products[kHeads] = {};
    tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE {
      const Vec message = tile.load(row, k);
      sums[k] += weights[weight_offset + k / kVectorsPerHead] * message;
      if constexpr (kWeightGrad) products[k / kVectorsPerHead] += message * tile.load(row_values, k);
    });
    // Lane h is the weight's gradient for head `head + h`. A head that spans several tiles accumulates it in memory.
    if constexpr (kWeightGrad) {
      const Vec weight_grads = reduce_sum(sum_interleaved<kHeads>(products), kHeads);
      float* destination = args.grad_weights + head + weight_offset;
      if constexpr (kHeads == 1) *destination = head_column ? *destination + weight_grads[0] : weight_grads[0];
      if constexpr (kHeads > 1) __builtin_memcpy(destination, &weight_grads, kHeads * sizeof(float));
    }
  }
  if (!args.out) return;
  if (item.chunk >= 0) return tile.store(edges.partials + item.chunk * stride + column, sums);
  T* out = static_cast<T*>(args.out) + item.row * stride + column;
  if constexpr (sizeof(T) == sizeof(float)) {
    if (use_streaming)
      return tile.for_each_vector([&](int k) KGFAST_ALWAYS_INLINE { stream_vector(out + k * kLanes, sums[k]); });
  }
  tile.store(out, sums);
}

template <class T, bool kWeightGrad, int kVectors, int kHeads>
static void gather_tiles(const GatherArgs& shared_args, const Context& context) {
  const int64_t rows = shared_args.edges.order.rows;
  const int64_t stride = shared_args.edges.heads * shared_args.edges.width;
  // An output larger than any cache would only evict the table, so it is written with non-temporal stores.
  const bool use_streaming =
      rows * stride * sizeof(T) >= (32 << 20) && reinterpret_cast<uintptr_t>(shared_args.out) % sizeof(Vec) == 0;
  parallel_for_slices(context, shared_args.edges.order.edges + rows, stride + kLanes, [&](int64_t low, int64_t high) {
    const GatherArgs args = shared_args;  // a copy that stores cannot alias
    for_each_item_in_slice(args.edges.order, low, high, [&](const WorkItem& item) KGFAST_ALWAYS_INLINE {
      int64_t head = 0;
      int64_t head_column = 0;
      do {
        gather_tile<T, kWeightGrad, kVectors, kHeads>(args, item, head, head_column, use_streaming);
        head_column += kVectors * kLanes;
        if (head_column >= args.edges.width) {
          head += kHeads;
          head_column = 0;
        }
      } while (head < args.edges.heads);
    });
    finish_streaming();
  });
}

using GatherKernel = void (*)(const GatherArgs&, const Context&);

// Returns null if no tile shape divides the rows.
template <class T, bool kWeightGrad>
static GatherKernel select_plain_gather(const WeightedEdges& edges) {
  if (edges.width % kLanes != 0) return nullptr;
  const int64_t vectors = edges.width / kLanes;
  if (vectors % 8 == 0) return gather_tiles<T, kWeightGrad, 8, 1>;
  if constexpr (kLanes >= 8) {
    if (vectors == 4 && edges.heads % 2 == 0) return gather_tiles<T, kWeightGrad, 8, 2>;
    if (vectors == 2 && edges.heads % 4 == 0) return gather_tiles<T, kWeightGrad, 8, 4>;
    if (vectors == 4) return gather_tiles<T, kWeightGrad, 4, 1>;
    if (vectors == 2 && edges.heads == 1) return gather_tiles<T, kWeightGrad, 2, 1>;
  }
  return nullptr;
}

}  // namespace kgfast::KGFAST_ISA
