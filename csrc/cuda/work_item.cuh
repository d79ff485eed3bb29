// Code shared by the kernels in which a thread group processes one head of one WorkItem.
#pragma once

#include "core/gather.h"
#include "cuda/tile.cuh"

namespace kgfast::cuda {

// The grid-stride merge kernels launch at most this many blocks, which fills the largest GPUs. The host does not know
// how many chunks are padding, and usually most are.
constexpr int64_t kMaxMergeBlocks = 1024;

// The work item and the head of the calling thread's group, with accessors for [rows, heads, width] arrays.
struct WorkItemView {
  WorkItem item;  // row -1 and no edges for an idle group
  int head;
  int head_offset;    // head * width
  int row_stride;     // heads * width
  int last_position;  // of the whole edge order

  // The groups of the grid are laid out as [chunks + rows, heads]. Chunks come first, so that the longest work items do
  // not start last. The groups of padding chunks and of hubs' rows are idle.
  KGFAST_DEVICE WorkItemView(const WeightedEdges& edges, ThreadGroup group) : item{-1, 0, 0, -1} {
    const EdgeOrder& order = edges.order;
    const int64_t item_index = edges.heads == 1 ? group.index() : group.index() / edges.heads;
    const int64_t row = item_index - order.chunks;
    head = int(group.index() - item_index * edges.heads);
    head_offset = int(head * edges.width);
    row_stride = int(edges.heads * edges.width);
    last_position = int(order.edges - 1);
    if (row < 0 && !is_padding(order, item_index)) item = get_chunk_work_item(order, item_index);
    if (row >= 0 && row < order.rows && !is_hub(order, row)) item = get_row_work_item(order, row);
  }

  KGFAST_DEVICE bool has_edge(int index) const { return index < item.edge_count; }

  // The position in the edge order of the item's edge `index`. Beyond the item's last edge it is another valid
  // position, because the compiler overlaps only unconditional loads.
  KGFAST_DEVICE int get_position(int index) const { return minimum(int(item.begin) + index, last_position); }
  KGFAST_DEVICE int load_edge_field(const int32_t* field, int index) const { return field[get_position(index)]; }

  // array[row, head]
  template <class T>
  KGFAST_DEVICE Row<T> get_row(const void* array, int row, bool exists) const {
    return {static_cast<const T*>(array) + head_offset + int64_t{row} * row_stride, exists};
  }

  // array[item.row, head]
  template <class T>
  KGFAST_DEVICE Row<T> get_item_row(const void* array) const {
    return get_row<T>(array, item.row < 0 ? 0 : int(item.row), item.row >= 0);
  }

  // Stores `fragment` in out[item.row, head], or for a chunk of a hub, in partials[item.chunk, head].
  template <class TileType, class Out, class Partial, class FragmentType>
  KGFAST_DEVICE void store_result(TileType tile, Out* out, Partial* partials, const FragmentType& fragment) const {
    if (!out || item.row < 0) return;
    if (item.chunk < 0) return tile.store(out + item.row * row_stride + head_offset, fragment);
    tile.store(partials + item.chunk * row_stride + head_offset, fragment);
  }
};

// Each edge's dot product row . relation, which Compose::kHouseholder needs before it can use any column of the row. If
// one tile covers the row, it is computed from registers. Otherwise the group is a warp, which precomputes the dot
// products of all its edges into shared memory, laid out as [buffers, warps, kChunkEdges].
template <class TileType>
struct Projections {
  static constexpr int kSharedFloats = kWarpsPerBlock * kChunkEdges;
  TileType first_tile;
  int edge_count;
  float* cached_dots;

  KGFAST_DEVICE Projections(TileType tile, const WorkItemView& work, int buffer_index)
      : first_tile(tile),
        edge_count(work.item.edge_count),
        cached_dots(get_shared_memory() + buffer_index * kSharedFloats + get_thread_index() / kWarpSize * kChunkEdges) {
  }

  template <class GetRow, class GetRelation>
  KGFAST_DEVICE void precompute(GetRow get_row, GetRelation get_relation) const {
    if (first_tile.covers_row()) return;
    for (int index = 0; index < edge_count; ++index) {
      float dot[] = {first_tile.compute_partial_dot(get_row(index), get_relation(index))};
      first_tile.group.reduce_lanes(dot, Sum{});
      if (first_tile.group.thread_rank() == 0) cached_dots[index] = dot[0];
    }
    sync_warp();
  }

  // Sets dots[k] for edge `first + k`. get_partial_dot(k) is this thread's partial sum of it in the current tile.
  template <int kBatchSize, class GetPartialDot>
  KGFAST_DEVICE void get_dots(float (&dots)[kBatchSize], int first, GetPartialDot get_partial_dot) const {
    if (!first_tile.covers_row())
      return unroll_loop<kBatchSize>([&](int k) { dots[k] = first + k < edge_count ? cached_dots[first + k] : 0; });
    unroll_loop<kBatchSize>([&](int k) { dots[k] = get_partial_dot(k); });
    first_tile.group.reduce_lanes(dots, Sum{});
  }
};

// One thread group for each work item and head, with shared memory for `projection_count` instances of Projections.
template <class TileType>
static Grid get_work_item_grid(const WeightedEdges& edges, TileType tile, int projection_count) {
  return {(edges.order.chunks + edges.order.rows) * edges.heads * tile.group.size(),
          edges.compose == Compose::kHouseholder ? projection_count * Projections<TileType>::kSharedFloats : 0};
}

// Sums each hub's rows of `edges.partials` into its row of `out`. A task is kWarpSize columns of one chunk, and only
// the tasks of a hub's first chunk do any work. A block runs one task at a time, with the hub's chunks divided among
// its warps.
template <class Out>
KGFAST_KERNEL(4)
void merge_hubs_kernel(WeightedEdges edges, Out* out) {
  const int64_t stride = edges.heads * edges.width;
  const int64_t column_blocks = divide_up(stride, kWarpSize);
  for (int64_t task = get_block_index(); task < edges.order.chunks * column_blocks; task += get_block_count()) {
    const int64_t chunk = task / column_blocks;
    const int64_t column = task % column_blocks * kWarpSize + get_thread_index() % kWarpSize;
    if (is_padding(edges.order, chunk)) return;  // all later chunks are padding too
    const int chunk_count = count_hub_chunks(edges.order, chunk);
    const int warp = get_thread_index() / kWarpSize;
    if (chunk_count == 0) continue;
    float sum = 0.0f;
    if (column < stride)
      for (int index = warp; index < chunk_count; index += kWarpsPerBlock)
        sum += edges.partials[(chunk + index) * stride + column];
    sum = ThreadGroup{ThreadGroup::kLog2BlockSize}.reduce(sum, Sum{}, kWarpSize);
    if (warp == 0 && column < stride) store_element(out + edges.order.chunk_row[chunk] * stride + column, sum);
  }
}

template <class Out>
static void merge_hubs(const WeightedEdges& edges, Out* out, const Context& context) {
  const int64_t block_count =
      minimum(edges.order.chunks * divide_up(edges.heads * edges.width, kWarpSize), kMaxMergeBlocks);
  launch_kernel(context, {block_count * kBlockSize, kBlockSize}, merge_hubs_kernel<Out>, edges, out);
}

}  // namespace kgfast::cuda
