// A counting sort, followed by a parallel gather of the edges' fields.
#include "core/sort_edges.h"

#include "cpu/host.h"
#include "cpu/parallel.h"

namespace kgfast::KGFAST_ISA {

// Writes `ptr` and `edge`.
template <class Index>
static void sort_by_row(const SortEdgesArgs& args, const Index* input_row) {
  for (int64_t row = 0; row <= args.rows; ++row) args.ptr[row] = 0;
  for (int64_t edge = 0; edge < args.edges; ++edge) {
    const int64_t row = input_row[edge];
    if (row < 0 || row >= args.rows) host::throw_index_error("input_row", args.rows);
    ++args.ptr[row];
  }
  // After the prefix sum, ptr[row] is the end of the row. Filling each row backwards moves it to the start.
  for (int64_t row = 1; row <= args.rows; ++row) args.ptr[row] += args.ptr[row - 1];
  for (int64_t edge = args.edges - 1; edge >= 0; --edge)
    args.edge[--args.ptr[input_row[edge]]] = static_cast<int32_t>(edge);
}

// Writes `sorted_row` and the chunk list from `ptr`.
static void write_rows_and_chunks(const SortEdgesArgs& args) {
  int64_t chunk = 0;
  for (int32_t row = 0; row < args.rows; ++row) {
    const int32_t row_begin = args.ptr[row];
    const int32_t row_end = args.ptr[row + 1];
    for (int32_t position = row_begin; position < row_end; ++position) args.sorted_row[position] = row;
    if (row_end - row_begin <= kChunkEdges) continue;
    for (int32_t begin = row_begin; begin < row_end; begin += kChunkEdges, ++chunk) {
      args.chunk_row[chunk] = row;
      args.chunk_begin[chunk] = begin;
    }
  }
  for (; chunk < args.chunks; ++chunk) write_padding_chunk(args, chunk);
}

void sort_edges(const SortEdgesArgs& args, const Context& context) {
  if (args.input_row.is_int64) {
    sort_by_row(args, static_cast<const int64_t*>(args.input_row.data));
  } else {
    sort_by_row(args, static_cast<const int32_t*>(args.input_row.data));
  }
  write_rows_and_chunks(args);
  constexpr int64_t kCostPerEdge = 4;
  parallel_for_slices(context, args.edges, kCostPerEdge, [&](int64_t begin, int64_t end) {
    for (int64_t position = begin; position < end; ++position) copy_edge_fields(args, args.edge[position], position);
  });
}

}  // namespace kgfast::KGFAST_ISA
