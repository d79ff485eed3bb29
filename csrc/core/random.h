// Counter-based dropout: the same mask on every backend, at any thread count.
// Mirrored in kgfast/ops/reference/neighbor_attention.py.
#pragma once

#include "core/types.h"

namespace kgfast {

constexpr int kRandomBits = 24;

// The top bits of SplitMix64's output at index `counter`.
KGFAST_HOST_DEVICE uint32_t generate_random_bits(uint64_t seed, uint64_t counter) {
  uint64_t mixed = seed + counter * 0x9E3779B97F4A7C15ull;
  mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9ull;
  mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EBull;
  return static_cast<uint32_t>(mixed >> (64 - kRandomBits));
}

struct Dropout {
  const int64_t* seed;  // [1], in device memory so that each replay of a CUDA graph has a new mask; null for no dropout
  uint32_t threshold;   // an element is dropped if its random bits are below this
  float scale;
};

// Returns 0 if element `counter` is dropped, and otherwise `dropout.scale`.
KGFAST_HOST_DEVICE float get_dropout_factor(const Dropout& dropout, int64_t counter) {
  // Uses the sign bit of a difference, because a comparison compiles to a branch, which is unpredictable here.
  const uint32_t is_dropped = (generate_random_bits(*dropout.seed, counter) - dropout.threshold) >> 31;
  return dropout.scale * static_cast<float>(1 - static_cast<int>(is_dropped));
}

}  // namespace kgfast
