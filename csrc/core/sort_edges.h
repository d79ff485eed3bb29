// Builds an EdgeOrder from an edge list: a stable sort by row, and the list of the hubs' chunks.
#pragma once

#include "core/edge_order.h"

namespace kgfast {

// The outputs are the arrays of the same names in EdgeOrder.
struct SortEdgesArgs {
  int64_t rows;
  int64_t edges;
  int64_t chunks;
  IndexArray input_row;       // [edges], each in [0, rows)
  IndexArray input_neighbor;  // [edges]
  IndexArray input_extra;     // [edges], or null
  int32_t* sorted_row;        // [edges]
  int32_t* ptr;
  int32_t* neighbor;
  int32_t* extra;
  int32_t* edge;
  int32_t* chunk_row;
  int32_t* chunk_begin;
  int32_t* scratch;  // CUDA: [scratch_count], at least cuda::get_sort_scratch_count()
  int64_t scratch_count;
};

// An upper bound on the number of chunks. It is reached if every row has kChunkEdges + 1 edges.
KGFAST_HOST_DEVICE int64_t get_max_chunk_count(int64_t edges) { return 2 * edges / (kChunkEdges + 1); }

KGFAST_HOST_DEVICE void write_padding_chunk(const SortEdgesArgs& args, int64_t chunk) {
  args.chunk_row[chunk] = static_cast<int32_t>(args.rows);
  args.chunk_begin[chunk] = static_cast<int32_t>(args.edges);
}

// Copies the fields of input edge `edge` to `position` in the sorted order.
KGFAST_HOST_DEVICE void copy_edge_fields(const SortEdgesArgs& args, int64_t edge, int64_t position) {
  args.neighbor[position] = static_cast<int32_t>(load_index(args.input_neighbor, edge));
  if (args.extra) args.extra[position] = static_cast<int32_t>(load_index(args.input_extra, edge));
}

}  // namespace kgfast
