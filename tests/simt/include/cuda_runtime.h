// The subset of CUDA that csrc/cuda uses, so that a host compiler can run that source unchanged, with a fiber per
// thread.
//
// It detects wrong arithmetic, reads out of bounds, misaligned loads, divergent warps and missing barriers.
// It does not model memory ordering, streams or timing.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#define __host__
#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  explicit dim3(unsigned count = 1) : x(count) {}
};
extern dim3 threadIdx, blockIdx, gridDim;

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }

void __syncwarp();
void __syncthreads();
int __syncthreads_or(int predicate);
int __any_sync(unsigned mask, int predicate);
float __shfl_xor_sync(unsigned mask, float x, int distance);

using cudaError_t = const char*;
using cudaStream_t = void*;
struct cudaFuncAttributes {};
constexpr cudaError_t cudaSuccess = nullptr;

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }

// Runs body(state) once for each thread. The environment's SIMT_ORDER is forward (the default), reverse or random.
cudaError_t run_simt_grid(dim3 grid, dim3 block, size_t shared_bytes, void (*body)(void*), void* state);

template <class First, class Second>
void call_simt_kernel(void (*kernel)(First, Second), void** arguments) {
  kernel(*static_cast<First*>(arguments[0]), *static_cast<Second*>(arguments[1]));
}

template <class Kernel>
cudaError_t cudaLaunchKernel(Kernel* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t) {
  auto call = [=] { call_simt_kernel(kernel, arguments); };
  return run_simt_grid(grid, block, shared_bytes, [](void* state) { (*static_cast<decltype(call)*>(state))(); }, &call);
}
