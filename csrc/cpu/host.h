// Features of the processor and the operating system. Compiled once, for the baseline instruction set.
#pragma once

#include <vector>

#include "core/kernels.h"

namespace kgfast::host {

// The compiled CPU backends that this processor can run, the fastest last.
std::vector<const Backend*> get_cpu_backends();

bool has_bfloat16_products();

// Without huge pages, the page faults of a newly allocated output cost more than its arithmetic.
void advise_huge_pages(uintptr_t address, uintptr_t bytes);

// Out of line, so that the kernels, which are compiled for each instruction set, instantiate no library code.
[[noreturn]] void throw_index_error(const char* name, int64_t bound);

}  // namespace kgfast::host
