#include "core/follow_paths.h"

#include "cpu/parallel.h"

namespace kgfast::KGFAST_ISA {

// One thread, with a whole row in its registers.
struct QueryExecutor {
  static constexpr int kVectors = kPathWidth / kLanes;

  struct Row {
    Vec vectors[kVectors];

    template <class GetVector>
    KGFAST_INLINE Row generate(GetVector get_vector) {
      Row row;
#pragma GCC unroll 8
      for (int k = 0; k < kVectors; ++k) row.vectors[k] = get_vector(k);
      return row;
    }
    KGFAST_ALWAYS_INLINE Row operator+(const Row& other) const {
      return generate([&](int k) KGFAST_ALWAYS_INLINE { return vectors[k] + other.vectors[k]; });
    }
    KGFAST_ALWAYS_INLINE Row operator*(const Row& other) const {
      return generate([&](int k) KGFAST_ALWAYS_INLINE { return vectors[k] * other.vectors[k]; });
    }
    KGFAST_ALWAYS_INLINE Row operator+(float x) const {
      return generate([&](int k) KGFAST_ALWAYS_INLINE { return vectors[k] + x; });
    }
    KGFAST_ALWAYS_INLINE Row operator*(float x) const {
      return generate([&](int k) KGFAST_ALWAYS_INLINE { return vectors[k] * x; });
    }
  };

  KGFAST_INLINE bool is_leader() { return true; }
  KGFAST_INLINE void sync() {}
  KGFAST_INLINE void store_scalar(float* destination, float x) { *destination = x; }

  KGFAST_INLINE Row load(const float* source) {
    return Row::generate([&](int k) KGFAST_ALWAYS_INLINE { return load_vector(source + k * kLanes); });
  }

  KGFAST_INLINE void store(float* destination, const Row& row) {
#pragma GCC unroll 8
    for (int k = 0; k < kVectors; ++k) store_vector(destination + k * kLanes, row.vectors[k]);
  }

  // NaN stays NaN.
  KGFAST_INLINE Row relu(const Row& row) {
    return Row::generate([&](int k) KGFAST_ALWAYS_INLINE { return maximum(row.vectors[k], Vec{}); });
  }

  KGFAST_INLINE float reduce_sum(const Row& row) {
    Vec sum = row.vectors[0];
#pragma GCC unroll 8
    for (int k = 1; k < kVectors; ++k) sum += row.vectors[k];
    return KGFAST_ISA::reduce_sum(sum)[0];
  }

  // `vector` [kCount] times `matrix` [kCount, kPathWidth]. Two sums hide the latency of an addition.
  template <int kCount>
  KGFAST_INLINE Row multiply_matrix(const float* vector, const float* matrix) {
    Row even = load(matrix) * vector[0];
    Row odd = load(matrix + kPathWidth) * vector[1];
#pragma GCC unroll 3
    for (int index = 2; index < kCount; index += 2) {
      even = even + load(matrix + index * kPathWidth) * vector[index];
      odd = odd + load(matrix + (index + 1) * kPathWidth) * vector[index + 1];
    }
    return even + odd;
  }

  template <int kCount>
  KGFAST_INLINE Row multiply_compressed(const float* vector, const float* matrix) {
    float inputs[kCount];
#pragma GCC unroll 1  // unrolled, it would not be vectorised
    for (int index = 0; index < kCount; ++index) inputs[index] = compress_evidence(vector[index]);
    return multiply_matrix<kCount>(inputs, matrix);
  }
};

void follow_paths(const FollowPathsArgs& args, const Context& context) {
  parallel_for_jobs(context, args.queries.count, args.workers.count,
                    [&](int64_t query, int64_t worker) { follow_query_paths<QueryExecutor>(args, query, worker); });
}

}  // namespace kgfast::KGFAST_ISA
