cmake_minimum_required(VERSION 3.24)
project(kgfast LANGUAGES CXX)

include(csrc/build.cmake)

kgfast_add_module(_C)
install(TARGETS _C LIBRARY DESTINATION kgfast)

include(csrc/choose_cuda.cmake)
kgfast_choose_cuda()
if(cuda_note)
  message(STATUS "CUDA: ${cuda_note}")
endif()
# pip hides these messages, so the module keeps the note for `backend_info`, in characters that need no escaping.
string(REGEX REPLACE "[^-A-Za-z0-9_.,:/+=()!]+" " " cuda_note "${cuda_note}")
set_source_files_properties(csrc/module.cpp PROPERTIES COMPILE_DEFINITIONS KGFAST_CUDA_NOTE="${cuda_note}")
if(NOT nvcc)
  return()
endif()

# CMake caches the compiler and the options in CUDACXX for later builds in this directory.
list(JOIN nvcc " " command)
set(ENV{CUDACXX} "${command}")
set(CMAKE_CUDA_ARCHITECTURES "${architectures}")
enable_language(CUDA)
list(JOIN architectures " " architecture_text)
target_sources(_C PRIVATE ${KGFAST_CUDA_SOURCES})
target_compile_definitions(_C PRIVATE KGFAST_HAS_CUDA KGFAST_CUDA_ARCHITECTURES="${architecture_text}")
# One file takes most of the time, so its architectures compile in parallel.
target_compile_options(_C PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0>")
set_target_properties(_C PROPERTIES
  CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static CUDA_STANDARD 17)
if(KGFAST_STRICT)
  target_compile_options(_C PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xptxas=-warn-spills,-warn-lmem-usage,-Werror>")
endif()
