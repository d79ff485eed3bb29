#include "cpu/host.h"

#include <stdexcept>
#include <string>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace kgfast {

namespace baseline {
extern const Backend kBackend;
}
namespace avx2 {
extern const Backend kBackend;
}
namespace avx512 {
extern const Backend kBackend;
}

std::vector<const Backend*> host::get_cpu_backends() {
  std::vector<const Backend*> backends = {&baseline::kBackend};
#ifdef KGFAST_HAS_AVX2
  // Every processor with these two also has F16C, which older compilers cannot query.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) backends.push_back(&avx2::kBackend);
#endif
#ifdef KGFAST_HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    backends.push_back(&avx512::kBackend);
#endif
  return backends;
}

bool host::has_bfloat16_products() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

void host::advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  // Only whole huge pages inside the buffer, so that no other allocation is affected. A failure only costs speed.
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage,
                  end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void host::throw_index_error(const char* name, int64_t bound) {
  throw std::out_of_range(std::string(name) + " must be from 0 to " + std::to_string(bound - 1));
}

}  // namespace kgfast
