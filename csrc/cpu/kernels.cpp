#include "core/kernels.h"

#define KGFAST_QUOTE(name) #name
#define KGFAST_EXPAND_AND_QUOTE(macro) KGFAST_QUOTE(macro)

namespace kgfast::KGFAST_ISA {

KGFAST_FOR_EACH_KERNEL(KGFAST_DECLARE_KERNEL)
KGFAST_FOR_EACH_SIMD_KERNEL(KGFAST_DECLARE_KERNEL)

extern const Backend kBackend = {KGFAST_EXPAND_AND_QUOTE(KGFAST_ISA),
                                 KGFAST_FOR_EACH_KERNEL(KGFAST_KERNEL_ADDRESS)
                                     KGFAST_FOR_EACH_SIMD_KERNEL(KGFAST_KERNEL_ADDRESS)};

}  // namespace kgfast::KGFAST_ISA
