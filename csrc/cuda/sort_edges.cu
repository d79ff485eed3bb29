// CUB's radix sort, on only the bits that a row index can have, and a prefix sum that compacts the hubs' chunks.
//
// To find the chunks in parallel, the sorted edges are sampled at every kChunkEdges-th position. A hub is longer than
// that stride, so each of its chunks contains one sample, except that its last, shorter chunk may contain none.
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "core/sort_edges.h"
#include "cuda/backend.h"
#include "cuda/simt.cuh"

namespace kgfast::cuda {

// The regions of SortEdgesArgs::scratch.
struct SortBuffers {
  uint32_t* keys;          // [edges]
  int32_t* edge_ids;       // [edges]
  int32_t* chunk_offsets;  // [sample_count + 1]: the number of chunks of each sample, and then its exclusive prefix sum
  int64_t sample_count;
};

// The chunks that one sample writes: `count` of them, from 0 to 2, of which the first starts at position `begin`.
struct SampleChunks {
  int32_t row;
  int32_t begin;
  int32_t count;
};

// The first position whose row is at least `row`.
KGFAST_DEVICE int32_t find_row_begin(const SortEdgesArgs& args, int64_t row) {
  int32_t low = 0;
  int32_t high = int32_t(args.edges);
  while (low < high) {
    const int32_t middle = low + (high - low) / 2;
    if (args.sorted_row[middle] < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

KGFAST_DEVICE SampleChunks find_sample_chunks(const SortEdgesArgs& args, int64_t sample) {
  const int32_t position = int32_t(sample * kChunkEdges);
  const int32_t row = args.sorted_row[position];
  const int32_t row_begin = args.ptr[row];
  const int32_t row_end = args.ptr[row + 1];
  if (row_end - row_begin <= kChunkEdges) return {row, 0, 0};
  const int32_t begin = position - (position - row_begin) % kChunkEdges;
  const bool precedes_unsampled_chunk = begin + kChunkEdges < row_end && position + kChunkEdges >= row_end;
  return {row, begin, 1 + precedes_unsampled_chunk};
}

// Clamps each row, so that an invalid one, which a device-side assertion reports, causes no access out of bounds here.
KGFAST_KERNEL(4) void write_keys_kernel(SortEdgesArgs args, SortBuffers buffers) {
  const int64_t edge = get_global_thread_index();
  if (edge >= args.edges) return;
  const int64_t row = load_index(args.input_row, edge);
  buffers.keys[edge] = uint32_t(row < 0 ? 0 : minimum(row, args.rows - 1));
  buffers.edge_ids[edge] = int32_t(edge);
}

KGFAST_KERNEL(4) void write_order_kernel(SortEdgesArgs args, SortBuffers) {
  const int64_t index = get_global_thread_index();
  if (index < args.edges) copy_edge_fields(args, args.edge[index], index);
  if (index <= args.rows) args.ptr[index] = find_row_begin(args, index);
}

KGFAST_KERNEL(4) void count_chunks_kernel(SortEdgesArgs args, SortBuffers buffers) {
  const int64_t sample = get_global_thread_index();
  if (sample > buffers.sample_count) return;
  buffers.chunk_offsets[sample] = sample < buffers.sample_count ? find_sample_chunks(args, sample).count : 0;
}

KGFAST_KERNEL(4) void write_chunks_kernel(SortEdgesArgs args, SortBuffers buffers) {
  const int64_t index = get_global_thread_index();
  if (index < args.chunks && index >= buffers.chunk_offsets[buffers.sample_count]) write_padding_chunk(args, index);
  if (index >= buffers.sample_count) return;
  const SampleChunks chunks = find_sample_chunks(args, index);
  for (int k = 0; k < chunks.count; ++k) {
    args.chunk_row[buffers.chunk_offsets[index] + k] = chunks.row;
    args.chunk_begin[buffers.chunk_offsets[index] + k] = chunks.begin + k * kChunkEdges;
  }
}

// With a null `storage`, these two only set `storage_bytes`, as CUB's functions do.
static void sort_pairs(void* storage, size_t& storage_bytes, const SortEdgesArgs& args, const SortBuffers& buffers,
                       cudaStream_t stream) {
  int key_bits = 1;
  while ((int64_t{1} << key_bits) < args.rows) ++key_bits;
  check_status(cub::DeviceRadixSort::SortPairs(storage, storage_bytes, buffers.keys,
                                               reinterpret_cast<uint32_t*>(args.sorted_row), buffers.edge_ids,
                                               args.edge, int(args.edges), 0, key_bits, stream));
}

static void scan_chunk_counts(void* storage, size_t& storage_bytes, const SortBuffers& buffers, cudaStream_t stream) {
  check_status(cub::DeviceScan::ExclusiveSum(storage, storage_bytes, buffers.chunk_offsets, buffers.chunk_offsets,
                                             int(buffers.sample_count + 1), stream));
}

// The number of int32 elements before CUB's temporary storage.
static int64_t get_buffer_count(int64_t edges) { return 2 * edges + divide_up(edges, kChunkEdges) + 1; }

int64_t get_sort_scratch_count(int64_t rows, int64_t edges, int device) {
  check_status(cudaSetDevice(device));
  SortEdgesArgs args{};
  args.rows = rows;
  args.edges = edges;
  const SortBuffers buffers = {nullptr, nullptr, nullptr, divide_up(edges, kChunkEdges)};
  size_t sort_bytes = 0;
  size_t scan_bytes = 0;
  sort_pairs(nullptr, sort_bytes, args, buffers, nullptr);
  scan_chunk_counts(nullptr, scan_bytes, buffers, nullptr);
  return get_buffer_count(edges) + divide_up(sort_bytes > scan_bytes ? sort_bytes : scan_bytes, sizeof(int32_t));
}

void sort_edges(const SortEdgesArgs& args, const Context& context) {
  const int64_t buffer_count = get_buffer_count(args.edges);
  if (args.scratch_count <= buffer_count) throw std::invalid_argument("scratch is too small");
  const SortBuffers buffers = {reinterpret_cast<uint32_t*>(args.scratch), args.scratch + args.edges,
                               args.scratch + 2 * args.edges, divide_up(args.edges, kChunkEdges)};
  // CUB returns an error if this is too small.
  void* storage = args.scratch + buffer_count;
  size_t storage_bytes = (args.scratch_count - buffer_count) * sizeof(int32_t);
  const auto stream = static_cast<cudaStream_t>(context.stream);

  if (args.edges > 0) {
    launch_kernel(context, {args.edges}, write_keys_kernel, args, buffers);
    sort_pairs(storage, storage_bytes, args, buffers, stream);
  }
  launch_kernel(context, {args.edges > args.rows ? args.edges : args.rows + 1}, write_order_kernel, args, buffers);
  if (args.chunks == 0) return;
  launch_kernel(context, {buffers.sample_count + 1}, count_chunks_kernel, args, buffers);
  scan_chunk_counts(storage, storage_bytes, buffers, stream);
  // There are at most twice as many chunks as samples.
  launch_kernel(context, {2 * buffers.sample_count}, write_chunks_kernel, args, buffers);
}

}  // namespace kgfast::cuda
