// The part of CUB's radix sort that csrc/cuda uses, on the host.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace cub::DeviceRadixSort {

// Compares only the bits in [begin_bit, end_bit), and overwrites its storage, as CUB does.
inline cudaError_t SortPairs(void* storage, size_t& storage_bytes, const uint32_t* keys, uint32_t* sorted_keys,
                             const int32_t* values, int32_t* sorted_values, int count, int begin_bit, int end_bit,
                             cudaStream_t) {
  const size_t required_bytes = 8 * size_t(count) + 1;
  if (!storage) {
    storage_bytes = required_bytes;
    return cudaSuccess;
  }
  if (storage_bytes < required_bytes) return "invalid argument";
  std::fill_n(static_cast<char*>(storage), required_bytes, -1);

  const auto get_digits = [&](int index) { return (keys[index] & ((uint64_t{1} << end_bit) - 1)) >> begin_bit; };
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return get_digits(a) < get_digits(b); });
  for (int position = 0; position < count; ++position) {
    sorted_keys[position] = keys[order[position]];
    sorted_values[position] = values[order[position]];
  }
  return cudaSuccess;
}

}  // namespace cub::DeviceRadixSort
