// Groups of adjacent threads that reduce together. Every reduction has a fixed order, so results are bitwise
// reproducible.
#pragma once

#include <math.h>

#include "cuda/simt.cuh"

namespace kgfast::cuda {

struct Sum {
  KGFAST_DEVICE float operator()(float a, float b) const { return a + b; }
};

// Ignores NaN, which propagates to a softmax through its sum instead.
struct Max {
  KGFAST_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// An aligned range of 2^log2_size threads: part of a warp, a warp, or the block.
struct ThreadGroup {
  int log2_size;

  static constexpr int kLog2WarpSize = 5;
  static constexpr int kLog2BlockSize = 8;
  static_assert(1 << kLog2WarpSize == kWarpSize && 1 << kLog2BlockSize == kBlockSize);

  // The smallest group of at least `min_size` threads, but at most a warp.
  static ThreadGroup create_with_min_size(int64_t min_size) {
    int log2_size = 0;
    while (log2_size < kLog2WarpSize && (1 << log2_size) < min_size) ++log2_size;
    return {log2_size};
  }

  // Returns a group of 2^shift times the size, clamped to between one thread and a warp.
  ThreadGroup scale_size(int shift) const {
    return {log2_size + shift < 0 ? 0 : minimum(log2_size + shift, +kLog2WarpSize)};
  }

  __host__ KGFAST_DEVICE int size() const { return 1 << log2_size; }
  // The calling thread's index in its group.
  KGFAST_DEVICE int thread_rank() const { return get_thread_index() & (size() - 1); }
  // The index of the calling thread's group in the grid.
  KGFAST_DEVICE int64_t index() const { return get_global_thread_index() >> log2_size; }

  // A butterfly all-reduce of each of `values` over the lanes whose ranks are equal modulo `stride`. It does not cross
  // warps. Reducing several values together overlaps the latency of their shuffles.
  template <int kCount, class Combine>
  KGFAST_DEVICE void reduce_lanes(float (&values)[kCount], Combine combine, int stride = 1) const {
    unroll_loop<kLog2WarpSize>([&](int step) {
      const int distance = kWarpSize / 2 >> step;
      if (distance >= size() || distance < stride) return;
      unroll_loop<kCount>([&](int k) { values[k] = combine(values[k], shuffle_xor(values[k], distance)); });
    });
  }

  // The same all-reduce for one value, in a group of any size. A block needs kBlockSize floats of shared memory.
  template <class Combine>
  KGFAST_DEVICE float reduce(float x, Combine combine, int stride = 1) const {
    float values[] = {x};
    reduce_lanes(values, combine, stride);
    if (log2_size != kLog2BlockSize) return values[0];
    sync_block();  // an earlier reduction may still be reading shared memory
    get_shared_memory()[get_thread_index()] = values[0];
    sync_block();
    // Shared memory is now [warps, lanes]. Each thread combines the column of its lane.
    const float* column = get_shared_memory() + get_thread_index() % kWarpSize;
    x = column[0];
    unroll_loop<kWarpsPerBlock - 1>([&](int warp) { x = combine(x, column[(warp + 1) * kWarpSize]); });
    return x;
  }
};

}  // namespace kgfast::cuda
