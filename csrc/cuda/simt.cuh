// Every intrinsic that the kernels use, and the launch function. tests/simt emulates exactly this subset of CUDA.
//
// Warps stay converged wherever they exchange values: a lane with no work participates with zeros. So each shuffle has
// the full mask, which is the fastest form.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/types.h"

#define KGFAST_DEVICE __device__ __forceinline__
// `min_blocks` blocks must be resident on one multiprocessor, which limits the registers per thread.
#define KGFAST_KERNEL(min_blocks) static __global__ __launch_bounds__(kBlockSize, min_blocks)

extern __shared__ float kgfast_shared_memory[];

namespace kgfast::cuda {

constexpr int kWarpSize = 32;
constexpr int kBlockSize = 256;
constexpr int kWarpsPerBlock = kBlockSize / kWarpSize;
constexpr unsigned kFullWarpMask = 0xFFFFFFFFu;

KGFAST_DEVICE int get_thread_index() { return threadIdx.x; }
KGFAST_DEVICE int64_t get_block_index() { return blockIdx.x; }
KGFAST_DEVICE int64_t get_block_count() { return gridDim.x; }
KGFAST_DEVICE int64_t get_global_thread_index() { return get_block_index() * kBlockSize + get_thread_index(); }
KGFAST_DEVICE float* get_shared_memory() { return kgfast_shared_memory; }

KGFAST_DEVICE void sync_warp() { __syncwarp(); }
KGFAST_DEVICE void sync_block() { __syncthreads(); }
KGFAST_DEVICE bool any_in_warp(bool predicate) { return __any_sync(kFullWarpMask, predicate); }
KGFAST_DEVICE bool any_in_block(bool predicate) { return __syncthreads_or(predicate); }
KGFAST_DEVICE float shuffle_xor(float x, int distance) { return __shfl_xor_sync(kFullWarpMask, x, distance); }

// In decode_float and encode_bits, the second parameter selects the element type.
KGFAST_DEVICE float decode_float(uint32_t bits, float) { return __uint_as_float(bits); }
KGFAST_DEVICE float decode_float(uint32_t bits, BFloat16) { return __uint_as_float(bits << 16); }
KGFAST_DEVICE float decode_float(uint32_t bits, Float16) { return __half2float(__ushort_as_half(uint16_t(bits))); }

KGFAST_DEVICE uint32_t encode_bits(int32_t x, int32_t) { return uint32_t(x); }
KGFAST_DEVICE uint32_t encode_bits(float x, float) { return __float_as_uint(x); }
KGFAST_DEVICE uint32_t encode_bits(float x, BFloat16) { return __nv_bfloat16_raw(__float2bfloat16_rn(x)).x; }
KGFAST_DEVICE uint32_t encode_bits(float x, Float16) { return __half_as_ushort(__float2half_rn(x)); }

KGFAST_DEVICE uint32_t load_bits(const int32_t* source) { return uint32_t(*source); }
KGFAST_DEVICE uint32_t load_bits(const float* source) { return __float_as_uint(*source); }
template <class Half>
KGFAST_DEVICE uint32_t load_bits(const Half* source) {
  return source->bits;
}

template <class T>
KGFAST_DEVICE float load_as_float(const T* source) {
  return decode_float(load_bits(source), T{});
}

KGFAST_DEVICE void store_element(int32_t* destination, int32_t x) { *destination = x; }
KGFAST_DEVICE void store_element(float* destination, float x) { *destination = x; }
template <class Half>
KGFAST_DEVICE void store_element(Half* destination, float x) {
  destination->bits = uint16_t(encode_bits(x, Half{}));
}

KGFAST_DEVICE void load_128(const void* source, uint32_t* words) {
  const uint4 loaded = *static_cast<const uint4*>(source);
  words[0] = loaded.x;
  words[1] = loaded.y;
  words[2] = loaded.z;
  words[3] = loaded.w;
}

KGFAST_DEVICE void store_128(void* destination, const uint32_t* words) {
  *static_cast<uint4*>(destination) = make_uint4(words[0], words[1], words[2], words[3]);
}

template <int kCount, class Body>
KGFAST_DEVICE void unroll_loop(Body body) {
#ifdef __CUDACC__
#pragma unroll
#endif
  for (int index = 0; index < kCount; ++index) body(index);
}

struct Grid {
  int64_t thread_count;
  int shared_float_count = 0;
};

static inline void check_status(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

template <class... Parameters>
static void launch_kernel(const Context& context, Grid grid, void (*kernel)(Parameters...), Parameters... arguments) {
  const int64_t blocks = divide_up(grid.thread_count, kBlockSize);
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::length_error("the input needs more than INT32_MAX blocks in one CUDA launch");
  void* addresses[] = {&arguments...};
  // This CUDA runtime is linked statically and is separate from torch's, so it has its own current device.
  check_status(cudaSetDevice(context.device));
  using Kernel = void(Parameters...);  // CUDA 12.0 cannot deduce this type
  check_status(cudaLaunchKernel<Kernel>(kernel, dim3(unsigned(blocks)), dim3(kBlockSize), addresses,
                                        grid.shared_float_count * sizeof(float),
                                        static_cast<cudaStream_t>(context.stream)));
}

}  // namespace kgfast::cuda
