// Element types and the call context, shared by every backend.
#pragma once

#include <stdint.h>

// `static` gives each instruction set its own copy of a function. Otherwise the linker may use the AVX-512 copy for
// all.
#ifdef __CUDACC__
#define KGFAST_HOST_DEVICE static __host__ __device__ __forceinline__
#else
#define KGFAST_HOST_DEVICE static inline
#endif

namespace kgfast {

// The order is that of _NATIVE_DTYPES in kgfast/_native.py.
enum class DType { kFloat32, kBFloat16, kFloat16, kInt32, kInt64 };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// An array of int32 or int64 indices.
struct IndexArray {
  const void* data;
  bool is_int64;
};

KGFAST_HOST_DEVICE int64_t load_index(IndexArray array, int64_t position) {
  if (array.is_int64) return static_cast<const int64_t*>(array.data)[position];
  return static_cast<const int32_t*>(array.data)[position];
}

template <auto kValue>
struct Constant {
  static constexpr auto value = kValue;
};

// Calls body(T{}) with the floating-point type that `dtype` names.
template <class Body>
static void dispatch_element_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  body(Float16{});
}

template <class T>
KGFAST_HOST_DEVICE T minimum(T a, T b) {
  return b < a ? b : a;
}

KGFAST_HOST_DEVICE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The signature of torch_parallel_for in torch's stable C interface.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                void* state);

struct Context {
  ParallelFor parallel_for;  // CPU; if null, kernels run on the calling thread
  int threads;               // CPU
  void* stream;              // CUDA
  int device;                // CUDA
  int group_size_shift;      // CUDA, for tuning: multiplies the size of resizable thread groups by 2^group_size_shift
};

}  // namespace kgfast
