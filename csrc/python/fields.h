// Reads the named arguments of a native call from Python objects, and validates each tensor.
//
// A tensor is read through its Python attributes, so the module links no part of torch. Its dtype, size, device and
// layout are checked here against what the kernel assumes. The caller checks the values inside index tensors.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include "core/types.h"

namespace kgfast::python {

namespace py = pybind11;

// The Python objects that every call needs. `initialize` in module.cpp creates them once, and never frees them.
struct Runtime {
  py::tuple dtypes;        // torch's dtypes, in the order of DType
  py::object copy_tensor;  // returns a contiguous and aligned copy of a tensor
  ParallelFor parallel_for;
  py::str data_ptr = intern_string("data_ptr");
  py::str device = intern_string("device");
  py::str dtype = intern_string("dtype");
  py::str field_names = intern_string("_fields");
  py::str is_contiguous = intern_string("is_contiguous");
  py::str numel = intern_string("numel");

  static py::str intern_string(const char* text) {
    return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(text));
  }
};

// The state that all the Fields of one call share.
struct Call {
  const Runtime& runtime;
  py::handle device;               // the torch.device that every tensor must be on
  uintptr_t alignment;             // in bytes
  std::vector<py::object> copies;  // of non-contiguous or misaligned inputs, alive until the call returns
};

class Fields {
 public:
  Fields(Call& call, py::handle inputs) : call_(call) { add_entries(inputs, false); }
  Fields(Call& call, py::handle outputs, py::handle inputs) : Fields(call, inputs) { add_entries(outputs, true); }

  // The fields of a dict or a named tuple.
  Fields get_nested(const char* name) const { return Fields(call_, get_entry(name).value); }

  bool has_field(const char* name) const {
    const Entry* entry = find_entry(name);
    return entry && !entry->value.is_none();
  }

  template <class T = int64_t>
  T get_value(const char* name) const {
    return get_entry(name).value.cast<T>();
  }

  int64_t get_length(const char* name) const {
    Entry& entry = get_entry(name);
    if (entry.length < 0) entry.length = call_method(entry.value, call_.runtime.numel).cast<int64_t>();
    return entry.length;
  }

  DType get_float_dtype(const char* name) const {
    for (DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16})
      if (has_dtype(name, dtype)) return dtype;
    throw_value_error(name, "must be float32, bfloat16 or float16");
  }

  void* get_array(const char* name, DType dtype, int64_t element_count) const {
    return get_address(name, dtype, element_count, call_.alignment);
  }

  template <class T>
  T* get_array(const char* name, int64_t element_count) const {
    constexpr DType dtype = std::is_same_v<T, float> ? DType::kFloat32 : sizeof(T) == 4 ? DType::kInt32 : DType::kInt64;
    return static_cast<T*>(get_array(name, dtype, element_count));
  }

  template <class T>
  T* get_optional_array(const char* name, int64_t element_count) const {
    return has_field(name) ? get_array<T>(name, element_count) : nullptr;
  }

  // An int32 or int64 tensor. Kernels load its elements one at a time, so a row of a matrix needs no copy.
  IndexArray get_indices(const char* name, int64_t element_count) const {
    const bool is_int64 = has_dtype(name, DType::kInt64);
    return {get_address(name, is_int64 ? DType::kInt64 : DType::kInt32, element_count, 1), is_int64};
  }

  [[noreturn]] static void throw_value_error(const char* name, const std::string& reason) {
    throw py::value_error(std::string(name) + " " + reason);
  }

 private:
  struct Entry {
    const char* name;
    py::handle value;
    bool is_output;
    int64_t length = -1;  // cached by get_length()
  };

  static py::object call_method(py::handle object, py::handle method) {
    PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  void add_entry(py::handle name, py::handle value, bool is_output) {
    const char* text = PyUnicode_AsUTF8(name.ptr());
    if (!text) throw py::error_already_set();
    entries_.push_back({text, value, is_output});
  }

  // The caller's container keeps the names and the values alive.
  void add_entries(py::handle container, bool is_output) {
    entries_.reserve(entries_.size() + py::len(container));
    if (py::isinstance<py::dict>(container)) {
      for (auto [name, value] : py::reinterpret_borrow<py::dict>(container)) add_entry(name, value, is_output);
      return;
    }
    const py::tuple names = container.attr(call_.runtime.field_names);
    size_t index = 0;
    for (py::handle value : container.cast<py::tuple>()) add_entry(names[index++], value, is_output);
  }

  // Searches backwards, so that an output hides an input of the same name.
  Entry* find_entry(const char* name) const {
    for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry)
      if (entry->name[0] == name[0] && std::strcmp(entry->name, name) == 0) return &*entry;
    return nullptr;
  }

  Entry& get_entry(const char* name) const {
    Entry* entry = find_entry(name);
    if (!entry || entry->value.is_none()) throw_value_error(name, "is missing");
    return *entry;
  }

  bool has_dtype(const char* name, DType dtype) const {
    const py::object expected = call_.runtime.dtypes[static_cast<size_t>(dtype)];
    return expected.is(py::getattr(get_entry(name).value, call_.runtime.dtype));
  }

  void* get_address(const char* name, DType dtype, int64_t element_count, uintptr_t alignment) const {
    const Runtime& runtime = call_.runtime;
    Entry& entry = get_entry(name);
    const py::object device = entry.value.attr(runtime.device);
    if (!device.equal(call_.device))
      throw_value_error(name, py::str("is on {}, but the op runs on {}").format(device, call_.device));
    if (!has_dtype(name, dtype)) throw_value_error(name, "has the wrong dtype");
    if (get_length(name) != element_count) throw_value_error(name, "has the wrong size");

    uintptr_t address = call_method(entry.value, runtime.data_ptr).cast<uintptr_t>();
    // Autograd can pass an all-zero gradient that has no memory. The copy gives it some.
    const bool is_unallocated = address == 0 && element_count > 0;
    if (is_unallocated || address % alignment != 0 || !call_method(entry.value, runtime.is_contiguous).cast<bool>()) {
      if (entry.is_output) throw_value_error(name, "must be contiguous and aligned");
      entry.value = call_.copies.emplace_back(runtime.copy_tensor(entry.value));
      address = call_method(entry.value, runtime.data_ptr).cast<uintptr_t>();
    }
    if (address == 0 && element_count > 0) {
      const py::object type_name = py::type::handle_of(entry.value).attr("__name__");
      throw py::type_error(py::str("{} is a {} with no memory of its own").format(name, type_name));
    }
    return reinterpret_cast<void*>(address);
  }

  Call& call_;
  mutable std::vector<Entry> entries_;
};

}  // namespace kgfast::python
