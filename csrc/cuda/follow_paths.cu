#include "core/follow_paths.h"
#include "cuda/thread_group.cuh"

namespace kgfast::cuda {

// A warp, with one channel in each lane. Only lane 0 traverses the graph, so throughput depends on running many queries
// concurrently.
struct QueryExecutor {
  using Row = float;
  static_assert(kPathWidth == kWarpSize);

  static KGFAST_DEVICE int lane() { return get_thread_index() % kWarpSize; }
  static KGFAST_DEVICE bool is_leader() { return lane() == 0; }
  static KGFAST_DEVICE void sync() { sync_warp(); }
  static KGFAST_DEVICE Row load(const float* source) { return source[lane()]; }
  static KGFAST_DEVICE void store(float* destination, Row row) { destination[lane()] = row; }
  static KGFAST_DEVICE Row relu(Row row) { return row < 0 ? 0.0f : row; }

  static KGFAST_DEVICE void store_scalar(float* destination, float x) {
    if (is_leader()) *destination = x;
  }

  static KGFAST_DEVICE float reduce_sum(Row row) {
    float values[] = {row};
    ThreadGroup{ThreadGroup::kLog2WarpSize}.reduce_lanes(values, Sum{});
    return values[0];
  }

  // `vector` [kCount] times `matrix` [kCount, kPathWidth].
  template <int kCount>
  static KGFAST_DEVICE Row multiply_matrix(const float* vector, const float* matrix) {
    Row sum = 0;
    unroll_loop<kCount>([&](int index) { sum += vector[index] * load(matrix + index * kPathWidth); });
    return sum;
  }

  // The same product, with compress_evidence applied to each element of `vector`.
  template <int kCount>
  static KGFAST_DEVICE Row multiply_compressed(const float* vector, const float* matrix) {
    Row sum = 0;
    unroll_loop<kCount>(
        [&](int index) { sum += compress_evidence(vector[index]) * load(matrix + index * kPathWidth); });
    return sum;
  }
};

KGFAST_KERNEL(1)
void follow_paths_kernel(FollowPathsArgs args, ThreadGroup warp) {
  if (warp.index() >= args.workers.count) return;
  for (int64_t query = warp.index(); query < args.queries.count; query += args.workers.count)
    follow_query_paths<QueryExecutor>(args, query, warp.index());
}

void follow_paths(const FollowPathsArgs& args, const Context& context) {
  launch_kernel(context, {args.workers.count * kWarpSize}, follow_paths_kernel, args,
                ThreadGroup{ThreadGroup::kLog2WarpSize});
}

}  // namespace kgfast::cuda
