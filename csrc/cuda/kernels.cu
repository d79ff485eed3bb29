#include "cuda/backend.h"
#include "cuda/simt.cuh"

namespace kgfast::cuda {

KGFAST_FOR_EACH_KERNEL(KGFAST_DECLARE_KERNEL)

#ifndef __CUDA_ARCH__
const Backend kBackend = {"cuda", KGFAST_FOR_EACH_KERNEL(KGFAST_KERNEL_ADDRESS)};
#endif

static __global__ void probe_kernel() {}

const char* get_device_error(int device) {
  // Querying a kernel fails if the driver is too old for the runtime, or if no compiled architecture matches the GPU.
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, probe_kernel);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace kgfast::cuda
