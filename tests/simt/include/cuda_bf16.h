#pragma once

#include <stdint.h>

struct __nv_bfloat16_raw {
  uint16_t x;
};

inline __nv_bfloat16_raw __float2bfloat16_rn(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  return {static_cast<uint16_t>(x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}
