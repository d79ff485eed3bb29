// The Python module. kgfast/_native.py is its only caller.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "python/arguments.h"
#ifdef KGFAST_HAS_CUDA
#include "cuda/backend.h"
#endif

namespace kgfast::python {
namespace {

constexpr uintptr_t kKernelAlignment = 16;  // CUDA kernels load 128 bits at a time

const Runtime* runtime = nullptr;

void initialize(py::tuple dtypes, py::object copy_tensor, uintptr_t parallel_for) {
  runtime = new Runtime{std::move(dtypes), std::move(copy_tensor), reinterpret_cast<ParallelFor>(parallel_for)};
}

const Runtime& get_runtime() {
  if (!runtime) throw std::logic_error("initialize must be called first");
  return *runtime;
}

template <class Args>
void bind_host_function(py::module_& module, const char* name, int64_t (*function)(const Args&, const Context&)) {
  module.def(name, [function](py::handle outputs, py::handle inputs, py::handle device) {
    Call call{get_runtime(), device, 1, {}};
    Args args{};
    read_arguments(Fields(call, outputs, inputs), args);
    py::gil_scoped_release released;
    return function(args, {call.runtime.parallel_for, 0, nullptr, 0, 0});
  });
}

template <class Args>
void bind_kernel(py::class_<Backend>& backend, const char* name,
                 void (*Backend::*kernel)(const Args&, const Context&)) {
  backend.def(name, [name, kernel](const Backend& self, py::handle outputs, py::handle inputs, py::handle device,
                                   int threads, uintptr_t stream, int device_index, int group_size_shift) {
    if (!(self.*kernel)) throw py::value_error(std::string(self.name) + " has no such kernel: " + name);
    Call call{get_runtime(), device, kKernelAlignment, {}};
    Args args{};
    read_arguments(Fields(call, outputs, inputs), args);
    const Context context = {call.runtime.parallel_for, threads, reinterpret_cast<void*>(stream), device_index,
                             group_size_shift};
    py::gil_scoped_release released;
    (self.*kernel)(args, context);
  });
}

}  // namespace
}  // namespace kgfast::python

PYBIND11_MODULE(_C, module) {
  using namespace kgfast;
  using namespace kgfast::python;
  constexpr auto kByReference = py::return_value_policy::reference;

  module.def("initialize", initialize);

  // Local, so that the tests can load a second build in the same process.
  py::class_<Backend> backend(module, "Backend", py::module_local());
  backend.def_readonly("name", &Backend::name);
#define KGFAST_BIND_KERNEL(name, python_name, Args) bind_kernel(backend, python_name, &Backend::name);
  KGFAST_FOR_EACH_KERNEL(KGFAST_BIND_KERNEL)
  KGFAST_FOR_EACH_SIMD_KERNEL(KGFAST_BIND_KERNEL)

  bind_host_function(module, "sample_lists", host::sample_lists);
  bind_host_function(module, "compact_ids", host::compact_ids);
  bind_host_function(module, "sort_by_key", host::sort_by_key);
  bind_host_function(module, "list_edges", host::list_edges);
  bind_host_function(module, "update_rows", host::update_rows);
  bind_host_function(module, "find_max_confidence", host::find_max_confidence);

  module.attr("CHUNK_EDGES") = kChunkEdges;
  module.attr("TILE_ALIGNMENT") = kTileAlignment;
  module.attr("CHANNELS_PER_BLOCK") = kChannelsPerBlock;
  module.def("get_hub_partial_count", get_hub_partial_count);
  module.def("get_cpu_backends", host::get_cpu_backends, kByReference);
  module.def("has_bfloat16_products", host::has_bfloat16_products);
  module.def("advise_huge_pages", host::advise_huge_pages);
  module.attr("CUDA_BUILD_NOTE") = KGFAST_CUDA_NOTE;
#ifdef KGFAST_HAS_CUDA
  module.attr("cuda_backend") = py::cast(&cuda::kBackend, kByReference);
  module.attr("CUDA_ARCHITECTURES") = KGFAST_CUDA_ARCHITECTURES;
  module.def("get_device_error", cuda::get_device_error);
  module.def("get_sort_scratch_count", cuda::get_sort_scratch_count);
#else
  module.attr("cuda_backend") = py::none();
#endif
}
