// Element-wise operations and reductions on float arrays of any length.
#pragma once

#include "cpu/simd.h"

namespace kgfast::KGFAST_ISA {

// exp of a lower value is flushed to zero, because its products would be subnormal, and slow.
constexpr float kExpCutoff = -40;

// out[i] = body(inputs[i]...) for i < count, one vector at a time.
template <class Body, class... Inputs>
KGFAST_INLINE void map_elements(float* out, int64_t count, Body body, Inputs... inputs) {
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) store_vector(out + offset, body(load_vector(inputs + offset)...));
  if (const int lanes = static_cast<int>(count - offset))
    store_vector(out + offset, body(load_vector(inputs + offset, lanes)...), lanes);
}

// out[i] = factor * the product of inputs[i]. With no inputs it fills `out`, and with one and a factor of 1 it copies.
template <class... Inputs>
KGFAST_INLINE void set_product(float* out, int64_t count, float factor, Inputs... inputs) {
  map_elements(out, count, [=](auto... terms) { return (splat(factor) * ... * terms); }, inputs...);
}

// out[i] += factor * the product of inputs[i].
template <class... Inputs>
KGFAST_INLINE void add_product(float* out, int64_t count, float factor, Inputs... inputs) {
  map_elements(out, count, [=](Vec old, auto... terms) { return old + (splat(factor) * ... * terms); }, out, inputs...);
}

// The sum over i < count of the product of inputs[i].
template <class... Inputs>
KGFAST_INLINE float sum_products(int64_t count, Inputs... inputs) {
  Vec sum = {};
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) sum += (load_vector(inputs + offset) * ...);
  if (const int lanes = static_cast<int>(count - offset)) sum += (load_vector(inputs + offset, lanes) * ...);
  return reduce_sum(sum)[0];
}

KGFAST_INLINE float find_max(const float* values, int64_t count) {
  Vec max = splat(kMinusInfinity);
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) max = maximum(max, load_vector(values + offset));
  if (const int lanes = static_cast<int>(count - offset))
    max = maximum(max, keep_first_lanes(load_vector(values + offset, lanes), lanes, kMinusInfinity));
  return reduce_max(max)[0];
}

// Replaces each value by exp(value - max), and returns the sum of the results.
KGFAST_INLINE float exponentiate_and_sum(float* values, int64_t count, float max) {
  map_elements(values, count, [=](Vec value) { return exp_nonpositive(value - max, kExpCutoff); }, values);
  return sum_products(count, values);
}

KGFAST_INLINE Vec compute_normal_pdf(Vec x) { return 0.39894228f * exp_nonpositive(-0.5f * x * x, kExpCutoff); }

// Formula 26.2.17 of Abramowitz and Stegun, with an error below 1e-7. GELU(x) is x times this.
KGFAST_INLINE Vec compute_normal_cdf(Vec x) {
  const Vec t = 1.0f / (1.0f + 0.2316419f * maximum(x, -x));
  const Vec series =
      t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  return x < 0.0f ? compute_normal_pdf(x) * series : 1.0f - compute_normal_pdf(x) * series;
}

}  // namespace kgfast::KGFAST_ISA
