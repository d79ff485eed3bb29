# A second build of the extension, under AddressSanitizer and UBSan, with its CUDA source compiled for the host.
cmake_minimum_required(VERSION 3.24)
project(kgfast_sanitized LANGUAGES CXX)

add_library(scheduler OBJECT scheduler.cpp)
target_include_directories(scheduler PUBLIC include)
target_compile_options(scheduler PRIVATE -std=c++17 -O2 -fPIC -fvisibility=hidden -fcf-protection=none)

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
# Checks as calls, not inline, compile several times faster.
add_compile_options(-O1 -g1 ${sanitizers} --param=asan-instrumentation-with-call-threshold=0)
add_link_options(${sanitizers})

set(KGFAST_STRICT OFF)  # sanitizers cause false-positive warnings
include(../../csrc/build.cmake)
# Compile only the instruction sets that this processor supports.
include(CheckCXXSourceRuns)
check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"avx512f\"); }" HOST_HAS_AVX512)
if(NOT HOST_HAS_AVX512)
  set(KGFAST_SKIP_AVX512 ON)
endif()
kgfast_add_module(_C)
# The CPU kernels compile once for each instruction set. They need no alignment, and AddressSanitizer sees a bad pointer in use.
set_source_files_properties(${KGFAST_CPU_SOURCES} PROPERTIES
  COMPILE_OPTIONS "-fno-sanitize=null,alignment,pointer-overflow,object-size;-fno-sanitize-address-use-after-scope")
set_source_files_properties(${KGFAST_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
target_sources(_C PRIVATE ${KGFAST_CUDA_SOURCES})
target_compile_definitions(_C PRIVATE KGFAST_HAS_CUDA KGFAST_CUDA_ARCHITECTURES="simt" KGFAST_CUDA_NOTE="")
target_link_libraries(_C PRIVATE scheduler)
