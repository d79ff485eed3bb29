// The sizes of the chunks into which cuda/segments.cuh splits the longest segments (hubs) of an [edges, heads] array.
#pragma once

#include "core/types.h"

namespace kgfast {

constexpr int kMaxReductions = 2;  // over one segment, in one kernel

// The number of edges in a chunk. Each chunk of a hub merges the partial results of all its chunks, which saves a
// launch. With at least sqrt(edges) edges in a chunk, merging never costs more than reducing the chunk.
KGFAST_HOST_DEVICE int64_t get_hub_chunk_size(int64_t edges) {
  int64_t size = 256;
  while (size * size < edges) size *= 2;
  return size;
}

// The number of floats in the scratch array of partial results, [kMaxReductions, chunks, heads].
KGFAST_HOST_DEVICE int64_t get_hub_partial_count(int64_t edges, int64_t heads) {
  return kMaxReductions * divide_up(edges, get_hub_chunk_size(edges)) * heads;
}

}  // namespace kgfast
