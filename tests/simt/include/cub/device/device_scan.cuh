// The part of CUB's prefix sum that csrc/cuda uses, on the host.
#pragma once

#include <cuda_runtime.h>

#include <numeric>

namespace cub::DeviceScan {

inline cudaError_t ExclusiveSum(void* storage, size_t& storage_bytes, const int32_t* input, int32_t* output, int count,
                                cudaStream_t) {
  if (storage) {
    std::exclusive_scan(input, input + count, output, 0);
  } else {
    storage_bytes = 1;
  }
  return cudaSuccess;
}

}  // namespace cub::DeviceScan
