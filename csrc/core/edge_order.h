// A graph's edges, grouped by the row that a kernel writes. Built by kgfast/graph.py.
#pragma once

#include "core/types.h"

namespace kgfast {

// A row with more edges is a hub. Hubs are split into chunks of this size, whose sums are merged in a fixed order.
constexpr int kChunkEdges = 128;

//               row        neighbor   extra      edge
// by target     target     source     relation   index in the input edge list
// by source     source     target     relation   position in the order by target
// by relation   relation   target     source     position in the order by target
struct EdgeOrder {
  int64_t rows;
  int64_t edges;
  int64_t chunks;
  const int32_t* ptr;          // [rows + 1]
  const int32_t* neighbor;     // [edges]
  const int32_t* extra;        // [edges], null in a graph with no edge types
  const int32_t* edge;         // [edges]
  const int32_t* chunk_row;    // [chunks], ascending, then padded with `rows`
  const int32_t* chunk_begin;  // [chunks]
};

// The edges that one thread or thread group reduces: a row that is not a hub, or one chunk of a hub.
struct WorkItem {
  int64_t row;
  int64_t begin;  // the position of the first edge
  int edge_count;
  int64_t chunk;  // -1 if the row is not a hub
};

KGFAST_HOST_DEVICE bool is_hub(const EdgeOrder& order, int64_t row) {
  return order.ptr[row + 1] - order.ptr[row] > kChunkEdges;
}

KGFAST_HOST_DEVICE bool is_padding(const EdgeOrder& order, int64_t chunk) {
  return order.chunk_row[chunk] == order.rows;
}

KGFAST_HOST_DEVICE WorkItem get_row_work_item(const EdgeOrder& order, int64_t row) {
  return {row, order.ptr[row], order.ptr[row + 1] - order.ptr[row], -1};
}

KGFAST_HOST_DEVICE WorkItem get_chunk_work_item(const EdgeOrder& order, int64_t chunk) {
  const int32_t row = order.chunk_row[chunk];
  const int32_t begin = order.chunk_begin[chunk];
  return {row, begin, minimum<int>(kChunkEdges, order.ptr[row + 1] - begin), chunk};
}

// The number of chunks in the hub that starts at `chunk`, or 0 if none starts there.
KGFAST_HOST_DEVICE int count_hub_chunks(const EdgeOrder& order, int64_t chunk) {
  if (is_padding(order, chunk)) return 0;
  const int32_t row = order.chunk_row[chunk];
  if (order.chunk_begin[chunk] != order.ptr[row]) return 0;
  return static_cast<int>(divide_up(order.ptr[row + 1] - order.ptr[row], kChunkEdges));
}

}  // namespace kgfast
