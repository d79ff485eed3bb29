# Defines the extension's targets, for both the package and the sanitized build in tests/simt.

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(${CMAKE_CURRENT_LIST_DIR}/setting.cmake)

# Fail on compiler warnings and on CUDA register spills.
kgfast_define_setting(KGFAST_STRICT OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

set(KGFAST_CSRC ${CMAKE_CURRENT_LIST_DIR})
foreach(name kernels edge_scores follow_paths gather info_nce neighbor_aggregate neighbor_attention rule_evidence
             segment_softmax sort_edges)
  list(APPEND KGFAST_CPU_SOURCES ${KGFAST_CSRC}/cpu/${name}.cpp)
  list(APPEND KGFAST_CUDA_SOURCES ${KGFAST_CSRC}/cuda/${name}.cu)
endforeach()
foreach(name dan_step sparse_products tanh_scores)
  list(APPEND KGFAST_CPU_SOURCES ${KGFAST_CSRC}/cpu/${name}.cpp)
endforeach()
if(KGFAST_STRICT)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Werror>")
endif()

function(kgfast_add_module module)
  # NO_EXTRAS turns off link-time optimisation, which could inline across instruction sets.
  pybind11_add_module(${module} NO_EXTRAS ${KGFAST_CSRC}/module.cpp ${KGFAST_CSRC}/cpu/host.cpp)
  target_sources(${module} PRIVATE ${KGFAST_CSRC}/host/batches.cpp)
  target_include_directories(${module} PRIVATE ${KGFAST_CSRC})
  kgfast_add_cpu_isa(${module} baseline 4)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    kgfast_add_cpu_isa(${module} avx2 8 -mavx2 -mfma -mf16c)
    if(NOT KGFAST_SKIP_AVX512)
      kgfast_add_cpu_isa(${module} avx512 16 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    endif()
  endif()
endfunction()

# Compiles the CPU kernels once more, into namespace `isa`, with vectors of `lanes` floats.
function(kgfast_add_cpu_isa module isa lanes)
  add_library(cpu_${isa} OBJECT ${KGFAST_CPU_SOURCES})
  target_include_directories(cpu_${isa} PRIVATE ${KGFAST_CSRC})
  target_compile_definitions(cpu_${isa} PRIVATE KGFAST_ISA=${isa} KGFAST_LANES=${lanes})
  target_compile_options(cpu_${isa} PRIVATE -ffp-contract=fast -fno-math-errno -Wno-psabi ${ARGN})
  target_link_libraries(${module} PRIVATE cpu_${isa})
  string(TOUPPER ${isa} isa_upper)
  target_compile_definitions(${module} PRIVATE KGFAST_HAS_${isa_upper})
endfunction()
