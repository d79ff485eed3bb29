// Code shared by the kernels that process one WorkItem of weighted edges at a time.
#pragma once

#include "core/gather.h"
#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace kgfast::KGFAST_ISA {

// The number of edges between the prefetch of a row and its use.
constexpr int64_t kPrefetchDistance = 12;

// One head of a [rows, heads, width] array.
template <class T>
struct HeadRows {
  const T* data;
  int64_t stride;

  HeadRows(const WeightedEdges& edges, const void* array, int64_t head)
      : data(array ? static_cast<const T*>(array) + head * edges.width : nullptr), stride(edges.heads * edges.width) {}
  const T* operator[](int64_t row) const { return data + row * stride; }
};

KGFAST_INLINE int64_t get_prefetch_position(const EdgeOrder& order, int64_t position) {
  return minimum(position + kPrefetchDistance, order.edges - 1);
}

template <class Args, class Body>
static void for_each_item(const Args& args, const Context& context, Body body) {
  const EdgeOrder& order = args.edges.order;
  const int64_t cost = args.edges.heads * (args.edges.width + kLanes);
  parallel_for_slices(context, order.edges + order.rows, cost, [&](int64_t low, int64_t high) {
    for_each_item_in_slice(order, low, high, [&](const WorkItem& item) { body(args, item); });
  });
}

template <class Args>
static void for_each_item_and_head(const Args& args, const Context& context,
                                   void (*body)(const Args&, const WorkItem&, int64_t)) {
  for_each_item(args, context, [&](const Args&, const WorkItem& item) {
    for (int64_t head = 0; head < args.edges.heads; ++head) body(args, item, head);
  });
}

// Calls body(first_chunk, chunks) on every hub.
template <class Body>
static void for_each_hub(const WeightedEdges& edges, const Context& context, Body body) {
  parallel_for_slices(context, edges.order.chunks, edges.heads * edges.width / 4, [&](int64_t first, int64_t last) {
    for (int64_t chunk = first; chunk < last; ++chunk)
      if (const int count = count_hub_chunks(edges.order, chunk)) body(chunk, count);
  });
}

// Sums a work item's edges (see sum_rows) into its row of `out`, or into the scratch row of its chunk.
template <class Out, class AddEdge>
KGFAST_INLINE void sum_item_edges(const WeightedEdges& edges, const WorkItem& item, int64_t head, Out* out,
                                  AddEdge add_edge) {
  sum_rows(edges.width, item.edge_count, add_edge, [&](auto tile, const Vec* sums) KGFAST_ALWAYS_INLINE {
    if (!out) return;
    if (item.chunk < 0) return tile.store(out + (item.row * edges.heads + head) * edges.width, sums);
    tile.store(edges.partials + (item.chunk * edges.heads + head) * edges.width, sums);
  });
}

// Sums each hub's rows of `edges.partials` into its row of `out`.
template <class Out>
static void merge_hubs(const WeightedEdges& edges, Out* out, const Context& context) {
  const int64_t stride = edges.heads * edges.width;
  for_each_hub(edges, context, [&](int64_t chunk, int count) {
    sum_rows(
        stride, count,
        [&](auto tile, int index, Vec* sums) {
          add_scaled(tile, sums, 1.0f, edges.partials + (chunk + index) * stride);
        },
        [&](auto tile, const Vec* sums) { tile.store(out + edges.order.chunk_row[chunk] * stride, sums); });
  });
}

}  // namespace kgfast::KGFAST_ISA
