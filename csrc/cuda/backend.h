// The CUDA backend's interface to module.cpp. It includes no CUDA toolkit header.
#pragma once

#include "core/kernels.h"

namespace kgfast::cuda {

extern const Backend kBackend;

// Returns the reason that the kernels cannot run on `device`, or an empty string if they can.
const char* get_device_error(int device);

// The number of int32 elements that sort_edges needs as scratch on `device`.
int64_t get_sort_scratch_count(int64_t rows, int64_t edges, int device);

}  // namespace kgfast::cuda
